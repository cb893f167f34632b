"""Products that skip the zeros of A. Pixels and one-hot columns are mostly zero."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...aliases import DType
from ..codegen.simd import I1, I64, Cursor, Int, Pointer, Variable, Vector, call
from ..codegen.target import Target
from .microkernel import KernelFrame
from .products import CHAINS, StreamingProducts

BLOCK = 64
"""How many rows of B are taken at a time. They stay in the level-1 cache, and one 64-bit integer
marks those that are needed."""


def pays(density: float, shape: tuple[int, ...], target: Target, dtype: DType) -> bool:
    """Whether skipping zeros clearly beats the dense product, for a W of that shape.

    The constants are measured cycles for each element of A.
    """
    n_out, lanes = shape[0], target.lanes(dtype)
    groups, vectors = -(-n_out // (CHAINS * lanes)), -(-n_out // lanes)
    dense = 0.3 if target.rounds_layer(dtype, *shape) else 0.5
    return 1.25 * groups * (0.9 + 7 * density) < dense * vectors


@dataclass(frozen=True)
class SparseProducts(StreamingProducts):
    """As `OuterProducts`, with one row of C in registers. A has contiguous rows too.

    The columns are whole vectors.
    """

    def iterations(self, target: Target, rows: int, columns: int, depth: int) -> int:
        groups = -(-columns // (CHAINS * target.lanes(self.dtype)))
        return groups * rows * -(-depth // BLOCK) * self.dtype.itemsize

    def emit(self, frame: KernelFrame) -> None:
        (C, A, B, addend), prefetch_next = self._operands(frame, 4)
        builder, kind, columns, size = frame.builder, frame.kind(), frame.columns(), frame.itemsize
        with columns.strides(CHAINS * frame.lanes, partial=True) as j:
            # Find this group of vectors in C and in B's panels. At the edge, the last repeats.
            places = [
                (j + v * frame.lanes).at_most(columns.stop - frame.lanes) for v in range(CHAINS)
            ]
            within = [place.remainder(frame.target.panel(self.dtype)) for place in places]
            lines = [
                (p - w) * B.column_stride + w * size for p, w in zip(places, within, strict=True)
            ]

            # Start each row of C at its addend, or at zero.
            with frame.rows().strides(1) as i:
                initial = [Variable(frame.zero()) for _ in places]
                with builder.if_then(frame.add.compare("!=", 0)):
                    for place, value in zip(places, initial, strict=True):
                        value.value = (addend.row(i) + place * size).load(kind)
                for place, value in zip(places, initial, strict=True):
                    (C.row(i) + place * size).store(value.value)

            # For a block of B's rows, add to each row of C those that A does not multiply by zero.
            depths = frame.depths()
            with depths.strides(BLOCK, partial=True) as first, frame.rows().strides(1) as i:
                for _ in range(size):  # As many cache lines as a block of A has.
                    prefetch_next()
                factors = A.row(i) + first * size
                needed = _nonzero(frame, factors, Cursor(first, depths.stop))
                with builder.if_then(needed.compare("!=", 0)):
                    cells = [C.row(i) + place * size for place in places]
                    sums = [Variable(cell.load(kind)) for cell in cells]
                    with _each_set_bit(needed) as k:
                        a, row = (factors + k * size).broadcast(kind), B.row(first + k)
                        _accumulate(sums, a, [row + line for line in lines])
                    for cell, total in zip(cells, sums, strict=True):
                        cell.store(total.value)


def _accumulate(sums: list[Variable[Vector]], factor: Vector, vectors: list[Pointer]) -> None:
    for total, vector in zip(sums, vectors, strict=True):
        total.value = factor.multiply_add(vector.load(factor.raw.type), total.value)


@contextmanager
def _each_set_bit(bits: Int) -> Iterator[Int]:
    """Loop over the places of the bits that are set, from the lowest. There must be one."""
    builder, left = bits.builder, Variable(bits)
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    yield Int(builder, call(builder, "llvm.cttz.i64", I64, left.value.raw, I1(1)))
    left.value = Int(builder, builder.and_(left.value.raw, (left.value - 1).raw))
    builder.cbranch(left.value.compare("!=", 0), body, after)
    builder.position_at_end(after)


def _nonzero(frame: KernelFrame, start: Pointer, depths: Cursor) -> Int:
    """A bit for each element of the block, which is set unless the element is zero."""
    builder, bits = frame.builder, Variable(Int(frame.builder, I64(0)))
    with builder.if_else((depths.position + BLOCK).compare("<=", depths.stop)) as branches:
        for branch, whole in zip(branches, (True, False), strict=True):
            with branch:
                x = start.load(frame.kind(BLOCK), None if whole else depths.mask(BLOCK))
                flags = builder.fcmp_unordered("!=", x.raw, x.lift(0))
                bits.value = Int(builder, builder.bitcast(flags, I64))
    return bits.value
