"""Lookups on a tile of rows, as calls of microkernels.

A lookup runs within the tile. If its scatter did too, each thread would need a gradient as large as
the table. So the tiles only keep their D, and afterwards each thread scatters into its own rows of
one shared gradient. Small embeddings are the exception.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ...aliases import Array
from ...engine import Stages, coefficient_names
from ...formulas.tracing import ROW_REDUCTIONS, Expression, Tracer
from ...formulas.updates import STATE, THETA, state_vectors
from ...graph.indexing import Category, Corners, Grid, Indexing, Nonzeros
from ...graph.nodes import Graph, Scatter
from ...graph.plan import Plan
from ...graph.slots import Slot
from ..microkernels.grids import ROWS, GridKernel, GridLookup, GridScatter
from ..microkernels.lazy_updates import FIELDS, LazyUpdate
from ..microkernels.lookups import (
    CategoryEntries,
    Entries,
    RowLookup,
    RowScatter,
    SparseEntries,
    TileScatter,
)
from ..runtime import tables
from ..runtime.matrix import TILE_ROWS, Matrix, Size, round_up
from .layouts import Layouts
from .memory import Follows
from .multiplication import Multiplication
from .recorder import Recorder
from .sections import WHOLE, Section
from .sources import INDEX_BYTES, Source, SourceReader

SMALL_ELEMENTS = 1 << 13
"""Each partition has its own gradient of an embedding of up to this size, as it does of a W."""

LAZY_BYTES = 1 << 20
"""From this size on, a table's rows are updated only when they are needed."""

BLOCK_ELEMENTS = 64
"""The fewest elements in a block of a table's rows: whole cache lines, and several vectors."""

KEPT_ROWS = 1 << 16
"""The most rows in a batch. A grid keeps its points in arrays of this length, one for each axis."""


