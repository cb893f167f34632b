"""The four operations on a tile of rows, as steps of a program.

This is where layouts are chosen. A matrix of activations lies by rows, with its units along the
vector lanes. One too narrow to fill them lies by columns instead, with the tile's rows along
the lanes. Each product then takes the microkernel that can read its operands as they lie.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..formulas.activations import IDENTITY, Activation
from ..formulas.losses import Head
from ..formulas.tracing import trace
from ..plan import DType
from . import tables
from .matrix import TILE_ROWS, Matrix, Size, round_up
from .recorder import Phase, Recorder

PANEL_BYTES = 1 << 17
"""How much of a packed panel one step may stream, so that it stays in the level-2 cache."""

UNPACKED_DEPTH = 16
"""How many rows of an unpacked W one step reads side by side."""

FEW_ROWS = 8
"""Up to here, packing the weights costs more than it saves."""


def _add(xp: object, x: float, y: float) -> tuple[float]:
    return (x + y,)


class TileOperations:
    def __init__(self, recorder: Recorder, keep_z: bool = False) -> None:
        self.recorder, self.keep_z = recorder, keep_z
        self.packs = recorder.schedule.tile_rows > FEW_ROWS
        self.ones = recorder.constant(np.ones(recorder.schedule.tile_rows))
        self.one = self.ones.element(0)

    def forward(self, A_prev: Matrix, W: Matrix, b: Matrix, f: Activation) -> tuple[Matrix, Matrix]:
        recorder, Z = self.recorder, self.activations(W.rows.fixed)
        if not recorder.by_rows(Z):
            self._multiply(Z.T, W, A_prev.T)
            recorder.elementwise(trace(_add, 2), [Z, b.repeat_row()], [Z])
        elif self.packs:
            self._multiply(Z, A_prev, recorder.packed(W.T), recorder.packed(b).repeat_row())
        else:
            self._multiply(Z, A_prev, W.T, b.repeat_row())

        if f is IDENTITY:
            return Z, Z
        if self.keep_z or (f.derivative and trace(f.delta, 3).reads(1)):
            A = self.activations(W.rows.fixed)
            recorder.elementwise(trace(f.activate, 1), [Z], [A])
            return Z, A
        recorder.in_place(trace(f.activate, 1), Z)
        return Z, Z

    def delta(self, dA: Matrix, Z: Matrix, A: Matrix, f: Activation) -> Matrix:
        if f is not IDENTITY:
            self.recorder.in_place(trace(f.delta, 3), dA, [Z, A])
        return dA

    def backward(self, D: Matrix, W: Matrix) -> Matrix:
        recorder, dA = self.recorder, self.activations(W.columns.fixed)
        if recorder.by_rows(dA):
            self._multiply(dA, D, recorder.packed(W) if self.packs else W)
        elif recorder.by_rows(D):
            self._multiply(dA.T, recorder.packed(W.T, in_panels=False), D.T)
        else:
            self._multiply(dA.T, W.T, D.T)
        return dA

    def reduce(self, D: Matrix, A_prev: Matrix, dW: Matrix, db: Matrix) -> None:
        recorder, n_out, n_in = self.recorder, dW.rows.fixed, dW.columns.fixed
        vectors = n_out * round_up(n_in, recorder.lanes)
        vectors_if_flipped = n_in * round_up(n_out, recorder.lanes)
        cheaper_flipped = self.packs and vectors_if_flipped < 0.95 * vectors
        if recorder.by_rows(D) and (cheaper_flipped or not recorder.by_rows(A_prev)):
            self._accumulate(dW.T, A_prev.T, D)
        else:
            self._accumulate(dW, D.T, A_prev)
        self._accumulate(db, self.ones._replace(rows=Size(1), columns=TILE_ROWS), D)

    def output_delta(
        self, head: Head, Z: Matrix, y: Matrix, weights: Matrix | None, *factors: Matrix
    ) -> Matrix:
        """Replace Z by D, and add the cost to the total."""
        units = self.recorder.constant(np.arange(Z.columns.fixed))
        y = y.repeat_column() if head.labels else y
        inputs = [Z, y, units, weights.repeat_column() if weights else self.one, *factors]
        self.recorder.elementwise(trace(head, len(inputs)), inputs, [Z], summed=True)
        return Z

    @contextmanager
    def summing_into(self, out: Matrix) -> Iterator[Matrix]:
        """A row for `reduce` to write to, whose sum over the threads ends up in `out`."""
        recorder, schedule = self.recorder, self.recorder.schedule
        if schedule.team or schedule.threads == 1:
            yield out
            return
        own = recorder.scratch(out.rows, out.columns)
        yield own
        with recorder.during(Phase.FINISH):
            recorder.outer_products(out, self.one, recorder.of_every_thread(own))

    def load(self, source: Matrix, stored: DType, order: Matrix | None = None) -> Matrix:
        """The tile's rows of a user's array, in the network's dtype."""
        tile = self.activations(source.columns.fixed)
        self.recorder.gather(tile, source, stored, order)
        return tile

    def activations(self, width: int) -> Matrix:
        if self.packs and width <= self.recorder.lanes // 2:
            return self.recorder.scratch(Size(width), TILE_ROWS).T
        return self.recorder.scratch(TILE_ROWS, Size(width))

    def _multiply(self, C: Matrix, A: Matrix, B: Matrix, bias: Matrix | None = None) -> None:
        recorder, depth = self.recorder, B.rows.fixed
        add = tables.NEVER if bias is None else tables.ALWAYS
        if B.column_stride != recorder.itemsize and B.row_stride == recorder.itemsize:
            recorder.inner_products(C, A, B, bias, add)
            return
        most = PANEL_BYTES // (recorder.panel * recorder.itemsize) if B.padded else UNPACKED_DEPTH
        size = round_up(-(-depth // -(-depth // most)), 4)
        for start in range(0, depth, size):
            span = start, min(start + size, depth)
            recorder.outer_products(C, A.column_span(*span), B.row_span(*span), bias, add)
            bias, add = None, tables.ALWAYS

    def _accumulate(self, result: Matrix, A: Matrix, B: Matrix) -> None:
        """result = A B over all tiles, by way of scratch memory if that lies better."""
        recorder = self.recorder
        ragged = self.packs and recorder.by_rows(B) and result.columns.fixed % recorder.lanes
        sums = result
        if ragged or not recorder.by_rows(result):
            sums = recorder.scratch(result.rows, result.columns)
            with recorder.during(Phase.SETTLE):
                recorder.copy(*((result, sums) if recorder.by_rows(result) else (result.T, sums.T)))
        product = recorder.outer_products if recorder.by_rows(B) else recorder.inner_products
        product(sums, A, B, add=tables.AFTER_FIRST_TILE)
