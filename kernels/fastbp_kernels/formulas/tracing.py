"""Run a formula on symbols, to get an expression that a backend can translate."""

from __future__ import annotations

import functools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

from . import Formula, Namespace, Quantity

T = TypeVar("T")

FUNCTIONS = frozenset({
    "abs", "cos", "erf", "exp", "expm1", "log", "log1p", "maximum", "minimum", "sin", "sqrt",
    "tanh", "where",
})  # fmt: skip
COMPOSED = frozenset({"clip", "logsumexp", "sigmoid", "softplus"})
"""These are written in terms of the others, so no backend sees them."""

ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "negative"})
COMPARISONS = frozenset({"greater", "greater_equal", "less", "less_equal", "equal", "not_equal"})
ROW_REDUCTIONS = frozenset({"max", "sum"})
"""These reduce over the whole row, even if their operand is one number broadcast along it."""

OVERRIDE = "override"
"""An instruction on (a, z) whose result is a. It holds an expression for da/dz, of z and a."""

POWER = "power"
"""An instruction on (a, z, p) whose result is a, which is z to the constant power p."""

GUARDED_PRODUCT = "guarded_product"
"""A product that is zero if either factor is, even if the other is infinite or NaN."""


class Instruction(NamedTuple):
    """`input`, `constant`, or the NumPy function named `op` applied to earlier instructions."""

    op: str
    operands: tuple[int, ...] = ()
    value: Any = 0
    """An input's place, a constant's number, or the `Expression` of a hand-written derivative."""


class Expression(NamedTuple):
    """A traced formula, which can itself be called as one. It starts with its inputs."""

    arity: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    guarded: bool = False
    """Whether it has a user's formula in it, and so needs the guards in `derivatives`. Any trace
    that calls it needs them too."""

    def __call__(self, xp: Namespace, *operands: Quantity) -> tuple[Quantity, ...]:
        def copy(instruction: Instruction, symbols: list[Symbol]) -> Quantity:
            return xp.intern(instruction._replace(operands=tuple(s.index for s in symbols)))

        xp.guarded |= self.guarded
        known = dict(enumerate(map(xp.number, operands)))
        return tuple(self.evaluate(index, known, copy) for index in self.outputs)

    def evaluate(
        self, index: int, known: dict[int, T], apply: Callable[[Instruction, list[T]], T]
    ) -> T:
        """The value of one instruction, computing and adding to `known` only what it depends on."""
        for i in ancestors(self.instructions, [index], known):
            instruction = self.instructions[i]
            known[i] = apply(instruction, [known[operand] for operand in instruction.operands])
        return known[index]

    def uses(self, ops: frozenset[str]) -> bool:
        return any(instruction.op in ops for instruction in self.instructions)


def ancestors(
    instructions: Sequence[Instruction], wanted: Iterable[int], known: Container[int] = ()
) -> list[int]:
    """The `wanted` instructions and all that they need, in order, stopping at the `known`."""
    found, waiting = set(), list(wanted)
    while waiting:
        if (index := waiting.pop()) not in found and index not in known:
            found.add(index)
            waiting += instructions[index].operands
    return sorted(found)


def use_counts(expression: Expression) -> Counter[int]:
    """How often each instruction's value is used on the way to the outputs."""
    counts = Counter(expression.outputs)
    for index in reversed(range(len(expression.instructions))):
        if counts[index]:
            counts.update(expression.instructions[index].operands)
    return counts


def _operator(op: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Symbol | float) -> Symbol:
        return self.tracer.apply(op, *((other, self) if reflected else (self, other)))

    return method


def _refusal(message: str) -> Callable[..., NoReturn]:
    def method(*arguments: object) -> NoReturn:
        raise TypeError(message)

    return method


