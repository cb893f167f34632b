"""What each thread of an OpenMP team does with a job, in Numba. See `openmp`."""

from typing import Any

from .driver import run
from .openmp import ARRIVED_AT, JOB_AT, OVER_AT, POST_AT
from .primitives import atomic_add, atomic_load, header_at, job_at, native, partition_at
from .rounds import take_part
from .tables import EMPTY

run_job = native(run)


def attend(meeting: int) -> float:
    """The first thread to arrive runs the job, and the others join in once it is posted."""
    thread = atomic_add(meeting + ARRIVED_AT, 1)
    job: Any = job_at(meeting + JOB_AT, 0)
    if thread == 0:
        # All read the one post and none claims it: OpenMP itself waits for them to leave.
        job.mailboxes, job.mailbox_count = meeting + POST_AT, 1
        partition_at(meeting, 0).total = run_job(meeting + JOB_AT)
        atomic_add(meeting + OVER_AT, 1)
    elif thread < header_at(job.program, 0).threads:
        while not atomic_load(meeting + OVER_AT):
            if atomic_load(meeting + POST_AT) != EMPTY:
                take_part(meeting + JOB_AT, thread)
                break
    return 0.0
