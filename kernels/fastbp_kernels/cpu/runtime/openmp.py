"""Jobs on another library's OpenMP threads, in place of the pool's workers.

Those threads spin for milliseconds after each of that library's calls. Within its loops they hold
every other core, so a worker of ours would get none.
"""

import ctypes
import struct
from collections.abc import Callable

from ..codegen import compiler
from ..codegen.target import host
from .native import RUN_IN_TEAM
from .tables import JOB_AT, TOTAL_AT


def external_pool(library: str) -> Callable[[bytes], float] | None:
    """For `workers.external_pool`. None unless the library at this path has OpenMP with GCC's
    calls."""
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
