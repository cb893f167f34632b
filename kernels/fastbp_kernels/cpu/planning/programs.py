"""The programs that a network runs: a prediction, a gradient, and a run of training steps.

`Program.run` takes "theta", the arrays of `Sources` and whatever else each docstring names. With
dropout it also takes "places", the numbers from 0 up, one for each row of a batch. With
scatters it takes the arrays that `lookups` makes room for. An update that is `out_of_place` leaves
"theta" and "state" as they are, and fills all of "new_theta" and "new_state". Its total is NaN
unless those are finite.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ...engine import Stages, coefficient_names
from ...formulas.tracing import ROW_REDUCTIONS, expression_of
from ...formulas.updates import state_vectors, with_finiteness_check
from ...graph import tasks
from ...graph.heads import Observed
from ...graph.nodes import Scatter
from ...graph.plan import Plan
from ...graph.slots import outside
from ..codegen.target import Target
from ..microkernels.shuffle import Shuffle, network_for
from ..runtime.matrix import Matrix, Size
from ..runtime.program import Program, Sharing
from .lookups import lazily_updated, shared_tables
from .recorder import Recorder
from .scheduling import is_large
from .sections import Section
from .sources import Source
from .tiles import ProgramOperations, table_in
from .whole_matrices import ProgramMatrices

SHUFFLED_BY_A_THREAD = 1 << 15
"""The fewest rows that repay waking it."""


class Sources(NamedTuple):
    """How each array of `Rows` is stored."""

    X: Source
    y: Source | None = None
    weights: Source | None = None
    mask: Source | None = None

    @property
    def observed(self) -> Observed:
        return Observed(self.y.width if self.y else 0, bool(self.weights), bool(self.mask))


@functools.lru_cache(maxsize=256)
def prediction(target: Target, plan: Plan, sharing: Sharing, source: Source) -> Program:
    """It writes the prediction to "out"."""
    ops = _operations(target, plan, sharing)
    ops.record(tasks.prediction(plan), plan.slots, {"X": source})
    return ops.recorder.program()


@functools.lru_cache(maxsize=256)
def gradient(
    target: Target, plan: Plan, sharing: Sharing, sources: Sources, inputs: bool
) -> Program:
    """It takes "coefficients". It writes "gradient", and with `inputs` also the graph's result."""
    ops = _operations(target, plan, sharing)
    ops.coefficients = _coefficients(ops.recorder, ())
    out = ops.memory.argument("gradient", Size(1), plan.size)
    _record_gradient(ops, plan, sources, out, inputs)
    return ops.recorder.program()


@functools.lru_cache(maxsize=256)
def finish(
    target: Target, plan: Plan, sharing: Sharing, stages: Stages, out_of_place: bool
) -> Program:
    """It applies the stages to a finished "gradient", with "state" and "coefficients"."""
    ops = _operations(target, plan, sharing)
    ops.coefficients = _coefficients(ops.recorder, stages)
    gradient = ops.memory.argument("gradient", Size(1), plan.size)
    _record_stages(
        ops, plan, stages, [gradient, *_vectors(ops, state_vectors(stages))], out_of_place
    )
    return ops.recorder.program(flush_subnormals=state_vectors(stages) > 0)


@functools.lru_cache(maxsize=256)
def check_finite(target: Target, plan: Plan, sharing: Sharing, count: int) -> Program:
    """Its total is NaN unless "theta" and `count` rows of "state" are finite."""
    ops = _operations(target, plan, sharing)
    with ops.recorder.during(Section.FINISH):
        ops.recorder.check_finite(ops.theta)
        if count:
            ops.recorder.check_finite(ops.memory.argument("state", Size(count), plan.size))
    return ops.recorder.program()


@functools.lru_cache(maxsize=256)
def steps(
    target: Target,
    plan: Plan,
    sharing: Sharing,
    sources: Sources,
    stages: Stages,
    shuffled: bool,
    out_of_place: bool = False,
) -> Program:
    """It takes a training step for each row of "coefficients", and updates "state" too.

    If `shuffled`, both "order" and "next_order" hold the indices of the rows. Only a single step
    with no lazy update and no rotation can be `out_of_place`.
    """
    ops = _operations(target, plan, sharing, shuffled)
    ops.coefficients = _coefficients(ops.recorder, stages)
    out = ops.memory.scratch(Size(1), Size(plan.size), not sharing.own_updates)._replace(
        padded=False
    )
    given = vectors = _vectors(ops, state_vectors(stages))
    if sharing.own_updates:
        vectors = [ops.memory.scratch(out.rows, out.columns)._replace(padded=False) for _ in given]
        _record_copies(ops.recorder, Section.PREPARE, vectors, given)
        ops.theta = vectors[0]
    lazy = lazily_updated(plan, tasks.gradient(plan, sources.observed, False), stages)
    # A table's gradient needs no zeroing if a lazy update does that, or if no stage reads it.
    read = [span for stage in stages for span in plan.ranges(stage)]
    unread = [slot.name for slot in plan.tables if not any(slot.start in span for span in read)]
    _record_gradient(ops, plan, sources, out, left_alone=unread + [node.slot for node in lazy])
    _record_stages(ops, plan, stages, [out, *vectors], out_of_place, lazy)
    if sharing.own_updates:  # All the copies are the same, so any may be the last to be stored.
        _record_copies(ops.recorder, Section.FINISH, given, vectors)
    # Moments that decay towards zero would otherwise stay subnormal, and slow, for good.
    return ops.recorder.program(flush_subnormals=True)


