"""The automatic method: quasi-Newton steps from a mass that is refitted when that pays.

A mass is refitted, or replaced by that of a better level, once the epochs since the last fit have
cost as much as the new fit will. So no run spends much more on the wrong one of the two.
"""

import dataclasses
from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.convergence import Progress, confirm, slopes_blindly, tolerances
from symoptax._minimize.dense_mass import DenseMass
from symoptax._minimize.fitting import Fit, Mass, fit_mass, loss_unit
from symoptax._minimize.line_search import line_search
from symoptax._minimize.noise import largest_offset, measure_noise
from symoptax._minimize.pinning import confine
from symoptax._minimize.plan import Level, plan
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Face, Point
from symoptax._minimize.result import Status
from symoptax._minimize.run import Run, Settings
from symoptax._minimize.secants import Secants
from symoptax._minimize.traps import runs_off

# The longer a run has gone on, the less a few more epochs change the curvature. So a mass may be
# kept for this share of the gradients taken so far.
_DENSE_LIFE, _SKETCH_LIFE = 0.2, 0.9
# A mass holds within this squared distance of its fit, in units of the loss.
_DENSE_NEAR, _SKETCH_NEAR = 0.1, 0.2
_EXACT_STEP = 1e-4  # A Newton step that leaves this share of the gain shows a quadratic loss.
_NEWTON_EPOCHS = 10  # What even the best mass needs, and so no reason to look for a better one.
_SLOW_EPOCHS = 80  # After these, a sketch evens out even mild differences of scale.
# A sketch's tolerance suits curvatures down to this share of the coordinates' own, and columns up
# to this many spreads from zero. Beyond either, the slope must come down further.
_FLAT, _HARMLESS_OFFSET = 1e-3, 100


class _Tenure(NamedTuple):
    """What is known of the current mass.

    Attributes:
        gradients: The gradients taken with it.
        first_gain: What was left to gain where it was fitted.
        quadratic: Whether its first step showed that the curvature is constant.
        stuck: Whether the last search found nothing lower.
        over: Whether to fit it again before the next epoch.
    """

    gradients: Array
    first_gain: Array
    quadratic: Array
    stuck: Array
    over: Array

    @classmethod
    def begin(cls, x: Array) -> "_Tenure":
        xp = namespace(x)
        no = xp.asarray(False)
        return cls(xp.int32(0), xp.zeros((), x.dtype), no, no, no)


class _State(NamedTuple):
    """What a level carries between epochs.

    Attributes:
        run: The record.
        secants: The last steps.
        stretch: For a sketch, the factor on the inverse mass that fits the last step.
        flattest: For a sketch, the least curvature to allow for, as a share of the usual.
        progress: How the run has fared of late.
        gradients: The gradients taken at this level.
        tenure: What is known of the current mass.
        leave: Whether to go on to the next level.
    """

    run: Run
    secants: Secants
    stretch: Array
    flattest: Array
    progress: Progress
    gradients: Array
    tenure: _Tenure
    leave: Array


