"""Arrays that are read a few rows at a time: sparse matrices, data frames, HDF5, Zarr."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.engine import CONVERTED_ELEMENTS, FEWEST_IN_CHUNK, spans
from fastbp_kernels.sparse import SparseRows

PIECE_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Lazy:
    """`read` takes a slice of rows, or unless it is `on_disk` their indices, to a NumPy array."""

    read: Callable[[Any], Array]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_disk: bool = False
    stored_together: int = 1
    """How many rows cost as much to read as one does."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Rows that are too many to hold at once stay lazy."""
        count = len(range(len(self))[index] if isinstance(index, slice) else index)
        if count <= FEWEST_IN_CHUNK or count * self.size <= CONVERTED_ELEMENTS * len(self):
            return self.read(index)
        if isinstance(index, slice):
            first = index.indices(len(self))[0]
            return self._subset(count, lambda rows: _shifted(rows, first, count))
        return self._subset(count, index.__getitem__)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(slice(0, len(self))), dtype)

    def _subset(self, count: int, original: Callable[[Any], Any]) -> "Lazy":
        return replace(
            self, read=lambda rows: self.read(original(rows)), shape=(count, *self.shape[1:])
        )


def _shifted(rows: Any, first: int, count: int) -> Any:
    if not isinstance(rows, slice):
        return rows + first
    start, stop, _ = rows.indices(count)
    return slice(first + start, first + stop)


def from_store(store: Any, convert: Callable[[Any], Array]) -> AnyArray:
    """An array for anything that has a shape and a dtype and gives slices of rows."""
    if (mapped := _mapped_hdf5(store)) is not None:
        return mapped
    chunks = getattr(store, "chunks", None)
    return Lazy(
        lambda rows: convert(store[rows]),
        tuple(store.shape),
        # A packed netCDF variable declares the integers that it stores, and gives floats.
        convert(store[:0]).dtype,
        on_disk=True,
        stored_together=chunks[0] if chunks and isinstance(chunks[0], int) else 1,
    )


def _mapped_hdf5(store: Any) -> Array | None:
    """A large HDF5 dataset that lies in its file as a plain array, so any row is quick to reach."""
    h5py = sys.modules.get("h5py")
    if h5py is None or type(store) is not h5py.Dataset or store.size <= CONVERTED_ELEMENTS:
        return None
    file, dtype, offset = store.file, store.dtype, store.id.get_offset()
    is_plain = dtype.kind in "iuf" and store.id.get_type() == h5py.h5t.py_create(dtype)
    # Chunked, external and virtual datasets have no offset, and one never written has no storage.
    if not is_plain or file.driver != "sec2" or offset is None or not store.id.get_storage_size():
        return None
    if file.mode != "r":
        store.flush()
    # The name may by now be another file's, or there may be no address space for the mapping.
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(file.filename), os.fstat(file.id.get_vfd_handle())):
            return np.asarray(np.memmap(file.filename, dtype, "r", offset, store.shape))
    return None


def is_mapped(array: object) -> bool:
    """Whether it is a `numpy.memmap` of a file, or any view of one."""
    while array is not None:
        if isinstance(array, np.memmap) and array.filename is not None:
            return True
        array = getattr(array, "base", None)
    return False


def is_stored(array: object) -> bool:
    """Whether reading it may mean waiting for a disk."""
    return array.on_disk if isinstance(array, Lazy) else is_mapped(array)


def as_column(vector: Array) -> Array:
    if isinstance(vector, Lazy):
        return replace(vector, read=lambda rows: vector.read(rows)[:, None], shape=(len(vector), 1))
    return vector[:, None]


def pieces(array: Array) -> Iterator[tuple[int, Array]]:
    """Each piece's first row, and the piece. Temporaries of its size stay small."""
    if not isinstance(array, Lazy | SparseRows) and (
        array.size <= PIECE_ELEMENTS or not isinstance(array, np.ndarray)
    ):
        if array.size:
            yield 0, array
        return
    for span in spans(len(array), max(1, PIECE_ELEMENTS * len(array) // max(1, array.size))):
        yield span.start, np.asarray(array[span])
