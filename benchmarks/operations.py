"""The four operations on one layer of a workload."""

from collections.abc import Callable

import numpy as np

import fastbp

from .workloads import Workload

OPERATIONS = ("forward", "delta", "backward", "reduce")


def call(workload: Workload, backend: str, operation: str) -> Callable[[], object]:
    """A call of one operation on the workload's first layer, with host arrays."""
    ops, (X, _, (W, *_), (b, *_)) = fastbp.get_backend(backend), workload.problem()
    random, f = np.random.default_rng(0), workload.activation
    D, Z = random.standard_normal((2, len(X), len(W)), X.dtype)
    calls: dict[str, Callable[[], object]] = {
        "forward": lambda: ops.forward(X, W, b, f),
        "delta": lambda: ops.delta(D, Z, f),
        "backward": lambda: ops.backward(D, W),
        "reduce": lambda: ops.reduce(D, X),
    }
    return calls[operation]
