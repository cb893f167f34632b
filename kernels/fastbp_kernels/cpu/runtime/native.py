"""The functions that are written in Numba, as Python calls them.

Numba is slow to import, and is imported only if the cache lacks one of them.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass

from ...aliases import Array
from ..codegen import compiler
from ..codegen.target import Target, host


@dataclass(frozen=True)
class NumbaFunction:
    """A function in this package, which takes the address of its arguments and returns a float."""

    module: str
    name: str
    auto_vectorise: bool = False

    def source(self, target: Target) -> tuple[str, str]:
        """LLVM IR, and the name of its entry point."""
        # These are import statements so that a bundler, such as PyInstaller, finds the modules.
        from . import driver, lowering, openmp_team, repeat

        modules = {"driver": driver, "openmp_team": openmp_team, "repeat": repeat}
        return lowering.llvm_ir(getattr(modules[self.module], self.name)), lowering.ENTRY


DRIVER = NumbaFunction("driver", "run")
RUN_IN_TEAM = NumbaFunction("openmp_team", "run_in_team")
REPEAT = NumbaFunction("repeat", "repeat")
COPY = NumbaFunction("repeat", "copy", auto_vectorise=True)


@functools.cache
def loaded(function: NumbaFunction) -> Callable[[bytes], float]:
    """The compiled function. It takes its arguments as bytes, and runs without the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p)(compiler.address(function, host()))


def address_of(array: Array) -> int:
    """Where the array's first element is."""
    return int(array.ctypes.data)
