"""Both routes against PyTorch and JAX, on arrays that are on the card."""

import contextlib
import functools
from typing import Any

from ..harness import Arena
from ..report import Race, milliseconds
from ..workloads import STANDARD, TASKS, Workload
from .records import ResultRecord, attempt, is_rehearsal
from .setting import PRECISIONS, sized, use_card

MOST_TELLING = "tabular", "mnist", "field", "tiny", "logistic", "wide"


def in_order() -> list[tuple[Workload, str]]:
    """Time runs out, so each precision and each task comes up before the later workloads do."""
    workloads = sorted(STANDARD, key=lambda workload: MOST_TELLING.index(workload.name))
    ranks = {
        (workload, precision, task): w + 3 * p + t
        for w, workload in enumerate(workloads)
        for p, precision in enumerate(PRECISIONS)
        for t, task in enumerate(TASKS)
    }
    races = [(sized(*case), case[2]) for case in sorted(ranks, key=ranks.__getitem__)]
    return races[:4] if is_rehearsal() else races


def race(part: str, arena: Arena, workload: Workload, task: str, *ours: str) -> tuple[str, Any]:
    """Our forms' times, and the first one's speed over the fastest peer's."""
    result = Race(workload, task, arena.race(workload, task))
    for timing in result.timings:
        if timing.failure:
            name = f"{workload.name} {task} {workload.precision}, {timing.form}"
            ResultRecord(part, name, timing.failure, failed=True).write()
    peer = result.fastest_peer()
    times = (f"{form} {milliseconds(result.seconds(form))}" for form in (*ours, peer))
    summary = f"{result.speed_up(ours[0]):.2f}×: {'; '.join(times).replace('fastbp ', '')} ms"
    return summary, {"rows": workload.rows, "timings": [t._asdict() for t in result.timings]}


def main() -> None:
    use_card()
    libraries, ours = ["ours_gpu", "ours_per_layer", "pytorch", "jax_jit"], ("cupy", "per-layer")
    with contextlib.closing(
        Arena(libraries, "cpu" if is_rehearsal() else "cuda", use_card)
    ) as arena:
        for workload, task in in_order():
            forms = (f"fastbp {name}" for name in ours)
            measure = functools.partial(race, "races", arena, workload, task, *forms)
            attempt("races", f"{workload.name} {task} {workload.precision}", measure)


if __name__ == "__main__":
    main()
