"""The card and the sizes that the parts work with, which in a rehearsal are emulated and tiny."""

import contextlib
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from ..workloads import Workload
from .records import is_rehearsal

PRECISIONS = "full", "bf16", "tf32"

MOST_STEPS = 1024
"""In an epoch. A peer that takes each step from Python would need half a minute for all rows."""

_rehearsal = contextlib.ExitStack()


def use_card() -> None:
    """Every process calls this first."""
    if is_rehearsal():
        emulator = importlib.import_module("tests.emulator")
        _rehearsal.enter_context(emulator.emulated_gpu(capability=90))


def new_processes(count: int | None = 1) -> ProcessPoolExecutor:
    """An illegal address ruins a process's CUDA context, so risky kernels run in these."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), use_card)


def sized(workload: Workload, precision: str, task: str = "gradients") -> Workload:
    if is_rehearsal():
        return replace(workload, precision=precision, rows=64, batch=32)
    most = MOST_STEPS * workload.batch if task == "epoch" else 16 * workload.rows
    return replace(workload, precision=precision, rows=min(16 * workload.rows, most))
