"""fastbp's fused passes on PyTorch's tensors, and when they are quicker than PyTorch's own."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from fastbp_kernels.aliases import Array
from fastbp_kernels.cpu.runtime import openmp, workers
from fastbp_kernels.engine import Engine, Rows, plain_coefficients
from fastbp_kernels.forks import cached_property
from fastbp_kernels.formulas.losses import UPSTREAM
from fastbp_kernels.graph.plan import Plan
from fastbp_kernels.graph.slots import Role

from .. import BackendUnavailableError
from .._adapting import Placement, open_backend
from ._formulas import Tensor
from ._operations import ordered_slots

T = TypeVar("T")

DTYPES: dict[Any, np.dtype[Any]] = {
    torch.float32: np.dtype("float32"),
    torch.float64: np.dtype("float64"),
}

SHARED_WORK = 1 << 20
"""Below this many rows times parameters, a call ends before other cores have the weights."""

FEWEST_ROWS, FEWEST_ACTIVATIONS = 32, 8192
"""A smaller call does not repay the copy of the parameters, or its own steps in Python."""

NARROW = 96
"""Up to this many weights for each unit, staying in cache repays a second forward pass."""


def fewest_rows(plan: Plan) -> int:
    """The fewest rows for which the fused passes are quicker than PyTorch's own operations."""
    return max(FEWEST_ROWS, math.ceil(FEWEST_ACTIVATIONS / _units(plan)))


class DeviceKernels:
    """A plan's fused passes on one device. `theta` is a tensor of all the slots, end to end."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self.plan = plan
        self.shapes = [slot.shape for slot in ordered_slots(plan)]
        self.learns = [slot.role != Role.FIXED for slot in ordered_slots(plan)]
        self._engine = _engine(plan, placement)
        with self._engine.backend.active():
            self._coefficients = plain_coefficients(self._engine, scale=1)

    def pays(self, trains: bool) -> bool:
        """Whether a forward pass, and with `trains` a backward one, would beat PyTorch's."""
        raise NotImplementedError

    def predict(self, theta: Tensor, X: Tensor) -> Tensor:
        raise NotImplementedError

    def gradients(
        self, theta: Tensor, X: Tensor, dA: Tensor, inputs: bool
    ) -> tuple[Tensor, Tensor]:
        """The gradients by `theta` and by X. The second is None without `inputs`."""
        raise NotImplementedError


class CpuKernels(DeviceKernels):
    def __init__(self, plan: Plan, threads: int) -> None:
        super().__init__(plan, Placement("numba", threads))
        self._lone_engine = _engine(plan, Placement("numba", threads=1))
        self._external_pool = openmp.external_pool(torch._C.__file__)
        self._is_narrow = sum(W.size for W in plan.matrices) <= NARROW * _units(plan)

    def pays(self, trains: bool) -> bool:
        return self._is_narrow or not trains

    def predict(self, theta: Tensor, X: Tensor) -> Tensor:
        flat, rows = theta.numpy(), X.numpy(force=True)
        return torch.from_numpy(self._run(len(rows), lambda engine: engine.predict(flat, rows))[0])

    def gradients(
        self, theta: Tensor, X: Tensor, dA: Tensor, inputs: bool
    ) -> tuple[Tensor, Tensor]:
        flat, rows = theta.numpy(), Rows(X.numpy(force=True), dA.numpy(force=True))
        dX = np.empty(rows.X.shape, flat.dtype) if inputs else None
        gradient, _ = self._run(
            len(rows.X), lambda engine: engine.sums(flat, rows, self._coefficients, dX)
        )
        return torch.from_numpy(gradient), torch.from_numpy(dX) if inputs else None

    def _run(self, rows: int, compute: Callable[[Engine], T]) -> T:
        """Run a small call on this thread alone, and a large one on PyTorch's threads."""
        if rows * self.plan.size < SHARED_WORK:
            return compute(self._lone_engine)
        token = workers.external_pool.set(self._external_pool)
        try:
            return compute(self._engine)
        finally:
            workers.external_pool.reset(token)


class CardKernels(DeviceKernels):
    """The work is queued on PyTorch's stream, and nothing waits for it."""

    def __init__(self, plan: Plan, device: int) -> None:
        super().__init__(plan, Placement("cupy", device=device))

    def pays(self, trains: bool) -> bool:
        # CuPy would take memory that a captured graph does not own.
        return not torch.cuda.is_current_stream_capturing() and self._is_fused

    def predict(self, theta: Tensor, X: Tensor) -> Tensor:
        with self._arrays(theta, X) as arrays:
            return torch.from_dlpack(self._engine.predict(*arrays)[0])

    def gradients(
        self, theta: Tensor, X: Tensor, dA: Tensor, inputs: bool
    ) -> tuple[Tensor, Tensor]:
        with self._arrays(theta, X, dA) as (flat, rows, upstream):
            dX = self._engine.xp.empty_like(rows) if inputs else None
            gradient, _ = self._engine.sums(flat, Rows(rows, upstream), self._coefficients, dX)
            return torch.from_dlpack(gradient), torch.from_dlpack(dX) if inputs else None

    @cached_property
    def _is_fused(self) -> bool:
        """Layer by layer, fastbp would do what PyTorch does, with one more forward pass."""
        with self._engine.backend.active():
            routes = map(self._engine.route, ("predict", "gradients"))
            return all(route.name == "fused" for route in routes)

    @contextlib.contextmanager
    def _arrays(self, *tensors: Tensor) -> Iterator[list[Array]]:
        """Views of the tensors. Within this, work goes to PyTorch's current stream."""
        from fastbp_kernels.cuda.card import foreign_stream

        backend, stream = self._engine.backend, torch.cuda.current_stream(tensors[0].device)
        with backend.active(), foreign_stream(stream.cuda_stream):
            yield [backend.adopt("each tensor", each.detach().contiguous()) for each in tensors]


@functools.lru_cache(maxsize=64)
def kernels_for(plan: Plan, dtype: Any, device: Any, threads: int) -> DeviceKernels | None:
    """The fused passes for that dtype and device, or None if fastbp has none."""
    if dtype not in DTYPES:
        return None
    plan = dataclasses.replace(plan, dtype=DTYPES[dtype], transposes=False)
    if device.type == "cuda":
        with contextlib.suppress(BackendUnavailableError):
            return CardKernels(plan, device.index)
    return CpuKernels(plan, threads) if device.type == "cpu" else None


def _units(plan: Plan) -> int:
    return sum(W.shape[0] for W in plan.matrices) or plan.n_out


def _engine(plan: Plan, placement: Placement) -> Engine:
    backend = open_backend(placement)
    with backend.active():
        engine: Engine = backend.engine(dataclasses.replace(plan, loss=UPSTREAM))
        return engine
