"""One row's loops as LLVM IR, for the function `kernel(scratch, weights, out)`.

The caller puts x at the start of `scratch`. Nothing is padded but the packed matrices: a load or
a store at the end of a buffer has just the lanes that are left.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from llvmlite import ir

from ...aliases import Array, DType
from ...formulas.tracing import Expression, Instruction
from ...one_row import SHORTEST_CHAIN, Buffer, Member, RowOperations, power_of_two
from .expressions import with_sigmoids
from .simd import I64, POINTER, Cursor, Int, Pointer, Raw, Variable, Vector, scalar_type
from .target import Target
from .vector_math import FUNCTIONS

CACHE_LINE = 64

ACCUMULATORS = 8
"""Two FMA units with a latency of four cycles need this many independent sums to stay busy."""

INTEGER_INSTRUCTIONS = {"add": "add", "multiply": "mul", "mod": "urem", "xor": "xor"}


class Signature(NamedTuple):
    """What a kernel's caller has to know."""

    n_in: int
    x_dtype: DType
    shape: tuple[int, ...]
    dtype: DType
    scratch_bytes: int


@dataclass(frozen=True, repr=False)
class RowKernel:
    """Its vectors suit one CPU, but it is right on any."""

    text: str
    signature: Signature
    auto_vectorise: ClassVar[bool] = False

    def source(self, target: Target) -> tuple[str, str]:
        return self.text, "kernel"

    def __repr__(self) -> str:
        return f"RowKernel({hashlib.sha256(self.text.encode()).hexdigest()})"


class Region(NamedTuple):
    """An array, as the kernel's argument that points to its memory, and an offset in bytes."""

    base: Pointer
    offset: int


def row_kernel(
    members: Sequence[Member], jacobian: bool, target: Target
) -> tuple[RowKernel, bytearray]:
    """The kernel, and its packed weights."""
    code, plan = VectorOperations(members, target), members[0].plan
    code.emit(Region(code.scratch, 0), Region(code.out, 0), jacobian)
    code.builder.ret_void()
    shape = (plan.n_out, plan.n_in) if jacobian else (plan.n_out,)
    # The loader cannot link to the C library, so LLVM must not turn a loop into memcpy or memset.
    text = str(code.builder.module).replace("nounwind", 'nounwind "no-builtins"')
    signature = Signature(plan.n_in, plan.row_dtype, shape, plan.dtype, code.used)
    return RowKernel(text, signature), code.data


