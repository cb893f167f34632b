"""The copy of a network's parameters and optimizer's state on which an epoch works."""

from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.backend import ArrayBackend


class WorkingCopy:
    """A network keeps it between calls, so that the next epoch touches no new pages."""

    def __init__(self, backend: ArrayBackend, size: int, state_vectors: int, dtype: DType) -> None:
        self.backend = backend
        self.theta = backend.empty((size,), dtype)
        self.state = backend.empty((state_vectors, size), dtype)
        self.equal_state: Array = None
        """The network's state, for as long as `state` is known to equal it."""
        self.cache: dict[Any, Any] = {}
        """For `Training.cache`."""
        self.random = np.random.default_rng()
        """Each epoch sets it to the network's stream before it draws."""

    def fill(self, theta: Array, state: Array, average: Array = None) -> None:
        """Get ready for steps from there. With no `state`, the optimizer starts afresh."""
        is_current, self.equal_state = state is self.equal_state, None
        self.theta[:] = self.backend.asarray(theta, theta.dtype)
        if state is None:
            self.state.fill(0)
        elif not is_current:
            self.state[: len(state)] = self.backend.asarray(state, state.dtype)
        if average is not None:
            self.state[-1] = self.backend.asarray(average, average.dtype)
