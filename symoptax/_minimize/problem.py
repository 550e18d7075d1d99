"""What is to be minimised."""

from typing import NamedTuple

import jax
import numpy as np

from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.objective import Objective
from symoptax._minimize.region import Face, Point, Region


class Problem(NamedTuple):
    """The caller's loss, with the L1 penalty and the bounds if there are any."""

    objective: Objective
    region: Region | None

    def point(self, x: Array, evaluated: jax.Array) -> Point:
        """The point at x, from the result of `Objective.value_and_grad`."""
        both = np.asarray(evaluated) if namespace(x) is np else jax.lax.stop_gradient(evaluated)
        loss, grad = both[-1], both[:-1]
        return self.region.point(x, loss, grad) if self.region else Point(x, loss, grad, grad)

    def at(self, x: Array) -> Point:
        """Evaluates the loss and the gradient on the whole data."""
        return self.point(x, self.objective.value_and_grad(x))

    def within_bounds(self, x: Array) -> Array:
        """The nearest point that the bounds allow."""
        return namespace(x).clip(x, self.region.low, self.region.high) if self.region else x

    def interior(self, x: Array) -> Array:
        """Which coordinates are at no kink."""
        return self.region.interior(x) if self.region else namespace(x).ones(len(x), bool)

    def face(self, point: Point, curvatures: Array) -> Face | None:
        """The face that the next step lies in, or None if the objective has no kinks."""
        return self.region.face(point, curvatures) if self.region else None
