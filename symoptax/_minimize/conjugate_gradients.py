"""Preconditioned conjugate gradients, on NumPy or JAX arrays.

Unlike `jax.scipy.sparse.linalg.cg` it measures the residual by the preconditioner, so that columns
of any scale count alike, and it shows the caller why it stopped.
"""

from collections.abc import Callable
from typing import NamedTuple

from symoptax._minimize import backend
from symoptax._minimize.backend import Array, Operator, namespace


class Iterate(NamedTuple):
    """The state of a solve of Av = b with a preconditioner M.

    Attributes:
        steps: The steps so far.
        solution: v.
        residual: r = b - Av.
        direction: The next search direction p.
        error: rᵀM⁻¹r.
        indefinite: Whether the last direction had pᵀAp < 0.
    """

    steps: Array
    solution: Array
    residual: Array
    direction: Array
    error: Array
    indefinite: Array


def conjugate_gradients(
    product: Operator, precondition: Operator, b: Array, continues: Callable[[Iterate], Array]
) -> Iterate:
    """Steps from v = 0 for as long as `continues` holds, given products with A and with M⁻¹."""

    def step(old: Iterate) -> Iterate:
        image = product(old.direction)
        curvature = old.direction @ image
        length = old.error / curvature
        residual = old.residual - length * image
        preconditioned = precondition(residual)
        error = residual @ preconditioned
        return Iterate(
            steps=old.steps + 1,
            solution=old.solution + length * old.direction,
            residual=residual,
            direction=preconditioned + error / old.error * old.direction,
            error=error,
            indefinite=curvature < 0,
        )

    xp, direction = namespace(b), precondition(b)
    first = Iterate(xp.int32(0), xp.zeros_like(b), b, direction, b @ direction, xp.asarray(False))
    return backend.while_loop(continues, step, first)
