"""The loops over batches, tiles and steps, in Numba. They are the same for every network."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np

from .primitives import (
    atomic_add,
    atomic_load,
    call_function,
    call_kernel,
    flush_subnormals,
    integers_at,
    record_reader,
)
from .tables import (
    ABSOLUTE,
    AFTER_FIRST_TILE,
    ALWAYS,
    FIRST_ARGUMENT,
    FIRST_PRIVATE,
    JOB,
    MAILBOX,
    PRIVATE,
    PROGRAM,
    REGION,
    SHARED,
    STEP,
    THREAD,
)

Record: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., Any])

SPINS_BEFORE_YIELDING = 400
"""Spinning on would cost a whole time slice when threads outnumber cores."""
YIELDS_BEFORE_SLEEPING = 400
"""A tenth of a millisecond or so, in which a loop of calls finds its workers awake."""

JOB_BYTES, THREAD_BYTES, SIGNAL_AT = JOB.itemsize, THREAD.itemsize, MAILBOX["no_program"].itemsize
DATA_AT = object.__basicsize__
"""Where NumPy's ABI has an array's data pointer. Asking Python takes a microsecond."""
OPTIONS = {"error_model": "numpy", "_nrt": False}

job_at, mailbox_at, program_at, region_at, step_at, thread_at = map(
    record_reader, (JOB, MAILBOX, PROGRAM, REGION, STEP, THREAD)
)


def native(function: F) -> F:
    return cast(F, numba.extending.register_jitable(**OPTIONS)(function))


def lower(name: str) -> tuple[str, str]:
    """The LLVM IR of `run` or `shuffle`, and the name of its entry point."""
    compiled = numba.cfunc("float64(int64)", **OPTIONS)({"run": run, "shuffle": shuffle}[name])
    return compiled.inspect_llvm(), compiled.native_name


def run(address: int) -> float:
    """Run a job, and return the sum of every step's total. Given a mailbox, serve it for good."""
    job = job_at(address, 0)
    while job.program == 0:
        mailbox = mailbox_at(address, 0)
        await_job(mailbox, address + SIGNAL_AT)
        workspace = job_at(mailbox.job, 0).workspace
        take_part(mailbox.job, mailbox.thread)
        atomic_add(workspace, 1)  # From here on the job may be gone.

    program, mailboxes = program_at(job.program, 0), integers_at(job.mailboxes)
    integers_at(job.workspace)[0] = 0
    for i in range(program.threads - 1):
        mailbox = mailbox_at(mailboxes[i], 0)
        mailbox.job = address
        if atomic_add(mailboxes[i] + SIGNAL_AT, 1) < 0:
            call_function(mailbox.release, mailbox.lock)
    take_part(address, 0)
    barrier(job, program, thread_at(private(job, program, 0), 0))
    total = 0.0
    for thread in range(program.threads):
        total += thread_at(private(job, program, thread), 0).total
    return total


@native
def await_job(mailbox: Record, signal: int) -> None:
    for spins in range(SPINS_BEFORE_YIELDING + YIELDS_BEFORE_SLEEPING):
        if atomic_load(signal) > 0:
            break
        if spins > SPINS_BEFORE_YIELDING:
            call_function(mailbox.give_way)
    if atomic_add(signal, -1) == 0:
        call_function(mailbox.acquire, mailbox.lock, 1)