@dataclass(frozen=True, eq=False)
class Symbol:
    tracer: Tracer
    index: int
    dtype = float

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__, __or__ = _operator("multiply"), _operator("maximum")
    __bool__ = _refusal("a formula cannot branch on a value: write xp.where(condition, a, b)")
    __float__ = _refusal("a formula's values are not Python numbers: write xp.exp for math.exp")
    __rpow__ = _refusal("a formula cannot have a value in an exponent: write xp.exp(x * log(base))")

    def __neg__(self) -> Symbol:
        return self.tracer.apply("negative", self)

    def __abs__(self) -> Symbol:
        return self.tracer.apply("abs", self)

    def __pow__(self, exponent: object) -> Any:
        if not (isinstance(exponent, numbers.Real) and math.isfinite(exponent)):
            raise TypeError("a formula's exponent must be a number: write xp.exp(p * xp.log(x))")
        xp, power = self.tracer, float(exponent)
        if power == 0.5:
            return xp.sqrt(self)
        if not power.is_integer():
            return xp.apply(POWER, xp.exp(power * xp.log(self)), self, power)
        # Whole powers are products, so that a negative number may have them too.
        if power <= 0:
            return (1 / self) ** -power if power else xp.number(1)
        if power > 16 and power % 2 == 0:
            return (self ** (power / 2)) ** 2
        return self if power == 1 else self ** (power - 1) * self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Any:
        return getattr(self.tracer, {"absolute": "abs"}.get(ufunc.__name__, ufunc.__name__))(
            *operands
        )

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        return getattr(self.tracer, function.__name__)(*operands, **keywords)


def _word_operator(op: str) -> Callable[[Word, Word | int], Word]:
    def method(self: Word, other: Word | int) -> Word:
        intern = self.tracer.intern
        index = (
            other.index
            if isinstance(other, Word)
            else intern(Instruction("word", value=other)).index
        )
        return Word(self.tracer, intern(Instruction(op, (self.index, index))).index)

    return method


@dataclass(frozen=True, eq=False)
class Word:
    """An unsigned 32-bit integer, with just enough arithmetic for a hash."""

    tracer: Tracer
    index: int

    __add__, __mul__ = _word_operator("word_add"), _word_operator("word_multiply")
    __xor__, __rshift__ = _word_operator("word_xor"), _word_operator("word_shift")


