"""A network as a function of one row, which Python and Numba's compiled code can both call.

Importing this imports Numba. To Numba, a function is the addresses of its kernel and its weights,
and its type has only sizes and dtypes. So code that takes one as an argument serves any weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.errors import TypingError

from ..aliases import Array, DType
from ..forks import uninterrupted
from ..one_row import Member
from .codegen import compiler
from .codegen.one_row import CACHE_LINE, RowKernel, Signature, row_kernel
from .codegen.simd import Raw
from .codegen.target import host

MOST_STACK_BYTES = 1 << 16
"""A thread's whole stack may be only twice this, so a larger scratch goes on the heap."""

_compiled_in: set["Function"] = set()
"""Those that compiled code reads as globals. Numba never unloads code, so they must stay too."""


class Function:
    """A network's weights as they were, in a function of one row. `to_function` makes it.

    `f(x)` gives a new array. `f(x, out)` fills `out` and returns it.
    """

    def __init__(self, kernel: RowKernel, weights: Any) -> None:
        self._kernel = kernel
        self._n_in, _, self._shape, self._dtype, _ = kernel.signature
        memory = np.empty(len(weights) + CACHE_LINE, np.uint8)
        self._weights = memory[-memory.ctypes.data % CACHE_LINE :][: len(weights)]
        self._weights[:] = weights
        self._addresses = compiler.address(kernel, host()), self._weights.ctypes.data
        # Numba looks for an attribute of this name when it needs an object's type.
        self._numba_type_ = FunctionType(kernel.signature)
        self._callers: dict[DType, Callable[..., None]] = {}

    @classmethod
    def of(cls, members: Sequence[Member], jacobian: bool) -> "Function":
        return cls(*row_kernel(members, jacobian, host()))

    def __call__(self, x: Any, out: Array | None = None) -> Array:
        if type(x) is not np.ndarray or x.ndim != 1 or not (call := self._callers.get(x.dtype)):
            x = _as_row(x)
            call = self._callers[x.dtype] = _caller(self._numba_type_, x.dtype)
        # Compiled code checks these too, but Numba never frees the arguments of a call that raises.
        if len(x) != self._n_in:
            raise ValueError(f"x must have length {self._n_in}, got {len(x)}")
        if out is None:
            out = np.empty(self._shape, self._dtype)
        elif type(out) is not np.ndarray or out.dtype != self._dtype or not out.flags.writeable:
            raise TypeError(
                f"out must be a writeable NumPy array of {self._dtype}, got {out!r:.60}"
            )
        elif out.shape != self._shape:
            raise ValueError(f"out must have shape {self._shape}, got {out.shape}")
        elif not out.flags.c_contiguous:
            raise ValueError(f"out must be C-contiguous, got strides {out.strides}")
        call(self, x, out)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kernel, self._weights)

    def __repr__(self) -> str:
        return f"<{self._numba_type_}>"


def _as_row(x: Any) -> Array:
    """Other containers are refused, since their masks or labels would be lost."""
    row = np.asarray(x) if type(x) in (np.ndarray, np.memmap, list, tuple) else None
    if row is None or row.dtype.kind not in "biuf":
        hint = ": for solve_ivp, pass lambda t, y: f(y)" if np.isscalar(x) else ""
        raise TypeError(f"x must be a NumPy array or a list of real numbers, got {x!r:.60}{hint}")
    if row.ndim != 1:
        raise ValueError(f"x must be one row, with one axis, got shape {row.shape}")
    return row if row.dtype == np.float32 else row.astype(np.float64, copy=False)


@functools.cache
def _caller(kind: "FunctionType", x_dtype: DType) -> Any:
    """Compiled code for Python to call. It trusts its arguments' types, to save looking them up."""

    def call(function: Function, x: Array, out: Array) -> None:
        function(x, out)

    x = types.Array(numba.from_dtype(x_dtype), 1, "A", readonly=True, aligned=False)
    out = types.Array(numba.from_dtype(kind.signature.dtype), len(kind.signature.shape), "A")
    with uninterrupted():
        return numba.njit(call).compile((kind, x, out))


