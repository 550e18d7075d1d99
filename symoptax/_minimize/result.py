"""What `minimize` returns."""

import enum
from typing import NamedTuple

import jax
import optax


class Status(enum.IntEnum):
    """Why `minimize` stopped. The result's `message` gives the cause and the remedy.

    Attributes:
        CONVERGED: The parameters are at a minimum or, if `tol` was given, meet that.
        MAX_EPOCHS: The epochs ran out.
        BAD_START: The first loss or gradient is not finite.
        DIVERGED: The caller's optimizer made the loss infinite.
        STALLED: No step lowers the loss, because of a kink or of rounding.
        UNBOUNDED: The parameters run off to infinity.
        SADDLE: The gradient is zero, but the loss curves downwards.
        IMPRECISE: Float32 cannot hold the data or the answer.

    Examples:
        >>> import numpy as np, symoptax
        >>> data = np.array([1.0, np.nan])
        >>> result = symoptax.minimize(lambda m, x: ((x - m) ** 2).mean(), 0.0, data)
        >>> symoptax.Status(int(result.status))
        <Status.BAD_START: 2>
    """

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

    Examples:
        >>> import numpy as np, symoptax
        >>> data = np.array([1.0, 5.0])
        >>> result = symoptax.minimize(lambda m, x: ((x - m) ** 2).mean(), 0.0, data)
        >>> print(f"{result.params:.2f} {result.loss:.2f} {result.converged}")
        3.00 4.00 True
        >>> print(result.history.loss[0])
        13.0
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
