"""Moves the prefetching of the next tile's rows into this tile's products.

Memory then works while the FMA units do. A burst of prefetches by itself would stall.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..codegen.target import Target
from ..microkernels.copies import CACHE_LINE, Prefetch
from ..microkernels.products import OuterProducts, StreamingProducts
from ..runtime.matrix import TILE_ROWS, Matrix
from ..runtime.program import KernelCall
from .memory import Allocator


def attach_streams(
    calls: list[KernelCall], streams: Sequence[Matrix], target: Target, memory: Allocator
) -> None:
    """Give the prefetching of each array's next tile to one of the longest products."""
    products = []
    for i, call in enumerate(calls):
        if isinstance(kernel := call.kernel, StreamingProducts):
            sizes = map(memory.most, (call.rows, call.columns, call.depth))
            products.append((kernel.iterations(target, *sizes), i, kernel))
    for stream, (count, i, kernel) in zip(streams, sorted(products, reverse=True), strict=False):
        stride = -(-memory.most(TILE_ROWS) * stream.row_stride // max(1, count))
        operands = [*calls[i].operands, stream._replace(row_stride=min(stride, CACHE_LINE))]
        calls[i] = calls[i]._replace(kernel=replace(kernel, streams=True), operands=operands)


def attach_indexed(
    calls: list[KernelCall], indexed: Sequence[tuple[Matrix, Matrix]], target: Target
) -> None:
    """Give the prefetching of each (array, indices) to a product that sums over the tile's rows.

    That replaces the array's own `Prefetch` step. It must come before `attach_streams`.
    """
    sums = [
        (kernel.blocks(target, call.rows.fixed, call.columns.fixed), i, kernel)
        for i, call in enumerate(calls)
        if isinstance(kernel := call.kernel, OuterProducts) and call.depth == TILE_ROWS
    ]
    sums.sort()
    attached = []
    for array, order in indexed:
        last_byte = array.columns.fixed * array.column_stride - 1
        # Each block takes one cache line of each row, so a long row needs many blocks.
        if sums and last_byte < sums[-1][0] * CACHE_LINE:
            blocks, i, kernel = sums.pop()
            stride = min(CACHE_LINE, -(-last_byte // max(1, blocks - 1)))
            operands = [*calls[i].operands, array._replace(column_stride=stride), order]
            kernel = replace(kernel, fetches_indexed=True)
            calls[i] = calls[i]._replace(kernel=kernel, operands=operands)
            attached.append(array)
    calls[:] = [
        c for c in calls if not (isinstance(c.kernel, Prefetch) and c.operands[0] in attached)
    ]
