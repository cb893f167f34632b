"""Jobs on another library's OpenMP threads, in place of the pool's workers.

Those threads spin for milliseconds after each of that library's calls. In a training loop they
keep every other core busy, so our own workers would not get to run.
"""

import ctypes
import struct
from collections.abc import Callable

from ..codegen import compiler
from ..codegen.target import host
from .native import RUN_IN_TEAM
from .tables import JOB_AT, TOTAL_AT


def external_pool(library: str) -> Callable[[bytes], float] | None:
    """A value for `workers.external_pool`. None if the library at this path lacks GCC's OpenMP."""
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if parallel is None:
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    run_in_team = compiler.address(RUN_IN_TEAM, host())

    def run(job: bytes) -> float:
        team_state = ctypes.create_string_buffer(bytes(JOB_AT) + job)
        # Zero asks for the library's usual team: another size would end and start threads.
        parallel(run_in_team, team_state, 0, 0)
        return float(struct.unpack_from("d", team_state, TOTAL_AT)[0])

    return run
