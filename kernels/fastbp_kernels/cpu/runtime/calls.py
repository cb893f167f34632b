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
    """With `columns`, the shape of the result."""
    columns: Size
    depth: Size
    """How many terms each element of a product has."""
    grains: tuple[int, int]
    """If the step is split, each part has a multiple of this many rows, or of this many columns."""
    add: int
    """When a product adds its addend: `NEVER`, `ALWAYS` or `AFTER_FIRST_TILE` of `tables`."""
    split: bool
    """Whether partitions divide the step: a group's in `tile` and `settle`, and otherwise all. If
    not, each runs all of it in its own memory."""
    waits: bool = True
    """Whether a barrier must come before this step. If not, it shares a phase with the one before.

    It is read only where there can be a barrier: before each step of a split tile, before each step
    of the `finish` section, and after the `prepare` section.
    """
    once: bool = False
    """With `own_updates`, whether it runs only for the first batch, or in `finish` the last."""


class Sharing(NamedTuple):
    """How the rows of a batch are shared out."""

    tile_rows: int
    """How many rows go through the network together."""
    threads: int
    """The most threads that work on a batch, counting the caller."""
    splits_steps: bool
    """Whether the partitions split each step of each tile. If not, each has rows of its own."""
    packs: bool = True
    """Whether the weights are packed in panels, or read in place."""
    partitions_per_thread: int = 1
    """With more than one, a fast core can steal work from a slow one. Each needs private memory."""
    shares_packing: bool = True
    """Whether the partitions pack one copy of the weights together, or each packs its own."""
    packs_late: bool = False
    """Whether each tile packs a large W for itself, a block at a time and just before its use."""

    groups: int = 1
    """If partitions split each step, how many groups of them do so, each on rows of its own."""
    own_updates: bool = False
    """Whether, in a run of steps, each partition applies the whole update to its own copy of the
    parameters. The update then shares a phase with the next batch, so a step has one barrier."""

    @property
    def partitions(self) -> int:
        """How many shares the work is cut into. The result's bits depend on this."""
        return self.threads * self.partitions_per_thread

    @property
    def row_shares(self) -> int:
        """How many shares the rows are cut into. Each has private memory, and its own sums."""
        return self.groups if self.splits_steps else self.partitions
