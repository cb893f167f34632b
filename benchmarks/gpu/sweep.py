"""The gradient's kernel of each narrow workload, at each tuning, against the one that is chosen."""

import functools
from typing import Any

from fastbp_kernels.cuda import routing, self_check
from fastbp_kernels.cuda.codegen import compiler, kernels
from fastbp_kernels.cuda.codegen.compiler import GpuTarget
from fastbp_kernels.cuda.codegen.kernels import FusedJob, Tuning
from fastbp_kernels.cuda.launches import FusedKernel
from fastbp_kernels.engine import Rows, plain_coefficients
from fastbp_kernels.graph.heads import Observed

from ..harness import median_seconds
from ..workloads import NARROW, Workload
from .records import ResultRecord, attempt, is_rehearsal
from .setting import PRECISIONS, new_processes, sized


def job_of(workload: Workload) -> FusedJob:
    plan = workload.network("numpy")._model.plan
    return kernels.gradient_job(plan, Observed(1 if plan.loss.takes_labels else plan.n_out))


def candidates(workload: Workload, precision: str) -> list[Tuning]:
    """The first is what routing tries first."""
    first = routing.tunings(job_of(workload), precision)[0]
    shapes = [(rows, warps) for rows in (16, 32, 64) for warps in (first.warps, 2 * first.warps)]
    tunings = [Tuning(first.products, *shape) for shape in shapes]
    if precision == "full":
        tunings += [Tuning("ieee", 32, 4), Tuning("ieee", 16, 8)]
    if is_rehearsal():  # The emulator lacks the asynchronous loads of a second stage.
        return [first, tunings[-1]]
    # A tile of 16 may leave room for a second block on each multiprocessor.
    pipelined = [
        first._replace(tile_rows=rows, pipeline_stages=2) for rows in (first.tile_rows, 16)
    ]
    return list(dict.fromkeys([first, *pipelined, *tunings]))


def label(tuning: Tuning) -> str:
    products, tile_rows, warps, stages = tuning
    return f"{products} {tile_rows}×{warps}" + f", {stages} stages" * (stages > 1)


def card() -> Any:
    return NARROW[0].network("cupy")._backend.card  # type: ignore[attr-defined]


def target() -> GpuTarget:
    return GpuTarget(*card().target)


def compiled(workload: Workload, tuning: Tuning, target: GpuTarget) -> None:
    """Into the cache on disk."""
    compiler.build(kernels.generate(job_of(workload), tuning), target)


@functools.cache
def staged(workload: Workload) -> tuple[Any, Rows]:
    model, (X, y, _, _) = workload.network("cupy")._model, workload.problem()
    return model, model.engine.make_resident(Rows(X, y.reshape(len(y), -1)), gathers=False)


def measure(workload: Workload, tuning: Tuning) -> tuple[str, dict[str, Any]]:
    job, (model, rows) = job_of(workload), staged(workload)
    binary = compiler.build(kernels.generate(job, tuning), target())
    details = {"tuning": tuning, "shared": binary.shared_bytes, "spilled": binary.spilled_bytes}
    if binary.shared_bytes > target().shared_limit:
        return "", details
    fused = FusedKernel.load(card(), job, tuning)
    if not self_check.kernel_agrees(fused):
        raise AssertionError("the kernel disagrees with the reference")
    coefficients = plain_coefficients(model.engine, scale=1)
    seconds = median_seconds(lambda: float(fused.run(model.theta, rows, coefficients)[0, -1]))
    return "", details | {
        "seconds": seconds,
        "blocks": fused.launcher.resident // card().processors,
    }


def summary(records: list[ResultRecord]) -> str:
    """Of one workload and precision."""
    timed = [r.details for r in records if not r.failed and "seconds" in r.details]
    chosen = {"first": timed[:1], "best": timed}
    chosen["ieee"] = [each for each in timed if each["tuning"].products == "ieee"]
    chosen["tiles of 16"] = [each for each in timed if each["tuning"].tile_rows == 16]
    chosen["two stages"] = [each for each in timed if each["tuning"].pipeline_stages == 2]
    best = {name: min(among, key=lambda d: d["seconds"]) for name, among in chosen.items() if among}
    return ", ".join(
        f"{name} {1e3 * each['seconds']:.3g} ms ({label(each['tuning'])})"
        for name, each in best.items()
    )


def main() -> None:
    workloads = [sized(workload, "full") for workload in NARROW[: 1 if is_rehearsal() else None]]
    timer, compilers = new_processes(), new_processes(1 if is_rehearsal() else None)
    own_target = timer.submit(target).result()
    builds = {
        (workload, precision): {
            tuning: compilers.submit(compiled, workload, tuning, own_target)
            for tuning in candidates(workload, precision)
        }
        for precision in PRECISIONS
        for workload in workloads
    }

    def timed(workload: Workload, tuning: Tuning, build: Any) -> tuple[str, dict[str, Any]]:
        build.result()
        return timer.submit(measure, workload, tuning).result()

    for (workload, precision), tunings in builds.items():
        records = []
        for tuning, build in tunings.items():
            name = f"{workload.name} {label(tuning)}"
            records.append(
                attempt("sweep", name, functools.partial(timed, workload, tuning, build))
            )
            if records[-1].failed:
                timer.shutdown()
                timer = new_processes()
        ResultRecord("sweep", f"{workload.name} {precision}", summary(records)).write()


if __name__ == "__main__":
    main()
