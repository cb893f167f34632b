"""The loops and buffers that take one row through a graph, with every size fixed in the code.

This decides what is computed, in what order, and where it is kept. A subclass only spells that in
its language: LLVM IR for `to_function`, or C for `fastbp.c.export`.
"""

import functools
import hashlib
import itertools
import operator
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from .aliases import Array, DType
from .formulas import Namespace, Quantity
from .formulas.tracing import ROW_REDUCTIONS, Expression, Instruction, expression_of
from .graph import tasks
from .graph.indexing import ArrayLibrary, Category, Corners, Grid, Indexing, Levels, Nonzeros
from .graph.nodes import Basis, Graph, Value
from .graph.operations import Operations
from .graph.plan import Plan, Query
from .graph.slots import Slot
from .graph.terms import Arithmetic, Term

SHORTEST_CHAIN = 4
"""A sum is not cut into chains of fewer terms, since adding the chains up takes time too."""

Code: TypeAlias = Any
"""A value, an index or an array, as the subclass's language has it."""


class Member(NamedTuple):
    """A network on its own, or one of those whose mean is wanted."""

    plan: Plan
    theta: Array


class Buffer(NamedTuple):
    """`width` numbers of an array."""

    array: Code
    dtype: DType
    width: int
    start: int = 0
    indices: tuple[tuple[Code, int], ...] = ()
    """Each index is known only at run time. Its product with its factor is added to `start`."""
    stride: int = 1

    def at(self, index: Code, factor: int = 1, width: int | None = None) -> "Buffer":
        """The buffer that starts `index` × `factor` numbers further on."""
        moved, factor = self._replace(width=width or self.width), factor * self.stride
        if isinstance(index, int):
            return moved._replace(start=self.start + index * factor)
        return moved._replace(indices=(*self.indices, (index, factor)))


