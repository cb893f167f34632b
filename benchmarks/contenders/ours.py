"""fastbp, through its public calls."""

import timeit
from collections.abc import Callable
from typing import Any

from threadpoolctl import ThreadpoolController

import fastbp
from fastbp_kernels.aliases import Array

from .. import operations
from ..workloads import LEARNING_RATE, Workload
from . import Forms

NUMBA, NUMPY = "fastbp numba", "fastbp numpy"
IN_FULL = "fastbp numba, full precision"
CPU_BACKENDS = ("numba", "numpy")


def call(
    network: fastbp.Network, task: str, X: Array, y: Array, workload: Workload
) -> Callable[[], Any]:
    def gradients() -> list[Array]:
        g = network.gradients(X, y)
        return g.weights + g.biases

    def epoch() -> float:
        adam, batch, dropout = fastbp.Adam(LEARNING_RATE), workload.batch, workload.dropout
        history = network.fit(X, y, epochs=1, batch_size=batch, optimizer=adam, dropout=dropout)
        return history.loss[0]

    calls: Forms = {"gradients": gradients, "epoch": epoch, "predict": lambda: network.predict(X)}
    return calls[task]


def any_call(workload: Workload, backend: str, task: str, X: Array, y: Array) -> Callable[[], Any]:
    """A single operation or a whole network's task, on those rows."""
    if task in operations.OPERATIONS:
        return operations.call(workload, backend, task, operations.operands(workload, task, X))
    return call(workload.network(backend), task, X, y, workload)


def with_best_blas_threads(
    function: Callable[[], Any], trial: Callable[[], object]
) -> Callable[[], Any]:
    """On one BLAS thread, unless all of them are quicker in every run of `trial`.

    On a busy machine they spin while they wait for one another, and take a hundred times as long.
    """
    blas = ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=1):
        alone = min(timeit.repeat(trial, number=1, repeat=3))
    # Setting the limit would show in a small call's time, and BLAS gives it one thread anyway.
    if alone < 1e-4 or all(timeit.timeit(trial, number=1) < 0.9 * alone for _ in range(4)):
        return function

    def limited() -> Any:
        with blas.limit(limits=1):
            return function()

    return limited


def forms(workload: Workload, task: str, device: str) -> Forms:
    X, y, _, _ = workload.problem()
    return forms_on(workload, task, X, y)


def forms_on(workload: Workload, task: str, X: Array, y: Array) -> Forms:
    is_operation = task in operations.OPERATIONS
    if is_operation:
        arrays = operations.operands(workload, task, X)
        fused, plain = (operations.call(workload, name, task, arrays) for name in CPU_BACKENDS)
    else:
        fused, plain = (any_call(workload, name, task, X, y) for name in CPU_BACKENDS)
    few = slice(max(workload.batch, len(X) // 16))
    trial = any_call(workload, "numpy", task, X[few], y[few])
    found = {NUMBA: fused}
    if workload.precision != "full" and not is_operation:
        found[IN_FULL] = call(workload.network("numba", precision="full"), task, X, y, workload)
    # NumPy goes last, since its BLAS threads spin on and would slow the next form.
    return found | {NUMPY: with_best_blas_threads(plain, trial)}
