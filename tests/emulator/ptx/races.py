"""Finds races in shared memory, which would go unseen since all warps here keep in step."""

from typing import NamedTuple

import numpy as np

from ..errors import CudaError, Status


class Access(NamedTuple):
    """One instruction's accesses, each of `size` bytes."""

    starts: np.ndarray
    size: int
    warps: np.ndarray
    writes: bool

    def cells(self, cell_size):
        return self.starts[..., None] // cell_size + np.arange(self.size // cell_size)


class RaceDetector:
    """Between two barriers, no warp may read what another writes.

    Triton lets several warps write the same value to one place. Each may then read it.
    """

    def __init__(self):
        self._since_barrier = []
        self._since_fence = []
        """The writes that `wgmma`, which reads by another path, may not see yet."""

    def note(self, starts, size, warps, writes):
        access = Access(starts, size, warps, writes)
        self._since_barrier.append(access)
        if writes:
            self._since_fence.append(access)

    def barrier(self):
        accesses, self._since_barrier = self._since_barrier, []
        if len({access.writes for access in accesses}) < 2:
            return
        if not any(access.warps.any() for access in accesses):
            return
        cell_size = min(access.size for access in accesses)
        count = max(access.starts.max() + access.size for access in accesses) // cell_size
        # These have a bit for each warp.
        readers, writers = np.zeros((2, count), np.int64)
        for access in accesses:
            cells, own = access.cells(cell_size), 1 << access.warps[..., None]
            if access.writes and (readers[cells] & ~own).any():
                raise _race("a warp overwrites what another reads, with no barrier between")
            if not access.writes and ((writers[cells] != 0) & (writers[cells] & own == 0)).any():
                raise _race("a warp reads what another writes, with no barrier between")
            np.bitwise_or.at(writers if access.writes else readers, cells, own)

    def proxy_fence(self):
        self._since_fence.clear()

    def check_fenced(self, starts):
        """For the operands of a `wgmma`. Its rows of 16 bytes are the cells."""
        if self._since_fence:
            written = np.concatenate([access.starts.ravel() for access in self._since_fence])
            if np.isin(starts // 16, written // 16, kind="table").any():
                raise _race("wgmma reads what was written, with no proxy fence between")


def _race(what):
    return CudaError(Status.LAUNCH_FAILED, f"a race in shared memory: {what}")
