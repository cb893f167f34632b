"""Fast backpropagation for dense networks, on CPUs and CUDA GPUs."""

import importlib
from types import ModuleType

from fastbp_kernels.engine import Route

from . import schedules
from ._backends import Backend, BackendInfo, BackendUnavailableError, backends, get_backend
from ._formulas import Activation, Huber, Loss, Quantile
from ._history import History
from ._lbfgs import LBFGS
from ._network import Gradients, Network, Trace, load
from ._optimizers import SGD, Adam, AdamW, Optimizer

__all__ = [
    "LBFGS",
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "Backend",
    "BackendInfo",
    "BackendUnavailableError",
    "Gradients",
    "History",
    "Huber",
    "Loss",
    "Network",
    "Optimizer",
    "Quantile",
    "Route",
    "Trace",
    "backends",
    "get_backend",
    "load",
    "schedules",
]


def __getattr__(name: str) -> ModuleType:
    """Each adapter imports its own dependency, and only when it is first used."""
    if name in ("onnx", "sklearn", "torch"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
