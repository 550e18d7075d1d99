"""When a point counts as a minimum.

Every test compares the decrement with the dispersion, so none depends on the scales or offsets of
the columns, or on a factor or a constant in the loss.
"""

from typing import NamedTuple

import numpy as np

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.dense_mass import DenseMass
from symoptax._minimize.fitting import Mass
from symoptax._minimize.line_search import LOSS_ROUNDING, loss_change
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point
from symoptax._minimize.result import Status
from symoptax._minimize.run import Run

# In eps of the dispersion. A smaller decrement would hardly show in the computed loss.
_DENSE_DECREMENT = 32
# A sketch cannot bound the curvature from below, so the gradient itself must come to this many eps.
_SKETCH_GRADIENT = 16
_SKETCH_EASING = 16  # A sketch's next looser tolerance allows four times the gradient.
_ROUNDING_STEPS = 10  # How far from the minimum rounding may hold a parameter.
_LARGEST_GAP = 2e-5  # Of the dispersion. If rounding costs more, the type cannot hold the answer.
_GAP_EXPONENT = 0.4  # In float64 the largest gap is eps to this power, which is 5e-7.
_CHANCE_FIT = 0.4  # Rounding errors that happen to fit the targets gain less, times 1/rows.
_LUCK = 1e3  # By chance, rounding seldom makes a decrement smaller by more than this factor.
_CLEAR_FALL = 4  # A fall of this many decrements is more than the gradient's noise explains.


class _Patience(NamedTuple):
    """Epochs without progress before each looser tolerance applies, and before giving up.

    The decrement is by then mostly rounding, so it gets several chances to meet the last one.
    """

    settled: int
    loosest: int
    give_up: int


def _patience(mass: Mass) -> _Patience:
    """Newton's method improves at every step, but L-BFGS from a sketch has long pauses."""
    return _Patience(2, 16, 24) if isinstance(mass, DenseMass) else _Patience(12, 60, 90)


class Tolerances(NamedTuple):
    """Amounts of loss.

    Attributes:
        strict: A decrement that is not worth another epoch.
        settled: A decrement that may be left once the epochs no longer reduce it.
        loosest: A decrement that may be left when the run is about to give up.
        loss_error: A change of the loss that may be only rounding.
    """

    strict: Array
    settled: Array
    loosest: Array
    loss_error: Array


def _cost_of_error(x: Array, mass: Mass, error: float) -> Array:
    """Σ Dᵢ(error·xᵢ)², which is about what that relative error in x adds to the loss."""
    return (error * x * mass.diagonal) @ (error * x)


def tolerances(point: Point, mass: Mass, dispersion: Array, start: Point, eps: float) -> Tolerances:
    """Each is a share of the dispersion, plus an allowance for the rounding of x."""
    xp = namespace(point.x)
    count = xp.sum((point.subgrad != 0) | (point.x != 0)).astype(dispersion.dtype)
    # An outlier can inflate the dispersion, and a constant the loss, but seldom both.
    scale = xp.minimum(dispersion, xp.abs(point.loss))

    rounding = _cost_of_error(point.x, mass, eps)
    # Large terms that cancel in the predictions cost more than the predictions' own rounding.
    prediction_error = eps * mass.squared_norm(point.x)
    cap = xp.maximum(_LARGEST_GAP * dispersion, (rounding < prediction_error) * prediction_error)
    one_step = xp.minimum(rounding, cap)
    many_steps = xp.minimum(_ROUNDING_STEPS**2 * rounding, cap)
    # A minimum at zero has no rounding of its own, so the start's size counts a little.
    at_zero = xp.minimum(_cost_of_error(start.x, mass, eps**2), rounding)

    if isinstance(mass, DenseMass):
        # The parameters are then right to eps^¾, since the loss is quadratic in their error.
        strict = count * eps**1.5 * scale + xp.minimum(rounding, eps * scale)
        settled = _DENSE_DECREMENT * eps * dispersion + many_steps
        loosest = xp.maximum(settled, min(_LARGEST_GAP, eps**_GAP_EXPONENT) * dispersion)
    else:
        share = count * (_SKETCH_GRADIENT * eps) ** 2
        strict = share * scale
        settled = _SKETCH_EASING * share * dispersion + one_step
        loosest = _SKETCH_EASING * settled + many_steps
    loss_error = LOSS_ROUNDING * (eps * xp.abs(point.loss) + one_step) + eps**0.5 * scale
    return Tolerances(strict + at_zero, settled, loosest, loss_error)


