"""How many threads a batch gets, and how they share it: whatever a rough model finds quickest.

Times are in nanoseconds, measured on a pair of Zen 5 cores. Here only their ratios matter.
"""

import functools
from collections import Counter
from typing import NamedTuple

from ...aliases import DType
from ...graph.nodes import Backward, Forward, Graph, Reduce
from ...graph.plan import Plan
from ...graph.slots import Slot
from .. import topology
from ..codegen.target import Target, host
from ..runtime.matrix import round_up
from ..runtime.program import Sharing
from .lookups import shared_tables

ROW_GRAIN, TILE, SPLIT_TILE = 48, 192, 528
"""A tile's rows are a multiple of the first, which is whole register blocks and whole vectors on
nearly every CPU. The others are the most rows in a partition's own tile, and in a shared tile."""

FEW_ROWS = 6
"""So few rows never repay packing the weights."""

LARGEST_CACHE = 1 << 20
"""A larger level-2 cache is often shared among cores, so no more than this is counted on."""

CACHED_BYTES = min(topology.level_2_bytes() or LARGEST_CACHE, LARGEST_CACHE)
"""How much a core can keep in its level-2 cache."""

SCRATCH_BYTES, THREAD_BYTES = 1 << 25, 1 << 21
"""The first bounds the copies of the weights, and also the tiles and gradients of all threads
together. However many threads there are, each may have the second."""

TILES_PER_PARTITION = {6: 32, 3: 3}
"""For each number of partitions to a thread, the fewest tiles that repay a partition's own memory
and gradient. Multiples of three divide evenly between a core and one at half its speed."""

LEAST_SPLIT_SHARE = 100_000
"""A thread gets several partitions of a product only if each takes at least this long."""

OWN_COPY_BYTES = 1 << 16
"""With weights this small, packing a copy for each partition is quicker than a barrier."""

FEWEST_OWN_ROWS = 64
"""A thread needs this many rows to repay packing all the weights for itself."""

MULTIPLYING, SHARING = 1 / 480, 1 / 15
"""The time to multiply one row by a byte of weights, and to move a byte between cores."""

UNPACKED = 1.3
"""How many times as long products take on weights that are not packed."""

FAR = 3
"""How many times as long a byte takes between cores that share no cache, as on two chiplets."""

LOOKUP_COST = 16
"""How many weights of a product cost as much as one number from a table."""

GATHERING = 12
"""The time to fetch one shuffled row from memory."""

BARRIER, WAKING = 1500, 1200
"""The time of a barrier between two threads, and the time to wake one thread."""


