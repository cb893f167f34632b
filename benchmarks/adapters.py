"""The estimators against scikit-learn's, `MLP` against `nn.Sequential`, and a custom formula."""

import argparse
import contextlib
import functools
import importlib
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

import fastbp
from fastbp_kernels.aliases import Array

from .environment import blas_note
from .harness import Arena, processes
from .limits import ratio
from .report import markdown_header, markdown_row, milliseconds
from .workloads import LEARNING_RATE, NARROW, STANDARD, Workload

ESTIMATORS = ("fastbp.sklearn", "sklearn.neural_network")

REAL = {
    "letter": (16_000, (128, 128), 40),
    "adult": (32_561, (64, 64), 5),
    "mnist": (60_000, (128,), 10),
}
"""Training rows, hidden layers and epochs."""

SPARSE_FIT_ROWS = 5000
DRAWN_SHAPES = 20

TABULAR, FIELD, WIDE = STANDARD[2], STANDARD[3], STANDARD[5]


class Classification(NamedTuple):
    settings: dict[str, Any]
    """The estimator's."""
    X: Array
    y: Array
    test_X: Array
    test_y: Array


def classification(name: str, folder: Path) -> Classification:
    from sklearn.datasets import load_digits, load_iris
    from sklearn.preprocessing import StandardScaler

    if name in REAL:
        (rows, hidden, epochs), stored = REAL[name], np.load(folder / f"{name}.npz")
        X, y = stored["X"], stored["y"]
        X = X / 255 if name == "mnist" else StandardScaler().fit(X[:rows]).transform(X)
        settings = {"hidden_layer_sizes": hidden, "max_iter": epochs, "batch_size": 128, "alpha": 0}
        return Classification(
            settings | {"n_iter_no_change": epochs}, X[:rows], y[:rows], X[rows:], y[rows:]
        )
    X, y = (load_iris if name == "iris" else load_digits)(return_X_y=True)
    X = StandardScaler().fit_transform(X)
    settings = {"solver": "lbfgs", "max_iter": 20, "tol": 0} if name.endswith("lbfgs") else {}
    return Classification(settings, X, y, X, y)


def classifier(library: str, **settings: Any) -> Any:
    warnings.simplefilter("ignore")  # Few of these fits converge.
    return importlib.import_module(library).MLPClassifier(**settings)


def fit(library: str, name: str, folder: Path) -> tuple[float, float]:
    """The median time and accuracy over three seeds, once compiled."""
    (settings, X, y, test_X, test_y), times, scores = classification(name, folder), [], []
    classifier(library, **settings | {"max_iter": 1}).fit(X[:5000], y[:5000])
    for seed in range(3):
        start = time.perf_counter()
        model = classifier(library, random_state=seed, **settings).fit(X, y)
        times.append(time.perf_counter() - start)
        scores.append(model.score(test_X, test_y))
    return statistics.median(times), statistics.median(scores)


def best_fit(library: str, name: str, folder: Path) -> tuple[float, float]:
    """With the better of one BLAS thread and all: NumPy's and SciPy's spin against each other."""
    with_all = fit(library, name, folder)
    with threadpool_limits(1, "blas"):
        return min(with_all, fit(library, name, folder))


def dense_predict(library: str, rows: int) -> Callable[[], object]:
    X, y, _, _ = TABULAR.problem()
    model = classifier(library, hidden_layer_sizes=TABULAR.layers[1:-1], max_iter=1)
    return functools.partial(model.fit(X[:1000], y[:1000]).predict, X[:rows])


def sparse_call(library: str, method: str, rows: int) -> Callable[[], object]:
    X = scipy.sparse.random_array((20_000, 50_000), density=1e-3, format="csr", rng=0)
    y, model = np.arange(20_000) % 2, classifier(library, max_iter=1)
    if method == "fit":
        return functools.partial(model.fit, X[:rows], y[:rows])
    return functools.partial(model.fit(X[:200], y[:200]).predict, X[:rows])


def module_call(side: str, workload: Workload, trains: bool) -> Callable[[], object]:
    """A step of an ordinary training loop, or else only the forward and backward passes."""
    import torch

    module: Any = fastbp.torch.MLP(workload.layers, workload.activation)
    if side == "nn.Sequential":
        module = fastbp.torch.to_module(fastbp.Network(workload.layers, workload.activation))
    X, y = map(torch.from_numpy, workload.problem()[:2])
    upstream = torch.randn(len(X), workload.layers[-1])
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(X), y).backward()
        optimizer.step()

    def passes() -> None:
        optimizer.zero_grad()
        module(X).backward(upstream)

    return step if trains else passes


