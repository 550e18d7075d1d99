"""The automatic method: L-BFGS steps from a mass that is refitted when that pays.

A mass is refitted, or replaced by that of a better level, once the epochs since the last fit have
cost as much as the new fit will. So no run spends much more on the wrong one of the two.
"""

import dataclasses
from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.active_set import feasible_step
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.convergence import Progress, check_dropped, lacks_curvature, tolerances
from symoptax._minimize.dense_mass import DenseMass
from symoptax._minimize.fitting import Fit, Mass, estimate_dispersion, fit_mass
from symoptax._minimize.line_search import line_search
from symoptax._minimize.noise import largest_offset, measure_noise
from symoptax._minimize.plan import Level, plan
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Face, Point
from symoptax._minimize.result import Status
from symoptax._minimize.run import Run, Settings
from symoptax._minimize.saddle import is_saddle
from symoptax._minimize.secants import Secants
from symoptax._minimize.traps import is_unbounded

# The longer a run has gone on, the less a few more epochs change the curvature. So a mass may be
# kept for this share of the gradients taken so far.
_DENSE_LIFE, _SKETCH_LIFE = 0.2, 0.9
# A mass is trusted within this squared distance of its fit, in dispersions. That moves a typical
# logit by under a half, which changes its curvature little.
_DENSE_RADIUS, _SKETCH_RADIUS = 0.1, 0.2
_EXACT_STEP = 1e-4  # A Newton step that leaves this share of the decrement shows a quadratic loss.
_NEWTON_EPOCHS = 10  # What even the best mass needs, and so no reason to look for a better one.
_SLOW_EPOCHS = 80  # After these, a sketch equilibrates even mild differences of scale.
# A sketch's tolerance suits curvatures down to this share of the coordinates' own, and columns up
# to this many spreads from zero. Beyond either, the gradient must come down further.
_ASSUMED_CURVATURE, _HARMLESS_OFFSET = 1e-3, 100


class _Usage(NamedTuple):
    """How the current mass has done.

    Attributes:
        gradients: The gradients taken with it.
        first_decrement: The decrement where it was fitted.
        quadratic: Whether its first step showed that the curvature is constant.
        stuck: Whether the last line search found nothing lower.
        expired: Whether to fit it again before the next epoch.
    """

    gradients: Array
    first_decrement: Array
    quadratic: Array
    stuck: Array
    expired: Array

    @classmethod
    def begin(cls, x: Array) -> "_Usage":
        xp, no = namespace(x), namespace(x).asarray(False)
        return cls(xp.int32(0), xp.zeros((), x.dtype), quadratic=no, stuck=no, expired=no)

    @property
    def just_fitted(self) -> Array:
        return self.gradients == 0

    def after(self, decrement: Array) -> "_Usage":
        exact = (self.gradients == 1) & (decrement <= _EXACT_STEP * self.first_decrement)
        return self._replace(
            first_decrement=backend.select(self.just_fitted, decrement, self.first_decrement),
            quadratic=self.quadratic | exact,
        )

    def forecast(self, decrement: Array, factor_to_go: Array) -> Array:
        """The gradients still needed at this mass's linear rate, or 0 if it is too new to tell."""
        xp = namespace(decrement)
        fall = xp.log(xp.fmax(self.first_decrement / decrement, 1))
        rate = fall / self.gradients.astype(decrement.dtype)
        return xp.where(self.gradients >= _NEWTON_EPOCHS, xp.log(factor_to_go) / rate, 0)


class _State(NamedTuple):
    """What a level carries between epochs.

    Attributes:
        run: The record.
        secants: The last steps s, and the changes y of the gradient.
        gamma: For a sketch, L-BFGS's factor on M⁻¹, which is sᵀy / yᵀM⁻¹y.
        least_curvature: For a sketch, the least sᵀy / sᵀDs that was seen or is to be expected.
        progress: Whether the run still improves.
        gradients: The gradients taken at this level.
        usage: How the current mass has done.
        leave: Whether to go on to the next level.
    """

    run: Run
    secants: Secants
    gamma: Array
    least_curvature: Array
    progress: Progress
    gradients: Array
    usage: _Usage
    leave: Array


class _Proposal(NamedTuple):
    """A step, the face that it lies in, the mass restricted to that, and the step's decrement."""

    step: Array
    face: Face | None
    mass: Mass
    decrement: Array


