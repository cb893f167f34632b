"""A step on a hash grid, and predictions and epochs on sparse rows.

A form that trains goes on from its last call. Its first result is that of the first call.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib
import numpy as np
from scipy import sparse

import fastbp
from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.graph.indexing import PRIMES

from ..contenders import Forms
from . import PeerJob

GRID, POINTS = fastbp.HashGrid(2), 16_384
COLUMNS, HIDDEN, CLASSES, BATCH = 100_000, 64, 20, 256
RATE, EPOCHS = 1e-3, 5


def grid_problem() -> tuple[fastbp.Network, Array, Array]:
    random = np.random.default_rng(0)
    X, y = (random.random((POINTS, width), np.float32) for width in (2, 3))
    return fastbp.Network([GRID, 64, 64, 3], seed=0), X, y


def encoded(xp: Any, X: Any, tables: list[Any], look_up: Callable[..., Any], whole: Any) -> Any:
    """A level at a time. `whole` converts to integers, whose lowest 16 bits are all that count."""
    levels = []
    for cells, table in zip(GRID.resolutions, tables, strict=True):
        low = xp.clip(xp.floor(X * cells), max=cells - 1)
        cell, fraction, rows, weights = whole(low), X * cells - low, [], []
        for i, j in itertools.product((0, 1), repeat=2):
            x, y = cell[:, 0] + i, cell[:, 1] + j
            is_full = len(table) == (cells + 1) ** 2
            rows.append(x + y * (cells + 1) if is_full else (x ^ y * (PRIMES[1] & 0xFFFF)) & 0xFFFF)
            factors = [f if end else 1 - f for f, end in zip(fraction.T, (i, j), strict=True)]
            weights.append(factors[0] * factors[1])
        levels.append(look_up(table, xp.stack(rows, 1), xp.stack(weights, 1)))
    return xp.concatenate(levels, 1)


def grid_parameters(network: fastbp.Network) -> tuple[list[Array], list[Array]]:
    """Each level's table, and then each W and each b."""
    sizes = [min((cells + 1) ** 2, GRID.table_size) for cells in GRID.resolutions]
    tables = np.split(network.parameters["layers.0.table"], np.cumsum(sizes)[:-1])
    return tables, [*network.weights, *network.biases]


def squared_error(xp: Any, A: Any, dense: list[Any], y: Any) -> Any:
    for layer in range(3):
        A = (xp.clip(A, min=0) if layer else A) @ dense[layer].T + dense[3 + layer]
    return ((A - y) ** 2).sum() / (2 * POINTS)


def our_grid() -> Forms:
    (first, X, y), second, adam = grid_problem(), grid_problem()[0], fastbp.Adam(RATE)

    def step() -> float:
        second.step(gradients := second.gradients(X, y), adam)
        return gradients.loss

    options: dict[str, Any] = {"epochs": 1, "batch_size": POINTS, "optimizer": adam}
    return {"fit": lambda: first.fit(X, y, **options).loss[0], "gradients and step": step}


