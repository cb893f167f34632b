"""What the driver needs and Numba lacks: raw addresses, atomics and the floating-point mode."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from llvmlite import ir
from numba import from_dtype, types

from ..codegen.simd import I8, I32, I64, POINTER, Raw, call
from ..codegen.target import host
from ..microkernels import microkernel
from . import tables
from .lowering import define

R = TypeVar("R", bound=NamedTuple)

FLUSH_TO_ZERO = 0x8000
"""The bit in x86's MXCSR register."""


def _primitive(result: Raw) -> Callable[[Callable[..., Raw]], Any]:
    """Let compiled code call `emit(builder, *integers)`, with the integers as its arguments."""

    def signature(*argument_types: Raw) -> Raw:
        return result(*[types.int64] * len(argument_types))

    def decorate(emit: Callable[..., Raw]) -> Any:
        def emit_call(builder: Raw, argument_types: Raw, values: Sequence[Raw]) -> Raw:
            return emit(builder, *values)

        define(emit, signature, emit_call)
        return emit

    return decorate


def _reader(record: type[R]) -> Callable[[int, int], R]:
    """A function of a table's address and an index, which gives a view of that record."""
    dtype = tables.layout(record)

    @_primitive(from_dtype(dtype))
    def record_at(builder: Raw, address: Raw, index: Raw) -> Raw:
        address = builder.add(address, builder.mul(index, I64(dtype.itemsize)))
        return builder.inttoptr(address, ir.ArrayType(I8, dtype.itemsize).as_pointer())

    return cast(Callable[[int, int], R], record_at)


header_at = _reader(tables.Header)
job_at = _reader(tables.Job)
mailbox_at = _reader(tables.Mailbox)
region_at = _reader(tables.Region)
step_at = _reader(tables.StepRecord)
# Its result is `Any` because the driver assigns to the fields, which a NamedTuple forbids.
partition_at: Callable[[int, int], Any] = _reader(tables.Partition)


@_primitive(types.int64)
def minimum(builder: Raw, x: Raw, y: Raw) -> Raw:
    return builder.select(builder.icmp_signed("<", x, y), x, y)


@_primitive(types.int64)
def maximum(builder: Raw, x: Raw, y: Raw) -> Raw:
    return builder.select(builder.icmp_signed(">", x, y), x, y)


@_primitive(types.CPointer(types.int64))
def integers_at(builder: Raw, address: Raw) -> Raw:
    return builder.inttoptr(address, I64.as_pointer())


@_primitive(types.CPointer(types.int32))
def words_at(builder: Raw, address: Raw) -> Raw:
    return builder.inttoptr(address, I32.as_pointer())


@_primitive(types.CPointer(types.float64))
def doubles_at(builder: Raw, address: Raw) -> Raw:
    return builder.inttoptr(address, ir.DoubleType().as_pointer())


@_primitive(types.float64)
def call_entry(builder: Raw, function: Raw, arguments: Raw) -> Raw:
    """Call a `NumbaFunction` by its address."""
    kind = ir.FunctionType(ir.DoubleType(), [I64])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), [arguments])


@_primitive(types.float64)
def call_kernel(
    builder: Raw,
    kernel: Raw,
    operands: Raw,
    bases: Raw,
    constants: Raw,
    top: Raw,
    bottom: Raw,
    left: Raw,
    right: Raw,
    depth: Raw,
    add: Raw,
) -> Raw:
    function = builder.inttoptr(kernel, microkernel.SIGNATURE.as_pointer())
    pointers = [builder.inttoptr(address, POINTER) for address in (operands, bases, constants)]
    return builder.call(function, [*pointers, top, bottom, left, right, depth, add])


@_primitive(types.int32)
def call_function(builder: Raw, function: Raw) -> Raw:
    return builder.call(builder.inttoptr(function, ir.FunctionType(I32, []).as_pointer()), [])


@_primitive(types.int64)
def atomic_add(builder: Raw, address: Raw, amount: Raw) -> Raw:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@_primitive(types.boolean)
def compare_and_swap(builder: Raw, address: Raw, expected: Raw, new: Raw) -> Raw:
    """Returns whether `expected` was there, and so has been replaced."""
    pointer = builder.inttoptr(address, I64.as_pointer())
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "acq_rel", "acquire"), 1)


@_primitive(types.int64)
def atomic_load(builder: Raw, address: Raw) -> Raw:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@_primitive(types.int64)
def pause(builder: Raw) -> Raw:
    """Idle for some 20 ns in a spin loop, which saves power and frees the core's other thread."""
    if host().is_x86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif host().is_arm:
        # Arm's own hint, `yield`, does nothing on most cores, where this barrier does stall.
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))
    return I64(0)


@_primitive(types.int64)
def flush_subnormals(builder: Raw, wanted: Raw) -> Raw:
    """Set this thread's flush-to-zero mode, and return what it was. Only x86 slows without it."""
    if not host().is_x86:
        return I64(0)
    with builder.goto_entry_block():
        slot = builder.alloca(I32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    mode = builder.load(slot)
    flag = builder.mul(builder.trunc(wanted, I32), I32(FLUSH_TO_ZERO))
    builder.store(builder.or_(builder.and_(mode, I32(~FLUSH_TO_ZERO)), flag), slot)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    was_set = builder.icmp_unsigned("!=", builder.and_(mode, I32(FLUSH_TO_ZERO)), I32(0))
    return builder.zext(was_set, I64)
