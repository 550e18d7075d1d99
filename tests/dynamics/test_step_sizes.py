"""Step sizes come from weights and gradients, and never from names or axes."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import symoptax
from symoptax import ksgd, step_sizes, with_step_sizes
from symoptax.kinetic import Route

SIZED = with_step_sizes(optax.identity())


@jax.jit
def scales(params):
    return step_sizes(SIZED.init(params))


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_the_recurrence_in_numpy():
    rng = np.random.default_rng(0)
    params = {"a": 0.1 * rng.normal(size=(6, 5)), "b": np.zeros(5), "c": 9 + np.zeros(3)}
    history = {name: 1 + 2 * rng.normal(size=(150, *x.shape)) for name, x in params.items()}
    history["a"][100:] = (-1.0) ** np.arange(50)[:, None, None]
    pooled = (rms(params["a"]) ** 30 * (3 * 3**-0.25) ** 3) ** (1 / 33)

    # The weights swell past the usual size, and shrink again.
    swelling = np.sin(np.linspace(0, np.pi, 150))
    weights = {name: np.array([x + s for s in swelling]) for name, x in params.items()}

    def expected(name):
        scale = np.sqrt(pooled * max(pooled, rms(params[name])))
        heading, usual, boost = 0, 0, 1 / 30
        for t, (g, w) in enumerate(zip(history[name], weights[name], strict=True), 1):
            yield scale * boost * g
            agreement = np.sum(g * heading)
            usual += max(1 / t, 0.05) * (abs(agreement) - usual)
            z = np.clip(agreement / usual, -3, 3) if usual else 0
            growth = max(1, min(np.sqrt(pooled * rms(w)), w.size**-0.25) / scale)
            boost *= np.exp(0.1 * (z - 0.18 * np.log(max(1, boost / growth))))
            boost = np.clip(boost, growth * min(1, (t + 1) / 30), np.exp(6))
            heading += 0.1 * (g - heading)

    with jax.enable_x64():
        body = lambda state, x: SIZED.update(x[0], state, x[1])[::-1]  # noqa: E731
        _, found = jax.lax.scan(body, SIZED.init(params), (history, weights))
        for name in params:
            assert_allclose(found[name], list(expected(name)), rtol=1e-7)


@pytest.mark.parametrize(
    ("start", "now", "expected"),
    [(0.02, 0.08, 0.04), (0.02, 9, 1 / 8), (0.02, 0.001, 0.02), (0.2, 9, 0.2)],
)
def test_small_weights_speed_up_as_they_grow_but_only_to_the_usual_size(start, now, expected):
    signs = np.sign(normal(0, 64, 64))
    _, state = SIZED.update(0 * signs, SIZED.init(start * signs), start * signs)
    body = lambda state, _: SIZED.update(0 * signs, state, now * signs)[::-1]  # noqa: E731
    assert_allclose(step_sizes(jax.lax.scan(body, state, length=40)[0])["root"], expected, 1e-4)


def test_faint_agreement_gives_a_small_boost():
    """One entry in a hundred has a steady gradient, and the others are noise."""
    history = normal(0, 3000, 100) + 2 * (np.arange(100, dtype=np.float32) == 0) / 3
    body = lambda state, g: (SIZED.update(g, state)[1], state.log_boosts)  # noqa: E731
    _, log_boosts = jax.lax.scan(body, SIZED.init(np.ones(100, np.float32)), history)
    assert 0.5 < log_boosts[1000:].mean() < 2.5


def rearranged(layers, rng):
    """The same weights under other names: transposed, fused in threes, or stacked on any axis."""
    kind, names = rng.integers(4), ["weight", "embedding", "conv.kernel", "bias", "U", "scale"]
    groups = (
        [[0, 1, 2], [3, 4, 5]] if kind == 2 else [range(6)] if kind else [[n] for n in range(6)]
    )
    join = [lambda parts: parts[0].T, functools.partial(np.stack, axis=rng.integers(3))]
    join += [functools.partial(np.concatenate, axis=rng.integers(2)), lambda parts: np.ravel(parts)]
    names = [f"{index}.{rng.choice(names)}" for index in range(len(groups))]
    tree = {name: join[kind]([layers[n] for n in g]) for name, g in zip(names, groups, strict=True)}
    return tree, {n: name for name, group in zip(names, groups, strict=True) for n in group}


@hypothesis.given(st.integers(0, 2**31))
def test_no_rearrangement_changes_a_step_size_by_a_factor_of_2(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0.02, 0.15, 1]) * 2 ** rng.uniform(-1, 1, 6) * (rng.random(6) < 0.9)
    layers = [size * normal(seed + n, 48, 64) for n, size in enumerate(sizes)]
    rest = {"table": normal(seed + 9, 300, 16), "ones": np.ones(64, np.float32)}
    tree, homes = rearranged(layers, rng)
    plain, other = scales(dict(enumerate(layers + list(rest.values())))), scales(tree | rest)
    for index, name in (homes | {6: "table", 7: "ones"}).items():
        assert 1 / 2 < other[name] / plain[str(index)] < 2


@pytest.mark.parametrize(
    ("shape", "inputs"),
    [((8, 512, 128), 128), ((8, 8, 64, 256), 64), ((128, 12, 512), 128), ((2, 2, 512, 64), 512)],
)
def test_a_stack_has_the_step_of_one_of_its_matrices(shape, inputs):
    found = scales({"weight": normal(0, *shape) / inputs**0.5})["weight"]
    assert_allclose(found, inputs**-0.5, rtol=0.3)


def test_a_large_table_of_unit_normals_does_not_hurry_the_layers():
    found = scales({"table": normal(0, 20_000, 64), "layer": normal(1, 64, 64) / 8})
    assert found["layer"] < 1 / 8 < found["table"]


def trained_like(seed, rows, columns):
    """Noise and a few learnt directions."""
    return (
        normal(seed, rows, columns) + normal(seed + 1, rows, 4) @ normal(2, 4, columns) / 4
    ) / 20


def test_trained_weights_take_a_sixth_of_the_step_and_so_do_their_vectors():
    trained = {"w": trained_like(0, 128, 256), "scale": np.ones(128, np.float32)}
    shuffled = trained | {"w": np.random.default_rng(0).permuted(trained["w"])}
    for name in trained:
        assert_allclose(scales(trained)[name], scales(shuffled)[name] / 6, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        jax.nn.initializers.orthogonal(),
        jax.nn.initializers.uniform(),
        lambda key, shape: jnp.eye(*shape),
        lambda key, shape: jnp.full(shape, 0.1),
        lambda key, shape: jax.random.normal(key, shape) * jnp.arange(shape[1]) ** 2,
    ],
)
def test_no_initialiser_passes_for_training(make):
    assert not SIZED.init(make(jax.random.key(0), (128, 256))).trained.any()


@pytest.mark.parametrize(("fresh_side", "expected"), [(31, True), (32, False)])
def test_the_rest_count_as_trained_if_most_of_the_evidence_says_so(fresh_side, expected):
    learnt = np.outer(normal(0, 32), normal(1, 40))
    params = {"a": learnt, "b": normal(2, 50, fresh_side), "c": normal(3, 9)}
    assert SIZED.init(params).trained.tolist() == [True, expected, expected]


def test_weights_that_are_loaded_after_init_count():
    loaded, update = {"w": trained_like(0, 128, 256)}, jax.jit(SIZED.update)
    late, _ = update(loaded, SIZED.init({"w": normal(0, 128, 256)}), loaded)
    early, _ = update(loaded, SIZED.init(loaded), loaded)
    assert_allclose(late["w"], early["w"], rtol=1e-5)


LAYER = {"kernel": normal(0, 8, 4), "bias": normal(1, 4), "gain": normal(2, 4)}


@functools.partial(jax.jit, static_argnums=0)
def first_step(optimizer, state=None):
    return optimizer.update(LAYER, optimizer.init(LAYER) if state is None else state, LAYER)


def test_the_logged_rate_and_step_size_give_the_step_and_a_joined_bias_shares_it():
    updates, state = first_step(optax.inject_hyperparams(ksgd)(0.5))
    sizes, rate = jax.jit(lambda s: (step_sizes(s), optax.tree.get(s, "rate")))(state)
    assert sizes["bias"] == sizes["kernel"]
    speed = rms(np.vstack([updates["kernel"], updates["bias"]])) / (rate * sizes["bias"])
    assert 0.999 < speed <= 1
    with pytest.raises(ValueError, match="no step sizes"):
        step_sizes(symoptax.psgd().init(LAYER))


def test_a_restored_state_obeys_the_speed_that_it_is_now_given():
    fixed = ksgd(1.0, routing={"gain": Route(0, 0, 0.25)})
    assert_allclose(abs(first_step(fixed, ksgd().init(LAYER))[0]["gain"]), 0.25, rtol=1e-5)
    freed, plain = first_step(ksgd(1.0), fixed.init(LAYER)), first_step(ksgd(1.0))
    assert_allclose(freed[0]["gain"], plain[0]["gain"], rtol=1e-5)


def test_a_rate_and_a_decay_for_a_group_of_leaves():
    plain, _ = first_step(ksgd(1.0))
    groups = ksgd(1.0, weight_decay=0.5, rate_factors={"k*": 0.1}, decay_factors={"[bk]*": 0})
    updates, _ = first_step(groups)
    assert_allclose(updates["kernel"], 0.1 * plain["kernel"], rtol=1e-4)
    assert_allclose(updates["bias"], plain["bias"], rtol=1e-4)
    assert_allclose(updates["gain"], plain["gain"] - 0.5 * LAYER["gain"], rtol=1e-4)
    with pytest.raises(ValueError, match=r"'head/\*' in `rate_factors` matches none"):
        ksgd(rate_factors={"head/*": 2}).init(LAYER)
    with pytest.raises(ValueError, match="so pass that too"):
        ksgd(decay_factors={"bias": 0})
