"""What an accelerator would be asked to do, and what its rounding would do to training."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import symoptax
from benchmarks import accelerator
from symoptax._core import norms
from symoptax._kronecker import masses
from tests.helpers import build, example_params


def for_a_gpu(optimizer):
    params = example_params()
    traced = jax.jit(optimizer.update).trace(params, optimizer.init(params), params)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def branches(program):
    """Those that hang on a computed flag. JAX also writes a choice of platform as a `case`."""
    return len(re.findall(r'\(tensor<i1>\) -> tensor<i32>\s+\S+ = "stablehlo.case"', program))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("psgd", {}, 0),
        ("psgd", {"clip_scope": "leaf"}, 0),
        ("rgd", {}, 0),
        ("sg_symp_adv", {}, 0),
        ("ksgd", {}, 2),  # For the first step, and for a fit.
    ],
)
def test_a_norm_takes_no_branch(name, options, expected):
    assert branches(for_a_gpu(build(name, **options))) == expected


@pytest.mark.parametrize("unit", [1e-15, 1, 1e30])
def test_the_norm_without_a_branch_is_right(unit, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    grads = [unit * jnp.full(size, 2.0) for size in (3, 7, 9990)]
    scale, squared = norms.scaled_squared_norm(grads)
    np.testing.assert_allclose(np.sqrt(float(squared)) / float(scale), 200 * unit, rtol=1e-5)


def test_factors_are_applied_roughly_and_fitted_in_float32():
    mass, tile = masses.KroneckerMass.create(jnp.array([[3, 0]] * 2), [3, 3], "float32"), jnp.eye(3)

    def precisions(method, *args, **options):
        with jax.default_matmul_precision(None):
            program = jax.jit(lambda *a: method(*a, **options)).lower(tile, jnp.eye(2), *args)
        return re.findall(r"dot_general.*precision = \[(\w+)", program.as_text())

    assert precisions(mass.move, adapt=True) == ["DEFAULT"] * 2
    # Only the two products of the power iteration, which sets a bound, may be rough.
    assert [name for name in precisions(mass.fit, 0.1) if name != "HIGHEST"] == ["DEFAULT"] * 2


def test_factors_applied_in_tf32_or_bfloat16_train_as_well(monkeypatch):
    """A CPU ignores `precision`, so the operands are rounded here as the hardware rounds them."""
    rng, exact, lane = np.random.default_rng(0), jnp.matmul, {}
    mixing = np.geomspace(1, 3e-3, 24)[:, None] * np.linalg.qr(rng.normal(size=(24, 24)))[0]
    inputs = (rng.normal(size=(9, 600, 16, 24)) @ mixing).astype(np.float32)
    truth, optimizer = rng.normal(size=(24, 7)).astype(np.float32), symoptax.ksgd(total_steps=600)

    def rounded(x):
        return jnp.stack([jax.lax.reduce_precision(x, 8, n) for n in (23, 10, 7)])[lane["format"]]

    def matmul(*operands, precision=None):
        return exact(*map(rounded, operands)) if precision == "default" else exact(*operands)

    def step(carry, x):
        w, state = carry
        updates, state = optimizer.update(x.T @ (x @ (w - truth)), state, w)
        return (optax.apply_updates(w, updates), state), None

    @jax.jit
    def error(x, number_format):
        lane["format"], start = number_format, jnp.zeros_like(truth)
        (w, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), x)
        return jnp.sqrt(jnp.mean((x @ (w - truth)) ** 2))

    monkeypatch.setattr(jnp, "matmul", matmul)
    float32, tf32, bfloat16 = (np.median([error(x, n) for x in inputs]) for n in range(3))
    assert len({float32, tf32, bfloat16}) == 3
    assert max(tf32, bfloat16) < 2 * float32 < 0.01


def test_the_benchmark_at_a_tiny_size():
    results = accelerator.run(accelerator.TINY)
    assert max(results["difference from the CPU"].values()) < 1e-3
    assert min(results["milliseconds for an update"].values()) > 0
    losses = [float(row["held-out loss"]) for row in results["race"]]
    assert min(losses) < 0.8 * np.log(accelerator.TINY.race.vocabulary)
