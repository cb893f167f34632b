"""The vector instructions that a row needs, and each workload's share of the bound that they set.

Products are counted from the graph, as if no lane were wasted. Each formula is compiled by itself,
and counted from its machine code. Loads, stores, shuffles and checks of the input count nothing.
The pipes are those of AMD's Zen 5, so this is for x86.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import fastbp
from fastbp_kernels.aliases import DType
from fastbp_kernels.cpu.codegen import compiler
from fastbp_kernels.cpu.codegen.expressions import evaluator, with_sigmoids
from fastbp_kernels.cpu.codegen.simd import Vector
from fastbp_kernels.cpu.codegen.target import host
from fastbp_kernels.cpu.microkernels.microkernel import KernelFrame, Microkernel
from fastbp_kernels.cpu.microkernels.row_blocks import REDUCERS
from fastbp_kernels.formulas.tracing import ROW_REDUCTIONS, Expression, expression_of
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.nodes import Apply, Backward, Forward, Reduce

from . import peak
from .contenders import ours
from .harness import median_seconds
from .report import markdown_header, markdown_row, milliseconds
from .workloads import STANDARD, TASKS, Workload

KINDS = {
    "multiply": r"vfn?m(add|sub)\w+|vmulp[sd]",
    "add": r"v(add|sub)p[sd]",
    "divide": r"v(div|sqrt)p[sd]",
    "other": r"v(p?(and|andn|or|xor|blend|cmp|max|min|ternlog)|ps[lr][la]|padd|psub|cvt)\w*",
}
"""Two pipes multiply, with or without an addition, and two more add. Others run in any of them."""

CYCLES_TO_DIVIDE = 3


@dataclass(frozen=True)
class Unrolled(Microkernel):
    """A formula for one vector of rows, with no loop, so that each instruction runs once."""

    expression: Expression
    widths: tuple[int, ...]
    """Of each input."""

    def emit(self, frame: KernelFrame) -> None:
        expression, width = with_sigmoids(self.expression), max(self.widths)
        operands = list(frame.operands(expression.arity + len(expression.outputs)))
        apply, size = evaluator(frame.zero(), frame.constants), frame.lanes * frame.itemsize
        units: list[list[Vector]] = []
        for index, instruction in enumerate(expression.instructions):
            arguments = [units[i] for i in instruction.operands]
            if index < expression.arity:
                places = [unit % self.widths[index] * size for unit in range(width)]
                units.append([(operands[index].start + at).load(frame.kind()) for at in places])
            elif instruction.op in ROW_REDUCTIONS:
                units.append([functools.reduce(REDUCERS[instruction.op][1], *arguments)] * width)
            else:
                units.append([apply(instruction, [x[u] for x in arguments]) for u in range(width)])
        for operand, output in zip(operands[expression.arity :], expression.outputs, strict=True):
            for unit, x in enumerate(units[output]):
                (operand.start + unit * size).store(x)


def in_formula(expression: Expression, widths: Sequence[int], dtype: DType) -> Counter[str]:
    """Instructions of each kind, for one vector of rows."""
    repeats = 1 if expression.uses(ROW_REDUCTIONS) else max(widths)
    kernel = Unrolled(dtype, expression, tuple(max(1, width // repeats) for width in widths))
    # An instruction whose operands are one register only zeroes it.
    code = re.sub(r"\tvp?xor\w*\t(%\w+), \1, \1\n", "", compiler.assembly(kernel, host()))
    counts = {kind: len(re.findall(rf"\t(?:{names})\t", code)) for kind, names in KINDS.items()}
    return Counter({kind: repeats * count for kind, count in counts.items()})


def instructions(workload: Workload, task: str) -> dict[str, float]:
    """How many instructions of each kind one row needs."""
    plan = workload.network("numpy")._model.architecture.plan
    observed, lanes = tasks.usual_rows(plan), host().lanes(plan.dtype)
    graph = tasks.prediction(plan) if task == "predict" else tasks.gradient(plan, observed, False)
    counts: defaultdict[str, float] = defaultdict(float)

    def add(more: Counter[str], share: float = 1) -> None:
        for kind, count in more.items():
            counts[kind] += share * count / lanes

    for node in graph.nodes:
        if isinstance(node, Forward | Backward):
            add(Counter(multiply=plan.slots[node.W].size))
        elif isinstance(node, Reduce):
            kind = "multiply" if len(node.inputs) == 2 else "add"
            add(Counter({kind: plan.slots[node.slot].size}))
        elif isinstance(node, Apply):
            add(in_formula(node.expression, [value.width for value in node.inputs], plan.dtype))
    for stage in fastbp.Adam().stages() if task == "epoch" else ():
        arity = len(stage.reads) + len(stage.coefficients)
        update = in_formula(expression_of(stage.formula, arity), [1] * arity, plan.dtype)
        add(update, plan.size / workload.batch)
    return {kind: counts[kind] for kind in KINDS}


def cycles(counts: dict[str, float]) -> float:
    """The cycles that the busiest pipes need."""
    pairs, all_four = max(counts["multiply"], counts["add"]) / 2, sum(counts.values()) / 4
    return max(pairs, all_four, CYCLES_TO_DIVIDE * counts["divide"])


def main() -> None:
    vectors_per_second = peak.flops_per_second() / (2 * host().blocking.vector_bytes // 4)
    print(markdown_header("task", "workload", *KINDS, "bound, ms", "measured, ms", "share"))
    for task in TASKS:
        for workload in STANDARD:
            X, y, _, _ = workload.problem()
            call = ours.call(workload.network("numba"), task, X, y, workload)
            call()
            counts, seconds = instructions(workload, task), median_seconds(call, 0.3)
            bound = workload.rows * 2 * cycles(counts) / vectors_per_second
            cells = [f"{count:,.1f}" for count in counts.values()]
            times = milliseconds(bound), milliseconds(seconds), f"{bound / seconds:.0%}"
            print(markdown_row(task, workload.name, *cells, *times), flush=True)


if __name__ == "__main__":
    main()
