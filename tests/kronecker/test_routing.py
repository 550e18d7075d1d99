"""How KSGD views the weights of real layers."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import symoptax
from benchmarks import models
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
    found = layouts(linen_params((scan if layers else Block)(use_bias), (2, 5, 16)))
    stack = int(layers > 0)
    matrices = {f"attention/{name}/kernel": (stack, 1) for name in ("query", "key", "value")}
    matrices |= {"attention/out/kernel": (stack, 2), "dense/kernel": (stack, 1)}
    assert found == dict.fromkeys(found, (0, 0)) | matrices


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


def test_equinox_puts_the_output_first():
    model = {"linear": eqx.nn.Linear(64, 4, key=KEY), "conv": eqx.nn.Conv2d(4, 64, 3, key=KEY)}
    found = routes(model)
    flax = {"kernel": jnp.zeros((64, 4)), "bias": jnp.zeros(4)}
    assert found["linear/weight"] == routes(flax)["kernel"]
    assert routes(eqx.nn.Linear(64, 256, key=KEY))["weight"].dense == (False, True)
    assert found["conv/weight"][:3] == (0, 1, pytest.approx(64**0.5 / 36))
    assert "conv/bias" not in found


def test_roles_in_a_language_model():
    untied, tied = (
        routes(linen_params(models.Transformer(300, 256, 1, 4, tie), (1, 8), int)) for tie in (0, 1)
    )
    assert tied["Embed_0/embedding"].speed < untied["Embed_0/embedding"].speed
    assert untied["head/kernel"] == Route(0, 1, 4 / 256, (True, True), True)
    assert untied["MLP_0/Dense_0/kernel"] == Route(
        0, 1, pytest.approx(2**-3.5), (True, False), True
    )
    assert untied["MLP_0/Dense_1/kernel"] == Route(0, 1, pytest.approx(2**-5.5), (True, True), True)
    assert untied["MultiHeadDotProductAttention_0/key/kernel"].speed == 8 / 256


def test_gpt_2_gets_no_factor_for_its_vocabulary_and_under_twice_the_state_of_adam():
    params = linen_params(models.Transformer(50257, 768, 12, 12, tie_head=True), (1, 1024), int)
    assert routes(params)["Embed_0/embedding"].dense == (False, True)
    ours, adams = (jax.eval_shape(tx.init, params) for tx in (symoptax.ksgd(), optax.adam(1)))
    assert optax.tree.size(ours) < 2 * optax.tree.size(adams)


@pytest.mark.parametrize(
    "routing", [{"w": Route(0, 2, 1.0, (True, False))}, lambda *_: Route(0, 2, 1.0, (True, False))]
)
def test_overrides(routing):
    state = symoptax.ksgd(routing=routing).init({"w": jnp.zeros((2, 3, 4))})
    mass = optax.tree.get(state, "mass")["w"]
    assert (mass.left.shape, mass.right) == ((1, 6, 6), None)


def test_a_bias_joins_its_kernel_unless_it_is_rerouted_or_does_not_fit():
    params = {"kernel": jnp.zeros((3, 4)), "bias": jnp.zeros(4)}
    assert {name: route.bias for name, route in routes(params).items()} == {"kernel": True}
    for found in (
        routes(params, {"bias": Route(0, 0, 0.0)}),
        routes(params, {"kernel": Route(0, 1, 1.0)}),
        routes(params | {"bias": jnp.zeros(3)}),
    ):
        assert {name: route.bias for name, route in found.items()} == dict.fromkeys(params, False)


def test_clear_errors():
    with pytest.raises(ValueError, match=r"names \['v'\], but the leaves are \['w'\]"):
        routes({"w": jnp.zeros(2)}, {"v": Route(0, 0, 1.0)})
    with pytest.raises(ValueError, match=r"w has shape \(2,\)"):
        routes({"w": jnp.zeros(2)}, {"w": Route(1, 1, 1.0)})


def test_a_state_from_another_routing_is_rejected():
    params = {"kernel": jnp.ones((3, 4)), "bias": jnp.ones(4)}
    state = symoptax.ksgd(routing={"bias": Route(0, 0, 0.1)}).init(params)
    with pytest.raises(ValueError, match="made with another `routing`"):
        symoptax.ksgd().update(params, state)