class FunctionType(types.Type):  # type: ignore[misc]
    """Users' cached code is found by this type's name: rename it if the way of calling changes."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        super().__init__("fastbp function from {} {} to {} {}, in {} bytes".format(*signature))


@extending.register_model(FunctionType)
class _FunctionModel(extending.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Raw, kind: FunctionType) -> None:
        # `owner` counts references, so a jitclass or a typed list keeps the Python object alive.
        owner = types.MemInfoPointer(types.voidptr)
        members = [("kernel", types.voidptr), ("weights", types.voidptr), ("owner", owner)]
        super().__init__(manager, kind, members)


@extending.unbox(FunctionType)  # type: ignore[untyped-decorator]
def _from_argument(kind: FunctionType, function: Raw, c: Raw) -> Raw:
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    addresses = c.pyapi.object_getattr_string(function, "_addresses")
    value.kernel, value.weights = (
        c.pyapi.long_as_voidptr(c.pyapi.tuple_getitem(addresses, i)) for i in range(2)
    )
    c.pyapi.decref(addresses)
    value.owner = c.pyapi.nrt_meminfo_new_from_pyobject(value.weights, function)
    return extending.NativeValue(value._getvalue())


@imputils.lower_constant(FunctionType)  # type: ignore[untyped-decorator]
def _from_global(context: Raw, builder: Raw, kind: FunctionType, function: Function) -> Raw:
    """Numba warns that it cannot cache code with a dynamic address, so none is ever stale."""
    _compiled_in.add(function)
    value = cgutils.create_struct_proxy(kind)(context, builder)
    value.kernel, value.weights = (
        context.add_dynamic_addr(builder, address, info="fastbp") for address in function._addresses
    )
    return value._getvalue()


@extending.overload_method(FunctionType, "__call__")
def _call(function, x, out=None):  # type: ignore[no-untyped-def]
    # Numba requires the same signature here and in `call`, annotations included.
    n_in, x_dtype, shape, dtype, scratch_bytes = function.signature
    real = types.Float, types.Integer, types.Boolean
    if not (isinstance(x, types.Array) and x.ndim == 1 and isinstance(x.dtype, real)):
        raise TypingError(f"x must be an array of real numbers with one axis, got {x}")
    allocates = out is None or isinstance(out, types.NoneType | types.Omitted)
    wanted = numba.from_dtype(dtype), len(shape), True
    if not (
        allocates or (isinstance(out, types.Array) and (out.dtype, out.ndim, out.mutable) == wanted)
    ):
        raise TypingError(f"out must be a writeable array of {dtype} and shape {shape}, got {out}")
    length, on_heap = math.ceil(scratch_bytes / x_dtype.itemsize), scratch_bytes > MOST_STACK_BYTES
    bad_x, bad_out = f"x must have length {n_in}", f"out must be C-contiguous, of shape {shape}"

    def call(function, x, out=None):  # type: ignore[no-untyped-def]
        result = np.empty(shape, dtype) if allocates else out
        if len(x) != n_in:
            raise ValueError(bad_x)
        if result.shape != shape or not result.flags.c_contiguous:
            raise ValueError(bad_out)
        if on_heap:
            scratch = np.empty(length, x_dtype)
        else:
            scratch = numba.carray(_on_stack(scratch_bytes), length, x_dtype)
        # This copy converts x from any dtype and stride, and lets `out` be x itself.
        for i in range(n_in):
            scratch[i] = x[i]
        _run(function, scratch, result)
        return result

    return call


@extending.lower_builtin(FunctionType, FunctionType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _lower_call(context: Raw, builder: Raw, signature: Raw, arguments: Raw) -> Raw:
    """Numba types `f(x)` by the method `__call__`, but looks for its code under f's own type."""
    method = context.typing_context.resolve_getattr(signature.args[0], "__call__")
    return context.get_function(method, signature)(builder, arguments)


@extending.intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _on_stack(typing_context: Raw, size: Raw) -> Raw:
    def emit(context: Raw, builder: Raw, signature: Raw, arguments: Raw) -> Raw:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.IntType(8), size.literal_value)
        memory.align = CACHE_LINE
        return memory

    return types.voidptr(size), emit


@extending.intrinsic  # type: ignore[untyped-decorator]
def _run(typing_context: Raw, function: Raw, scratch: Raw, out: Raw) -> Raw:
    def emit(context: Raw, builder: Raw, signature: Raw, arguments: Raw) -> Raw:
        own, first, last = (
            cgutils.create_struct_proxy(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        pointers = [first.data, own.weights, last.data]
        kind = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.bitcast(own.kernel, kind.as_pointer()), pointers)

    return types.void(function, scratch, out), emit
