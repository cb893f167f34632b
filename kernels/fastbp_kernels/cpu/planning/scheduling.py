"""How many threads a batch gets, and how they share it: whatever a rough model finds quickest.

Times are in nanoseconds, measured on a pair of Zen 5 cores. Only their ratios matter.
"""

import functools
from collections import Counter
from typing import NamedTuple

from ...aliases import DType
from ...graph.nodes import Backward, Forward, Graph, Reduce
from ...graph.plan import Plan
from ...graph.slots import Slot
from ..codegen.target import Target, host
from ..runtime.matrix import round_up
from ..runtime.program import Sharing
from .lookups import shared_tables

ROW_GRAIN, TILE, TEAM_TILE = 48, 192, 528
"""Whole register blocks and whole vectors, for nearly every blocking."""

FEW_ROWS, CACHED_BYTES = 6, 1 << 20
"""Rows that never repay packing, and weights that are packed within the level-2 cache."""

SCRATCH_BYTES, THREAD_BYTES = 1 << 25, 1 << 21
"""The most for copies of the weights, and the most for the tiles and the threads' own gradients,
unless each thread needs only the second. Beyond that a program finds a way that needs less."""

TILES_PER_SEAT = {6: 32, 3: 4}
"""For so many seats to a thread, the fewest tiles that repay a seat's own memory and gradient.
Multiples of three divide evenly between a core and one at half its speed."""

LEAST_TEAM_SHARE = 100_000
"""The least time for one seat's part of a product, if a team is to have more seats than threads."""

OWN_COPY_BYTES = 1 << 16
"""Weights so small that each seat packs its own copy sooner than all can meet to share one."""

MULTIPLYING, SHARING = 1 / 480, 1 / 15
"""For each byte of weights that meets a row, and for each byte that moves between cores."""

FAR = 3
"""How many times as long a byte takes between cores that share no cache, as on two chiplets."""

PICKING = 16
"""How many weights of a product cost as much as one number from a table."""

GATHERING = 12
"""For each shuffled row that a step fetches from memory."""

MEETING, WAKING = 1500, 1200
"""For two threads to wait for each other in one pass, and for each thread that a call starts."""


class Demand(NamedTuple):
    """What a graph asks of the CPU."""

    dtype: DType
    n_in: int
    shapes: tuple[tuple[int, ...], ...]
    """Of each W."""
    passes: int = 1
    """How many products each W takes part in: one in a prediction, and three in a gradient."""
    live_units: int = 0
    """The most numbers that a row needs at one time."""
    summed: int = 0
    """The size of the gradient, if there is one, less its shared tables."""
    picked: int = 0
    """How many numbers a row takes from tables."""
    tabled: int = 0
    """How many numbers the shared tables have."""


@functools.lru_cache(maxsize=256)
def demand(plan: Plan, graph: Graph) -> Demand:
    uses = Counter(node.W for node in graph.nodes if isinstance(node, Forward | Backward))
    reduced = [node.slot for node in graph.nodes if isinstance(node, Reduce)]
    uses.update(slot for slot in reduced if slot in uses)
    tabled, unread = sum(slot.size for slot in shared_tables(plan)), plan.n_in if plan.sparse else 0
    return Demand(
        plan.dtype,
        plan.n_in - unread,
        shapes=tuple(W.shape for W in _multiplied(plan)),
        passes=max(uses.values(), default=1),
        live_units=graph.live_units + sum(value.width for value in graph.reads.values()) - unread,
        summed=plan.size - tabled if reduced else 0,
        picked=plan.picked,
        tabled=tabled,
    )


@functools.lru_cache(maxsize=256)
def with_rounding(demand: Demand, target: Target) -> Demand:
    """A product that rounds its factors also needs a copy of each, of half the size."""
    copies = [
        sum(shape) // 2 for shape in demand.shapes if target.rounds_layer(demand.dtype, *shape)
    ]
    return demand._replace(live_units=demand.live_units + max(copies, default=0))


def _multiplied(plan: Plan) -> list[Slot]:
    return [W for W in plan.matrices if W not in plan.tables]


def is_large(plan: Plan) -> bool:
    """Whether two padded copies of the weights would take too much memory."""
    lanes = host().lanes(plan.dtype)
    padded = sum(
        round_up(W.shape[0], lanes) * round_up(W.shape[1], lanes) for W in _multiplied(plan)
    )
    return 2 * padded * plan.dtype.itemsize > SCRATCH_BYTES


