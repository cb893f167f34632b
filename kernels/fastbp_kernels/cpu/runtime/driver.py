"""The driver's entry point, in Numba: how a job reaches the workers, and how they leave it.

Each thread that takes part runs the job's `phases`, and in each does the `shares` of some
partitions. The code is the same for every network.
"""

from .lowering import native
from .phases import await_count, take_part
from .primitives import (
    atomic_add,
    atomic_load,
    call_function,
    compare_and_swap,
    header_at,
    integers_at,
    job_at,
    mailbox_at,
    partition_at,
    pause,
)
from .shares import partition_address
from .tables import APART, BUSY, DEPARTED_AT, EMPTY, FINISHED_AT, SERIES_COUNT_AT

SPINS_BETWEEN_JOBS, YIELDS_BETWEEN_JOBS = 50, 400
"""A worker waits about 0.1 ms for the next job before it sleeps, so a loop of calls keeps it awake.
"""


def run(address: int) -> float:
    """Run the `Job` at an address, and return the sum of what its kernels return."""
    job = job_at(address, 0)
    if job.program == 0:
        serve(job.mailboxes)
        return 0.0

    # Reset the counters, which the workspace still has from its last job.
    program = header_at(job.program, 0)
    integers_at(job.workspace + FINISHED_AT)[0] = 0
    integers_at(job.workspace + DEPARTED_AT)[0] = 0
    for partition in range(program.partitions):
        state = partition_at(partition_address(job, program, partition), 0)
        state.claims, state.total = 0, 0.0

    # Post the job to workers that are free, and start without waiting for them.
    invited = 0
    for i in range(job.mailbox_count):
        if invited < program.threads - 1:
            invited += compare_and_swap(job.mailboxes + i * APART, EMPTY, address)
    take_part(address, 0)

    # Withdraw the job from workers that never took it. Wait for the others to leave, since the
    # caller may free the job's memory as soon as this returns.
    came = invited
    for i in range(job.mailbox_count):
        came -= compare_and_swap(job.mailboxes + i * APART, address, EMPTY)
    await_count(job.workspace + DEPARTED_AT, came, program)

    total = 0.0
    for partition in range(program.partitions):
        total += partition_at(partition_address(job, program, partition), 0).total
    return total


@native
def serve(post: int) -> None:
    """A worker's loop: run the jobs that come to the mailbox at `post`, until they stop coming."""
    mailbox, idle = mailbox_at(post, 0), 0
    series_count = post - (mailbox.thread - 1) * APART + SERIES_COUNT_AT
    while idle < SPINS_BETWEEN_JOBS + YIELDS_BETWEEN_JOBS or atomic_load(series_count):
        idle += 1
        address = atomic_load(post)
        if address != EMPTY and compare_and_swap(post, address, BUSY):
            departed = job_at(address, 0).workspace + DEPARTED_AT
            take_part(address, mailbox.thread)
            compare_and_swap(post, BUSY, EMPTY)
            atomic_add(departed, 1)  # After this, the job's memory may be freed.
            idle = 0
        elif idle > SPINS_BETWEEN_JOBS:
            call_function(mailbox.yield_thread)
        else:
            pause()
