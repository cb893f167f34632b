"""NumPy with the rounding of the fused kernels below full precision, for their self-check."""

import numpy as np

from ..aliases import AnyArray, Array
from ..arrays.engine import NumpyBackend
from ..formulas import Formula
from ..formulas.tracing import expression_of

SIGNIFICANT_BITS = {"tf32": 11, "bf16": 8}
"""Of a product's factors. The other kinds of product do not round them."""

TANH_BITS = 11
"""The hardware's tanh is accurate to so many."""


def rounded(x: Array, bits: int) -> AnyArray:
    """The nearest numbers with so many significant bits."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)


class RoundingBackend(NumpyBackend):
    """With `rough_tanh`, a formula with a tanh is also no more accurate than it is in a kernel."""

    def __init__(self, products: str, rough_tanh: bool = False) -> None:
        self._bits = SIGNIFICANT_BITS.get(products)
        self._rough_tanh = rough_tanh and self._bits is not None

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        # A kernel multiplies by a vector without tensor cores, and so without rounding.
        if self._bits and 1 not in (*a.shape, *b.shape):
            a, b = rounded(a, self._bits), rounded(b, self._bits)
        return super().matmul(a, b, out)

    def apply(self, formula: Formula, *operands: Array) -> tuple[Array, ...]:
        results = super().apply(formula, *operands)
        instructions = expression_of(formula, len(operands)).instructions
        if self._rough_tanh and any(instruction.op == "tanh" for instruction in instructions):
            return tuple(rounded(result, TANH_BITS) for result in results)
        return results
