"""What an accelerator would be asked to do, and what its rounding would do to training."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import symoptax
from benchmarks import accelerator
from symoptax._kronecker import masses
from tests.helpers import build, example_params


def for_a_gpu(optimizer):
    params = example_params()
    traced = jax.jit(optimizer.update).trace(params, optimizer.init(params), params)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def branches(program):
    """Those with a choice. JAX wraps the code for a platform in a `case` of one branch."""
    return len(re.findall(r"^\s*\}, \{$", program, re.M))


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
    grads = [unit * np.full(size, 2, np.float32) for size in (3, 7, 9990)]
    scale, squared = symoptax._core.norms.scaled_squared_norm(grads)
    np.testing.assert_allclose(np.sqrt(float(squared)) / float(scale), 200 * unit, rtol=1e-5)


def test_factors_are_applied_in_tf32_and_fitted_in_float32():
    mass, tile = masses.KroneckerMass.create(jnp.array([[3, 0]] * 2), [3, 3], float), jnp.eye(3)

    def precisions(method, *args, **options):
        with jax.default_matmul_precision(None):
            program = jax.jit(lambda *a: method(*a, **options)).lower(tile, jnp.eye(2), *args)
        return re.findall(r"dot_general.*precision = \[(\w+)", program.as_text())

    assert precisions(mass.move, adapt=True) == ["HIGH"] * 2
    # Only the two products of the power iteration, which sets a bound, may be rough.
    assert [name for name in precisions(mass.fit, 0.1) if name != "HIGHEST"] == ["HIGH"] * 2


def stiff_regression_error(mantissa_bits, monkeypatch):
    """Trains with the operands of the rough products rounded, as a GPU rounds them."""
    exact = jnp.matmul

    def matmul(a, b, precision=None):
        if precision == "high":
            a, b = (jax.lax.reduce_precision(x, 8, mantissa_bits) for x in (a, b))
        return exact(a, b, precision=precision)

    monkeypatch.setattr(jnp, "matmul", matmul)
    jax.clear_caches()
    rng = np.random.default_rng(0)
    mixing = np.geomspace(1, 3e-3, 24)[:, None] * np.linalg.qr(rng.normal(size=(24, 24)))[0]
    x = jnp.array(rng.normal(size=(600, 16, 24)) @ mixing, jnp.float32)
    truth, optimizer = jnp.array(rng.normal(size=(24, 8))), symoptax.ksgd(total_steps=len(x))

    def step(carry, x):
        w, state = carry
        updates, state = optimizer.update(x.T @ (x @ (w - truth)), state, w)
        return (optax.apply_updates(w, updates), state), None

    start = jnp.zeros_like(truth)
    (w, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), x)
    monkeypatch.undo()
    jax.clear_caches()
    return jnp.sqrt(jnp.mean((x @ (w - truth)) ** 2))


def test_tf32_trains_as_well_as_float32(monkeypatch):
    exact, tf32, bfloat16 = (stiff_regression_error(bits, monkeypatch) for bits in (23, 10, 7))
    print(exact, tf32, bfloat16)
    assert exact != tf32
    assert tf32 < 1.5 * exact


def test_the_benchmark_at_a_tiny_size():
    results = accelerator.run(accelerator.TINY)
    assert max(results["difference from the CPU"].values()) < 1e-3
    assert min(results["milliseconds for an update"].values()) > 0
    losses = [float(row["held-out loss"]) for row in results["race"]]
    assert min(losses) < 0.8 * np.log(accelerator.TINY.race.vocabulary)
