"""All of a network or an ensemble on the host, as files, pickles and copies pass it around."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastbp_kernels.aliases import Array

from .architecture import Architecture
from .progress import Progress


class Run(NamedTuple):
    """What a checkpoint holds beyond the network."""

    loss: Array
    validation_loss: Array
    best: Array
    """The parameters after the best epoch, or None."""
    record: Mapping[str, Any]
    """Plain data that says which run this is, and where it stands."""


class Snapshot(NamedTuple):
    """All of a network, on the host."""

    architecture: Architecture
    theta: Array
    progress: Progress
    run: Run | None = None


class Members(NamedTuple):
    """All of an ensemble, on the host."""

    snapshots: list[Snapshot]
    diverged: list[bool]


def reordered(snapshot: Snapshot, reorder: Callable[[Array], Array]) -> Snapshot:
    """With `Plan.by_rows` or its inverse applied to each of the flat vectors."""
    architecture, theta, progress, run = snapshot
    if (state := progress.state) is not None:
        state = reorder(state)
    if run and run.best is not None:
        run = run._replace(best=reorder(run.best))
    progress = progress._replace(state=state, pairs=tuple(map(reorder, progress.pairs)))
    return Snapshot(architecture, reorder(theta), progress, run)


def refuse_inconsistent(snapshot: Snapshot) -> None:
    """For what has just been read, from a file or from a pickle."""
    parts = {
        "parameters": [snapshot.theta, snapshot.run and snapshot.run.best],
        "optimizer's state": [snapshot.progress.state, *snapshot.progress.pairs],
    }
    for name, arrays in parts.items():
        if not all(np.isfinite(array).all() for array in arrays if array is not None):
            raise ValueError(f"the stored {name} must be finite, got NaN or infinity")
