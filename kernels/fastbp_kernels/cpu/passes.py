"""The programs that a network runs: a prediction, a gradient, and a run of training steps."""

import functools
from typing import NamedTuple

import numpy as np

from .. import backprop
from ..backprop import Parameters
from ..engine import GRADIENT_COEFFICIENTS
from ..formulas.tracing import trace
from ..formulas.updates import UpdateRule, penalise
from ..plan import DType, Plan
from .matrix import TILE_ROWS, Matrix, Size
from .program import Program, Schedule
from .recorder import Phase, Recorder
from .target import Target
from .tiles import TileOperations

INDEX_BYTES = np.dtype(np.int64).itemsize


class Source(NamedTuple):
    """How one of the user's arrays is stored."""

    dtype: DType
    width: int
    strides: tuple[int, ...]


class Sources(NamedTuple):
    X: Source
    y: Source
    weights: Source | None = None


@functools.lru_cache(maxsize=256)
def prediction(target: Target, plan: Plan, schedule: Schedule, source: Source) -> Program:
    """Takes theta, X and the output."""
    recorder = Recorder(target, plan.dtype, schedule)
    ops, theta = TileOperations(recorder), recorder.argument(Size(1), plan.size)
    X = _load(ops, source, None)
    _, As = backprop.forward(ops, X, _split(plan, theta), plan.activations)
    recorder.copy(recorder.argument(TILE_ROWS, plan.widths[-1]), As[-1])
    return recorder.program()


@functools.lru_cache(maxsize=256)
def gradient(
    target: Target, plan: Plan, schedule: Schedule, sources: Sources, penalised: bool
) -> Program:
    """Takes theta, the coefficients, the gradient, and then X, y and any sample weights."""
    recorder = Recorder(target, plan.dtype, schedule)
    theta, coefficients, out = (
        recorder.argument(Size(1), size) for size in (plan.size, GRADIENT_COEFFICIENTS, plan.size)
    )
    _record_gradient(recorder, plan, theta, coefficients, out, sources, None, penalised)
    return recorder.program()


@functools.lru_cache(maxsize=256)
def steps(
    target: Target,
    plan: Plan,
    schedule: Schedule,
    sources: Sources,
    penalised: bool,
    rule: UpdateRule,
    coefficient_count: int,
    shuffled: bool,
) -> Program:
    """Takes theta, the state, a row of coefficients per step, any order, and then the rows."""
    recorder = Recorder(target, plan.dtype, schedule)
    theta = recorder.argument(Size(1), plan.size)
    state = recorder.argument(Size(rule.state_vectors), plan.size)
    row_bytes = coefficient_count * plan.dtype.itemsize
    coefficients = recorder.argument(Size(1), coefficient_count, batch_step=row_bytes)
    order = recorder.argument(TILE_ROWS, 1, (INDEX_BYTES, INDEX_BYTES)) if shuffled else None
    out = recorder.scratch(Size(1), Size(plan.size), shared=True)._replace(padded=False)
    _record_gradient(recorder, plan, theta, coefficients, out, sources, order, penalised)

    vectors = [theta, *(state.row_span(i, i + 1) for i in range(rule.state_vectors))]
    own = map(coefficients.element, range(GRADIENT_COEFFICIENTS, coefficient_count))
    inputs = [*vectors, out, *own]
    with recorder.during(Phase.FINISH):
        recorder.elementwise(trace(rule.formula, len(inputs)), inputs, vectors)
    # Moments that decay towards zero would otherwise stay subnormal, and slow, for good.
    return recorder.program(flush_subnormals=True)


def _record_gradient(
    recorder: Recorder,
    plan: Plan,
    theta: Matrix,
    coefficients: Matrix,
    out: Matrix,
    sources: Sources,
    order: Matrix | None,
    penalised: bool,
) -> None:
    ops = TileOperations(recorder)
    X, y, *weights = (_load(ops, source, order) for source in sources if source)
    scale, l2, mass = map(coefficients.element, range(GRADIENT_COEFFICIENTS))
    head = plan.head(labels=sources.y.width != plan.widths[-1])

    def output_delta(Z: Matrix) -> Matrix:
        return ops.output_delta(head, Z, y, weights[0] if weights else None, scale)

    with ops.summing_into(out) as sums:
        parameters, gradients = _split(plan, theta), _split(plan, sums)
        backprop.backpropagate(ops, X, parameters, plan.activations, output_delta, gradients)
    if penalised:
        dW, W = (flat.column_span(0, plan.weight_count) for flat in (out, theta))
        with recorder.during(Phase.FINISH):
            recorder.elementwise(trace(penalise, 4), [dW, W, l2, mass], [dW], summed=True)


def _load(ops: TileOperations, source: Source, order: Matrix | None) -> Matrix:
    stored = ops.recorder.argument(TILE_ROWS, source.width, source.strides, moves=order is None)
    return ops.load(stored, source.dtype, order)


def _split(plan: Plan, flat: Matrix) -> Parameters[Matrix]:
    weights = [flat.reshaped(at, n_out, n_in) for n_in, n_out, at, _ in plan.layers]
    return Parameters(weights, [flat.reshaped(at, 1, n_out) for _, n_out, _, at in plan.layers])
