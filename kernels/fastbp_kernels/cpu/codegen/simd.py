"""Integers, pointers and vectors whose operators emit LLVM instructions.

Vectors may have any number of lanes: LLVM splits those wider than a register, and interleaves
the pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from llvmlite import ir

from ...aliases import DType

Raw: TypeAlias = Any
"""An llvmlite value or type."""

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()


def scalar_type(dtype: DType) -> Raw:
    if dtype.kind == "f":
        return {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    return ir.IntType(8 * dtype.itemsize)


def call(builder: Raw, name: str, result: Raw, *arguments: Raw) -> Raw:
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def suffix(vector_type: Raw) -> str:
    """How LLVM spells the type in the names of its intrinsics."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def splat(builder: Raw, scalar: Raw, lanes: int) -> Raw:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


@dataclass(frozen=True, eq=False)
class Int:
    builder: Raw
    raw: Raw

    def lift(self, other: Int | int) -> Raw:
        return other.raw if isinstance(other, Int) else I64(other)

    def __add__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.add(self.raw, self.lift(other)))

    def __sub__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.sub(self.raw, self.lift(other)))

    def __mul__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.mul(self.raw, self.lift(other)))

    def remainder(self, divisor: int) -> Int:
        return Int(self.builder, self.builder.urem(self.raw, I64(divisor)))

    def compare(self, relation: str, other: Int | int) -> Raw:
        return self.builder.icmp_signed(relation, self.raw, self.lift(other))

    def at_most(self, other: Int | int) -> Int:
        lesser = self.builder.select(self.compare("<", other), self.raw, self.lift(other))
        return Int(self.builder, lesser)


@dataclass(frozen=True, eq=False)
class Vector:
    builder: Raw
    raw: Raw

    @property
    def lanes(self) -> int:
        return int(self.raw.type.count)

    @property
    def bits(self) -> int:
        return 32 if isinstance(self.raw.type.element, ir.FloatType) else 64

    def like(self, raw: Raw) -> Vector:
        return Vector(self.builder, raw)

    def lift(self, other: Vector | float) -> Raw:
        if isinstance(other, Vector):
            return other.raw
        return self.raw.type([float(other)] * self.lanes)

    def _arithmetic(self, name: str, x: Vector | float, y: Vector | float) -> Vector:
        # `contract` allows FMAs and nothing else: NaN, infinity and the order of sums all hold.
        emit = getattr(self.builder, name)
        return self.like(emit(self.lift(x), self.lift(y), flags=("contract",)))

    def __add__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fadd", self, other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fsub", self, other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fmul", self, other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._arithmetic("fdiv", self, other)

    def __neg__(self) -> Vector:
        return self.like(self.builder.fneg(self.raw))

    def compare(self, relation: str, other: Vector | float) -> Vector:
        return self.like(self.builder.fcmp_ordered(relation, self.raw, self.lift(other)))

    def __lt__(self, other: Vector | float) -> Vector:
        return self.compare("<", other)

    def __gt__(self, other: Vector | float) -> Vector:
        return self.compare(">", other)

    def intrinsic(self, name: str, *others: Vector | float) -> Vector:
        kind, arguments = self.raw.type, map(self.lift, (self, *others))
        return self.like(call(self.builder, f"llvm.{name}.{suffix(kind)}", kind, *arguments))

    def multiply_add(self, factor: Vector | float, addend: Vector | float) -> Vector:
        # `llvm.fma` would become a library call on a CPU with no FMA.
        return self.intrinsic("fmuladd", factor, addend)

    def replace(self, condition: Vector, other: Vector | float) -> Vector:
        """`other` in the lanes where `condition` holds, and this vector in the rest."""
        return self.like(self.builder.select(condition.raw, self.lift(other), self.raw))

    def at_least(self, other: Vector | float) -> Vector:
        """The larger in each lane. A NaN in `self` stays NaN, as it does in `at_most`."""
        return self.replace(self < other, other)

    def at_most(self, other: Vector | float) -> Vector:
        return self.replace(self > other, other)

    def as_integers(self) -> Raw:
        return self.builder.bitcast(self.raw, ir.VectorType(ir.IntType(self.bits), self.lanes))

    def from_integers(self, raw: Raw) -> Vector:
        return self.like(self.builder.bitcast(raw, self.raw.type))

    def bits_shifted_left(self, count: int) -> Vector:
        integers = self.as_integers()
        return self.from_integers(self.builder.shl(integers, integers.type([count] * self.lanes)))

    def bitwise_or(self, other: Vector) -> Vector:
        return self.from_integers(self.builder.or_(self.as_integers(), other.as_integers()))

    def constant(self, value: float) -> Vector:
        return self.like(self.lift(value))

    def shuffle(self, other: Vector, indices: Sequence[int]) -> Vector:
        selection = ir.VectorType(I32, len(indices))(list(indices))
        return self.like(self.builder.shuffle_vector(self.raw, other.raw, selection))

    def split(self, count: int) -> list[Vector]:
        """The vector cut into `count` equal parts."""
        size = self.lanes // count
        return [self.shuffle(self, range(i * size, (i + 1) * size)) for i in range(count)]

    def fold(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """All lanes combined, in every lane."""
        result, span = self, self.lanes
        while span := span // 2:
            result = combine(result, result.shuffle(result, [i ^ span for i in range(self.lanes)]))
        return result


def joined(parts: Sequence[Vector]) -> Vector:
    """The parts as one long vector. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(high, range(2 * low.lanes))


def butterfly(x: Vector, y: Vector, span: int) -> tuple[Vector, Vector]:
    """Swap the odd runs of `span` lanes in x with the even runs in y."""
    n = x.lanes
    low = [n + i - span if i & span else i for i in range(n)]
    high = [n + i if i & span else i + span for i in range(n)]
    return x.shuffle(y, low), x.shuffle(y, high)


def transposed(square: Sequence[Vector]) -> list[Vector]:
    """Transpose a square of vectors. With more lanes than vectors, transpose each square block."""
    rows, span = list(square), len(square)
    while span := span // 2:
        for i in range(len(rows)):
            if not i & span:
                rows[i], rows[i + span] = butterfly(rows[i], rows[i + span], span)
    return rows


def lane_sums(square: Sequence[Vector]) -> Vector:
    """Lane i is the sum of the lanes of `square[i]`: a transposition that adds as it goes."""
    rows = list(square)
    while span := len(rows) // 2:
        pairs = (butterfly(rows[i], rows[i + span], span) for i in range(span))
        rows = [low + high for low, high in pairs]
    return narrowed(rows[0], len(square))


def folded_rows(rows: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Reduce each row across its lanes. Lane k of the result is that of `rows[k % len(rows)]`.

    The lanes are combined in the same order for any number of rows, so the bits are the same.
    """
    span, lanes = 1, rows[0].lanes
    while span < lanes:
        # Each level merges two rows into one vector. Once one is left, it is merged with itself.
        pairs = zip(rows[::2], rows[1::2] or rows, strict=True)
        rows, span = [combine(*butterfly(x, y, span)) for x, y in pairs], 2 * span
    return rows[0]


def narrowed(x: Vector, lanes: int) -> Vector:
    """The sum of x's runs of `lanes` lanes."""
    while x.lanes > lanes:
        low, high = x.split(2)
        x = low + high
    return x


@dataclass(frozen=True, eq=False)
class Pointer:
    """Offsets are in bytes, and nothing is assumed about alignment."""

    builder: Raw
    raw: Raw

    def __add__(self, offset: Int | int) -> Pointer:
        step = offset.raw if isinstance(offset, Int) else I64(offset)
        return Pointer(self.builder, self.builder.gep(self.raw, [step], source_etype=I8))

    def scalar(self, kind: Raw) -> Raw:
        return self.builder.load(self.raw, typ=kind, align=1)

    def integer(self) -> Int:
        return Int(self.builder, self.scalar(I64))

    def broadcast(self, kind: Raw) -> Vector:
        return Vector(self.builder, splat(self.builder, self.scalar(kind.element), kind.count))

    def load(self, kind: Raw, mask: Vector | None = None) -> Vector:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        if mask is None:
            return Vector(self.builder, self.scalar(kind))
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        raw = call(self.builder, name, kind, self.raw, I32(1), mask.raw, kind(None))
        return Vector(self.builder, raw)

    def store(self, value: Vector, mask: Vector | None = None) -> None:
        if mask is None:
            self.builder.store(value.raw, self.raw, align=1)
        else:
            name = f"llvm.masked.store.{suffix(value.raw.type)}.p0"
            call(self.builder, name, ir.VoidType(), value.raw, self.raw, I32(1), mask.raw)

    def prefetch(self) -> None:
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.raw, I32(0), I32(3), I32(1))


