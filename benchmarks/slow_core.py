"""Two cores, one of them slowed, against what the two could do together. It needs Linux.

Another process takes the second core for half the time. Short turns make that a slow core, such as
an efficiency core. Long ones make it a core that a busy program shares.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from .contenders import ours
from .harness import ROUNDS, median_seconds
from .report import markdown_header, markdown_row
from .workloads import STANDARD, Workload

THIEVES = {
    "slow": """
import time
while True:
    time.sleep(1e-6)
    until = time.perf_counter() + 5e-5
    while time.perf_counter() < until:
        pass
""",
    "shared": "while True: pass",
}
FAST, SLOW = sorted(os.sched_getaffinity(0))[:2]


@contextlib.contextmanager
def slowed(thief: str) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", thief]) as process:
        try:
            os.sched_setaffinity(process.pid, {SLOW})
            yield
        finally:
            process.kill()


def rate(call: Callable[[], object], core: int) -> float:
    """Calls per second from that core. It is a mean, since a shared core stalls only some calls."""
    os.sched_setaffinity(0, {core})
    count = max(2, round(0.1 / median_seconds(call, 0.01)))
    return count / median_seconds(lambda: [call() for _ in range(count)], 0)


def shares(workload: Workload, task: str) -> tuple[float, float]:
    """The slowed core's speed over the other's, and two threads' over the sum of both."""
    X, y, _, _ = workload.problem()
    os.sched_setaffinity(0, {FAST, SLOW})
    one, two = (
        ours.call(workload.network("numba", threads=n), task, X, y, workload) for n in (1, 2)
    )
    two()
    for worker in set(threading.enumerate()) - {threading.current_thread()}:
        os.sched_setaffinity(worker.native_id or 0, {SLOW})
    rounds = [(rate(one, FAST), rate(one, SLOW), rate(two, FAST)) for _ in range(ROUNDS)]
    fast, slow, both = map(statistics.median, zip(*rounds, strict=True))
    return slow / fast, both / (fast + slow)


def main() -> None:
    names = [workload.name for workload in STANDARD]
    print(markdown_header("second core", "its speed", "task", *names))
    for kind, thief in THIEVES.items():
        for task in ("gradients", "epoch"):
            with slowed(thief):
                speeds, reached = zip(*(shares(each, task) for each in STANDARD), strict=True)
            cells = (f"{share:.0%}" for share in reached)
            print(markdown_row(kind, f"{statistics.median(speeds):.0%}", task, *cells), flush=True)


if __name__ == "__main__":
    main()
