"""The graph's operations on a tile of rows, recorded as calls of microkernels."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ...formulas.tracing import ROW_REDUCTIONS, Expression
from ...graph.indexing import Indexing, Nonzeros
from ...graph.nodes import Forward, Graph, Join, Lookup, Reduce, Scatter
from ...graph.operations import Operations
from ...graph.slots import Slot, outside
from ..runtime.matrix import TILE_ROWS, Matrix, Size
from ..runtime.tables import SUMS
from . import fusion
from .layouts import Layouts
from .lookups import Lookups
from .memory import Follows
from .multiplication import Multiplication
from .recorder import Recorder
from .sections import Section
from .sources import Source, SourceReader


class ProgramOperations(Operations[Matrix]):
    """Records a graph's operations. The caller first sets those attributes that the graph needs."""

    theta: Matrix
    sums: Matrix
    """Where the tiles add up the gradient. A partition's own sums leave out the shared tables."""
    coefficients: Mapping[str, Matrix]

    def __init__(
        self, recorder: Recorder, shuffled: bool = False, saves_memory: bool = False
    ) -> None:
        """With `saves_memory`, it keeps no copy of the weights or of their gradient."""
        copies = recorder.sharing.packs and not saves_memory
        self.recorder, self.memory = recorder, recorder.memory
        self.layouts = Layouts(recorder, transposes=copies)
        self.products = Multiplication(recorder, self.layouts, copies)
        self.reader = SourceReader(recorder, self.layouts, shuffled)
        self.lookups = Lookups(recorder, self.layouts, self.products, self.reader)

    def record(
        self, graph: Graph, slots: Mapping[str, Slot], sources: Mapping[str, Source]
    ) -> None:
        """Each of the graph's results goes to the argument of its name."""
        self._graph, self._sources = graph, sources
        self.layouts.choose_for(graph)
        self.lookups.source = sources["X"]
        self._results = {
            name: self.memory.argument(name, TILE_ROWS, value.width)
            for name, value in graph.results.items()
        }
        results = self.run(graph, slots)
        self.reader.check_finite()
        for name, result in results.items():
            self.recorder.copy(self._results[name], result)

    def forward(self, A: Matrix, W: Matrix, b: Matrix | None) -> Matrix:
        return self.products.forward(A, W, b)

    def exact_forward(self, A: Matrix, W: Matrix) -> Matrix:
        return self.products.forward(A, W, None, exact=True)

    def backward(self, D: Matrix, W: Matrix) -> Matrix:
        return self.products.backward(D, W)

    def reduce(self, D: Matrix, A: Matrix | None, into: Matrix, adds: bool) -> None:
        self.products.reduce(D, A, into, adds)

    def lookup(self, X: Matrix, indexing: Indexing, table: Matrix, b: Matrix | None) -> Matrix:
        table = table.T if isinstance(indexing, Nonzeros) else table
        result = self.lookups.lookup(X, indexing, table, b)
        is_joined = all(isinstance(n, Join) for n in self._graph.readers(self.node.outputs[0]))
        if is_joined or self.layouts.owns(result):
            return result
        return self.layouts.assign(self.layouts.new(result.columns.fixed), result)

    def scatter(self, X: Matrix, D: Matrix, indexing: Indexing, into: Slot, adds: bool) -> None:
        if into not in self._tables:
            self.lookups.scatter_in_tile(D, indexing, self.gradient(into), adds)
            return
        zeroes = not adds and into.name not in self._left_alone
        self.lookups.scatter(X, D, indexing, table_in(self._out, into, indexing), zeroes)

    def apply(
        self, expression: Expression, operands: Sequence[Matrix], width: int, summed: bool = False
    ) -> Sequence[Matrix]:
        recorder, layouts = self.recorder, self.layouts
        inputs = [_broadcast(operand, width) for operand in operands]
        whole = [m for m in dict.fromkeys(inputs) if m.row_stride and m.column_stride]
        # Results overwrite operands that are at their last use. The last product's result is taken
        # first, since the formula can then be applied to it in registers.
        spent, calls = set(self.spent), recorder.sections.current
        spare = [m for m in whole if m in spent and layouts.owns(m)]
        spare.sort(key=lambda matrix: matrix == fusion.last_product(calls))
        count = len(expression.outputs) - summed
        outputs = [layouts.hold(spare.pop()) if spare else layouts.new(width) for _ in range(count)]

        is_short = not layouts.is_narrow(width) and width <= 3 * recorder.lanes
        reduces_one = count <= len(whole) == 1 and expression.uses(ROW_REDUCTIONS)
        if layouts.transposes and is_short and reduces_one:
            # Short rows are reduced faster by way of their transpose.
            transposed = layouts.assign(layouts.column_major(width), whole[0])
            inputs = [transposed if matrix == whole[0] else matrix for matrix in inputs]
            recorder.elementwise(expression, inputs, [transposed] * count, summed)
            for output in outputs:
                layouts.assign(output, transposed)
        elif summed or not fusion.fuse_epilogue(calls, expression, inputs, outputs):
            recorder.elementwise(expression, inputs, outputs, summed)
        return outputs

    def split(self, whole: Matrix, widths: Sequence[int]) -> Sequence[Matrix]:
        # A piece that only scatters read needs no copy, if nothing will overwrite the whole.
        in_place = Scatter if whole in self.spent and self.layouts.owns(whole) else ()
        readers = [self._graph.readers(value) for value in self.node.outputs]
        copied = [not all(isinstance(node, in_place) for node in nodes) for nodes in readers]
        if any(nodes and not is_copied for nodes, is_copied in zip(readers, copied, strict=True)):
            self.layouts.hold(whole)
        return self.layouts.split(whole, widths, copied)

    def join(self, parts: Sequence[Matrix]) -> Matrix:
        return self.layouts.join(parts)

    def read(self, name: str, width: int) -> Matrix:
        graph = self._graph
        if name == "places":
            return self.memory.argument(name, TILE_ROWS, 1, follows=Follows.TILE_WITHIN_BATCH)
        if name != "X":
            may_be_nan = name == "y" and "mask" in graph.reads
            return self.reader.load(name, self._sources[name], checks_finite=not may_be_nan)

        first, *others = graph.readers(graph.reads[name])
        if isinstance(first, Lookup) and isinstance(first.indexing, Nonzeros):
            return self.memory.argument(name, Size(1), 1)  # Its values, which only lookups read.
        # All products that add into one slot need the same layout, so X must then have the usual
        # one.
        has_streams = any(isinstance(node, Reduce) and node.adds for node in graph.nodes)
        is_only_multiplied = all(isinstance(node, Reduce) for node in others) and not has_streams
        if isinstance(first, Forward) and is_only_multiplied:
            n_out = first.outputs[0].width
            X = self.reader.for_product(name, self._sources[name], n_out, reduced=bool(others))
        else:
            X = self.reader.load(name, self._sources[name])
        for result in self._results.values():
            self.recorder.prefetch(result, self.recorder.itemsize)
        return X

    def basis(self, unit: int | None, width: int) -> Matrix:
        rows = self.layouts.new(width)
        self.recorder.fill(rows, self.memory.constant(np.arange(width) == unit))
        return rows

    def count(self, first: float, width: int) -> Matrix:
        return self.memory.constant(first + np.arange(width))

    def coefficient(self, name: str) -> Matrix:
        return self.coefficients[name]

    def parameter(self, slot: Slot) -> Matrix:
        return _part(self.theta, slot)

    def gradient(self, slot: Slot) -> Matrix:
        return _part(self.sums, replace(slot, start=self._place_in_sums(slot.start)))

    def release(self, matrix: Matrix) -> None:
        self.layouts.release(matrix)

    @contextmanager
    def summing_into(
        self,
        out: Matrix,
        unreached: Sequence[range] = (),
        tables: Sequence[Slot] = (),
        left_alone: Collection[str] = (),
    ) -> Iterator[None]:
        """Within this, gradients go to `sums`. The total over all partitions ends up in `out`.

        Scatters into the shared `tables` go straight to `out`. The `unreached` ranges are zeroed,
        except for the tables that are `left_alone`.
        """
        recorder, is_one_sum = self.recorder, self.recorder.sharing.row_shares == 1
        self._out, self._tables, self._left_alone = out, tables, left_alone
        self._not_in_sums = () if is_one_sum else tables
        summed = outside([range(out.columns.fixed)], tables)
        size = Size(sum(map(len, summed)))
        self.sums = out if is_one_sum else self.memory.scratch(out.rows, size)._replace(region=SUMS)
        yield
        with recorder.during(Section.SETTLE):
            for span in outside(unreached, tables):
                recorder.zero(self.sums.reshaped(self._place_in_sums(span.start), 1, len(span)))
        with recorder.during(Section.PREPARE):
            for slot in tables:
                if slot.name not in left_alone and any(slot.start in run for run in unreached):
                    recorder.zero(out.reshaped(slot.start, 1, slot.size))
        for span in () if is_one_sum else summed:
            place = self._place_in_sums(span.start)
            own = self.sums.column_span(place, place + len(span))
            self.products.add_up_partitions(out.column_span(span.start, span.stop), own)

    def _place_in_sums(self, place: int) -> int:
        return place - sum(slot.size for slot in self._not_in_sums if slot.start < place)


def table_in(flat: Matrix, slot: Slot, indexing: Indexing) -> Matrix:
    """A lookup's table, or the same part of another flat vector."""
    return _part(flat, slot).T if isinstance(indexing, Nonzeros) else _part(flat, slot)


def _part(flat: Matrix, slot: Slot) -> Matrix:
    rows, columns = slot.size // slot.shape[-1], slot.shape[-1]
    if slot.transposed:
        return flat.reshaped(slot.start, columns, rows).T
    return flat.reshaped(slot.start, rows, columns)


def _broadcast(matrix: Matrix, width: int) -> Matrix:
    if matrix.rows != TILE_ROWS:
        matrix = matrix.repeat_row()
    if matrix.columns == Size(1) and (width > 1 or not matrix.row_stride):
        matrix = matrix.repeat_column()
    return matrix
