"""Times each library in a process of its own, since idle thread pools spin and slow the next."""

import contextlib
import dataclasses
import functools
import importlib
import math
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from fastbp_kernels.aliases import Array

from .contenders import Forms, ours, over_epochs
from .operations import OPERATIONS
from .workloads import Workload

T = TypeVar("T")

ROUNDS = 5
TURN_SECONDS = 0.05
"""A turn repeats a form for this long, or runs it once."""
SETTLING_SECONDS = 0.12
"""Long enough for the last library's threads to stop spinning."""
HOPELESS = 3
"""A peer's form so many times slower than that library's best gets no further rounds."""
ENOUGH_SECONDS = 3
"""In `Arena.time_calls`, calls that have taken this long in all get no further rounds."""

TOLERANCES = {"full": 2e-3, "tf32": 5e-2, "bf16": 2e-1, "epoch": 0.25}
"""Enough to tell that the work is the same: a ReLU may flip, and each shuffles its own way."""


Samples: TypeAlias = dict[str, dict[str, list[float]]]
"""The seconds that each library's forms have taken in each round."""


class Timing(NamedTuple):
    library: str
    form: str
    seconds: float | None
    failure: str | None = None


_forms: Forms = {}
"""In a library's process, the calls that are being timed."""


def new_process(set_up: Callable[[], object] | None = None) -> ProcessPoolExecutor:
    """No other measurement's threads or memory limits reach it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up)


@contextlib.contextmanager
def processes(names: Iterable[str]) -> Iterator[dict[str, ProcessPoolExecutor]]:
    with contextlib.closing(Arena(names)) as arena:
        yield arena.processes


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def _library_forms(workload: Workload, task: str, device: str, library: str) -> Forms:
    if task in OPERATIONS and not library.startswith("ours"):
        return {}  # The single operations are compared among the backends alone.
    module = importlib.import_module(f"{__package__}.contenders.{library}")
    if task == "epochs" and not library.startswith("ours"):
        return over_epochs(module.forms(workload, "epoch", device))
    forms: Forms = module.forms(workload, task, device)
    return forms


def _prepare(make_forms: Callable[[str], Forms], library: str) -> dict[str, Array | str]:
    """In the library's process: what each form first gives, or why it fails."""
    _forms.clear()
    _forms.update(make_forms(library))
    results: dict[str, Array | str] = {}
    for name, form in _forms.items():
        try:
            results[name] = flat(form(), transposed=library == "jax_jit")
        except Exception as error:
            traceback.print_exc()
            results[name] = repr(error)
    return results


def _prepare_call(make_call: Callable[..., Callable[[], object]], *arguments: Any) -> None:
    """In the library's process: make its one form, and warm that up."""
    _forms.clear()
    _forms["call"] = make_call(*arguments)
    _forms["call"]()


def flat(result: Any, transposed: bool = False) -> Array:
    """JAX's weights are `transposed`: (n_in, n_out)."""
    if isinstance(result, list | tuple):
        return np.concatenate([flat(part.T if transposed else part) for part in result])
    if hasattr(result, "cpu"):
        result = result.cpu()
    return np.ravel(result.get() if hasattr(result, "get") else np.asarray(result)).astype(
        np.float64
    )


def median_seconds(call: Callable[[], object], duration: float = TURN_SECONDS) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while (start := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _turn(names: Iterable[str], device: str) -> dict[str, float]:
    time.sleep(SETTLING_SECONDS if device == "cpu" else 0)
    return {name: median_seconds(_forms[name]) for name in names}


def _reference(workload: Workload, task: str, device: str) -> Array:
    X, y, _, _ = workload.problem()
    if task in OPERATIONS:
        exact = dataclasses.replace(workload, dtype="float64")
        return flat(ours.any_call(exact, "numpy", task, X.astype(np.float64), y)())
    task = "epoch" if task == "epochs" else task
    network = workload.network("numpy" if device == "cpu" else "cupy", dtype="float64")
    return flat(ours.call(network, task, X, y, workload)())


def tolerance_of(workload: Workload, task: str) -> float:
    return TOLERANCES["epoch" if task.startswith("epoch") else workload.precision]


def agrees(result: Array, expected: Array, tolerance: float) -> bool:
    return bool(np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected))


class Arena:
    """A process for each library. They are timed in turns, so that drift affects all alike."""

    def __init__(
        self,
        libraries: Iterable[str],
        device: str = "cpu",
        set_up: Callable[[], object] | None = None,
    ) -> None:
        self.device, self._set_up = device, set_up
        self.processes = {library: new_process(set_up) for library in libraries}

    def race(self, workload: Workload, task: str) -> list[Timing]:
        return self.contest(
            functools.partial(_library_forms, workload, task, self.device),
            expected=_reference(workload, task, self.device),
            tolerance=tolerance_of(workload, task),
        )

    def contest(
        self, make_forms: Callable[[str], Forms], expected: Array, tolerance: float
    ) -> list[Timing]:
        """Check that each form of each library computes the same thing, then time them in turns."""
        failures: list[Timing] = []
        times: Samples = {library: {} for library in self.processes}
        for library, prepared in self._preparations(make_forms):
            try:
                results = prepared.result()
            except Exception as error:
                traceback.print_exc()
                self.processes[library], results = new_process(self._set_up), {library: repr(error)}
            for form, result in results.items():
                if isinstance(result, str):
                    failures.append(Timing(library, form, None, result))
                elif agrees(result, expected, tolerance):
                    times[library][form] = []
                else:
                    failures.append(Timing(library, form, None, "a different result"))

        self._time_in_turns(times)
        return failures + [
            Timing(library, form, statistics.median(samples))
            for library, forms in times.items()
            for form, samples in forms.items()
        ]

    def time_calls(
        self, make_call: Callable[..., Callable[[], object]], *arguments: Any
    ) -> list[float]:
        """For each library, the time of the call that `make_call(library, *arguments)` returns."""
        preparations = [
            process.submit(_prepare_call, make_call, library, *arguments)
            for library, process in self.processes.items()
        ]
        for prepared in preparations:
            prepared.result()
        times: Samples = {library: {"call": []} for library in self.processes}
        self._time_in_turns(times, ENOUGH_SECONDS)
        return [statistics.median(forms["call"]) for forms in times.values()]

    def close(self) -> None:
        for process in self.processes.values():
            process.shutdown()

    def _preparations(
        self, make_forms: Callable[[str], Forms]
    ) -> Iterable[tuple[str, Future[Any]]]:
        """For a GPU the libraries compile side by side. On a CPU some are timing themselves."""
        each = ((name, p.submit(_prepare, make_forms, name)) for name, p in self.processes.items())
        return each if self.device == "cpu" else list(each)

    def _time_in_turns(self, times: Samples, enough_seconds: float = math.inf) -> None:
        total = 0.0
        for _ in range(ROUNDS):
            for library, forms in times.items():
                if forms:
                    turn = self.processes[library].submit(_turn, _worth_timing(forms), self.device)
                    for form, seconds in turn.result().items():
                        forms[form].append(seconds)
                        total += seconds
            if total >= enough_seconds:
                return


def _worth_timing(forms: dict[str, list[float]]) -> list[str]:
    if any(len(samples) < 2 for samples in forms.values()):
        return list(forms)
    best = min(map(min, forms.values()))
    return [form for form, samples in forms.items() if min(samples) < HOPELESS * best]
