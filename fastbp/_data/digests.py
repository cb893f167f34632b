"""Short digests by which a checkpoint knows its data again.

They depend on the values in the network's dtype, and not on their container or memory order.
"""

import hashlib

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array, DType
from fastbp_kernels.backend import on_host
from fastbp_kernels.engine import Rows, spans
from fastbp_kernels.sparse import SparseRows

from .inputs import SPARSE_PIECE_ROWS
from .lazy import PIECE_ELEMENTS, Lazy

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2⁶⁴ over the golden ratio, whose multiples are spread evenly."""


def whole_digests(rows: Rows, dtype: DType) -> dict[str, str]:
    """By name, of all of each array. A sparse one's is of its nonzeros."""
    digests = {}
    for name, array in rows._asdict().items():
        if array is None:
            continue
        digest, is_sparse = hashlib.sha256(), isinstance(array, SparseRows)
        for span in spans(len(array), _piece_rows(array)):
            piece = array[span]
            if is_sparse:
                places, piece = _nonzeros(piece)
                digest.update(places)
            digest.update(_values(piece, dtype))
        digests[f"{name} nonzeros" if is_sparse else name] = digest.hexdigest()[:32]
    return digests


def _nonzeros(piece: SparseRows) -> tuple[AnyArray, AnyArray]:
    """Their flat places and values, whatever the order, the repeats and the zeros as stored."""
    rows, columns, values = piece.entries_on_host()
    places, which = np.unique(rows * piece.width + columns, return_inverse=True)
    sums = np.bincount(which, values.astype(np.float64))
    return places[sums != 0], sums[sums != 0]


@np.errstate(over="ignore")  # Training reports the infinity.
def _values(piece: Array, dtype: DType) -> AnyArray:
    return np.ascontiguousarray(on_host(piece), dtype)


def _piece_rows(array: AnyArray) -> int:
    if isinstance(array, SparseRows):
        return SPARSE_PIECE_ROWS
    # A store's chunk is decompressed whole for any part of it, but it may be too large to hold.
    together = min(array.stored_together, len(array) // 16) if isinstance(array, Lazy) else 1
    return max(1, together, PIECE_ELEMENTS // max(1, array.shape[1]))


class PassDigest:
    """Of one pass over chunks, however they are cut. It adds up a hash of each row."""

    def __init__(self, dtype: DType) -> None:
        self._dtype, self._count = dtype, 0
        self.of_rows = 0
        """It does not depend on their order."""
        self.of_order = 0

    def add(self, rows: Rows) -> None:
        for span in spans(len(rows.X), min(map(_piece_rows, rows.arrays))):
            hashes, first_column = np.full(span.stop - span.start, GOLDEN), 0
            for array in rows.select(span).arrays:
                hashes += self._sums_by_row(array, first_column)
                first_column += array.shape[1]
            hashes = _mixed(hashes)
            places = np.arange(self._count, self._count + len(hashes), dtype=np.uint64)
            self.of_rows = (self.of_rows + int(hashes.sum())) % 2**64
            self.of_order = (self.of_order + int(_mixed(hashes + places * GOLDEN).sum())) % 2**64
            self._count += len(hashes)

    def _sums_by_row(self, array: Array, first_column: int) -> AnyArray:
        """A zero adds nothing, so a sparse matrix gives what the same dense one does."""
        if not isinstance(array, SparseRows):
            return self._hashes(array, first_column + np.arange(array.shape[1])).sum(axis=1)
        places, values = _nonzeros(array)
        rows, columns = np.divmod(places, array.width)
        sums = np.zeros(len(array), np.uint64)
        np.add.at(sums, rows, self._hashes(values, first_column + columns))
        return sums

    def _hashes(self, values: Array, columns: Array) -> AnyArray:
        # Adding 0 turns a negative zero into the positive one, whose bits are all clear.
        bits = (_values(values, self._dtype) + 0).view(f"u{self._dtype.itemsize}")
        return _mixed(bits * (_mixed((columns.astype(np.uint64) + 1) * GOLDEN) | 1))


def _mixed(numbers: Array) -> AnyArray:
    """The output function of SplitMix64, in which every bit affects every other. It keeps 0."""
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)
