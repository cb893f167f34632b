"""The layout of a tile's values in scratch memory, and the reuse of that memory.

A matrix is row-major, with its units along the vector lanes. One too narrow to fill them is
column-major instead, with the tile's rows along the lanes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, compress

from ...graph.nodes import Graph, Lookup, Read
from ..runtime.matrix import TILE_ROWS, Matrix, Size, round_up
from .recorder import Recorder


class Layouts:
    def __init__(self, recorder: Recorder, transposes: bool) -> None:
        """Narrow matrices are column-major only with `transposes`."""
        self.recorder, self.transposes = recorder, transposes
        self._wasteful: set[int] = set()
        self._holders: Counter[Matrix] = Counter()
        self._free: defaultdict[int, list[Matrix]] = defaultdict(list)
        self._column_major: dict[int, Matrix] = {}

    def choose_for(self, graph: Graph) -> None:
        """Treat all the graph's values as narrow, if each would waste many lanes when row-major.

        A product between the two layouts is slower than either, so it is all or none. The user's
        own rows are row-major, so this applies only if those are narrow anyway.
        """
        lanes = self.recorder.lanes
        widths = {value.width for node in graph.nodes for value in node.outputs}
        wider = {width for width in widths if width > lanes // 2}
        waste = all(n < 2 * lanes and 4 * n <= 3 * round_up(n, lanes) for n in wider)
        entering = [node for node in graph.nodes if isinstance(node, Read | Lookup)]
        if waste and wider.isdisjoint(node.outputs[0].width for node in entering):
            self._wasteful = wider

    def is_narrow(self, width: int) -> bool:
        return self.transposes and (width <= self.recorder.lanes // 2 or width in self._wasteful)

    def new(self, width: int) -> Matrix:
        """Memory for a value. The matrix that was released last is preferred, as it is in cache."""
        memory = self.recorder.memory
        if self._free[width]:
            matrix = self._free[width].pop()
        elif self.is_narrow(width):
            # A transposing gather always writes half a vector's worth of columns.
            block = memory.scratch(Size(max(width, self.recorder.lanes // 2)), TILE_ROWS)
            matrix = block.row_span(0, width).T
        else:
            matrix = memory.scratch(TILE_ROWS, Size(width))
        return self.hold(matrix)

    def owns(self, matrix: Matrix) -> bool:
        return self._holders[matrix] > 0

    def hold(self, matrix: Matrix) -> Matrix:
        self._holders[matrix] += 1
        return matrix

    def release(self, matrix: Matrix) -> None:
        if self.owns(matrix):
            self._holders[matrix] -= 1
            if not self.owns(matrix):
                self._free[matrix.columns.fixed].append(matrix)

    def column_major(self, width: int) -> Matrix:
        """A matrix that is column-major whatever its width, for use within one operation."""
        if width not in self._column_major:
            self._column_major[width] = self.recorder.memory.scratch(Size(width), TILE_ROWS).T
        return self._column_major[width]

    def assign(self, to: Matrix, source: Matrix) -> Matrix:
        """Copy between matrices of any layouts."""
        if self.recorder.is_row_major(to):
            self.recorder.copy(to, source)
        else:
            self.recorder.copy(to.T, source.T)
        return to

    def split(self, whole: Matrix, widths: Sequence[int], copied: Sequence[bool]) -> list[Matrix]:
        """A piece that is not `copied` is a view of the whole."""
        views = sources = self._pieces(whole, widths)
        if self._is_transposed_at_once(widths, sum(map(self.is_narrow, compress(widths, copied)))):
            sources = self._pieces(self.assign(self.column_major(sum(widths)), whole), widths)
        return [
            self.assign(self.new(source.columns.fixed), source) if is_copied else view
            for view, source, is_copied in zip(views, sources, copied, strict=True)
        ]

    def join(self, parts: Sequence[Matrix]) -> Matrix:
        widths = [part.columns.fixed for part in parts]
        whole = self.new(sum(widths))
        narrow = len(parts) - sum(map(self.recorder.is_row_major, parts))
        transposes = self._is_transposed_at_once(widths, narrow)
        gathered = self.column_major(sum(widths)) if transposes else whole
        for piece, part in zip(self._pieces(gathered, widths), parts, strict=True):
            self.assign(piece, part)
        return whole if gathered == whole else self.assign(whole, gathered)

    def _is_transposed_at_once(self, widths: Sequence[int], narrow: int) -> bool:
        """Whether to transpose the whole matrix once, rather than each of its `narrow` pieces."""
        return not self.is_narrow(sum(widths)) and narrow * self.recorder.lanes > sum(widths)

    def _pieces(self, whole: Matrix, widths: Sequence[int]) -> list[Matrix]:
        # Within a row, what follows a piece is not padding but the next piece.
        whole = whole._replace(padded=not self.recorder.is_row_major(whole))
        starts = accumulate(widths, initial=0)
        return [whole.column_span(at, at + n) for at, n in zip(starts, widths, strict=False)]
