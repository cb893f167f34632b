"""The kernels that add up the programs' sums, and apply an update's stages to the gradient.

Each program takes one block of the flat vectors. A stage that needs a sum over the whole gradient,
such as clipping, starts a new kernel, and the one before stores each block's share of that sum.
Sizes come as arguments, so one kernel serves many networks.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise

from ...engine import Stages, coefficient_names
from ...formulas.tracing import ROW_REDUCTIONS, Expression, expression_of
from ...formulas.updates import GRADIENT, STATE, THETA, Stage, rotates, state_vectors
from .triton_source import DOUBLES, FLOATS, INTEGER, Kernel, TritonListing, indented

PROGRAMS_AT_ONCE = 32
"""How many rows of `partials` are read at a time."""

SHARES_AT_ONCE = 1024


def block_size(summing: bool) -> int:
    """The elements for each program. Summing is more work, so smaller blocks spread it better."""
    return 64 if summing else 512


def is_supported(stages: Stages) -> bool:
    """Whether each stage has at most one reduction over the whole gradient, and that a sum."""
    return not rotates(stages) and all(_reductions(stage) in ([], ["sum"]) for stage in stages)


@functools.cache
def generate(stages: Stages, ranges: tuple[int, ...], summing: bool) -> list[Kernel]:
    """The kernels, in the order in which they run. They all have the same signature.

    `ranges` has the number of ranges of parameters that each stage works on. Their bounds are
    arguments of the kernels. `partials` has `programs` rows of `columns` numbers: a gradient of
    `size`, followed with `summing` by a cost. Each block adds its cost to `totals`. The result is
    stored in `gradient`, unless the stages update theta.
    """
    bounds = [
        [(f"start{i}_{k}", f"stop{i}_{k}") for k in range(count)] for i, count in enumerate(ranges)
    ]
    signature = (
        dict.fromkeys(["theta", "state", "gradient", "coefficients", "partials"], FLOATS)
        | dict.fromkeys(["totals", "shares"], DOUBLES)
        | {name: INTEGER for stage in bounds for pair in stage for name in pair}
        | dict.fromkeys(["size", "columns", "programs", "blocks"], INTEGER)
    )
    cuts = [0, *(i for i, stage in enumerate(stages) if _reductions(stage)), len(stages)]
    return [
        Kernel(
            tuple(signature.items()),
            _UpdateWriter(stages, bounds, summing).body(number, *cut),
            warps=4,
        )
        for number, cut in enumerate(pairwise(cuts))
    ]


def member_strides(stages: Stages, kernels: int) -> dict[str, int | str]:
    """How far apart the members' arrays are, if `generate` has given so many `kernels`."""
    return {
        "theta": "size",
        "state": f"size * {state_vectors(stages)}",
        "gradient": "size",
        "coefficients": len(coefficient_names(stages)),
        "partials": "programs * columns",
        "totals": "blocks",
        "shares": f"blocks * {kernels}",
    }


