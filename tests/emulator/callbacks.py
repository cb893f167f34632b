"""Python functions in the place of CUDA's C functions.

From version 14.3, CuPy calls CUDA through the Cython modules of `cuda.bindings` and `nvmath`. Such
a module exports each function as a capsule, whose pointer is read when CuPy is imported.
"""

import ctypes
import gc
import os
import sys
import threading
import traceback

import numpy as np

from .errors import CudaError, Status
from .machine import MACHINE

INT, POINTER, SIZE = ctypes.c_int, ctypes.c_int64, ctypes.c_size_t

_lock = threading.RLock()
_last_error = CudaError(Status.UNKNOWN, "no call has failed")


def store(address, value, kind=POINTER):
    """Give a result through a pointer."""
    kind.from_address(address).value = value


def last_error():
    return _last_error


def status_of(function, *arguments, survives_faults=False):
    """Call it as the driver would: one call at a time, and with a status for any error."""
    global _last_error
    try:
        MACHINE.process = MACHINE.process or os.getpid()
        if MACHINE.process != os.getpid():
            raise CudaError(Status.INITIALIZATION_ERROR, "the context was made before a fork")
        with _lock:
            MACHINE.calls[function.__name__] += 1
            if MACHINE.fault and not survives_faults:
                raise MACHINE.fault
            if status := MACHINE.failing.get(function.__name__):
                raise CudaError(status, "a test has planted this failure")
            _call_undisturbed(function, arguments)
    except CudaError as error:
        _last_error = error.with_traceback(None)
    except KeyboardInterrupt:
        # No exception can pass through CuPy's frames, so `emulated_gpu` raises it again.
        _last_error = MACHINE.fault = CudaError(Status.INTERRUPTED, "Ctrl-C was pressed")
    except Exception:
        # This is a fault of the emulator's own, or something that it lacks.
        _last_error = MACHINE.fault = CudaError(Status.UNKNOWN, traceback.format_exc())
    else:
        return 0
    return _last_error.status


def _call_undisturbed(function, arguments):
    """The garbage collector would run CuPy's destructors, which call CUDA, within this call."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with np.errstate(all="ignore"):
            function(*arguments)
    finally:
        if was_collecting:
            gc.enable()


def c_function(function, kinds, result=INT):
    """The address of a C function that calls `function`, and lasts until the process ends."""
    is_finalizing = sys.is_finalizing

    def call(*arguments):
        # CuPy frees its memory while Python shuts down, when our modules may be gone.
        return 0 if is_finalizing() else function(*arguments)

    callback = ctypes.CFUNCTYPE(result, *kinds)(call)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return ctypes.cast(callback, ctypes.c_void_p).value


def export(module, name, address):
    capsule = ctypes.py_object(module.__pyx_capi__[name])
    ctypes.pythonapi.PyCapsule_SetPointer(capsule, ctypes.c_void_p(address))


def replaces(module, *kinds, survives_faults=False):
    """A decorator for what stands in for the module's function of the same name.

    `kinds` are the C types of its leading arguments. Any others are ignored.
    """

    def install(function):
        def call(*arguments):
            return status_of(function, *arguments, survives_faults=survives_faults)

        export(module, function.__name__, c_function(call, kinds))
        return function

    return install
