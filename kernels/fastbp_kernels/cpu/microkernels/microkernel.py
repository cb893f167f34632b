"""The calling convention that every microkernel shares.

    total = kernel(operands, bases, constants, top, bottom, left, right, depth, add)

An operand is four integers: a region, an offset from that region's entry in `bases`, and the
strides of a row and a column. The kernel works on the rows from `top` up to `bottom`, and the
columns from `left` up to `right`. Sizes and a formula's `constants` arrive at run time, so one
kernel serves every shape and every value.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from llvmlite import ir

from ...aliases import DType
from ...formulas.tracing import Expression
from ..codegen.simd import I64, POINTER, Cursor, Int, Pointer, Raw, Vector, scalar_type
from ..codegen.target import Target

SYMBOL = "kernel"
SIGNATURE = ir.FunctionType(ir.DoubleType(), [*[POINTER] * 3, *[I64] * 6])


class NamedFormula(NamedTuple):
    """A kernel's formula, with what a listing calls its inputs and outputs."""

    expression: Expression
    inputs: list[str]
    outputs: list[str]


class Operand(NamedTuple):
    """A matrix inside a kernel: where its first element is, and its strides in bytes."""

    start: Pointer
    row_stride: Int
    column_stride: Int

    def row(self, i: Int) -> Pointer:
        return self.start + i * self.row_stride

    def at(self, i: Int, j: Int) -> Pointer:
        return self.row(i) + j * self.column_stride


class KernelFrame:
    """A microkernel that is being emitted: its arguments, and the vectors that it works in."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.target, self.dtype = target, dtype
        self.lanes, self.itemsize = target.lanes(dtype), dtype.itemsize
        self.module = ir.Module()
        function = ir.Function(self.module, SIGNATURE, SYMBOL)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        operands, bases, constants, *integers = function.args
        constants.add_attribute("noalias")  # So that their loads can move out of loops.
        self._operands, self._bases, self.constants = (
            Pointer(self.builder, pointer) for pointer in (operands, bases, constants)
        )
        self._top, self._bottom, self._left, self._right, self.depth, self.add = (
            Int(self.builder, integer) for integer in integers
        )

    def operands(self, count: int) -> Iterator[Operand]:
        for i in range(count):
            region, offset, *strides = (
                (self._operands + 8 * (4 * i + f)).integer() for f in range(4)
            )
            base = Pointer(self.builder, (self._bases + region * 8).scalar(POINTER))
            yield Operand(base + offset, *strides)

    def rows(self) -> Cursor:
        return Cursor(self._top, self._bottom)

    def columns(self) -> Cursor:
        return Cursor(self._left, self._right)

    def depths(self) -> Cursor:
        return Cursor(Int(self.builder, I64(0)), self.depth)

    def kind(self, lanes: int | None = None, dtype: DType | None = None) -> Raw:
        element = scalar_type(self.dtype if dtype is None else dtype)
        return ir.VectorType(element, lanes or self.lanes)

    def zero(self, lanes: int | None = None, dtype: DType | None = None) -> Vector:
        return Vector(self.builder, self.kind(lanes, dtype)(None))


@dataclass(frozen=True)
class Microkernel:
    """Its fields are all that the kernel's code depends on, so its repr is its key in the cache."""

    dtype: DType
    auto_vectorise: ClassVar[bool] = False
    """A kernel is emitted already vectorised and unrolled."""

    def emit(self, frame: KernelFrame) -> Vector | None:
        """Emit the body. The lanes of the result, if there is one, add up to the total."""
        raise NotImplementedError

    def roles(self) -> list[str]:
        """The operands' names in a listing. Any operands beyond these are given numbers."""
        return []

    def formula(self) -> NamedFormula | None:
        """The formula that it applies, if it has one."""
        return None

    def without_constants(self) -> tuple[Self, list[float]]:
        """This kernel with its formula's constants taken out, and those constants, for run time."""
        return self, []

    def source(self, target: Target) -> tuple[str, str]:
        """LLVM IR, and the name of its entry point."""
        frame = KernelFrame(target, self.dtype)
        total, builder = self.emit(frame), frame.builder
        if total is None:
            builder.ret(ir.DoubleType()(0))
        else:
            first = builder.extract_element(total.fold(Vector.__add__).raw, I64(0))
            builder.ret(builder.fpext(first, ir.DoubleType()))
        return str(frame.module), SYMBOL
