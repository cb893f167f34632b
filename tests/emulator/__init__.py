"""An emulated GPU under the real CuPy, on which the cupy backend runs with no card.

`runtime`, `driver` and `libraries` take the place of CUDA, and `ptx` runs the kernels that Triton
and NVRTC compile. `docs/gpu.md` says what that shows, and what it cannot.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from contextlib import contextmanager
from unittest import mock

from .errors import Status
from .machine import MACHINE


@functools.cache
def obstacle():
    """Why this process can have no emulated card, or None if it can."""
    if sys.platform != "linux":
        return "the emulator needs Linux"
    if importlib.util.find_spec("cupy") is None or importlib.util.find_spec("nvmath") is None:
        return "the emulator needs CuPy 14.3 or later"
    if "cupy" in sys.modules:
        return "CuPy was imported before the emulator, as zarr's plugin does without `-p no:zarr`"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return "the emulator would hide this machine's own CUDA driver"


@functools.cache
def install():
    """Put the emulator under CuPy, for the rest of the process. It has no card as yet."""
    assert not obstacle(), obstacle()
    from . import driver, images, libraries  # noqa: F401 (Importing them replaces CUDA's.)

    # CuPy's accelerators are machine code, as its own kernels would be. fastbp turns them off
    # for itself, and this does so for the tests' own sums.
    with mock.patch.dict(os.environ, CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS=""):
        import cupy
    # CuPy loads cuBLAS, which need not be installed, when its wrapper is first asked for.
    with mock.patch("cuda.pathfinder.load_nvidia_dynamic_lib"):
        from cupy.cuda import cublas
    from fastbp_kernels.cuda import card

    cupy.cuda.thrust.argsort = libraries.argsort
    sys.modules["cupy.cuda.nccl"] = libraries.NCCL
    cublas.getVersion = lambda handle: 120901
    card.CDLL = {"libcublas.so.12": libraries.CUBLAS}.__getitem__
    images.watch_fastbps_compiler()
    images.precompile_cupys_headers()


@contextmanager
def emulated_gpu(capability=75):
    """Within this the machine has two cards, by default too old for the fused route.

    At the end all their work is run, and any fault that has ruined the context is raised.
    """
    install()
    import cupy

    from fastbp_kernels.cuda import card

    MACHINE.plug_in(capability)
    try:
        with (
            mock.patch.dict(os.environ, FASTBP_BACKEND=""),
            mock.patch("fastbp._dispatch.card_failure", ""),
        ):
            yield MACHINE
        cupy.cuda.runtime.deviceSynchronize()
    finally:
        fault = MACHINE.fault
        card._card.cache_clear()
        MACHINE.plug_in(None)
        if fault and fault.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
