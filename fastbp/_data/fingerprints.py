"""Short digests by which a checkpoint knows its data again.

Every array has a fingerprint of a sample, at a cost that does not grow. One in memory also has a
digest of all its values, which notices even one corrected label.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.backend import on_host
from fastbp_kernels.engine import Rows, spans
from fastbp_kernels.sparse import SparseRows

from .inputs import SPARSE_PIECE_ROWS
from .lazy import PIECE_ELEMENTS, is_stored

STRETCHES, ELEMENTS_IN_STRETCH = 32, 1 << 13
"""An array is sampled in evenly spaced stretches of rows. A small one is covered wholly."""

CHUNKS_SAMPLED = 8


def fingerprint(rows: Rows, dtype: DType) -> str:
    """It depends on the values in `dtype`, and not on their container or memory order."""
    digest = hashlib.sha256()
    for name, array in rows._asdict().items():
        if array is None:
            continue
        count, width = array.shape
        digest.update(f"{name} {count} {width}".encode())
        size = max(1, ELEMENTS_IN_STRETCH // max(1, width))
        starts = np.linspace(0, max(0, count - size), min(STRETCHES, -(-count // size)))
        for start in np.round(starts).astype(int).tolist():
            digest.update(_values(array[start : min(count, start + size)], dtype))
    return digest.hexdigest()[:32]


def whole_digests(rows: Rows, dtype: DType) -> dict[str, str]:
    """By name, of the arrays that are not on disk. A sparse one's is of its nonzeros."""
    digests = {}
    for name, array in rows._asdict().items():
        if array is None or is_stored(array):
            continue
        digest, is_sparse = hashlib.sha256(), isinstance(array, SparseRows)
        size = SPARSE_PIECE_ROWS if is_sparse else max(1, PIECE_ELEMENTS // max(1, array.shape[1]))
        for span in spans(len(array), size):
            piece = array[span]
            if is_sparse:
                places, piece = _nonzeros(piece)
                digest.update(places)
            digest.update(_values(piece, dtype))
        digests[f"{name} nonzeros" if is_sparse else name] = digest.hexdigest()[:32]
    return digests


def _nonzeros(piece: SparseRows) -> tuple[Array, Array]:
    """Their flat places and values, whatever the order, the repeats and the zeros as stored."""
    rows, columns, values = piece.entries_on_host()
    places, which = np.unique(rows * piece.width + columns, return_inverse=True)
    sums = np.bincount(which, values.astype(np.float64))
    return places[sums != 0], sums[sums != 0]


@np.errstate(over="ignore")  # Training reports the infinity.
def _values(piece: Array, dtype: DType) -> Array:
    return np.ascontiguousarray(on_host(piece), dtype)


class WatchedChunks:
    """A user's chunks, passed on as they are. Each pass notes how it began.

    Chunks that begin differently from one epoch to the next are shuffled or augmented as they are
    made, and have no fingerprint.
    """

    def __init__(self, chunks: Iterable[Any], fingerprint_of: Callable[..., str]) -> None:
        self._chunks, self._fingerprint_of = chunks, fingerprint_of
        self._beginnings: set[str | None] = set()

    def __iter__(self) -> Iterator[Any]:
        chunks, digest = iter(self._chunks), hashlib.sha256()
        for chunk in itertools.islice(chunks, CHUNKS_SAMPLED):
            with contextlib.suppress(TypeError, ValueError):  # Training reports a bad chunk.
                digest.update(self._fingerprint_of(*chunk).encode())
            yield chunk
        if len(self._beginnings) < 2:
            self._beginnings.add(digest.hexdigest()[:32])
        yield from chunks

    @property
    def fingerprint(self) -> str | None:
        return next(iter(self._beginnings)) if len(self._beginnings) == 1 else None

    def carries_on(self, stored: str | None) -> bool:
        """Whether these can be the chunks that had that fingerprint. It reads the first few."""
        self._beginnings = {stored}
        if stored is not None:
            for _ in itertools.islice(self, CHUNKS_SAMPLED + 1):
                pass
        return self.fingerprint == stored
