"""The named parts of the flat parameter vector."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from ..forks import cached_property

Initialiser: TypeAlias = Callable[[np.random.Generator, Any], None]
"""Fills a flat array with a slot's first values."""


class Role(IntEnum):
    """How a slot is trained. The flat vector has its slots in the order of their roles."""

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
    """Whether this matrix is stored column-major. That does not change the shape of its `view`."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def stop(self) -> int:
        return self.start + self.size

    def view(self, flat: Any) -> Any:
        part = flat[self.start : self.stop]
        return part.reshape(self.shape[::-1]).T if self.transposed else part.reshape(self.shape)


def laid_out(slots: Iterable[Slot]) -> dict[str, Slot]:
    """The slots by name, in the order given, each with its start in the flat vector."""
    placed, start = {slot.name: slot for slot in slots}, 0
    for slot in sorted(placed.values(), key=lambda slot: slot.role):
        placed[slot.name] = replace(slot, start=start)
        start += slot.size
    return placed


def merged_ranges(slots: Iterable[Slot]) -> tuple[range, ...]:
    """The fewest ranges of the flat vector that cover these slots."""
    ranges: list[range] = []
    for slot in sorted(slots, key=lambda slot: slot.start):
        start = ranges.pop().start if ranges and ranges[-1].stop == slot.start else slot.start
        ranges.append(range(start, slot.stop))
    return tuple(ranges)


def outside(ranges: Iterable[range], slots: Iterable[Slot | range]) -> list[range]:
    """The parts of these ranges of the flat vector that are not in any of the slots."""
    left = list(ranges)
    for slot in slots:
        before = (range(span.start, min(span.stop, slot.start)) for span in left)
        after = (range(max(span.start, slot.stop), span.stop) for span in left)
        left = [part for pair in zip(before, after, strict=True) for part in pair if part]
    return left


def uniform(bound: float) -> Callable[[Any, Any], None]:
    def fill(random: np.random.Generator | np.random.RandomState, out: Any) -> None:
        # The draws are in float64, so a large slot is filled in pieces to save memory.
        for piece in np.array_split(out, 1 + len(out) // (1 << 16)):
            piece[:] = random.uniform(-bound, bound, len(piece))

    return fill


@dataclass(frozen=True)
class Aside:
    """Draws from a stream of its own, so that a seed gives the same weights with it as without."""

    initialise: Initialiser

    def __call__(self, random: Any, out: Any) -> None:
        self.initialise(np.random.Generator(random.bit_generator.jumped()), out)


def normal(deviation: float) -> Initialiser:
    return lambda random, out: np.copyto(out, random.normal(0, deviation, len(out)), "same_kind")


def constant(values: Any) -> Initialiser:
    return lambda random, out: np.copyto(out, values, "same_kind")