@dataclasses.dataclass(frozen=True)
class _Descent:
    """The epochs at one level: a loop over masses, around a loop over steps."""

    problem: Problem
    settings: Settings
    start: Point
    level: Level
    next_level: Level | None

    def continue_run(self, run: Run) -> Run:
        xp, x = namespace(run.best.x), run.best.x
        one = xp.ones((), x.dtype)
        # A column far from zero makes a flat direction with an intercept, which a sketch misses.
        offset = largest_offset(self.problem.objective, x) if self.level.rank else one
        state = _State(
            run=run,
            secants=Secants.empty(x, self.level.secants),
            gamma=one,
            least_curvature=_ASSUMED_CURVATURE / xp.maximum(offset / _HARMLESS_OFFSET, 1) ** 2,
            progress=Progress.begin(run.best),
            gradients=xp.int32(0),
            usage=_Usage.begin(x),
            leave=xp.asarray(False),
        )
        return backend.while_loop(self._keeps_level, self._use_one_mass, state).run

    def _keeps_level(self, state: _State) -> Array:
        return state.run.continues(self.settings) & ~state.leave

    def _keeps_mass(self, state: _State) -> Array:
        return self._keeps_level(state) & ~state.usage.expired

    def _use_one_mass(self, state: _State) -> _State:
        point, stuck = state.run.best, state.usage.stuck
        thorough = state.run.epochs >= _SLOW_EPOCHS
        fit = fit_mass(self.problem, self.level, point, self.start, thorough)
        # A dense mass knows more than old secants do, and a sketch far less.
        state = state._replace(
            secants=backend.apply_if(stuck | (not self.level.rank), Secants.forget, state.secants),
            gamma=backend.select(stuck, namespace(point.x).ones_like(state.gamma), state.gamma),
            usage=_Usage.begin(point.x),
        )
        return backend.while_loop(self._keeps_mass, lambda state: self._epoch(state, fit), state)

    def _epoch(self, state: _State, fit: Fit) -> _State:
        """Judges the current point, and steps on from it unless the run or the mass must end."""
        point, proposal = state.run.best, self._propose(state, fit)
        usage = state.usage.after(proposal.decrement)
        dispersion = self._dispersion(point, fit, usage)
        limits = tolerances(point, fit.mass, dispersion, self.start, self.problem.objective.eps)
        decrement = self._cautious_decrement(state, proposal)
        counted_before_refit = usage.just_fitted & (state.gradients > 0)
        progress = state.progress.after(point, decrement, limits)
        progress = backend.select(counted_before_refit, state.progress, progress)

        stationary = progress.stationary(point, fit.mass, decrement, limits)
        state = self._decide(
            state._replace(usage=usage, progress=progress),
            fit,
            stationary=stationary & (self.settings.tol is None),
            forecast=usage.forecast(proposal.decrement, decrement / limits.settled),
        )
        return backend.apply_if(
            self._keeps_mass(state),
            lambda state: self._step(state, proposal, dispersion, limits.loss_error),
            state._replace(run=check_dropped(self.problem, state.run, proposal.mass, dispersion)),
        )

    def _propose(self, state: _State, fit: Fit) -> _Proposal:
        """The L-BFGS step on the free coordinates."""
        point = state.run.best
        face = self.problem.face(point, fit.mass.diagonal)
        free = face.free if face else None
        mass = fit.mass.restrict(point.subgrad, free, fit.dispersion, self.problem.objective.eps)
        grad = point.subgrad * free if face else point.subgrad
        step = -state.secants.solve(lambda vector: state.gamma * mass.solve(vector), grad)
        # The secants come from the whole data, so they expose a sample that overstates curvature.
        decrement = namespace(step).fmax(mass.decrement(point.subgrad), -step @ grad / 2)
        return _Proposal(step * free if face else step, face, mass, decrement)

    def _dispersion(self, point: Point, fit: Fit, usage: _Usage) -> Array:
        """A quadratic loss keeps its mass, so its dispersion is measured anew as residuals fall."""

        def measure(_: Array) -> Array:
            noise = measure_noise(self.problem.objective, point.x)
            return estimate_dispersion(point, noise, fit.mass, self.start)

        return backend.apply_if(usage.quadratic, measure, fit.dispersion)

    def _cautious_decrement(self, state: _State, proposal: _Proposal) -> Array:
        """The decrement to judge by. A sketch's grows if flatter directions are in evidence."""
        if not self.level.rank:
            return proposal.decrement
        caution = _ASSUMED_CURVATURE / state.least_curvature
        return proposal.mass.decrement(state.run.best.subgrad) * caution

    def _mass_is_valid(self, state: _State, fit: Fit) -> Array:
        """Whether a mass that was fitted elsewhere can be trusted at the current point."""
        point, xp = state.run.best, namespace(fit.x)
        moved = fit.mass.squared_norm(point.x - fit.x) / state.gamma
        distance = xp.maximum(moved, 2 * state.usage.first_decrement)
        scale = xp.fmin(fit.dispersion, abs(point.loss))
        if isinstance(fit.mass, DenseMass):
            return (state.usage.quadratic | (distance <= _DENSE_RADIUS * scale)) & ~fit.mass.saddle
        return state.usage.quadratic | (distance <= _SKETCH_RADIUS * scale)

    def _refit_pays(self, state: _State) -> Array:
        """Whether the mass has been used for long enough to pay for a new one."""
        used, cost = state.usage.gradients, self.level.cost
        if self.level.rank:
            return (used >= cost) & (used >= _SKETCH_LIFE * state.gradients)
        return (used >= cost) & ((used >= _DENSE_LIFE * state.gradients) | (used >= 2 * cost))

    def _decide(self, state: _State, fit: Fit, stationary: Array, forecast: Array) -> _State:
        """Whether to stop, to refit, to go on to the next level, or to take a step."""
        run, usage, valid = state.run, state.usage, self._mass_is_valid(state, fit)
        # Only a valid mass may end the run. Any other is refitted, and asked again.
        finished = stationary & (usage.just_fitted | valid)
        expired = stationary | usage.stuck | (~valid & self._refit_pays(state))
        state = state._replace(usage=usage._replace(expired=expired & ~usage.just_fitted))
        stalled = state.progress.exhausted(fit.mass) & ~stationary

        if self.next_level is None:
            saddle = is_saddle(self.problem, run.best.x, fit, self.level.rows, wanted=finished)
            run = run.end_if(finished & saddle, Status.SADDLE).end_if(finished, Status.CONVERGED)
            return state._replace(run=run.end_if(stalled, Status.STALLED))

        trusted = finished & ~self._may_miss_a_direction(state, fit.mass)
        saddle = is_saddle(self.problem, run.best.x, fit, self.level.rows, wanted=trusted)
        # To leave costs a fit and some epochs. A forecast may err, so it must save a fit more.
        price = self.next_level.cost + _NEWTON_EPOCHS
        slow = (state.gradients >= price) | (forecast > price + self.next_level.cost) | usage.stuck
        return state._replace(
            run=run.end_if(trusted & ~saddle, Status.CONVERGED),
            leave=finished | stalled | (slow & ~stationary) | lacks_curvature(run.best, fit.mass),
        )

    def _may_miss_a_direction(self, state: _State, mass: Mass) -> Array:
        """Other rows may curve where a sample is flat, or where rounding has stopped a sketch."""
        if isinstance(mass, DenseMass):
            return mass.collinear(self.problem.objective.eps)
        return state.progress.settled(mass)

    def _step(
        self, state: _State, proposal: _Proposal, dispersion: Array, loss_error: Array
    ) -> _State:
        """Searches along the proposal, and records where that led."""
        old, eps = state.run.best, self.problem.objective.eps
        step, face, mass = proposal.step, proposal.face, proposal.mass
        if face:
            step = feasible_step(step, old, face, mass, state.gamma, dispersion, eps)
        search = line_search(self.problem, old, step, face, loss_error)
        new = search.best
        move, change = new.x - old.x, new.grad - old.grad
        change = change * face.free if face else change
        curved = move @ change > eps * abs(move @ old.subgrad)
        state = backend.apply_if(curved, lambda s: self._add_secant(s, mass, move, change), state)
        unbounded = is_unbounded(self.problem, self.start, old, new, mass.diagonal, ~curved)
        run = state.run.record(new, best=new, iterate=old.x, settings=self.settings)
        used = state.usage.gradients + search.trials
        return state._replace(
            run=run.end_if(unbounded, Status.UNBOUNDED),
            gradients=state.gradients + search.trials,
            usage=state.usage._replace(gradients=used, stuck=~move.any()),
        )

    def _add_secant(self, state: _State, mass: Mass, move: Array, change: Array) -> _State:
        state = state._replace(secants=state.secants.add(move, change))
        if not self.level.rank:
            return state
        curvature = move @ change
        relative = curvature / ((move * mass.diagonal) @ move)
        return state._replace(
            gamma=curvature / (change @ mass.solve(change)),
            least_curvature=namespace(move).minimum(relative, state.least_curvature),
        )


def descend(problem: Problem, start: Point, settings: Settings) -> Run:
    """Runs each level of the plan for as long as it is the cheaper way on."""
    run, levels = Run.begin(start, settings), plan(problem.objective, start.x)
    for level, next_level in zip(levels, [*levels[1:], None], strict=True):
        run = _Descent(problem, settings, start, level, next_level).continue_run(run)
    return run
