"""Every backend, workload and task, under pytest-benchmark: `pytest benchmarks`."""

import time
from typing import Any

import pytest

import fastbp

from . import operations
from .contenders import ours
from .harness import SETTLING_SECONDS, median_seconds
from .workloads import TASKS, Workload

BACKENDS = [
    pytest.param(name, marks=pytest.mark.skipif(not info.usable, reason=str(info.reason)))
    for name, info in fastbp.backends().items()
]


@pytest.mark.parametrize("backend", [*BACKENDS, "by-hand"])
@pytest.mark.parametrize("task", [*operations.OPERATIONS, *TASKS])
def test_speed(benchmark: Any, workload: Workload, task: str, backend: str) -> None:
    X, y, _, _ = workload.problem()
    if backend in ("numpy", "by-hand"):
        own, *by_hand = ours.tuned_numpy_forms(workload, task, X, y).values()
        call = own if backend == "numpy" else min(by_hand, key=median_seconds)
    else:
        call = ours.any_call(workload, backend, task, X, y)
    benchmark.group = f"{workload.name}, {workload.rows:,} rows, {task}"
    time.sleep(SETTLING_SECONDS)
    call()
    assert benchmark(call) is not None
