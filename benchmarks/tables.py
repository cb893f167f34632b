"""The tabular estimators against boosting and pytabkit, all with default settings.

`docs/tables.md` says where each file comes from.
"""

import argparse
import contextlib
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.cpu.threads import default_count

from .environment import blas_note
from .harness import Arena, processes
from .report import markdown_header, markdown_row


class Table(NamedTuple):
    target: str
    classifies: bool = False
    left_out: tuple[str, ...] = ()
    """Columns that no model gets."""


TUNED_ON = {
    "concrete": Table("strength"),
    "abalone": Table("8"),
    "telco": Table("Churn", True, ("customerID",)),
    "housing": Table("median_house_value"),
    "diamonds": Table("price"),
    "Sacramento": Table("price"),
    "cells": Table("class", True),
    "ames": Table("Sale_Price"),
    "hpc_data": Table("class", True),
    "credit_data": Table("Status", True),
    "mlc_churn": Table("churn", True),
}
UNTOUCHED = {
    "OJ": Table("Purchase", True),
    "attrition": Table("Attrition", True),
    "Wage": Table("wage", left_out=("logwage",)),
    "stackoverflow": Table("Salary"),
    "txhousing": Table("median", left_out=("volume",)),
    "lending_club": Table("Class", True),
    "taxi": Table("tip", True),
    "deliveries": Table("time_to_delivery"),
    "hotel_rates": Table("avg_price_per_room", left_out=("arrival_date",)),
    "letter": Table("letter", True),
}
TABLES = TUNED_ON | UNTOUCHED

DATED_BY = {"txhousing": "date", "hotel_rates": "arrival_date"}

PEERS = {"boosting": "HistGradientBoosting", "RealMLP": "RealMLP_TD_", "TabM": "TabM_D_"}


class Result(NamedTuple):
    error: float
    """The root mean square, or for classes the log loss."""
    seconds: float
    cpu_seconds: float


def load(name: str, folder: Path) -> tuple[Any, Any]:
    import pandas

    table, header = TABLES[name], None if name == "abalone" else 0
    frame = pandas.read_csv(folder / f"{name}.csv", header=header, na_values=" ")
    frame = frame.rename(columns=str).dropna(subset=table.target)
    X = frame.drop(columns=[table.target, *table.left_out, "rownames"], errors="ignore")
    return X, frame[table.target]


def estimator(model: str, classifies: bool, seed: int = 0) -> Any:
    task = "Classifier" if classifies else "Regressor"
    if model == "fastbp":
        import fastbp.sklearn

        return getattr(fastbp.sklearn, f"Tabular{task}")(random_state=seed, backend="numba")
    if model == "boosting":
        from sklearn import ensemble

        return getattr(ensemble, PEERS[model] + task)(random_state=seed)
    import pytabkit

    return getattr(pytabkit, PEERS[model] + task)(
        random_state=seed, device="cpu", n_threads=default_count()
    )


def measure(model: str, name: str, folder: Path, seed: int) -> Result:
    """Scored on a quarter of the rows. Compiling kernels and importing are left out of the time."""
    from sklearn.metrics import log_loss, root_mean_squared_error
    from sklearn.model_selection import train_test_split

    warnings.simplefilter("ignore")
    (X, y), classifies = load(name, folder), TABLES[name].classifies
    if model != "fastbp":
        X = X.astype({column: "category" for column in X if X[column].dtype.kind not in "biuf"})
    X, test_X, y, test_y = train_test_split(X, y, random_state=0)
    if model == "fastbp":
        estimator(model, classifies).set_params(effort=0.01).fit(X[:3000], y[:3000])
    fitted, start = estimator(model, classifies, seed), (time.perf_counter(), time.process_time())
    fitted.fit(X, np.asarray(y))
    times = time.perf_counter() - start[0], time.process_time() - start[1]
    if classifies:
        return Result(
            log_loss(test_y, fitted.predict_proba(test_X), labels=fitted.classes_), *times
        )
    return Result(root_mean_squared_error(test_y, fitted.predict(test_X)), *times)


def measure_seeds(model: str, name: str, folder: Path, seeds: int) -> Result:
    """The mean over the model's seeds. The split stays the same."""
    results = [measure(model, name, folder, seed) for seed in range(seeds)]
    return Result(*np.mean(results, axis=0).tolist())


