"""How a tile's rows get from the user's arrays to where the microkernels read them."""

from typing import NamedTuple

from ...aliases import DType
from ..runtime.matrix import TILE_ROWS, Matrix, Size
from .layouts import Layouts
from .memory import Follows
from .recorder import Recorder

INDEX_BYTES = 8


class Source(NamedTuple):
    """How one of the user's arrays is stored."""

    dtype: DType
    width: int
    strides: tuple[int, ...]
    sparse: bool = False
    """Whether so much of it is zero that products should skip those."""


class SourceReader:
    """Reads the user's arrays. By default, a value that is not finite makes the total NaN."""

    def __init__(self, recorder: Recorder, layouts: Layouts, shuffled: bool = False) -> None:
        """If `shuffled`, the arguments "order" and "next_order" both hold the rows' indices."""
        self.recorder, self.layouts = recorder, layouts
        self.indices = self._order("order", Follows.TILE) if shuffled else None
        self._next_indices = self._order("next_order", Follows.NEXT_TILE) if shuffled else None
        self._read_in_place: list[Matrix] = []

    def load(self, name: str, source: Source, checks_finite: bool = True) -> Matrix:
        """A copy in the network's dtype, with the usual layout for its width."""
        stored, tile = self.argument(name, source), self.layouts.new(source.width)
        self.recorder.gather(tile, stored, source.dtype, self.indices, checks_finite)
        self.recorder.prefetch(stored, source.dtype.itemsize, self._next_indices)
        return tile

    def for_product(self, name: str, source: Source, n_out: int, reduced: bool) -> Matrix:
        """As `load`, for an array that only products read. They can often read it in place.

        If it is also `reduced` into the gradient, it is read by whole vectors, and a wide array is
        then quicker from an aligned copy.
        """
        recorder, layouts, itemsize = self.recorder, self.layouts, source.dtype.itemsize
        is_row_major, is_column_major = (stride == itemsize for stride in reversed(source.strides))
        if self.indices is None and layouts.transposes and is_column_major and not is_row_major:
            tile = recorder.memory.scratch(Size(source.width), TILE_ROWS).T
            recorder.gather(tile, self.argument(name, source), source.dtype, None)
            return tile
        in_place = (
            self.indices is None
            and is_row_major
            and source.dtype == recorder.dtype
            and not (layouts.is_narrow(source.width) and layouts.is_narrow(n_out))
            and not (reduced and source.width > recorder.panel)
        )
        if not in_place:
            return self.load(name, source)._replace(sparse=source.sparse)
        stored = self.argument(name, source)
        recorder.prefetch(stored, itemsize)
        self._read_in_place.append(stored)
        return stored._replace(sparse=source.sparse)

    def check_finite(self) -> None:
        """Check the arrays that were read in place, now that they are in cache."""
        for stored in self._read_in_place:
            self.recorder.check_finite(stored)

    def argument(self, name: str, source: Source) -> Matrix:
        """The user's array. It starts at the tile's first row, unless rows are found by index."""
        follows = Follows.TILE if self.indices is None else Follows.NOTHING
        memory = self.recorder.memory
        return memory.argument(name, TILE_ROWS, source.width, source.strides, follows=follows)

    def _order(self, name: str, follows: Follows) -> Matrix:
        strides = INDEX_BYTES, INDEX_BYTES
        return self.recorder.memory.argument(name, TILE_ROWS, 1, strides, follows=follows)
