"""The host's side of the Triton kernels: loading them, their grids, and their arguments."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..aliases import AnyArray, Array
from ..engine import Rows, Stages, coefficient_names
from ..graph.plan import Plan
from .codegen import compiler, kernels, updates
from .codegen.kernels import FusedJob, Tuning
from .codegen.triton_source import NAME, Kernel

if TYPE_CHECKING:
    from .card import Card, Launcher

MOST_TRIPS = 256
"""The most tiles for one program. It adds them up in float32, so more would lose accuracy."""

MOST_PARTIALS = 1 << 26
"""The most partial sums that the programs of one launch may write, between them."""

MOST_TENSOR_COLUMNS = 512
"""For a kernel that needs more tensor memory, Triton emits nothing but a `trap`."""


class Unfit(Exception):
    """A kernel cannot be used. The message says why."""


@functools.lru_cache(maxsize=256)
def _load(card: Card, kernel: Kernel) -> Launcher:
    """Compile and load a kernel, with the checks that Triton's own launcher would make."""

    def need(amount: int, what: str, limit: int) -> None:
        if amount > limit:
            raise Unfit(f"the kernel needs {amount:,} {what}, and can have {limit:,}")

    binary = compiler.build(kernel, card.target)
    need(binary.shared_bytes, "bytes of shared memory", card.target.shared_limit)
    need(binary.tensor_columns, "columns of tensor memory", MOST_TENSOR_COLUMNS)
    need(binary.scratch_bytes, "bytes of scratch memory", 0)
    launcher = card.load(binary.cubin, NAME, kernel.warps, binary.shared_bytes)
    if not launcher.resident:
        raise Unfit(f"the card has no room for the kernel's {launcher.threads} threads")
    return launcher


class FusedKernel(NamedTuple):
    """A job's kernel, loaded on a card."""

    card: Card
    job: FusedJob
    tuning: Tuning
    kernel: Kernel
    launcher: Launcher

    @classmethod
    def load(cls, card: Card, job: FusedJob, tuning: Tuning) -> FusedKernel:
        kernel = kernels.generate(job, tuning)
        return cls(card, job, tuning, kernel, _load(card, kernel))

    def along_members(self, stages: Stages) -> FusedKernel:
        """The kernel for an ensemble: theta and the coefficients have a row for each member."""
        strides = kernels.member_strides(self.job, len(coefficient_names(stages)))
        kernel = self.kernel.along_members(strides)
        return self._replace(kernel=kernel, launcher=_load(self.card, kernel))

    @property
    def most_rows(self) -> int:
        """The most rows that one launch can take."""
        return MOST_PARTIALS // (self.job.sums + 1) * MOST_TRIPS * self.tuning.tile_rows

    def run(
        self, theta: Array, rows: Rows, coefficients: Array | None = None, out: Array | None = None
    ) -> AnyArray:
        """Queue the kernel on contiguous float32 rows. Returns each program's sums and cost.

        With several members, each has an equal share of the rows, one after another.
        """
        members = math.prod(theta.shape[:-1])
        count = len(rows.X) // members
        programs, trips = self._grid(count, members)
        partials = self.card.xp.empty((*theta.shape[:-1], programs, self.job.sums + 1), np.float32)
        arrays = theta, coefficients, partials, out, rows.X, rows.y, rows.weights, rows.mask
        # An array that is absent is never touched, so any pointer serves.
        pointers = [theta if array is None else array for array in arrays]
        weighted = 0 if rows.weights is None else count
        self.launcher(programs, *pointers, weighted, count, trips, members=members)
        return partials

    def _grid(self, rows: int, members: int = 1) -> tuple[int, int]:
        """How many programs to launch, and how many tiles each takes. They fill whole waves."""
        tiles = -(-rows // self.tuning.tile_rows)
        resident = max(1, self.launcher.resident // members)
        waves = -(-tiles // (resident * MOST_TRIPS))
        trips = -(-tiles // (resident * waves))
        return -(-tiles // trips), trips


class FusedUpdate:
    """The kernels that apply some stages, loaded on a card.

    With `summing` they take what `FusedKernel.run` returns, and otherwise a gradient as one row.
    With `along_members`, every array may have a leading axis of an ensemble's members.
    """

    def __init__(
        self, card: Card, plan: Plan, stages: Stages, summing: bool, along_members: bool = False
    ) -> None:
        self.plan, self.stages, self.summing, self._xp = plan, stages, summing, card.xp
        ranges = [plan.ranges(stage) for stage in stages]
        self.kernels = updates.generate(stages, tuple(map(len, ranges)), summing)
        if along_members:
            strides = updates.member_strides(stages, len(self.kernels))
            self.kernels = [kernel.along_members(strides) for kernel in self.kernels]
        self._launchers = [_load(card, kernel) for kernel in self.kernels]
        self._bounds = [end for own in ranges for each in own for end in (each.start, each.stop)]
        self._blocks = plan.size // updates.block_size(summing) + 1

    def new_totals(self, *members: int) -> AnyArray:
        """An array of zeros, to which each call of `run` adds its cost."""
        return self._xp.zeros((*members, self._blocks), np.float64)

    def run(
        self,
        partials: Array,
        coefficients: Array,
        totals: Array,
        *,
        theta: Array,
        state: Array | None = None,
        gradient: Array | None = None,
    ) -> None:
        """Queue the kernels. If no stage updates theta, the result is stored in `gradient`."""
        xp, size, members = self._xp, self.plan.size, math.prod(theta.shape[:-1])
        if gradient is None:
            gradient = xp.empty(theta.shape, np.float32)
        shares = xp.empty((members, len(self._launchers), self._blocks), np.float64)
        arrays = theta, theta if state is None else state, gradient, coefficients, partials
        sizes = size, partials.shape[-1], partials.shape[-2], self._blocks
        for launch in self._launchers:
            launch(self._blocks, *arrays, totals, shares, *self._bounds, *sizes, members=members)
