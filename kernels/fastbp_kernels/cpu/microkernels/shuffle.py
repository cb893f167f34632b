"""The order of an epoch's rows. Each place's row is a function of that place, so threads share it.

The function is a Feistel network. A place is cut into a low and a high part, and each in turn has a
hash of the other added to it, modulo its own range. Every such round can be undone, so the whole is
a permutation. The two ranges hold a few more places than there are rows, and a result beyond the
last row goes through the network again.
"""

from dataclasses import dataclass

from llvmlite import ir

from ..codegen.simd import I1, I32, I64, Cursor, Int, Raw, Variable, Vector, call, splat
from .microkernel import KernelFrame, Microkernel

MULTIPLIERS = 0x7FEB352D, 0x846CA68B
"""From Chris Wellons's hash prospector."""


def network_for(count: int) -> tuple[int, int, int]:
    """The bits of the low part, the range of the high one, and the rounds that each part has.

    Two places that share a part stay alike for a round about once in its range, so short parts need
    more rounds.
    """
    bits = max(3, count.bit_length() // 2)
    return bits, max(8, -(-count >> bits)), max(3, -(-16 // bits))


@dataclass(frozen=True)
class Shuffle(Microkernel):
    """Operands, in int64, are the order, the seed, the count with its network, and any items."""

    of_items: bool
    """Whether it permutes the items, and not the numbers from 0 up."""

    def roles(self) -> list[str]:
        return ["order", "seed", "sizes", *["items"] * self.of_items]

    def emit(self, frame: KernelFrame) -> None:
        builder, lanes = frame.builder, 4 * frame.lanes  # Long vectors hide the rounds' latency.
        order, seed, sizes, *items = frame.operands(3 + self.of_items)
        count, *shape = ((sizes.start + 8 * i).integer() for i in range(4))
        network = _FeistelNetwork(builder, lanes, seed.start.integer(), *shape)
        last = splat(builder, (count - 1).raw, lanes)

        for first, _, mask in frame.columns().vectors(lanes):
            places = builder.add(splat(builder, first.raw, lanes), last.type(list(range(lanes))))
            places = builder.select(builder.icmp_signed(">", places, last), last, places)
            (order.start + first * 8).store(network.within(last, places), mask)
        if items:
            with frame.columns().strides(1) as j:
                place = order.start + j * 8
                place.store((items[0].start + place.integer() * 8).load(ir.VectorType(I64, 1)))


class _FeistelNetwork:
    def __init__(
        self, builder: Raw, lanes: int, seed: Int, bits: Int, high_range: Int, rounds: Int
    ) -> None:
        self.builder, self.lanes, self.seed, self.rounds = builder, lanes, seed, rounds
        self.words, self.longs = ir.VectorType(I32, lanes), ir.VectorType(I64, lanes)
        self.bits = splat(builder, bits.raw, lanes)
        self.high_range = self._words(high_range.raw)
        self.low_mask = self._words(builder.sub(builder.shl(I64(1), bits.raw), I64(1)))
        self.spare_bits = self._words(builder.sub(I64(32), bits.raw))

    def within(self, last: Raw, places: Raw) -> Vector:
        """Apply the network until no lane is beyond `last`."""
        builder = self.builder
        result = Variable(Vector(builder, places))
        pending = Variable(Vector(builder, ir.VectorType(I1, self.lanes)([True] * self.lanes)))
        again, done = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(again)

        builder.position_at_end(again)
        moved = Vector(builder, self._permuted(result.value.raw))
        result.value = result.value.replace(pending.value, moved)
        pending.value = Vector(builder, builder.icmp_signed(">", result.value.raw, last))
        any_lane = f"llvm.vector.reduce.or.v{self.lanes}i1"
        builder.cbranch(call(builder, any_lane, I1, pending.value.raw), again, done)

        builder.position_at_end(done)
        return result.value

    def _permuted(self, places: Raw) -> Raw:
        b, words, longs = self.builder, self.words, self.longs
        lows = Variable(Vector(b, b.and_(b.trunc(places, words), self.low_mask)))
        highs = Variable(Vector(b, b.trunc(b.lshr(places, self.bits), words)))
        with Cursor(Int(b, I64(0)), self.rounds).strides(1) as number:
            keys, high = _split_mix(self.seed, number), highs.value.raw
            low = b.xor(lows.value.raw, b.lshr(self._hash(high, keys), self.spare_bits))

            # The upper half of this product is evenly spread below the range.
            hashed = self._hash(low, b.lshr(keys, I64(32)))
            product = b.mul(b.zext(hashed, longs), b.zext(self.high_range, longs))
            high = b.add(high, b.trunc(b.lshr(product, longs([32] * self.lanes)), words))
            wrapped = b.sub(high, self.high_range)
            high = b.select(b.icmp_unsigned("<", wrapped, high), wrapped, high)
            lows.value, highs.value = Vector(b, low), Vector(b, high)
        low, high = (b.zext(part.value.raw, longs) for part in (lows, highs))
        return b.or_(b.shl(high, self.bits), low)

    def _hash(self, x: Raw, key: Raw) -> Raw:
        """Its upper bits depend on all of x, and of the key's lower half."""
        builder = self.builder
        first, second, shift = (self.words([n] * self.lanes) for n in (*MULTIPLIERS, 15))
        x = builder.mul(builder.xor(x, self._words(key)), first)
        return builder.mul(builder.xor(x, builder.lshr(x, shift)), second)

    def _words(self, integer: Raw) -> Raw:
        return splat(self.builder, self.builder.trunc(integer, I32), self.lanes)


def _split_mix(seed: Int, number: Int) -> Raw:
    """SplitMix64's output of that number."""
    builder, bits = seed.builder, (seed + (number + 1) * 0x9E3779B97F4A7C15).raw
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, I64(shift))), I64(multiplier))
    return bits
