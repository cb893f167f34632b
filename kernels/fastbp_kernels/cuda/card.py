"""One GPU. Everything that fastbp asks of CuPy, beyond NumPy's functions, is here."""

import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from ctypes import CDLL, c_size_t, c_void_p
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np
from cupy import _core, cuda

from ..aliases import AnyArray, Array
from .codegen.compiler import GpuTarget

# No process-wide setting can lower the precision of a pedantic product.
COMPUTE_TYPES = {"full": "32F_PEDANTIC", "tf32": "32F_FAST_TF32", "bf16": "32F_FAST_16BF"}
WARP = 32
OUT_OF_MEMORY = 2
"""The status with which CUDA's runtime and its driver both report it."""
WORKSPACE_BYTES, HOPPER_WORKSPACE_BYTES = 4 << 20, 32 << 20
"""In a graph cuBLAS gets a workspace, or it would allocate one at every replay. These are the sizes
that NVIDIA recommends, and later cards get Hopper's."""

_CUDA_ERRORS = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError


@dataclass
class _CardCall:
    """The state of one of the user's calls, within the outermost `Card.active`."""

    card: "Card"
    waits: bool = True
    """Whether it waits for its work before it returns."""
    borrowed: list[Array] = field(default_factory=list)
    """The views that it has taken of other libraries' arrays."""


_current_call: ContextVar[_CardCall | None] = ContextVar("current_call", default=None)

_graph_resources: ContextVar[list[Any] | None] = ContextVar("graph_resources", default=None)
"""While a graph is being recorded, the memory and the kernels that it must keep alive."""

_processes_with_context: set[int] = set()
"""Once a card is open, this holds the process's id. A forked child finds its parent's."""


class Launcher(NamedTuple):
    """A Triton kernel that is loaded on a card."""

    function: Any
    threads: int
    shared_bytes: int
    resident: int
    """How many programs the card runs at once. It is 0 if one's threads need too many registers."""

    def __call__(self, programs: int, *arguments: Array | int, members: int = 1) -> None:
        values = [np.int64(value) if isinstance(value, int) else value for value in arguments]
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        nulls = np.uint64(0), np.uint64(0)
        grid = (programs,) if members == 1 else (programs, members)
        # A graph holds only the kernel's address, and CuPy unloads it with its last reference.
        if (resources := _graph_resources.get()) is not None:
            resources.append(self.function)
        self.function(grid, (self.threads,), (*values, *nulls), self.shared_bytes)


class _CapturedGraph(NamedTuple):
    graph: Any
    resources: list[Any]

    def launch(self) -> None:
        self.graph.launch()


@functools.cache
def _cublas_library() -> CDLL:
    """The copy that made CuPy's handle. CuPy's own wrappers refuse to be captured in a graph.

    Two major versions may be loaded, and neither can read the other's handles. The system finds a
    library that is loaded already by its name alone.
    """
    major = cuda.cublas.getVersion(cuda.get_cublas_handle()) // 10_000
    return CDLL(f"cublas64_{major}.dll" if os.name == "nt" else f"libcublas.so.{major}")


_memoized_token = cupy.memoize()(lambda: object())


def _refuse_forked_child() -> None:
    if _processes_with_context - {os.getpid()}:
        raise RuntimeError(
            "this process was forked from one that had used the GPU, and CUDA does not survive a "
            'fork: start it with multiprocessing\'s "spawn" method, or use backend="numba"'
        )


@contextmanager
def _using(stream: Any) -> Iterator[None]:
    """CuPy 14.2's `with stream` forgets a stream that the user has chosen with `use`."""
    previous = cuda.get_current_stream()
    try:
        with stream:
            yield
    finally:
        previous.use()


