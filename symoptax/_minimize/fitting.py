"""Measures a problem at a point: its mass and its dispersion."""

from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, Operator, namespace
from symoptax._minimize.dense_mass import DenseMass, fit_dense
from symoptax._minimize.low_rank_mass import LowRankMass, fit_low_rank
from symoptax._minimize.noise import Noise, measure_noise
from symoptax._minimize.objective import Objective
from symoptax._minimize.plan import Level
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point

Mass = DenseMass | LowRankMass


class Fit(NamedTuple):
    """What was measured at x. `is_sum` says whether the loss is a sum over the rows."""

    x: Array
    mass: Mass
    dispersion: Array
    is_sum: Array


def estimate_dispersion(point: Point, noise: Noise, mass: Mass, start: Point) -> Array:
    """The mean over the coordinates of Var(one row's gᵢ) / Hᵢᵢ.

    That is about the variance of the residuals for least squares, and 1 for a log-likelihood.
    """
    xp = namespace(point.x)
    ratios = noise.deviations * (noise.deviations / mass.diagonal) * ~mass.guessed
    estimates = xp.sort(ratios.sum(1)) / xp.maximum((~mass.guessed).sum(), 1).astype(ratios.dtype)
    # The median, since one outlier can be as large as it likes. NaN sorts last.
    median = estimates[(xp.maximum(xp.isfinite(estimates).sum(), 1) - 1) // 2]
    # For a loss that cannot be split into rows. The second term ignores a constant in the loss.
    fallback = xp.minimum(xp.abs(point.loss), mass.squared_norm(xp.abs(point.x) + xp.abs(start.x)))
    return backend.select(xp.isfinite(median), median, fallback)


def sampled_hessian(objective: Objective, x: Array, rows: int, is_sum: Array) -> Operator:
    """Multiplies the rows of a matrix by the whole Hessian, as estimated from a sample."""
    weight = namespace(x).where(is_sum, objective.size / rows, 1).astype(x.dtype)
    return lambda vectors: weight * objective.hessian_times(x, vectors, rows=rows)


def fit_mass(
    problem: Problem, level: Level, point: Point, start: Point, thorough: Array = True
) -> Fit:
    """Fits at a point of a run that began at `start`. See `fit_low_rank` for `thorough`."""
    objective, eps, xp = problem.objective, problem.objective.eps, namespace(point.x)
    noise, interior = measure_noise(objective, point.x), problem.interior(point.x)
    hessian_times = sampled_hessian(objective, point.x, level.rows, noise.is_sum)
    # With no curvature to go by, a coordinate moves by its own size, or by 1.
    guess = xp.abs(point.subgrad) / xp.maximum(xp.abs(point.x), 1)
    guess = xp.where(guess > 0, guess, 1)
    mass: Mass = (
        fit_low_rank(hessian_times, guess, interior, eps, rank=level.rank, thorough=thorough)
        if level.rank
        else fit_dense(hessian_times, guess, interior, eps)
    )
    dispersion = estimate_dispersion(point, noise, mass, start)
    if isinstance(mass, DenseMass):
        mass = mass.damp_symmetries(
            point.grad, lambda step: problem.at(point.x + step).grad, dispersion, eps
        )
    return Fit(point.x, mass, dispersion, noise.is_sum)
