"""What calls cost when there is little to compute, beside plain NumPy and ONNX Runtime."""

import importlib.util
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import fastbp
from fastbp.schedules import Cosine
from fastbp_kernels.aliases import AnyArray

from .environment import blas_note
from .report import markdown_header, markdown_row
from .workloads import STANDARD, Workload

EPOCHS, STEPS, ROWS = 500, 100, 64
IRIS = Workload("4-16-3", (4, 16, 3), "relu", "cross_entropy", 150, 150)
NETWORKS = [
    Workload("8-64-64-4", (8, 64, 64, 4), "relu", "squared_error", ROWS * STEPS, ROWS),
    Workload("21-45-19-2", (21, 45, 19, 2), "relu", "squared_error", ROWS * STEPS, ROWS),
]


class Race(NamedTuple):
    name: str
    ours: Callable[[], object]
    numpy: Callable[[], object] | None = None
    onnx_runtime: Callable[[], object] | None = None
    repeats: int = 1
    """How many times a call does what is named."""


def one_row(workload: Workload) -> Race:
    net, x = workload.network("numba"), workload.problem()[0][:1]
    *hidden, (last, bias) = [(W.T.copy(), b) for W, b in zip(net.weights, net.biases, strict=True)]

    def by_hand() -> AnyArray:
        A = x
        for W, b in hidden:
            A = np.maximum(A @ W + b, 0)
        return A @ last + bias

    race = Race(f"`predict` on one row, {workload.name}", lambda: net.predict(x), by_hand)
    if not importlib.util.find_spec("onnxruntime"):
        return race
    from .contenders.onnx_runtime import exported, session_on

    session = session_on(exported(workload, net.weights, net.biases), threads=1)
    return race._replace(onnx_runtime=lambda: session.run(None, {"A0": x}))


def steps(workload: Workload) -> Iterator[Race]:
    net, (X, y, _, _) = workload.network("numba"), workload.problem()
    batch, adam, falling = (X[:ROWS], y[:ROWS]), fastbp.Adam(), fastbp.Adam(Cosine(1e-3, 1e9))
    name = f"`gradients` and `step` on {ROWS} rows, {workload.name}"
    yield Race(name, lambda: net.step(net.gradients(*batch), adam))
    yield Race("the same, with a schedule", lambda: net.step(net.gradients(*batch), falling))
    within = "the same step within `fit`"
    yield Race(within, lambda: net.fit(X, y, epochs=1, batch_size=ROWS), repeats=STEPS)


def epochs() -> Iterator[Race]:
    net, (X, y, _, _) = IRIS.network("numba"), IRIS.problem()

    def fit(epochs: int = EPOCHS, **options: Any) -> Callable[[], object]:
        return lambda: net.fit(X, y, epochs=epochs, batch_size=None, **options)

    yield Race(f"a full-batch epoch on 150 rows, {IRIS.name}", fit(), repeats=EPOCHS)
    yield Race("the same, with validation", fit(validation=(X, y)), repeats=EPOCHS)
    yield Race("the same, with a callback", fit(callback=lambda history: None), repeats=EPOCHS)
    yield Race("a whole call of `fit`, for one such epoch", fit(epochs=1))


def single_operations(n_in: int, n_out: int) -> Iterator[Race]:
    ops, normal = fastbp.get_backend("numba"), np.random.default_rng(0).standard_normal
    shapes = (ROWS, n_in), (n_out, n_in), (n_out,), (ROWS, n_out), (ROWS, n_out)
    A, W, b, D, Z = (normal(shape, np.float32) for shape in shapes)
    size = f"on {ROWS} rows, {n_in} to {n_out}"
    yield Race(
        f"`forward` {size}",
        lambda: ops.forward(A, W, b, "relu"),
        lambda: np.maximum(A @ W.T + b, 0),
    )
    yield Race("`delta`", lambda: ops.delta(D, Z, "relu"), lambda: D * (Z > 0))
    yield Race("`backward`", lambda: ops.backward(D, W), lambda: D @ W)
    yield Race("`reduce`", lambda: ops.reduce(D, A), lambda: (D.T @ A / ROWS, D.sum(axis=0) / ROWS))


def races() -> Iterator[Race]:
    yield from map(one_row, NETWORKS)
    for workload in (*NETWORKS, replace(STANDARD[5], rows=ROWS * STEPS)):
        yield from steps(workload)
    yield from epochs()
    yield from single_operations(64, 64)
    yield from single_operations(21, 45)


def seconds(call: Callable[[], object]) -> float:
    """The median of some rounds of many calls, since the clock takes as long as part of one."""
    call()
    number = max(1, round(0.005 / timeit.timeit(call, number=1)))
    return float(np.median(timeit.repeat(call, number=number, repeat=21))) / number


def main() -> None:
    print(blas_note(), end="\n\n")
    print(markdown_header("µs", "fastbp", "plain NumPy", "ONNX Runtime"))
    with threadpool_limits(1, "blas"):  # More threads only slow products this small.
        for name, *calls, count in races():
            cells = (f"{1e6 * seconds(call) / count:,.1f}" if call else "" for call in calls)
            print(markdown_row(name, *cells), flush=True)


if __name__ == "__main__":
    main()
