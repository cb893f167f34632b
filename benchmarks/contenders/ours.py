"""fastbp, through its public calls."""

from collections.abc import Callable
from typing import Any

import fastbp
from fastbp_kernels.plan import Array

from ..workloads import LEARNING_RATE, Workload
from . import Forms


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


def forms(workload: Workload, task: str, device: str) -> Forms:
    X, y, _, _ = workload.problem()
    return {
        f"fastbp {backend}": call(workload.network(backend), task, X, y, workload)
        for backend in ("numba", "numpy")
    }
