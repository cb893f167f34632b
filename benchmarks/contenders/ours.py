"""fastbp, through its public calls."""

import timeit
from collections.abc import Callable
from typing import Any

from threadpoolctl import ThreadpoolController

import fastbp
from fastbp_kernels.aliases import Array

from .. import operations
from ..workloads import EPOCHS, LEARNING_RATE, Workload
from . import CHUNKS, Forms, plain_numpy

NUMBA, NUMPY = "fastbp numba", "fastbp numpy"
IN_FULL = "fastbp numba, full precision"


def call(
    network: fastbp.Network, task: str, X: Array, y: Array, workload: Workload
) -> Callable[[], Any]:
    def gradients() -> list[Array]:
        g = network.gradients(X, y)
        return g.weights + g.biases

    def fit(epochs: int) -> float:
        adam, batch, dropout = fastbp.Adam(LEARNING_RATE), workload.batch, workload.dropout
        history = network.fit(
            X, y, epochs=epochs, batch_size=batch, optimizer=adam, dropout=dropout
        )
        return history.loss[0]

    calls: Forms = {
        "gradients": gradients,
        "epoch": lambda: fit(1),
        "epochs": lambda: fit(EPOCHS),
        "predict": lambda: network.predict(X),
    }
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


def numpy_forms(workload: Workload, task: str, X: Array, y: Array) -> Forms:
    """Our backend, and NumPy by hand, so that the backend's overhead cannot flatter the others."""
    if task in operations.OPERATIONS:
        arrays = operations.operands(workload, task, X)
        found = {NUMPY: operations.call(workload, "numpy", task, arrays)}
        if plain_numpy.can_do(workload):
            found[plain_numpy.NAME] = plain_numpy.operation(task, workload.activation, arrays)
        return found
    by_hand = plain_numpy.forms_on(workload, task, X, y) if plain_numpy.can_do(workload) else {}
    return {NUMPY: any_call(workload, "numpy", task, X, y), **by_hand}


def tuned_numpy_forms(workload: Workload, task: str, X: Array, y: Array) -> Forms:
    """Each with its better number of BLAS threads, by a trial on some of the rows."""
    few = slice(max(workload.batch, 2 * max(CHUNKS), len(X) // 16))
    trials = numpy_forms(workload, "epoch" if task == "epochs" else task, X[few], y[few])
    forms = numpy_forms(workload, task, X, y)
    return {name: with_best_blas_threads(form, trials[name]) for name, form in forms.items()}


def forms_on(workload: Workload, task: str, X: Array, y: Array) -> Forms:
    found = {NUMBA: any_call(workload, "numba", task, X, y)}
    if workload.precision != "full" and task not in operations.OPERATIONS:
        found[IN_FULL] = call(workload.network("numba", precision="full"), task, X, y, workload)
    # NumPy goes last, since its BLAS threads spin on and would slow the next form.
    return found | tuned_numpy_forms(workload, task, X, y)
