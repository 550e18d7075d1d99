"""Limited-memory BFGS: corrects a mass by the changes of the gradient along the last few steps."""

from typing import NamedTuple

from symoptax._minimize.backend import Array, Operator, namespace, set_at


class Secants(NamedTuple):
    """The compact form of Byrd, Nocedal and Schnabel (1994), in a ring buffer.

    Attributes:
        moves: The steps S, one in each row.
        changes: The changes Y of the gradient.
        inverse: R⁻¹, where R is the part of SYᵀ that pairs a move with its own or a later change.
        added: How many pairs have been added.
    """

    moves: Array
    changes: Array
    inverse: Array
    added: Array

    @classmethod
    def empty(cls, like: Array, memory: int) -> "Secants":
        """No pairs yet."""
        xp = namespace(like)
        moves, changes = (xp.zeros((memory, len(like)), like.dtype) for _ in range(2))
        return cls(moves, changes, xp.zeros((memory, memory), like.dtype), xp.int32(0))

    def forget(self) -> "Secants":
        """Drops every pair."""
        return self._replace(inverse=0 * self.inverse)

    def add(self, move: Array, change: Array) -> "Secants":
        """Replaces the oldest pair by one with s·y > 0. R⁻¹ gains the column (-R⁻¹Sy, 1)."""
        slot = self.added % len(self.moves)
        root = namespace(move).sqrt(move @ change)  # Every pair is stored with a curvature of 1.
        move, change = move / root, change / root
        inverse = set_at(set_at(self.inverse, slot, 0), (slice(None), slot), 0)
        column = set_at(-inverse @ (self.moves @ change), slot, 1)
        return Secants(
            set_at(self.moves, slot, move),
            set_at(self.changes, slot, change),
            set_at(inverse, (slice(None), slot), column),
            self.added + 1,
        )

    def solve(self, initial: Operator, vector: Array) -> Array:
        """The corrected inverse mass times v, given the same product before correction.

        With a = R⁻¹Sv and r = initial(v - Yᵀa), that is r + SᵀR⁻ᵀ(a - Yr).
        """
        a = self.inverse @ (self.moves @ vector)
        r = initial(vector - a @ self.changes)
        return r + ((a - self.changes @ r) @ self.inverse) @ self.moves
