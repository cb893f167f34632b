"""Fast backpropagation for dense networks, on CPUs and CUDA GPUs."""

from fastbp_kernels.engine import Route

from ._backends import Backend, BackendInfo, BackendUnavailableError, backends, get_backend
from ._network import Gradients, Network, Trace
from ._optimizers import SGD, Adam, Optimizer
from ._training import History

__all__ = [
    "SGD",
    "Adam",
    "Backend",
    "BackendInfo",
    "BackendUnavailableError",
    "Gradients",
    "History",
    "Network",
    "Optimizer",
    "Route",
    "Trace",
    "backends",
    "get_backend",
]