class _NoAccelerators:
    """Within this CuPy reduces with its own kernels, which the tests run, and not with CUB's.

    CUB's take seconds to compile. The setting is the process's, so the first thread to enter
    changes it, and the last to leave puts the user's back.
    """

    def __init__(self) -> None:
        self._lock, self._entered = threading.Lock(), 0
        self._users: tuple[Any, Any] = (), ()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                self._users = _core.get_routine_accelerators(), _core.get_reduction_accelerators()
                self._set((), ())
            self._entered += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                self._set(*self._users)

    def _set(self, routines: Sequence[int], reductions: Sequence[int]) -> None:
        _core.set_routine_accelerators(routines)
        _core.set_reduction_accelerators(reductions)


_NO_ACCELERATORS = _NoAccelerators()


class Card:
    xp = cupy

    def __init__(self, index: int) -> None:
        properties = cuda.runtime.getDeviceProperties(index)
        self.index, self.name = index, str(properties["name"].decode())
        self.target = GpuTarget(
            capability=int(10 * properties["major"] + properties["minor"]),
            shared_limit=int(properties["sharedMemPerBlockOptin"]),
            driver=cuda.runtime.driverGetVersion() // 1000,
        )
        self.processors = int(properties["multiProcessorCount"])
        self.memory_bytes = int(properties["totalGlobalMem"])
        self._in_use: list[tuple[Any, list[Array]]] = []
        """Borrowed arrays that queued work still reads, with the event that follows that work."""
        self._lock = threading.Lock()
        _processes_with_context.add(os.getpid())
        with self.active():
            # A missing NVRTC or cuBLAS shows here, and not in the middle of a user's call.
            one = cupy.ones((1, 1), np.float32)
            self.multiply(one, one, one + one, "full")

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this card the current one. On leaving the outermost block, wait for its work."""
        _refuse_forked_child()
        try:
            with cuda.Device(self.index), _NO_ACCELERATORS, self._as_one_call():
                yield
        except (cuda.memory.OutOfMemoryError, *_CUDA_ERRORS) as error:
            # CuPy raises `MemoryError` only from its pool, and not for a module or pinned memory.
            if isinstance(error, _CUDA_ERRORS) and error.status != OUT_OF_MEMORY:
                raise
            raise MemoryError(
                f"GPU {self.index} ({self.name}) is out of memory: free some, or pass host arrays, "
                f"which stream through it. {error}"
            ) from None

    def leave_queued(self) -> None:
        """Let the outermost `active` block end without waiting."""
        if call := _current_call.get():
            call.waits = False

    def borrow(self, foreign: Any) -> AnyArray:
        """A view of another library's array, which lives until the work of this call is done.

        That library knows nothing of our stream, and would reuse the memory at once.
        """
        view = cupy.from_dlpack(foreign)
        if call := _current_call.get():
            call.borrowed.append(view)
        return view

    @contextmanager
    def _as_one_call(self) -> Iterator[None]:
        outer = _current_call.get()
        if outer and outer.card is self:
            yield
            return
        call = _CardCall(self)
        token = _current_call.set(call)
        try:
            yield
        finally:
            _current_call.reset(token)
            stream = cuda.get_current_stream()
            if call.waits:
                stream.synchronize()
            with self._lock:
                self._in_use = [(event, arrays) for event, arrays in self._in_use if not event.done]
                if call.borrowed and not stream.done:
                    self._in_use.append((stream.record(), call.borrowed))

    def free_bytes(self) -> int:
        """The free memory, with what CuPy's pool has cached."""
        return int(
            cuda.Device(self.index).mem_info[0] + cupy.get_default_memory_pool().free_bytes()
        )

    def free_cached_memory(self) -> None:
        """Give back the blocks that CuPy's pools hold and no array uses."""
        # A ruined context fails every call, and that error has been raised already.
        with suppress(*_CUDA_ERRORS), cuda.Device(self.index):
            cupy.get_default_memory_pool().free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()

    def is_card_error(self, error: Exception) -> bool:
        return isinstance(error, (*_CUDA_ERRORS, cuda.cublas.CUBLASError))

    def multiply(self, a: Array, b: Array, out: Array, precision: str) -> None:
        """Queue out = a b. `out` is row-major, and a and b may also be column-major."""
        cublas, single = cuda.cublas, out.dtype == np.float32
        kind = cuda.runtime.CUDA_R_32F if single else cuda.runtime.CUDA_R_64F
        compute = COMPUTE_TYPES[precision] if single else "64F"
        one, zero = np.ones(1, out.dtype), np.zeros(1, out.dtype)

        # cuBLAS is column-major, so it is asked for outᵀ = bᵀ aᵀ.
        def operand(matrix: AnyArray) -> tuple[Any, ...]:
            if matrix.flags.c_contiguous:
                return cublas.CUBLAS_OP_N, c_void_p(matrix.data.ptr), kind, matrix.shape[1]
            return cublas.CUBLAS_OP_T, c_void_p(matrix.data.ptr), kind, matrix.shape[0]

        handle, stream = cuda.get_cublas_handle(), cuda.get_current_stream()
        # During a capture the stream is set already, and setting it again would drop the workspace.
        if not stream.is_capturing():
            cublas.setStream(handle, stream.ptr)
        (a_order, *a_memory), (b_order, *b_memory) = operand(a), operand(b)
        status = _cublas_library().cublasGemmEx(
            c_void_p(handle), b_order, a_order, b.shape[1], *a.shape,
            c_void_p(one.ctypes.data), *b_memory, *a_memory,
            c_void_p(zero.ctypes.data), *operand(out)[1:],
            getattr(cublas, f"CUBLAS_COMPUTE_{compute}"), cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
        cublas.check_status(status)

    def elementwise(self, inputs: str, outputs: str, body: str) -> Callable[..., tuple[Array, ...]]:
        kernel: Callable[..., tuple[Array, ...]] = cupy.ElementwiseKernel(
            inputs, outputs, body, "fastbp_formula", return_tuple=True
        )
        return kernel

    def load(self, cubin: bytes, name: str, warps: int, shared_bytes: int) -> Launcher:
        module, driver, threads = cuda.Module(), cuda.driver, WARP * warps
        module.load(cubin)
        function = module.get_function(name)
        # Above 48 KiB, shared memory has to be asked for.
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function.ptr, attribute, shared_bytes)
        each = driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, threads, shared_bytes)
        return Launcher(function, threads, shared_bytes, each * self.processors)

    def cache_token(self) -> object:
        """An object that changes when `cupy.clear_memo` unloads CuPy's own kernels.

        A graph that was recorded before then must not be launched again.
        """
        return _memoized_token()

    def capture(self, work: Callable[[], Array]) -> tuple[Callable[[], None], Array]:
        """Record `work` as a graph. Returns a function that queues it, and the array it fills.

        The work must not wait for the card, nor copy from the host. What it allocates stays
        reserved for as long as the function is kept.
        """
        # The graph's own pool cannot take back the blocks that the default pool has cached.
        # Freeing them waits for the card, so it has to be done between two attempts.
        with suppress(cuda.memory.OutOfMemoryError):
            return self._capture(work)
        cupy.get_default_memory_pool().free_all_blocks()
        return self._capture(work)

    def _capture(self, work: Callable[[], Array]) -> tuple[Callable[[], None], Array]:
        resources: list[Any] = []

        def allocate(size: int) -> Any:
            # The graph alone owns the blocks. The pool would free one that recorded kernels use
            # to make room, and a pool that is dropped never frees those that it has cached.
            block = cuda.Memory(size)
            resources.append(block)
            return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, None, self.index), 0)

        pool, handle = cuda.MemoryPool(allocate), cuda.get_cublas_handle()
        stream = cuda.Stream(non_blocking=True)
        size = HOPPER_WORKSPACE_BYTES if self.target.capability >= 90 else WORKSPACE_BYTES
        with _using(stream), cuda.using_allocator(pool.malloc):
            workspace = cupy.empty(size, np.uint8)
            cuda.cublas.setStream(handle, stream.ptr)
            status = _cublas_library().cublasSetWorkspace_v2(
                c_void_p(handle), c_void_p(workspace.data.ptr), c_size_t(size)
            )
            cuda.cublas.check_status(status)
            stream.begin_capture()
            token = _graph_resources.set(resources)
            try:
                result = work()
            finally:
                _graph_resources.reset(token)
                graph = stream.end_capture()
        return _CapturedGraph(graph, resources).launch, result

    def uploader(self, like: Sequence[Array], rows: int, dtype: np.dtype[Any]) -> "Uploader":
        return Uploader([(rows, array.shape[1]) for array in like], dtype)