@native
def take_part(job_address: int, thread: int) -> None:
    job, arrays = job_at(job_address, 0), integers_at(job_address + JOB_BYTES)
    program = program_at(job.program, 0)
    mine = private(job, program, thread)
    me, bases = thread_at(mine, 0), integers_at(mine + THREAD_BYTES)
    me.barriers = 0
    bases[ABSOLUTE], bases[SHARED] = 0, job.workspace
    bases[PRIVATE], bases[FIRST_PRIVATE] = mine, private(job, program, 0)
    mode = flush_subnormals(program.flush_subnormals)

    total = 0.0
    for batch in range((job.rows + job.batch_rows - 1) // job.batch_rows):
        start = batch * job.batch_rows
        stop = min(start + job.batch_rows, job.rows)
        if not program.team:
            first, last = share(stop - start, 1, thread, program.threads)
            start, stop = start + first, start + last
        # A thread with no rows still runs one empty tile, which zeroes its sums.
        tiles = max(1, (stop - start + program.tile_rows - 1) // program.tile_rows)
        for tile in range(tiles):
            row, is_last = start + tile * program.tile_rows, tile == tiles - 1
            rows = min(program.tile_rows, stop - row)
            next_row = min(start + job.batch_rows if is_last else row + rows, job.rows - rows)
            for i in range(program.region_count):
                region = region_at(program.regions, i)
                moved = row * region.row_step + batch * region.batch_step
                moved += next_row * region.next_row_step
                moved += (row - batch * job.batch_rows) * region.place_step
                bases[FIRST_ARGUMENT + i] = integers_at(arrays[i] + DATA_AT)[0] + moved
            first = 0 if tile == 0 else program.prepare_end
            last = program.finish_end if is_last else program.tile_end
            total += run_steps(job, program, thread, first, last, rows, tile)

    flush_subnormals(mode)
    me.total = total


@native
def private(job: Record, program: Record, thread: int) -> int:
    return int(job.workspace + program.shared_bytes + thread * program.private_bytes)


@native
def run_steps(
    job: Record, program: Record, thread: int, first: int, last: int, tile_rows: int, tile: int
) -> float:
    mine = private(job, program, thread)
    total = 0.0
    for i in range(first, last):
        step = step_at(program.steps, i)
        if step.waits_before:
            barrier(job, program, thread_at(mine, 0))
        top, bottom = 0, step.rows + step.rows_per_row * tile_rows
        left, right = 0, step.columns + step.columns_per_row * tile_rows
        if step.split:
            # Cut whichever way leaves the busiest thread less to do.
            tallest = share(bottom, step.row_grain, 0, program.threads)[1]
            widest = share(right, step.column_grain, 0, program.threads)[1]
            if tallest * right < widest * bottom:
                top, bottom = share(bottom, step.row_grain, thread, program.threads)
            else:
                left, right = share(right, step.column_grain, thread, program.threads)
        depth = step.depth + step.depth_per_row * tile_rows
        add = int(step.add == ALWAYS or (step.add == AFTER_FIRST_TILE and tile > 0))
        bases = mine + THREAD_BYTES
        total += call_kernel(
            step.kernel, step.operands, bases, top, bottom, left, right, depth, add
        )
        if step.waits_after:
            barrier(job, program, thread_at(mine, 0))
    return total


@native
def share(count: int, grain: int, thread: int, threads: int) -> tuple[int, int]:
    """One thread's range of `count` items, in whole grains. Thread 0's is the longest."""
    grains = (count + grain - 1) // grain
    start = (grains * thread + threads - 1) // threads * grain
    stop = (grains * (thread + 1) + threads - 1) // threads * grain
    return min(start, count), min(stop, count)


@native
def barrier(job: Record, program: Record, me: Record) -> None:
    arrivals = job.workspace
    me.barriers += 1
    atomic_add(arrivals, 1)
    spins = 0
    while atomic_load(arrivals) < me.barriers * program.threads:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            call_function(program.give_way)


def shuffle(address: int) -> float:
    """Write a random permutation: Fisher–Yates from the inside out, driven by SplitMix64."""
    arguments = integers_at(address)
    order, count, state = integers_at(arguments[0]), arguments[1], np.uint64(arguments[2])
    for i in range(count):
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        j = min(i, int(np.int64(bits >> np.uint64(11)) * 2.0**-53 * (i + 1)))
        order[i] = order[j]
        order[j] = i
    return 0.0
