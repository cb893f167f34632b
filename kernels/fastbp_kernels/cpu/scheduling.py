"""How many threads a batch gets, and how its rows are cut into tiles."""

import math
from collections.abc import Sequence
from itertools import pairwise

from ..plan import DType
from .program import FEW_ROWS, Schedule

TILE, TEAM_TILE = 192, 528
"""Whole register blocks and whole vectors, for nearly every blocking."""

WAKING = 2_000_000
"""The work that repays waking a thread, in bytes of multiply-adds of one pass."""

MEETING = 200_000
"""The same for a thread that is awake, and only has to meet the others at barriers."""


def schedule(widths: Sequence[int], dtype: DType, rows: int, threads: int, least: int) -> Schedule:
    """For a batch of `rows`, giving no thread less work than `least`."""
    weights, units = sum(i * o for i, o in pairwise(widths)), sum(widths)
    # Reading the weights costs about as much as a few rows, and a unit as a few weights.
    work = dtype.itemsize * ((rows + 4) * weights + 16 * rows * units)
    # The time is work / threads + least × threads, which is lowest here.
    threads = min(threads, round(math.sqrt(0.25 + work / least) + 1e-9))
    # Threads on their own rows each pass over all the weights. A team passes its activations
    # from core to core instead.
    team = threads > 1 and rows * units < threads * weights
    if rows <= FEW_ROWS:
        return Schedule(FEW_ROWS, threads, threads > 1)
    return Schedule(TEAM_TILE if team else TILE, threads, team)
