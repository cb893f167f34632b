"""The versions of Numba and llvmlite that fastbp works with, and how they differ.

Installing another package can leave other versions in place, and pip only warns of that.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import llvmlite
import llvmlite.binding as llvm

LLVMLITE_FOR_NUMBA: dict[tuple[int, ...], tuple[int, ...]] = {
    (0, 61): (0, 44),
    (0, 62): (0, 45),
    (0, 63): (0, 46),
    (0, 64): (0, 46),
    (0, 65): (0, 47),
    (0, 66): (0, 48),
    (0, 67): (0, 49),
    (0, 68): (0, 50),
}

IS_LLVM_15 = llvm.llvm_version_info[0] == 15
"""That is the LLVM of llvmlite 0.44. From 0.45 on, it is 20 or later."""


def create_context() -> Any:
    """An LLVM context that reads opaque pointers, which llvmlite 0.44 turns off by default."""
    if IS_LLVM_15:
        return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
    return llvm.create_context()


def dispose(pass_manager: Any) -> None:
    """Free a pass manager. From llvmlite 0.45 on, `close` leaks it: half a megabyte each."""
    if IS_LLVM_15:
        pass_manager.close()
    else:
        llvm.NewPassManager._dispose(pass_manager)
        pass_manager.detach()


def refuse_old_llvmlite() -> None:
    """For before any IR is built: an older llvmlite cannot even spell our pointer type."""
    if _series(llvmlite.__version__) < min(LLVMLITE_FOR_NUMBA.values()):
        raise _wrong_versions()


@contextlib.contextmanager
def blamed_for_errors() -> Iterator[None]:
    """Name the versions in any error that is raised within, unless they are known to work."""
    try:
        yield
    except Exception as error:
        if LLVMLITE_FOR_NUMBA.get(_series(_numba_version())) == _series(llvmlite.__version__):
            raise
        raise _wrong_versions() from error


def _wrong_versions() -> ImportError:
    oldest, newest = ("{}.{}".format(*end(LLVMLITE_FOR_NUMBA)) for end in (min, max))
    return ImportError(
        f"the numba backend needs Numba {oldest} to {newest}, with the llvmlite that it requires, "
        f"but found Numba {_numba_version()} and llvmlite {llvmlite.__version__}: "
        'install fastbp again, or pass backend="numpy"'
    )


def _numba_version() -> str:
    """From the package's metadata, since a wrong Numba may fail to import."""
    import importlib.metadata  # It is slow to import, and only an error needs it.

    try:
        return importlib.metadata.version("numba")
    except importlib.metadata.PackageNotFoundError:
        return "(none)"


def _series(version: str) -> tuple[int, ...]:
    """(0, 61) for "0.61.2"."""
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