def print_row(label: str, ours: float, theirs: float, *others: str) -> None:
    times = milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}×"
    print(markdown_row(label, *times, *others), flush=True)


def print_races(
    title: str,
    sides: tuple[str, str],
    build: Callable[..., Callable[[], object]],
    cases: dict[str, tuple[Any, ...]],
) -> None:
    """A row for each case, of the time of what `build(side, *case)` returns."""
    print(markdown_header(title, *(f"`{side}`, ms" for side in sides), "ratio"))
    with contextlib.closing(Arena(sides)) as arena:
        for label, case in cases.items():
            ours, theirs = arena.time_calls(build, *case)
            print_row(label, ours, theirs)


def fit_table(folder: Path) -> None:
    times = "fastbp, ms", "scikit-learn, ms", "ratio"
    print(markdown_header("`fit`", *times, "accuracy", "scikit-learn's"))
    with processes(ESTIMATORS) as running:
        for name in [*(REAL if folder else ()), "iris", "digits, lbfgs"]:
            (ours, score), (theirs, their_score) = (
                process.submit(best_fit, library, name, folder).result()
                for library, process in running.items()
            )
            print_row(name, ours, theirs, f"{score:.1%}", f"{their_score:.1%}")


def predict_table() -> None:
    cases = {f"tabular, {rows:,}": (rows,) for rows in (1, 64, 1024, TABULAR.rows)}
    print_races("`predict`, rows", ESTIMATORS, dense_predict, cases)


def sparse_table() -> None:
    calls = [("fit", SPARSE_FIT_ROWS), ("predict", 1), ("predict", 20_000)]
    cases = {f"`{method}`, {rows:,}": (method, rows) for method, rows in calls}
    print_races("sparse, rows", ESTIMATORS, sparse_call, cases)


def loop_table() -> None:
    odd = replace(TABULAR, layers=(17, 80, 48, 6), rows=1500)
    cases = {
        "a step with fused Adam: tabular, 64 rows": (replace(TABULAR, rows=64), True),
        "the same, 1,024 rows": (replace(TABULAR, rows=1024), True),
        "the same, 17-80-48-6 on 1,500 rows": (odd, True),
        "forward and backward: wide, 2,048 rows": (replace(WIDE, rows=2048), False),
    }
    print_races("in a training loop", ("MLP", "nn.Sequential"), module_call, cases)


def drawn_table() -> None:
    random, cases = np.random.default_rng(0), {}
    for _ in range(DRAWN_SHAPES):
        layers = tuple(
            np.rint(2 ** random.uniform(1, 9.5, random.integers(3, 6))).astype(int).tolist()
        )
        rows = round(2 ** random.uniform(0, 12))
        activation = str(random.choice(["relu", "tanh", "gelu"]))
        label = f"{'-'.join(map(str, layers))} {activation}, {rows:,} rows"
        cases[label] = replace(TABULAR, layers=layers, activation=activation, rows=rows), True
    print_races("a step with fused Adam", ("MLP", "nn.Sequential"), module_call, cases)


def whole_table() -> None:
    cases = {f"{workload.name}, {workload.rows:,} rows": (workload, False) for workload in NARROW}
    print_races("forward and backward", ("MLP", "nn.Sequential"), module_call, cases)


def formula_line() -> None:
    custom = fastbp.Activation(lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a * a)
    X, y, _, _ = FIELD.problem()
    networks = (fastbp.Network(FIELD.layers, f, backend="numba") for f in (custom, "tanh"))
    slowdown = ratio(*(functools.partial(network.gradients, X, y) for network in networks))
    print(f"On field, `gradients` with a custom tanh takes {slowdown} the built-in one's time.")


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "fit": lambda: fit_table(options.data),
        "predict": predict_table,
        "sparse": sparse_table,
        "loop": loop_table,
        "drawn": drawn_table,
        "whole": whole_table,
        "formula": formula_line,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--data", type=Path, help="a folder of letter, adult and mnist .npz files")
    options = parser.parse_args()
    print(blas_note(), end="\n\n")
    for name in options.parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