@functools.lru_cache(maxsize=4096)
def sharing(demand: Demand, rows: int, threads: int, steps: int = 0) -> Sharing:
    """For a batch of `rows`. A call of `steps` also updates."""
    itemsize, passes = demand.dtype.itemsize, demand.passes
    weights = sum(n_out * n_in for n_out, n_in in demand.shapes)
    outputs = sum(n_out for n_out, _ in demand.shapes)
    units, row_bytes = demand.n_in + outputs, max(1, demand.live_units) * itemsize
    room = max(1, SCRATCH_BYTES // row_bytes)
    few = min(room, _most_unpacked(weights, outputs, demand.dtype))
    unpacked = min(rows, room) <= few
    # Reading, packing and updating the weights each cost as much as some more rows.
    overhead = (4 if unpacked else 16) + (8 if steps else 0)
    work = itemsize * MULTIPLYING * ((rows + overhead) * weights + 12 * rows * units)
    work += itemsize * MULTIPLYING * PICKING * rows * demand.picked
    work += (rows * GATHERING + itemsize * MULTIPLYING * 8 * demand.tabled) / passes if steps else 0

    def time(count: int, team: bool, distance: float = 1) -> float:
        if count == 1:
            return passes * work
        # Threads on their own rows each take in all the weights. A team meets at each layer, and
        # passes its activations round instead.
        meetings, shared = (
            (len(demand.shapes) + bool(demand.picked), rows * units) if team else (1, weights)
        )
        together = meetings * MEETING * (6 + count) / 8 + shared * itemsize * SHARING * distance
        return passes * (work / count + together) + count * WAKING / max(1, steps)

    # A tile's values should stay in the level-2 cache, unless the weights would flush it anyway.
    cached = max(CACHED_BYTES // 2, 3 * weights * itemsize) // row_bytes
    own_tile = min(TILE, max(ROW_GRAIN, cached // ROW_GRAIN * ROW_GRAIN))
    own_bytes = own_tile * row_bytes + demand.summed * itemsize
    most_on_own_rows = threads if own_bytes <= THREAD_BYTES else SCRATCH_BYTES // own_bytes
    options = [(1, False)]
    for count in range(2, threads + 1):
        options += [(count, False)] if count <= most_on_own_rows and not unpacked else []
        options += [(count, True)]
    count, team = min(options, key=lambda option: time(*option))
    # A team that only just pays between neighbours takes twice one thread's time between far cores.
    if team and time(count, team, FAR) > time(1, False):
        options = [(count, team) for count, team in options if not team]
        count, team = min(options, key=lambda option: time(*option))
    if unpacked:
        return Sharing(few, count, team, packs=False)
    tile = min(TEAM_TILE if team else own_tile, round_up(rows, ROW_GRAIN))
    tile = tile if tile <= room else room // FEW_ROWS * FEW_ROWS
    if count == 1:
        return Sharing(tile, count, team)
    if team:
        each_product = work * min(1, tile / rows) / max(1, len(demand.shapes))
        seats = 3 if each_product / (3 * count) >= LEAST_TEAM_SHARE else 1
        return Sharing(tile, count, team, seats_per_thread=seats)
    repaid = [each for each, tiles in TILES_PER_SEAT.items() if each * count * tiles * tile <= rows]
    seats = next((each for each in repaid if each * count * own_bytes <= SCRATCH_BYTES), 1)
    # Seats must meet before the tiles anyway, once they have prepared a table's rows.
    shares_packing = weights * itemsize > OWN_COPY_BYTES or demand.tabled > 0
    return Sharing(tile, count, team, seats_per_thread=seats, shares_packing=shares_packing)


def _most_unpacked(weights: int, outputs: int, dtype: DType) -> int:
    """Up to so many rows, packing the weights costs more than it saves.

    Unpacked, each output needs a sum across lanes, which only long dot products hide, and only
    wide vectors take several rows at once.
    """
    lanes = host().lanes(dtype)
    most = lanes * (4 if weights * dtype.itemsize > CACHED_BYTES else 2)
    return FEW_ROWS if lanes <= 4 else max(FEW_ROWS, min(most, weights // max(1, 8 * outputs)))
