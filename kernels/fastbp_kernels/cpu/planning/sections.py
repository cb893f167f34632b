"""The steps of a program as they are recorded: when each runs, and which ones threads wait for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from ..microkernels.microkernel import Microkernel
from ..runtime import tables
from ..runtime.matrix import Matrix, Size
from ..runtime.program import KernelCall, Sharing

WHOLE = 1 << 30
"""A grain so large that this side of a step's result is never divided among partitions."""


class Section(IntEnum):
    PREPARE = 0
    """Runs once for each batch, before the tiles."""
    TILE = 1
    """Runs once for each tile."""
    SETTLE = 2
    """Runs after a partition's last tile, on the sums that its tiles have left."""
    FINISH = 3
    """Runs at the end of each batch, divided among the partitions."""


class Sections:
    """A list of steps for each section. New steps go to the tile's, except `during` another."""

    def __init__(self, sharing: Sharing, panel: int) -> None:
        self._sharing, self._panel = sharing, panel
        self._section = Section.TILE
        self._last_for_each_thread: KernelCall | None = None
        self.calls: list[list[KernelCall]] = [[] for _ in Section]

    @property
    def current(self) -> list[KernelCall]:
        return self.calls[self._section]

    @contextmanager
    def during(self, section: Section) -> Iterator[None]:
        outer, self._section = self._section, section
        yield
        self._section = outer

    def add(
        self,
        kernel: Microkernel,
        operands: Sequence[Matrix],
        rows: Size,
        columns: Size,
        depth: Size = Size(),  # noqa: B008
        add: int = tables.NEVER,
        row_grain: int = 1,
        column_grain: int | None = None,
    ) -> None:
        """`KernelCall` explains the arguments. By default, columns are divided by whole panels."""
        sharing, section = self._sharing, self._section
        packs_together = section is Section.PREPARE and sharing.shares_packing
        updates_together = section is Section.FINISH and not sharing.own_updates
        is_shared = sharing.splits_steps or updates_together or packs_together
        split = is_shared and sharing.partitions > 1
        grains = row_grain, column_grain or self._panel
        waits = (section is not Section.TILE or sharing.shares_packing) and not sharing.own_updates
        call = KernelCall(kernel, operands, rows, columns, depth, grains, add, split, waits)
        self.current.append(call)

    def add_for_each_thread(
        self,
        section: Section,
        kernel: Microkernel,
        operands: Sequence[Matrix],
        depth: Size = Size(),  # noqa: B008
    ) -> None:
        """Add a step that has a column for each thread, which tells the kernel its thread's number.

        Threads write to separate memory in such steps, so two in a row need no barrier between.
        """
        with self.during(section):
            self.add(kernel, operands, Size(1), Size(self._sharing.threads), depth, column_grain=1)
        *earlier, call = calls = self.calls[section]
        if earlier and earlier[-1] is self._last_for_each_thread:
            calls[-1] = call._replace(waits=section != Section.FINISH)
        self._last_for_each_thread = calls[-1]

    def skip_barrier(self) -> None:
        """Let the last step follow the one before it with no barrier, if both are divided alike.

        The caller knows that each element of its result needs only that same element of the other.
        """
        *_, before, last = self.current
        are_alike = (before.rows, before.columns) == (last.rows, last.columns)
        if self._sharing.splits_steps and are_alike and before.grains == last.grains:
            self.join_phase()

    def only_once(self) -> None:
        self.current[-1] = self.current[-1]._replace(once=True)

    def join_phase(self) -> None:
        """Let the last step run with no barrier before it."""
        self.current[-1] = self.current[-1]._replace(waits=False)
