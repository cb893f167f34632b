"""How threads go through a job together, in Numba.

A job is a series of phases, and a phase has a share for each partition. Each thread has partitions
of its own, and then takes over the shares that others have not started. So a job does not wait for
a thread that is slow or has no core. Memory and sums belong to the partition, so the result is the
same whoever does the work.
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

SPINS_BEFORE_HELPING = 25
"""Under a microsecond, in which a thread that has a core claims its own share."""
SPINS_BEFORE_YIELDING = 5000
"""A tenth of a millisecond or so: on a busy core, a yield costs a whole time slice."""


@native
def take_part(address: int, thread: int) -> None:
    """Go through every phase of a job. A thread that comes late passes the finished ones."""
    job = job_at(address, 0)
    program = header_at(job.program, 0)
    mode = flush_subnormals(program.flush_subnormals)
    phase = 0
    for batch in range(ceiling(job.rows, job.batch_rows)):
        # The steps that prepare do not depend on one another. Unless the tiles wait for them,
        # each partition runs them ahead of its first tile.
        first = 0
        if program.prepare_end and (
            program.splits_steps or step_at(program.steps, program.prepare_end).waits
        ):
            phase = run_phase(address, thread, phase, Work(0, program.prepare_end, batch, 0))
            first = program.prepare_end

        # Partitions that split steps go through each tile together. Others each go through their
        # own rows.
        if program.splits_steps:
            for tile in range(ceiling(batch_rows(job, batch), program.tile_rows)):
                phase = run_phases(
                    address, thread, phase, Work(first, program.tile_end, batch, tile)
                )
        else:
            phase = run_phase(
                address, thread, phase, Work(first, program.settle_end, batch, OWN_TILES)
            )

        remaining = program.tile_end if program.splits_steps else program.settle_end
        phase = run_phases(address, thread, phase, Work(remaining, program.finish_end, batch, 0))
    flush_subnormals(mode)


@native
def run_phases(address: int, thread: int, phase: int, work: Work) -> int:
    """As `run_phase`, with a new phase at each step that waits for the other partitions."""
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
    for _ in range(SPINS_BEFORE_HELPING):
        if atomic_load(counter) >= over:
            return phase + 1
        pause()

    # Help from the far end of the others' partitions, which they would come to last.
    for back in range(1, program.partitions - own + 1):
        run_if_unclaimed(address, (first - back) % program.partitions, phase, work)
        if atomic_load(counter) >= over:
            break
    await_count(counter, over, program)
    return phase + 1


@native
def run_if_unclaimed(address: int, partition: int, phase: int, work: Work) -> None:
    job = job_at(address, 0)
    claims = partition_address(job, header_at(job.program, 0), partition)
    if atomic_load(claims) == phase and compare_and_swap(claims, phase, phase + 1):
        run_share(address, partition, work)
        atomic_add(job.workspace + FINISHED_AT, 1)


@native
def await_count(counter: int, count: int, program: Header) -> None:
    spins = 0
    while atomic_load(counter) < count:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            call_function(program.give_way)
        else:
            pause()
