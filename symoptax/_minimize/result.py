"""What `minimize` returns."""

import enum
from typing import NamedTuple

import jax
import optax


class Status(enum.IntEnum):
    """Why `minimize` stopped."""

    CONVERGED = 0
    MAX_EPOCHS = 1
    BAD_START = 2
    DIVERGED = 3
    STALLED = 4


_MESSAGES = {
    Status.CONVERGED: "The gradient is within the tolerance.",
    Status.MAX_EPOCHS: "The epochs ran out. Raise `max_epochs` or `tol`, or go on from `params`.",
    Status.BAD_START: "The first loss or gradient is not finite. Look for NaN in data or `params`.",
    Status.DIVERGED: "The loss stopped being finite. Lower the optimizer's rate, or pass none.",
    Status.STALLED: "No step lowers the loss. It may not be smooth, or `tol` may need float64.",
}


class History(NamedTuple):
    """Entry k describes the snapshot after k epochs, kept or not. Entries past the end are NaN."""

    loss: jax.Array
    grad_norm: jax.Array


class MinimizeResult(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
        params: The best finite snapshot, in at least float32.
        loss: The loss there, over all the data.
        grad_norm: The norm of the gradient there.
        epochs: The number of outer iterations.
        converged: Whether the gradient is within the tolerance.
        status: A `Status` code. `message` says it in words.
        history: The loss and the gradient norm at each snapshot.
        random_iterate: If asked for, an iterate drawn uniformly from the epochs that were kept.
    """

    params: optax.Params
    loss: jax.Array
    grad_norm: jax.Array
    epochs: jax.Array
    converged: jax.Array
    status: jax.Array
    history: History
    random_iterate: optax.Params | None

    @property
    def message(self) -> str:
        """The reason for stopping, and what to do about it. Read it outside `jit` and `vmap`."""
        return _MESSAGES[Status(int(self.status))]
