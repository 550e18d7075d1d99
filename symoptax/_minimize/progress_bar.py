"""A progress bar that works from a compiled loop too."""

from collections.abc import Callable

import jax
import numpy as np
from tqdm import tqdm

from symoptax._minimize.backend import Array, namespace

_FORMAT = "{l_bar}{bar}| {elapsed}{postfix}"
_ALMOST_FULL = 99  # Percent. Only convergence fills the bar.
_USUAL_DIGITS = 0.75  # The share of the type's digits that a run to a minimum gains.


def _on_host(show: Callable, *values: Array) -> None:
    if namespace(values[0]) is np:
        show(*values)
    else:
        jax.debug.callback(show, *values)


class ProgressBar:
    """Shows the share of the digits that the gradient's norm has lost, of those that it should.

    It opens at a run's first epoch, so that a compiled run can be called again.
    """

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def advance(self, epochs: Array, loss: Array, norm: Array, first: Array, tol: Array) -> None:
        """Shows an epoch, given the gradient's norm now, at the start, and to stop at if any."""
        _on_host(self._advance, epochs, loss, norm, first, tol)

    def close(self, converged: Array) -> None:
        """Ends the bar, full if the run converged."""
        _on_host(self._close, converged)

    def _advance(self, epochs: Array, loss: Array, norm: Array, first: Array, tol: Array) -> None:
        if self._bar is None:
            self._bar = tqdm(desc="minimize", total=100, bar_format=_FORMAT, miniters=0)
        loss, norm, first = map(np.asarray, (loss, norm, first))
        with np.errstate(all="ignore"):
            goal = np.asarray(tol) / first if tol else np.finfo(norm.dtype).eps ** _USUAL_DIGITS
            percent = np.nan_to_num(100 * np.log(norm / first) / np.log(goal))
        summary = f"{epochs} epochs, loss {loss:.8g}, gradient norm {norm:.3g}"
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.update(int(np.clip(percent, self._bar.n, _ALMOST_FULL)) - self._bar.n)

    def _close(self, converged: Array) -> None:
        if self._bar is not None:
            self._bar.update(100 - self._bar.n if converged else 0)
            self._bar.close()
        self._bar = None
