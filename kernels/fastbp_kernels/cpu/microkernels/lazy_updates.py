"""Updates of a large table that touch only the rows that a batch needs.

Adam, momentum and L2 move a row even in steps that give it no gradient. So a row keeps its last
gradient until it is next needed, and then takes every step that it has missed, in registers. The
arithmetic is that of a sweep at each step, with almost none of the traffic to memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ...formulas.tracing import Expression
from ...formulas.updates import STATE, THETA
from ..codegen.expressions import evaluator
from ..codegen.simd import I64, Cursor, Int, Pointer, Variable, Vector, narrowed
from .copies import CACHE_LINE
from .lookups import Batch, Entries, Shares, integers, up_to
from .microkernel import KernelFrame, Microkernel, Operand

FLOAT64 = np.dtype(np.float64)

BLOCKS_AHEAD = 4
"""How far ahead in its list a thread prefetches."""


class BlockState(NamedTuple):
    """What a thread keeps for its k-th block, and for entry k of its list of blocks to update."""

    stamp: int = 0
    """1 + the step whose gradient the block holds, or 0 if it has had none in this run."""
    listed_block: int = 1
    """The block that entry k of the list names."""
    listed_stamp: int = 2
    """The stamp that this block had when it was listed."""


FIELDS = BlockState()


class LastStepTable:
    """One thread's `BlockState`s, inside a kernel. Each field is an array of its own."""

    def __init__(self, memory: Operand, shares: Shares, thread: Int) -> None:
        self._start, self._stride = memory.row(thread * len(FIELDS)), memory.row_stride
        self.shares, self.thread = shares, thread
        self.listed = Variable(Int(thread.builder, I64(0)))

    def cell(self, field: int, k: Int) -> Pointer:
        return self._start + self._stride * field + k * 8

    def write(self, field: int, k: Int, value: Int) -> None:
        self.thread.builder.store(value.raw, self.cell(field, k).raw)

    def append(self, own_block: Int, stamp: Int) -> None:
        self.write(FIELDS.listed_block, self.listed.value, own_block)
        self.write(FIELDS.listed_stamp, self.listed.value, stamp)
        self.listed.value += 1

    def first_row(self, own_block: Int) -> Int:
        block, builder = own_block * self.shares.threads + self.thread, own_block.builder
        return Int(builder, builder.shl(block.raw, self.shares.shift.raw))

    def elements(self, k: Int) -> Cursor:
        """The elements of the k-th block in the list, counted from the start of the table."""
        shares, builder = self.shares, k.builder
        first = self.first_row(self.cell(FIELDS.listed_block, k).integer())
        stop = (first + Int(builder, builder.shl(I64(1), shares.shift.raw))).at_most(shares.rows)
        return Cursor(first * shares.width, stop * shares.width)


