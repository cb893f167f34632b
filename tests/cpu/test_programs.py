"""Programs, most of them put together by hand, with no planner."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import fastbp
from fastbp_kernels.cpu import threads
from fastbp_kernels.cpu.codegen.target import host
from fastbp_kernels.cpu.microkernels.elementwise import Elementwise
from fastbp_kernels.cpu.planning import programs
from fastbp_kernels.cpu.planning.sources import Source
from fastbp_kernels.cpu.runtime import tables
from fastbp_kernels.cpu.runtime.matrix import TILE_ROWS, Matrix, Size
from fastbp_kernels.cpu.runtime.program import PAGE, KernelCall, Program, Sharing
from fastbp_kernels.formulas.tracing import expression_of
from fastbp_kernels.formulas.updates import averaging

from ..helpers import DTYPES, TOLERANCES, assert_close
from ..targets import TARGETS


def program_for(formula, inputs, outputs, *, target=None, thread_count=1):
    """One step, on arrays by name. An input of a single column is repeated along the row."""
    arrays, columns = inputs | outputs, Size(next(iter(outputs.values())).shape[1])
    repeated = [array.shape[1] == 1 for array in arrays.values()]
    operands = [
        Matrix(tables.FIRST_ARGUMENT + i, 0, a.strides[0], a.itemsize * (not r), TILE_ROWS, columns)
        for i, (a, r) in enumerate(zip(arrays.values(), repeated, strict=True))
    ]
    expression = expression_of(formula, len(inputs))
    summed = len(expression.outputs) > len(outputs)
    dtype = next(iter(outputs.values())).dtype
    kernel = Elementwise(dtype, expression, tuple(repeated[: len(inputs)]), summed, False)
    call = KernelCall(kernel, operands, TILE_ROWS, columns, Size(), (1, 1), tables.NEVER, False)
    regions = {name: (0, array.strides[0], 0, 0) for name, array in arrays.items()}
    sharing = Sharing(tile_rows=48, threads=thread_count, splits_steps=False)
    return Program(target or host(), sharing, [[], [call], [], []], regions, (0, 0), [], False)


def test_any_number_of_arguments():
    inputs = {f"a{i}": np.full((100, 5), float(i)) for i in range(70)}
    outputs = {"out": np.zeros((100, 5))}
    program = program_for(lambda xp, *x: (sum(x),), inputs, outputs, thread_count=2)
    program.run([], 100, 100, inputs | outputs)
    assert (outputs["out"] == sum(range(70))).all()


@pytest.mark.parametrize("limit", [1, 2])
def test_steps_that_share_a_phase(limit):
    def call(formula, source, to, rows, split, waits):
        kernel = Elementwise(np.dtype(float), expression_of(formula, 1), (False,), False, False)
        sizes = rows, Size(100), Size()
        return KernelCall(kernel, [source, to], *sizes, (1, 8), tables.NEVER, split, waits)

    def matrix(region):
        return Matrix(region, 0, 800, 8, Size(1), Size(100))

    theta, out = matrix(tables.FIRST_ARGUMENT), matrix(tables.FIRST_ARGUMENT + 1)
    own = matrix(tables.PRIVATE)
    sections = [
        [call(lambda xp, x: (x + 1,), theta, own, Size(1), split=False, waits=True)],
        [call(lambda xp, x: (x,), own.repeat_row(), out, TILE_ROWS, split=False, waits=False)],
        [],
        [
            call(lambda xp, x: (x + 1,), theta, theta, Size(1), split=True, waits=True),
            call(lambda xp, x: (x * 2,), theta, theta, Size(1), split=True, waits=False),
        ],
    ]
    sharing = Sharing(tile_rows=2, threads=2, splits_steps=False, partitions_per_thread=3)
    regions = {"theta": (0, 0, 0, 0), "out": (0, 800, 0, 0)}

    arrays = {"theta": np.zeros(100), "out": np.zeros((90, 100))}
    with threadpool_limits(limit, "fastbp"):
        assert threads.allowed() <= limit
        Program(host(), sharing, sections, regions, (0, PAGE), [], False).run([], 90, 30, arrays)
    assert (np.repeat([1, 3, 7], 30) == arrays["out"].T).all()
    assert (arrays["theta"] == 14).all()


def row_sum(xp, x):
    return xp.sum(x, axis=1, keepdims=True)


def normalised(xp, x, upstream, gain):
    """A layer norm and its δ, with reductions that depend on one another in three stages."""
    count = row_sum(xp, gain) / gain
    centred = x - row_sum(xp, x) / count
    scale = xp.where(gain > 0, gain, 0.3) / xp.sqrt(row_sum(xp, centred * centred) / count + 0.1)
    y = centred * scale
    delta = (upstream - (row_sum(xp, upstream) + y * row_sum(xp, upstream * y)) / count) * scale
    return delta, y - xp.max(y, axis=1, keepdims=True), y * y


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dependent_reductions_stored_over_their_inputs(target, dtype):
    random = np.random.default_rng(0)
    for rows, columns in [(1, 2), (7, 16), (55, 37)]:
        x, upstream = random.standard_normal((2, rows, columns)).astype(dtype)
        gain = random.standard_normal((rows, 1)).astype(dtype)
        *wanted, terms = normalised(np, x, upstream, np.broadcast_to(gain, x.shape))
        inputs, outputs = {"x": x, "upstream": upstream, "gain": gain}, {"D": x, "A": upstream}
        program = program_for(normalised, inputs, outputs, target=target)
        total = program.run([], rows, rows, inputs | outputs)
        assert_close([x, upstream], wanted, TOLERANCES[dtype])
        assert total == pytest.approx(terms.sum(), rel=TOLERANCES[dtype])


def test_a_formula_with_many_operands():
    def mixed(xp, *x):
        return tuple(x[i] * x[i + 1] + 0.3 * x[i + 2] for i in range(0, len(x), 3))

    values = np.random.default_rng(0).standard_normal((120, 9, 37))
    wanted = mixed(np, *values)
    inputs = {f"x{i}": x for i, x in enumerate(values)}
    outputs = {f"y{i}": y for i, y in enumerate(values[::-3])}
    program_for(mixed, inputs, outputs).run([], 9, 9, inputs | outputs)
    assert_close(values[::-3], wanted, 1e-12)


def test_a_listing_names_arguments_and_spells_out_formulas():
    def formula(xp, z, b):
        shifted = z - b
        return (xp.maximum(shifted, 0.25 * shifted) / (1 + z),)

    Z, b = np.ones((3, 5), "f"), np.ones((3, 1), "f")
    program = program_for(formula, {"Z": Z, "b": b}, {"A": Z})
    assert [line.strip() for line in program.listing().splitlines()[4:]] == [
        "tile, for each tile of m rows:",
        "0  Elementwise(dtype=float32): m x 5",
        "x0: Z (20, 4)",
        "x1: b (4, 0)",
        "y0: A (20, 4)",
        "t2 = x0 - x1",
        "y0 = maximum(t2, 0.25 * t2) / (1 + x0)",
    ]
    assert "div" in program.assembly(0)


@pytest.mark.parametrize(
    ("optimizer", "waits"),
    [
        (fastbp.Adam(), [True, False]),
        (fastbp.AdamW(), [True, True, True, False]),
        (fastbp.Adam(clip_norm=1), [True, True, True, False]),
    ],
)
def test_stages_wait_only_for_what_another_partition_writes(optimizer, waits):
    """The sum of the partitions' gradients comes first, unless it is part of Adam's formula."""
    plan = fastbp.Network([20, 32, 1], backend="numpy")._model.plan
    stages = optimizer.stages()
    stages += (averaging(stages, frozenset(plan.learning)),)
    sources = programs.Sources(*(Source(plan.dtype, n, (4 * n, 4)) for n in (20, 1)))
    sharing = Sharing(tile_rows=48, threads=2, splits_steps=False)
    *_, finish = programs.steps(host(), plan, sharing, sources, stages, False).sections
    assert [call.waits for call in finish] == waits
