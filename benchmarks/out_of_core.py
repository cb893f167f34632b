"""Training on a file whose rows are sorted by label, against the same rows in memory. Linux only.

From a file, `fit` may allocate only a quarter of the file's size. That limit leaves out the page
cache: to limit that too, run this in a container with little memory, and leave out "memory".
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import psutil

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.engine import spans

from .harness import in_new_process
from .report import markdown_header, markdown_row
from .workloads import Workload

WORKLOAD = Workload("sorted", (128, 64, 300), "relu", "cross_entropy", rows=0, batch=256)
FEATURES, CLASSES = WORKLOAD.layers[0], WORKLOAD.layers[-1]
CENTRES = 0.35 * np.random.default_rng(0).standard_normal((CLASSES, FEATURES), np.float32)
TEST_ROWS, ROWS_AT_ONCE = 50_000, 65_536

STORES = {
    "memory": "memory",
    "memmap": "memmap, in the page cache",
    "cold": "memmap, not in the page cache",
    "hdf5": "HDF5, contiguous",
    "chunked": "HDF5, in chunks of 4 MB",
    "lzf": "HDF5, in compressed chunks of 4 MB",
}
HDF5_OPTIONS: dict[str, dict[str, object]] = {
    "hdf5": {},
    "chunked": {"chunks": (8192, FEATURES)},
    "lzf": {"chunks": (8192, FEATURES), "compression": "lzf"},
}


class TimedFit(NamedTuple):
    seconds: float
    """The time of the whole of `fit`, with any copy that it makes."""
    accuracy: float
    """The accuracy on rows that it was not trained on."""


def draw(labels: Array, random: np.random.Generator) -> AnyArray:
    """Rows about their classes' centres, rounded so that they can be compressed."""
    rows = CENTRES[labels] + random.standard_normal((len(labels), FEATURES), np.float32)
    return np.round(4 * rows) / 4


def write_rows(folder: Path, count: int) -> None:
    random = np.random.default_rng(1)
    y = np.sort(random.integers(CLASSES, size=count))
    np.save(folder / "y.npy", y)
    X = np.lib.format.open_memmap(folder / "X.npy", "w+", np.float32, (count, FEATURES))
    for span in spans(count, ROWS_AT_ONCE):
        X[span] = draw(y[span], random)
    X.flush()


def opened(folder: Path, store: str) -> AnyArray:
    path = folder / "X.npy"
    if store in HDF5_OPTIONS:
        with h5py.File(folder / "X.h5", "w") as file:
            file.create_dataset("X", data=np.load(path, mmap_mode="r"), **HDF5_OPTIONS[store])
        os.sync()
        return h5py.File(folder / "X.h5")["X"]
    if store == "cold":
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    elif store == "memmap":
        np.load(path, mmap_mode="r").max()
    return np.load(path, mmap_mode=None if store == "memory" else "r")


def train(folder: Path, store: str, epochs: int) -> TimedFit:
    random = np.random.default_rng(2)
    test_y = random.integers(CLASSES, size=TEST_ROWS)
    test_X = draw(test_y, random)
    X, y = opened(folder, store), np.load(folder / "y.npy")
    for labels in (test_y, test_y.astype(np.float32)):  # This compiles the kernels.
        WORKLOAD.network("numba").fit(test_X, labels, epochs=1, batch_size=WORKLOAD.batch)
    network, limits = WORKLOAD.network("numba"), resource.getrlimit(resource.RLIMIT_DATA)
    if store != "memory":
        allowed = psutil.Process().memory_info().data + X.nbytes // 4
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, limits[1]))
    start = time.perf_counter()
    network.fit(X, y, epochs=epochs, batch_size=WORKLOAD.batch)
    seconds = time.perf_counter() - start
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    return TimedFit(seconds, float(np.mean(network.predict(test_X).argmax(axis=1) == test_y)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="the size of the file")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--stores", nargs="+", choices=STORES, default=STORES, help="rates are over the first's"
    )
    parser.add_argument("--scratch", type=Path, help="where to put the files for the moment")
    options = parser.parse_args()
    count = int(options.gigabytes * 1e9) // (4 * FEATURES)

    print(f"{options.epochs} epochs on {count:,} sorted rows, {options.gigabytes} GB\n")
    print(markdown_header("rows in", "accuracy", "`fit`, s", "rate"))
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        write_rows(Path(name), count)
        times = []
        for store in options.stores:
            seconds, accuracy = in_new_process(train, Path(name), store, options.epochs)
            times.append(seconds)
            cells = f"{accuracy:.1%}", f"{seconds:.2f}", f"{times[0] / seconds:.0%}"
            print(markdown_row(STORES[store], *cells), flush=True)


if __name__ == "__main__":
    main()
