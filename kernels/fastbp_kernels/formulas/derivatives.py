"""The derivatives of formulas: one table of rules, and a walk over it in each direction.

Both walks add to the trace that they read, so their results can be differentiated again. None
stands for a derivative that is zero whatever the operands are.

Users guard their formulas, as in `sqrt(maximum(z, 0))` or `where(z > 0, log(z), 0)`, and there the
chain rule multiplies zero by infinity or NaN. So in a `guarded` trace a zero factor gives zero, and
a root has the derivative 0 at 0, as `abs` has. The built-in formulas need neither, and pay nothing.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from . import Namespace, Quantity
from .tracing import GUARDED_PRODUCT, OVERRIDE, POWER, Instruction, Symbol, Tracer, ancestors

Rule: TypeAlias = Callable[..., Quantity] | None
"""`rule(xp, d, result, *operands)` is d times the result's derivative by one of the operands.

That derivative is a symmetric matrix, diagonal for all but `sum`, so d may be a change in the
operand on its way forward or a gradient of the result on its way back.
"""


def _times(xp: Tracer, d: Symbol, factor: Symbol) -> Quantity:
    """One product of the chain rule.

    The guard is an instruction with a rule of its own. Written with `where`, it would have the
    wrong derivative at a factor that only passes through zero.
    """
    factors = [xp.instructions[x.index] for x in (d, factor)]
    is_harmless = any(x.op == "constant" and 0 < abs(x.value) < math.inf for x in factors)
    return xp.apply(GUARDED_PRODUCT, d, factor) if xp.guarded and not is_harmless else d * factor


def _sqrt_derivative(xp: Tracer, root: Symbol) -> Quantity:
    return xp.where(root == 0, 0, 0.5 / root) if xp.guarded else 0.5 / root


def _power_derivative(xp: Tracer, x: Symbol, exponent: Symbol) -> Quantity:
    """Through exp and log it would be p xᵖ / x, whose parts overflow long before it does."""
    p = xp.instructions[exponent.index].value
    return xp.where(x == 0, 0, p * x ** (p - 1))


def _if_above(xp: Namespace, d: Quantity, x: Quantity, y: Quantity) -> Quantity:
    """d where x > y, and half of it at a tie. Kinks that cancel, as in max(z, 0) − |z| / 2, then
    cancel at zero too."""
    return xp.where(x > y, d, xp.where(x < y, 0, 0.5 * d))


_PRODUCT_RULES: tuple[Rule, Rule] = (
    lambda xp, d, r, x, y: _times(xp, d, y),
    lambda xp, d, r, x, y: _times(xp, d, x),
)

RULES: dict[str, tuple[Rule, ...]] = {
    "add": (lambda xp, d, r, x, y: d, lambda xp, d, r, x, y: d),
    "subtract": (lambda xp, d, r, x, y: d, lambda xp, d, r, x, y: -d),
    "multiply": _PRODUCT_RULES,
    GUARDED_PRODUCT: _PRODUCT_RULES,
    "divide": (
        lambda xp, d, r, x, y: _times(xp, d, 1 / y),
        lambda xp, d, r, x, y: _times(xp, d, -(r / y)),
    ),
    "negative": (lambda xp, d, r, x: -d,),
    "abs": (lambda xp, d, r, x: xp.where(x > 0, d, xp.where(x < 0, -d, 0)),),
    "sqrt": (lambda xp, d, r, x: _times(xp, d, _sqrt_derivative(xp, r)),),
    POWER: (None, lambda xp, d, r, a, x, p: _times(xp, d, _power_derivative(xp, x, p)), None),
    "exp": (lambda xp, d, r, x: _times(xp, d, r),),
    "expm1": (lambda xp, d, r, x: _times(xp, d, r + 1),),
    "log": (lambda xp, d, r, x: _times(xp, d, 1 / x),),
    "log1p": (lambda xp, d, r, x: _times(xp, d, 1 / (1 + x)),),
    "sin": (lambda xp, d, r, x: _times(xp, d, xp.cos(x)),),
    "cos": (lambda xp, d, r, x: _times(xp, d, -xp.sin(x)),),
    "tanh": (lambda xp, d, r, x: _times(xp, d, 1 - r * r),),
    "erf": (lambda xp, d, r, x: _times(xp, d, xp.exp(-(x * x)) * (2 / math.sqrt(math.pi))),),
    "maximum": (
        lambda xp, d, r, x, y: _if_above(xp, d, x, y),
        lambda xp, d, r, x, y: _if_above(xp, d, y, x),
    ),
    "minimum": (
        lambda xp, d, r, x, y: _if_above(xp, d, y, x),
        lambda xp, d, r, x, y: _if_above(xp, d, x, y),
    ),
    "where": (
        None,
        lambda xp, d, r, condition, x, y: xp.where(condition, d, 0),
        lambda xp, d, r, condition, x, y: xp.where(condition, 0, d),
    ),
    "sum": (lambda xp, d, r, x: xp.sum(d),),
}
"""Each operation has a rule for each operand. Comparisons and integer operations have none. Nor has
a row's `max`, which only shifts a softmax's logits and so changes no result."""


def override(xp: Tracer, a: Quantity, z: Symbol, derivative: Callable[..., Quantity]) -> Symbol:
    """Mark a, which is a function of z, as having the derivative `derivative(xp, z, a)`."""
    own = Tracer()
    inputs = own.inputs(2)
    expression = own.expression(inputs, [derivative(own, *inputs)])
    return xp.intern(Instruction(OVERRIDE, (xp.number(a).index, z.index), expression))


def push_forward(
    xp: Tracer, changes: Iterable[tuple[Symbol, Quantity]], results: Sequence[Symbol | None]
) -> list[Symbol | None]:
    """Forward mode: how each of `results` changes, given how some inputs do."""
    known = {symbol.index: xp.number(d) for symbol, d in changes if d is not None}
    for index in ancestors(xp.instructions, [r.index for r in results if r is not None], known):
        instruction = xp.instructions[index]
        if instruction.op == "where" and all(i in known for i in instruction.operands[1:]):
            condition, x, y = instruction.operands
            known[index] = xp.where(Symbol(xp, condition), known[x], known[y])
            continue
        for operand, rule in _rules(xp, index):
            if operand in known:
                _add_to(known, index, rule(known[operand]))
    return [None if result is None else known.get(result.index) for result in results]


def pull_back(
    xp: Tracer, seeds: Iterable[tuple[Symbol, Quantity]], inputs: Sequence[Symbol]
) -> list[Symbol | None]:
    """Reverse mode: a cost's gradient by each of `inputs`, given its gradients by some results."""
    known: dict[int, Symbol] = {}
    for result, gradient in seeds:
        _add_to(known, xp.number(result).index, xp.number(gradient))
    for index in reversed(ancestors(xp.instructions, list(known), {x.index for x in inputs})):
        if index in known:
            for operand, rule in _rules(xp, index):
                _add_to(known, operand, rule(known[index]))
    return [known.get(x.index) for x in inputs]


def _rules(xp: Tracer, index: int) -> list[tuple[int, Callable[[Symbol], Symbol]]]:
    """An instruction's operands that have a rule, each with that rule as a function of d."""
    instruction, result = xp.instructions[index], Symbol(xp, index)
    operands = [Symbol(xp, operand) for operand in instruction.operands]
    if instruction.op == OVERRIDE:
        z = operands[1]
        return [(z.index, lambda d: _times(xp, d, *instruction.value(xp, z, result)))]

    def bound(rule: Callable[..., Symbol]) -> Callable[[Symbol], Symbol]:
        return lambda d: rule(xp, d, result, *operands)

    pairs = zip(instruction.operands, RULES.get(instruction.op, ()), strict=False)
    return [(operand, bound(rule)) for operand, rule in pairs if rule]


def _add_to(known: dict[int, Symbol], index: int, term: Symbol) -> None:
    known[index] = known[index] + term if index in known else term
