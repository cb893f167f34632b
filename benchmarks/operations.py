"""The single operations, on the first layer of a workload."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastbp
from fastbp_kernels.aliases import Array

from .workloads import Workload

OPERATIONS = ("forward", "delta", "backward", "reduce")


def operands(workload: Workload, operation: str, X: Array) -> list[Array]:
    """Only the arrays that the operation reads, since each may be large."""
    network, random = workload.network("numpy"), np.random.default_rng(1)
    W, b = network.weights[0], network.biases[0]
    if operation == "forward":
        return [X, W, b]

    def draw() -> Array:
        # Always in float32, so that the reference in float64 gets the same numbers.
        return random.standard_normal((len(X), len(W)), np.float32).astype(X.dtype, copy=False)

    if operation == "delta":
        return [draw(), draw()]
    return [draw(), W if operation == "backward" else X]


def call(
    workload: Workload, backend: str, operation: str, arrays: list[Array]
) -> Callable[[], Any]:
    method = getattr(fastbp.get_backend(backend), operation)
    activation = [workload.activation] if operation in ("forward", "delta") else []
    return lambda: method(*arrays, *activation)
