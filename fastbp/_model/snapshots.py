"""All of a network or an ensemble on the host, as files, pickles and copies pass it around."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array

from .architecture import Architecture
from .progress import Progress


class RunRecord(NamedTuple):
    """What a checkpoint holds beyond the network."""

    loss: Array
    validation_loss: Array
    metric: Array
    best: Array
    """The parameters after the best epoch, or None."""
    record: Mapping[str, Any]
    """Plain data that says which run this is, and where it stands."""


class Snapshot(NamedTuple):
    """All of a network, on the host."""

    architecture: Architecture
    theta: Array
    progress: Progress
    run: RunRecord | None = None


class Members(NamedTuple):
    """All of an ensemble, on the host."""

    snapshots: list[Snapshot]
    diverged: list[bool]


def reordered(snapshot: Snapshot, reorder: Callable[[Array], Array]) -> Snapshot:
    """With `Plan.by_rows` or its inverse applied to each of the flat vectors."""
    architecture, theta, progress, run = snapshot
    if (state := progress.state) is not None:
        state = reorder(state)
    if average := progress.average:
        progress = progress._replace(average=average._replace(vectors=reorder(average.vectors)))
    if run and run.best is not None:
        run = run._replace(best=reorder(run.best))
    progress = progress._replace(state=state, pairs=tuple(map(reorder, progress.pairs)))
    return Snapshot(architecture, reorder(theta), progress, run)


def refuse_inconsistent(snapshot: Snapshot) -> None:
    """Raise if what has just been read, from a file or a pickle, is not what training leaves."""
    architecture, theta, progress, run = snapshot
    plan, state, pairs = architecture.plan, progress.state, progress.pairs
    H = progress.inverse_hessian and progress.inverse_hessian.triangle
    parts = {
        "parameters": [theta, run and run.best, progress.average and progress.average.vectors],
        "optimizer's state": [state, H, *pairs],
    }
    for name, arrays in parts.items():
        if not all(np.isfinite(array).all() for array in arrays if array is not None):
            raise ValueError(f"the stored {name} must be finite, got NaN or infinity")

    spreads = [slot.view(theta) for name, slot in plan.slots.items() if name.endswith(".spread")]
    learning = architecture.plan_with(architecture.checked_frozen(progress.frozen)).learning
    count = sum(slot.size for slot in learning.values())
    requirements = {
        "spreads must be above 0": all((spread > 0).all() for spread in spreads),
        "mean squares must not be negative": progress.kind != "adam" or (state[1] >= 0).all(),
        "missed steps must be among the steps": all(
            count <= progress.steps for count in progress.missed_steps.values()
        ),
        "pairs must have positive curvature": progress.kind == "bfgs"
        or all(s @ y > 0 for s, y in pairs),
        "matrix must suit the parameters": H is None or len(H) == count * (count + 1) // 2,
        "names must be one for each column": len(progress.columns.X or ()) in (0, plan.n_in),
    }
    if run:
        epochs, record = len(run.loss), run.record
        best_epoch = record["best_epoch"]
        requirements |= {
            "validation losses must be one for each epoch": len(run.validation_loss) in (0, epochs),
            "metric must be one for each epoch": len(run.metric) in (0, epochs),
            "best epoch must be in range": best_epoch is None or best_epoch in range(epochs),
            "best epoch must have parameters": best_epoch is None or run.best is not None,
            "settings must be a mapping": isinstance(record.get("settings", {}), dict),
            "chunks must be digests": isinstance(record.get("chunks"), str | dict | None),
            "digests must be mappings": all(
                isinstance(each, dict) for each in record.get("digests", {}).values()
            ),
        }
    for requirement, is_met in requirements.items():
        if not is_met:
            raise ValueError(f"the stored {requirement}")