class Lookups:
    source: Source
    """How X is stored."""

    def __init__(
        self, recorder: Recorder, layouts: Layouts, products: Multiplication, reader: SourceReader
    ) -> None:
        self.recorder, self.memory = recorder, recorder.memory
        self.layouts, self.products, self.reader = layouts, products, reader
        self._scatters = 0

    def lookup(self, X: Matrix, indexing: Indexing, table: Matrix, b: Matrix | None) -> Matrix:
        """The result is always row-major. So a narrow one does not come from `Layouts`."""
        layouts, recorder, width = self.layouts, self.recorder, table.columns.fixed
        if isinstance(indexing, Corners):
            width *= len(indexing.grid.resolutions)
        is_narrow = layouts.is_narrow(width)
        to = self.memory.scratch(TILE_ROWS, Size(width)) if is_narrow else layouts.new(width)
        if isinstance(indexing, Corners):
            points = layouts.column_major(indexing.grid.n_in)
            layouts.assign(points, _columns_of(X, indexing))
            operands = [to, table, points, self._levels(indexing.grid)]
            kernel, levels = self._grid(GridLookup, indexing, table), len(indexing.grid.resolutions)
            recorder.sections.add(
                kernel, operands, TILE_ROWS, Size(1), Size(levels), row_grain=ROWS
            )
        else:
            entries, sources = self._entries(indexing)
            if not self._has_whole_rows(table):
                table = self.products.packed_copy(table, in_panels=False)
            operands, add = [to, table, b or to, *sources], tables.ALWAYS if b else tables.NEVER
            step = RowLookup(recorder.dtype, entries), operands, to.rows, to.columns, table.rows
            recorder.sections.add(*step, add, column_grain=WHOLE)
        return to

    def scatter_in_tile(self, D: Matrix, indexing: Indexing, into: Matrix, adds: bool) -> None:
        """For a table so small that each partition has its own gradient of it."""
        if not self._has_whole_rows(D):
            D = self.layouts.assign(self.memory.scratch(TILE_ROWS, D.columns), D)
        entries, sources = self._entries(indexing)
        kernel = TileScatter(self.recorder.dtype, entries)
        add = tables.ALWAYS if adds else tables.AFTER_FIRST_TILE
        operands = [into, D, self._shares(into), *sources]
        # With a result of one element, the step is never divided among partitions.
        self.recorder.sections.add(kernel, operands, Size(1), Size(1), TILE_ROWS, add)

    def scatter(self, X: Matrix, D: Matrix, indexing: Indexing, into: Matrix, zeroes: bool) -> None:
        """Add to a shared table's gradient. With `zeroes`, that is first set to zero."""
        recorder, number = self.recorder, self._scatters
        self._scatters += 1
        kept = self._kept(f"D {number}", D.columns.fixed)
        recorder.copy(kept, D)
        sums = into
        if not self._has_whole_rows(into):
            sums = self.memory.scratch(into.rows, into.columns, shared=True)
        if zeroes:
            with recorder.during(Section.PREPARE):
                recorder.zero(sums)

        if isinstance(indexing, Corners):
            strides = recorder.itemsize, KEPT_ROWS * recorder.itemsize
            points = self._kept(f"points {number}", indexing.grid.n_in, strides)
            self.layouts.assign(points, _columns_of(X, indexing))
            threads = self.memory.integers([[recorder.sharing.threads]])
            operands = [sums, points, kept, self._levels(indexing.grid), self._batch, threads]
            kernel, levels = self._grid(GridScatter, indexing, into), len(indexing.grid.resolutions)
            recorder.sections.add_for_each_thread(Section.FINISH, kernel, operands, Size(levels))
            return
        entries, sources = self._entries(indexing)
        operands = [sums, kept, self._batch, self._shares(into), *sources]
        recorder.sections.add_for_each_thread(
            Section.FINISH, RowScatter(recorder.dtype, entries), operands
        )
        if sums != into:
            with recorder.during(Section.FINISH):
                self.layouts.assign(into, sums)

    def update_lazily(
        self, node: Scatter, vectors: Sequence[Matrix], stages: Stages, coefficients: Matrix
    ) -> None:
        """`vectors` are the table's part of the gradient, of θ and of the optimizer's state."""
        recorder, table = self.recorder, vectors[THETA]
        length = _last_steps_length(table.rows.fixed, table.columns.fixed, recorder.sharing.threads)
        strides = length * INDEX_BYTES, INDEX_BYTES
        last_steps = self.memory.argument(f"last_steps {node.slot}", Size(1), length, strides)
        operands = [coefficients, last_steps, self._batch, self._shares(table), *vectors]
        # Only the penalty and the decay move a weight that has no gradient and no state.
        rests = not any(stage.weights_only for stage in stages)
        kernel = functools.partial(
            LazyUpdate, recorder.dtype, _as_one_formula(stages, node.slot), rests
        )
        entries, sources = self._entries(node.indexing)
        recorder.sections.add_for_each_thread(
            Section.PREPARE, kernel(entries), [*operands, *sources]
        )
        recorder.sections.add_for_each_thread(Section.FINISH, kernel(None), operands)

    @property
    def _batch(self) -> Matrix:
        return self.memory.argument("batches", Size(1), 3, batch_step=3 * INDEX_BYTES)

    def _kept(self, name: str, width: int, strides: tuple[int, int] | None = None) -> Matrix:
        follows = Follows.TILE_WITHIN_BATCH
        return self.memory.argument(name, TILE_ROWS, width, strides, follows=follows)

    def _has_whole_rows(self, table: Matrix) -> bool:
        return self.recorder.is_row_major(table) or table.columns == Size(1)

    def _entries(self, indexing: Indexing) -> tuple[Entries, list[Matrix]]:
        reader, source = self.reader, self.source
        order = [reader.indices] if reader.indices else []
        if isinstance(indexing, Category):
            column = _columns_of(reader.argument("X", source), indexing)
            return CategoryEntries(source.dtype, bool(order)), [column, *order]
        ends = Source(np.dtype(np.int64), 1, (INDEX_BYTES, INDEX_BYTES))
        operands = [reader.argument(name, ends) for name in ("starts", "stops")]
        operands += [self.memory.argument(name, Size(1), 1) for name in ("columns", "X")]
        return SparseEntries(source.dtype, bool(order), 8 * source.strides[0]), operands + order

    def _shares(self, table: Matrix) -> Matrix:
        rows, width = table.rows.fixed, table.columns.fixed
        return self.memory.integers([[rows, width, _shift(width), self.recorder.sharing.threads]])

    def _levels(self, grid: Grid) -> Matrix:
        _, firsts, hashed, multipliers = grid.levels
        fields = grid.resolutions, firsts, grid.sizes, hashed, *multipliers
        return self.memory.integers(np.column_stack(fields))

    def _grid(self, kind: type[GridKernel], indexing: Corners, table: Matrix) -> GridKernel:
        differentiated = tuple(column in indexing.by for column in indexing.columns)
        masks = indexing.grid.table_size.bit_count() == 1
        return kind(self.recorder.dtype, table.columns.fixed, differentiated, masks)