class Uploader:
    """Two sets of pinned and device buffers: one is filled while kernels read the other."""

    def __init__(self, shapes: Sequence[tuple[int, int]], dtype: np.dtype[Any]) -> None:
        self._stream = cuda.Stream(non_blocking=True)
        self._buffers = [
            [(cupyx.empty_pinned(shape, dtype), cupy.empty(shape, dtype)) for shape in shapes]
            for _ in range(2)
        ]
        # The pinned pool would hand a buffer out again while a copy from it is still queued.
        weakref.finalize(self, _release_after, self._stream, self._buffers).atexit = False
        # Work that is still queued may be using the memory that the pool has just handed out.
        self._next_is_free = cuda.get_current_stream().record()

    @np.errstate(over="ignore")  # The kernels report the infinity.
    def put(self, arrays: Sequence[Array]) -> list[Array]:
        """Upload the arrays. The copies may be read by work that is queued before the next call."""
        current, copies = cuda.get_current_stream(), []
        self._buffers.reverse()
        self._next_is_free.synchronize()
        self._next_is_free = current.record()
        for array, (pinned, device) in zip(arrays, self._buffers[0], strict=True):
            pinned[: len(array)] = array
            copies.append(device[: len(array)])
            copies[-1].set(pinned[: len(array)], stream=self._stream)
        current.wait_event(self._stream.record())
        return copies


