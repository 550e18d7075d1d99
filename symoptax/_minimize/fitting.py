"""Measures a problem at a point: its mass, and the unit of its loss."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.dense_mass import DenseMass, fit_dense
from symoptax._minimize.low_rank_mass import LowRankMass, fit_low_rank
from symoptax._minimize.noise import Noise, measure_noise
from symoptax._minimize.plan import Level
from symoptax._minimize.problem import Problem
from symoptax._minimize.region import Point

Mass = DenseMass | LowRankMass


class Fit(NamedTuple):
    """The mass and the unit of the loss, as measured at x."""

    x: Array
    mass: Mass
    unit: Array


def loss_unit(point: Point, noise: Noise, mass: Mass, start: Point) -> Array:
    """The variance of one example's gradient over the curvature.

    That is about the variance of the residuals for least squares, and 1 for a log-likelihood.
    """
    xp = namespace(point.x)
    ratios = noise.deviations * (noise.deviations / mass.diagonal) * ~mass.blind
    estimates = xp.sort(ratios.sum(1)) / xp.maximum((~mass.blind).sum(), 1).astype(ratios.dtype)
    # The median, since one outlier can be as large as it likes. NaN sorts last.
    unit = estimates[(xp.maximum(xp.isfinite(estimates).sum(), 1) - 1) // 2]
    unsplit = xp.minimum(xp.abs(point.loss), mass.squared_length(xp.abs(point.x) + xp.abs(start.x)))
    return backend.select(xp.isfinite(unit), unit, unsplit)


def fit_mass(
    problem: Problem, level: Level, point: Point, start: Point, thorough: Array = True
) -> Fit:
    """Fits at a point of a run that began at `start`. See `fit_low_rank` for `thorough`."""
    objective, region, xp = problem.objective, problem.region, namespace(point.x)
    noise = measure_noise(objective, point.x)
    weight = xp.where(noise.is_sum, objective.size / level.rows, 1).astype(point.x.dtype)
    # With no curvature to go by, a coordinate moves by its own size, or by 1.
    guess = xp.abs(point.slope) / xp.maximum(xp.abs(point.x), 1)
    fit: Callable[..., Mass] = fit_dense
    if level.rank:
        fit = functools.partial(fit_low_rank, rank=level.rank, thorough=thorough)
    mass = fit(
        lambda vectors: weight * objective.hessian_times(point.x, vectors, rows=level.rows),
        xp.where(guess > 0, guess, 1),
        region.between_kinks(point.x) if region else xp.ones(len(guess), bool),
        objective.eps,
    )
    unit = loss_unit(point, noise, mass, start)
    if isinstance(mass, DenseMass):
        mass = mass.tested(point.grad, lambda s: problem.at(point.x + s).grad, unit, objective.eps)
    return Fit(point.x, mass, unit)