class VectorOperations(RowOperations):
    def __init__(self, members: Sequence[Member], target: Target) -> None:
        super().__init__(members)
        self.lanes = target.lanes(self.dtype)
        self.panel = ACCUMULATORS * self.lanes
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER] * 3), "kernel")
        function.attributes.add("nounwind")
        for argument in function.args:
            argument.add_attribute("noalias")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.scratch, self.weights, self.out = (Pointer(self.builder, p) for p in function.args)
        self.zero = Vector(self.builder, ir.VectorType(scalar_type(self.dtype), self.lanes)(None))
        self.used, self.data = self.plan.n_in * self.plan.row_dtype.itemsize, bytearray()

    def declare(self, width: int) -> Region:
        size = width * self.dtype.itemsize
        start = self.used + -self.used % min(CACHE_LINE, power_of_two(size))
        self.used = start + size
        return Region(self.scratch, start)

    def define(self, values: Array) -> Region:
        self.data += bytes(-len(self.data) % CACHE_LINE)
        region = Region(self.weights, len(self.data))
        self.data += values.data
        return region

    def loop(self, count: int) -> AbstractContextManager[Int]:
        return Cursor(Int(self.builder, I64(0)), Int(self.builder, I64(count))).strides(1)

    def load(self, buffer: Buffer, count: int) -> Vector:
        x = self._address(buffer).load(ir.VectorType(scalar_type(buffer.dtype), count))
        x = _converted(x, self.dtype)
        return x if count == self.lanes else x.shuffle(x, [i % count for i in range(self.lanes)])

    def store(self, buffer: Buffer, value: Vector, count: int) -> None:
        kept = _converted(value, buffer.dtype)
        if count == 1:  # LLVM 22 can abort on a shuffle that gives one lane.
            kept = kept.like(self.builder.extract_element(kept.raw, I64(0)))
        elif count < self.lanes:
            kept = kept.shuffle(kept, range(count))
        self._address(buffer).store(kept)

    def apply(
        self, expression: Expression, operands: Sequence[Buffer], width: int, summed: bool = False
    ) -> Sequence[Buffer]:
        return super().apply(with_sigmoids(expression), operands, width)

    @np.errstate(over="ignore")
    def instruction(self, instruction: Instruction, operands: list[Vector]) -> Vector:
        if instruction.op == "constant":
            return self.zero.constant(self.dtype.type(instruction.value))
        return FUNCTIONS[instruction.op](*operands)

    def reduction(self, op: str, terms: Iterable[tuple[Vector, int]]) -> Vector:
        combine = FUNCTIONS["add" if op == "sum" else "maximum"]
        neutral = self.zero.constant(0 if op == "sum" else -math.inf)
        total = Variable(neutral)
        for term, count in terms:
            lanes = [i if i < count else self.lanes for i in range(self.lanes)]
            total.value = combine(total.value, term.shuffle(neutral, lanes))
        return total.value.fold(combine)

    def scalar(self, op: str, operands: list[Vector], dtype: type) -> Vector:
        x, raws = operands[0], [operand.raw for operand in operands]
        if op == "floor":
            # SSE2 has no instruction for it. This is right from 0 to 2⁵², as lookups need.
            nearest = x + 2.0**52 - 2.0**52
            return nearest.replace(nearest > x, nearest - 1)
        if op == "and":
            return x.like(self.builder.and_(*raws))
        if op == "to_integers":
            return x.like(self.builder.fptosi(x.raw, ir.VectorType(I64, 1)))
        if dtype is np.int64 and op in INTEGER_INSTRUCTIONS:
            return x.like(getattr(self.builder, INTEGER_INSTRUCTIONS[op])(*raws))
        return FUNCTIONS[op](*operands)

    def scalar_constant(self, value: Array, dtype: type) -> Vector:
        return Vector(self.builder, ir.VectorType(scalar_type(value.dtype), 1)([value.item()]))

    def load_scalar(self, buffer: Buffer) -> Vector:
        x = self._address(buffer).load(ir.VectorType(scalar_type(buffer.dtype), 1))
        return _converted(x, np.dtype(np.float64))

    def packed(self, panels: Array) -> Array:
        *leading, depth, width = panels.shape
        group = self._group(depth, width)
        padding = [(0, 0)] * (panels.ndim - 1) + [(0, -width % (self.lanes // group))]
        return np.pad(panels, padding).reshape(*leading, depth // group, group, -1).swapaxes(-1, -2)

    def multiply(self, A: Buffer, W: Buffer, b: Buffer | None, Z: Buffer) -> None:
        """Each step broadcasts a group of A's numbers, and adds their products to every output."""
        lanes, group = self.lanes, self._group(A.width, Z.width)
        steps, starts = A.width // group, range(0, Z.width * group, lanes)
        count = max(1, min(-(-ACCUMULATORS // len(starts)), steps // SHORTEST_CHAIN))
        chains = [[Variable(self.zero) for _ in starts] for _ in range(count)]

        def step_each(chains: list[list[Variable[Vector]]], first: Int | int) -> None:
            for k, sums in enumerate(chains):
                a = self.load(A.at(first + k, group), group)
                row = W.at(first + k, len(starts) * lanes)
                for start, total in zip(starts, sums, strict=True):
                    total.value = a.multiply_add(self.load(row.at(start), lanes), total.value)

        with self.loop(steps // count) as i:
            step_each(chains, i * count)
        step_each(chains[: steps % count], steps - steps % count)
        for start, parts in zip(starts, zip(*chains, strict=True), strict=True):
            z, size = _pairwise_sum([part.value for part in parts]), min(lanes, Z.width - start)
            for _ in range(group.bit_length() - 1):
                z = z.shuffle(z, range(0, 2 * lanes, 2)) + z.shuffle(z, range(1, 2 * lanes, 2))
            self.store(Z.at(start), z if b is None else z + self.load(b.at(start), size), size)

    def _group(self, depth: int, width: int) -> int:
        """How many inputs a vector takes at once. Several fill it where the outputs are too few."""
        return math.gcd(depth, max(1, self.lanes // power_of_two(width)))

    def _address(self, buffer: Buffer) -> Pointer:
        (base, offset), size = buffer.array, buffer.dtype.itemsize
        pointer: Pointer = base + (offset + buffer.start * size)
        for index, factor in buffer.indices:
            if isinstance(index, Vector):
                index = Int(self.builder, self.builder.extract_element(index.raw, I64(0)))
            pointer += index * (factor * size)
        return pointer


def _converted(x: Vector, dtype: DType) -> Vector:
    # llvmlite emits nothing for a conversion to the same type.
    convert: Raw = x.builder.fpext if dtype.itemsize == 8 else x.builder.fptrunc
    return x.like(convert(x.raw, ir.VectorType(scalar_type(dtype), x.lanes)))


def _pairwise_sum(terms: list[Vector]) -> Vector:
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:]) if half else terms[0]
