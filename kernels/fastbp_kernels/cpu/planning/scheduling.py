"""How many threads a batch gets, and how they share it: whatever a rough model finds quickest.

Times are in nanoseconds. Those of one or two threads were measured on Zen 5, and how a barrier
grows with more threads is from published figures.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...aliases import DType
from ...graph.nodes import Backward, Forward, Graph, Read, Reduce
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

CACHED_BYTES = min([LARGEST_CACHE, *topology.caches(2)])
"""How much a core can keep in its level-2 cache."""

SCRATCH_BYTES, THREAD_BYTES = 1 << 25, 1 << 21
"""The first bounds the copies of the weights. It also bounds all the tiles and gradients together,
with the second added for each thread."""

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

READING_ROWS, PACKING_ROWS, UPDATE_ROWS = 5, 16, 8
"""Reading, packing and updating the weights each cost as much as so many more rows."""

UNPACKED = 1.3
"""How many times as long products take on weights that are not packed."""

FAR = 3
"""How many times as long a byte takes between cores that share no cache, as on two chiplets."""

LOOKUP_COST = 16
"""How many weights of a product cost as much as one number from a table."""

GATHERING = 12
"""The time to fetch one shuffled row from memory."""

BARRIER, WAKING = 700, 6000
"""The time of a barrier between two threads, and for the caller to wake each thread in turn."""

THRIFT = 0.25
"""A time counts for as much more as this power of its threads. So twice the threads must be a fifth
quicker, which also leaves a margin for the model's errors."""


class Machine(NamedTuple):
    """Up to how many threads the cores are alike. By default, any number."""

    fast: float = math.inf
    """With more, some are on efficiency cores."""
    near: float = math.inf
    """With more, not all share one level-3 cache."""


@functools.cache
def this_machine() -> Machine:
    cores, caches = topology.cores(), len(topology.caches(3))
    if not cores:
        return Machine()
    fast = cores.fast if cores.fast < cores.total else math.inf
    return Machine(fast, cores.total / caches if caches > 1 else math.inf)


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
    tile_steps: int = 2
    """About how many steps a tile takes. Threads that split them have a barrier after each."""
    has_plain_update: bool = True
    """Whether its update is cheap enough for each thread to repeat, as SOAP's is not."""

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

    def rows_within(self, threads: int, row_shares: int) -> int:
        """The most rows in a tile, if each share of the rows has that tile and a gradient."""
        memory = (SCRATCH_BYTES + threads * THREAD_BYTES) // row_shares
        return (memory - self.summed * self.dtype.itemsize) // self.row_bytes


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
        tile_steps=sum(bool(n.inputs) or isinstance(n, Read) for n in graph.nodes) or 1,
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


def sharing(demand: Demand, rows: int, threads: int, steps: int = 0) -> Sharing:
    """How to share a batch of `rows`. In training, `steps` is how many batches one call takes."""
    return Batch(demand, rows, steps, this_machine()).sharing(threads)


def seconds(demand: Demand, rows: int, threads: int, steps: int = 0) -> float:
    """The time of one batch."""
    batch = Batch(demand, rows, steps, this_machine())
    return 1e-9 * batch.time(batch.quickest(threads))