class RowOperations(Operations[Buffer]):
    lanes: int
    """How many numbers a value holds."""
    panel: int
    """The most outputs of a product that are summed at once."""

    def __init__(self, members: Sequence[Member]) -> None:
        if not all(np.isfinite(member.theta).all() for member in members):
            raise ValueError("the network's parameters must be finite, got NaN or infinity")
        self.members, self.plan, self.dtype = members, members[0].plan, members[0].plan.dtype
        self._constants: dict[tuple[bytes, DType], Code] = {}

    # What a language supplies

    @abstractmethod
    def declare(self, width: int) -> Code:
        """A new array in scratch memory."""

    @abstractmethod
    def define(self, values: Array) -> Code:
        """A new constant array."""

    @abstractmethod
    def loop(self, count: int) -> AbstractContextManager[Code]:
        """Repeats what is emitted within it, and gives the index."""

    @abstractmethod
    def load(self, buffer: Buffer, count: int) -> Code:
        """The first `count` numbers in the network's dtype, repeated to fill the lanes."""

    @abstractmethod
    def store(self, buffer: Buffer, value: Code, count: int) -> None: ...

    @abstractmethod
    def instruction(self, instruction: Instruction, operands: list[Code]) -> Code: ...

    @abstractmethod
    def reduction(self, op: str, terms: Iterable[tuple[Code, int]]) -> Code:
        """The "sum" or "max" of values, each with its count of lanes. Iterating emits the loop."""

    @abstractmethod
    def scalar(self, op: str, operands: list[Code], dtype: type) -> Code:
        """An operation of a lookup's `Arithmetic`."""

    @abstractmethod
    def scalar_constant(self, value: Array, dtype: type) -> Code: ...

    @abstractmethod
    def load_scalar(self, buffer: Buffer) -> Code:
        """The first number, in float64."""

    @abstractmethod
    def packed(self, panels: Array) -> Array:
        """Matrices whose last two axes are depth and outputs, in the order of `multiply`."""

    @abstractmethod
    def multiply(self, A: Buffer, W: Buffer, b: Buffer | None, Z: Buffer) -> None:
        """Z = A W + b, for one packed panel W."""

    # The whole function

    def emit(self, x: Code, out: Code, jacobian: bool) -> None:
        """From the array `x` to the array `out`, which must not overlap."""
        n_in, n_out, count = self.plan.n_in, self.plan.n_out, len(self.members)
        self._X = Buffer(x, self.plan.row_dtype, n_in)
        whole = Buffer(out, self.dtype, n_out * n_in if jacobian else n_out)
        self._free: defaultdict[int, list[Code]] = defaultdict(list)
        self._widths: dict[Code, int] = {}
        self._users = Counter[Code]()
        query = _first_pass(self.plan) if jacobian else Query()
        self._passes = n_out if query.reverse else n_in if query.forward else 1
        if count > 1:
            self._elementwise(_ZERO, [], [whole])

        def graph_of(member: Member) -> Graph:
            return tasks.prediction(replace(member.plan, query=query))

        # Members share a loop, unless their `Scaled` layers differ in having constant columns.
        for _, alike in itertools.groupby(self.members, lambda member: graph_of(member).nodes):
            self._alike, self._checks, self._pass = list(alike), list[Buffer](), None
            first = self._alike[0]
            with self._repeated(len(self._alike)) as self._member, ExitStack() as self._loops:
                self._check_row(first.plan, graph := graph_of(first))
                A = self.run(_invariant_first(graph), first.plan.slots)["out"]
                if query.forward:
                    place = whole.at(self._current_pass(), width=n_out)._replace(stride=n_in)
                else:
                    place = whole.at(self._current_pass(), A.width, A.width)
                operands = [place, A, *self._checks]
                self._elementwise(_result(count, len(operands)), operands, [place])

    def _current_pass(self) -> Code:
        """The index of the loop over a Jacobian's rows or columns. The first call opens it."""
        if self._pass is None:
            # Later passes need what was computed before the loop, so none of it is released.
            self._users.update(list(+self._users))
            self._pass = self._loops.enter_context(self._repeated(self._passes))
        return self._pass

    def _check_row(self, plan: Plan, graph: Graph) -> None:
        """A lookup checks its own range, but a linear network's Jacobian needs no `Embedding`."""
        self._check(self._X)
        for node in plan.lookups:
            if isinstance(node.indexing, Category) and node not in graph.nodes:
                self.lookup(self._X, node.indexing, self.parameter(plan.slots[node.table]), None)

    def _check(self, A: Buffer) -> None:
        """Make the result NaN unless A is finite. A comparison, as in ReLU's f′, could hide it."""
        self._checks.append(self._new(1))
        self._elementwise(_NAN_UNLESS_FINITE, [A], self._checks[-1:], A.width)

    # The graph's operations

    def forward(self, A: Buffer, W: Buffer, b: Buffer | None) -> Buffer:
        return self._product(A, self._stacked(W.array).swapaxes(1, 2), b)

    def backward(self, D: Buffer, W: Buffer) -> Buffer:
        return self._product(D, self._stacked(W.array), None)

    def apply(
        self, expression: Expression, operands: Sequence[Buffer], width: int, summed: bool = False
    ) -> Sequence[Buffer]:
        results = [self._new(width) for _ in expression.outputs]
        self._elementwise(expression, operands, results)
        return results

    def lookup(self, X: Buffer, indexing: Indexing, table: Buffer, b: Buffer | None) -> Buffer:
        assert not isinstance(indexing, Nonzeros)
        xp, features = Arithmetic(self.scalar, self.scalar_constant), table.array.shape[1]
        count = len(indexing.grid.resolutions) if isinstance(indexing, Corners) else 1
        rows, Z = self._of_member(self._stacked(table.array)), self._new(count * features)

        def term(buffer: Buffer) -> Term:
            return Term(xp, self.load_scalar(buffer), np.float64)

        def levels(grid: Grid) -> Levels:
            # float64 holds all of a grid's constants exactly.
            own = grid.levels.map(lambda each: term(self._constant(each.astype(float)).at(level)))
            firsts, *multipliers = map(xp.to_integers, (own.firsts, *own.multipliers))
            return Levels(own.resolutions, firsts, own.hashed >= 1, tuple(multipliers))

        with self._repeated(count) as level:
            point = [term(X.at(column)) for column in indexing.columns]
            corners = indexing.weighted_indices(ArrayLibrary(xp, xp.to_integers, levels), point)
            weights, operands = self._new(len(corners)), list[Buffer]()
            for i, (row, weight) in enumerate(corners):
                self.store(weights.at(i), weight.value, 1)
                operands += rows.at(row.value, features, features), weights.at(i, width=1)
            formula = expression_of(_sum_of_products, len(operands))
            self._elementwise(formula, operands, [Z.at(level, features, features)])
        self.release(weights)
        self._check(Z._replace(width=1))
        return Z

    def split(self, whole: Buffer, widths: Sequence[int]) -> Sequence[Buffer]:
        self._users[whole.array] += len(widths)
        starts = itertools.accumulate(widths, initial=0)
        return [whole.at(start, width=width) for width, start in zip(widths, starts, strict=False)]

    def join(self, parts: Sequence[Buffer]) -> Buffer:
        whole, start = self._new(sum(part.width for part in parts)), 0
        for part in parts:
            self._elementwise(_COPY, [part], [whole.at(start, width=part.width)])
            start += part.width
        return whole

    def read(self, name: str, width: int) -> Buffer:
        return self._X

    def basis(self, unit: int | None, width: int) -> Buffer:
        """A window on a 1 between two runs of zeros. It slides from one pass to the next."""
        if unit is None:
            return self._constant(np.zeros(width, self.dtype))
        impulse = self._constant(np.eye(1, 2 * width - 1, width - 1, self.dtype))
        return impulse.at(width - 1).at(self._current_pass(), -1, width)

    def count(self, first: float, width: int) -> Buffer:
        return self._constant((first + np.arange(width)).astype(self.dtype))

    def parameter(self, slot: Slot) -> Buffer:
        """A matrix is left as its slot, since its layout depends on the operation that reads it."""
        if len(slot.shape) > 1:
            return Buffer(slot, self.dtype, slot.size)
        return self._of_member(self._stacked(slot))

    def release(self, matrix: Buffer) -> None:
        self._users[matrix.array] -= 1
        if matrix.array in self._widths and not self._users[matrix.array]:
            self._free[self._widths[matrix.array]].append(matrix.array)

    def _only_in_training(self, *operands: object, **keywords: object) -> NoReturn:
        raise TypeError("a function of one row has no gradient by the parameters")

    reduce = gradient = coefficient = _only_in_training

    # Loops

    def _repeated(self, count: int) -> AbstractContextManager[Code]:
        return nullcontext(0) if count == 1 else self.loop(count)

    def _product(self, A: Buffer, matrices: Array, b: Buffer | None) -> Buffer:
        """`matrices` has one for each member. A loop takes whole panels, and then one the rest."""
        members, depth, width = matrices.shape
        Z = self._new(width)
        for start, count, size in _pieces(width, self.panel):
            columns = matrices[..., start : start + count * size]
            panels = self.packed(columns.reshape(members, depth, count, size).swapaxes(1, 2))
            W = self._of_member(panels)
            with self._repeated(count) as j:
                bias = None if b is None else b.at(start).at(j, size)
                self.multiply(A, W.at(j, W.width // count), bias, Z.at(start).at(j, size, size))
        return Z

    def _elementwise(
        self,
        expression: Expression,
        operands: Sequence[Buffer],
        results: Sequence[Buffer],
        width: int | None = None,
    ) -> None:
        """One sweep along `width` units for each reduction, and a last one for the results."""
        lanes = self.lanes if results[0].stride == 1 else 1
        totals: dict[int, Code] = {}

        def sweep(wanted: Sequence[int], width: int) -> Iterator[tuple[Any, list[Code], int]]:
            for start, count, size in _pieces(width, lanes):
                with self._repeated(count) as i:
                    known = totals | {
                        k: self.load(x.at(start).at(i, size), size)
                        if x.width > 1
                        else self.load(x, 1)
                        for k, x in enumerate(operands)
                    }
                    values = [expression.evaluate(k, known, self.instruction) for k in wanted]
                    yield [y.at(start).at(i, size) for y in results], values, size

        for index, (op, reduced, _) in enumerate(expression.instructions):
            if op in ROW_REDUCTIONS:
                terms = sweep(reduced, width or results[0].width)
                totals[index] = self.reduction(op, ((x, size) for _, (x,), size in terms))
        for places, values, size in sweep(expression.outputs, results[0].width):
            for place, value in zip(places, values, strict=True):
                self.store(place, value, size)

    # Memory

    def _new(self, width: int) -> Buffer:
        array = self._free[width].pop() if self._free[width] else self.declare(width)
        self._widths[array], self._users[array] = width, 1
        return Buffer(array, self.dtype, width)

    def _constant(self, values: Array) -> Buffer:
        """Equal arrays are stored once."""
        key = hashlib.sha256((flat := values.ravel()).data).digest(), values.dtype
        if key not in self._constants:
            self._constants[key] = self.define(flat)
        return Buffer(self._constants[key], values.dtype, values.size)

    def _stacked(self, slot: Slot) -> Array:
        return np.stack([plan.slots[slot.name].view(theta) for plan, theta in self._alike])

    def _of_member(self, stacked: Array) -> Buffer:
        return self._constant(stacked).at(self._member, stacked[0].size, stacked[0].size)


def power_of_two(number: int) -> int:
    """The least that is not below the number."""
    return 1 << (number - 1).bit_length()


def _pieces(width: int, size: int) -> list[tuple[int, int, int]]:
    """The whole pieces of this size, and then any rest, as (start, count, size)."""
    count, rest = divmod(width, size)
    return [(0, count, size)] * (count > 0) + [(count * size, 1, rest)] * (rest > 0)


def _first_pass(plan: Plan) -> Query:
    """A Jacobian's first row, or its first column if there are fewer of those.

    The other passes have the same graph but for its `Basis`, so they are a loop. That does not hold
    for the columns of a grid, which each have a lookup of their own.
    """
    has_grid = any(isinstance(node.indexing, Corners) for node in plan.lookups)
    by_rows = plan.n_out <= plan.n_in or has_grid
    return Query(reverse=range(1)) if by_rows else Query(forward=range(1))


def _invariant_first(graph: Graph) -> Graph:
    """The graph, with the nodes that are the same in every pass of a Jacobian before the others."""
    varying = set[Value]()
    for node in graph.nodes:
        if (isinstance(node, Basis) and node.unit is not None) or varying.intersection(node.inputs):
            varying.update(node.outputs)
    nodes = sorted(graph.nodes, key=lambda node: not varying.isdisjoint(node.outputs))
    return Graph(tuple(nodes), graph.results)


def _sum_of_products(xp: Namespace, *factors: Quantity) -> tuple[Quantity]:
    return (functools.reduce(operator.add, map(operator.mul, factors[::2], factors[1::2])),)


def _result(count: int, arity: int) -> Expression:
    """What one of `count` members makes of the output so far, its own A, and the checks."""

    def formula(xp: Namespace, total: Quantity, a: Quantity, *checks: Quantity) -> tuple[Quantity]:
        checked = sum(checks, a)
        # Dividing first keeps a sum of large predictions from overflowing.
        return (checked if count == 1 else total + checked / count,)

    return expression_of(formula, arity)


_ZERO = expression_of(lambda xp: (0,), 0)
_COPY = expression_of(lambda xp, a: (a,), 1)
_NAN_UNLESS_FINITE = expression_of(lambda xp, a: (xp.sum(a * 0),), 1)