def coverage_in_time_order(name: str, folder: Path) -> tuple[float, float]:
    """How much of the last 15% the 95% intervals cover: plainly, and by the docs' recipe."""
    import pandas

    X, y = load(name, folder)
    X[DATED_BY[name]] = pandas.read_csv(folder / f"{name}.csv")[DATED_BY[name]]
    X = X.sort_values(DATED_BY[name], kind="stable")
    y, recent, future = y[X.index].to_numpy(), int(0.7 * len(X)), int(0.85 * len(X))

    def scaled_errors(start: int, stop: int) -> Any:
        model = estimator("fastbp", classifies=False).fit(X[:start], y[:start])
        predicted, std = model.predict(X[start:stop], return_std=True)
        return abs(predicted - y[start:stop]) / std

    factor, errors = np.quantile(scaled_errors(recent, future), 0.95), scaled_errors(future, len(X))
    return np.mean(errors < 1.96), np.mean(errors < factor)


def one_row_prediction(model: str, form: str) -> Callable[[], object]:
    """For a table of 45 columns. It is small, so fastbp has its largest number of networks."""
    import pandas

    numbers = np.random.default_rng(0).random((1500, 45))
    X: Any = numbers if form == "array" else pandas.DataFrame(numbers).rename(columns=str)
    if form == "frame with 15 categories":
        for name in X.columns[:15]:
            X[name] = pandas.cut(X[name], 8, labels=list("abcdefgh"))
    fitted = estimator(model, classifies=False).fit(X, numbers.sum(axis=1))
    return functools.partial(fitted.predict, X[:1])


def compare_one_row() -> None:
    print(markdown_header("one row of 45 columns", "fastbp, ms", "boosting, ms"))
    with contextlib.closing(Arena(["fastbp", "boosting"])) as arena:
        for form in ("array", "frame of numbers", "frame with 15 categories"):
            seconds = arena.time_calls(one_row_prediction, form)
            print(markdown_row(form, *(f"{1e3 * each:.2f}" for each in seconds)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--data", type=Path, help="a folder of NAME.csv files")
    task.add_argument("--one-row", action="store_true", help="time the prediction of one row")
    task.add_argument("--time-order", type=Path, help="measure coverage, on the files in a folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--tables", nargs="+", choices=TABLES, help="by default, all that are there"
    )
    parser.add_argument("--peer", choices=PEERS, default="boosting")
    options = parser.parse_args()
    print(blas_note(), end="\n\n")
    if options.one_row:
        compare_one_row()
        return
    if options.time_order:
        print(markdown_header("table", "within 1.96 deviations", "within the factor"))
        for name in DATED_BY:
            shares = coverage_in_time_order(name, options.time_order)
            print(markdown_row(name, *(f"{share:.0%}" for share in shares)), flush=True)
        return
    names = options.tables or [name for name in TABLES if (options.data / f"{name}.csv").exists()]
    if not names:
        parser.error(f"{options.data} has none of the tables")

    peer, ratios = options.peer, {}
    times = "fastbp, s (CPU)", f"{peer}, s (CPU)"
    print(markdown_header("table", "fastbp's error", f"{peer}'s", "ratio", *times))
    with processes(["fastbp", peer]) as running:
        for name in names:
            ours, theirs = (
                process.submit(measure_seeds, model, name, options.data, options.seeds).result()
                for model, process in running.items()
            )
            ratios[name] = ours.error / theirs.error
            errors = f"{ours.error:.5g}", f"{theirs.error:.5g}", f"{ratios[name]:.3f}"
            seconds = (f"{each.seconds:.2f} ({each.cpu_seconds:.1f})" for each in (ours, theirs))
            print(markdown_row(name, *errors, *seconds), flush=True)
    print()
    held_out = [name for name in names if name in UNTOUCHED]
    for title, part in {
        "Tuned on": [name for name in names if name in TUNED_ON],
        "Held out": held_out,
        "Held-out regressions": [name for name in held_out if not TABLES[name].classifies],
    }.items():
        if each := [ratios[name] for name in part]:
            mean = statistics.geometric_mean(each)
            print(f"{title}: geometric mean {mean:.3f}, worst {max(each):.3f}.")


if __name__ == "__main__":
    main()