def shared_tables(plan: Plan) -> list[Slot]:
    """The tables that have one gradient for all partitions. Only small embeddings do not."""
    return [
        slot
        for node, slot in zip(plan.lookups, plan.tables, strict=True)
        if slot.size > SMALL_ELEMENTS or not isinstance(node.indexing, Category)
    ]


def scatters(plan: Plan, graph: Graph) -> list[Scatter]:
    """The graph's scatters into shared tables."""
    names = {slot.name for slot in shared_tables(plan)}
    return [node for node in graph.nodes if isinstance(node, Scatter) and node.slot in names]


def lazily_updated(plan: Plan, graph: Graph, stages: Stages) -> list[Scatter]:
    """The scatters into tables whose rows wait for their updates until they are needed.

    Clipping needs every row's gradient at each step. A grid's rows are too short to be worth it.
    """
    if _as_one_formula(stages, None).uses(ROW_REDUCTIONS):
        return []

    def is_lazy(node: Scatter) -> bool:
        slot = plan.slots[node.slot]
        if isinstance(node.indexing, Nonzeros) and not (slot.transposed or slot.shape[0] == 1):
            return False
        is_large = slot.size * plan.dtype.itemsize >= LAZY_BYTES
        return is_large and not isinstance(node.indexing, Corners)

    return list(filter(is_lazy, scatters(plan, graph)))


def room_for_scatters(plan: Plan, graph: Graph, rows: int, batch: int) -> dict[str, Array]:
    """The arguments that a program with scatters takes, for `rows` in batches of `batch`."""
    if not scatters(plan, graph):
        return {}
    sizes = [min(batch, rows - first) for first in range(0, rows, batch)]
    batches = [(size, number, number == len(sizes) - 1) for number, size in enumerate(sizes)]
    room = {"batches": np.array(batches, np.int64)}
    for number, node in enumerate(scatters(plan, graph)):
        room[f"D {number}"] = np.empty((sizes[0], node.inputs[1].width), plan.dtype)
        if isinstance(node.indexing, Corners):
            room[f"points {number}"] = np.empty((node.indexing.grid.n_in, KEPT_ROWS), plan.dtype)
    return room


def last_step_tables(plan: Plan, graph: Graph, stages: Stages, threads: int) -> dict[str, Array]:
    """The arguments that record the last step at which each block of a table was updated."""
    found = {}
    for node in lazily_updated(plan, graph, stages):
        slot, width = plan.slots[node.slot], node.inputs[1].width
        length = _last_steps_length(slot.size // width, width, threads)
        found[f"last_steps {node.slot}"] = np.zeros((threads * len(FIELDS), length), np.int64)
    return found


@functools.lru_cache(maxsize=64)
def _as_one_formula(stages: Stages, table: str | None) -> Expression:
    """The stages that act on a table, which is always penalised, as a formula for `LazyUpdate`."""
    xp, names = Tracer(), coefficient_names(stages)
    vectors, numbers = xp.inputs(STATE + state_vectors(stages)), xp.inputs(len(names))
    inputs, named, cost = [*vectors, *numbers], dict(zip(names, numbers, strict=True)), 0
    for stage in stages:
        if stage.on_matrices or not (stage.slots is None or table in stage.slots):
            continue
        operands = [*(vectors[i] for i in stage.reads), *map(named.get, stage.coefficients)]
        results = stage.formula(xp, *operands)
        for i, result in zip(stage.writes, results, strict=False):
            vectors[i] = result
        cost = cost + results[-1] if stage.summed else cost
    return xp.expression(inputs, [*vectors[THETA:], cost])


def _columns_of(X: Matrix, indexing: Category | Corners) -> Matrix:
    return X.column_span(indexing.columns.start, indexing.columns.stop)


def _shift(width: int) -> int:
    return (-(-BLOCK_ELEMENTS // width) - 1).bit_length()


def _last_steps_length(rows: int, width: int, threads: int) -> int:
    """The most blocks that a thread has, in whole cache lines."""
    return round_up((rows >> _shift(width)) // threads + 1, tables.APART // INDEX_BYTES)
