"""The copy of a network's parameters and optimizer's state on which an epoch works."""

from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.engine import Vectors


class WorkingCopy:
    """A network keeps it between calls, so that the next epoch touches no new pages."""

    def __init__(self, backend: ArrayBackend, size: int, state_vectors: int, dtype: DType) -> None:
        self.backend = backend
        self.vectors = Vectors(
            backend.empty((size,), dtype), backend.empty((state_vectors, size), dtype)
        )
        self.equal_state: Array | None = None
        """The network's state, for as long as the copy's is known to equal it."""
        self.cache: dict[Any, Any] = {}
        """For `Training.cache`."""
        self.random = np.random.default_rng()
        """Each epoch sets it to the network's stream before it draws."""

    def start(self, theta: Array, state: Array | None, average: Array | None = None) -> Vectors:
        """What the first step reads, on this backend. With no `state`, the optimizer's is zero."""
        backend, own = self.backend, self.vectors.state
        is_current, self.equal_state = state is self.equal_state, None
        theta = backend.asarray(theta, theta.dtype)
        if state is None:
            own.fill(0)
        elif not is_current:
            state = backend.asarray(state, state.dtype)
            if average is None:
                return Vectors(theta, state)
            own[:-1] = state
        if average is not None:
            own[-1] = backend.asarray(average, average.dtype)
        return Vectors(theta, own)