def _release_after(stream: Any, buffers: list[Any]) -> None:
    stream.synchronize()
    buffers.clear()


def nccl_identity() -> Any:
    return importlib.import_module("cupy.cuda.nccl").get_unique_id()


def nccl_sum(ranks: int, identity: Any, rank: int) -> Callable[[Array], None]:
    """A function that sums an array over the ranks' cards, in place and on the current stream."""
    nccl = importlib.import_module("cupy.cuda.nccl")
    communicator = nccl.NcclCommunicator(ranks, identity, rank)

    def add_up(array: AnyArray) -> None:
        kind = nccl.NCCL_FLOAT32 if array.dtype == np.float32 else nccl.NCCL_FLOAT64
        address, stream = array.data.ptr, cuda.get_current_stream().ptr
        communicator.allReduce(address, address, array.size, kind, nccl.NCCL_SUM, stream)

    return add_up


@contextmanager
def foreign_stream(address: int) -> Iterator[None]:
    """Within this, another library's stream is the current one, and the call does not wait.

    That library reuses memory in the order of its stream, so its arrays need not be kept.
    """
    if call := _current_call.get():
        call.card.leave_queued()
    token = _current_call.set(call and _CardCall(call.card))
    owner = SimpleNamespace(__cuda_stream__=lambda: (0, address))
    try:
        with _using(cuda.Stream.from_external(owner)):
            yield
    finally:
        _current_call.reset(token)


def cupy_version() -> str:
    return str(cupy.__version__)


def card_count() -> int:
    _refuse_forked_child()
    return int(cuda.runtime.getDeviceCount())


def open_card(index: int | None) -> Card:
    """The card with this index, or CuPy's current one."""
    count = card_count()
    if index is not None and index >= count > 0:
        raise ValueError(f"device must be below {count}, the number of GPUs, got {index}")
    return _card(cuda.runtime.getDevice() if index is None else index)


_card = functools.cache(Card)
