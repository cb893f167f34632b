"""SciPy's and CuPy's sparse matrices, viewed as the engines take them."""

from typing import Any

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.sparse import SparseRows


def from_sparse(argument: str, matrix: Any, backend: ArrayBackend) -> AnyArray:
    """A CSR matrix's nonzeros are read where they lie. The user's matrix is never changed."""
    if matrix.ndim != 2:
        return matrix.toarray()
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{argument} must hold real numbers, got {matrix.dtype}")
    by_rows = matrix.tocsr()
    values, columns, ends = by_rows.data, by_rows.indices, by_rows.indptr
    if is_on_card := not isinstance(values, np.ndarray):
        values, columns, ends = (backend.adopt(argument, a) for a in (values, columns, ends))
    ends = np.asarray(backend.to_host(ends), np.int64)
    is_whole = len(ends) == matrix.shape[0] + 1 and ends[-1] <= min(len(values), len(columns))
    if not (is_whole and ends[0] >= 0 and (ends[:-1] <= ends[1:]).all()):
        raise ValueError(f"{argument} must be a valid CSR matrix, but its indptr does not fit it")
    if values.dtype.itemsize < 4 and not by_rows.has_canonical_format:
        # Repeated entries add up in the matrix's own dtype, where True + True is True.
        by_rows = by_rows.copy()
        by_rows.sum_duplicates()
        return from_sparse(argument, by_rows, backend)

    array_module = backend.xp if is_on_card else np
    is_usual = values.dtype.isnative and values.dtype.char not in "eg"
    values = array_module.ascontiguousarray(values, values.dtype if is_usual else np.float64)
    columns = array_module.ascontiguousarray(
        columns, np.int32 if columns.dtype == np.int32 else np.int64
    )
    return SparseRows(values, columns, ends[:-1], ends[1:], int(matrix.shape[1]), array_module)


def as_sparse(rows: Array) -> SparseRows:
    """From rows on the host, in any form."""
    if isinstance(rows, SparseRows):
        return rows
    dense = np.asarray(rows, np.float64)
    places = np.flatnonzero(dense)
    ends = np.searchsorted(places, np.arange(0, dense.size + 1, dense.shape[1]))
    columns = places % dense.shape[1]
    return SparseRows(dense.ravel()[places], columns, ends[:-1], ends[1:], dense.shape[1])
