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
from symoptax._minimize.convergence import Progress, check_dropped, tolerances
from symoptax._minimize.fitting import fit_mass
from symoptax._minimize.inputs import to_vector
from symoptax._minimize.line_search import LOSS_ROUNDING, loss_change
from symoptax._minimize.objective import Objective
from symoptax._minimize.plan import Level, plan
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point
from symoptax._minimize.result import Status
from symoptax._minimize.run import Run, Settings
from symoptax._minimize.saddle import is_saddle

_FEWEST_STEPS = 16  # With fewer, an epoch on a tiny data set would be mostly overhead.
_EPOCH_COST = 8  # In gradients of the whole data.
# Small batches need the fewest epochs, but below this many rows a step's overhead dominates.
_CPU_BATCH, _ACCELERATOR_BATCH = 48, 1024
_BATCH_GROWTH = 1.5  # Times ∛rows, which passes 48 at about 30,000 rows.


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
            batch_size = min(
                math.isqrt(size), max(_CPU_BATCH, round(_BATCH_GROWTH * size ** (1 / 3)))
            )
        batch_size = min(size, batch_size or _ACCELERATOR_BATCH)
        return cls(optimizer, batch_size, steps or max(_FEWEST_STEPS, size // batch_size))


class _Iterates(NamedTuple):
    """The last parameters of an epoch, those of a random step, and the optimizer's state."""

    last: Tree
    drawn: Tree
    optimizer_state: optax.OptState


class _State(NamedTuple):
    """What is carried between epochs."""

    run: Run
    snapshot: Point
    optimizer_state: optax.OptState
    progress: Progress


@functools.partial(jax.jit, static_argnames="inner")
def _first_state(objective: Objective, inner: InnerLoop, x: jax.Array) -> optax.OptState:
    return svrg(inner.optimizer).init(objective.template.trainable_at(x))


@functools.partial(jax.jit, static_argnames="inner")
def _epoch(
    objective: Objective,
    inner: InnerLoop,
    snapshot: Point,
    state: optax.OptState,
    key: jax.Array,
    number: jax.Array,
) -> _Iterates:
    """Runs the inner loop from a snapshot, and returns its iterates as vectors.

    The batches are stratified: each takes one row from each stratum of neighbouring rows. So sorted
    data does no harm, and nothing is shuffled or copied. The strata start at a random row, so the
    rows left over change, and every row is equally likely to be in any batch.
    """
    optimizer, stratum = svrg(inner.optimizer), objective.size // inner.batch_size
    bits = jax.random.bits(jax.random.fold_in(key, number), (inner.batch_size + 2,), jnp.uint32)
    integers = (bits >> 2).astype(jnp.int32)  # Of 30 bits, so that adding a step cannot overflow.
    phases, first_row, drawn_step = integers[:-2], integers[-2], integers[-1] % inner.steps
    starts = first_row % objective.size + stratum * jnp.arange(inner.batch_size, dtype=jnp.int32)

    def step(index: jax.Array, old: _Iterates) -> _Iterates:
        batch = objective.take((starts + (phases + index) % stratum) % objective.size)

        def value_fn(params: Tree) -> jax.Array:
            return objective.loss(to_vector(params), batch)

        value, grads = trees.value_and_descent_gradient(value_fn, old.last)
        updates, state = optimizer.update(
            grads, old.optimizer_state, old.last, value=value, value_fn=value_fn
        )
        drawn = optax.tree.where(index == drawn_step, old.last, old.drawn)
        return _Iterates(optax.apply_updates(old.last, updates), drawn, state)

    params, grad = map(objective.template.trainable_at, (snapshot.x, snapshot.grad))
    first = _Iterates(last=params, drawn=params, optimizer_state=refresh(state, params, grad))
    end = jax.lax.fori_loop(jnp.int32(0), jnp.int32(inner.steps), step, first)
    return end._replace(last=to_vector(end.last), drawn=to_vector(end.drawn))


def _test_convergence(problem: Problem, level: Level, start: Point, state: _State) -> _State:
    """Ends the run if the snapshot is a minimum, by a mass that is fitted there."""
    point, eps = state.snapshot, problem.objective.eps
    fit = fit_mass(problem, level, point, start)
    mass = fit.mass.restrict(point.subgrad, None, fit.dispersion, eps)
    decrement = mass.decrement(point.subgrad)
    limits = tolerances(point, mass, fit.dispersion, start, eps)
    progress = state.progress.after(point, decrement, limits)
    stationary = progress.stationary(point, mass, decrement, limits)
    converged = stationary & ~is_saddle(problem, point.x, fit, level.rows, wanted=stationary)
    run = state.run._replace(best=backend.select(converged, point, state.run.best))
    run = check_dropped(problem, run.end_if(converged, Status.CONVERGED), mass, fit.dispersion)
    return state._replace(run=run, progress=progress)


def run_svrg(
    problem: Problem, start: Point, settings: Settings, inner: InnerLoop, key: Array
) -> Run:
    """Runs the optimizer as it is: nothing is tuned, and no epoch is taken back."""
    objective, xp = problem.objective, namespace(start.x)
    level = plan(objective, start.x)[-1]
    test = functools.partial(_test_convergence, problem, level, start)
    period = math.ceil(level.cost / _EPOCH_COST)  # So the test takes at most half the time.

    def epoch(state: _State) -> _State:
        run = state.run
        end = _epoch(objective, inner, state.snapshot, state.optimizer_state, key, run.epochs)
        end = end if xp is np else jax.lax.stop_gradient(end)
        new = problem.at(xp.asarray(end.last))
        change = loss_change(run.best, new, LOSS_ROUNDING * objective.eps * abs(run.best.loss))
        best = backend.select(new.finite & (change < 0), new, run.best)
        run = run.record(new, best, xp.asarray(end.drawn), settings)
        run = run.end_if(~new.finite, Status.DIVERGED)
        state = _State(run, new, end.optimizer_state, state.progress)
        if settings.tol is not None:
            return state
        return backend.apply_if(new.finite & (run.epochs % period == 0), test, state)

    optimizer_state = _first_state(objective, inner, start.x)
    first = _State(Run.begin(start, settings), start, optimizer_state, Progress.begin(start))
    return backend.while_loop(lambda state: state.run.continues(settings), epoch, first).run
