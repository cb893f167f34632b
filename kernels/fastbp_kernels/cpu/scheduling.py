"""How many threads a batch gets, and how they share it: whatever a rough model finds quickest.

Times are in nanoseconds, measured on a pair of Zen 5 cores. Only their ratios matter.
"""

import functools
from itertools import pairwise

from ..plan import DType
from .matrix import round_up
from .program import FEW_ROWS, Schedule

ROW_GRAIN, TILE, TEAM_TILE = 48, 192, 528
"""Whole register blocks and whole vectors, for nearly every blocking."""

MULTIPLYING, SHARING = 1 / 480, 1 / 15
"""For each byte of weights that meets a row, and for each byte that moves between cores."""

GATHERING = 12
"""For each shuffled row that a step fetches from memory."""

MEETING, WAKING = 1500, 1200
"""For two threads to wait for each other in one pass, and for each thread that a call starts."""


@functools.lru_cache(maxsize=4096)
def schedule(
    widths: tuple[int, ...], dtype: DType, rows: int, threads: int, passes: int, steps: int = 0
) -> Schedule:
    """For a batch of `rows`. A gradient is three `passes`. A call of `steps` also updates."""
    weights, units = sum(i * o for i, o in pairwise(widths)), sum(widths)
    # Unpacked weights cost a sum across lanes for each unit, which long dot products hide.
    unpacked = rows <= min(FEW_ROWS, max(6, weights // (8 * (units - widths[0]))))
    # Reading, packing and updating the weights each cost as much as some more rows.
    overhead = (4 if unpacked else 16) + (8 if steps else 0)
    work = dtype.itemsize * MULTIPLYING * ((rows + overhead) * weights + 12 * rows * units)
    work += rows * GATHERING / passes if steps else 0

    def time(count: int, team: bool) -> float:
        if count == 1:
            return passes * work
        # Threads on their own rows each take in all the weights. A team meets at each layer, and
        # passes its activations round instead.
        meetings, shared = (len(widths) - 1, rows * units) if team else (1, weights)
        together = meetings * MEETING * (6 + count) / 8 + shared * dtype.itemsize * SHARING
        return passes * (work / count + together) + count * WAKING / max(1, steps)

    ways = (True,) if unpacked else (False, True)
    options = [(1, False), *((count, team) for count in range(2, threads + 1) for team in ways)]
    count, team = min(options, key=lambda option: time(*option))
    tile = min(TEAM_TILE if team else TILE, round_up(rows, ROW_GRAIN))
    return Schedule(FEW_ROWS if unpacked else tile, count, team)
