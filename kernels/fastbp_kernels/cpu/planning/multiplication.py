"""The three products of backpropagation on a tile of rows, as calls of microkernels.

The layouts of a product's operands decide which microkernel it takes.
"""

from itertools import product

import numpy as np

from ...formulas.tracing import expression_of
from ...graph.layers import WIDE
from ..runtime import tables
from ..runtime.matrix import TILE_ROWS, Matrix, Size, round_up
from . import panels
from .layouts import Layouts
from .recorder import Recorder
from .sections import Section

PANEL_BYTES = 1 << 17
"""How much of a packed panel one call may stream, so that it stays in the level-2 cache."""

BLOCK_BYTES = 1 << 21
"""How much of a W is packed at a time, if there is no room for a whole copy. A tile that packs late
takes only `PANEL_BYTES` at a time, so that they stay in its cache."""

UNPACKED_DEPTH, WIDE_DEPTH = 16, 64
"""How many rows of an unpacked W one call reads side by side. The second is for a `WIDE` one."""


def _add(xp: object, x: float, y: float) -> tuple[float]:
    return (x + y,)


class Multiplication:
    def __init__(self, recorder: Recorder, layouts: Layouts, copies: bool) -> None:
        """With `copies`, it may keep the weights and their gradient in layouts of its own."""
        self.recorder, self.layouts, self.copies = recorder, layouts, copies
        self._ones = recorder.memory.constant(np.ones(recorder.sharing.tile_rows))
        self._packed: dict[tuple[Matrix, bool, bool], Matrix] = {}
        self._sums: dict[Matrix, Matrix] = {}
        self._block: Matrix | None = None

    def forward(self, A: Matrix, W: Matrix, b: Matrix | None, exact: bool = False) -> Matrix:
        recorder, Z = self.recorder, self.layouts.new(W.rows.fixed)
        if recorder.is_row_major(Z):
            self._times_weights(Z, A, W.T, b, exact)
            return Z
        weights = W if recorder.is_row_major(W) else self.packed_copy(W, in_panels=False)
        self._multiply(Z.T, weights, A.T)
        if b is not None:
            recorder.elementwise(expression_of(_add, 2), [Z, b.repeat_row()], [Z])
        return Z

    def backward(self, D: Matrix, W: Matrix) -> Matrix:
        recorder, dA = self.recorder, self.layouts.new(W.columns.fixed)
        if recorder.is_row_major(dA):
            self._times_weights(dA, D, W)
        elif recorder.is_row_major(D):
            self._multiply(dA.T, self.packed_copy(W.T, in_panels=False), D.T)
        else:
            self._multiply(dA.T, W.T, D.T)
        return dA

    def reduce(self, D: Matrix, A: Matrix | None, into: Matrix, adds: bool) -> None:
        if A is None:
            self._accumulate(into, self._ones._replace(rows=Size(1), columns=TILE_ROWS), D, adds)
            return
        recorder, n_out, n_in = self.recorder, into.rows.fixed, into.columns.fixed
        vectors = n_out * round_up(n_in, recorder.lanes)
        vectors_if_flipped = n_in * round_up(n_out, recorder.lanes)
        cheaper_flipped = self.copies and vectors_if_flipped < 0.95 * vectors
        is_flipped = cheaper_flipped or not all(map(recorder.is_row_major, (A, into)))
        if A.sparse:
            transposed = self.layouts.assign(self.layouts.column_major(n_in), A)
            self._accumulate(into.T, transposed.T._replace(sparse=True), D, adds)
        elif recorder.is_row_major(D) and is_flipped:
            self._accumulate(into.T, A.T, D, adds)
        else:
            self._accumulate(into, D.T, A, adds)

    def add_up_partitions(self, out: Matrix, own: Matrix) -> None:
        """`out` becomes the sum of every partition's `own` row."""
        rows = self.recorder.memory.of_every_partition(own)
        with self.recorder.during(Section.FINISH):
            self.recorder.outer_products(out, self._ones.element(0), rows)

    def _times_weights(
        self, C: Matrix, A: Matrix, B: Matrix, b: Matrix | None = None, exact: bool = False
    ) -> None:
        """C = A B + b, where B is a view of W or Wᵀ in the parameters."""
        recorder = self.recorder
        if self._rounds(A, B) and not exact:
            with panels.rounded_left(self.layouts, A) as rounded:
                self._times_weights(C, rounded, B, b)
            return
        if self._keeps_packed(A, B):
            self._multiply(C, A, self.packed_copy(B, paired=A.paired), b and self.packed_copy(b))
        elif recorder.sharing.packs and not self._has_few_dot_products(B):
            self._multiply_in_blocks(C, A, B, b)
        else:
            self._multiply(C, A, B, b)

    def _keeps_packed(self, A: Matrix, B: Matrix) -> bool:
        """Whether all of B is packed before the tiles."""
        recorder, has_few = self.recorder, self._has_few_dot_products(B)
        is_small = B.rows.fixed * B.columns.fixed * recorder.itemsize <= PANEL_BYTES
        if self.copies:
            return is_small or has_few or A.sparse or not recorder.sharing.packs_late
        # Most of a short dot product's time is its sum across lanes, so packing pays even for two
        # rows.
        is_shallow = not recorder.is_row_major(B) and B.rows.fixed <= recorder.lanes // 2
        return is_shallow and is_small and not has_few

    def _has_few_dot_products(self, B: Matrix) -> bool:
        return not self.recorder.is_row_major(B) and B.columns.fixed <= self.recorder.lanes // 2

    def _rounds(self, A: Matrix, W: Matrix) -> bool:
        """Whether this product rounds A to bfloat16. W gives the shape of the layer."""
        recorder = self.recorder
        pays = recorder.target.rounds_layer(recorder.dtype, W.rows.fixed, W.columns.fixed)
        return pays and recorder.sharing.packs and not (A.sparse or A.paired)

    def _multiply_in_blocks(self, C: Matrix, A: Matrix, B: Matrix, b: Matrix | None) -> None:
        """Pack each block of B just before its use, and all of them into the same memory."""
        recorder, depth, width = self.recorder, B.rows.fixed, B.columns.fixed
        block_bytes = PANEL_BYTES if recorder.sharing.packs_late else BLOCK_BYTES
        elements = block_bytes // recorder.itemsize
        self._block = self._block or recorder.memory.scratch(Size(1), Size(elements))
        tall = min(depth, PANEL_BYTES // (recorder.panel * recorder.itemsize))
        wide = elements // tall // recorder.panel * recorder.panel
        for left, top in product(range(0, width, wide), range(0, depth, tall)):
            columns, rows = (left, min(left + wide, width)), (top, min(top + tall, depth))
            source, to = B.row_span(*rows).column_span(*columns), C.column_span(*columns)
            packed = panels.in_panels(recorder, self._block, source, A.paired)
            panels.pack(recorder, packed, source)
            addend = to if top else b and b.column_span(*columns).repeat_row()
            add = tables.ALWAYS if addend else tables.NEVER
            recorder.outer_products(to, A.column_span(*rows), packed, addend, add)

    def packed_copy(self, source: Matrix, in_panels: bool = True, paired: bool = False) -> Matrix:
        """A padded copy made before the tiles, in panels that a product can stream through."""
        key = source, in_panels, paired
        if key not in self._packed:
            recorder, rows, columns = self.recorder, source.rows.fixed, source.columns.fixed
            shared = recorder.sharing.shares_packing
            if paired or (in_panels and columns > recorder.panel and rows > 1):
                size = Size(panels.panel_elements(recorder, source, paired))
                memory = recorder.memory.scratch(Size(1), size, shared=shared)
                to = panels.in_panels(recorder, memory, source, paired)
            else:
                to = recorder.memory.scratch(source.rows, source.columns, shared=shared)
            with recorder.during(Section.PREPARE):
                self._packed[key] = panels.pack(recorder, to, source)
        return self._packed[key]

    def _multiply(self, C: Matrix, A: Matrix, B: Matrix, b: Matrix | None = None) -> None:
        recorder, depth, bias = self.recorder, B.rows.fixed, b and b.repeat_row()
        add = tables.NEVER if bias is None else tables.ALWAYS
        if B.column_stride != recorder.itemsize and B.row_stride == recorder.itemsize:
            recorder.inner_products(C, A, B, bias, add)
            return
        panel_bytes = recorder.panel * recorder.itemsize
        is_a_panel = B.padded or (depth > WIDE and B.row_stride <= panel_bytes)
        unpacked = WIDE_DEPTH if depth > WIDE else UNPACKED_DEPTH
        most = PANEL_BYTES // panel_bytes if is_a_panel else unpacked
        calls = 1 if A.sparse else -(-depth // (most * (1 + B.paired)))
        size = round_up(-(-depth // calls), 4)
        for start in range(0, depth, size):
            span = start, min(start + size, depth)
            recorder.outer_products(C, A.column_span(*span), B.row_span(*span), bias, add)
            if start and depth > WIDE:
                recorder.sections.skip_barrier()
            bias, add = None, tables.ALWAYS

    def _accumulate(self, result: Matrix, A: Matrix, B: Matrix, adds: bool) -> None:
        """Add up A B over all tiles, in scratch memory if the layout of `result` would be slow."""
        recorder = self.recorder
        if not adds:
            is_padded = self.copies and recorder.is_row_major(B)
            ragged = is_padded and result.columns.fixed % recorder.lanes
            self._sums[result] = result
            if ragged or not recorder.is_row_major(result):
                self._sums[result] = recorder.memory.scratch(result.rows, result.columns)
                with recorder.during(Section.SETTLE):
                    self.layouts.assign(result, self._sums[result])
        C, add = self._sums[result], tables.ALWAYS if adds else tables.AFTER_FIRST_TILE
        if self._rounds(A, result):
            with panels.rounded_for_sum(self.layouts, A, B) as factors:
                recorder.outer_products(C, *factors, add=add)
        elif recorder.is_row_major(B):
            with panels.packed_for_sum(self.layouts, A, B) as factors:
                recorder.outer_products(C, *factors, add=add)
        else:
            recorder.inner_products(C, A, B, add=add)
