"""Every backend, workload and task, under pytest-benchmark: `pytest benchmarks`."""

from typing import Any

import pytest

import fastbp

from . import operations
from .contenders import ours
from .workloads import STANDARD, TASKS, Workload

BACKENDS = [
    pytest.param(name, marks=pytest.mark.skipif(not info.usable, reason=str(info.reason)))
    for name, info in fastbp.backends().items()
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("task", [*operations.OPERATIONS, *TASKS])
@pytest.mark.parametrize("workload", STANDARD, ids=lambda workload: workload.name)
def test_speed(benchmark: Any, workload: Workload, task: str, backend: str) -> None:
    if task in TASKS:
        X, y, _, _ = workload.problem()
        call = ours.call(workload.network(backend), task, X, y, workload)
    else:
        call = operations.call(workload, backend, task)
    benchmark.group = f"{workload.name} {task}"
    call()
    assert benchmark(call) is not None
