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
    UNBOUNDED = 5
    SADDLE = 6
    IMPRECISE = 7


_MESSAGES = {
    Status.CONVERGED: "The parameters are at a minimum, or the gradient is within `tol`.",
    Status.MAX_EPOCHS: "The epochs ran out. Raise `max_epochs` or `tol`, or go on from `params`.",
    Status.BAD_START: (
        "The first loss or gradient is not finite. Look for a missing value (NaN) or an infinity "
        "in the data or `params`, and drop or fill it."
    ),
    Status.DIVERGED: "The loss stopped being finite. Lower the optimizer's rate, or pass none.",
    Status.STALLED: (
        "No step lowers the loss. Either it has a kink here (for an L1 penalty use `l1`), or the "
        "answer needs more precision: centre the columns, or enable float64."
    ),
    Status.UNBOUNDED: (
        "The parameters are running off to infinity, and the loss never rises. The classes may be "
        "separable, or all one. Add a penalty or bounds."
    ),
    Status.SADDLE: "The gradient is zero, but this is a saddle. Start from random parameters.",
    Status.IMPRECISE: (
        "Rounding hides part of the answer: a column varies too little beside its size, or differs "
        "too little from others. Centre the columns, or enable float64."
    ),
}


class History(NamedTuple):
    """Entry k describes the point after k epochs. Entries past the end are NaN."""

    loss: jax.Array
    grad_norm: jax.Array


class MinimizeResult(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
        params: The best finite point, in at least float32.
        loss: The loss there, on the whole data and with the L1 penalty.
        grad_norm: The norm of the gradient there, less what `l1` and `bounds` hold back.
        epochs: The number of outer iterations.
        converged: Whether `params` is a minimum or, if `tol` was given, meets that.
        status: A `Status` code. `message` says it in words.
        history: The loss and the gradient norm after each epoch.
        random_iterate: If asked for, one of the iterates, drawn uniformly.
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
