"""Short runs that between them touch every line that only a card can run.

Each has a process of its own, and they run side by side. So the kernels that the later parts need
are compiled in parallel, and one that ruins its CUDA context takes nothing else with it.
"""

import functools
import importlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import joblib
import numpy as np

import fastbp
from fastbp_kernels.aliases import AnyArray, Array

from ..harness import flat
from ..workloads import NARROW, STANDARD, Workload
from .records import ResultRecord, attempt, is_rehearsal
from .setting import PRECISIONS, use_card

TOLERANCES = {"full": 1e-5, "tf32": 0.1, "bf16": 0.3}
KINKED = 2e-3
"""Among so many rows, rounding takes a few across ReLU's kink."""

NARROW_ROUTE = "per-layer" if sys.platform == "win32" else "fused"
"""Triton has no wheel for Windows."""

TANH = replace(NARROW[2], activation="tanh")


def insist_close(got: AnyArray, wanted: AnyArray, tolerance: float) -> None:
    error = np.linalg.norm(flat(got) - flat(wanted)) / np.linalg.norm(flat(wanted))
    if not error <= tolerance:
        raise AssertionError(f"the relative error is {error:.2g}, and may be {tolerance:.2g}")


def small(workload: Workload, **changes: Any) -> Workload:
    """With a ragged last batch, and on a card with several trips of each loop."""
    rows, batch = (70, 32) if is_rehearsal() else (20_011, 256)
    return replace(workload, rows=rows, batch=batch, **changes)


def network_agrees(workload: Workload, route: str, **options: Any) -> str:
    """Gradients, predictions and an epoch, on host arrays, against NumPy in float64."""
    X, y, _, _ = workload.problem()
    ours, exact = workload.network("cupy"), workload.network("numpy", dtype="float64")
    exact.weights, exact.biases = (list(map(on_host, a)) for a in (ours.weights, ours.biases))
    tolerance = max(TOLERANCES[workload.precision], KINKED * (workload.activation == "relu"))

    got, wanted = (network.gradients(X, y, **options) for network in (ours, exact))
    insist_close(got.weights + got.biases, wanted.weights + wanted.biases, tolerance)
    if options:
        insist_close(got.inputs, wanted.inputs, tolerance)
    insist_close(ours.predict(X), exact.predict(X), TOLERANCES[workload.precision])
    training: dict[str, Any] = {"batch_size": workload.batch, "dropout": workload.dropout}
    losses = (net.fit(X, y, epochs=1, shuffle=False, **training).loss[0] for net in (ours, exact))
    insist_close(next(losses), next(losses), 1e-2)
    taken = ours.route("fit")
    if taken.name != route:
        raise AssertionError(f"it ran {taken.name}: {taken.reason}")
    return taken.reason


def on_host(array: Array) -> Array:
    return flat(array).reshape(array.shape)


def versions() -> str:
    card = fastbp.backends()["cupy"]
    if not card.usable:
        raise fastbp.BackendUnavailableError(card.reason)
    names = filter(find_spec, ("cupy", "numpy", "numba", "triton", "torch"))
    packages = ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names)
    return f"{card.device}, {joblib.cpu_count()} cores, {packages}"


def shuffled_training() -> str:
    """Twice, so that graphs are replayed. With clipping, and against rows that stream in."""
    X, y, _, _ = (workload := small(TANH)).problem()
    networks = workload.network("cupy"), workload.network("cupy")
    optimizer = fastbp.SGD(0.1, 0.5, clip_norm=0.1)
    for network in networks:
        for _ in range(2):
            network.fit(X, y, epochs=1, batch_size=workload.batch, optimizer=optimizer, l2=0.01)
        importlib.import_module("fastbp_kernels.cuda.card").Card.free_bytes = lambda card: 0
    insist_close(list(networks[0].weights), list(networks[1].weights), 1e-5)
    return ""


