"""A network as plain data and host arrays, which open on any machine and in later releases."""

from typing import Any

import numpy as np

from .._backends import BackendUnavailableError, Placement
from .architecture import Architecture
from .files import VERSION
from .migrations import from_version_2
from .model import Model
from .progress import Progress
from .snapshots import Snapshot, refuse_inconsistent, reordered


def state_of(model: Model) -> dict[str, Any]:
    snapshot, placement = reordered(model.snapshot(), model.plan.by_rows), model.placement
    return {
        "version": VERSION,
        "architecture": snapshot.architecture.arguments,
        "theta": snapshot.theta,
        "training": snapshot.progress.stored(),
        "placement": tuple(placement._replace(device=None)),
    }


def model_from(stored: dict[str, Any]) -> Model:
    if "training" in stored:
        progress = Progress.restored(*stored["training"])
    else:
        random, state, steps, epochs = stored["progress"]
        document = {"random": random.bit_generator.state, "steps": steps, "epochs": epochs}
        progress = Progress.from_version_1(document, state)
    architecture = Architecture.checked(*stored["architecture"])
    snapshot = Snapshot(architecture, np.array(stored["theta"]), progress)
    refuse_inconsistent(snapshot)
    if "version" not in stored:
        snapshot = from_version_2(snapshot)
    snapshot = reordered(snapshot, architecture.plan.as_laid_out)
    placement = Placement(*stored["placement"])
    try:
        return Model(snapshot, placement)
    except BackendUnavailableError:  # It was pickled on a machine with a GPU.
        return Model(snapshot, placement._replace(backend="auto"))
