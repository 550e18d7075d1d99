"""The record that both solvers keep: the epochs so far, the best point, and the status."""

import dataclasses
from typing import NamedTuple

import numpy as np

from symoptax._core.arguments import Scalar
from symoptax._minimize import backend
from symoptax._minimize.backend import Array, namespace
from symoptax._minimize.progress_bar import ProgressBar
from symoptax._minimize.region import Point
from symoptax._minimize.result import History, Status

RUNNING = Status.MAX_EPOCHS  # The status for as long as nothing else ends the run.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The caller's choices that both solvers obey.

    Attributes:
        max_epochs: The most epochs to run.
        tol: The gradient norm to stop at, or None to stop at a minimum.
        draws: For a random iterate, a uniform number in [0, 1) for each epoch.
        bar: Where to show progress.
    """

    max_epochs: int
    tol: Scalar | None
    draws: Array | None
    bar: ProgressBar | None


def subgrad_norm(point: Point) -> Array:
    """The norm of the subgradient, without overflow or underflow."""
    xp = namespace(point.x)
    peak = xp.abs(point.subgrad).max()
    return xp.where(peak > 0, peak * xp.linalg.norm(point.subgrad / peak), peak)


class Run(NamedTuple):
    """The state between epochs."""

    epochs: Array
    status: Array
    best: Point
    history: History
    random_iterate: Array

    @classmethod
    def begin(cls, start: Point, settings: Settings) -> "Run":
        """The run before its first epoch."""
        xp = namespace(start.x)
        blank = (xp.full(settings.max_epochs + 1, np.nan, start.x.dtype) for _ in range(2))
        run = cls(xp.int32(0), xp.int32(RUNNING), start, History(*blank), start.x)
        return run._log(start, settings).end_if(~start.finite, Status.BAD_START)

    def continues(self, settings: Settings) -> Array:
        """Whether another epoch may follow."""
        return (self.status == RUNNING.value) & (self.epochs < settings.max_epochs)

    def end_if(self, condition: Array, status: Status) -> "Run":
        """Sets the status, unless the run has already ended."""
        ends = condition & (self.status == RUNNING.value)
        return self._replace(status=backend.select(ends, np.int32(status), self.status))

    def _log(self, point: Point, settings: Settings) -> "Run":
        norm = subgrad_norm(point)
        history = History(
            backend.set_at(self.history.loss, self.epochs, point.loss),
            backend.set_at(self.history.grad_norm, self.epochs, norm),
        )
        run = self._replace(history=history)
        if settings.tol is None:
            return run
        met = point.finite & (norm <= settings.tol)
        return run._replace(best=backend.select(met, point, run.best)).end_if(met, Status.CONVERGED)

    def record(self, point: Point, best: Point, iterate: Array, settings: Settings) -> "Run":
        """Adds an epoch that ended at `point`, and passed through `iterate`."""
        run = self._replace(epochs=self.epochs + 1, best=best)._log(point, settings)
        if settings.bar:
            norms = run.history.grad_norm
            settings.bar.advance(run.epochs, point.loss, norms[run.epochs], norms[0], settings.tol)
        if settings.draws is None:
            return run
        # Reservoir sampling.
        drawn = point.finite & (settings.draws[self.epochs] < 1 / run.epochs.astype(np.float32))
        return run._replace(random_iterate=backend.select(drawn, iterate, run.random_iterate))
