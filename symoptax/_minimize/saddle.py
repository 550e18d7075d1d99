"""Tells a saddle from a minimum, for any number of parameters."""

import numpy as np

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.conjugate_gradients import Iterate, conjugate_gradients
from symoptax._minimize.dense_mass import SADDLE_CURVATURE, DenseMass
from symoptax._minimize.fitting import Fit, sampled_hessian
from symoptax._minimize.problem import Problem

_MAX_STEPS = 300  # Enough to solve for a condition number of 1 / |SADDLE_CURVATURE|.
# The residual keeps all of b's part along a negative eigenvector. That part is standard normal, so
# the chance that it hides within this squared residual is under 1%.
_SOLVED = 1e-4


def is_saddle(problem: Problem, x: Array, fit: Fit, rows: int, wanted: Array) -> Array:
    """Whether A = H - SADDLE_CURVATURE·D is indefinite on the interior coordinates.

    A dense mass has factored H, so it knows. Otherwise this runs Lanczos's method in the form of
    conjugate gradients on Av = b, for a random b (Royer, O'Neill and Wright, 2020). Those cannot
    shrink the residual along a negative eigenvector until they meet a direction with pᵀAp < 0.
    They run on a sample of `rows` rows, and only if the answer is `wanted`.
    """
    mass, xp = fit.mass, namespace(x)
    if isinstance(mass, DenseMass):
        return mass.saddle

    def continues(last: Iterate) -> Array:
        return ~last.indefinite & (last.error > _SOLVED) & (last.steps < _MAX_STEPS)

    def search(_: Array) -> Array:
        hessian_times = sampled_hessian(problem.objective, x, rows, fit.is_sum)
        included = problem.interior(x) & ~mass.guessed
        normal = np.random.default_rng(0).normal(size=len(x) + len(mass.factor)).astype(x.dtype)
        # Its covariance is M, so the preconditioned problem favours no direction.
        b = (normal[: len(x)] + normal[len(x) :] @ mass.factor) / mass.scales
        return conjugate_gradients(
            lambda p: included * (hessian_times(p[None])[0] - SADDLE_CURVATURE * mass.diagonal * p),
            lambda residual: included * mass.solve(residual),
            included * b,
            continues,
        ).indefinite

    return backend.apply_if(wanted, search, xp.asarray(False))
