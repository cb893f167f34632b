"""Functions that the generated kernels need and Triton's language lacks."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def expm1(x: tl.tensor) -> tl.tensor:
    series = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))
    return tl.where(tl.abs(x) < 0.25, x + x * x * series, tl.exp(x) - 1)


@triton.jit  # type: ignore[untyped-decorator]
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero it uses the series, since the closed form loses digits there."""
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    odds = tl.exp(-2 * tl.abs(x))
    size = (1 - odds) / (1 + odds)
    return tl.where(square < 0.09, x + x * square * series, tl.where(x < 0, -size, size))


@triton.jit  # type: ignore[untyped-decorator]
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return tl.log(rounded) + tl.where(tl.abs(lost) < 1, lost, 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to the nearest tf32. Tensor cores would truncate, which doubles the error."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit  # type: ignore[untyped-decorator]
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's tanh: one instruction, accurate to 11 bits, as tf32 is."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit  # type: ignore[untyped-decorator]
def _leading(x: tl.tensor) -> tl.tuple:
    """x truncated to a bfloat16, and the remainder. Masking bits is quicker than converting."""
    bits = x.to(tl.int32, bitcast=True)
    rest = x - (bits & -0x10000).to(tl.float32, bitcast=True)
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), rest


@triton.jit  # type: ignore[untyped-decorator]
def split(x: tl.tensor) -> tl.tuple:
    """Three bfloat16 parts, whose sum is exactly x."""
    high, rest = _leading(x)
    middle, rest = _leading(rest)
    low, rest = _leading(rest)
    return high, middle, low


@triton.jit  # type: ignore[untyped-decorator]
def split_trans(x: tl.tuple) -> tl.tuple:
    return tl.trans(x[0]), tl.trans(x[1]), tl.trans(x[2])


@triton.jit  # type: ignore[untyped-decorator]
def split_dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """A float32 product on tensor cores: the six largest products of parts, smallest first.

    Tensor cores truncate as they add, so a long sum would drift in them. This one starts from zero,
    and a sum over tiles is kept outside.
    """
    total = tl.dot(a[0], b[2])
    total = tl.dot(a[1], b[1], total)
    total = tl.dot(a[2], b[0], total)
    total = tl.dot(a[0], b[1], total)
    total = tl.dot(a[1], b[0], total)
    return tl.dot(a[0], b[0], total)
