"""How KSGD views the weights of real layers."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import symoptax
from benchmarks import models
from symoptax._core import trees
from symoptax._kronecker.routing import matrices_of
from symoptax.kinetic import Route, routes

KEY = jax.random.key(0)


def layouts(params):
    return {name: route[:2] for name, route in routes(params).items()}


def linen_params(module, shape, dtype=jnp.float32):
    return jax.eval_shape(module.init, KEY, jnp.zeros(shape, dtype))["params"]


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(4, use_bias=self.use_bias, name="attention")(x)
        x = nn.Dense(x.shape[-1], self.use_bias, name="dense")(nn.LayerNorm(name="norm")(x))
        return x, None


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("layers", [0, 3, 4, 16])
def test_a_transformer_block_alone_and_stacked_by_scan(layers, use_bias):
    scan = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=layers)
    found = layouts(linen_params((scan if layers else Block)(use_bias), (2, 5, 32)))
    stack = int(layers > 0)
    matrices = {f"attention/{name}/kernel": (stack, 1) for name in ("query", "key", "value")}
    matrices |= {"attention/out/kernel": (stack, 2), "dense/kernel": (stack, 1)}
    assert {name: layout for name, layout in found.items() if "norm" not in name} == matrices


@pytest.mark.parametrize(
    ("window", "use_bias"),
    [((5,), True), ((5,), False), ((3, 3), False), ((3, 3, 3), False), ((1, 7), True)],
)
def test_convolutions(window, use_bias):
    params = linen_params(nn.Conv(8, window, use_bias=use_bias), (1, *[9] * len(window), 4))
    assert layouts({"Conv_0": params})["Conv_0/kernel"] == (0, len(window) + 1)


def test_nnx_routes_like_linen():
    attention = nnx.MultiHeadAttention(4, 16, rngs=nnx.Rngs(0))
    expected = routes(linen_params(nn.MultiHeadDotProductAttention(4), (2, 5, 16)))
    assert routes(nnx.state(attention, nnx.Param)) == expected


def matrices(params):
    """For each leaf with factors: its layers, and the sides that have them, with any bias."""
    shapes = {name: leaf.shape for name, leaf in trees.by_name(params).items()}
    found = {name: matrices_of(name, r, shapes) for name, r in routes(params).items() if r.rows}
    return {
        name: (layers, *(core[side] + edges[side] if dense[side] else None for side in (0, 1)))
        for name, (layers, core, edges, dense) in found.items()
    }


def shaped(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda key: eqx.nn.Linear(512, 1000, use_bias=False, key=key), (1000, 512)),
        (lambda key: eqx.nn.Linear(64, 64, key=key), (64, 65)),
        (lambda key: eqx.nn.Conv2d(4, 64, 3, key=key), (64, 37)),
        (lambda key: eqx.nn.Conv2d(4, 64, 3, use_bias=False, key=key), (64, 36)),
        (lambda key: eqx.nn.Conv1d(4, 64, 5, key=key), (64, 21)),
    ],
)
def test_equinox_layers_alone_and_stacked(make, expected):
    assert matrices(jax.eval_shape(make, KEY)) == {"weight": (1, *expected)}
    stacked = jax.eval_shape(eqx.filter_vmap(make), jax.random.split(KEY, 8))
    assert matrices(stacked) == {"weight": (8, *expected)}


def test_a_transposed_convolution_and_a_recurrent_cell():
    layer = linen_params(nn.ConvTranspose(8, (3, 3), transpose_kernel=True), (1, 9, 9, 4))
    assert matrices(layer)["kernel"][0] == 1
    assert all(routes(layer)["kernel"].dense)
    cell = matrices(jax.eval_shape(lambda key: eqx.nn.GRUCell(5, 8, key=key), KEY))
    assert cell == {"weight_ih": (1, 24, 6), "weight_hh": (1, 24, 8)}


def test_haiku_layers():
    def network(x):
        x = hk.LayerNorm(-1, True, True)(hk.Conv2D(16, 3)(x)).reshape(1, -1, 16)
        return hk.Linear(4)(hk.MultiHeadAttention(2, 8, w_init=jnp.zeros, name="at")(x, x, x))

    params = jax.eval_shape(hk.transform(network).init, KEY, jnp.zeros((1, 4, 4, 3)))
    attention = {f"at/{name}/w": (1, 17, 16) for name in ("key", "linear", "query", "value")}
    assert matrices(params) == attention | {"conv2_d/w": (1, 28, 16), "linear/w": (1, 17, 4)}


@pytest.mark.parametrize(
    ("name", "shape", "bias", "expected"),
    [
        ("wte", (50257, 768), None, (None, 768)),
        ("h.0.attn.c_attn", (768, 2304), 2304, (769, None)),
        ("h.0.mlp.c_proj", (3072, 768), 768, (3073, 768)),
        ("embeddings.word_embeddings", (30522, 768), None, (None, 768)),
        ("encoder.layer.0.attention.self.query", (768, 768), 768, (768, 769)),
        ("encoder.layer.0.intermediate.dense", (3072, 768), 3072, (None, 769)),
        ("conv1", (64, 3, 7, 7), None, (64, 147)),
        ("layer3.0.conv2", (256, 256, 3, 3), None, (256, 2304)),
        ("layer2.0.downsample.0", (128, 64, 1, 1), None, (128, 64)),
        ("fc", (1000, 512), 1000, (1000, 513)),
    ],
)
def test_the_safetensors_of_gpt_2_bert_and_resnet_18(name, shape, bias, expected):
    layer = shaped(weight=shape) | (shaped(bias=(bias,)) if bias else {})
    dotted = {f"{name}.{key}": leaf for key, leaf in layer.items()}
    nested = functools.reduce(lambda tree, key: {key: tree}, name.split(".")[::-1], layer)
    assert [*matrices(dotted).values()] == [*matrices(nested).values()] == [(1, *expected)]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((8, 8, 1024, 2048), (64, 1024, 2048)),
        ((512, 12, 1024), (12, 512, 1024)),
        ((96, 3, 4, 24), (1, 96, 288)),
        ((3000, 16), (1, None, 16)),
        ((4096, 10), (1, None, 10)),
        ((16, 1024), (1, 16, 1024)),
        ((16, 1025), (1, 16, None)),
        ((1200, 600), (1, 1200, 600)),
        ((1201, 600), (1, None, 600)),
        ((1, 9), (1, None, 9)),
        ((2, 9), (1, 2, 9)),
        ((64, 2, 8), (1, 64, 16)),
        ((63, 3, 7), (3, 63, 7)),
        ((3, 3, 400, 20), (1, 3600, 20)),
        ((3, 3, 500, 20), (9, 500, 20)),
        ((5, 3, 3, 10, 7), (5, 90, 7)),
        ((5, 7, 10, 3, 3), (5, 7, 90)),
    ],
)
def test_shapes_with_no_telling_name(shape, expected):
    assert matrices(shaped(w=shape)) == {"w": expected}


@pytest.mark.parametrize("axes", [((1,), (3, 0)), ((-3,), (-1, 0))])
def test_a_route_can_name_any_axes(axes):
    energy = symoptax.kinetic.kronecker(routing={"w": Route(*axes, dense=(True, True))})
    mass = energy.init({"w": jnp.zeros((2, 3, 4, 5))})["w"]
    assert (mass.left.shape, mass.right.shape) == ((3, 10**2), (3, 4**2))


def test_gpt_2_gets_no_factor_for_its_vocabulary():
    params = linen_params(models.Transformer(50257, 768, 12, 12, tie_head=True), (1, 1024), int)
    assert routes(params)["Embed_0/embedding"].dense == (False, True)


@pytest.mark.parametrize(
    "routing", [{"w": Route(0, 2, 1.0, (True, False))}, lambda *_: Route(0, 2, 1.0, (True, False))]
)
def test_overrides(routing):
    state = symoptax.ksgd(routing=routing).init({"w": jnp.zeros((2, 3, 4))})
    mass = optax.tree.get(state, "mass")["w"]
    assert [factor.shape for factor in jax.tree.leaves(mass[:2])] == [(1, 6**2)]


def test_a_bias_joins_its_kernel_unless_it_is_rerouted_or_does_not_fit():
    params = {"kernel": jnp.zeros((3, 4)), "bias": jnp.zeros(4)}
    assert {name: route.bias for name, route in routes(params).items()} == {"kernel": True}
    assert routes(params, lambda name, shape, route: Route(*route)) == routes(params)
    for found in (
        routes(params, {"bias": Route(0, 0, 0.0)}),
        routes(params, {"kernel": Route(0, 1, 1.0)}),
        routes(params | {"bias": jnp.zeros(5)}),
    ):
        assert {name: route.bias for name, route in found.items()} == dict.fromkeys(params, False)


def test_clear_errors():
    with pytest.raises(ValueError, match=r"names \['v'\], but the leaves are \['w'\]"):
        routes({"w": jnp.zeros(2)}, {"v": Route(0, 0, 1.0)})
    with pytest.raises(ValueError, match=r"w has shape \(2,\)"):
        routes({"w": jnp.zeros(2)}, {"w": Route(1, 1, 1.0)})
    with pytest.raises(ValueError, match="different axes"):
        routes({"w": jnp.zeros((2, 2))}, {"w": Route((0,), (0,))})
    for tile in (2, (0, 1), (1, 1, 1)):
        with pytest.raises(ValueError, match="pair of positive lengths"):
            routes(shaped(w=(2, 2)), {"w": Route(0, 1, tile=tile)})
    assert routes(shaped(w=(2, 2)), {"w": Route(0, 1, tile=(1, 1))})["w"].tile == (1, 1)
    with pytest.raises(ValueError, match="must be a `symoptax"):
        routes(shaped(w=(2, 2)), {"w": (0, 1)})
    with pytest.raises(ValueError, match="same path"):
        routes({"a/b": 1.0, "a": {"b": 1.0}})


@pytest.mark.parametrize(
    "routing",
    [
        {"bias": Route(0, 0, 0.1)},
        {"kernel": Route(0, 1, dense=(True, False), bias=True)},
        {"kernel": Route(0, 1, dense=(True, True), bias=True, tile=(2, 4))},
    ],
)
def test_a_state_from_another_routing_is_rejected(routing):
    params = {"kernel": jnp.ones((3, 4)), "bias": jnp.ones(4)}
    state = symoptax.ksgd(routing=routing).init(params)
    with pytest.raises(ValueError, match="made with another `routing`"):
        symoptax.ksgd().update(params, state)


def test_an_empty_leaf_and_a_long_column_are_vectors():
    params = shaped(empty=(0, 4), kernel=(5000, 1), bias=(1,))
    assert set(routes(params, {"empty": Route(0, 1)}).values()) == {Route(0, 0)}


@pytest.mark.parametrize("names", ["ab", "AB"])
def test_a_matrix_named_b_is_not_a_bias(names):
    found = routes(dict(zip(names, (np.zeros((32, 4)), np.zeros((4, 16))), strict=True)))
    assert [route.dense for route in found.values()] == [(True, True)] * 2


def test_a_stacked_bias_named_b_joins_its_kernel():
    assert list(routes({"w": np.zeros((3, 32, 16)), "b": np.zeros((3, 16))})) == ["w"]
