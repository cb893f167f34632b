"""Vectors with a pair of bfloat16 numbers in each float32 lane, the first in the low bits.

One instruction multiplies two such vectors and adds both products of each lane to a float32 sum.
On a CPU without that instruction it is emulated, slowly, so that the tests can run anywhere.
"""

import functools

from llvmlite import ir

from . import compiler, versions
from .simd import I32, Raw, Vector, call
from .target import Target

I16 = ir.IntType(16)

ROUNDING = """
define <4 x bfloat> @rounded(<4 x float> %x) {
  %result = fptrunc <4 x float> %x to <4 x bfloat>
  ret <4 x bfloat> %result
}
"""


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


class _Rounding:
    auto_vectorise = False

    def source(self, target: Target) -> tuple[str, str]:
        return ROUNDING, "rounded"


@functools.cache
def is_native(target: Target) -> bool:
    """Whether the CPU has AVX-512 BF16, or Arm's BF16 extension, and LLVM can use it."""
    if versions.IS_LLVM_15:
        return False
    if target.is_x86:
        return target.blocking.vector_bytes == 64 and "+avx512bf16" in target.features.split(",")
    # An Arm model's name may imply the extension, so see which instructions LLVM emits for it.
    return target.blocking.vector_bytes == 16 and "bfcvt" in compiler.assembly(_Rounding(), target)


def pays(target: Target) -> bool:
    """Whether the CPU has the instructions, and multiplies quicker with them than in float32.

    Intel's and Apple's cores have them, but multiply no faster with them, and mostly half as fast.
    """
    is_quick = target.cpu.startswith("znver") if target.is_x86 else "apple" not in target.cpu
    return is_quick and is_native(target)


def paired(x: Vector, target: Target) -> Vector:
    """Round to the nearest bfloat16, with ties to even, and pack each two neighbours in a lane."""
    pairs = ir.VectorType(ir.FloatType(), x.lanes // 2)
    return x.like(x.builder.bitcast(_rounded(x, target).raw, pairs))


def interleaved(first: Vector, second: Vector, target: Target) -> Vector:
    """As `paired`, with one number of each pair from each vector."""
    indices = [lane + offset for lane in range(first.lanes) for offset in (0, first.lanes)]
    halves = _rounded(first, target).shuffle(_rounded(second, target), indices)
    return first.like(first.builder.bitcast(halves.raw, first.raw.type))


def dot_add(a: Vector, b: Vector, addend: Vector, target: Target) -> Vector:
    """In each lane, the addend plus the dot product of a's pair and b's."""
    if not is_native(target):
        for x, y in zip(_unpaired(a), _unpaired(b), strict=True):
            addend = x.multiply_add(y, addend)
        return addend
    builder, numbers = a.builder, ir.VectorType(BFLOAT, 2 * a.lanes)
    x86, arm = "llvm.x86.avx512bf16.dpbf16ps.512", "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    factors = (builder.bitcast(factor.raw, numbers) for factor in (a, b))
    return a.like(call(builder, x86 if target.is_x86 else arm, a.raw.type, addend.raw, *factors))


def _rounded(x: Vector, target: Target) -> Vector:
    """The 16 bits of each lane's nearest bfloat16."""
    builder, halves = x.builder, ir.VectorType(I16, x.lanes)
    if is_native(target):
        numbers = builder.fptrunc(x.raw, ir.VectorType(BFLOAT, x.lanes))
        return x.like(builder.bitcast(numbers, halves))
    # Add just under half of the last place that is kept, and a whole half if that place is odd.
    bits = x.as_integers()
    is_odd = builder.and_(builder.lshr(bits, _words(x, 16)), _words(x, 1))
    nudged = builder.add(bits, builder.add(is_odd, _words(x, 0x7FFF)))
    kept = builder.select(x.compare("==", x).raw, nudged, _words(x, 0x7FC00000))
    return x.like(builder.trunc(builder.lshr(kept, _words(x, 16)), halves))


def _unpaired(pairs: Vector) -> tuple[Vector, Vector]:
    builder, bits = pairs.builder, pairs.as_integers()
    first = builder.shl(bits, _words(pairs, 16))
    second = builder.and_(bits, _words(pairs, -0x10000))
    return pairs.from_integers(first), pairs.from_integers(second)


def _words(like: Vector, value: int) -> Raw:
    return ir.VectorType(I32, like.lanes)([value] * like.lanes)
