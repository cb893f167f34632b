"""The bar that shows how far training has come."""

import importlib.util
import sys
import time
from collections.abc import Sequence
from typing import Any

from fastbp_kernels.forks import uninterrupted

from .runs import Run

QUIET_SECONDS = 2.0
"""A shorter run shows no progress bar."""


class ProgressBar:
    """Of the runs' mean. `shown` is `fit`'s `progress_bar`."""

    def __init__(self, runs: Sequence[Run], shown: bool | None) -> None:
        self._runs, self._started = runs, time.monotonic()
        # A program with no console, as under pythonw, has nowhere to draw it.
        self._shown = False if sys.stderr is None else shown
        self._tqdm: Any = None

    def show(self) -> None:
        is_early = time.monotonic() < self._started + QUIET_SECONDS
        if self._shown is False or (self._shown is None and is_early):
            return
        runs, epochs = self._runs, self._runs[0].epochs
        # Among several runs, one that has ended counts as having taken all its epochs.
        counts = [len(r.history.loss) if r.is_running or len(runs) == 1 else epochs for r in runs]
        done = sum(counts) // len(runs)
        if self._tqdm is None:
            self._tqdm = _bar(epochs, max(0, done - 1), self._shown)
        if not self._tqdm.disable:
            sound = [run.history for run in runs if not run.history.diverged]
            latest = {
                "loss": [history.loss[-1] for history in sound if history.loss],
                "metric": [history.metric[-1] for history in sound if history.metric],
                "validation": [h.validation_loss[-1] for h in sound if h.validation_loss],
            }
            means = {name: sum(losses) / len(losses) for name, losses in latest.items() if losses}
            self._tqdm.set_postfix(means, refresh=False)
            self._tqdm.update(done - self._tqdm.n)

    def close(self) -> None:
        if self._tqdm is not None:
            self._tqdm.close()


def _bar(total: int, initial: int, shown: bool | None) -> Any:
    with uninterrupted():
        if importlib.util.find_spec("ipywidgets"):
            from tqdm.auto import tqdm
        else:  # In a notebook, `tqdm.auto` would warn of their absence.
            from tqdm import tqdm
    # With `disable=None`, a text bar shows itself only on a terminal.
    disable = False if shown or "ipykernel" in sys.modules else None
    return tqdm(total=total, initial=initial, unit="epoch", disable=disable)
