"""The records through which Python hands work to the driver. Every field takes eight bytes.

A job's scratch memory, its workspace, holds in this order: two counters, a `Partition` for each
partition, the shared region, and a private region for each share of the rows.
"""

from typing import NamedTuple

import numpy as np

from ...aliases import DType

ABSOLUTE, SHARED, PRIVATE, SUMS, FIRST_SUMS, FIRST_ARGUMENT = range(6)
"""The numbers of the memory regions that every program has. Its arguments come after them.

An offset in `ABSOLUTE` is an address. `PRIVATE` is the memory of the running partition's rows.
`SUMS` is the same, and `FIRST_SUMS` is partition 0's. With `own_updates`, odd batches have those
two in a second set of private regions, since others may still be reading the last batch's sums.
"""

NEVER, ALWAYS, AFTER_FIRST_TILE = range(3)
"""When a product adds its addend."""

APART = 128
"""Bytes between values that different threads write. Two cache lines prevent false sharing."""

FINISHED_AT, DEPARTED_AT, PARTITIONS_AT = 0, APART, 2 * APART
"""Offsets in a workspace: of the count of finished shares, of the count of workers that have left,
and of the first `Partition`."""

TOTAL_AT, ARRIVED_AT, POST_AT, OVER_AT, JOB_AT = range(8, 48, 8)
"""Offsets in the state that an OpenMP team shares: the job's total (where a `Partition` has its
own), a count of the threads that have arrived, a mailbox, a flag for the job's end, and the `Job`.
"""

SERIES_COUNT_AT = -APART
"""From the pool's first mailbox, the offset of its count of running series. Only Python can wake a
worker, so none sleeps during a series."""

EMPTY, BUSY = 0, -1
"""What a mailbox holds when it is not the address of a job."""


class StepRecord(NamedTuple):
    """One call of a microkernel. Each size is `size + size_per_row × the tile's rows`."""

    kernel: int
    """The address of its code."""
    operands: int
    """The address of a region, an offset and two strides for each operand."""
    constants: int
    """The address of its formula's constants."""
    rows: int
    rows_per_row: int
    columns: int
    columns_per_row: int
    depth: int
    depth_per_row: int
    row_grain: int
    """A partition's part of the rows is a multiple of this."""
    column_grain: int
    """The same for columns."""
    add: int
    """`NEVER`, `ALWAYS` or `AFTER_FIRST_TILE`."""
    parts: int
    """How many partitions divide it."""
    waits: int
    """As in `KernelCall`."""


class Region(NamedTuple):
    """Strides in bytes, which give where an argument starts for each tile."""

    batch_step: int
    """For each batch before this one."""
    row_step: int
    """For each row before this tile."""
    next_row_step: int
    """For each row before the partition's next tile."""
    place_step: int
    """For each row of this batch that is before this tile."""


class Header(NamedTuple):
    """A program, as the driver reads it."""

    steps: int
    """The address of its `StepRecord`s. The next four fields say where each section ends."""
    prepare_end: int
    tile_end: int
    settle_end: int
    finish_end: int
    copies: int
    """With `own_updates`, how many steps run `once` at the start, and as many at the end."""
    regions: int
    """The address of a `Region` for each argument."""
    region_count: int
    tile_rows: int
    """This field and the next four are those of `Sharing`."""
    threads: int
    partitions: int
    row_shares: int
    splits_steps: int
    partition_bytes: int
    """The size of a `Partition`, with the addresses that follow it."""
    shared_at: int
    """The offset of the shared region in the workspace."""
    private_at: int
    """The offset of the first private region."""
    private_bytes: int
    flush_subnormals: int
    """Whether results too small to be normal numbers become zero."""
    data_at: int
    """The offset of the data pointer in a NumPy array's object. It depends on Python's build."""
    yield_thread: int
    """The address of the function that gives up a time slice."""


class Job(NamedTuple):
    """One run of a program. In memory it is followed by the `id` of each array argument."""

    program: int
    """The address of the `Header`. Zero asks the thread to serve the first mailbox instead."""
    workspace: int
    mailboxes: int
    """The address of the first `Mailbox` that the job may be posted to. Their stride is `APART`."""
    mailbox_count: int
    rows: int
    """The rows of all batches together."""
    batch_rows: int


class Mailbox(NamedTuple):
    """Where one worker gets its jobs."""

    post: int
    """`EMPTY`, the address of a job that awaits the worker, or `BUSY` once it has taken that."""
    thread: int
    """The worker's number, from 1. The thread that calls is number 0."""
    yield_thread: int
    """As in `Header`."""


class Partition(NamedTuple):
    """The state of one partition. In memory it is followed by the address of each region."""

    claims: int
    """The number of phases for which a thread has claimed this partition's share."""
    total: float
    """The sum of what its kernels have returned."""


def layout(record: type[NamedTuple]) -> DType:
    """The record's layout in memory."""
    kinds = {int: np.int64, float: np.float64}
    return np.dtype([(name, kinds[kind]) for name, kind in record.__annotations__.items()])
