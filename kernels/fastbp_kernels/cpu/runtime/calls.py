"""What a planner hands to a `Program`: calls of microkernels, and how threads share them."""

from collections.abc import Sequence
from typing import NamedTuple

from ..microkernels.microkernel import Microkernel
from .matrix import Matrix, Size


class KernelCall(NamedTuple):
    """One step of a program."""

    kernel: Microkernel
    operands: Sequence[Matrix]
    """In the order that the kernel's docstring gives."""
    rows: Size
    """Of the result, as are `columns`."""
    columns: Size
    depth: Size
    """How many terms each element of a product has."""
    grains: tuple[int, int]
    """A partition's part is a multiple of so many rows, or of so many columns."""
    add: int
    """When a product takes its addend: `NEVER`, `ALWAYS` or `AFTER_FIRST_TILE` of `tables`."""
    split: bool
    """Whether each partition does only its part, instead of all of it in its own memory."""
    waits: bool = True
    """Whether all partitions must first finish the step before. If not, the two share a phase.

    It matters where partitions otherwise have a barrier: for each step of a split tile or of the
    finishing section, and for the first step after the preparing section.
    """


class Sharing(NamedTuple):
    """How the rows of a batch are shared out."""

    tile_rows: int
    """How many rows go through the network together."""
    threads: int
    """The most that work on it, the caller among them."""
    splits_steps: bool
    """Whether the partitions share each tile and split its steps, or each take rows of their
    own."""
    packs: bool = True
    """Whether the weights are packed in panels, or read where they lie."""
    partitions_per_thread: int = 1
    """With several, a quick core takes over partitions of a slow one. Each has private memory."""
    shares_packing: bool = True
    """Whether the partitions pack one copy of the weights together, or each packs its own."""
    packs_late: bool = False
    """Whether each tile packs a large W for itself, a block at a time and just before its use."""

    @property
    def partitions(self) -> int:
        """How many shares the work is cut into. The result's bits depend on this."""
        return self.threads * self.partitions_per_thread
