"""The CPU backend on 1 to 16 of the host's cores: alone, and then against PyTorch and JAX."""

import contextlib
import functools
import os
from dataclasses import replace
from typing import Any

import psutil

from ..contenders import ours
from ..harness import Arena, median_seconds
from ..report import milliseconds
from ..workloads import NARROW, STANDARD, Workload
from .races import race
from .records import attempt, is_rehearsal

CORES = 16, 1, 4, 8, 2
"""The most telling first."""


def alone(workload: Workload, task: str, counts: list[int]) -> tuple[str, Any]:
    X, y, _, _ = workload.problem()
    seconds = {}
    for count in sorted(counts):
        call = ours.call(workload.network("numba", threads=count), task, X, y, workload)
        call()
        seconds[count] = median_seconds(call)
    return ", ".join(f"{n}: {milliseconds(s)}" for n, s in seconds.items()) + " ms", seconds


def main() -> None:
    os.environ.update(JAX_PLATFORMS="cpu")
    cores = sorted(psutil.Process().cpu_affinity())
    counts = [count for count in CORES if count <= len(cores)]
    workloads, tabular = [NARROW[1], NARROW[2], *STANDARD[4:]], NARROW[2]
    if is_rehearsal():
        workloads = [tabular := replace(tabular, rows=512)]
    for workload in workloads:
        for task in ("gradients", "epoch"):
            measure = functools.partial(alone, workload, task, counts)
            attempt("cpu", f"{workload.name} {task}, by threads", measure)
    for count in counts[: 1 if is_rehearsal() else None]:
        # The contenders' processes inherit this, and each library sizes its pool by it.
        psutil.Process().cpu_affinity(cores[:count])
        with contextlib.closing(Arena(["ours", "pytorch", "jax_jit"])) as arena:
            measure = functools.partial(race, "cpu", arena, tabular, "gradients", "fastbp numba")
            attempt("cpu", f"tabular gradients on {count} cores", measure)


if __name__ == "__main__":
    main()