class _Proposal(NamedTuple):
    """A step, the face that it lies in, the mass focused there, and the gain that it promises."""

    step: Array
    face: Face | None
    mass: Mass
    gain: Array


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
        one = xp.ones((), x.dtype)
        # A column far from zero makes a flat direction with an intercept, which a sketch misses.
        offset = largest_offset(self.problem.objective, x) if self.level.rank else one
        state = _State(
            run=run,
            secants=Secants.empty(x, self.level.secants),
            stretch=one,
            flattest=_FLAT / xp.maximum(offset / _HARMLESS_OFFSET, 1) ** 2,
            progress=Progress.begin(run.best),
            gradients=xp.int32(0),
            tenure=_Tenure.begin(x),
            leave=xp.asarray(False),
        )
        return backend.loop(self._continues, self._use_one_mass, state).run

    def _continues(self, state: _State) -> Array:
        return state.run.going(self.settings) & ~state.leave

    def _keeps_mass(self, state: _State) -> Array:
        return self._continues(state) & ~state.tenure.over

    def _use_one_mass(self, state: _State) -> _State:
        point, stuck = state.run.best, state.tenure.stuck
        fit = fit_mass(
            self.problem, self.level, point, self.start, state.run.epochs >= _SLOW_EPOCHS
        )
        # A dense mass knows more than old secants do, and a sketch far less.
        state = state._replace(
            secants=backend.when(stuck | (not self.level.rank), Secants.forget, state.secants),
            stretch=backend.select(stuck, namespace(point.x).ones_like(fit.unit), state.stretch),
            tenure=_Tenure.begin(point.x),
        )
        return backend.loop(self._keeps_mass, lambda state: self._epoch(state, fit), state)

    def _epoch(self, state: _State, fit: Fit) -> _State:
        """Judges the current point, and steps on from it unless the run or the mass must end."""
        point, objective, tenure = state.run.best, self.problem.objective, state.tenure
        proposal = self._propose(state, fit)
        just_fitted = tenure.gradients == 0
        exact = (tenure.gradients == 1) & (proposal.gain <= _EXACT_STEP * tenure.first_gain)
        tenure = tenure._replace(
            first_gain=backend.select(just_fitted, proposal.gain, tenure.first_gain),
            quadratic=tenure.quadratic | exact,
        )
        # The mass of a quadratic loss holds anywhere, but its unit falls with the residuals.
        unit = backend.when(
            tenure.quadratic,
            lambda _: loss_unit(point, measure_noise(objective, point.x), fit.mass, self.start),
            fit.unit,
        )
        limits = tolerances(point, fit.mass, unit, self.start, objective.eps)
        gain = proposal.gain
        if self.level.rank:
            gain = proposal.mass.gain(point.slope) * (_FLAT / state.flattest)
        seen_already = just_fitted & (state.gradients > 0)
        progress = state.progress.after(point, gain, limits)
        progress = backend.select(seen_already, state.progress, progress)

        state = self._decide(
            state._replace(tenure=tenure, progress=progress),
            fit,
            close=progress.at_minimum(point, fit.mass, gain, limits) & (self.settings.tol is None),
            forecast=_forecast(tenure, proposal.gain, gain / limits.acceptable),
        )
        state = state._replace(run=confirm(self.problem, state.run, proposal.mass, unit))
        return backend.when(
            self._keeps_mass(state), lambda s: self._advance(s, proposal, unit, limits.blur), state
        )

    def _propose(self, state: _State, fit: Fit) -> _Proposal:
        point = state.run.best
        face = self.problem.face(point, fit.mass.diagonal)
        free = face.free if face else None
        mass = fit.mass.focus(point.slope, free, fit.unit, self.problem.objective.eps)
        slope = point.slope * free if face else point.slope
        step = -state.secants.velocity(lambda p: state.stretch * mass.velocity(p), slope)
        # The secants come from the whole data, so they expose a sample that overstates curvature.
        gain = namespace(step).fmax(mass.gain(point.slope), -step @ slope / 2)
        return _Proposal(step * free if face else step, face, mass, gain)

    def _holds(self, state: _State, fit: Fit) -> Array:
        """Whether a mass that was fitted elsewhere can be trusted at the current point."""
        point, xp = state.run.best, namespace(fit.unit)
        moved = fit.mass.squared_length(point.x - fit.x) / state.stretch
        distance = xp.maximum(moved, 2 * state.tenure.first_gain)
        near = (_SKETCH_NEAR if self.level.rank else _DENSE_NEAR) * xp.fmin(
            fit.unit, abs(point.loss)
        )
        return (state.tenure.quadratic | (distance <= near)) & ~fit.mass.saddle

    def _has_served(self, state: _State) -> Array:
        """Whether the mass has been used for long enough to pay for a new one."""
        used, cost = state.tenure.gradients, self.level.cost
        if self.level.rank:
            return (used >= cost) & (used >= _SKETCH_LIFE * state.gradients)
        return (used >= cost) & ((used >= _DENSE_LIFE * state.gradients) | (used >= 2 * cost))

    def _decide(self, state: _State, fit: Fit, close: Array, forecast: Array) -> _State:
        """Whether to stop, to refit, or to go on. `close` says that the mass sees a minimum."""
        run, tenure, mass = state.run, state.tenure, fit.mass
        just_fitted, holds = tenure.gradients == 0, self._holds(state, fit)
        verdict = close & (just_fitted | holds)
        exhausted = state.progress.exhausted(mass) & ~close
        over = ~just_fitted & (close | tenure.stuck | (~holds & self._has_served(state)))
        state = state._replace(tenure=tenure._replace(over=over))
        if self.following is None:
            run = run.end_if(verdict & mass.saddle, Status.SADDLE).end_if(verdict, Status.CONVERGED)
            return state._replace(run=run.end_if(exhausted, Status.STALLED))

        # The rows that a sample lacks may curve where it is flat. A sketch that rounding has
        # stopped may have missed such a direction too.
        if isinstance(mass, DenseMass):
            doubtful = mass.saddle | mass.collinear(self.problem.objective.eps)
        else:
            doubtful = mass.saddle | state.progress.settled(mass)
        price = self.following.cost + _NEWTON_EPOCHS
        slow = (state.gradients >= price) | (forecast > price + self.following.cost) | tenure.stuck
        return state._replace(
            run=run.end_if(verdict & ~doubtful, Status.CONVERGED),
            leave=verdict | exhausted | (slow & ~close) | slopes_blindly(run.best, mass),
        )

    def _advance(self, state: _State, proposal: _Proposal, unit: Array, blur: Array) -> _State:
        """Takes a step, and learns from it."""
        old, eps = state.run.best, self.problem.objective.eps
        xp, (step, face, mass, _) = namespace(old.x), proposal
        if face:
            step = confine(step, old, face, mass, state.stretch, unit, eps)
        search = line_search(self.problem, old, step, face, blur)
        new = search.best
        move, change = new.x - old.x, new.grad - old.grad
        change = change * face.free if face else change
        curvature = move @ change
        curved = curvature > eps * abs(move @ old.slope)
        if self.level.rank:
            stretch = curvature / (change @ mass.velocity(change))
            flattest = xp.minimum(curvature / ((move * mass.diagonal) @ move), state.flattest)
            state = state._replace(
                stretch=backend.select(curved, stretch, state.stretch),
                flattest=backend.select(curved, flattest, state.flattest),
            )
        unbounded = runs_off(self.problem, self.start, old, new, mass.diagonal, ~curved)
        run = state.run.record(new, new, old.x, self.settings)
        used = state.tenure.gradients + search.trials
        return state._replace(
            run=run.end_if(unbounded, Status.UNBOUNDED),
            secants=backend.when(curved, lambda s: s.add(move, change), state.secants),
            gradients=state.gradients + search.trials,
            tenure=state.tenure._replace(gradients=used, stuck=~move.any()),
        )


def _forecast(tenure: _Tenure, gain: Array, factor_to_go: Array) -> Array:
    """The gradients that it would take to finish at this mass's pace, or 0 if it is too new."""
    xp = namespace(gain)
    pace = xp.log(xp.fmax(tenure.first_gain / gain, 1)) / tenure.gradients.astype(gain.dtype)
    return xp.where(tenure.gradients >= _NEWTON_EPOCHS, xp.log(factor_to_go) / pace, 0)


def descend(problem: Problem, start: Point, settings: Settings) -> Run:
    """Runs each level of the plan for as long as it is the cheaper way on."""
    run, levels = Run.begin(start, settings), plan(problem, start.x)
    for level, following in zip(levels, [*levels[1:], None], strict=True):
        run = _Descent(problem, settings, start, level, following).finish(run)
    return run
