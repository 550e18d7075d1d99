"""What the factors cost, for any shapes."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import symoptax
from symoptax.kinetic import Route, routes

ALLOWANCE = 1.1e6  # Bytes.


def layer(inputs, outputs, bias=True):
    shapes = {"kernel": (inputs, outputs)}
    shapes |= {"bias": (outputs,)} if bias else {}
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}


def state_bytes(optimizer, params):
    leaves = jax.tree.leaves(jax.eval_shape(optimizer.init, params))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


def masses(params):
    return list(jax.eval_shape(symoptax.kinetic.kronecker().init, params).values())


sides = st.one_of(st.integers(1, 20), st.integers(1, 5000))


@given(st.lists(st.tuples(sides, sides, st.booleans(), st.integers(1, 6)), min_size=1, max_size=4))
def test_the_state_is_at_most_twice_adams(layers):
    params = [[layer(inputs, outputs, bias)] * copies for inputs, outputs, bias, copies in layers]
    ours, adams = (state_bytes(tx, params) for tx in (symoptax.ksgd(), optax.adam(1)))
    assert ours <= 2 * adams + ALLOWANCE


@pytest.mark.parametrize(
    "params",
    [
        [[layer(4096, 8, False), layer(8, 4096, False)]] * 32,
        [[layer(768, 8, False), layer(8, 768, False)]] * 32,
        [layer(1000, 1)] * 100,
        layer(1_000_000, 2),
    ],
    ids=["long adapters", "short adapters", "many heads", "one long head"],
)
def test_so_is_that_of_thin_matrices(params):
    ours, adams = (state_bytes(tx, params) for tx in (symoptax.ksgd(), optax.adam(1)))
    assert ours <= 2 * adams + ALLOWANCE


def test_a_long_input_side_keeps_its_factors_with_no_cliff():
    lengths = [1024, 1025, 4096, 4097, 100_000]
    assert all(routes(layer(n, 10))["kernel"].dense == (True, True) for n in lengths)
    sizes = [optax.tree.size(masses(layer(n, 10))) for n in lengths]
    assert 0.5 < sizes[1] / sizes[0] < 2
    assert 0.5 < sizes[3] / sizes[2] < 2


def test_a_thin_head_stays_whole_in_a_model_that_can_afford_it():
    def head_tile(params):
        return routes(params)["head/kernel"].tile

    table = jax.ShapeDtypeStruct((10_000, 512), np.float32)
    assert head_tile({"head": layer(512, 10), "table": table}) == (512, 10)
    assert head_tile({"head": layer(512, 10), "others": [layer(512, 10)] * 20})[0] < 64


def test_tiles_grow_with_the_model_and_can_be_set():
    def tile(layers, routing=None):
        return routes([layer(4096, 4096, False)] * layers, routing)["0/kernel"].tile

    assert [tile(1), tile(32), tile(400)] == [(512, 512), (1024, 1024), (2048, 2048)]
    assert tile(1, {"0/kernel": Route(0, 1, dense=(True, True), tile=(9999, 1500))}) == (4096, 1366)


def test_many_shapes_share_a_few_masses():
    assert len(masses([layer(64 + 8 * index, 72 + 8 * index) for index in range(50)])) < 9
    assert len(masses([layer(40, 64), layer(64, 64), layer(64, 10)])) == 1
    assert len(masses([layer(512, 512), layer(100, 100)])) == 2


def factor_shapes(params):
    return [
        (len(mass.left), *(round(factor.shape[1] ** 0.5) for factor in (mass.left, mass.right)))
        for mass in masses(params)
    ]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([(30, 4, False), (20, 10, False), (25, 6, False)], (3, 30, 10)),
        ([(20, 10, True), (30, 4, False)], (2, 31, 10)),
        ([(20, 10, False), (4, 30, True)], (2, 30, 11)),
        ([(127, 126, False)], (1, 127, 126)),
        ([(128, 128, True)], (1, 136, 128)),
    ],
)
def test_tiles_are_padded_to_the_longest_of_each_side_and_long_sides_are_aligned(layers, expected):
    assert factor_shapes([layer(*each) for each in layers]) == [expected]


@pytest.mark.parametrize(
    ("layers", "slots"), [(3, 3), (6, 6), (7, 8), (13, 14), (14, 16), (250, 256)]
)
def test_a_few_spare_slots_help_a_stack_to_split_evenly(layers, slots):
    assert factor_shapes([layer(8, 8, False)] * layers) == [(slots, 8, 8)]


def test_a_side_with_no_factor_is_cut_only_beyond_twice_the_largest_square():
    def tile(rows):
        return routes(layer(rows, 64, False))["kernel"].tile

    assert [tile(8192), tile(8193)] == [(8192, 64), (4097, 64)]


@pytest.mark.parametrize(
    ("shape", "dense"),
    [((700, 2), (False, True)), ((3, 700), (True, False)), ((700, 8), (True, True))],
)
def test_a_model_too_thin_for_its_factors_keeps_only_the_shorter_ones(shape, dense):
    found = routes({"it": layer(*shape, False), "heads": [layer(1000, 1)] * 400})
    assert found["it/kernel"].dense == dense
    assert found["heads/0/kernel"] == Route(0, 0)
