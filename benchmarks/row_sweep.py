"""Races among fastbp's backends on 1 to 10 million rows, to show where each starts to pay.

They share one process and one copy of the rows, which keeps the sweep quick and its memory small.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array

from .contenders import Forms, ours, ours_gpu
from .harness import SETTLING_SECONDS, Timing, agrees, flat, median_seconds, tolerance_of
from .operations import OPERATIONS
from .report import Race
from .results import Setup, write
from .workloads import Workload

ROWS = tuple(10**power for power in range(8))
MOST_BYTES, MOST_FLOPS = 1.5e9, 2e11
"""A task's sweep ends before its operands and results, or its products, would pass these."""
MOST_STEPS = 10_000
"""An epoch of more steps only repeats them, and takes NumPy many seconds."""
ROUNDS, ENOUGH_SECONDS = 3, 1
"""Calls that have taken that long in all get no further rounds."""
CHECKED_ROWS = 1000


def is_affordable(workload: Workload, task: str) -> bool:
    if task.startswith("epoch") and workload.rows > MOST_STEPS * workload.batch:
        return False
    n_in, first, n_out = workload.layers[0], workload.layers[1], workload.layers[-1]
    columns = n_in + 3 * (first if task in OPERATIONS else n_out)
    size = workload.rows * columns * np.dtype(workload.dtype).itemsize
    return size <= MOST_BYTES and workload.flops(task) <= MOST_FLOPS


def row_counts(workload: Workload) -> Sequence[int]:
    """Rows from a file end where the file does."""
    if workload.data is None:
        return ROWS
    return [*(rows for rows in ROWS if rows < workload.rows), workload.rows]


def last_rows(result: Any) -> Array:
    """Enough of a result to check it. All of it in float64 would double the memory."""
    parts = result if isinstance(result, list | tuple) else [result]
    return flat([part[-CHECKED_ROWS:] if np.ndim(part) else part for part in parts])


def timings(forms: Forms, tolerance: float) -> list[Timing]:
    """Check each form against NumPy's, then time them in turns."""
    results = {name: last_rows(form()) for name, form in forms.items()}
    wrong = [name for name in forms if not agrees(results[name], results[ours.NUMPY], tolerance)]
    samples: dict[str, list[float]] = {name: [] for name in forms if name not in wrong}
    for _ in range(ROUNDS):
        time.sleep(SETTLING_SECONDS)
        for name, times in samples.items():
            times.append(median_seconds(forms[name]))
        if sum(map(sum, samples.values())) > ENOUGH_SECONDS:
            break
    failures = [Timing("ours", name, None, "a different result") for name in wrong]
    return failures + [Timing("ours", name, statistics.median(t)) for name, t in samples.items()]


def race(workload: Workload, task: str, X: Array, y: Array, has_gpu: bool) -> Race:
    forms = ours_gpu.forms_on(workload, task, X, y) if has_gpu else {}
    forms |= ours.forms_on(workload, task, X, y)
    return Race(workload, task, timings(forms, tolerance_of(workload, task)))


def races(chosen: list[Workload], tasks: Sequence[str], has_gpu: bool) -> Iterator[Race]:
    for workload in chosen:
        sized = [replace(workload, rows=rows) for rows in row_counts(workload)]
        cases = [(each, task) for task in tasks for each in sized if is_affordable(each, task)]
        most_rows = max((each.rows for each, _ in cases), default=1)
        X, y, _, _ = replace(workload, rows=most_rows).problem()
        for each, task in cases:
            yield race(each, task, X[: each.rows], y[: each.rows], has_gpu)


def run(setup: Setup, chosen: list[Workload], tasks: Sequence[str], out: Path) -> None:
    write(setup, races(chosen, tasks, "cupy" in setup.backends), out)