class Progress(NamedTuple):
    """Whether the run still improves.

    Attributes:
        reference: The point of the last clear improvement.
        least_decrement: The least decrement so far.
        idle_epochs: The epochs since the reference.
        peak_decrement: The largest decrement of the idle epochs, halved at every epoch. One lucky
            epoch cannot hide it.
    """

    reference: Point
    least_decrement: Array
    idle_epochs: Array
    peak_decrement: Array

    @classmethod
    def begin(cls, point: Point) -> "Progress":
        """No improvement yet."""
        xp, zero = namespace(point.x), namespace(point.x).zeros_like(point.loss)
        return cls(point, zero + xp.inf, idle_epochs=xp.int32(0), peak_decrement=zero)

    def after(self, point: Point, decrement: Array, limits: Tolerances) -> "Progress":
        """Notes an epoch. It improves if it halves the decrement, or the loss clearly falls."""
        xp, faded = namespace(decrement), self.peak_decrement / 2
        noise = _CLEAR_FALL * xp.maximum(decrement, self.peak_decrement)
        fall = -loss_change(self.reference, point, limits.loss_error)
        fell = fall > xp.minimum(noise, _LUCK * limits.loosest)
        fell |= self.reference.loss - point.loss > limits.loss_error / LOSS_ROUNDING
        improved = Progress(point, xp.minimum(decrement, self.least_decrement), xp.int32(0), faded)
        idled = self._replace(
            idle_epochs=self.idle_epochs + 1, peak_decrement=xp.maximum(decrement, faded)
        )
        return backend.select(fell | (decrement < self.least_decrement / 2), improved, idled)

    def settled(self, mass: Mass) -> Array:
        """Whether rounding seems to have stopped the run."""
        return self.idle_epochs >= _patience(mass).settled

    def exhausted(self, mass: Mass) -> Array:
        """Whether it is time to give up."""
        return self.idle_epochs >= _patience(mass).give_up

    def stationary(self, point: Point, mass: Mass, decrement: Array, limits: Tolerances) -> Array:
        """Whether nothing is left to gain by this mass, or nothing that rounding allows."""
        worst = namespace(decrement).clip(self.peak_decrement, decrement, _LUCK * decrement)
        small = (decrement <= limits.strict) | (self.settled(mass) & (worst <= limits.settled))
        small |= (self.idle_epochs >= _patience(mass).loosest) & (worst <= limits.loosest)
        return small & ~lacks_curvature(point, mass)


def lacks_curvature(point: Point, mass: Mass) -> Array:
    """Whether a coordinate has a gradient, but showed no curvature to judge it by."""
    return (mass.guessed & (point.subgrad != 0)).any()


def check_dropped(problem: Problem, run: Run, mass: Mass, dispersion: Array) -> Run:
    """Takes back convergence if the loss falls along what the mass took for collinear.

    There the gradient is mostly rounding, but a directional derivative is not, since it cancels
    within each row before it sums over them.
    """
    if not isinstance(mass, DenseMass):
        return run

    def check(status: Array) -> Array:
        point = run.best
        slope = problem.objective.slope_along(point.x, mass.dropped)
        slope = slope + (point.subgrad - point.grad) @ mass.dropped
        falls = slope**2 / 2 > (_LARGEST_GAP + _CHANCE_FIT / problem.objective.size) * dispersion
        return backend.select(falls, np.int32(Status.IMPRECISE), status)

    in_doubt = (run.status == Status.CONVERGED.value) & mass.dropped.any()
    return run._replace(status=backend.apply_if(in_doubt, check, run.status))
