"""Learning rates in time: a network keeps a clock for each schedule, and must know it again.

A schedule is the same as an earlier one if it has the same fingerprint, which is a digest of its
rates at a few fixed epochs, and if it repeats every rate that the earlier one gave.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import types
import uuid
import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import spans

from .. import _arguments
from .._model.model import Model
from .._model.progress import ANY_SCHEDULE, Clock
from ..schedules import Schedule

FINGERPRINT_EPOCHS = (0.0, *(0.37 * 1.9**power for power in range(24)))

MOST_CLOCKS = 16

RATES_AT_ONCE = 4096
"""In a replay, and at most in the search for a rate above 0."""


class _FirstSight(NamedTuple):
    """A schedule as it was when it was first used. A callback may have changed its rates since."""

    fingerprint: str
    definition: str


_first_sights: dict[int, _FirstSight] = {}
"""By the schedule's id, since not every schedule can be hashed."""


class Timer:
    """The learning rates of the steps to come. A schedule's clock starts where it last stopped."""

    def __init__(self, rate: float | Schedule, clocks: Sequence[Clock]) -> None:
        self._rate, self._clocks = rate, clocks
        self.found: Clock | None = None
        """The schedule's own clock, if the network has one."""
        if not callable(rate):
            return
        self._now = fingerprint(rate)
        self._first = _first_sight(rate, self._now)
        # A short run of another schedule may have given the same rates, so the longest comes first.
        ranked = sorted(clocks, key=lambda c: (c.definition != self._first.definition, -c.epochs))
        self.found = next(filter(self._owns, ranked), None)
        start = next((clock.epochs for clock in clocks if clock.fingerprint == ANY_SCHEDULE), 0)
        self._clock = self.found or Clock.unrecorded(self._first.fingerprint, start)
        self._checksum, self._steps = self._clock.checksum, 0

    def rates(self, epochs: int, places: Array, steps_in_epoch: int | None) -> Array:
        """For each of the next epochs, the rates of the steps at these places in it.

        With no `steps_in_epoch`, each epoch has one rate.
        """
        if not callable(schedule := self._rate):
            return schedule
        fractions = places / steps_in_epoch if steps_in_epoch else np.zeros(1)
        rates = _rates(schedule, self._clock.epochs + np.arange(epochs)[:, None] + fractions)
        _arguments.non_negative("a schedule's rate", rates.min())
        # The rates of a schedule that has been changed are not what a new copy of it would give.
        if self._now == self._clock.fingerprint and (steps_in_epoch or not self._steps):
            self._checksum, self._steps = _checksum(rates, self._checksum), steps_in_epoch or 1
        return rates

    def clocks_after(self, epochs: int) -> tuple[Clock, ...]:
        """Once the steps that `rates` has given are taken."""
        clocks = [c for c in self._clocks if c is not self.found and c.fingerprint != ANY_SCHEDULE]
        if callable(self._rate):
            clock = self._clock.advanced(epochs, self._steps, self._checksum)
            clocks.append(clock._replace(latest=self._now, definition=self._first.definition))
        return tuple(clocks[-MOST_CLOCKS:])

    def refuse_standstill(self, epochs: int, steps_in_epoch: int | None) -> None:
        """Raise if a schedule would give every step of so many epochs a rate of 0."""
        if not (callable(schedule := self._rate) and epochs):
            return
        start, per_epoch = self._clock.epochs, steps_in_epoch or 1
        steps = range(0, epochs * per_epoch, -(-epochs * per_epoch // RATES_AT_ONCE))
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

    def _owns(self, clock: Clock) -> bool:
        assert callable(self._rate)
        if clock.definition == self._first.definition:
            return True
        if clock.fingerprint != self._first.fingerprint:
            # It may be a new copy of a schedule that has been changed.
            return clock.latest == self._now
        has_changed = self._now != self._first.fingerprint
        return has_changed or _replayed(self._rate, clock) == clock.checksum


def note_changes(model: Model, rate: float | Schedule) -> None:
    """After a callback, which may have changed the schedule that has just been used."""
    clocks = model.progress.clocks
    if callable(rate) and clocks and clocks[-1].latest != (now := fingerprint(rate)):
        own = Timer(rate, clocks).found
        clocks = tuple(c._replace(latest=now) if c is own else c for c in clocks)
        model.progress = model.progress._replace(clocks=clocks)


@np.errstate(all="ignore")
def fingerprint(schedule: Schedule) -> str:
    """Of its rates as they are now, to fewer digits than two machines may disagree on."""
    rates = []
    for epoch in FINGERPRINT_EPOCHS:
        try:
            rates.append(f"{float(schedule(epoch)):.8e}")
        except Exception:  # A schedule need not be defined beyond its own run.
            rates.append("none")
    return hashlib.sha256(" ".join(rates).encode()).hexdigest()[:16]


def _rates(schedule: Schedule, epochs: Array) -> Array:
    rates = [schedule(epoch) for epoch in epochs.ravel().tolist()]
    return np.array(rates, np.float64).reshape(epochs.shape)


@np.errstate(over="ignore")
def _checksum(rates: Array, before: int) -> int:
    """It does not depend on how the rates are grouped, nor on their last digits."""
    return zlib.crc32(rates.astype("<f4").tobytes(), before)


def _replayed(schedule: Schedule, clock: Clock) -> int | None:
    """The checksum of what it gives at each step that the clock has recorded."""
    checksum, first = 0, 0
    for epochs, steps in clock.periods:
        for span in spans(epochs * steps, RATES_AT_ONCE):
            whole, places = np.divmod(np.arange(span.start, span.stop), steps)
            try:
                checksum = _checksum(_rates(schedule, first + whole + places / steps), checksum)
            except Exception:  # The clock's own schedule was defined there.
                return None
        first += epochs
    return checksum


def _first_sight(schedule: Schedule, now: str) -> _FirstSight:
    if (sight := _first_sights.get(id(schedule))) is None:
        sight = _FirstSight(now, f"{now} {_definition(schedule, depth=0)}")
        with contextlib.suppress(TypeError):  # Not everything has weak references.
            weakref.finalize(schedule, _first_sights.pop, id(schedule))
            _first_sights[id(schedule)] = sight
    return sight


def _definition(value: object, depth: int) -> str:
    """Text that two schedules share only if they are made of the same code and the same numbers.

    It spares the replay, which in a loop that makes a new schedule for each step would take time
    in the square of the steps. What cannot be described gets a text of its own.
    """
    parts: list[object]
    if isinstance(value, int | float | str | bytes | np.generic | np.ufunc | types.ModuleType):
        return repr(value)
    if value is None or inspect.isbuiltin(value):
        return repr(value)
    if depth > 4:
        return uuid.uuid4().hex
    if isinstance(value, types.FunctionType):
        code, (nonlocals, globals_, _, _) = value.__code__, inspect.getclosurevars(value)
        parts = [code.co_code, code.co_consts, code.co_names, value.__defaults__]
        parts += [*(value.__kwdefaults__ or {}).values(), *nonlocals.values(), *globals_.values()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [repr(type(value)), *(getattr(value, f.name) for f in dataclasses.fields(value))]
    elif isinstance(value, tuple | list) and len(value) <= 100:
        parts = list(value)
    else:
        return uuid.uuid4().hex
    return repr([_definition(part, depth + 1) for part in parts])
