"""What needs no peer: the single operations, cores, memory, zeros, strain and start-up."""

import dataclasses
import functools
import operator
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fastbp_kernels.aliases import Array

from . import operations
from .contenders import ours
from .environment import blas_note
from .harness import SETTLING_SECONDS, median_seconds
from .report import markdown_header, markdown_row
from .workloads import STANDARD, Workload

FIRST_GRADIENT = """
import fastbp, numpy
network = fastbp.Network([54, 64, 64, 7], "relu", "cross_entropy", backend="numba")
network.gradients(numpy.ones((4096, 54), "float32"), numpy.ones(4096, int))
"""


def ratio(slow: Callable[[], object], fast: Callable[[], object]) -> str:
    ratios = []
    for _ in range(5):
        times = []
        for call in (slow, fast):
            time.sleep(SETTLING_SECONDS)
            call()
            times.append(median_seconds(call))
        ratios.append(times[0] / times[1])
    return f"{np.median(ratios):.2f}×"


def over_numpy(workload: Workload, operation: str, X: Array, y: Array) -> str:
    ours_call, *numpy_calls = ours.forms_on(workload, operation, X, y).values()
    return ratio(min(numpy_calls, key=median_seconds), ours_call)


def operations_and_cores() -> None:
    print(markdown_header("over NumPy", *operations.OPERATIONS, "`gradients`, two cores over one"))
    for workload in STANDARD:
        X, y, _, _ = workload.problem()
        cells = [over_numpy(workload, name, X, y) for name in operations.OPERATIONS]
        networks = (workload.network("numba", threads=threads) for threads in (1, 2))
        cells.append(ratio(*(functools.partial(each.gradients, X, y) for each in networks)))
        print(markdown_row(workload.name, *cells), flush=True)


def memory() -> None:
    print(markdown_header("rows of logistic", "`gradients`, ns a row", "peak MB beyond the inputs"))
    X, y, _, _ = dataclasses.replace(STANDARD[0], rows=10_000_000).problem()
    for rows in (100_000, 1_000_000, 10_000_000):
        call = functools.partial(STANDARD[0].network("numba").gradients, X[:rows], y[:rows])
        STANDARD[0].network("numba").gradients(X[:rows], y[:rows])
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        nanoseconds = 1e9 * median_seconds(call, 0.5) / rows
        print(markdown_row(f"{rows:,}", f"{nanoseconds:.1f}", f"{peak / 1e6:.2f}"), flush=True)


def zeros() -> None:
    print(
        markdown_header(
            "nonzero share of mnist's X", "`gradients` over dense", "`predict` over dense"
        )
    )
    (X, y, _, _), network = STANDARD[4].problem(), STANDARD[4].network("numba")
    for share in (0.2, 0.02):
        thinned = X * (np.random.default_rng(0).random(X.shape) < share)
        gradients = (functools.partial(network.gradients, rows, y) for rows in (X, thinned))
        predictions = (functools.partial(network.predict, rows) for rows in (X, thinned))
        print(markdown_row(f"{share:.0%}", ratio(*gradients), ratio(*predictions)), flush=True)


def crowded(workload: Workload) -> str:
    """Four networks training at once, each on as many threads as there are cores."""
    X, y, _, _ = workload.problem()
    epochs = [ours.call(workload.network("numba"), "epoch", X, y, workload) for _ in range(4)]
    with ThreadPoolExecutor(len(epochs)) as pool:
        return ratio(lambda: list(pool.map(operator.call, epochs)), lambda: [e() for e in epochs])


def contended(workload: Workload) -> str:
    X, y, _, _ = workload.problem()
    networks = (workload.network("numba", threads=threads) for threads in (None, 1))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return ratio(*(ours.call(network, "epoch", X, y, workload) for network in networks))
        finally:
            busy.kill()


def decayed(workload: Workload) -> str:
    """Once a column of X is zero, the moments of its weights only ever decay."""
    X, y, _, _ = workload.problem()
    idle, old, fresh = (
        X * (np.arange(X.shape[1]) > 0),
        workload.network("numba"),
        workload.network("numba"),
    )
    old.fit(X, y, epochs=1)
    old.fit(idle[:1000], y[:1000], epochs=1, batch_size=1)
    return ratio(
        ours.call(old, "epoch", idle, y, workload), ours.call(fresh, "epoch", X, y, workload)
    )


def strain() -> None:
    print(markdown_header("time of an epoch", *(workload.name for workload in STANDARD)))
    print(markdown_row("four networks at once, over in turn", *map(crowded, STANDARD)))
    print(markdown_row("beside a busy process, over one thread", *map(contended, STANDARD)))
    print(
        markdown_row("with Adam's moments decayed, over fresh", *map(decayed, STANDARD)), flush=True
    )


def start_up() -> None:
    print(markdown_header("kernel cache", "from a new process to the first gradient"))
    with tempfile.TemporaryDirectory() as folder:
        for state in ("empty", "warm"):
            environment, start = os.environ | {"FASTBP_CACHE_DIR": folder}, time.perf_counter()
            subprocess.run([sys.executable, "-c", FIRST_GRADIENT], env=environment, check=True)
            print(markdown_row(state, f"{time.perf_counter() - start:.2f} s"), flush=True)


if __name__ == "__main__":
    print(blas_note(), end="\n\n")
    for table in (operations_and_cores, memory, zeros, strain, start_up):
        table()
        print()
