"""The learning rates that a schedule gives to the steps to come, and the refusal of only zeros."""

import numpy as np

from fastbp_kernels.aliases import Array

from .. import _arguments
from .._state.clocks import COARSE_EPOCHS, as_it_is_now, rate_if_defined, with_own_clock_last
from .._state.model import Model
from ..schedules import Schedule

MOST_TRIED = 4096
"""How many of a call's steps are searched for a rate above 0."""


def rates_of_steps(
    rate: float | Schedule, start: int, epochs: int, places: Array, steps_in_epoch: int | None
) -> Array | float:
    """For each epoch from `start` on, the rates of the steps at these places in it.

    With no `steps_in_epoch`, each epoch has one rate.
    """
    if not callable(rate):
        return rate
    fractions = (places / steps_in_epoch).tolist() if steps_in_epoch else [0.0]
    listed = [[rate(epoch + f) for f in fractions] for epoch in range(start, start + epochs)]
    rates = np.array(listed, np.float64).reshape(epochs, len(fractions))
    _arguments.non_negative("a schedule's rate", rates.min())
    return rates


def refuse_only_zeros(
    model: Model, rate: float | Schedule, epochs: int, steps_in_epoch: int | None
) -> None:
    """Raise if a schedule would give every step of so many epochs a rate of 0."""
    if not (callable(rate) and epochs):
        return
    start, per_epoch = (
        with_own_clock_last(model.progress.clocks, rate)[-1].epochs,
        steps_in_epoch or 1,
    )
    steps = range(0, epochs * per_epoch, -(-epochs * per_epoch // MOST_TRIED))
    if any(rate(start + step / per_epoch) for step in steps):
        return
    # One step at the very start of a warm-up is no mistake: it moves the clock on.
    if not (start == 0 and len(steps) == 1 and steps_in_epoch and rate(0.5)):
        note = "" if steps_in_epoch else " (on chunks it moves only between epochs)"
        raise _nothing_to_learn(f"{start} until {start + epochs}{note}", "pass restart=True")


def refuse_ended(rate: Schedule, start: int) -> None:
    """Raise if a single step would have a rate of 0, and the schedule does not rise again."""
    if not (rate(float(start)) or any(rate_if_defined(rate, start + e) for e in COARSE_EPOCHS)):
        raise _nothing_to_learn(f"{start} on", "call fit or minimize with restart=True")


def note_changed_rates(model: Model, rate: float | Schedule) -> None:
    """After a user's function, which may have changed the schedule that has just been used."""
    clocks = model.progress.clocks
    if callable(rate) and clocks and (now := as_it_is_now(clocks[-1])) is not clocks[-1]:
        model.progress = model.progress._replace(clocks=(*clocks[:-1], now))


def _nothing_to_learn(epochs: str, restart: str) -> ValueError:
    return ValueError(
        f"the schedule gives a rate of 0 from its epoch {epochs}, so nothing would be learned: "
        f"pass another schedule, or {restart} to begin it again"
    )
