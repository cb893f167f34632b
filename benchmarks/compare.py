"""Compare fastbp's backends with one another, and with whichever peers are installed.

With no peer, it sweeps from 1 to 10 million rows unless --rows or --random is given. It writes a
table and every timing, and with Matplotlib a chart.
"""

import argparse
import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import fastbp

from . import environment, peak, results, row_sweep, workloads
from .harness import Arena, in_new_process, new_process
from .operations import OPERATIONS
from .report import Race
from .workloads import NAMED, OWN_ROWS, TASKS, Workload

PEERS = {
    "pytorch": ("torch",),
    "jax_jit": ("jax",),
    "onnx_runtime": ("onnx", "onnxruntime"),
    "scikit_learn": ("sklearn",),
}
"""Each peer's module in `contenders`, and what that imports."""

PACKAGES = ("numpy", "numba", "torch", "jax", "onnxruntime", "scikit-learn")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=(*OPERATIONS, *TASKS, "epochs"),
        help="default: gradients, epoch and predict, and in a sweep also the four operations, on "
        "the first layer. `epochs` is ten in one call.",
    )
    parser.add_argument("--threads", type=positive, help="the most that any library uses")
    parser.add_argument("--avx2", action="store_true", help="hold what can be held to AVX2")
    parser.add_argument(
        "--median-of",
        type=Path,
        nargs="+",
        metavar="FOLDER",
        help="time nothing, and report the medians of the runs that wrote these",
    )
    parser.add_argument("--rows", type=positive, help="instead of each workload's own")
    parser.add_argument("--batch", type=positive, help="of an epoch, instead of each one's own")
    parser.add_argument(
        "--precision",
        choices=("full", "bf16"),
        default="full",
        help="in bf16, PyTorch runs under autocast",
    )

    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--peers", nargs="+", choices=PEERS, help="default: those installed")
    peers.add_argument(
        "--no-peers", dest="peers", action="store_const", const=[], help="only fastbp's backends"
    )

    networks = parser.add_mutually_exclusive_group()
    networks.add_argument(
        "--workloads",
        nargs="+",
        choices=NAMED,
        help="default: the first six, or in a sweep the first",
    )
    networks.add_argument("--random", type=positive, metavar="N", help="draw N networks")
    networks.add_argument("--layers", type=positive, nargs="+", help="your own, such as 54 64 7")
    parser.add_argument("--seed", type=int, default=0, help="for --random")

    own = parser.add_argument_group("with --layers")
    own.add_argument("--activation", default="relu", help="default: relu")
    own.add_argument("--loss", choices=workloads.LOSSES, default="squared_error")
    own.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    own.add_argument("--data", type=Path, help="an .npz file of X and y; default: random rows")
    return parser


def own_workload(options: argparse.Namespace) -> Workload:
    """Tried on a few rows here, so that a mistake is one message and not one from each library."""
    rows = options.rows or OWN_ROWS
    if options.data:
        with np.load(options.data) as stored:
            rows = min(len(stored["y"]), options.rows or math.inf)
    workload = Workload(
        "own",
        tuple(options.layers),
        options.activation,
        options.loss,
        rows,
        batch=256,
        dtype=options.dtype,
        data=options.data,
    )
    X, y, _, _ = dataclasses.replace(workload, rows=min(rows, 256)).problem()
    workload.network("numpy").gradients(X, y)
    return workload


def chosen_workloads(options: argparse.Namespace, is_sweep: bool) -> list[Workload]:
    if options.layers:
        chosen = [own_workload(options)]
    elif options.data:
        raise ValueError("--data needs --layers")
    else:
        default = workloads.STANDARD[:1] if is_sweep else workloads.STANDARD
        chosen = [NAMED[name] for name in options.workloads or ()] or list(default)
        chosen = workloads.drawn(options.random, options.seed) if options.random else chosen
        chosen = [dataclasses.replace(each, rows=options.rows or each.rows) for each in chosen]
    return [
        dataclasses.replace(each, batch=options.batch or each.batch, precision=options.precision)
        for each in chosen
    ]


def chosen_peers(asked: list[str] | None) -> list[str]:
    installed = [peer for peer, modules in PEERS.items() if all(map(find_spec, modules))]
    if missing := [peer for peer in asked or () if peer not in installed]:
        raise ValueError(f'{missing[0]} is not installed: pip install ".[peers]"')
    return installed if asked is None else asked


def hardware(flops_per_second: float | None) -> str:
    cpu = fastbp.backends()["numba"]
    facts = [f"{cpu.device}, {cpu.threads} cores, {cpu.simd_bits}-bit SIMD"]
    if find_spec("cpuinfo"):
        import cpuinfo

        facts.insert(0, cpuinfo.get_cpu_info()["brand_raw"])
    if flops_per_second:
        facts.append(f"float32 FMA peak {flops_per_second / 1e9:.0f} GFLOP/s")
    return ", ".join(facts)


def versions() -> str:
    found = []
    for name in PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def races_in_turn(
    chosen: list[Workload], tasks: Sequence[str], libraries: list[str]
) -> Iterator[Race]:
    # This process only checks results, and its BLAS threads would spin beside the timed ones.
    with threadpool_limits(1, "blas"), contextlib.closing(Arena(libraries)) as arena:
        for task in tasks:
            for workload in chosen:
                yield Race(workload, task, arena.race(workload, task))


def compare(
    options: argparse.Namespace, chosen: list[Workload], peers: list[str], is_sweep: bool
) -> None:
    peak_flops = peak.flops_per_second() if peers else None
    has_gpu = fastbp.backends()["cupy"].usable
    backends = ["cupy", "numba", "numpy"] if has_gpu else ["numba", "numpy"]
    remarks = f"{versions()}. {in_new_process(environment.blas_note)}"
    if options.threads:
        remarks += f" Threads: at most {options.threads}."
    if options.avx2:
        remarks += f" {environment.avx2_note(peers)}"
    setup = results.Setup(hardware(peak_flops), remarks, backends, peak_flops, is_sweep)
    if is_sweep:
        # This process loaded NumPy before the environment was set, so a new one does the timing.
        with new_process() as process:
            tasks = options.tasks or (*OPERATIONS, *TASKS)
            process.submit(row_sweep.run, setup, chosen, tasks, options.out).result()
    else:
        libraries = ["ours", *(["ours_gpu"] if has_gpu else []), *peers]
        results.write(setup, races_in_turn(chosen, options.tasks or TASKS, libraries), options.out)


def main() -> None:
    parser = command_line()
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        if options.median_of:
            if options.out.resolve() in map(Path.resolve, options.median_of):
                raise ValueError("--out would overwrite one of the runs")
            results.write(*results.median_of_runs(options.median_of), options.out)
            return
        if options.threads:
            os.environ.update(environment.for_threads(options.threads))
        if options.avx2:
            os.environ.update(environment.for_avx2())
        peers = chosen_peers(options.peers)
        is_sweep = not (peers or options.rows or options.random)
        chosen = chosen_workloads(options, is_sweep)
    except (KeyError, OSError, TypeError, ValueError) as error:
        parser.error(str(error))
    compare(options, chosen, peers, is_sweep)


if __name__ == "__main__":
    main()
