"""A network keeps a clock for each schedule: the number of epochs that it has run for.

The same object, or an equal one of `fastbp.schedules`, has the same clock. Any other function, and
any schedule after a file has been opened, is known by digests of its rates at fixed epochs.
"""

import hashlib
import inspect
import operator
import types
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..schedules import Schedule, built_in_value

COARSE_EPOCHS = (0.0, *(0.37 * 1.9**power for power in range(24)))
FINE_EPOCHS = (*(quarter / 4 for quarter in range(512)), *np.geomspace(128, 1e7, 256).tolist())

MOST_CLOCKS = 16


class Clock(NamedTuple):
    """Its first three fields are stored. A digest of None is not known, and matches any."""

    epochs: int
    coarse: str | None
    """A digest of the schedule's rates at `COARSE_EPOCHS`, as they were at its last use."""
    fine: str | None
    """The same at `FINE_EPOCHS`, or the value of a built-in schedule."""
    schedule: Schedule | None = None
    variables: tuple[object, ...] = ()
    """What the schedule is made of. A new function with the very same needs no `fine` digest."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Clock, self[:3]


Clocks: TypeAlias = tuple[Clock, ...]


def with_own_clock_last(clocks: Clocks, schedule: Schedule) -> Clocks:
    """The last clock is then this schedule's, and a new one if the schedule is new."""
    for place, clock in reversed(list(enumerate(clocks))):
        if _is_same_object(clock.schedule, schedule):
            return *clocks[:place], *clocks[place + 1 :], as_it_is_now(clock)
    new = Clock(
        0, coarse_digest(schedule), built_in_value(schedule), schedule, _variables(schedule)
    )
    for place, clock in reversed(list(enumerate(clocks))):
        if clock.coarse in (None, new.coarse) and (found := _carried_on(clock, new)):
            return *clocks[:place], *clocks[place + 1 :], found
    if coarse_digest(schedule) != new.coarse:
        raise ValueError(
            "a schedule must depend on the epoch and not on how often it is called, got two rates "
            "for one epoch"
        )
    return *clocks[1 - MOST_CLOCKS :], new._replace(fine=new.fine or _digest(schedule, FINE_EPOCHS))


def as_it_is_now(clock: Clock) -> Clock:
    """A function may read a variable that has changed, as when a callback lowers the rate."""
    if clock.schedule is None or built_in_value(clock.schedule):
        return clock
    coarse = coarse_digest(clock.schedule)
    return clock if coarse == clock.coarse else clock._replace(coarse=coarse, fine=None)


def coarse_digest(schedule: Schedule) -> str:
    return _digest(schedule, COARSE_EPOCHS)


def rate_if_defined(schedule: Schedule, epoch: float) -> float | None:
    try:
        return float(schedule(epoch))
    except Exception:  # A schedule need not be defined beyond its own run.
        return None


def _is_same_object(known: Schedule | None, schedule: Schedule) -> bool:
    """Python makes a bound method anew each time that it is named."""
    has_value = type(schedule) is types.MethodType or built_in_value(schedule)
    return known is schedule or bool(has_value and known == schedule)


def _carried_on(old: Clock, new: Clock) -> Clock | None:
    """The old clock, if it belongs to the new schedule. Their coarse digests are the same."""
    assert new.schedule is not None
    has_same_parts = len(old.variables) == len(new.variables) and all(
        map(operator.is_, old.variables, new.variables)
    )
    fine = old.fine if has_same_parts else new.fine or _digest(new.schedule, FINE_EPOCHS)
    if old.fine in (None, fine):
        return new._replace(epochs=old.epochs, fine=fine)
    if new.fine and str(old.fine).endswith(")"):  # Both are built in, with other values.
        return None
    raise ValueError(
        f"the schedule gives nearly the same rates as one that has run for {old.epochs} epochs, so "
        "it could be meant to carry on from there or to start at 0: pass that one again to carry "
        "on, or restart=True to start at 0"
    )


def _variables(schedule: Schedule) -> tuple[object, ...]:
    if not isinstance(schedule, types.FunctionType):
        return (schedule,)
    nonlocals, globals_, _, _ = inspect.getclosurevars(schedule)
    defaults = *(schedule.__defaults__ or ()), *(schedule.__kwdefaults__ or {}).values()
    return schedule.__code__, *defaults, *nonlocals.values(), *globals_.values()


@np.errstate(all="ignore")
def _digest(schedule: Schedule, epochs: Iterable[float]) -> str:
    """To fewer digits than two machines may disagree on."""
    rates = (rate_if_defined(schedule, epoch) for epoch in epochs)
    text = " ".join("none" if rate is None else f"{rate:.8e}" for rate in rates)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
