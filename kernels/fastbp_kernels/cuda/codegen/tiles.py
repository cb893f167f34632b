"""The graph's operations on a tile of rows, as lines of a Triton kernel.

A tile has the shape (units, rows), which needs fewer registers than its transpose. The last tile is
padded with copies of the last row, whose weight is zero, so they add nothing and need no mask.
"""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ...engine import GRADIENT_COEFFICIENTS
from ...formulas.tracing import Expression
from ...graph.operations import Operations
from ...graph.slots import Slot
from .triton_source import SPELLINGS, TritonListing, constant, masked, over_units, padded, units


class Products(NamedTuple):
    """A way to multiply two tiles, as templates of source."""

    prepare: str
    """Converts a float32 tile to an operand."""
    transpose: str
    """Transposes an operand."""
    multiply: str
    """Multiplies two operands, giving a float32 tile."""
    bytes_each: int
    """The bytes that each number takes in an operand."""
    exact: bool
    """Whether it is as accurate as float32."""


_DOT = "tl.dot({}, {}, input_precision='%s')"

PRODUCTS = {
    "bf16x6": Products(
        "tile_math.split({})", "tile_math.split_trans({})", "tile_math.split_dot({}, {})", 6, True
    ),
    "ieee": Products("{}", "tl.trans({})", _DOT % "ieee", 4, True),
    "tf32": Products("tile_math.to_tf32({})", "tl.trans({})", _DOT % "tf32", 4, False),
    "bf16": Products("{}.to(tl.bfloat16)", "tl.trans({})", _DOT % "ieee", 2, False),
}
"""All but "ieee" run on tensor cores."""


class Tile(NamedTuple):
    """A variable of `width` units. For a slot it is a pointer, to `width` × `columns` numbers."""

    name: str
    width: int
    columns: int = 1

    @property
    def is_vector(self) -> bool:
        return 1 in (self.width, self.columns)

    def as_vector(self) -> "Tile":
        return Tile(self.name, self.width * self.columns)

    def places(self) -> tuple[str, str]:
        """A slot's addresses, and the mask that leaves out the padding."""
        rows = units(self.width)
        if self.columns == 1:
            return f"{self.name} + {rows}", f"{rows} < {self.width}"
        columns = f"tl.arange(0, {padded(self.columns)})[None, :]"
        real = f"({rows} < {self.width}) & ({columns} < {self.columns})"
        return f"{self.name} + {rows} * {self.columns} + {columns}", real


