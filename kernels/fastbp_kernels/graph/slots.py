"""The named parts of the flat parameter vector."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

Initialiser: TypeAlias = Callable[[np.random.Generator, Any], None]
"""Fills a flat array with a slot's first values."""


class Role(IntEnum):
    """The flat vector has the slots of each role in turn."""

    PENALISED = 0
    """It learns, and L2 and weight decay act on it."""
    FREE = 1
    """It learns."""
    FIXED = 2
    """It keeps its first values."""


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    role: Role
    layer: int
    """The place in `layers` of the entry that it belongs to."""
    initialise: Initialiser = field(compare=False, repr=False)
    start: int = 0
    transposed: bool = False
    """Whether the flat vector has this matrix by columns. Its `view` has the same shape."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> int:
        return self.start + self.size

    def view(self, flat: Any) -> Any:
        part = flat[self.start : self.stop]
        return part.reshape(self.shape[::-1]).T if self.transposed else part.reshape(self.shape)


def laid_out(slots: Iterable[Slot]) -> dict[str, Slot]:
    """By name and in the order given, each with its start."""
    placed, start = {slot.name: slot for slot in slots}, 0
    for slot in sorted(placed.values(), key=lambda slot: slot.role):
        placed[slot.name] = replace(slot, start=start)
        start += slot.size
    return placed


def merged_ranges(slots: Iterable[Slot]) -> tuple[range, ...]:
    """The fewest runs of the flat vector that cover these slots."""
    runs: list[range] = []
    for slot in sorted(slots, key=lambda slot: slot.start):
        start = runs.pop().start if runs and runs[-1].stop == slot.start else slot.start
        runs.append(range(start, slot.stop))
    return tuple(runs)


def outside(runs: Iterable[range], slots: Iterable[Slot]) -> list[range]:
    """What is left of these runs of the flat vector without the slots."""
    left = list(runs)
    for slot in slots:
        sides = (
            (
                range(run.start, min(run.stop, slot.start)),
                range(max(run.start, slot.stop), run.stop),
            )
            for run in left
        )
        left = [part for pair in sides for part in pair if part]
    return left


def uniform(bound: float) -> Callable[[Any, Any], None]:
    def fill(random: np.random.Generator | np.random.RandomState, out: Any) -> None:
        # In pieces, since the draws are in float64.
        for piece in np.array_split(out, 1 + len(out) // (1 << 16)):
            piece[:] = random.uniform(-bound, bound, len(piece))

    return fill


def normal(deviation: float) -> Initialiser:
    return lambda random, out: np.copyto(out, random.normal(0, deviation, len(out)), "same_kind")


def constant(values: Any) -> Initialiser:
    return lambda random, out: np.copyto(out, values, "same_kind")
