"""The estimators against scikit-learn's, `MLP` against `nn.Sequential`, and a custom formula."""

import argparse
import functools
import importlib
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.datasets import load_digits, load_iris
from sklearn.preprocessing import StandardScaler

import fastbp
from fastbp_kernels.plan import Array

from .harness import median_seconds
from .limits import ratio
from .report import markdown_header, markdown_row, milliseconds
from .workloads import NARROW, Workload

REAL = {
    "letter": (16_000, (128, 128), 40),
    "adult": (32_561, (64, 64), 5),
    "mnist": (60_000, (128,), 10),
}
"""Training rows, hidden layers and epochs."""


def job(name: str, folder: Path) -> tuple[dict[str, Any], list[Array]]:
    """The estimator's settings, and the training and test rows."""
    if name in REAL:
        (rows, hidden, epochs), stored = REAL[name], np.load(folder / f"{name}.npz")
        X, y = stored["X"], stored["y"]
        X = X / 255 if name == "mnist" else StandardScaler().fit(X[:rows]).transform(X)
        settings = {"hidden_layer_sizes": hidden, "max_iter": epochs, "batch_size": 128, "alpha": 0}
        return settings | {"n_iter_no_change": epochs}, [X[:rows], y[:rows], X[rows:], y[rows:]]
    if name == "sparse":
        X = scipy.sparse.random_array((20_000, 50_000), density=1e-3, format="csr", rng=0)
        y = np.arange(20_000) % 2
        return {"max_iter": 1}, [X, y, X[:1000], y[:1000]]
    X, y = (load_iris if name == "iris" else load_digits)(return_X_y=True)
    settings = {"solver": "lbfgs", "max_iter": 20, "tol": 0} if name.endswith("lbfgs") else {}
    return settings, [StandardScaler().fit_transform(X), y] * 2


def fit(library: str, name: str, folder: Path) -> tuple[float, float]:
    """The median time and accuracy over three seeds, once compiled."""
    warnings.simplefilter("ignore")
    settings, (X, y, *test) = job(name, folder)
    estimator, times, scores = importlib.import_module(library).MLPClassifier, [], []
    estimator(**settings | {"max_iter": 1}).fit(X[:5000], y[:5000])
    for seed in range(1 if name == "sparse" else 3):
        start = time.perf_counter()
        model = estimator(random_state=seed, **settings).fit(X, y)
        times.append(time.perf_counter() - start)
        scores.append(model.score(*test))
    return statistics.median(times), statistics.median(scores)


def forward_and_backward(workload: Workload, ours: bool) -> float:
    import torch

    X, _, _, _ = workload.problem()
    module: Any = fastbp.torch.MLP(workload.layers, workload.activation)
    if not ours:
        module = fastbp.torch.to_module(fastbp.Network(workload.layers, workload.activation))
    rows, upstream = torch.from_numpy(X), torch.randn(len(X), workload.layers[-1])
    module(rows).backward(upstream)
    return median_seconds(lambda: module(rows).backward(upstream), 1)


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of letter, adult and mnist .npz files")
    folder = parser.parse_args().data

    print(
        markdown_header(
            "`fit`", "fastbp, ms", "scikit-learn, ms", "ratio", "accuracy", "scikit-learn's"
        )
    )
    for name in [*(REAL if folder else ()), "iris", "digits, lbfgs", "sparse"]:
        (ours, score), (theirs, their_score) = (
            apart(fit, library, name, folder)
            for library in ("fastbp.sklearn", "sklearn.neural_network")
        )
        times = *map(milliseconds, (ours, theirs)), f"{theirs / ours:.1f}×"
        print(markdown_row(name, *times, f"{score:.1%}", f"{their_score:.1%}"), flush=True)

    print(
        "\n" + markdown_header("forward and backward", "`MLP`, ms", "`nn.Sequential`, ms", "ratio")
    )
    for workload in NARROW:
        ours, theirs = (apart(forward_and_backward, workload, each) for each in (True, False))
        print(
            markdown_row(
                workload.name, *map(milliseconds, (ours, theirs)), f"{theirs / ours:.1f}×"
            ),
            flush=True,
        )

    custom = fastbp.Activation(lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a * a)
    X, y, _, _ = NARROW[3].problem()
    networks = (fastbp.Network(NARROW[3].layers, f, backend="numba") for f in (custom, "tanh"))
    slowdown = ratio(*(functools.partial(network.gradients, X, y) for network in networks))
    print(f"\nOn field, `gradients` with a custom tanh takes {slowdown} the built-in one's time.")


if __name__ == "__main__":
    main()
