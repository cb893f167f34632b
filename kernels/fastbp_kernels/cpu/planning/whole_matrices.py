"""Products of whole matrices within an update, as SOAP takes them."""

from collections.abc import Sequence
from itertools import accumulate

from ...formulas.tracing import expression_of
from ..runtime import tables
from ..runtime.matrix import Matrix, Size
from .recorder import Recorder


def _times(xp: object, x: float, factor: float) -> tuple[float]:
    return (x * factor,)


class ProgramMatrices:
    """It records `soap.Matrices`, with a barrier before its first step and after each `wait`."""

    def __init__(self, recorder: Recorder, vectors: Sequence[Matrix]) -> None:
        self._recorder, self._vectors, self._waits = recorder, vectors, True

    def view(self, vector: int, start: int, rows: int, columns: int) -> Matrix:
        return self._vectors[vector].reshaped(start, rows, columns)

    def join(self, parts: Sequence[Matrix]) -> Matrix:
        whole = self._new(parts[0].rows, Size(sum(part.columns.fixed for part in parts)))
        for piece, part in zip(_pieces(whole, parts), parts, strict=True):
            self._recorder.copy(piece, part)
            self._added()
        return whole

    def split(self, whole: Matrix, parts: Sequence[Matrix]) -> None:
        for piece, part in zip(_pieces(whole, parts), parts, strict=True):
            self._recorder.copy(part, piece)
            self._added()

    def scale(self, matrix: Matrix, factor: Matrix) -> None:
        self._recorder.elementwise(expression_of(_times, 2), [matrix, factor], [matrix])
        self._added()

    def product(self, A: Matrix, B: Matrix, added_to: Matrix | None = None) -> Matrix:
        recorder, C = self._recorder, added_to or self._new(A.rows, B.columns)
        multiply = recorder.outer_products if recorder.is_row_major(B) else recorder.inner_products
        multiply(C, A, B, add=tables.ALWAYS if added_to else tables.NEVER)
        self._added()
        return C

    def wait(self) -> None:
        self._waits = True

    def _new(self, rows: Size, columns: Size) -> Matrix:
        return self._recorder.memory.scratch(rows, columns, shared=True)._replace(padded=False)

    def _added(self) -> None:
        if not self._waits:
            self._recorder.sections.join_phase()
        self._waits = False


def _pieces(whole: Matrix, parts: Sequence[Matrix]) -> list[Matrix]:
    edges = [0, *accumulate(part.columns.fixed for part in parts)]
    return list(map(whole.column_span, edges, edges[1:]))