class Demand(NamedTuple):
    """What a graph asks of the CPU."""

    dtype: DType
    n_in: int
    shapes: tuple[tuple[int, ...], ...]
    """The shape of each W."""
    passes: int = 1
    """How many products each W takes part in: one in a prediction, and three in a gradient."""
    live_units: int = 0
    """The most numbers that a row needs at one time."""
    summed: int = 0
    """The size of the gradient, if there is one, less its shared tables."""
    looked_up: int = 0
    """How many numbers a row takes from tables."""
    tabled: int = 0
    """How many numbers the shared tables have."""

    @property
    def weights(self) -> int:
        return sum(n_out * n_in for n_out, n_in in self.shapes)

    @property
    def weight_bytes(self) -> int:
        return self.weights * self.dtype.itemsize

    @property
    def units(self) -> int:
        return self.n_in + sum(n_out for n_out, _ in self.shapes)

    @property
    def row_bytes(self) -> int:
        return max(1, self.live_units) * self.dtype.itemsize

    @property
    def room(self) -> int:
        """The most rows that scratch memory has room for."""
        return max(1, SCRATCH_BYTES // self.row_bytes)

    @property
    def cached_rows(self) -> int:
        """A tile's values should stay in the level-2 cache, unless the weights flush it anyway."""
        return max(CACHED_BYTES // 2, 3 * self.weight_bytes) // self.row_bytes

    @property
    def own_tile(self) -> int:
        """The rows in a tile, where each partition takes rows of its own."""
        return min(TILE, max(ROW_GRAIN, self.cached_rows // ROW_GRAIN * ROW_GRAIN))

    @property
    def own_bytes(self) -> int:
        """The memory that such a partition needs for its tile and its gradient."""
        return self.own_tile * self.row_bytes + self.summed * self.dtype.itemsize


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
        looked_up=plan.looked_up,
        tabled=tabled,
    )


def with_copies(demand: Demand, target: Target) -> Demand:
    """Add room for the copies of products' factors: in bfloat16, or packed for a gradient's sum."""
    dtype, shapes = demand.dtype, set(demand.shapes)
    rounded = [sum(shape) // 2 for shape in shapes if target.rounds_layer(dtype, *shape)]
    sides = [sides for shape in shapes for sides in (shape, shape[::-1])] if demand.summed else []
    packed = [width for width, other in sides if target.copies_factor(dtype, width, other)]
    return demand._replace(live_units=demand.live_units + max(rounded, default=0) + sum(packed))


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
    """How to share a batch of `rows`. In training, `steps` is how many batches one call takes."""
    room, few = demand.room, min(demand.room, _most_unpacked(demand))
    unpacked = min(rows, room) <= few
    work = _work(demand, rows, unpacked, steps)
    _, count, splits_steps = _quickest(demand, rows, threads, steps, work, unpacked)
    if unpacked:
        return Sharing(few, count, splits_steps, packs=False)
    if single := _in_single_tiles(demand, rows, count, splits_steps, steps):
        return single
    if count == 1:
        return Sharing(_tile(demand, rows, demand.own_tile), count, splits_steps=False)
    splitting = _splitting_steps(demand, rows, count, work)
    if splits_steps:
        return splitting
    own = _on_own_rows(demand, rows, count)
    # Splitting large products gives enough partitions to balance uneven cores, and adds no
    # gradients to sum.
    is_finer = splitting.partitions > own.partitions and demand.summed > 0
    return splitting if is_finer else own


def seconds(demand: Demand, rows: int, threads: int, steps: int = 0) -> float:
    """The time of one batch, shared as `sharing` shares it."""
    unpacked = min(rows, demand.room) <= _most_unpacked(demand)
    work = _work(demand, rows, unpacked, steps)
    return 1e-9 * _quickest(demand, rows, threads, steps, work, unpacked)[0]


def _tile(demand: Demand, rows: int, most: int) -> int:
    tile = min(most, round_up(rows, ROW_GRAIN))
    return tile if tile <= demand.room else demand.room // FEW_ROWS * FEW_ROWS


def _splitting_steps(demand: Demand, rows: int, count: int, work: float) -> Sharing:
    tile = _tile(demand, rows, SPLIT_TILE)
    each_product = work * min(1, tile / rows) / max(1, len(demand.shapes))
    partitions = 3 if each_product / (3 * count) >= LEAST_SPLIT_SHARE else 1
    return Sharing(tile, count, splits_steps=True, partitions_per_thread=partitions)


def _on_own_rows(demand: Demand, rows: int, count: int) -> Sharing:
    tile = _tile(demand, rows, demand.own_tile)
    partitions = 1
    for each, fewest_tiles in TILES_PER_PARTITION.items():
        has_room = each * count * demand.own_bytes <= SCRATCH_BYTES
        if has_room and each * count * fewest_tiles * tile <= rows:
            partitions = max(partitions, each)
    # With a shared table there is a barrier before the tiles anyway, so shared packing is free.
    together = demand.weight_bytes > OWN_COPY_BYTES or demand.tabled > 0
    return Sharing(tile, count, False, partitions_per_thread=partitions, shares_packing=together)


def _work(demand: Demand, rows: int, unpacked: bool, steps: int) -> float:
    """One thread's time for one pass."""
    each = demand.dtype.itemsize * MULTIPLYING
    # Reading, packing and updating the weights each cost as much as some more rows.
    overhead = (4 if unpacked else 16) + (8 if steps else 0)
    work = each * ((rows + overhead) * demand.weights + 12 * rows * demand.units)
    work *= UNPACKED if unpacked else 1
    work += each * LOOKUP_COST * rows * demand.looked_up
    return work + ((rows * GATHERING + each * 8 * demand.tabled) / demand.passes if steps else 0)


def _quickest(
    demand: Demand, rows: int, threads: int, steps: int, work: float, unpacked: bool
) -> tuple[float, int, bool]:
    """The time, how many threads, and whether they split each product."""
    activation_bytes = rows * demand.units * demand.dtype.itemsize

    def time(count: int, splits_steps: bool, distance: float = 1) -> float:
        if count == 1:
            return demand.passes * work
        # Threads on their own rows each take in all the weights. Those that split each product have
        # a barrier at each layer, and exchange their activations instead.
        barriers = len(demand.shapes) + bool(demand.looked_up) if splits_steps else 1
        shared = activation_bytes if splits_steps else demand.weight_bytes
        together = barriers * BARRIER * (6 + count) / 8 + shared * SHARING * distance
        return demand.passes * (work / count + together) + count * WAKING / max(1, steps)

    own_bytes = demand.own_bytes
    most_on_own_rows = threads if own_bytes <= THREAD_BYTES else SCRATCH_BYTES // own_bytes
    options = [(1, False)]
    for count in range(2, threads + 1):
        options += [(count, False)] if count <= most_on_own_rows and not unpacked else []
        options += [(count, True)]
    count, splits_steps = min(options, key=lambda option: time(*option))
    # Where splitting packed products only just pays between neighbouring cores, it takes twice one
    # thread's time between far ones. So it must also pay at that distance.
    if splits_steps and not unpacked and time(count, splits_steps, FAR) > time(1, False):
        on_own_rows = (option for option in options if not option[1])
        count, splits_steps = min(on_own_rows, key=lambda option: time(*option))
    return time(count, splits_steps), count, splits_steps


def _in_single_tiles(
    demand: Demand, rows: int, count: int, splits_steps: bool, steps: int
) -> Sharing | None:
    """Each thread takes its rows as one tile, if that suits.

    A packed weight is then read only once. So it is best packed just before that, by the thread
    that reads it, and never leaves that core's cache.
    """
    share = -(-rows // count)
    tile = round_up(share, ROW_GRAIN)
    gradient_bytes = demand.summed * demand.dtype.itemsize
    memory = tile * demand.row_bytes + 2 * demand.weight_bytes + gradient_bytes
    fits = tile <= min(SPLIT_TILE, demand.cached_rows) and count * memory <= 2 * SCRATCH_BYTES
    # In a run of steps, each thread has in its cache the weights that it has just updated.
    is_large = demand.weight_bytes > (CACHED_BYTES if steps or count == 1 else OWN_COPY_BYTES)
    is_plain = demand.passes <= 3 and not demand.looked_up
    beats_splitting = demand.passes == 1 and share >= FEWEST_OWN_ROWS
    if fits and is_large and is_plain and (beats_splitting or not splits_steps):
        return Sharing(tile, count, splits_steps=False, shares_packing=False, packs_late=True)
    return None


def _most_unpacked(demand: Demand) -> int:
    """The most rows for which packing the weights costs more than it saves.

    Without packing, each output needs a sum across lanes. Only long dot products hide that, and
    only wide vectors can take several rows at once. A layer with very few inputs is always packed.
    """
    lanes, registers = host().lanes(demand.dtype), host().blocking.registers
    sums = sum(n_out for n_out, n_in in demand.shapes if n_in > lanes // 2)
    most = max(registers, 4 * lanes if demand.weight_bytes > CACHED_BYTES else 0)
    return FEW_ROWS if lanes <= 4 else max(FEW_ROWS, min(most, demand.weights // max(1, 4 * sums)))
