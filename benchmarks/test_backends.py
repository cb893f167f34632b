"""Every backend, workload and task, under pytest-benchmark: `pytest benchmarks`."""

from typing import Any

import pytest

import fastbp

from . import operations
from .contenders import ours
from .workloads import TASKS, Workload

BACKENDS = [
    pytest.param(name, marks=pytest.mark.skipif(not info.usable, reason=str(info.reason)))
    for name, info in fastbp.backends().items()
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("task", [*operations.OPERATIONS, *TASKS])
def test_speed(benchmark: Any, workload: Workload, task: str, backend: str) -> None:
    X, y, _, _ = workload.problem()
    call = ours.any_call(workload, backend, task, X, y)
    benchmark.group = f"{workload.name}, {workload.rows:,} rows, {task}"
    call()
    assert benchmark(call) is not None