class TritonOperations(Operations[Tile]):
    """`code` is the body of the loop over tiles. `before` and `after` go around the loop.

    A matrix with one row or column is a vector, and is multiplied element by element: as an
    operand of a product it would be padded sixteenfold.
    """

    def __init__(self, products: Products, tile_rows: int) -> None:
        quick = {} if products.exact else {"tanh": "tile_math.quick_tanh({})"}
        self.code = TritonListing(SPELLINGS | quick)
        self.before: list[str] = []
        self.after: list[str] = []
        self.costs: list[str] = []
        """After the loop, these add up to the program's cost."""
        self._products, self._tile_rows = products, tile_rows
        self._sums: dict[Tile, str] = {}
        """For each slot of the gradient, the variable that adds it up."""
        self._arrays: dict[str, Tile] = {}
        # A tile is converted to an operand only once, however many products read it.
        self._operand = functools.cache(self._write_operand)
        self._weights = functools.cache(self._write_weights)

    def forward(self, A: Tile, W: Tile, b: Tile | None) -> Tile:
        if W.is_vector:
            Z = self._by_vector(A, W)
        else:
            Z = self._multiply(self._weights(W), self._operand(A))
        return Tile(self.code.let(Z if b is None else f"{Z} + {b.name}"), W.width)

    def exact_forward(self, A: Tile, W: Tile) -> Tile:
        if self._products.exact or W.is_vector:
            return self.forward(A, W, None)
        Z = PRODUCTS["ieee"].multiply.format(self._loaded(W), masked(A.name, A.width))
        return Tile(self.code.let(Z), W.width)

    def apply(
        self, expression: Expression, operands: Sequence[Tile], width: int, summed: bool = False
    ) -> Sequence[Tile]:
        results = self.code.apply(expression, [operand.name for operand in operands], width)
        if summed:
            terms = masked(self._whole(results.pop(), width).name, width)
            self.costs.append(f"tl.sum({self._accumulated(terms, width)})")
        return [self._whole(result, width) for result in results]

    def backward(self, D: Tile, W: Tile) -> Tile:
        if W.is_vector:
            dA = self._by_vector(D, W)
        else:
            dA = self._multiply(self._transposed(self._weights(W)), self._operand(D))
        return Tile(self.code.let(dA), W.columns)

    def reduce(self, D: Tile, A: Tile | None, into: Tile, adds: bool) -> None:
        if A is None or into.is_vector:
            into = into.as_vector()
            terms = D.name if A is None else f"{D.name} * {A.name}"
            shape, total = (padded(into.width), self._tile_rows), "tl.sum({}, 1)[:, None]"
        else:
            # Hopper's largest instruction needs the longer side first.
            flips = padded(A.width) > padded(D.width)
            left, right = (A, D) if flips else (D, A)
            terms = self._multiply(self._operand(left), self._transposed(self._operand(right)))
            shape = padded(left.width), padded(right.width)
            total = "tl.trans({})" if flips else "{}"
        if not adds:
            sums = self._sums[into] = self._ahead(f"tl.zeros({shape}, tl.float32)")
            addresses, real = into.places()
            self.after.append(f"tl.store({addresses}, {total.format(sums)}, {real})")
        self.code.lines.append(f"{self._sums[into]} += {terms}")

    def split(self, whole: Tile, widths: Sequence[int]) -> Sequence[Tile]:
        starts = accumulate(widths, initial=0)
        return [self._shifted(whole, *part) for part in zip(starts, widths, strict=False)]

    def join(self, parts: Sequence[Tile]) -> Tile:
        width, start = sum(part.width for part in parts), 0
        whole = "0.0"
        for part in parts:
            moved = part if part.width == 1 else self._shifted(part, -start, width)
            whole = self.code.let(f"tl.where({units(width)} >= {start}, {moved.name}, {whole})")
            start += part.width
        return Tile(whole, width)

    def read(self, name: str, width: int) -> Tile:
        if name not in self._arrays:
            if name == "places":
                loaded = "row.to(tl.float32)"
            elif name == "weights":
                loaded = "tl.where(inside, tl.load(weights + row, row < weighted, 1.0), 0.0)"
            else:
                unit = units(width)
                loaded = f"tl.load({name} + row * {width} + {unit}, {unit} < {width}, 0.0)"
            self._arrays[name] = Tile(self.code.let(loaded), width)
        return self._arrays[name]

    def basis(self, unit: int | None, width: int) -> Tile:
        place = -1 if unit is None else unit
        return self._whole(f"tl.where({units(width)} == {place}, 1.0, 0.0)", width)

    def count(self, first: float, width: int) -> Tile:
        steps = "" if width == 1 else f" + {units(width)}"
        return Tile(self._ahead(constant(first) + steps), width)

    def coefficient(self, name: str) -> Tile:
        return Tile(self._ahead(f"tl.load(coefficients + {GRADIENT_COEFFICIENTS.index(name)})"), 1)

    def parameter(self, slot: Slot) -> Tile:
        pointer = Tile(f"theta + {slot.start}", *slot.shape)
        return pointer if len(slot.shape) == 2 else Tile(self._loaded(pointer), slot.size)

    def gradient(self, slot: Slot) -> Tile:
        return Tile(f"sums + {slot.start}", slot.shape[0], math.prod(slot.shape[1:]))

    def store(self, pointer: str, tile: Tile) -> None:
        unit = units(tile.width)
        addresses = f"{pointer} + row * {tile.width} + {unit}"
        self.code.lines.append(
            f"tl.store({addresses}, {tile.name}, inside & ({unit} < {tile.width}))"
        )

    def check_finite(self, X: Tile) -> None:
        """Make the cost NaN unless X is finite."""
        self.costs.append(f"tl.sum({self._accumulated(f'{X.name} - {X.name}', X.width)})")

    def _by_vector(self, tile: Tile, W: Tile) -> str:
        """An outer product if the tile has one unit, and otherwise an inner product."""
        terms = f"{self._loaded(W.as_vector())} * {tile.name}"
        return terms if tile.width == 1 else over_units("sum", terms, tile.width)

    def _shifted(self, tile: Tile, start: int, width: int) -> Tile:
        """`width` of the tile's units, from `start` on. Those beyond its ends hold anything."""
        if width == 1:
            picked = (
                f"tl.sum(tl.where({units(tile.width)} == {start}, {tile.name}, 0.0), 0)[None, :]"
            )
        else:
            sources = self._whole(f"({units(width)} + {start}) & {padded(tile.width) - 1}", width)
            picked = f"tl.gather({tile.name}, {sources.name}, 0)"
        return Tile(self.code.let(picked), width)

    def _whole(self, value: str, width: int) -> Tile:
        """Broadcast a value to a tile, since a formula's result may be one row or one column."""
        shape = padded(width), self._tile_rows
        return Tile(self.code.let(f"tl.broadcast_to({value}, {shape})"), width)

    def _accumulated(self, terms: str, width: int) -> str:
        """Add the terms up over tiles, element by element. Threads combine them after the loop."""
        sums = self._ahead(f"tl.zeros({padded(width), self._tile_rows}, tl.float32)")
        self.code.lines.append(f"{sums} += {terms}")
        return sums

    def _ahead(self, expression: str) -> str:
        """A variable that is set before the loop."""
        with self.code.writing_to(self.before):
            return self.code.let(expression)

    def _loaded(self, slot: Tile) -> str:
        return self._ahead("tl.load({}, {}, 0.0)".format(*slot.places()))

    def _write_weights(self, W: Tile) -> str:
        return self._ahead(self._products.prepare.format(self._loaded(W)))

    def _write_operand(self, tile: Tile) -> str:
        return self.code.let(self._products.prepare.format(masked(tile.name, tile.width)))

    def _transposed(self, operand: str) -> str:
        return self._products.transpose.format(operand)

    def _multiply(self, left: str, right: str) -> str:
        return self._products.multiply.format(left, right)
