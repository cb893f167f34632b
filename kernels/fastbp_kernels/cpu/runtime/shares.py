"""One partition's share of a phase, in Numba: the loops over its tiles and their steps."""

from typing import NamedTuple

from . import tables
from .lowering import native
from .primitives import (
    call_kernel,
    header_at,
    integers_at,
    job_at,
    maximum,
    minimum,
    partition_at,
    region_at,
    step_at,
)
from .tables import Header, Job, StepRecord

OWN_TILES = -1
"""A value of `Work.tile`: each partition runs all the tiles of its own rows."""

JOB_BYTES, PARTITION_BYTES = tables.layout(Job).itemsize, tables.layout(tables.Partition).itemsize


class Work(NamedTuple):
    """What a phase does."""

    first: int
    """Its first step."""
    last: int
    """The step after its last."""
    batch: int
    tile: int
    """Which tile of the batch, or `OWN_TILES`."""


@native
def run_share(address: int, partition: int, work: Work) -> None:
    job, arrays = job_at(address, 0), integers_at(address + JOB_BYTES)
    program = header_at(job.program, 0)
    state = partition_address(job, program, partition)
    share = partition * program.row_shares // program.partitions

    # These regions start at the same place for every tile.
    bases = integers_at(state + PARTITION_BYTES)
    bases[tables.ABSOLUTE] = 0
    bases[tables.SHARED] = job.workspace + program.shared_at
    bases[tables.PRIVATE] = job.workspace + program.private_at + share * program.private_bytes
    skipped = program.row_shares * (work.batch & 1) if program.copies else 0
    bases[tables.FIRST_SUMS] = job.workspace + program.private_at + skipped * program.private_bytes
    bases[tables.SUMS] = bases[tables.FIRST_SUMS] + share * program.private_bytes

    # Steps before and after the tiles see the whole batch.
    start, stop = 0, batch_rows(job, work.batch)
    if work.first < program.tile_end and work.last > program.prepare_end:
        start, stop = part(stop, 1, share, program.row_shares)
    first_tile, last_tile = work.tile, work.tile
    if work.tile == OWN_TILES:
        # A partition with no rows still runs one empty tile, which zeroes its sums.
        first_tile, last_tile = 0, maximum(0, ceiling(stop - start, program.tile_rows) - 1)

    total, earlier_rows = 0.0, work.batch * job.batch_rows
    for tile in range(first_tile, last_tile + 1):
        place = start + tile * program.tile_rows
        rows = minimum(program.tile_rows, stop - place)

        # Point each argument at this tile. `following` is the first row of the partition's next
        # tile, for prefetching. After the last tile, that is in the next batch.
        following = earlier_rows + (start + job.batch_rows if tile == last_tile else place + rows)
        for i in range(program.region_count):
            region = region_at(program.regions, i)
            bases[tables.FIRST_ARGUMENT + i] = (
                integers_at(arrays[i] + program.data_at)[0]
                + work.batch * region.batch_step
                + (earlier_rows + place) * region.row_step
                + minimum(following, job.rows - rows) * region.next_row_step
                + place * region.place_step
            )

        # Only the first tile runs the `prepare` section, and only the last runs `settle`.
        first = work.first if tile == first_tile else program.prepare_end
        last = work.last if tile == last_tile else program.tile_end
        for i in range(first, last):
            step = step_at(program.steps, i)
            total += run_step(step, state + PARTITION_BYTES, partition, rows, tile)

    # Where every partition applies the whole update, its share of the cost counts once.
    if not (program.copies and partition > 0 and work.first >= program.settle_end):
        partition_at(state, 0).total += total


@native
def run_step(step: StepRecord, bases: int, partition: int, tile_rows: int, tile: int) -> float:
    top, bottom = 0, step.rows + step.rows_per_row * tile_rows
    left, right = 0, step.columns + step.columns_per_row * tile_rows
    if step.parts > 1:
        partition, partitions = partition % step.parts, step.parts
        # Split by rows or by columns, whichever gives the busiest partition less to do.
        _, tallest = part(bottom, step.row_grain, 0, partitions)
        _, widest = part(right, step.column_grain, 0, partitions)
        if tallest * right < widest * bottom:
            top, bottom = part(bottom, step.row_grain, partition, partitions)
        else:
            left, right = part(right, step.column_grain, partition, partitions)
        # Skip an empty part here, since some kernels ignore their bounds for rows or for columns.
        if top == bottom or left == right:
            return 0.0
    depth = step.depth + step.depth_per_row * tile_rows
    add = step.add == tables.ALWAYS or (step.add == tables.AFTER_FIRST_TILE and tile > 0)
    total: float = call_kernel(
        step.kernel, step.operands, bases, step.constants, top, bottom, left, right, depth, add
    )
    return total


@native
def partition_address(job: Job, program: Header, partition: int) -> int:
    return job.workspace + tables.PARTITIONS_AT + partition * program.partition_bytes


@native
def batch_rows(job: Job, batch: int) -> int:
    rows: int = minimum(job.batch_rows, job.rows - batch * job.batch_rows)
    return rows


@native
def ceiling(count: int, size: int) -> int:
    return (count + size - 1) // size


@native
def part(count: int, grain: int, partition: int, partitions: int) -> tuple[int, int]:
    """One partition's range of `count` items, in multiples of `grain`. The first is the longest."""
    grains = ceiling(count, grain)
    start = ceiling(grains * partition, partitions)
    stop = ceiling(grains * (partition + 1), partitions)
    return minimum(start * grain, count), minimum(stop * grain, count)
