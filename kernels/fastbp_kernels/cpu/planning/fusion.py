"""Merges a formula with the product before it, so that the two are one step."""

import functools
import operator
from collections.abc import Sequence

from ...formulas.tracing import ROW_REDUCTIONS, Expression, Tracer
from ..microkernels.elementwise import Elementwise
from ..microkernels.products import OuterProducts
from ..runtime import tables
from ..runtime.matrix import Matrix
from ..runtime.program import KernelCall

LENGTHY = ROW_REDUCTIONS | {"cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh"}
"""Functions whose code is too long to repeat for each register of a product's block."""

MOST_FUSED = 16
"""A formula with more instructions than this is also too long."""


def last_product(calls: Sequence[KernelCall]) -> Matrix | None:
    """The result of the last step, if that is a product that could still take an epilogue."""
    if calls and isinstance(kernel := calls[-1].kernel, OuterProducts) and not kernel.epilogue:
        return calls[-1].operands[0]
    return None


def fuse_epilogue(
    calls: list[KernelCall],
    expression: Expression,
    inputs: Sequence[Matrix],
    outputs: Sequence[Matrix],
) -> bool:
    """Have the last product apply a short formula in its registers. Returns whether it could."""
    product = last_product(calls)
    is_short = len(expression.instructions) <= MOST_FUSED and not expression.uses(LENGTHY)
    if not (product and is_short and product in inputs and list(outputs) == [product]):
        return False
    last = calls[-1]
    dtype = last.kernel.dtype
    if not all(matrix.padded and matrix.column_stride == dtype.itemsize for matrix in inputs):
        return False

    # An epilogue's first operand is the product.
    xp, order = Tracer(), list(dict.fromkeys([product, *inputs]))
    symbols = dict(zip(order, xp.inputs(len(order)), strict=True))
    results = expression(xp, *(symbols[matrix] for matrix in inputs))
    epilogue = xp.expression(list(symbols.values()), results)
    kernel = OuterProducts(dtype, epilogue, paired=last.operands[1].paired)
    calls[-1] = last._replace(kernel=kernel, operands=[*last.operands, *order[1:]])
    return True


def with_sum_of_partitions(
    calls: Sequence[KernelCall],
) -> tuple[Expression, list[Matrix], Sequence[Matrix], bool] | None:
    """A formula to replace the first two steps, with its inputs, outputs and `summed`.

    That applies where a product adds up the partitions' gradients, and only the next formula reads
    the sum. Adding them in the formula saves a barrier, and hides the wait for other cores' memory.
    """
    if len(calls) < 2 or not isinstance(calls[0].kernel, OuterProducts):
        return None
    (total, _, partitions, _), (kernel, operands, *_) = calls[0].operands, calls[1]
    if not isinstance(kernel, Elementwise) or total.region >= tables.FIRST_ARGUMENT:
        return None
    later = (m.offset for call in calls[2:] for m in call.operands if m.region == total.region)
    if any(
        0 <= offset - total.offset < total.columns.fixed * total.column_stride for offset in later
    ):
        return None
    formula = kernel.expression
    inputs, outputs = operands[: formula.arity], operands[formula.arity :]
    if total not in inputs or formula.uses(ROW_REDUCTIONS):
        return None

    rows = (partitions.row_span(i, i + 1) for i in range(partitions.rows.fixed))
    terms = [row._replace(row_stride=total.row_stride, padded=False) for row in rows]
    xp, order = Tracer(), [*terms, *(matrix for matrix in inputs if matrix != total)]
    symbols = xp.inputs(len(order))
    known = dict(zip(order, symbols, strict=True))
    known[total] = functools.reduce(operator.add, symbols[: len(terms)])
    fused = xp.expression(symbols, formula(xp, *(known[matrix] for matrix in inputs)))
    return fused, order, outputs, kernel.summed
