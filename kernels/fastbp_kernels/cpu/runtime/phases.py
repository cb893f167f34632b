"""How threads go through a job together, in Numba.

A job is a series of phases with a barrier after each. A phase has one share of work for each
partition. A thread runs the shares of its own partitions, and then steals any that others have not
started, so a job does not wait for a thread that is slow or has no core. Memory and sums belong to
the partition, so the result does not depend on which thread does the work.
"""

from .lowering import native
from .primitives import (
    atomic_add,
    atomic_load,
    call_function,
    compare_and_swap,
    flush_subnormals,
    header_at,
    job_at,
    pause,
    step_at,
)
from .shares import OWN_TILES, Work, batch_rows, ceiling, partition_address, run_share
from .tables import FINISHED_AT, Header

SPINS_BEFORE_STEALING = 25
"""Under a microsecond, which is enough for a running thread to claim its own share."""
SPINS_BEFORE_YIELDING = 5000
"""About 0.1 ms. It is so long because on a busy core a yield costs a whole time slice."""


@native
def take_part(address: int, thread: int) -> None:
    """Run every phase of a job. A thread that joins late falls through those that are finished."""
    job = job_at(address, 0)
    program = header_at(job.program, 0)
    mode = flush_subnormals(program.flush_subnormals)
    phase, batches = 0, ceiling(job.rows, job.batch_rows)
    for batch in range(batches):
        # The `prepare` section is a phase of its own only if the tiles need other partitions'
        # results from it. Otherwise each partition runs it just before its first tile.
        first = program.copies if batch > 0 else 0
        if program.prepare_end and (
            program.splits_steps or step_at(program.steps, program.prepare_end).waits
        ):
            phase = run_phase(address, thread, phase, Work(0, program.prepare_end, batch, 0))
            first = program.prepare_end

        # Either a group works on each tile together, or each partition takes tiles of its own.
        # Groups keep in step with one another, so the same barriers serve them all.
        if program.splits_steps:
            for tile in range(
                ceiling(batch_rows(job, batch), program.row_shares * program.tile_rows)
            ):
                phase = run_phases(
                    address, thread, phase, Work(first, program.tile_end, batch, tile)
                )
        else:
            phase = run_phase(
                address, thread, phase, Work(first, program.settle_end, batch, OWN_TILES)
            )

        remaining = program.tile_end if program.splits_steps else program.settle_end
        if not program.copies or batch == batches - 1:
            phase = run_phases(
                address, thread, phase, Work(remaining, program.finish_end, batch, 0)
            )
    flush_subnormals(mode)


@native
def run_phases(address: int, thread: int, phase: int, work: Work) -> int:
    """Run the work's steps, with a barrier before each one that `waits`. Returns the next phase."""
    steps, first = header_at(job_at(address, 0).program, 0).steps, work.first
    for last in range(work.first + 1, work.last + 1):
        if last == work.last or step_at(steps, last).waits:
            phase = run_phase(address, thread, phase, Work(first, last, work.batch, work.tile))
            first = last
    return phase


@native
def run_phase(address: int, thread: int, phase: int, work: Work) -> int:
    """Run this phase, then wait at its barrier. Returns the number of the next phase."""
    job = job_at(address, 0)
    program = header_at(job.program, 0)
    if program.partitions == 1:
        run_share(address, 0, work)
        return phase + 1
    counter, over = job.workspace + FINISHED_AT, (phase + 1) * program.partitions
    own = program.partitions // program.threads
    first = thread % program.threads * own

    for partition in range(first, first + own):
        run_if_unclaimed(address, partition, phase, work)
    for _ in range(SPINS_BEFORE_STEALING):
        if atomic_load(counter) >= over:
            return phase + 1
        pause()

    # Steal other threads' shares in reverse order, starting with those that they would reach last.
    for back in range(1, program.partitions - own + 1):
        run_if_unclaimed(address, (first - back) % program.partitions, phase, work)
        if atomic_load(counter) >= over:
            break
    await_count(counter, over, program)
    return phase + 1


@native
def run_if_unclaimed(address: int, partition: int, phase: int, work: Work) -> None:
    job = job_at(address, 0)
    program = header_at(job.program, 0)
    claims = partition_address(job, program, partition)
    if atomic_load(claims) == phase and compare_and_swap(claims, phase, phase + 1):
        if program.copies and work.tile == OWN_TILES and work.batch > 0:
            update = Work(
                program.settle_end, program.finish_end - program.copies, work.batch - 1, 0
            )
            run_share(address, partition, update)
        run_share(address, partition, work)
        atomic_add(job.workspace + FINISHED_AT, 1)


@native
def await_count(counter: int, count: int, program: Header) -> None:
    spins = 0
    while atomic_load(counter) < count:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            call_function(program.yield_thread)
        else:
            pause()