def blocks_and_derivatives() -> str:
    poisson = fastbp.RowLoss(lambda xp, row: (row.laplacian[0] - row.y[0]) ** 2)
    X, y, _, _ = small(NARROW[1]).problem()
    cases: list[tuple[Any, Any, Array]] = [
        ([4, 32, 32, 1], poisson, y[:, :1]),
        ([fastbp.Scaled(X), 32, fastbp.Residual(32), 8], "gaussian", y),
    ]
    for layers, loss, y in cases:
        got, wanted = (
            fastbp.Network(layers, "tanh", loss, seed=0, backend=backend).gradients(X, y).weights
            for backend in ("cupy", "numpy")
        )
        insist_close(got, wanted, 1e-5)
    return ""


def pytorch_tensors() -> str:
    """Through a single operation, and through the module on a stream of PyTorch's own."""
    torch, module = map(importlib.import_module, ("torch", "fastbp.torch"))
    X = torch.randn(1000, 8, device="cuda", requires_grad=True)
    A = fastbp.get_backend("cupy").delta(X.detach(), X.detach(), "tanh")
    insist_close(A, (X / torch.cosh(X) ** 2).detach(), 1e-5)
    with torch.cuda.stream(torch.cuda.Stream()):
        mlp = module.MLP([8, 32, 4], "tanh", device="cuda")
        (W1, W2), (b1, b2) = mlp.weights, mlp.biases
        outputs = mlp(X), torch.tanh(X @ W1.T + b1) @ W2.T + b2
        got, wanted = (list(torch.autograd.grad(A.square().sum(), [X, W1, b2])) for A in outputs)
        insist_close(got, wanted, 1e-5)
    return ""


def nccl_and_memory() -> str:
    cupy, card = map(importlib.import_module, ("cupy", "fastbp_kernels.cuda.card"))
    numbers = cupy.arange(9, dtype=np.float32)
    card.nccl_sum(1, card.nccl_identity(), 0)(numbers)
    insist_close(numbers, np.arange(9), 0)
    try:
        with card.open_card(None).active():
            cupy.empty(1 << 42, np.uint8)
    except MemoryError:
        return ""
    raise AssertionError("a card gave four terabytes")


def probes() -> dict[str, Callable[[], str]]:
    def agrees(workload: Workload, route: str, **changes: Any) -> Callable[[], str]:
        return functools.partial(network_agrees, small(workload, **changes), route)

    everything = small(NARROW[2], activation="gelu", dropout=0.2)
    found = {
        "versions": versions,
        "tabular, gelu, dropout, inputs": lambda: network_agrees(
            everything, NARROW_ROUTE, inputs=True
        ),
        "blocks and derivatives": blocks_and_derivatives,
        "shuffled training": shuffled_training,
        "float64": agrees(TANH, "per-layer", dtype="float64"),
    }
    for precision in PRECISIONS[: 1 if is_rehearsal() else None]:
        for workload in (*NARROW, STANDARD[4])[4 * is_rehearsal() :]:
            route = NARROW_ROUTE if workload in NARROW else "per-layer"
            found[f"{workload.name} {precision}"] = agrees(workload, route, precision=precision)
    if not is_rehearsal():  # The emulator has neither PyTorch's tensors nor the real NCCL.
        found |= {"PyTorch's tensors": pytorch_tensors, "NCCL, memory": nccl_and_memory}
    return found


def in_own_process(name: str) -> None:
    # With a pool of spinning BLAS threads in each, the processes would starve one another.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    if status := subprocess.call([sys.executable, "-m", __spec__.name, name], env=environment):
        ResultRecord("probes", name, f"its process ended with status {status}", failed=True).write()


if __name__ == "__main__":
    if chosen := sys.argv[1:]:
        warnings.simplefilter("error", RuntimeWarning)  # That is how a kernel fails its check.
        use_card()
        attempt("probes", chosen[0], lambda: (probes()[chosen[0]](), None))
    else:
        with ThreadPoolExecutor(1 if is_rehearsal() else joblib.cpu_count()) as launchers:
            list(launchers.map(in_own_process, probes()))
