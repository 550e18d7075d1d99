"""The automatic method: quasi-Newton steps from a mass that is refitted when that pays.

A mass is refitted, or replaced by that of a better level, once the epochs since the last fit have
cost as much as the new fit will. So no run spends much more on the wrong one of the two.
"""

import dataclasses
from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.convergence import Progress, confirm, loss_unit, slopes_blindly, tolerances
from symoptax._minimize.dense_mass import DenseMass
from symoptax._minimize.line_search import line_search
from symoptax._minimize.pinning import confine
from symoptax._minimize.plan import Level, Mass, plan
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Face, Point
from symoptax._minimize.result import Status
from symoptax._minimize.run import Run, Settings
from symoptax._minimize.secants import Secants
from symoptax._minimize.traps import leave_plateau, runs_off

# The longer a run has gone on, the less a few more epochs change the curvature. So a mass is kept
# for at least this share of the gradients taken so far.
_DENSE_LIFE, _SKETCH_LIFE = 0.2, 0.7
_SLOW_EPOCHS = 80
_NEAR = 0.02  # A mass holds within this squared distance, in units of the loss, of its fit.
_EXACT_STEP = 1e-4  # A Newton step that leaves this share of the gain shows a quadratic loss.
_NEWTON_EPOCHS = 10  # What even the best mass needs, and so no reason to look for a better one.


class State(NamedTuple):
    """What a level carries between epochs.

    Attributes:
        run: The record.
        secants: The last steps.
        stretch: The factor on the inverse of a sketched mass that fits the last step.
        progress: How the run has fared of late.
        stuck: Whether the last search found nothing lower.
        spent: The gradients taken at this level.
        since_fit: The gradients taken with this mass.
        gain_at_fit: What was left to gain where this mass was fitted.
        quadratic: Whether its first step showed that the curvature is constant.
        refit: Whether to fit the mass again before the next epoch.
        leave: Whether to go on to the next level.
    """

    run: Run
    secants: Secants
    stretch: Array
    progress: Progress
    stuck: Array
    spent: Array
    since_fit: Array
    gain_at_fit: Array
    quadratic: Array
    refit: Array
    leave: Array


class _Proposal(NamedTuple):
    """A step, with the face that it lies in and the mass focused there."""

    step: Array
    face: Face | None
    mass: Mass


