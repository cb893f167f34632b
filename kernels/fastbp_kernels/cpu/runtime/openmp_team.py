"""What each thread of an OpenMP team does with a job, in Numba. See `openmp`."""

from typing import Any

from .driver import run
from .lowering import native
from .phases import take_part
from .primitives import atomic_add, atomic_load, header_at, job_at, partition_at, pause
from .tables import ARRIVED_AT, EMPTY, JOB_AT, OVER_AT, POST_AT

run_job = native(run)


def run_in_team(team_state: int) -> float:
    """The first thread to arrive runs the job, and the others join in once it is posted."""
    thread = atomic_add(team_state + ARRIVED_AT, 1)
    job: Any = job_at(team_state + JOB_AT, 0)
    if thread == 0:
        # The team shares one mailbox, which the others only read. They need not report that they
        # have left, because OpenMP itself waits for them.
        job.mailboxes, job.mailbox_count = team_state + POST_AT, 1
        partition_at(team_state, 0).total = run_job(team_state + JOB_AT)
        atomic_add(team_state + OVER_AT, 1)
    elif thread < header_at(job.program, 0).threads:
        while not atomic_load(team_state + OVER_AT):
            if atomic_load(team_state + POST_AT) != EMPTY:
                take_part(team_state + JOB_AT, thread)
                break
            pause()
    return 0.0
