"""A network as plain data and host arrays, which open on any machine and in later releases."""

from typing import Any

import numpy as np

from .._architecture.architecture import Architecture
from .._backends import BackendUnavailableError, Placement
from .._state.model import Model
from .documents import decoded, encoded
from .migrations import VERSION, upgrade_pickle


def state_of(model: Model) -> dict[str, Any]:
    theta, documents, tensors = encoded(model.snapshot())
    return {
        "version": VERSION,
        "architecture": model.architecture.arguments,
        "theta": theta,
        "training": (documents["training"], tensors),
        "placement": tuple(model.placement._replace(device=None)),
    }


def model_from(stored: dict[str, Any]) -> Model:
    stored = upgrade_pickle(stored)
    architecture, theta = Architecture.checked(*stored["architecture"]), np.array(stored["theta"])
    training, tensors = map(dict, stored["training"])
    snapshot = decoded(stored["version"], architecture, theta, {"training": training}, tensors)
    placement = Placement(*stored["placement"])
    try:
        return Model(snapshot, placement)
    except BackendUnavailableError:  # It was pickled on a machine with a GPU.
        return Model(snapshot, placement._replace(backend="auto"))
