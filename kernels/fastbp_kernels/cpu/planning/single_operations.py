"""Programs for the single operations, whose operands are the user's own arrays."""

import functools
from collections.abc import Mapping, Sequence

from ...aliases import DType
from ...formulas.tracing import Expression
from ...graph.nodes import Apply, Backward, Forward, Graph
from ...graph.single_operations import SingleOperation
from ...graph.slots import Slot
from ..codegen.target import Target
from ..runtime.matrix import TILE_ROWS, Matrix, Size
from ..runtime.program import Program, Sharing
from . import scheduling
from .recorder import Recorder
from .sources import Source
from .tiles import ProgramOperations

FORMULA_TILE_ELEMENTS = 1 << 14
"""A formula by itself keeps nothing in cache, so its tiles can be long."""


@functools.lru_cache(maxsize=256)
def program(
    target: Target,
    dtype: DType,
    operation: SingleOperation,
    rows: int,
    threads: int,
    X: Source,
    y: Source | None,
) -> Program:
    """It takes "X", "y" and the slots, and fills the graph's results, or else "sums"."""
    graph, n_in, n_out = operation
    demand = scheduling.Demand(dtype, n_in, ((n_out, n_in),), live_units=n_in + n_out)
    sharing = scheduling.sharing(demand, rows, threads)
    if isinstance(graph.nodes[-1], Apply) and not any(isinstance(n, Forward) for n in graph.nodes):
        sharing = Sharing(-(-FORMULA_TILE_ELEMENTS // n_out), sharing.threads, splits_steps=False)
    ops = _OnArguments(Recorder(target, dtype, sharing))
    sources = {"X": X, "y": y or X}
    if graph.results:
        ops.record(graph, operation.slots, sources)
    else:
        with ops.summing_into(ops.memory.argument("sums", Size(1), n_out * (n_in + 1))):
            ops.record(graph, operation.slots, sources)
    return ops.recorder.program()


class _OnArguments(ProgramOperations):
    """It works on the arrays where they are, and passes NaN on instead of looking for it."""

    def record(
        self, graph: Graph, slots: Mapping[str, Slot], sources: Mapping[str, Source]
    ) -> None:
        self._graph, self._sources = graph, sources
        self._results = {
            name: self.memory.argument(name, TILE_ROWS, value.width)
            for name, value in graph.results.items()
        }
        for name, result in self.run(graph, slots).items():
            if result != self._results[name]:
                self.recorder.prefetch(self._results[name], self.recorder.itemsize)
                self.recorder.copy(self._results[name], result)

    def parameter(self, slot: Slot) -> Matrix:
        return self.memory.argument(slot.name, Size(slot.size // slot.shape[-1]), slot.shape[-1])

    def read(self, name: str, width: int) -> Matrix:
        match self._graph.readers(self._graph.reads[name]):
            case [Apply()]:
                return self.memory.argument(name, TILE_ROWS, width)
            case [Forward(outputs=(result,)) | Backward(outputs=(result,))]:
                return self.reader.for_product(name, self._sources[name], result.width, False)
        return self.reader.load(name, self._sources[name], checks_finite=False)

    def apply(
        self, expression: Expression, operands: Sequence[Matrix], width: int, summed: bool = False
    ) -> Sequence[Matrix]:
        if any(map(self.layouts.owns, operands)):
            return super().apply(expression, operands, width, summed)
        results = list(self._results.values())
        self.recorder.elementwise(expression, operands, results)
        return results
