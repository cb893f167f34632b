"""Training steps recorded as CUDA graphs, so that neither route waits for Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..aliases import AnyArray, Array, Scalar
from ..engine import Rows, Training, spans

if TYPE_CHECKING:
    from .card import Card

MOST_STEPS, MOST_ELEMENTS = 64, 1 << 24
"""The most steps in one graph, and the most elements in its buffers of rows."""

KEPT_GRAPHS = 8

Steps: TypeAlias = Callable[[Training, Rows, Array], Scalar]
"""Queues a step for each row of a table of coefficients, and returns their cost."""


class Recording(NamedTuple):
    """A graph, and the arrays whose addresses are fixed in it."""

    launch: Callable[[], None] | None
    """None if the steps could not be captured."""
    rows: Rows
    table: Array
    cost: Scalar
    vectors: tuple[Array, Array]
    """The parameters and the optimizer's state."""


class Replay:
    """Rows are gathered into a graph's own buffers, so it serves later calls with other data."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._recordings: dict[Hashable, Recording] = {}
        self._failure = ""
        """Why a capture has failed. No other is tried after that."""

    def run(
        self, steps: Steps, training: Training, rows: Rows, order: Array | None, table: Array
    ) -> Scalar:
        """Replay `steps` on the rows with the indices `order`, or on all. They are on the card."""
        xp, batch, total = self._card.xp, training.batch_size, 0.0
        batch_elements = batch * sum(array.shape[1] for array in rows.arrays)
        at_once = max(1, min(MOST_STEPS, MOST_ELEMENTS // batch_elements))
        count, had_failed = len(rows.X if order is None else order), bool(self._failure)
        for places, own in zip(
            spans(count, at_once * batch), spans(len(table), at_once), strict=True
        ):
            recording = self._recording(
                steps, training, rows, places.stop - places.start, table[own]
            )
            for array, buffer in zip(rows.arrays, recording.rows.arrays, strict=True):
                if order is None:
                    buffer[:] = array[places]
                else:
                    xp.take(array, order[places], axis=0, out=buffer)
            recording.table[:] = table[own]
            if recording.launch:
                recording.launch()
                total = total + recording.cost
            else:
                total = total + steps(training, recording.rows, recording.table)
        # Only steps that have run show that the fault was the capture's, and not their own.
        if self._failure and not had_failed:
            message = f"{self._failure}, so fastbp launches each step by itself"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return total

    def _recording(
        self, steps: Steps, training: Training, like: Rows, count: int, table: Array
    ) -> Recording:
        xp = self._card.xp
        vectors: tuple[AnyArray, AnyArray] = training.working
        addresses = tuple(vector.data.ptr for vector in vectors)
        settings = training.stages, training.batch_size, count, like.observed
        key = addresses, settings, self._card.cache_token()
        if (recording := self._recordings.get(key)) is None:
            if len(self._recordings) >= KEPT_GRAPHS:
                self._recordings.clear()
            rows = like.map(lambda array: xp.empty((count, array.shape[1]), array.dtype))
            own_table, launch, cost = xp.empty_like(table), None, None
            if not self._failure:
                try:
                    launch, cost = self._card.capture(lambda: steps(training, rows, own_table))
                except Exception as error:  # Even another thread's wait for the card spoils one.
                    self._failure = f"capturing a CUDA graph failed: {error!r}"
            recording = self._recordings[key] = Recording(launch, rows, own_table, cost, vectors)
        return recording
