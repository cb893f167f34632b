"""What "auto" has to weigh: a card's start-up, and calls on host arrays beside its estimates."""

import functools
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

from fastbp import _dispatch

from ..contenders import ours
from ..harness import median_seconds
from ..workloads import NAMED, TASKS, Workload
from .records import attempt, is_rehearsal
from .setting import use_card

START_UP = """
import time
from dataclasses import replace
from benchmarks.gpu.setting import use_card
from benchmarks.workloads import NAMED

workload = replace(NAMED["{name}"], rows={rows})
X, y, _, _ = workload.problem()
start = time.perf_counter()
use_card()
network = workload.network("cupy")
opened = time.perf_counter()
network.fit(X, y, epochs=1)
print(opened - start, time.perf_counter() - opened)
"""

CACHES = "FASTBP_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"

ROWS = {"wide": 131_072, "mnist": 131_072, "tabular": 1_048_576}
"""Enough to be near the limits at which "auto" turns to the card."""


def start_up(name: str) -> tuple[str, dict[str, list[float]]]:
    """Of a new process, with empty caches and then with warm ones."""
    program, seconds = START_UP.format(name=name, rows=32 if is_rehearsal() else 1024), {}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {cache: os.path.join(folder, cache) for cache in CACHES}
        for state in ("empty caches", "warm"):
            output = subprocess.check_output([sys.executable, "-c", program], env=environment)
            seconds[state] = [float(number) for number in output.split()[-2:]]
    form = "{}: {:.2f} s to open the card, {:.2f} s for a first fit"
    return "; ".join(form.format(state, *pair) for state, pair in seconds.items()), seconds


def on_each_backend(workload: Workload, task: str) -> tuple[str, dict[str, Any]]:
    X, y, _, _ = workload.problem()
    networks = {backend: workload.network(backend) for backend in ("numba", "cupy", "auto")}
    seconds = {}
    for backend, network in networks.items():
        call = ours.call(network, task, X, y, workload)
        call()
        seconds[backend] = median_seconds(call)
    asked: dict[str, Any] = {"task": task}
    if task == "epoch":
        asked = {"task": "fit", "batch_size": workload.batch}
    route = networks["auto"].route(rows=workload.rows, **asked)
    times = ", ".join(f"{backend} {each:.3g} s" for backend, each in seconds.items())
    return f"{times}; {route.reason.partition(';')[0]}", seconds | {"rows": workload.rows}


def main() -> None:
    use_card()
    _dispatch.OLDEST_CUPY = "0.0.0"  # The choice is to be timed with whichever CuPy is here.
    # Time runs out, so each workload's start-up comes between the calls.
    for name in ["tabular"] if is_rehearsal() else ROWS:
        workload = replace(NAMED[name], rows=32 if is_rehearsal() else ROWS[name])
        attempt("auto", f"{name} start-up", functools.partial(start_up, name))
        for task in TASKS:
            attempt("auto", f"{name} {task}", functools.partial(on_each_backend, workload, task))


if __name__ == "__main__":
    main()
