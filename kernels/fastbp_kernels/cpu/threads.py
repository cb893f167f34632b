"""How many threads this process may use."""

# joblib needs this module, which cannot be imported once the main thread has ended.
import concurrent.futures.process  # noqa: F401
import functools
import os

import threadpoolctl

from ..forks import uninterrupted
from . import topology

limit: int | None = None
"""What threadpoolctl has set, if that is fewer than the cores."""


def allowed() -> int:
    """The size of the process's pool of workers, plus one for the thread that calls."""
    return limit or cores()


def default_count(processes: int = 1) -> int:
    """One process's share of the physical cores, or fewer if `OMP_NUM_THREADS` says so."""
    physical = topology.cores()
    usable = min(cores(), physical.total) if physical else cores()
    share = max(1, usable // processes)
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(share, int(setting)) if setting.isdecimal() and int(setting) > 0 else share


@functools.cache
def cores() -> int:
    """The logical CPUs that this process may use, of every kind."""
    with uninterrupted():
        import joblib  # It knows of affinity and container quotas, but is slow to import.

        return int(joblib.cpu_count())


class Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """Shows the pool to threadpoolctl.

    threadpoolctl finds a pool by the name of a loaded library, and ours has none. So it goes by one
    of NumPy's, which is always loaded: a limit then holds even if it is set before the first call.
    """

    user_api = internal_api = "fastbp"
    filename_prefixes = ("_umath_linalg",)

    def get_num_threads(self) -> int:
        return allowed()

    def set_num_threads(self, num_threads: int) -> None:
        global limit
        limit = max(1, num_threads) if num_threads < cores() else None

    def get_version(self) -> None:
        return None


threadpoolctl.register(Controller)
