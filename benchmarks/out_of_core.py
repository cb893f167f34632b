"""An epoch on a 4 GB file, under a 1 GB limit on allocated memory, against the same in memory."""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from .adapters import apart
from .workloads import NARROW

WORKLOAD, COPIES = replace(NARROW[2], rows=500_000), 38


def seconds_per_epoch(folder: Path, on_disk: bool) -> float:
    if on_disk:
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
    X, y = (np.load(folder / f"{name}.npy", mmap_mode="r" if on_disk else None) for name in "Xy")
    network, times = WORKLOAD.network("numba"), []
    for _ in range(3):
        start = time.perf_counter()
        network.fit(X, y, epochs=1, batch_size=WORKLOAD.batch)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path, help="where to put the file for the moment")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as name:
        folder = Path(name)
        for label, array in zip("Xy", WORKLOAD.problem()[:2], strict=True):
            shape = COPIES * len(array), *array.shape[1:]
            file = np.lib.format.open_memmap(folder / f"{label}.npy", "w+", array.dtype, shape)
            file.reshape(COPIES, *array.shape)[:] = array
            file.flush()
        size = (folder / "X.npy").stat().st_size
        on_disk, in_memory = (apart(seconds_per_epoch, folder, each) for each in (True, False))
    print(
        f"{size / 1e9:.1f} GB: {on_disk:.2f} s an epoch from the file and {in_memory:.2f} s from "
        f"memory, which is {in_memory / on_disk:.0%} of the rate."
    )


if __name__ == "__main__":
    main()
