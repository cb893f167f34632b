"""The records through which Python hands work to the driver. Every field takes eight bytes.

A job's scratch memory, its workspace, holds in this order: two counters, a `Partition` for each
partition, the shared region, and each partition's private region.
"""

from typing import NamedTuple

import numpy as np

from ...aliases import DType

ABSOLUTE, SHARED, PRIVATE, FIRST_PRIVATE, FIRST_ARGUMENT = range(5)
"""The regions that every program has, which its arguments follow. An offset in `ABSOLUTE` is an
address. `FIRST_PRIVATE` is partition 0's private region, as any partition sees it."""

NEVER, ALWAYS, AFTER_FIRST_TILE = range(3)
"""When a product takes its addend."""

APART = 128
"""Bytes between values that different threads write, so that they share no pair of cache lines."""

FINISHED_AT, DEPARTED_AT, PARTITIONS_AT = 0, APART, 2 * APART
"""Where a workspace counts finished shares and workers that have left, and has its first
partition."""

TOTAL_AT, ARRIVED_AT, POST_AT, OVER_AT, JOB_AT = range(8, 48, 8)
"""Offsets in the state that an OpenMP team shares: the job's total (where a `Partition` has its
own), a count of the threads that have arrived, a mailbox, a flag for the job's end, and the `Job`.
"""

EMPTY, BUSY = 0, -1
"""What a mailbox holds when it is not the address of a job."""


class Step(NamedTuple):
    """One call of a microkernel. Each size grows by its `_per_row` with each row of the tile."""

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
    split: int
    """Whether each partition does only its part, instead of all of it in its own memory."""
    waits: int
    """Whether it starts a phase, because it needs what other partitions did in the steps before."""


class Region(NamedTuple):
    """How many bytes the start of an argument moves on, as the work does."""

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
    """The address of its `Step`s. The next four fields count them, up to the end of each
    section."""
    prepare_end: int
    tile_end: int
    settle_end: int
    finish_end: int
    regions: int
    """The address of a `Region` for each argument."""
    region_count: int
    tile_rows: int
    """This field and the next three are those of `Sharing`."""
    threads: int
    partitions: int
    splits_steps: int
    partition_bytes: int
    """The size of a `Partition`, with the addresses that follow it."""
    shared_at: int
    """Where the workspace has the shared region."""
    private_at: int
    """Where it has the first private region."""
    private_bytes: int
    flush_subnormals: int
    """Whether results too small to be normal numbers become zero."""
    data_at: int
    """Where a NumPy array has the address of its data. It depends on the build of Python."""
    give_way: int
    """The address of the function that gives up a time slice."""


class Job(NamedTuple):
    """One run of a program. The `id` of each NumPy array that it takes follows."""

    program: int
    """The address of the `Header`. Zero asks the thread to serve the first mailbox instead."""
    workspace: int
    mailboxes: int
    """The address of the first `Mailbox` that the job may be posted to. They lie `APART`."""
    mailbox_count: int
    rows: int
    """Of all batches together."""
    batch_rows: int


class Mailbox(NamedTuple):
    """Where one worker gets its jobs."""

    post: int
    """`EMPTY`, the address of a job that awaits the worker, or `BUSY` once it has taken that."""
    thread: int
    """The worker's number, from 1. The thread that calls is number 0."""
    give_way: int
    """As in `Header`."""


class Partition(NamedTuple):
    """The state of one partition. The address at which each region starts, for this partition,
    follows."""

    claims: int
    """How many of its shares have been taken. Each phase has one."""
    total: float
    """The sum of what its kernels have returned."""


def layout(record: type[NamedTuple]) -> DType:
    """How a record lies in memory."""
    kinds = {int: np.int64, float: np.float64}
    return np.dtype([(name, kinds[kind]) for name, kind in record.__annotations__.items()])
