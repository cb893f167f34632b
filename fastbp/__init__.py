"""Fast backpropagation for dense networks, on CPUs and CUDA GPUs."""

import importlib
from types import ModuleType

# NumPy would import these on first use, when a fork or Ctrl-C could leave them half made.
import numpy.ma
import numpy.random  # noqa: F401

from fastbp_kernels.engine import Route
from fastbp_kernels.forks import uninterrupted

from . import _public_names, schedules
from ._architecture.blocks import LayerNorm, Residual, Scaled
from ._architecture.encodings import Embedding, Fourier, HashGrid
from ._architecture.formula_block import Formula
from ._backends import BackendInfo, BackendUnavailableError, backends
from ._calls.gradients import Gradients
from ._calls.trace import Trace
from ._ensemble import Ensemble, load
from ._formulas import Activation, CrossEntropy, Huber, Loss, Quantile
from ._network import Network
from ._operations import Backend, get_backend
from ._public_names import unpickled  # noqa: F401
from ._row_functions import RowLoss
from ._training.bfgs import BFGS
from ._training.history import History
from ._training.lbfgs import LBFGS
from ._training.optimizers import SGD, SOAP, Adam, AdamW, Optimizer

__all__ = [
    "BFGS",
    "LBFGS",
    "SGD",
    "SOAP",
    "Activation",
    "Adam",
    "AdamW",
    "Backend",
    "BackendInfo",
    "BackendUnavailableError",
    "CrossEntropy",
    "Embedding",
    "Ensemble",
    "Formula",
    "Fourier",
    "Gradients",
    "HashGrid",
    "History",
    "Huber",
    "LayerNorm",
    "Loss",
    "Network",
    "Optimizer",
    "Quantile",
    "Residual",
    "Route",
    "RowLoss",
    "Scaled",
    "Trace",
    "backends",
    "get_backend",
    "load",
    "schedules",
]

_classes = (each for each in map(globals().get, __all__) if isinstance(each, type))
_public_names.pickle_as_members_of(__name__, _classes)


def __getattr__(name: str) -> ModuleType:
    """Each adapter imports its own dependency, and only when it is first used."""
    if name in ("c", "onnx", "sklearn", "torch"):
        with uninterrupted():
            return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