class Batch(NamedTuple):
    """The model of one batch on one machine."""

    demand: Demand
    rows: int
    steps: int
    machine: Machine

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (A batch is a plain value.)
    def sharing(self, threads: int) -> Sharing:
        best = self.quickest(threads)
        if not best.packs:
            return best
        if single := self._in_single_tiles(best):
            return single

        # For a small price, more partitions let a quick core take over from a slow one.
        others = self._ways(best.threads) if self.demand.summed else []
        cheap = [way for way in others if self.time(way) < 1.06 * self.time(best)]
        return max([best, *cheap], key=lambda way: way.partitions)

    def quickest(self, threads: int) -> Sharing:
        """It leaves out any threads that would gain little."""
        ways = (way for count in range(1, threads + 1) for way in self._ways(count))
        return min(filter(self._is_safe, ways), key=lambda w: self.time(w) * w.threads**THRIFT)

    def time(self, way: Sharing, distance: float = 1) -> float:
        """`distance` is `FAR` to assume that no two threads share a cache."""
        work, count = self.work(), way.threads
        if count == 1:
            return work
        distance = FAR if count > self.machine.near else distance
        waiting = self.barriers(way) * BARRIER * (6 + count) / 8
        together = distance * (waiting + self.bytes_taken_in(way) * SHARING)
        alone = self._rows_of_products(UPDATE_ROWS) * (1 - 1 / count) if way.own_updates else 0
        return work / count + alone + together + (count - 1) * WAKING / max(1, self.steps)

    def work(self) -> float:
        """One thread's time."""
        demand, rows, each = self.demand, self.rows, self.demand.dtype.itemsize * MULTIPLYING

        one_pass = (
            each * rows * (demand.weights + 12 * demand.units) * (1 if self._packs else UNPACKED)
        )
        one_pass += each * LOOKUP_COST * rows * demand.looked_up
        once = rows * GATHERING + each * 8 * demand.tabled if self.steps else 0
        overhead = (PACKING_ROWS if self._packs else READING_ROWS) + UPDATE_ROWS * bool(self.steps)
        return demand.passes * one_pass + once + self._rows_of_products(overhead)

    def barriers(self, way: Sharing) -> int:
        """One follows the packing if that is shared, and one the sum of the gradients."""
        around = (way.packs and way.shares_packing) + (
            self.demand.summed > 0 and not way.own_updates
        )
        if not way.splits_steps:
            return around + 1
        return around + self.demand.tile_steps * -(-self.rows // (way.groups * way.tile_rows))

    def bytes_taken_in(self, way: Sharing) -> float:
        """By each thread, of what others have written.

        Within a group, it reads all of the activations, and its own columns of the weights. It has
        itself written a part of each.
        """
        demand, groups = self.demand, way.groups if way.splits_steps else way.threads
        if way.own_updates:
            return (way.threads - 1) * demand.weight_bytes
        in_group = way.threads // groups
        activations = self.rows * demand.units * demand.dtype.itemsize / groups
        weights = demand.weight_bytes / in_group
        return demand.passes * (activations * (1 - 1 / in_group) + weights * (1 - 1 / groups))

    def _rows_of_products(self, rows: float) -> float:
        return self.demand.passes * rows * self.demand.weight_bytes * MULTIPLYING

    @property
    def _packs(self) -> bool:
        return min(self.rows, self.demand.room) > _most_unpacked(self.demand)

    def _ways(self, count: int) -> Iterator[Sharing]:
        """Those for so many threads that scratch memory has room for."""
        demand = self.demand
        if not self._packs:
            yield Sharing(min(demand.room, _most_unpacked(demand)), count, count > 1, packs=False)
            return
        if count == 1 or demand.rows_within(count, count) >= demand.own_tile:
            yield (own := self._on_own_rows(count))
            is_plain = demand.has_plain_update and not (own.shares_packing or demand.looked_up)
            if is_plain and self.steps > 1 and own.partitions == count:
                yield own._replace(own_updates=True)
        for groups in (n for n in range(1, count) if count % n == 0):
            room = demand.rows_within(count, groups) // ROW_GRAIN * ROW_GRAIN
            if groups == 1 or room >= demand.own_tile:
                yield self._in_groups(
                    count, groups, min(SPLIT_TILE, room) if groups > 1 else SPLIT_TILE
                )

    def _is_safe(self, way: Sharing) -> bool:
        """Whether it also holds up on cores that are slower, or further apart, than the model's."""
        # At each barrier all wait for the slowest core, unless shares are long enough to steal.
        between_barriers = self.work() / way.threads / self.barriers(way)
        if way.threads > self.machine.fast and between_barriers < LEAST_SPLIT_SHARE:
            return False
        # Sharing a small batch may just pay between neighbours, and take twice one thread's time
        # between far cores, where the system may always put them.
        has_many_barriers = way.splits_steps or self.steps > 1
        return not (way.packs and has_many_barriers) or self.time(way, FAR) <= self.work()

    def _in_groups(self, count: int, groups: int, most: int) -> Sharing:
        demand, rows = self.demand, -(-self.rows // groups)
        tile = _tile(demand, rows, most)
        products = demand.passes * max(1, len(demand.shapes)) * max(1, rows / tile)
        partitions = 3 if self.work() / products / (3 * count) >= LEAST_SPLIT_SHARE else 1
        return Sharing(tile, count, True, partitions_per_thread=partitions, groups=groups)

    def _on_own_rows(self, count: int) -> Sharing:
        demand, partitions = self.demand, 1
        tile = _tile(demand, self.rows, demand.own_tile)
        if count == 1:
            return Sharing(tile, count, splits_steps=False)
        for each, fewest_tiles in TILES_PER_PARTITION.items():
            has_room = demand.rows_within(count, each * count) >= demand.own_tile
            if has_room and each * count * fewest_tiles * tile <= self.rows:
                partitions = max(partitions, each)

        # With a shared table there is a barrier before the tiles anyway, so shared packing is free.
        together = demand.weight_bytes > OWN_COPY_BYTES or demand.tabled > 0
        return Sharing(
            tile, count, False, partitions_per_thread=partitions, shares_packing=together
        )

    def _in_single_tiles(self, way: Sharing) -> Sharing | None:
        """Each thread takes its rows as one tile, if that suits.

        A packed weight is then read only once. So it is best packed just before that, by the thread
        that reads it, and never leaves that core's cache.
        """
        demand, count, steps = self.demand, way.threads, self.steps
        share = -(-self.rows // count)
        tile = round_up(share, ROW_GRAIN)
        gradient_bytes = demand.summed * demand.dtype.itemsize
        memory = tile * demand.row_bytes + 2 * demand.weight_bytes + gradient_bytes
        fits = tile <= min(SPLIT_TILE, demand.cached_rows) and count * memory <= 2 * SCRATCH_BYTES
        # In a run of steps, each thread has in its cache the weights that it has just updated.
        is_large = demand.weight_bytes > (CACHED_BYTES if steps or count == 1 else OWN_COPY_BYTES)
        is_plain = demand.passes <= 3 and not demand.looked_up
        beats_splitting = demand.passes == 1 and share >= FEWEST_OWN_ROWS
        if fits and is_large and is_plain and (beats_splitting or not way.splits_steps):
            return Sharing(tile, count, splits_steps=False, shares_packing=False, packs_late=True)
        return None


def _tile(demand: Demand, rows: int, most: int) -> int:
    tile = min(most, round_up(rows, ROW_GRAIN))
    return tile if tile <= demand.room else demand.room // FEW_ROWS * FEW_ROWS


def _most_unpacked(demand: Demand) -> int:
    """The most rows for which packing the weights costs more than it saves.

    Without packing, each output needs a sum across lanes. Only long dot products hide that, and
    only wide vectors can take several rows at once. A layer with very few inputs is always packed.
    """
    lanes, registers = host().lanes(demand.dtype), host().blocking.registers
    sums = sum(n_out for n_out, n_in in demand.shapes if n_in > lanes // 2)
    most = max(registers, 4 * lanes if demand.weight_bytes > CACHED_BYTES else 0)
    return FEW_ROWS if lanes <= 4 else max(FEW_ROWS, min(most, demand.weights // max(1, 4 * sums)))
