"""What all the Triton kernels share: their form, and how a formula is spelt in them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...formulas.tracing import ROW_REDUCTIONS, Expression, Instruction
from .listing import Listing

NAME = "fused"
FLOATS, DOUBLES, INTEGER = "*fp32", "*fp64", "i64"

SPELLINGS = {
    "where": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "sqrt": "tl.sqrt_rn({})",
    "erf": "tl.erf({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "expm1": "tile_math.expm1({})",
    "log1p": "tile_math.log1p({})",
    "tanh": "tile_math.tanh({})",
    "maximum": "tl.where({0} < {1}, {1}, {0})",
    "minimum": "tl.where({0} > {1}, {1}, {0})",
    "to_word": "{}.to(tl.uint32)",
    "from_word": "{}.to(tl.float32)",
}

SMALLEST_SIDE = 16
"""Triton multiplies no operand with a shorter side."""


class Kernel(NamedTuple):
    signature: tuple[tuple[str, str], ...]
    """Each parameter's name and type."""
    body: tuple[str, ...]
    warps: int
    pipeline_stages: int = 1

    @property
    def source(self) -> str:
        head = f"def {NAME}({', '.join(name for name, _ in self.signature)}):"
        return "\n    ".join([head, *self.body]) + "\n"

    def along_members(self, strides: dict[str, int | str]) -> "Kernel":
        """The kernel with members along the grid's second axis, their arrays `strides` apart."""
        moves = (f"{pointer} += member * {stride}" for pointer, stride in strides.items())
        return self._replace(body=("member = tl.program_id(1).to(tl.int64)", *moves, *self.body))


def padded(width: int) -> int:
    """The side of a Triton tensor, which is a power of two. A width of 1 stays, to broadcast."""
    return 1 if width == 1 else max(SMALLEST_SIDE, 1 << (width - 1).bit_length())


def units(width: int) -> str:
    return f"tl.arange(0, {padded(width)})[:, None]"


def constant(value: float) -> str:
    return f"tl.full((1, 1), float('{float(value)!r}'), tl.float32)"


def masked(tile: str, width: int) -> str:
    """The tile with zeros in its padding, where a formula may have left any value."""
    return tile if width == padded(width) else f"tl.where({units(width)} < {width}, {tile}, 0.0)"


def over_units(reduction: str, tile: str, width: int) -> str:
    """Each row's "sum" or "max"."""
    neutral = "0.0" if reduction == "sum" else "float('-inf')"
    whole = f"tl.where({units(width)} < {width}, {tile}, {neutral})"
    return f"tl.{reduction}({whole}, 0)[None, :]"


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class TritonListing(Listing):
    def __init__(self, spellings: Mapping[str, str] = SPELLINGS) -> None:
        super().__init__()
        self._spellings, self._width = spellings, 0

    def assignment(self, name: str, expression: str) -> str:
        return f"{name} = {expression}"

    def expression(self, instruction: Instruction, operands: list[str]) -> str:
        if instruction.op == "constant":
            return constant(instruction.value)
        if instruction.op == "word":
            return f"tl.full((1, 1), {instruction.value}, tl.uint32)"
        if instruction.op in ROW_REDUCTIONS:
            return over_units(instruction.op, operands[0], self._width)
        return self._spellings[instruction.op].format(*operands)

    def apply(self, expression: Expression, operands: Sequence[str], width: int) -> list[str]:
        """Write a formula, and return its outputs' variables. Reductions cover `width` units."""
        self._width = width
        return self.formula(expression, dict(enumerate(operands)), expression.outputs)

    @contextmanager
    def writing_to(self, lines: list[str]) -> Iterator[None]:
        outer, self.lines = self.lines, lines
        yield
        self.lines = outer
