"""What an accelerator would be asked to do, and what its rounding would do to training."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import symoptax
from benchmarks import accelerator, updates
from symoptax._core import norms
from tests.helpers import assert_close, build, every_optimizer, example_params, reference, run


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


@every_optimizer
def test_an_export_for_accelerators_is_portable_and_takes_the_same_step(name):
    optimizer, params = build(name), example_params()
    with jax.enable_x64():  # Without it there could be no float64 to find.
        advance = jax.jit(lambda params: run(optimizer, params, 4)[0])
        exported = jax.export.export(advance, platforms=["cuda", "tpu", "cpu"])(params)
        assert_close(exported.call(params), reference(name))
    program = exported.mlir_module()
    assert not re.findall(r"tensor<(?:\d+x)+f64>", program)
    assert set(re.findall(r"custom_call @(\w+)", program)) <= {"Sharding"}


def test_factors_are_applied_roughly_and_fitted_in_float32():
    energy, tile = symoptax.kinetic.kronecker(), jnp.eye(3)

    def precisions(function, *args):
        with jax.default_matmul_precision(None):
            program = jax.jit(function).lower(*args).as_text()
        return Counter(re.findall(r"dot_general.*precision = \[(\w+, \w+)\]", program))

    rough, exact, mass = "DEFAULT, DEFAULT", "HIGHEST, HIGHEST", energy.init(tile)
    assert precisions(energy.velocity, tile, mass) == {rough: 2}
    # A step applies both factors, and bounds the fit by a power iteration. The rest is the fit.
    step = precisions(energy.adapted_velocity, tile, mass, tile, tile, jnp.int32(0))
    assert step == {rough: 2 + 2, exact: 10}
    assert precisions(symoptax.ksgd().init, tile).keys() == {exact}


def test_factors_applied_in_tf32_or_bfloat16_train_as_well(monkeypatch):
    """A CPU ignores `precision`, so the operands are rounded here as the hardware rounds them."""
    rng, exact, lane = np.random.default_rng(0), jnp.matmul, {}
    mixing = np.geomspace(1, 3e-3, 24)[:, None] * np.linalg.qr(rng.normal(size=(24, 24)))[0]
    inputs = (rng.normal(size=(9, 600, 16, 24)) @ mixing).astype(np.float32)
    truth, optimizer = rng.normal(size=(24, 7)).astype(np.float32), symoptax.ksgd(total_steps=600)

    def rounded(x):
        return jnp.stack([jax.lax.reduce_precision(x, 8, n) for n in (23, 10, 7)])[lane["format"]]

    def matmul(*operands, precision=None):
        return exact(*operands) if precision == "highest" else exact(*map(rounded, operands))

    def step(carry, x):
        w, state = carry
        steps, state = optimizer.update(x.T @ (x @ (w - truth)), state, w)
        return (optax.apply_updates(w, steps), state), None

    @jax.jit
    def error(x, number_format):
        lane["format"], start = number_format, jnp.zeros_like(truth)
        (w, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), x)
        return jnp.sqrt(jnp.mean((x @ (w - truth)) ** 2))

    monkeypatch.setattr(jnp, "matmul", matmul)
    float32, tf32, bfloat16 = (np.median([error(x, n) for x in inputs]) for n in range(3))
    assert len({float32, tf32, bfloat16}) == 3
    assert max(tf32, bfloat16) < 2 * float32 < 0.01


def test_the_benchmark_at_a_tiny_size_finds_a_device_whose_steps_are_too_long(monkeypatch):
    (cpu, stand_in, *_), factory = jax.devices("cpu"), updates.factory

    def faulty_factory(name):
        error = 1.01 if jax.config.jax_default_device == stand_in else 1
        return lambda rate: factory(name)(error * rate)

    monkeypatch.setattr(jax, "devices", lambda backend=None: [cpu if backend else stand_in])
    monkeypatch.setattr(updates, "factory", faulty_factory)
    results = accelerator.run(accelerator.TINY)
    assert results["difference from the CPU"] == {"psgd": pytest.approx(0.01, rel=0.01)}
    assert results["milliseconds for an update"].keys() == {"psgd", "clipped sgd"}
    losses = [float(row["held-out loss"]) for row in results["race"]]
    assert min(losses) < 0.8 * np.log(accelerator.TINY.race.vocabulary)
