"""fastbp, through its public calls."""

from collections.abc import Callable
from typing import Any

import fastbp
from fastbp_kernels.plan import Array

from ..workloads import LEARNING_RATE, Workload
from . import Forms


def call(network: fastbp.Network, task: str, X: Array, y: Array, batch: int) -> Callable[[], Any]:
    def gradients() -> list[Array]:
        g = network.gradients(X, y)
        return g.weights + g.biases

    def epoch() -> float:
        adam = fastbp.Adam(LEARNING_RATE)
        return network.fit(X, y, epochs=1, batch_size=batch, optimizer=adam).loss[0]

    calls: Forms = {"gradients": gradients, "epoch": epoch, "predict": lambda: network.predict(X)}
    return calls[task]


def forms(workload: Workload, task: str, device: str) -> Forms:
    X, y, _, _ = workload.problem()
    return {
        f"fastbp {backend}": call(workload.network(backend), task, X, y, workload.batch)
        for backend in ("numba", "numpy")
    }
