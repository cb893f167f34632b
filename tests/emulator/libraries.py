"""NumPy in the place of the libraries that come only as machine code: cuBLAS, Thrust and NCCL."""

import ctypes
import functools
import importlib
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from nvmath.bindings import cycublas
from nvmath.bindings.cublas import ComputeType

from .callbacks import INT, POINTER, SIZE, c_function, replaces, status_of, store
from .errors import CudaError, Status
from .machine import MACHINE
from .ptx import floats

DATA_TYPES = {0: np.dtype(np.float32), 1: np.dtype(np.float64)}
"""By their numbers in `cudaDataType`."""

ROUNDINGS = {
    ComputeType.COMPUTE_64F: np.asarray,
    ComputeType.COMPUTE_32F_PEDANTIC: np.asarray,
    ComputeType.COMPUTE_32F_FAST_TF32: lambda x: floats.truncated(x, floats.TF32_BITS),
    ComputeType.COMPUTE_32F_FAST_16BF: lambda x: floats.from_bfloat16(floats.to_bfloat16(x)),
}
"""What each compute type does to the factors."""

CUBLAS_INVALID_VALUE = 7


def _array_at(address, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return MACHINE.memory.view(address, size).view(dtype).reshape(shape)


# cuBLAS


@dataclass
class CublasHandle:
    stream: int = 0
    workspace_bytes: int = 0


@replaces(cycublas, POINTER)
def cublasCreate(handle):
    store(handle, MACHINE.new_handle(CublasHandle()))


@replaces(cycublas, POINTER, survives_faults=True)
def cublasDestroy(handle):
    MACHINE.release(handle)


@replaces(cycublas, POINTER, POINTER)
def cublasSetStream(handle, stream):
    """As the manual says, this also forgets the workspace."""
    MACHINE[handle].stream, MACHINE[handle].workspace_bytes = stream, 0


def cublasSetWorkspace_v2(handle, address, size):
    assert address % 256 == 0
    MACHINE[handle].workspace_bytes = size


def cublasGemmEx(handle, transposes_a, transposes_b, m, n, k, alpha, *rest):
    """C = alpha op(A) op(B) + beta C. Each matrix is an address, a type and a leading dimension."""
    a, b, beta, c, compute = rest[0:3], rest[3:6], rest[6], rest[7:10], ComputeType(rest[10])
    stream, dtype = MACHINE.stream(MACHINE[handle].stream), DATA_TYPES[c[1]]
    if stream.captured is not None and not MACHINE[handle].workspace_bytes:
        raise CudaError(Status.CAPTURE_UNSUPPORTED, "cuBLAS would allocate within the graph")
    scalars = [np.frombuffer(ctypes.string_at(x, dtype.itemsize), dtype)[0] for x in (alpha, beta)]
    assert scalars == [1, 0]
    assert a[1] == b[1] == c[1]
    assert (compute == ComputeType.COMPUTE_64F) == (dtype == np.float64)
    MACHINE.compute_types.add(compute.name.removeprefix("COMPUTE_"))

    A = _column_major(*a, (m, k), transposes_a, stream.device)
    B = _column_major(*b, (k, n), transposes_b, stream.device)
    C = _column_major(*c, (m, n), False, stream.device)

    def multiply():
        C()[:] = ROUNDINGS[compute](A()) @ ROUNDINGS[compute](B())

    MACHINE.enqueue(stream, multiply)


def _column_major(address, data_type, leading, shape, is_transposed, device):
    """A function that gives op(matrix), since its memory may be freed before the product runs."""
    dtype, (rows, columns) = DATA_TYPES[data_type], shape[::-1] if is_transposed else shape
    if leading < max(1, rows):
        raise CudaError(CUBLAS_INVALID_VALUE, f"{rows} rows do not fit in a column of {leading}")

    def view():
        if 0 in shape:
            return np.empty(shape, dtype)
        size = (leading * (columns - 1) + rows) * dtype.itemsize
        content = MACHINE.memory.view(address, size, device)
        strides = dtype.itemsize, leading * dtype.itemsize
        matrix = np.ndarray((rows, columns), dtype, content, strides=strides)
        return matrix.T if is_transposed else matrix

    return view


def _as_in_a_library(function, *kinds):
    """Like a function of a `CDLL`, it does not know its arguments' types, so the caller must."""
    return ctypes.CFUNCTYPE(INT)(c_function(functools.partial(status_of, function), kinds))


_MATRIX = POINTER, INT, INT
CUBLAS = SimpleNamespace(
    cublasSetWorkspace_v2=_as_in_a_library(cublasSetWorkspace_v2, POINTER, POINTER, SIZE),
    cublasGemmEx=_as_in_a_library(
        cublasGemmEx, POINTER, *[INT] * 5, POINTER, *_MATRIX, *_MATRIX, POINTER, *_MATRIX, INT
    ),
)


# Thrust


def argsort(dtype, indices, data, keys, shape, *options, **keywords):
    import cupy

    def sort():
        order = np.argsort(_array_at(data, shape, dtype), kind="stable")
        _array_at(indices, shape, np.int64)[:] = order

    def thrust_argsort():
        stream = MACHINE.stream(handle)
        stream.record()  # Thrust cannot be captured.
        MACHINE.enqueue(stream, sort)

    handle = cupy.cuda.get_current_stream().ptr
    cupy.cuda.runtime.check_status(status_of(thrust_argsort))


# NCCL


class NcclCommunicator:
    """Adds up over MPI's world, and at once: the ranks' streams might never run together."""

    def __init__(self, ranks, identity, rank):
        self._mpi = importlib.import_module("mpi4py.MPI")
        world = self._mpi.COMM_WORLD
        assert (ranks, identity, rank) == (world.size, NCCL.get_unique_id(), world.rank)

    def allReduce(self, source, target, count, dtype, operation, stream):
        assert (source, operation) == (target, NCCL.NCCL_SUM)
        MACHINE.calls["ncclAllReduce"] += 1
        importlib.import_module("cupy").cuda.runtime.streamSynchronize(stream)
        self._mpi.COMM_WORLD.Allreduce(self._mpi.IN_PLACE, _array_at(source, (count,), dtype))


NCCL = SimpleNamespace(
    NcclCommunicator=NcclCommunicator,
    get_unique_id=lambda: b"the only one",
    NCCL_FLOAT32=np.float32,
    NCCL_FLOAT64=np.float64,
    NCCL_SUM="sum",
)
