"""The CPU that kernels are compiled for, and the register blocks that suit it."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from ...aliases import DType
from ...forks import uninterrupted

ARM = "aarch64", "arm64"
"""How the triple of a 64-bit Arm CPU starts. Apple uses the second."""

NARROWEST_ROUNDED = 32
"""With fewer inputs or outputs, rounding a layer's factors costs about as much as it saves."""

COPIED_PANELS, REREADING_PANELS = 4, 16
"""A factor of DᵀA is copied only if it is wider than the first, and the other than the second."""


class Blocking(NamedTuple):
    """How a family of CPUs uses its vector registers."""

    vector_bytes: int
    blocks: tuple[tuple[int, int], ...]
    """The shapes of a product's block of accumulators, as (vectors, rows), widest first.

    Each leaves registers free for a row of B and for a broadcast element of A. On NEON they are for
    a whole column of A's elements.
    """
    registers: int


BLOCKINGS = {
    "avx512": Blocking(64, ((4, 6), (2, 8), (1, 8)), registers=32),
    "avx2": Blocking(32, ((2, 6), (1, 8)), registers=16),
    "neon": Blocking(16, ((4, 5), (2, 8), (1, 8)), registers=32),
    "sse2": Blocking(16, ((2, 4), (1, 8)), registers=16),
}


class Target(NamedTuple):
    """A CPU, in LLVM's terms."""

    triple: str
    """The architecture and the operating system."""
    cpu: str
    """The model, such as "znver3"."""
    features: str
    """Extensions that are on or off, such as "+avx2,-avx512f"."""
    blocking: Blocking
    rounds: bool = False
    """Whether large float32 products are to round their factors to bfloat16."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(ARM)

    @property
    def converts_float16(self) -> bool:
        """Whether it has an instruction for that. Otherwise LLVM would call a library."""
        return self.is_arm or "+f16c" in self.features.split(",")

    def lanes(self, dtype: DType) -> int:
        return self.blocking.vector_bytes // dtype.itemsize

    def panel(self, dtype: DType) -> int:
        """The columns of the widest register block."""
        return self.blocking.blocks[0][0] * self.lanes(dtype)

    def rounds_layer(self, dtype: DType, n_out: int, n_in: int) -> bool:
        """Whether the products of a layer of this shape round their factors to bfloat16."""
        return self.rounds and dtype.itemsize == 4 and min(n_out, n_in) >= NARROWEST_ROUNDED

    def copies_factor(self, dtype: DType, width: int, other_width: int) -> bool:
        """Whether a factor of DᵀA is read often enough to repay a copy that can be read in order.

        The product goes down each factor's columns, once for each block of the other's. Those
        reads are a row apart, which is too far for the CPU to prefetch from beyond its own caches.
        """
        panel = self.panel(dtype)
        return width > COPIED_PANELS * panel and other_width > REREADING_PANELS * panel


def describe(triple: str, cpu: str, features: str) -> Target:
    flags = features.split(",")
    if triple.startswith(ARM):
        name = "neon"
    else:
        name = "avx512" if "+avx512f" in flags else "avx2" if "+avx" in flags else "sse2"
    return Target(triple, cpu, features, BLOCKINGS[name])


@functools.cache
def host() -> Target:
    """This CPU, or the one that Numba's own settings name."""
    with uninterrupted():
        cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
        # Only the setting turns the extensions off. LLVM also calls a CPU "generic" if it is too
        # new to have a name, and still knows its extensions.
        if features is None:
            features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
        return describe(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)
