"""A recorded list of microkernel calls, and how it is run."""

import itertools
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from ...aliases import Array
from ..codegen import compiler
from ..codegen.target import Target
from . import listing, native, tables, workers
from .calls import KernelCall, Sharing
from .matrix import round_up
from .native import address_of

__all__ = ["PAGE", "KernelCall", "Program", "Sharing", "Workspace", "address_of"]

PAGE = 4096


class Workspace:
    """Scratch memory of `size` bytes. Its `address` is on a page boundary."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.zeros(size + PAGE, np.uint8)
        self.address = round_up(address_of(self.memory), PAGE)


class Program:
    """For each batch: `prepare` once, `tile` for each tile of rows, `settle`, and `finish`.

    Parameters
    ----------
    target : Target
        The CPU to compile the kernels for.
    sharing : Sharing
        How threads share a batch.
    sections : four sequences of KernelCall
        The steps of each section, in order.
    regions : mapping
        The name of each array that `run` takes, and the fields of its `tables.Region`. The first
        is region `tables.FIRST_ARGUMENT`.
    scratch_bytes : (int, int)
        The size of the shared region, and of each private one. Both are whole pages.
    constants : sequence of arrays
        What operands in the `ABSOLUTE` region point at. The program keeps them alive.
    flush_subnormals : bool
        Whether results too small to be normal numbers become zero.
    """

    def __init__(
        self,
        target: Target,
        sharing: Sharing,
        sections: Sequence[Sequence[KernelCall]],
        regions: Mapping[str, tuple[int, ...]],
        scratch_bytes: tuple[int, int],
        constants: Sequence[Array],
        flush_subnormals: bool,
    ) -> None:
        self.target, self.sharing, self.sections = target, sharing, sections
        self.arguments = tuple(regions)
        self._constants = constants
        self._tables: list[Array] = []

        shared_bytes, private_bytes = scratch_bytes
        bases_bytes = 8 * (tables.FIRST_ARGUMENT + len(regions))
        partition_bytes = round_up(
            tables.layout(tables.Partition).itemsize + bases_bytes, tables.APART
        )
        shared_at = round_up(tables.PARTITIONS_AT + sharing.partitions * partition_bytes, PAGE)
        private_regions = sharing.row_shares * (2 if sharing.own_updates else 1)
        self._workspace_bytes = shared_at + shared_bytes + private_regions * private_bytes

        prepare_end, tile_end, settle_end, finish_end = itertools.accumulate(map(len, sections))
        in_group = sharing.partitions // sharing.row_shares
        dividing = sharing.partitions, in_group, in_group, sharing.partitions
        steps = [
            self._step(call, parts if call.split else 1)
            for section, parts in zip(sections, dividing, strict=True)
            for call in section
        ]
        header = tables.Header(
            steps=self._table(steps),
            prepare_end=prepare_end,
            tile_end=tile_end,
            settle_end=settle_end,
            finish_end=finish_end,
            copies=sum(call.once for call in sections[0]),
            regions=self._table([tables.Region(*steps) for steps in regions.values()]),
            region_count=len(regions),
            tile_rows=sharing.tile_rows,
            threads=sharing.threads,
            partitions=sharing.partitions,
            row_shares=sharing.row_shares,
            splits_steps=sharing.splits_steps,
            partition_bytes=partition_bytes,
            shared_at=shared_at,
            private_at=shared_at + shared_bytes,
            private_bytes=private_bytes,
            flush_subnormals=flush_subnormals,
            # NumPy's ABI puts the data pointer right after the object's header. The driver reads it
            # there, since asking for it in Python takes a microsecond for each array.
            data_at=object.__basicsize__,
            yield_thread=workers.YIELD_THREAD,
        )
        self._header = self._table(header)
        self._pack_job = struct.Struct(f"{len(tables.Job._fields) + len(regions)}q").pack
        self._driver = native.loaded(native.DRIVER)
        self._helpers = sharing.threads - 1

    def run(
        self, spares: list[Workspace], rows: int, batch_rows: int, arrays: Mapping[str, Array]
    ) -> float:
        """Run every batch, and return the sum of what the kernels return.

        Parameters
        ----------
        spares : list of Workspace
            One is borrowed from here, so that repeated calls touch no new pages.
        rows : int
            The rows of all batches together.
        batch_rows : int
            The rows of each batch. The last may have fewer.
        arrays : mapping
            A NumPy array for each of the program's `arguments`, by name.
        """
        workspace, job = self.job(spares, rows, batch_rows, arrays)
        external_pool = workers.external_pool.get() if self._helpers else None
        total = (external_pool or self._driver)(job)
        spares.append(workspace)
        return total

    def job(
        self, spares: list[Workspace], rows: int, batch_rows: int, arrays: Mapping[str, Array]
    ) -> tuple[Workspace, bytes]:
        """Borrow a workspace and pack a `tables.Job` for the driver. The arguments are `run`'s."""
        try:
            workspace = spares.pop()
        except IndexError:
            workspace = Workspace(self._workspace_bytes)
        if workspace.size < self._workspace_bytes:
            workspace = Workspace(self._workspace_bytes)
        pool = workers.pool
        mailbox_count = (
            pool.alert(self._helpers) if self._helpers and not workers.external_pool.get() else 0
        )
        # The fields are packed directly, since building a `tables.Job` would slow a one-row call.
        return workspace, self._pack_job(
            self._header,
            workspace.address,
            pool.address,
            mailbox_count,
            rows,
            batch_rows,
            *map(id, map(arrays.__getitem__, self.arguments)),
        )

    def listing(self) -> str:
        """The program as text: each section's numbered steps, with their operands and formulas."""
        return listing.describe(self.sharing, self.sections, self.arguments)

    def assembly(self, step: int) -> str:
        """The machine code, as text, of the kernel that a step calls.

        Parameters
        ----------
        step : int
            Its number in the `listing`.
        """
        calls = [call for section in self.sections for call in section]
        kernel, _ = calls[step].kernel.without_constants()
        return compiler.assembly(kernel, self.target)

    def _step(self, call: KernelCall, parts: int) -> tables.StepRecord:
        kernel, constants = call.kernel.without_constants()
        operands = [(m.region, m.offset, m.row_stride, m.column_stride) for m in call.operands]
        row_grain, column_grain = call.grains
        with np.errstate(over="ignore"):  # A constant too large for float32 is infinite.
            self._tables.append(values := np.array(constants, kernel.dtype))
        return tables.StepRecord(
            kernel=compiler.address(kernel, self.target),
            operands=self._table(operands),
            constants=address_of(values),
            rows=call.rows.fixed,
            rows_per_row=call.rows.per_row,
            columns=call.columns.fixed,
            columns_per_row=call.columns.per_row,
            depth=call.depth.fixed,
            depth_per_row=call.depth.per_row,
            row_grain=row_grain,
            column_grain=column_grain,
            add=call.add,
            parts=parts,
            waits=call.waits,
        )

    def _table(self, integers: Sequence[int] | Sequence[Sequence[int]]) -> int:
        """The address of a copy that lasts as long as the program does."""
        self._tables.append(np.array(integers, np.int64))
        return address_of(self._tables[-1])