def jax_grid() -> Forms:
    import jax
    import jax.numpy as jnp

    network, X, y = grid_problem()
    X, y = jnp.asarray(X), jnp.asarray(y)

    def look_up(table: Any, rows: Any, weights: Any) -> Any:
        return (table.at[rows].get(mode="promise_in_bounds") * weights[..., None]).sum(1)

    def cost(parameters: Any, X: Any, y: Any) -> Any:
        A = encoded(jnp, X, parameters[0], look_up, lambda x: x.astype(jnp.int32))
        return squared_error(jnp, A, parameters[1], y)

    def step(chunk: int, state: Any, X: Any, y: Any) -> Any:
        parameters, mean, square, count = state
        parts = [(X[i : i + chunk], y[i : i + chunk]) for i in range(0, POINTS, chunk)]
        loss, gradient = jax.value_and_grad(lambda p: sum(cost(p, *part) for part in parts))(
            parameters
        )
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, gradient)
        first, second = 1 - 0.9 ** (count + 1), 1 - 0.999 ** (count + 1)

        def moved(p: Any, m: Any, v: Any) -> Any:
            return p - RATE * (m / first) / (jnp.sqrt(v / second) + 1e-8)

        return loss, (jax.tree.map(moved, parameters, mean, square), mean, square, count + 1)

    def form(chunk: int) -> Callable[[], Any]:
        parameters = jax.tree.map(jnp.array, grid_parameters(network))
        state = (
            parameters,
            *(jax.tree.map(jnp.zeros_like, parameters) for _ in range(2)),
            jnp.zeros(()),
        )
        jitted = jax.jit(functools.partial(step, chunk), donate_argnums=0)

        def call() -> Any:
            nonlocal state
            loss, state = jax.block_until_ready(jitted(state, X, y))
            return loss

        return call

    return {"JAX": form(POINTS), "JAX, in halves": form(POINTS // 2)}


def pytorch_grid() -> Forms:
    import torch

    network, *arrays = grid_problem()
    X, y = map(torch.from_numpy, arrays)

    def indexed(table: Any, rows: Any, weights: Any) -> Any:
        return (table.index_select(0, rows.ravel()).view(-1, 4, 2) * weights[..., None]).sum(1)

    def cost(tables: list[Any], dense: list[Any]) -> Any:
        return squared_error(torch, encoded(torch, X, tables, indexed, torch.Tensor.long), dense, y)

    def form(cost: Callable[..., Any]) -> Callable[[], Any]:
        tables, dense = (
            [torch.tensor(array, requires_grad=True) for array in group]
            for group in grid_parameters(network)
        )
        adam = torch.optim.Adam(tables + dense, RATE, fused=True)

        def call() -> Any:
            adam.zero_grad()
            (loss := cost(tables, dense)).backward()
            adam.step()
            return loss.detach()

        return call

    return {"PyTorch": form(cost), "torch.compile": form(torch.compile(cost))}


def sparse_problem(
    rows: int, columns: int = COLUMNS, zipf: bool = False
) -> tuple[fastbp.Network, Any, Array]:
    """Rows have 50 columns drawn evenly, or else about 61 distinct ones by Zipf's law."""
    random, drawn = np.random.default_rng(0), 74 if zipf else 50
    chances = 1 / np.arange(1, columns + 1) ** zipf
    picked = random.choice(columns, rows * drawn, p=chances / chances.sum())
    values = random.random(rows * drawn, np.float32) / 4
    X = sparse.csr_matrix((values, (np.arange(rows * drawn) // drawn, picked)), (rows, columns))
    network = fastbp.Network([columns, HIDDEN, CLASSES], loss="cross_entropy", seed=0)
    return network, X, random.integers(CLASSES, size=rows)


def prediction(columns: int, library: str) -> Forms:
    network, X, _ = sparse_problem(20_000, columns)
    if library == "fastbp":
        return {"fastbp": lambda: network.predict(X)}
    (table, W), (b, c) = (np.ascontiguousarray(W.T) for W in network.weights), network.biases
    if library == "scipy":
        return scipy_prediction(X, lambda X: np.maximum(X @ table + b, 0) @ W + c)

    import torch

    table, W, b, c = map(torch.from_numpy, (table, W, b, c))
    rows, ends, values = map(torch.from_numpy, (X.indices, X.indptr, X.data))

    def predict() -> Any:
        Z = torch.nn.functional.embedding_bag(
            rows, table, ends[:-1], mode="sum", per_sample_weights=values
        )
        return torch.addmm(c, Z.add_(b).relu_(), W).softmax(1)

    return {"PyTorch, `embedding_bag`": predict}


def scipy_prediction(X: Any, logits: Callable[[Any], Array]) -> Forms:
    from scipy.special import softmax
    from threadpoolctl import threadpool_limits

    def predict(X: Any) -> AnyArray:
        return softmax(logits(X), axis=1)

    # SciPy's product takes one core, so Python's threads share the rows, which are cut beforehand.
    threadpool_limits(1, "blas")
    pool = ThreadPoolExecutor(joblib.cpu_count())
    chunks = [X[i : i + 2500] for i in range(0, X.shape[0], 2500)]
    return {
        "SciPy": lambda: predict(X),
        "SciPy, on threads": lambda: np.concatenate(list(pool.map(predict, chunks))),
    }


def epoch(library: str) -> Forms:
    """`SparseAdam` leaves a row alone in steps that do not touch it, so it does less than Adam."""
    if library == "fastbp":
        network, X, y = sparse_problem(8192, zipf=True)
        return {"fastbp": lambda: network.fit(X, y, epochs=1, batch_size=BATCH).loss[0]}
    return {
        "`EmbeddingBag` and `SparseAdam`": pytorch_epoch(by_hand=False),
        "PyTorch, `SparseAdam` by hand": pytorch_epoch(by_hand=True),
    }


def pytorch_epoch(by_hand: bool) -> Callable[[], float]:
    """`by_hand` copies a batch's distinct rows out, steps them fused, and copies them back."""
    import torch
    from torch.nn import functional
    from torch.optim.adam import adam as adam_step

    network, X, y = sparse_problem(8192, zipf=True)
    (table, W), (b, c) = (
        [torch.tensor(np.ascontiguousarray(array.T), requires_grad=True) for array in group]
        for group in (network.weights, network.biases)
    )
    sparse_adam = torch.optim.SparseAdam([table], RATE)
    adam, count = torch.optim.Adam([W, b, c], RATE, fused=True), torch.zeros(())
    wholes = table.detach(), torch.zeros_like(table), torch.zeros_like(table)
    settings: dict[str, Any] = {"lr": RATE, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
    settings |= {"weight_decay": 0, "amsgrad": False, "maximize": False, "fused": True}
    # The peer does not shuffle: its batches are cut beforehand.
    parts = [(X[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(y), BATCH)]
    batches = [list(map(torch.from_numpy, (X.indices, X.indptr[:-1], X.data, y))) for X, y in parts]

    def backpropagate(table: Any, rows: Any, starts: Any, values: Any, labels: Any) -> float:
        Z = functional.embedding_bag(
            rows, table, starts, mode="sum", sparse=not by_hand, per_sample_weights=values
        )
        adam.zero_grad()
        (loss := functional.cross_entropy(torch.addmm(c, (Z + b).relu(), W), labels)).backward()
        adam.step()
        return float(loss.item())

    def step(*batch: Any) -> float:
        sparse_adam.zero_grad()
        loss = backpropagate(table, *batch)
        sparse_adam.step()
        return loss

    def step_by_hand(rows: Any, *others: Any) -> float:
        distinct, places = rows.long().unique(return_inverse=True)
        part, mean, square = (whole.index_select(0, distinct) for whole in wholes)
        loss = backpropagate(part.requires_grad_(), places.int(), *others)
        with torch.no_grad():
            adam_step([part], [part.grad], [mean], [square], [], [count], **settings)
            for whole, changed in zip(wholes, (part, mean, square), strict=True):
                whole.index_copy_(0, distinct, changed)
        return loss

    return lambda: sum(itertools.starmap(step_by_hand if by_hand else step, batches)) / len(batches)


def estimator(task: str, library: str) -> Forms:
    from sklearn import exceptions, neural_network

    warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
    kind = (fastbp.sklearn if library == "fastbp" else neural_network).MLPClassifier
    _, X, y = sparse_problem(8192, zipf=True)
    classifier = kind([HIDDEN], batch_size=BATCH, max_iter=EPOCHS, random_state=0)
    if task == "fit":
        return {library: lambda: classifier.fit(X, y).loss_}
    classifier.fit(X, y)
    return {library: lambda: classifier.predict_proba(X)}


def grid(library: str) -> Forms:
    return {"fastbp": our_grid, "jax": jax_grid, "pytorch": pytorch_grid}[library]()


JOBS = [
    PeerJob("grid", "`HashGrid(2)`-64-64-3, an Adam step on 16,384 rows", grid, ("jax", "pytorch")),
    *(
        PeerJob(
            name,
            f"CSR 20,000 × {columns:,}, 50 to a row, -64-20: predict",
            functools.partial(prediction, columns),
            ("scipy", "pytorch"),
        )
        for name, columns in (("sparse_predict", COLUMNS), ("wider_predict", 10 * COLUMNS))
    ),
    PeerJob(
        "sparse_epoch", "CSR 8,192 × 100,000, Zipf, -64-20: Adam epoch", epoch, ("pytorch",), 0.01
    ),
    *(
        PeerJob(
            f"sparse_classifier_{task}",
            f"the same matrix, `MLPClassifier.{task}`, {EPOCHS} epochs",
            functools.partial(estimator, task),
            ("scikit-learn",),
            tolerance=0.25,  # Each draws its own weights.
        )
        for task in ("fit", "predict_proba")
    ),
]