V = TypeVar("V", Vector, Pointer, Int)


class Variable(Generic[V]):
    """A value that changes from one iteration to the next. LLVM keeps it in a register."""

    def __init__(self, initial: V) -> None:
        self.builder = initial.builder
        self._wrap: type[V] = type(initial)
        with self.builder.goto_entry_block():
            self.slot = self.builder.alloca(initial.raw.type)
        # llvmlite before 0.46 would call a pointer to a pointer `ptr*`, which LLVM refuses.
        self.slot.type = POINTER
        self.value = initial

    @property
    def value(self) -> V:
        return self._wrap(self.builder, self.builder.load(self.slot))

    @value.setter
    def value(self, new: V) -> None:
        self.builder.store(new.raw, self.slot)


@dataclass(eq=False)
class Cursor:
    """A position that successive loops advance towards `stop`, each in strides of its own."""

    position: Int
    stop: Int

    @contextmanager
    def strides(self, size: int, partial: bool = False) -> Iterator[Int]:
        """Emit a loop that runs while a whole stride is left, or with `partial` any part."""
        builder = self.stop.builder
        before, limit = builder.block, self.stop - (1 if partial else size)
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = Int(builder, builder.phi(I64))
        index.raw.add_incoming(self.position.raw, before)
        builder.cbranch(index.compare("<=", limit), body, after)
        builder.position_at_end(body)
        yield index
        index.raw.add_incoming(builder.add(index.raw, I64(size), flags=("nsw",)), builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        self.position = index

    def vectors(self, *widths: int) -> Iterator[tuple[Int, int, Vector | None]]:
        """Cover the rest with vectors of each width in turn, and then a masked one.

        The caller's loop body is emitted once for each: it gets (position, lanes, mask).
        """
        for lanes in widths:
            with self.strides(lanes) as index:
                yield index, lanes, None
        builder, lanes = self.stop.builder, widths[-1]
        with builder.if_then(self.position.compare("<", self.stop)):
            yield self.position, lanes, self.mask(lanes)

    def mask(self, lanes: int) -> Vector:
        """Which lanes of a vector at this position come before `stop`."""
        builder = self.stop.builder
        left = splat(builder, builder.trunc((self.stop - self.position).raw, I32), lanes)
        return Vector(builder, builder.icmp_signed("<", left.type(list(range(lanes))), left))