@functools.lru_cache(maxsize=256)
def shuffle(target: Target, count: int, threads: int, of_items: bool) -> Program:
    """It takes a "seed", and fills "order" with `count` numbers, or with its "items", shuffled."""
    sharing = Sharing(1, min(threads, max(1, count // SHUFFLED_BY_A_THREAD)), splits_steps=False)
    recorder = Recorder(target, np.dtype(np.float32), sharing)
    order, seed, *items = (
        recorder.memory.argument(name, Size(1), 1)
        for name in ["order", "seed", *["items"] * of_items]
    )
    operands = [order, seed, recorder.memory.integers([[count, *network_for(count)]]), *items]
    with recorder.during(Section.FINISH):
        recorder.sections.add(Shuffle(recorder.dtype, of_items), operands, Size(1), Size(count))
    return recorder.program()


def _operations(
    target: Target, plan: Plan, sharing: Sharing, shuffled: bool = False
) -> ProgramOperations:
    recorder = Recorder(target, plan.dtype, sharing)
    ops = ProgramOperations(recorder, shuffled, saves_memory=is_large(plan))
    ops.theta = ops.memory.argument("theta", Size(1), plan.size)
    return ops


def _coefficients(recorder: Recorder, stages: Stages) -> dict[str, Matrix]:
    row = _coefficient_row(recorder, stages)
    return {name: row.element(i) for i, name in enumerate(coefficient_names(stages))}


def _coefficient_row(recorder: Recorder, stages: Stages) -> Matrix:
    count = len(coefficient_names(stages))
    step = count * recorder.itemsize
    return recorder.memory.argument("coefficients", Size(1), count, batch_step=step)


def _record_gradient(
    ops: ProgramOperations,
    plan: Plan,
    sources: Sources,
    out: Matrix,
    inputs: bool = False,
    left_alone: Collection[str] = (),
) -> None:
    graph = tasks.gradient(plan, sources.observed, inputs)
    with ops.summing_into(out, tasks.unreached(plan, graph), shared_tables(plan), left_alone):
        ops.record(graph, plan.slots, sources._asdict())


def _vectors(ops: ProgramOperations, count: int, prefix: str = "") -> list[Matrix]:
    """The argument "theta", and `count` rows of "state". With a count of 0 there is no "state"."""
    size = ops.theta.columns.fixed
    theta = ops.memory.argument(f"{prefix}theta", Size(1), size)
    state = ops.memory.argument(f"{prefix}state", Size(count), size) if count else None
    return [theta, *(state.row_span(i, i + 1) for i in range(count) if state)]


def _record_stages(
    ops: ProgramOperations,
    plan: Plan,
    stages: Stages,
    vectors: Sequence[Matrix],
    out_of_place: bool,
    lazy: Sequence[Scatter] = (),
) -> None:
    """`vectors` are the gradient, θ and the state's rows."""
    # Stages read the `latest` vectors. Once one has been written, its result takes its place.
    recorder, latest, results = ops.recorder, list(vectors), vectors
    if out_of_place:
        results = [vectors[0], *_vectors(ops, state_vectors(stages), "new_")]
    for node in lazy:
        parts = [table_in(vector, plan.slots[node.slot], node.indexing) for vector in results]
        ops.lookups.update_lazily(node, parts, stages, _coefficient_row(recorder, stages))
    barriers = _Barriers(recorder)
    with recorder.during(Section.FINISH):
        for stage in map(with_finiteness_check, stages) if out_of_place else stages:
            numbers = [ops.coefficients[name] for name in stage.coefficients]
            if stage.on_matrices:
                stage.formula(ProgramMatrices(recorder, results), plan, *numbers)
                barriers = _Barriers(recorder)
                continue
            expression = expression_of(stage.formula, len(stage.reads) + len(numbers))
            spans = outside(plan.ranges(stage), [plan.slots[node.slot] for node in lazy])
            for span in spans:
                inputs = [_part(latest[i], span) for i in stage.reads]
                outputs = [_part(results[i], span) for i in stage.writes]
                recorder.elementwise(expression, inputs + numbers, outputs, stage.summed)
                barriers.after_step(span, reduces=expression.uses(ROW_REDUCTIONS))
            for i in stage.writes:
                if latest[i] != results[i]:
                    # This stage is the first to write the vector, so what it skips is copied.
                    skipped = outside([range(plan.size)], spans)
                    _record_checked_copies(recorder, barriers, results[i], latest[i], skipped)
                    latest[i] = results[i]


def _record_copies(
    recorder: Recorder, section: Section, to: Sequence[Matrix], sources: Sequence[Matrix]
) -> None:
    with recorder.during(section):
        for own, source in zip(to, sources, strict=True):
            recorder.copy(own, source)
            recorder.sections.only_once()


def _record_checked_copies(
    recorder: Recorder, barriers: "_Barriers", to: Matrix, source: Matrix, spans: Sequence[range]
) -> None:
    """Copy these parts of a flat vector, and make the total NaN unless they are finite."""
    for span in spans:
        recorder.copy(_part(to, span), _part(source, span))
        barriers.after_step(span, reduces=False)
        recorder.check_finite(_part(source, span))
        barriers.after_step(span, reduces=False)


def _part(vector: Matrix, span: range) -> Matrix:
    return vector.column_span(span.start, span.stop)


class _Barriers:
    """Takes out the barrier before each step of an update that needs no other partition's work."""

    def __init__(self, recorder: Recorder) -> None:
        self._sections = recorder.sections
        self._since_barrier: list[range] = []

    def after_step(self, span: range, reduces: bool) -> None:
        earlier = self._since_barrier
        if reduces:
            self._since_barrier = []
        elif earlier and all(_are_independent(span, other) for other in earlier):
            self._sections.join_phase()
            earlier.append(span)
        else:
            self._since_barrier = [span]


def _are_independent(first: range, second: range) -> bool:
    """Whether no two partitions would share an element, since equal spans are divided alike."""
    return first == second or first.stop <= second.start or second.stop <= first.start