@dataclasses.dataclass(frozen=True)
class _Descent:
    """The epochs at one level. `following` is the next level, if there is one."""

    problem: Problem
    settings: Settings
    start: Point
    level: Level
    following: Level | None

    def finish(self, run: Run) -> Run:
        xp, x = namespace(run.best.x), run.best.x
        flags = dict.fromkeys(("stuck", "quadratic", "refit", "leave"), xp.asarray(False))
        state = State(
            run=run,
            secants=Secants.empty(x, self.level.secants),
            stretch=xp.ones((), x.dtype),
            progress=Progress.begin(run.best),
            spent=xp.int32(0),
            since_fit=xp.int32(0),
            gain_at_fit=xp.zeros((), x.dtype),
            **flags,
        )
        return backend.loop(self._continues, self._use_one_mass, state).run

    def _continues(self, state: State) -> Array:
        return state.run.going(self.settings) & ~state.leave

    def _keeps_mass(self, state: State) -> Array:
        return self._continues(state) & ~state.refit

    def _use_one_mass(self, state: State) -> State:
        point, xp = state.run.best, namespace(state.run.best.x)
        noise = self.problem.noise(point.x)
        mass = self.level.fit(self.problem, point, noise.is_sum, state.run.epochs >= _SLOW_EPOCHS)
        unit = loss_unit(point, noise, mass, self.start)
        # A dense mass knows more than old secants do, and a sketch far less.
        forget = state.stuck | (self.level.rank is None)
        state = state._replace(
            secants=backend.when(forget, Secants.forget, state.secants),
            stretch=backend.select(state.stuck, xp.ones_like(unit), state.stretch),
            stuck=xp.asarray(False),
            since_fit=xp.int32(0),
            quadratic=xp.asarray(False),
            refit=xp.asarray(False),
        )
        return backend.loop(self._keeps_mass, lambda s: self._epoch(s, mass, point, unit), state)

    def _epoch(self, state: State, mass: Mass, fitted_at: Point, unit: Array) -> State:
        point, eps = state.run.best, self.problem.objective.eps
        xp, face = namespace(point.x), self.problem.face(point, mass.diagonal)
        focused = mass.focus(point.slope, face.free if face else None, unit, eps)
        slope = point.slope * face.free if face else point.slope
        step = -state.secants.velocity(lambda p: state.stretch * focused.velocity(p), slope)
        proposal = _Proposal(step * face.free if face else step, face, focused)

        gain = focused.gain(point.slope)
        # The secants come from the whole data, so they expose a sample that overstates curvature.
        promised = xp.fmax(gain, -step @ slope / 2)
        gain = promised if isinstance(mass, DenseMass) else gain
        limits = tolerances(point, mass, unit, self.start, eps)
        just_fitted = state.since_fit == 0
        exact = (state.since_fit == 1) & (promised <= _EXACT_STEP * state.gain_at_fit)
        progress = state.progress.after(point, gain, limits)
        state = state._replace(
            progress=backend.select(just_fitted & (state.spent > 0), state.progress, progress),
            gain_at_fit=backend.select(just_fitted, promised, state.gain_at_fit),
            quadratic=state.quadratic | exact,
        )
        moved = mass.squared_length(point.x - fitted_at.x) / state.stretch
        distance = xp.maximum(moved, 2 * state.gain_at_fit)
        fresh = state.quadratic | (distance <= _NEAR * xp.minimum(unit, abs(point.loss)))
        at_minimum = state.progress.at_minimum(point, mass, gain, limits)
        state = self._decide(state, mass, at_minimum, fresh)
        state = state._replace(run=confirm(self.problem, state.run, focused, unit))
        return backend.when(
            self._keeps_mass(state), lambda s: self._advance(s, proposal, unit, limits.blur), state
        )

    def _decide(self, state: State, mass: Mass, at_minimum: Array, fresh: Array) -> State:
        """Whether to stop, to refit, or to go on. `fresh` says that the mass still holds."""
        objective, run = self.problem.objective, state.run
        just_fitted = state.since_fit == 0
        close = at_minimum & (self.settings.tol is None)
        verdict = close & (just_fitted | (fresh & ~mass.saddle))
        exhausted = state.progress.exhausted(mass) & ~close
        age = state.spent * (_SKETCH_LIFE if self.level.rank else _DENSE_LIFE)
        outdated = ~fresh & (state.since_fit >= self.level.cost) & (state.since_fit >= age)
        state = state._replace(refit=~just_fitted & (close | state.stuck | outdated))
        if self.following is None:
            run = run.end_if(verdict & mass.saddle, Status.SADDLE).end_if(verdict, Status.CONVERGED)
            return state._replace(run=run.end_if(exhausted, Status.STALLED))

        # The rows that a sample lacks may curve where it is flat. A sketch that rounding has
        # stopped may have missed such a direction too.
        if isinstance(mass, DenseMass):
            doubtful = mass.saddle | mass.collinear(objective.eps)
        else:
            doubtful = mass.saddle | state.progress.settled(mass)
        slow = state.stuck | (state.spent >= self.following.cost + _NEWTON_EPOCHS)
        return state._replace(
            run=run.end_if(verdict & ~doubtful, Status.CONVERGED),
            leave=verdict | exhausted | (slow & ~close) | slopes_blindly(run.best, mass),
        )

    def _advance(self, state: State, proposal: _Proposal, unit: Array, blur: Array) -> State:
        """Takes a step, and learns from it."""
        old, eps = state.run.best, self.problem.objective.eps
        xp, (step, face, mass) = namespace(old.x), proposal
        if face:
            step = confine(step, old, face, mass, state.stretch, unit, eps)
        search = line_search(self.problem, old, step, face, blur)
        new = search.best
        move, change = new.x - old.x, new.grad - old.grad
        change = change * face.free if face else change
        curvature = move @ change
        curved = curvature > eps * xp.abs(move @ old.slope)
        stretch = state.stretch
        if not isinstance(mass, DenseMass):
            stretch = xp.where(curved, curvature / (change @ mass.velocity(change)), stretch)
        unbounded = runs_off(self.problem, self.start, old, new, mass.diagonal, ~curved)
        run = state.run.record(new, new, old.x, self.settings)
        return state._replace(
            run=run.end_if(unbounded, Status.UNBOUNDED),
            secants=backend.when(curved, lambda s: s.add(move, change), state.secants),
            stretch=stretch,
            stuck=~move.any(),
            spent=state.spent + search.trials,
            since_fit=state.since_fit + search.trials,
        )


def descend(problem: Problem, start: Point, settings: Settings) -> Run:
    """Runs each level of the plan for as long as it is the cheaper way on."""
    start = leave_plateau(problem, start)
    run, levels = Run.begin(start, settings), plan(problem, start.x)
    for level, following in zip(levels, [*levels[1:], None], strict=True):
        run = _Descent(problem, settings, start, level, following).finish(run)
    return run
