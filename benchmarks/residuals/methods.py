"""The contestants. Each takes parameters through some steps, with `rows` residuals in a batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox
import jax
import lineax
import optax
import optimistix
from jax.flatten_util import ravel_pytree

import symoptax
from benchmarks import training
from benchmarks.harness.search import Setting
from benchmarks.race import methods as race
from benchmarks.residuals import ssbroyden
from benchmarks.residuals.problems import Problem


class Run(NamedTuple):
    """All that a method is given."""

    problem: Problem
    rows: int
    params: optax.Params
    setting: Setting
    steps: Any
    key: jax.Array

    def batches(self, index: Any) -> tuple:
        """New points for each index."""
        return self.problem.sample(jax.random.fold_in(self.key, index), self.rows)


def _spring(run: Run) -> optax.Params:
    optimizer = symoptax.spring(total_steps=run.steps)

    def step(index: jax.Array, carry: training.Carry) -> training.Carry:
        params, state = carry
        residuals, jacobian = symoptax.residual_jacobian(
            run.problem.terms, params, run.batches(index)
        )
        updates, state = optimizer.update(jacobian, state, params, residuals=residuals)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, run.steps, step, (run.params, optimizer.init(run.params)))[0]


def _descend(optimizer: optax.GradientTransformation, sample: Callable, run: Run) -> optax.Params:
    task = training.Task(None, None, lambda _: run.params, run.problem.loss, None, 0, sample)
    return training.train(task, optimizer, run.key, run.steps)[0]


def _as_in_the_race(name: str, run: Run) -> optax.Params:
    optimizer = race.METHODS[name].build(run.setting, run.steps)
    return _descend(optimizer, lambda _, key: run.problem.sample(key, run.rows), run)


def _lbfgs(run: Run) -> optax.Params:
    batches = run.batches(0)
    return _descend(optax.lbfgs(memory_size=50), lambda *_: batches, run)


def _ssbroyden(run: Run) -> optax.Params:
    vector, unravel = ravel_pytree(run.params)

    def loss_of_round(index: jax.Array) -> Callable:
        batches = run.batches(index)
        return lambda x: run.problem.loss(unravel(x), batches)

    return unravel(ssbroyden.minimize(loss_of_round, vector, run.steps))


def _levenberg_marquardt(run: Run) -> optax.Params:
    """Matrix-free, since the default dense solve takes seconds a step."""
    linear_solver = lineax.Normal(lineax.CG(rtol=1e-3, atol=0, max_steps=100))
    solver = optimistix.LevenbergMarquardt(0, 0, linear_solver=linear_solver)
    batches, options, tags = run.batches(0), {}, frozenset()

    def residuals(params: optax.Params, batches: tuple) -> tuple:
        return run.problem.residuals(params, batches), None

    shapes = jax.eval_shape(residuals, run.params, batches)
    state = solver.init(residuals, run.params, batches, options, *shapes, tags)
    arrays, rest = equinox.partition(state, equinox.is_array)

    def step(_: jax.Array, carry: tuple) -> tuple:
        state = equinox.combine(carry[1], rest)
        params, state, _ = solver.step(residuals, carry[0], batches, options, state, tags)
        return params, equinox.filter(state, equinox.is_array)

    return jax.lax.fori_loop(0, run.steps, step, (run.params, arrays))[0]


class Method(NamedTuple):
    """The first of `rows` is used to tune the rate, which starts at `rate` if there is one."""

    train: Callable[[Run], optax.Params]
    rows: tuple[int, ...]
    rate: float | None = None
    after_adam: bool = False


METHODS = {
    "spring": Method(_spring, (128,)),
    "ksgd": Method(functools.partial(_as_in_the_race, "ksgd"), (128, 48, 512), 0.05),
    "soap": Method(functools.partial(_as_in_the_race, "soap"), (128, 48, 512), 0.006),
    "adam": Method(functools.partial(_as_in_the_race, "adamw"), (128,), 0.006),
    "lbfgs": Method(_lbfgs, (512, 2048), after_adam=True),
    "ssbroyden": Method(_ssbroyden, (512, 2048), after_adam=True),
    "levenberg-marquardt": Method(_levenberg_marquardt, (512, 2048), after_adam=True),
}
