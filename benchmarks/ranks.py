"""An epoch of field on one-core ranks: `mpiexec -n 2 python -m benchmarks.ranks`, on one host.

`scripts/ranks-over-tcp` runs it with a network between the ranks.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from mpi4py import MPI

import fastbp

from .workloads import LEARNING_RATE, NARROW

WORKLOAD, COMM = NARROW[3], MPI.COMM_WORLD


def seconds(call: Callable[[], object], repeats: int = 25) -> float:
    times: list[float] = []
    for _ in range(repeats):
        COMM.Barrier()
        start = time.perf_counter()
        call()
        times.append(COMM.allreduce(time.perf_counter() - start, MPI.MAX))
    return statistics.median(times)


def distributed_data_parallel(X: Any, y: Any) -> float:
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{COMM.bcast(folder)}/meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=COMM.rank, world_size=COMM.size)
        module = fastbp.torch.to_module(WORKLOAD.network("numpy"))
        model = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
        X, y = torch.tensor(X), torch.tensor(y)

        def epoch() -> None:
            for rows in torch.randperm(len(X)).split(WORKLOAD.batch // COMM.size):
                optimizer.zero_grad()
                # `X[rows]` would go element by element, and `index_select` copies whole rows.
                output, wanted = model(X.index_select(0, rows)), y.index_select(0, rows)
                (torch.nn.functional.mse_loss(output, wanted) / 2).backward()
                optimizer.step()

        result = seconds(epoch, 9)
        torch.distributed.destroy_process_group()
        COMM.Barrier()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=WORKLOAD.rows, help="of all ranks together")
    X, y, weights, biases = replace(WORKLOAD, rows=parser.parse_args().rows).problem()
    own_X, own_y = (np.array_split(array, COMM.size)[COMM.rank] for array in (X, y))
    network, small = WORKLOAD.network("numba", threads=1), 64 * COMM.size

    def epoch(batch: int) -> float:
        return seconds(lambda: network.fit(own_X, own_y, epochs=1, batch_size=batch, comm=COMM))

    alone = seconds(lambda: COMM.rank or network.fit(X, y, epochs=1, batch_size=WORKLOAD.batch))
    together = epoch(WORKLOAD.batch)
    gradient = np.zeros(sum(array.size for array in weights + biases), np.float32)
    per_row = alone / len(X)
    per_step = epoch(small) / (len(X) / small) - 64 * per_row
    all_reduce = seconds(lambda: COMM.Allreduce(MPI.IN_PLACE, gradient), 500)
    theirs = distributed_data_parallel(own_X, own_y)
    if COMM.rank == 0:
        print(f"one rank {1e3 * alone:.1f} ms")
        print(f"{COMM.size} ranks {1e3 * together:.1f} ms, {alone / together:.2f}× one")
        print(f"DistributedDataParallel {1e3 * theirs:.1f} ms, {theirs / together:.2f}× as long")
        print(f"a row {1e9 * per_row:.0f} ns, and a step {1e6 * per_step:.0f} µs more")
        print(
            f"of which the all-reduce of {gradient.nbytes:,} bytes takes {1e6 * all_reduce:.0f} µs"
        )


if __name__ == "__main__":
    main()