@dataclass(frozen=True)
class LazyUpdate(Microkernel):
    """Brings blocks of a table up to date. The step's column is the number of their thread.

    The total is those blocks' share of the steps' costs.
    """

    update: Expression
    """From the gradient, θ, the state and a step's coefficients to θ, the state and the cost."""
    rests: bool
    """Whether a step changes nothing where the gradient and the state are zero."""
    entries: Entries | None
    """With entries it runs before a batch: it takes the blocks that the batch uses through all
    earlier steps, and zeroes their gradient. With None it updates all blocks at the end."""

    def roles(self) -> list[str]:
        state = [f"state {i}" for i in range(self._vector_count - STATE)]
        own = ["coefficients", "last_steps", "batch", "shares", "gradient", "theta", *state]
        return own + (self.entries.roles() if self.entries else [])

    @property
    def _vector_count(self) -> int:
        return len(self.update.outputs)

    def emit(self, frame: KernelFrame) -> Vector:
        coefficients, memory, batch_operand, shares_operand, *others = frame.operands(
            len(self.roles())
        )
        vectors, X = others[: self._vector_count], others[self._vector_count :]
        batch, shares = Batch(*integers(batch_operand, 3)), Shares(*integers(shares_operand, 4))
        last_steps = LastStepTable(memory, shares, frame.columns().position)
        if self.entries:
            _list_used(frame, last_steps, batch, self.entries, X)
        else:
            _list_all(frame, last_steps, batch)

        # The operand is at this batch's row of coefficients.
        first_step = coefficients.start + coefficients.row_stride * batch.number * -1
        coefficients = coefficients._replace(start=first_step)
        due = batch.number + (0 if self.entries else 1)
        total, count = Variable(frame.zero(dtype=FLOAT64)), last_steps.listed.value
        with up_to(count).strides(1) as k:
            if self.entries:
                ahead = last_steps.elements((k + BLOCKS_AHEAD).at_most(count - 1))
                with ahead.strides(CACHE_LINE // frame.itemsize, partial=True) as j:
                    for vector in vectors:
                        (vector.start + j * frame.itemsize).prefetch()
            stamp = last_steps.cell(FIELDS.listed_stamp, k).integer()
            for j, lanes, mask in last_steps.elements(k).vectors(4 * frame.lanes, frame.lanes):
                cells = [vector.start + j * frame.itemsize for vector in vectors]
                cost = self._take_steps(frame, cells, lanes, mask, coefficients, stamp, due)
                cost = narrowed(cost, frame.lanes)
                total.value += cost.like(frame.builder.fpext(cost.raw, total.value.raw.type))
                if self.entries:
                    cells[0].store(frame.zero(lanes), mask)
        return total.value

    def _take_steps(
        self,
        frame: KernelFrame,
        cells: Sequence[Pointer],
        lanes: int,
        mask: Vector | None,
        coefficients: Operand,
        stamp: Int,
        due: Int,
    ) -> Vector:
        """The steps from the stamp's up to `due`, on one run of elements. Returns their cost."""
        builder, kind, zero = frame.builder, frame.kind(lanes), frame.zero(lanes)
        has_gradient = stamp.compare(">", 0)
        first = Int(builder, builder.select(has_gradient, (stamp - 1).raw, I64(0)))
        state = [Variable(cell.load(kind, mask)) for cell in cells[STATE:]]
        stop = self._stop(due, stamp, [variable.value for variable in state])
        cost = Variable(zero)
        with builder.if_then(first.compare("<", stop)):
            gradient, moving = Variable(zero), [Variable(cells[THETA].load(kind, mask)), *state]
            with builder.if_then(has_gradient):
                gradient.value = cells[0].load(kind, mask)
            with Cursor(first, stop).strides(1) as step:
                inputs = [variable.value for variable in (gradient, *moving)]
                for i in range(self.update.arity - len(inputs)):
                    inputs.append((coefficients.row(step) + i * frame.itemsize).broadcast(kind))
                known, apply = dict(enumerate(inputs)), evaluator(zero, frame.constants)
                *results, terms = (
                    self.update.evaluate(output, known, apply) for output in self.update.outputs
                )
                for variable, result in zip(moving, results, strict=True):
                    variable.value = result
                gradient.value, cost.value = zero, cost.value + terms
            for cell, variable in zip(cells[THETA:], moving, strict=True):
                cell.store(variable.value, mask)
        return cost.value

    def _stop(self, due: Int, stamp: Int, state: Sequence[Vector]) -> Int:
        """The step after the last that can change anything."""
        if not self.rests:
            return due
        if not state:
            return stamp
        builder = due.builder
        moves = stamp.compare(">", 0)
        for vector in state:
            flags = builder.fcmp_unordered("!=", vector.raw, vector.lift(0))
            bits = builder.bitcast(flags, ir.IntType(vector.lanes))
            moves = builder.or_(moves, builder.icmp_unsigned("!=", bits, bits.type(0)))
        return Int(builder, builder.select(moves, due.raw, I64(0)))


def _list_used(
    frame: KernelFrame,
    last_steps: LastStepTable,
    batch: Batch,
    entries: Entries,
    X: Sequence[Operand],
) -> None:
    """List each of the thread's blocks that the batch uses, once, and stamp it with this step."""
    builder, shares, unused = frame.builder, last_steps.shares, Variable(frame.zero(1))
    with (
        up_to(batch.rows).strides(1) as i,
        entries.of_row(frame, X, i, shares.rows, unused) as (row, _),
    ):
        owner, own_block = shares.owner_and_block(row)
        with builder.if_then(owner.compare("==", last_steps.thread)):
            stamp = last_steps.cell(FIELDS.stamp, own_block).integer()
            with builder.if_then(stamp.compare("<=", batch.number)):
                last_steps.write(FIELDS.stamp, own_block, batch.number + 1)
                last_steps.append(own_block, stamp)


def _list_all(frame: KernelFrame, last_steps: LastStepTable, batch: Batch) -> None:
    """After the last batch, list all the thread's blocks, and clear their stamps."""
    builder, shares = frame.builder, last_steps.shares
    with (
        builder.if_then(batch.is_last.compare("!=", 0)),
        up_to(shares.owner_and_block(shares.rows - 1)[1] + 1).strides(1) as own_block,
        builder.if_then(last_steps.first_row(own_block).compare("<", shares.rows)),
    ):
        last_steps.append(own_block, last_steps.cell(FIELDS.stamp, own_block).integer())
        last_steps.write(FIELDS.stamp, own_block, Int(builder, I64(0)))
