"""How many threads a batch gets, and how its rows are cut into tiles."""

from collections.abc import Sequence
from itertools import pairwise

from ..plan import DType
from .program import Schedule
from .tiles import FEW_ROWS

ROW_GRAIN = 48
"""Whole register blocks and whole vectors, for nearly every blocking."""

TILE_BYTES = 1 << 18
SMALLEST_TILE, LARGEST_TILE, TEAM_TILE = 192, 192, 528

WAKING = 2_000_000
"""The work that repays waking a thread, in bytes of multiply-adds of one pass."""

MEETING = 200_000
"""The same for a thread that is awake, and only has to meet the others at barriers."""


def schedule(widths: Sequence[int], dtype: DType, rows: int, threads: int, least: int) -> Schedule:
    """For a batch of `rows`, giving no thread less work than `least`."""
    weights, units = sum(i * o for i, o in pairwise(widths)), sum(widths)
    # Reading the weights costs about as much as a few rows, and a unit as a few weights.
    work = dtype.itemsize * ((rows + 4) * weights + 16 * rows * units)
    threads = max(1, min(threads, work // least))
    # Threads on their own rows each pass over all the weights. A team passes its activations
    # from core to core instead.
    team = threads > 1 and rows * units < threads * weights
    if rows <= FEW_ROWS:
        return Schedule(FEW_ROWS, threads, threads > 1)
    if team:
        return Schedule(TEAM_TILE, threads, team)
    fitting = TILE_BYTES // (2 * units * dtype.itemsize) // ROW_GRAIN * ROW_GRAIN
    return Schedule(max(SMALLEST_TILE, min(LARGEST_TILE, fitting)), threads, team)
