"""Limited-memory BFGS: corrects a mass by the changes of the gradient along the last few steps."""

from collections.abc import Callable
from typing import NamedTuple

from symoptax._minimize.backend import Array, namespace, put


class Secants(NamedTuple):
    """The compact form of Byrd, Nocedal and Schnabel (1994), in a ring buffer.

    Attributes:
        moves: The steps S, one in each row.
        changes: The changes Y of the gradient.
        inverse: The inverse of the part of SYᵀ that pairs a move with its own or a later change.
        added: How many pairs have been added.
    """

    moves: Array
    changes: Array
    inverse: Array
    added: Array

    @classmethod
    def empty(cls, like: Array, room: int) -> "Secants":
        """No pairs yet."""
        xp = namespace(like)
        moves, changes = (xp.zeros((room, len(like)), like.dtype) for _ in range(2))
        return cls(moves, changes, xp.zeros((room, room), like.dtype), xp.int32(0))

    def forget(self) -> "Secants":
        """Drops every pair."""
        return self._replace(inverse=0 * self.inverse)

    def add(self, move: Array, change: Array) -> "Secants":
        """Replaces the oldest pair. The curvature move·change must be positive."""
        slot = self.added % len(self.moves)
        root = namespace(move).sqrt(move @ change)  # Every pair is stored with a curvature of 1.
        move, change = move / root, change / root
        inverse = put(put(self.inverse, slot, 0), (slice(None), slot), 0)
        column = put(-inverse @ (self.moves @ change), slot, 1)
        return Secants(
            put(self.moves, slot, move),
            put(self.changes, slot, change),
            put(inverse, (slice(None), slot), column),
            self.added + 1,
        )

    def velocity(self, initial: Callable[[Array], Array], momentum: Array) -> Array:
        """The corrected inverse mass times a vector, given the same product before correction."""
        weights = self.inverse @ (self.moves @ momentum)
        rest = initial(momentum - weights @ self.changes)
        return rest + ((weights - self.changes @ rest) @ self.inverse) @ self.moves
