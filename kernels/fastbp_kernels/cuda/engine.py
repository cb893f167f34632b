"""A network's engine on a GPU: it brings rows to the card, and sends them down one route."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..aliases import Array
from ..arrays.engine import ArrayEngine
from ..backend import ArrayBackend
from ..engine import FEWEST_IN_CHUNK, Route, Rows, Stages, Training, spans
from ..formulas.dropout import scramble
from ..graph import tasks
from ..graph.heads import Observed
from ..graph.plan import Plan
from ..sparse import SparseRows
from . import replay, routing
from .codegen.kernels import FusedJob, gradient_job
from .launches import FusedKernel, FusedUpdate
from .members import Stack

if TYPE_CHECKING:
    from .card import Card

UPLOADED_ELEMENTS = 1 << 23
"""How many elements of a host X are uploaded at a time."""

BYTES_FOR_AN_ACTIVATION = 256
"""A per-layer chunk may have one activation for each so many bytes of the card's memory. With its
Z and D, it then takes about 5% of that memory."""

MOST_STACKED_ROWS = 1 << 26
"""The most rows in one epoch of all the members that train together. Each row needs an index."""


class CallKernels(NamedTuple):
    """The Triton kernels of a call. With no `fused`, it runs layer by layer."""

    fused: FusedKernel | None
    update: FusedUpdate | None
    reason: str = ""
    """Why there is no `fused`."""


class CudaEngine(ArrayEngine):
    """With X on the card, `predict`, `sums`, `finish` and `train` only queue their work."""

    most_in_chunk = 1 << 18

    def __init__(self, plan: Plan, backend: ArrayBackend, card: Card, precision: str) -> None:
        self.card, self.precision = card, precision
        self.chunk_elements = card.memory_bytes // BYTES_FOR_AN_ACTIVATION
        super().__init__(plan, backend)
        self._replay = replay.Replay(card)

    def route(
        self,
        task: str,
        *,
        observed: Observed | None = None,
        stages: Stages = (),
        inputs: bool = False,
    ) -> Route:
        kernels = self._kernels_for(task, observed, stages, inputs)
        if kernels.fused is None:
            return Route("per-layer", kernels.reason)
        return Route("fused", routing.describe(kernels.fused))

    def source(self, task: str, *, stages: Stages = (), inputs: bool = False, rows: int = 1) -> str:
        """The Triton kernels that the call launches, in order."""
        fused, update, reason = self._kernels_for(task, None, stages, inputs)
        first = fused.kernel.source if fused else f"# cuBLAS and CuPy, layer by layer: {reason}\n"
        return "\n\n".join(
            [first, *(kernel.source for kernel in (update.kernels if update else ()))]
        )

    def predict(self, theta: Array, X: Array) -> tuple[Array, Array]:
        if sparse := self._by_nonzeros(Rows(X), predicts=True):
            return sparse.predict(theta, X)
        out = self.empty_beside(X, self.plan.prediction_width)
        if self._reads(X) and len(X) and isinstance(self._predictor(), FusedKernel):
            return out, self._predict(theta, X, out)
        chunks = self._chunks(Rows(X), out)
        return out, sum(self._predict(theta, rows.X, part) for _, rows, part in chunks)

    def sums(
        self, theta: Array, rows: Rows, coefficients: Array, dX: Array = None
    ) -> tuple[Array, Array]:
        # A fused kernel needs no chunks, unless more than a column has to be converted for it.
        if self._reads(rows.X) and all(self._reads(a) or a.shape[1] == 1 for a in rows.arrays):
            fused = self._kernels(rows.observed, inputs=dX is not None).fused
            if fused and 0 < len(rows.X) <= fused.most_rows:
                gradient = self.xp.empty_like(theta)
                return gradient, self._gradient(theta, rows, coefficients, gradient, dX)
        return super().sums(theta, rows, coefficients, dX)

    def finish(
        self, stages: Stages, gradient: Array, theta: Array, state: Array, coefficients: Array
    ) -> Array:
        update = routing.fused_update(self.card, self.plan, stages, False)
        if isinstance(update, str):
            return super().finish(stages, gradient, theta, state, coefficients)
        totals = update.new_totals()
        update.run(
            gradient[None], coefficients, totals, theta=theta, state=state, gradient=gradient
        )
        return totals.sum()

    def stage(self, rows: Rows) -> Rows:
        """Copy the rows to the card, unless they would take over half of its free memory."""
        if self._by_nonzeros(rows):  # Sparse batches are put together on the host.
            return rows.map(self.backend.to_host)
        if self.backend.holds(rows.X):
            return rows.refilled([rows.X, *map(self._on_card, rows.arrays[1:])])
        size = sum(array.size for array in rows.arrays) * self.plan.row_dtype.itemsize
        if 2 * size > self.card.free_bytes():
            return rows.map(self.backend.to_host)
        staged = rows.map(lambda array: self.xp.empty(array.shape, self.plan.row_dtype))
        for span, chunk, _ in self._chunks(rows):
            for whole, part in zip(staged.arrays, chunk.arrays, strict=True):
                whole[span] = part
        return staged

    def permutation(self, rows: Rows, seed: int) -> Array:
        """Shuffle by sorting hashes, which never tie, so the card and the host give one order."""
        home = self._home(rows.X)
        low, high = np.random.SeedSequence(seed).generate_state(2)
        numbers = home.arange(len(rows.X), dtype=np.uint32)
        return home.argsort(scramble(scramble(numbers ^ low) + high))

    def members_at_once(self, training: Training, rows: Rows, count: int) -> int:
        batch_elements = training.batch_size * sum(self.plan.widths)
        most = min(replay.MOST_ELEMENTS // batch_elements, MOST_STACKED_ROWS // count, 0xFFFF)
        if most < 2 or not all(map(self._reads, rows.arrays)):
            return 1
        fused = self._kernels(rows.observed, training.stages).fused
        has_kernels = fused and not isinstance(routing.along_members(fused, training.stages), str)
        return most if has_kernels else 1

    def train_members(
        self, trainings: Sequence[Training], rows: Rows, orders: Sequence[Array]
    ) -> list[float]:
        first, xp = trainings[0], self.xp
        if first.stack is None or first.stack.members != len(trainings):
            fused = self._kernels(rows.observed, first.stages).fused
            kernels = routing.along_members(fused, first.stages)
            assert not isinstance(kernels, str)
            first.stack = Stack(*kernels, like=first, members=len(trainings))
        orders = [xp.arange(len(rows.X)) if order is None else order for order in orders]
        counts, _ = self._batches(Rows(rows.X), orders[0], first.batch_size)
        tables = [self.table(training, counts, counts) for training in trainings]
        costs: list[float] = first.stack.train(trainings, rows, orders, tables).get().tolist()
        return costs

    def _kernels_for(
        self, task: str, observed: Observed | None, stages: Stages, inputs: bool
    ) -> CallKernels:
        if task != "predict":
            return self._kernels(observed or tasks.usual_rows(self.plan), stages, inputs)
        fused = self._predictor()
        return (
            CallKernels(None, None, reason=fused)
            if isinstance(fused, str)
            else CallKernels(fused, None)
        )

    def _predictor(self) -> FusedKernel | str:
        return routing.fused_kernel(self.card, self.precision, FusedJob(self.plan))

    def _kernels(
        self, observed: Observed, stages: Stages = (), inputs: bool = False
    ) -> CallKernels:
        """The kernels of a gradient. The first call compiles and checks them, and so it waits."""
        card, plan = self.card, self.plan
        fused = routing.fused_kernel(card, self.precision, gradient_job(plan, observed, inputs))
        if isinstance(fused, FusedKernel):
            update = routing.fused_update(card, plan, stages, True)
            if isinstance(update, FusedUpdate):
                return CallKernels(fused, update)
            fused = update
        alone = routing.fused_update(card, plan, stages, False) if stages else None
        return CallKernels(None, alone if isinstance(alone, FusedUpdate) else None, reason=fused)

    def _predict(self, theta: Array, X: Array, out: Array) -> Array:
        if isinstance(fused := self._predictor(), str):
            return super()._predict(theta, X, out)
        return fused.run(theta, Rows(self._on_card(X)), out=out).sum()

    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, out: Array, dX: Array
    ) -> Array:
        fused, update, _ = self._kernels(rows.observed, inputs=dX is not None)
        if not (fused and update):
            return super()._gradient(theta, rows, coefficients, out, dX)
        partials, totals = (
            fused.run(theta, rows.map(self._on_card), coefficients, dX),
            update.new_totals(),
        )
        update.run(partials, coefficients, totals, theta=theta, gradient=out)
        return totals.sum()

    def _steps(self, training: Training, rows: Rows, order: Array, table: Array) -> Array:
        batch, most = training.batch_size, self._rows_at_once(rows.X)
        # So large a batch needs no graph: its kernels take longer than launching them does.
        if batch > most or batch * sum(self.plan.widths) > replay.MOST_ELEMENTS:
            return super()._steps(training, rows, order, table)
        if not self.backend.holds(rows.X):
            training.kept = training.kept or self.card.uploader(
                rows.arrays, most, self.plan.row_dtype
            )
            rows = rows.refilled(training.kept.put(rows.arrays))
        steps = functools.partial(self._queue_steps, self._kernels(rows.observed, training.stages))
        return self._replay.run(steps, training, rows.map(self._on_card), order, table)

    def _queue_steps(
        self, kernels: CallKernels, training: Training, rows: Rows, table: Array
    ) -> Array:
        """Queue the steps that a graph records. Either route uses the fused update if it can."""
        (fused, update, _), theta, state = kernels, training.theta, training.state
        totals = update.new_totals() if update else self.xp.zeros(1, np.float64)
        # Costs that the update's kernels do not add up themselves are added through this view.
        cost = totals[0]
        batches = map(rows.select, spans(len(rows.X), training.batch_size))
        for batch, coefficients in zip(batches, table, strict=True):
            if fused:
                partials = fused.run(theta, batch, coefficients)
            else:
                partials = self.xp.empty((1, len(theta)), theta.dtype)
                cost += super()._gradient(theta, batch, coefficients, partials[0], None)
            if update:
                update.run(partials, coefficients, totals, theta=theta, state=state)
            else:
                cost += super().finish(training.stages, partials[0], theta, state, coefficients)
        return totals.sum()

    def _chunks(self, rows: Rows, out: Array = None) -> Iterator[tuple[slice, Rows, Array]]:
        if self.backend.holds(rows.X):
            yield from super()._chunks(rows, out)
            return
        size = min(len(rows.X), self._rows_at_once(rows.X))
        uploader = self.card.uploader(rows.arrays, size, self.plan.row_dtype)
        rows = rows.map(self.backend.to_host)
        result = None if out is None else self.xp.empty((size, out.shape[1]), self.plan.dtype)
        places = list(spans(len(rows.X), size))
        chunk = uploader.put(rows.select(places[0]).arrays)
        for span, following in zip(places, [*places[1:], None], strict=True):
            part = None if result is None else result[: span.stop - span.start]
            yield span, rows.refilled(chunk), part
            # Upload the next chunk while this one computes, before waiting for its result.
            if following:
                chunk = uploader.put(rows.select(following).arrays)
            if part is not None:
                out[span] = self.backend.beside(out, part)

    def _rows_at_once(self, X: Array) -> int:
        if self.backend.holds(X):
            return self.chunk_rows
        if isinstance(X, SparseRows):
            return super()._rows_at_once(X)
        return min(self.chunk_rows, max(FEWEST_IN_CHUNK, UPLOADED_ELEMENTS // X.shape[1]))

    def _steps_at_once(self, batch_size: int) -> int:
        return max(1, min(64 * replay.MOST_STEPS, (1 << 24) // batch_size))

    def _reads(self, array: Array) -> bool:
        on_card = self.backend.holds(array)
        return bool(on_card and array.dtype == self.plan.row_dtype and array.flags.c_contiguous)

    def _on_card(self, array: Array) -> Array:
        return self.backend.asarray(array, self.plan.row_dtype)