class Tracer:
    """The `xp` that a formula sees while it is traced."""

    uint32 = Word
    pi, e, inf = math.pi, math.e, math.inf

    def __init__(self, guarded: bool = False) -> None:
        self.guarded = guarded
        self.instructions: list[Instruction] = []
        self._indices: dict[Instruction, int] = {}

    def inputs(self, count: int) -> list[Symbol]:
        """New symbols, which depend on nothing."""
        first = len(self.instructions)
        return [self.intern(Instruction("input", value=first + i)) for i in range(count)]

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name in ROW_REDUCTIONS:
            return lambda operand, *, axis=1, keepdims=True: self.apply(name, operand)
        if name in FUNCTIONS | ARITHMETIC | COMPARISONS:
            return functools.partial(self.apply, name)
        raise TypeError(
            f"a formula cannot use {name}: write it with arithmetic, comparisons and "
            + ", ".join(f"xp.{function}" for function in sorted(FUNCTIONS | COMPOSED))
        )

    def clip(self, z: Symbol, low: Symbol | float | None, high: Symbol | float | None) -> Symbol:
        z = z if low is None else self.maximum(z, low)
        return z if high is None else self.minimum(z, high)

    def sigmoid(self, z: Symbol) -> Quantity:
        odds = self._lesser_odds(z)
        return self.where(z > 0, 1, odds) / (1 + odds)

    def softplus(self, z: Symbol) -> Quantity:
        return self.where(z > 0, z, 0) + self.log1p(self._lesser_odds(z))

    def logsumexp(self, terms: Sequence[Symbol | float]) -> Quantity:
        if isinstance(terms, Symbol) or not (terms := list(terms)):
            raise TypeError("xp.logsumexp takes a list of values, such as [a, b, c]")
        largest = self.number(functools.reduce(self.maximum, terms))
        shift = self.where(abs(largest) < math.inf, largest, 0)
        return shift + self.log(sum(self.exp(term - shift) for term in terms))

    def _lesser_odds(self, z: Symbol) -> Symbol:
        """exp(−|z|), which cannot overflow. Unlike `abs`, this has every derivative right at 0."""
        return self.exp(self.where(z > 0, -z, z))

    def astype(self, operand: Symbol | Word, dtype: type) -> Symbol | Word:
        symbol = self.intern(
            Instruction("to_word" if dtype is Word else "from_word", (operand.index,))
        )
        return Word(self, symbol.index) if dtype is Word else symbol

    def apply(self, op: str, *operands: Symbol | float) -> Symbol:
        symbols = [self.condition(operands[0])] if op == "where" else []
        symbols += map(self.number, operands[len(symbols) :])
        if op == "multiply":  # The chain rule multiplies by 1 all the time.
            for symbol, other in (symbols, reversed(symbols)):
                if self.instructions[other.index] == Instruction("constant", value=1):
                    return symbol
        return self.intern(Instruction(op, tuple(symbol.index for symbol in symbols)))

    def number(self, operand: Symbol | float) -> Symbol:
        """As in NumPy, a comparison counts as 0 or 1."""
        if isinstance(operand, Symbol):
            return self.apply("where", operand, 1, 0) if self._compares(operand) else operand
        if not isinstance(operand, float | numbers.Real):
            raise TypeError(f"a formula's constants must be single numbers, got {operand!r}")
        return self.intern(Instruction("constant", value=float(operand)))

    def condition(self, operand: Symbol | float) -> Symbol:
        if isinstance(operand, Symbol) and self._compares(operand):
            return operand
        return self.apply("not_equal", operand, 0)

    def intern(self, instruction: Instruction) -> Symbol:
        index = self._indices.setdefault(instruction, len(self.instructions))
        if index == len(self.instructions):
            self.instructions.append(instruction)
        return Symbol(self, index)

    def expression(self, inputs: Sequence[Symbol], outputs: Iterable[Quantity]) -> Expression:
        """The instructions that lead from `inputs`, which may be any symbols, to `outputs`."""
        wanted = [self.number(output).index for output in outputs]
        kept = [Instruction("input", value=i) for i in range(len(inputs))]
        places = {symbol.index: i for i, symbol in reversed(list(enumerate(inputs)))}
        for index in ancestors(self.instructions, wanted, places):
            instruction, places[index] = self.instructions[index], len(kept)
            operands = tuple(places[operand] for operand in instruction.operands)
            kept.append(instruction._replace(operands=operands))
        results = tuple(places[index] for index in wanted)
        return Expression(len(inputs), tuple(kept), results, self.guarded)

    def _compares(self, symbol: Symbol) -> bool:
        return self.instructions[symbol.index].op in COMPARISONS


@functools.lru_cache(maxsize=1024)
def expression_of(formula: Formula, arity: int) -> Expression:
    """The formula as backends run it."""
    xp = Tracer()
    inputs = xp.inputs(arity)
    return lowered(xp.expression(inputs, formula(xp, *inputs)))


def lowered(expression: Expression) -> Expression:
    """The formula without the kinds of instruction that only differentiation needs."""
    if not expression.uses(frozenset({OVERRIDE, POWER, GUARDED_PRODUCT})):
        return expression
    xp = Tracer(expression.guarded)

    def copy(instruction: Instruction, symbols: list[Symbol]) -> Symbol:
        if instruction.op in (OVERRIDE, POWER):
            return symbols[0]
        if instruction.op == GUARDED_PRODUCT:
            x, y = symbols
            return xp.where(x == 0, 0, xp.where(y == 0, 0, x * y))
        return xp.intern(instruction._replace(operands=tuple(s.index for s in symbols)))

    inputs = xp.inputs(expression.arity)
    known = dict(enumerate(inputs))
    return xp.expression(inputs, [expression.evaluate(i, known, copy) for i in expression.outputs])