class _UpdateWriter:
    """Writes one kernel."""

    def __init__(
        self, stages: Stages, bounds: Sequence[Sequence[tuple[str, str]]], summing: bool
    ) -> None:
        self.stages, self.bounds, self.summing = stages, bounds, summing
        self.code, self.block = TritonListing(), block_size(summing)
        self.places = {GRADIENT: "gradient + at", THETA: "theta + at"} | {
            STATE + i: f"state + {i} * size + at" for i in range(state_vectors(stages))
        }
        self.vectors: dict[int, str] = {}
        """The variable that holds the latest value of each vector."""

    def body(self, number: int, start: int, stop: int) -> tuple[str, ...]:
        """The lines of kernel `number`, which applies the stages from `start` to `stop`."""
        code, chosen = self.code, self.stages[start:stop]
        code.lines += [
            "block = tl.program_id(0).to(tl.int64)",
            f"at = block * {self.block} + tl.arange(0, {self.block})[None, :]",
            f"cost = tl.zeros((1, {self.block}), tl.float64)",
        ]
        for i, name in enumerate(coefficient_names(self.stages)):
            code.lines.append(f"{name} = tl.load(coefficients + {i})")
        if number == 0:
            self._add_up_partials()
        for i in range(start, stop):
            self._apply(i, self._add_up_shares(number - 1) if number and i == start else None)
        if stop < len(self.stages):
            self._leave_share(stop, number)

        written = {vector for stage in chosen for vector in stage.writes} - {GRADIENT}
        if stop < len(self.stages) or THETA not in written:
            written.add(GRADIENT)
        stores = [
            f"tl.store({self.places[i]}, {self._vector(i)}, at < size)" for i in sorted(written)
        ]
        code.lines += [
            "total = tl.load(totals + block) + tl.sum(cost)",
            # Several threads may hold a copy of one element, and all must have read it by now.
            "tl.debug_barrier()",
            *stores,
            "tl.store(totals + block, total)",
        ]
        return tuple(code.lines)

    def _add_up_partials(self) -> None:
        if not self.summing:
            self.vectors[GRADIENT] = self.code.let("tl.load(partials + at, at < size, 0.0)")
            return
        loop = [
            f"program = first_program + tl.arange(0, {PROGRAMS_AT_ONCE})[:, None]",
            "real = (program < programs) & (at < columns)",
            "exact += tl.load(partials + program * columns + at, real, 0.0).to(tl.float64)",
        ]
        self.code.lines += [
            f"exact = tl.zeros(({PROGRAMS_AT_ONCE}, {self.block}), tl.float64)",
            f"for first_program in range(0, programs, {PROGRAMS_AT_ONCE}):",
            *indented(loop),
            "sums = tl.sum(exact, 0)[None, :]",
            "cost += tl.where(at == size, sums, 0.0)",
        ]
        self.vectors[GRADIENT] = self.code.let("sums.to(tl.float32)")

    def _apply(self, i: int, whole_sum: str | None) -> None:
        stage, code, within = self.stages[i], self.code, self._within(i)
        expression, known = _expression(stage), self._operands(stage)
        if whole_sum:
            known[_place_of_sum(expression)] = whole_sum
        results = code.formula(expression, known, expression.outputs)
        for vector, result in zip(stage.writes, results, strict=False):
            self.vectors[vector] = code.let(f"tl.where({within}, {result}, {self._vector(vector)})")
        if stage.summed:
            code.lines.append(f"cost += tl.where({within}, {results[-1]}, 0.0).to(tl.float64)")

    def _leave_share(self, i: int, number: int) -> None:
        """Store this block's share of the sum that stage `i` needs."""
        expression = _expression(self.stages[i])
        wanted = expression.instructions[_place_of_sum(expression)].operands
        (terms,) = self.code.formula(expression, self._operands(self.stages[i]), wanted)
        share = f"tl.sum(tl.where({self._within(i)}, {terms}, 0.0).to(tl.float64))"
        self.code.lines.append(f"tl.store(shares + {number} * blocks + block, {share})")

    def _add_up_shares(self, number: int) -> str:
        loop = [
            f"other = first_block + tl.arange(0, {SHARES_AT_ONCE})[None, :]",
            f"whole += tl.load(shares + {number} * blocks + other, other < blocks, 0.0)",
        ]
        self.code.lines += [
            f"whole = tl.zeros((1, {SHARES_AT_ONCE}), tl.float64)",
            f"for first_block in range(0, blocks, {SHARES_AT_ONCE}):",
            *indented(loop),
        ]
        return self.code.let("tl.sum(whole, 1)[:, None].to(tl.float32)")

    def _operands(self, stage: Stage) -> dict[int, str]:
        return dict(enumerate([*map(self._vector, stage.reads), *stage.coefficients]))

    def _vector(self, i: int) -> str:
        if i not in self.vectors:
            self.vectors[i] = self.code.let(f"tl.load({self.places[i]}, at < size, 0.0)")
        return self.vectors[i]

    def _within(self, i: int) -> str:
        """Which elements of the block stage `i` works on."""
        tests = [f"((at >= {start}) & (at < {stop}))" for start, stop in self.bounds[i]]
        return self.code.let(" | ".join(tests) or "at < 0")


def _expression(stage: Stage) -> Expression:
    return expression_of(stage.formula, len(stage.reads + stage.coefficients))


def _reductions(stage: Stage) -> list[str]:
    return [each.op for each in _expression(stage).instructions if each.op in ROW_REDUCTIONS]


def _place_of_sum(expression: Expression) -> int:
    return [instruction.op for instruction in expression.instructions].index("sum")
