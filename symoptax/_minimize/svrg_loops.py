"""The paper's two loops around the caller's optimizer: an epoch of cheap steps, and a snapshot."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from symoptax._core import trees
from symoptax._core.trees import Tree
from symoptax._gradients.svrg import refresh, svrg
from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.convergence import Progress, confirm, tolerances
from symoptax._minimize.fitting import fit_mass
from symoptax._minimize.line_search import loss_change
from symoptax._minimize.objective import Objective
from symoptax._minimize.plan import Level, plan
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point
from symoptax._minimize.result import Status
from symoptax._minimize.run import Run, Settings

_FEWEST_STEPS = 16
_EPOCH_COST = 8  # In gradients of the whole data.
# Small batches need the fewest epochs, but below this many rows a step's overhead dominates.
_CPU_BATCH, _ACCELERATOR_BATCH = 48, 1024


class InnerLoop(NamedTuple):
    """The optimizer that runs inside `svrg`, and the shape of its epoch."""

    optimizer: optax.GradientTransformation
    batch_size: int
    steps: int

    @classmethod
    def of(
        cls,
        optimizer: optax.GradientTransformation,
        size: int,
        batch_size: int | None,
        steps: int | None,
    ) -> "InnerLoop":
        """Fills in the defaults: batches that suit the backend, and one pass over the data."""
        if batch_size is None and jax.default_backend() == "cpu":
            batch_size = min(math.isqrt(size), max(_CPU_BATCH, round(1.5 * size ** (1 / 3))))
        batch_size = min(size, batch_size or _ACCELERATOR_BATCH)
        return cls(optimizer, batch_size, steps or max(_FEWEST_STEPS, size // batch_size))


def _to_tree(objective: Objective, x: jax.Array) -> Tree:
    """The tree that the optimizer sees: the caller's, with None for what does not train."""
    template = objective.template
    return template.structure.unflatten(trees.real_coordinates(template.arrays)[1](x))


@functools.partial(jax.jit, static_argnames="inner")
def _first_state(objective: Objective, inner: InnerLoop, x: jax.Array) -> optax.OptState:
    return svrg(inner.optimizer).init(_to_tree(objective, x))


@functools.partial(jax.jit, static_argnames="inner")
def _epoch(
    objective: Objective,
    inner: InnerLoop,
    snapshot: Point,
    state: optax.OptState,
    key: jax.Array,
    number: jax.Array,
) -> tuple[jax.Array, jax.Array, optax.OptState]:
    """Returns the last iterate, one at random, and the optimizer's state.

    The batches are a random partition. Each takes one row from each run of neighbouring rows, so
    sorted data does no harm, and nothing is shuffled or copied. The runs start at a random row,
    so those left over change, and every row is equally likely to be in any batch.
    """
    optimizer, length = svrg(inner.optimizer), objective.size // inner.batch_size
    bits = jax.random.bits(jax.random.fold_in(key, number), (inner.batch_size + 2,), jnp.uint32)
    numbers = (bits >> 2).astype(jnp.int32)
    phases, first_row, chosen = numbers[:-2], numbers[-2], numbers[-1] % inner.steps
    starts = first_row % objective.size + length * jnp.arange(inner.batch_size, dtype=jnp.int32)

    def step(index: jax.Array, carry: tuple) -> tuple:
        params, drawn, state = carry
        batch = objective.take((starts + (phases + index) % length) % objective.size)

        def value_fn(params: Tree) -> jax.Array:
            return objective.loss(trees.real_coordinates(params)[0], batch)

        value, grads = trees.value_and_descent_gradient(value_fn, params)
        updates, state = optimizer.update(grads, state, params, value=value, value_fn=value_fn)
        drawn = optax.tree.where(index == chosen, params, drawn)
        return optax.apply_updates(params, updates), drawn, state

    params = _to_tree(objective, snapshot.x)
    carry = params, params, refresh(state, params, _to_tree(objective, snapshot.grad))
    params, drawn, state = jax.lax.fori_loop(jnp.int32(0), jnp.int32(inner.steps), step, carry)
    return trees.real_coordinates(params)[0], trees.real_coordinates(drawn)[0], state


def _examine(
    problem: Problem, level: Level, start: Point, point: Point, run: Run, progress: Progress
) -> tuple[Run, Progress]:
    """Ends the run if a snapshot is a minimum, by a mass that is fitted there."""
    eps = problem.objective.eps
    _, mass, unit = fit_mass(problem, level, point, start)
    mass = mass.focus(point.slope, None, unit, eps)
    gain, limits = mass.gain(point.slope), tolerances(point, mass, unit, start, eps)
    progress = progress.after(point, gain, limits)
    converged = progress.at_minimum(point, mass, gain, limits) & ~mass.saddle
    run = run._replace(best=backend.select(converged, point, run.best))
    return confirm(problem, run.end_if(converged, Status.CONVERGED), mass, unit), progress


def follow(problem: Problem, start: Point, settings: Settings, inner: InnerLoop, key: Array) -> Run:
    """Runs the optimizer as it is: nothing is tuned, and no epoch is taken back."""
    objective, xp = problem.objective, namespace(start.x)
    level = plan(problem, start.x)[-1]
    period = math.ceil(level.cost / _EPOCH_COST)  # So examining takes at most half the time.

    def epoch(carry: tuple) -> tuple:
        run, old, state, progress = carry
        moved = _epoch(objective, inner, old, state, key, run.epochs)
        x, drawn, state = moved if xp is np else jax.lax.stop_gradient(moved)
        new = problem.at(xp.asarray(x))
        improved = new.finite & (
            loss_change(run.best, new, 16 * objective.eps * abs(run.best.loss)) < 0
        )
        run = run.record(new, backend.select(improved, new, run.best), xp.asarray(drawn), settings)
        run = run.end_if(~new.finite, Status.DIVERGED)
        if settings.tol is None:
            examine = functools.partial(_examine, problem, level, start, new)
            due = new.finite & (run.epochs % period == 0)
            run, progress = backend.when(due, lambda c: examine(*c), (run, progress))
        return run, new, state, progress

    carry = Run.begin(start, settings), start, _first_state(objective, inner, start.x)
    return backend.loop(lambda c: c[0].going(settings), epoch, (*carry, Progress.begin(start)))[0]
