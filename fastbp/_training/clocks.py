"""How a network knows a schedule again, in another call or in another process."""

import contextlib
import hashlib
import weakref
from collections.abc import Mapping

import numpy as np

from fastbp_kernels.aliases import Array

from .. import _arguments
from .._model.progress import ANY_SCHEDULE, MOST_CLOCKS
from ..schedules import Schedule

EPOCHS_PROBED = (0.0, *(0.37 * 1.9**power for power in range(24)))

RATES_TRIED = 4096
"""The most steps at which a schedule is asked whether it will give any rate above 0."""

_KNOWN: weakref.WeakKeyDictionary[Schedule, str] = weakref.WeakKeyDictionary()


def fingerprint(schedule: Schedule) -> str:
    """A digest of some of its rates, so that equal schedules are the same, and lambdas too.

    An object keeps its first one, even if it reads a rate that a callback changes.
    """
    with contextlib.suppress(KeyError, TypeError):  # Not everything hashes.
        return _KNOWN[schedule]
    rates = " ".join(_rate(schedule, epoch) for epoch in EPOCHS_PROBED)
    digest = hashlib.sha256(rates.encode()).hexdigest()[:16]
    with contextlib.suppress(TypeError):
        _KNOWN[schedule] = digest
    return digest


@np.errstate(all="ignore")
def _rate(schedule: Schedule, epoch: float) -> str:
    """To fewer digits than two machines may disagree on."""
    try:
        return f"{float(schedule(epoch)):.8e}"
    except Exception:  # A schedule need not be defined beyond its own run.
        return "none"


class Timer:
    """The learning rates of the steps to come. A schedule's clock starts where it last stopped."""

    def __init__(self, rate: float | Schedule, clocks: Mapping[str, int]) -> None:
        self._rate, self._clocks = rate, clocks
        self._name = fingerprint(rate) if callable(rate) else None
        self.start = clocks.get(self._name, clocks.get(ANY_SCHEDULE, 0)) if self._name else 0

    def rates(self, epochs: int, places: Array, steps_in_epoch: int | None) -> Array:
        """For each of the next epochs, the rates of the steps at these places in it."""
        if not callable(schedule := self._rate):
            return schedule
        fractions = places / steps_in_epoch if steps_in_epoch else np.zeros(1)
        times = self.start + np.arange(epochs)[:, None] + fractions
        rates = np.array([schedule(time) for time in times.ravel().tolist()], np.float64)
        _arguments.non_negative("a schedule's rate", rates.min())
        return rates.reshape(times.shape)

    def clocks_after(self, epochs: int) -> Mapping[str, int]:
        others = [
            item for item in self._clocks.items() if item[0] not in (self._name, ANY_SCHEDULE)
        ]
        own = [(self._name, self.start + epochs)] if self._name else []
        return dict((others + own)[-MOST_CLOCKS:])

    def refuse_standstill(self, epochs: int, steps_in_epoch: int | None) -> None:
        """Raise if a schedule would give every step of so many epochs a rate of 0."""
        if not (callable(schedule := self._rate) and epochs):
            return
        start, per_epoch = self.start, steps_in_epoch or 1
        steps = range(0, epochs * per_epoch, -(-epochs * per_epoch // RATES_TRIED))
        if any(schedule(start + step / per_epoch) for step in steps):
            return
        # One step at the very start of a warm-up is no mistake: it moves the clock on.
        if start == 0 and len(steps) == 1 and steps_in_epoch and schedule(0.5):
            return
        note = "" if steps_in_epoch else " (on chunks it moves only between epochs)"
        raise ValueError(
            f"the schedule gives a rate of 0 from its epoch {start} until {start + epochs}{note}, "
            "so nothing would be learned: pass restart=True to begin it again, or another schedule"
        )
