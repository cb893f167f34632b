"""Formulas as CuPy elementwise kernels, for the per-layer route."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ...aliases import Array
from ...formulas.tracing import ROW_REDUCTIONS, Expression, Instruction
from .listing import Listing

if TYPE_CHECKING:
    from ..card import Card

SPELLINGS = {
    "where": "{} ? {} : {}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "minimum": "{0} > {1} ? {1} : {0}",
    "abs": "fabs({})",
    "to_word": "unsigned({})",
    "from_word": "T({})",
}


class CudaListing(Listing):
    def assignment(self, name: str, expression: str) -> str:
        return f"auto {name} = {expression};"

    def expression(self, instruction: Instruction, operands: list[str]) -> str:
        if instruction.op == "word":
            return f"unsigned({instruction.value})"
        if instruction.op == "constant":
            # NVRTC has no names for infinity and NaN, so they are spelt as quotients.
            x = instruction.value
            return f"T({x!r})" if math.isfinite(x) else f"T({(x > 0) - (x < 0)}) / T(0)"
        return SPELLINGS.get(instruction.op, f"{instruction.op}({{}})").format(*operands)


def source(
    expression: Expression, known: tuple[int, ...], wanted: tuple[int, ...]
) -> tuple[str, str, str]:
    """The inputs, outputs and body of a kernel from the `known` instructions to the `wanted`."""
    listing = CudaListing()
    results = listing.formula(expression, {i: f"x{i}" for i in known}, wanted)
    stores = [f"y{i} = {result};" for i, result in zip(wanted, results, strict=True)]
    inputs, outputs = ", ".join(f"T x{i}" for i in known), ", ".join(f"T y{i}" for i in wanted)
    return inputs, outputs, "\n".join([*listing.lines, *stores])


@functools.lru_cache(maxsize=1024)
def _kernel(
    card: Card, expression: Expression, known: tuple[int, ...], wanted: tuple[int, ...]
) -> Callable[..., tuple[Array, ...]]:
    return card.elementwise(*source(expression, known, wanted))


def run(card: Card, expression: Expression, operands: tuple[Array, ...]) -> tuple[Array, ...]:
    """One kernel for the whole formula, after one for each reduction along the rows."""
    known = dict(enumerate(operands))
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))

    def compute(indices: tuple[int, ...]) -> tuple[Array, ...]:
        """The values of these instructions, each broadcast to the whole shape."""
        whole = {index: value for index, value in known.items() if value.shape == shape}
        if missing := tuple(sorted(set(indices) - set(whole))):
            results = _kernel(card, expression, tuple(known), missing)(*known.values())
            whole.update(zip(missing, results, strict=True))
        return tuple(whole[index] for index in indices)

    for index, instruction in enumerate(expression.instructions):
        if instruction.op in ROW_REDUCTIONS:
            known[index] = getattr(card.xp, instruction.op)(
                *compute(instruction.operands), axis=1, keepdims=True
            )
    return compute(expression.outputs)
