"""When a point counts as a minimum.

Every test compares the loss that is still to be gained with a unit that the problem sets itself,
so none depends on the scales or offsets of the columns, or on a factor or a constant in the loss.
"""

from typing import NamedTuple

import numpy as np

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.dense_mass import DenseMass
from symoptax._minimize.fitting import Mass
from symoptax._minimize.line_search import loss_change
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point
from symoptax._minimize.result import Status
from symoptax._minimize.run import Run

# A sketch cannot bound the curvature from below, so the slope itself must come to this many eps.
_SKETCHED_SLOPE = 16
_ROUNDING_STEPS = 10  # How far from the minimum rounding may hold a parameter.
_LARGEST_GAP = 2e-5  # Of the unit. If rounding costs more, the type cannot hold the answer.
_CHANCE_FIT = 0.2  # Rounding errors that happen to fit the targets gain less, times 1/rows.
_LUCK = 1e3  # By chance, rounding seldom makes a gain smaller by more than this factor.
# Epochs without progress before rounding is taken to be the cause, and before giving up.
_DENSE_PATIENCE, _SKETCH_PATIENCE = (2, 16), (12, 60)


class Tolerances(NamedTuple):
    """Amounts of loss.

    Attributes:
        negligible: A gain that is not worth another epoch.
        acceptable: A gain that may be left once the epochs no longer reduce it.
        tolerable: A gain that may be left once the run has given up.
        blur: A change of the loss that may be only rounding.
    """

    negligible: Array
    acceptable: Array
    tolerable: Array
    blur: Array


def tolerances(point: Point, mass: Mass, unit: Array, start: Point, eps: float) -> Tolerances:
    """The tolerances at a point."""
    xp = namespace(point.x)
    count = xp.sum((point.slope != 0) | (point.x != 0)).astype(unit.dtype)
    # A minimum at zero has no rounding of its own, so the start's size counts a little.
    at_zero = (eps**2 * start.x * mass.diagonal) @ (eps**2 * start.x)
    rounding = (eps * point.x * mass.diagonal) @ (eps * point.x)
    # Large terms that cancel in the predictions cost more than the predictions' own rounding.
    predictions = eps * mass.squared_length(point.x)
    affordable = xp.maximum(_LARGEST_GAP * unit, (rounding < predictions) * predictions)
    # An outlier can inflate the unit, and a constant the loss, but seldom both.
    cautious = xp.minimum(unit, xp.abs(point.loss))
    held_back = xp.minimum(_ROUNDING_STEPS**2 * rounding, affordable)
    if isinstance(mass, DenseMass):
        negligible = count * eps**1.5 * cautious + xp.minimum(rounding, eps * cautious)
        acceptable = 32 * eps * unit + held_back
        tolerable = xp.maximum(acceptable, min(_LARGEST_GAP, eps**0.4) * unit)
    else:
        negligible = count * (_SKETCHED_SLOPE * eps) ** 2 * cautious
        acceptable = count * (4 * _SKETCHED_SLOPE * eps) ** 2 * unit
        acceptable += xp.minimum(rounding, affordable)
        tolerable = 16 * acceptable + held_back
    blur = 16 * (eps * xp.abs(point.loss) + xp.minimum(rounding, affordable)) + eps**0.5 * cautious
    return Tolerances(negligible + xp.minimum(at_zero, rounding), acceptable, tolerable, blur)


class Progress(NamedTuple):
    """How the run has fared of late.

    Attributes:
        mark: The point of the last clear improvement.
        least_gain: The least gain so far.
        idle: The epochs since the mark.
        scatter: The fading peak of the gains in idle epochs, which one lucky epoch cannot hide.
    """

    mark: Point
    least_gain: Array
    idle: Array
    scatter: Array

    @classmethod
    def begin(cls, point: Point) -> "Progress":
        """No improvement yet."""
        xp, zero = namespace(point.x), namespace(point.x).zeros_like(point.loss)
        return cls(point, zero + xp.inf, xp.int32(0), zero)

    def after(self, point: Point, gain: Array, limits: Tolerances) -> "Progress":
        """Notes an epoch. It improves if it halves the gain, or if the loss has clearly fallen."""
        xp = namespace(gain)
        fall = -loss_change(self.mark, point, limits.blur)
        fell = fall > xp.minimum(4 * xp.maximum(gain, self.scatter), _LUCK * limits.tolerable)
        fell |= self.mark.loss - point.loss > limits.blur / 16
        better = fell | (gain < self.least_gain / 2)
        improved = Progress(point, xp.minimum(gain, self.least_gain), xp.int32(0), self.scatter / 2)
        idled = self._replace(idle=self.idle + 1, scatter=xp.maximum(gain, self.scatter / 2))
        return backend.select(better, improved, idled)

    def settled(self, mass: Mass) -> Array:
        """Whether rounding seems to have stopped the run."""
        return self.idle >= _patience(mass)[0]

    def exhausted(self, mass: Mass) -> Array:
        """Whether it is time to give up."""
        return self.idle >= _patience(mass)[1]

    def at_minimum(self, point: Point, mass: Mass, gain: Array, limits: Tolerances) -> Array:
        """Whether nothing is left to gain by this mass, or nothing that rounding lets us gain."""
        worst = namespace(gain).clip(self.scatter, gain, _LUCK * gain)
        settled = self.settled(mass) & (worst <= limits.acceptable)
        settled |= self.exhausted(mass) & (worst <= limits.tolerable)
        return ((gain <= limits.negligible) | settled) & ~slopes_blindly(point, mass)


def slopes_blindly(point: Point, mass: Mass) -> Array:
    """Whether a coordinate has a slope, but showed no curvature to judge it by."""
    return (mass.blind & (point.slope != 0)).any()


def confirm(problem: Problem, run: Run, mass: Mass, unit: Array) -> Run:
    """Takes back convergence if the loss falls along what the focused mass took for collinear.

    There the gradient is mostly rounding, but a directional derivative is not, since it cancels
    within each row before it sums over them.
    """
    if not isinstance(mass, DenseMass):
        return run

    def look(status: Array) -> Array:
        point = run.best
        slope = problem.objective.slope_along(point.x, mass.dropped)
        slope = slope + (point.slope - point.grad) @ mass.dropped
        falls = slope**2 / 2 > (_LARGEST_GAP + _CHANCE_FIT / problem.objective.size) * unit
        return backend.select(falls, np.int32(Status.IMPRECISE), status)

    in_doubt = (run.status == Status.CONVERGED.value) & mass.dropped.any()
    return run._replace(status=backend.when(in_doubt, look, run.status))


def _patience(mass: Mass) -> tuple[int, int]:
    return _DENSE_PATIENCE if isinstance(mass, DenseMass) else _SKETCH_PATIENCE
