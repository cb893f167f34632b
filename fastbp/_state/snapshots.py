"""All of a network or an ensemble on the host, as files, pickles and copies pass it around."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastbp_kernels.aliases import Array

from .._architecture.architecture import Architecture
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
