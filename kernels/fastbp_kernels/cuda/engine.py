"""A network's engine on a GPU: it brings rows to the card, and sends them down one route."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..aliases import AnyArray, Array, Scalar
from ..arrays.engine import ArrayEngine
from ..backend import ArrayBackend
from ..engine import FEWEST_IN_CHUNK, Route, Rows, Stages, Training, row_count, spans
from ..formulas.updates import rotates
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
    """With X on the card, `predict`, `sums` and `update` only queue their work."""

    most_in_chunk = 1 << 18

    def __init__(self, plan: Plan, backend: ArrayBackend, card: Card, precision: str) -> None:
        self.card, self.precision = card, precision
        self.chunk_elements = card.memory_bytes // BYTES_FOR_AN_ACTIVATION
        super().__init__(plan, backend)

    def route(self, task: str, *, stages: Stages = (), inputs: bool = False) -> Route:
        kernels = self._kernels_for(task, stages, inputs)
        if kernels.fused is None:
            return Route("per-layer", kernels.reason)
        return Route("fused", routing.describe(kernels.fused))

    def _listing(self, task: str, stages: Stages, inputs: bool) -> str:
        """The Triton kernels that the call launches, in order."""
        fused, update, reason = self._kernels_for(task, stages, inputs)
        first = fused.kernel.source if fused else f"# cuBLAS and CuPy, layer by layer: {reason}\n"
        return "\n\n".join(
            [first, *(kernel.source for kernel in (update.kernels if update else ()))]
        )

    def predict(self, theta: Array, X: AnyArray) -> tuple[Array, Scalar]:
        # A fused kernel needs no chunks.
        if self._reads(X) and len(X) and isinstance(self._predictor(), FusedKernel):
            out = self.xp.empty((len(X), self.plan.prediction_width), self.plan.dtype)
            return out, self._predict(theta, X, out)
        return super().predict(theta, X)

    def sums(
        self, theta: Array, rows: Rows, coefficients: Array, per_row: Array | None = None
    ) -> tuple[Array, Scalar]:
        # A fused kernel needs no chunks, unless more than a column has to be converted for it.
        if self._reads(rows.X) and all(self._reads(a) or a.shape[1] == 1 for a in rows.arrays):
            fused = self._kernels(rows.observed, inputs=per_row is not None).fused
            if fused and 0 < len(rows.X) <= fused.most_rows:
                gradient = self.xp.empty_like(theta)
                return gradient, self._gradient(theta, rows, coefficients, gradient, per_row)
        return super().sums(theta, rows, coefficients, per_row)

    def _apply_stages(
        self, stages: Stages, gradient: Array, theta: Array, state: AnyArray, coefficients: Array
    ) -> Scalar:
        update = routing.fused_update(self.card, self.plan, stages, False)
        if isinstance(update, str):
            return super()._apply_stages(stages, gradient, theta, state, coefficients)
        totals = update.new_totals()
        update.run(
            gradient[None], coefficients, totals, theta=theta, state=state, gradient=gradient
        )
        return totals.sum()

    def make_resident(self, rows: Rows, *, gathers: bool, earlier: Rows | None = None) -> Rows:
        """All on the card, unless they would take over half of its free memory."""
        if self.backend.holds(rows.X):
            return rows.refilled([rows.X, *map(self._on_card, rows.arrays[1:])])
        size = sum(array.size for array in rows.arrays) * self.plan.row_dtype.itemsize
        fits = self.backend.holds(earlier.X) if earlier else 2 * size <= self.card.free_bytes()
        if not fits:
            return rows.map(self.backend.to_host)
        staged = earlier or rows.map(lambda a: self.xp.empty(a.shape, self.plan.row_dtype))
        for span, chunk, _ in self._chunks(rows):
            for whole, part in zip(staged.arrays, chunk.arrays, strict=True):
                whole[span] = part
        return staged

    def steps_at_once(self, batch_size: int) -> int:
        return max(1, min(64 * replay.MOST_STEPS, (1 << 24) // batch_size))

    def networks_at_once(self, rows: Rows, batch_size: int, stages: Stages) -> int:
        batch_elements = batch_size * sum(self.plan.widths)
        most = min(replay.MOST_ELEMENTS // batch_elements, MOST_STACKED_ROWS // len(rows.X), 0xFFFF)
        if most < 2 or not self._reads_all(rows):
            return 1
        fused = self._kernels(rows.observed, stages).fused
        return most if fused and not isinstance(routing.along_members(fused, stages), str) else 1

    def _steps_of_each(
        self,
        trainings: Sequence[Training],
        rows: Rows,
        orders: Sequence[Array | None],
        tables: Sequence[Array],
    ) -> Sequence[Scalar]:
        if len(trainings) == 1:
            return super()._steps_of_each(trainings, rows, orders, tables)
        first, cache = trainings[0], self._cache(trainings[0])
        shape = len(trainings), first.stages, first.batch_size, rows.observed
        if cache.get("shape of stack") != shape:
            fused = self._kernels(rows.observed, first.stages).fused
            kernels = routing.along_members(fused, first.stages)
            assert not isinstance(kernels, str)
            cache["stack"] = Stack(*kernels, like=first, members=len(trainings))
            cache["shape of stack"] = shape
        orders = [self.xp.arange(len(rows.X)) if order is None else order for order in orders]
        return list(cache["stack"].train(trainings, rows, orders, tables))

    def _cache(self, training: Training) -> dict[str, Any]:
        """A network keeps only the graphs of the plan that it last trained with."""
        cache = training.cache
        if cache.get("plan") != self.plan:
            cache.clear()
            cache.update(plan=self.plan, replay=replay.Replay(self.card))
        return cache

    def _kernels_for(self, task: str, stages: Stages, inputs: bool) -> CallKernels:
        if task != "predict":
            stages = () if rotates(stages) else stages  # SOAP's update is apart from the gradient.
            return self._kernels(tasks.usual_rows(self.plan), stages, inputs)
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

    def _predict(self, theta: Array, X: AnyArray, out: Array) -> Scalar:
        if isinstance(fused := self._predictor(), str):
            return super()._predict(theta, X, out)
        return fused.run(theta, Rows(self._on_card(X)), out=out).sum()

    def _gradient(
        self, theta: Array, rows: Rows, coefficients: Array, out: Array, per_row: Array | None
    ) -> Scalar:
        fused, update, _ = self._kernels(rows.observed, inputs=per_row is not None)
        if not (fused and update):
            return super()._gradient(theta, rows, coefficients, out, per_row)
        partials = fused.run(theta, rows.map(self._on_card), coefficients, per_row)
        totals = update.new_totals()
        update.run(partials, coefficients, totals, theta=theta, gradient=out)
        return totals.sum()

    def _steps(self, training: Training, rows: Rows, order: Array | None, table: Array) -> Scalar:
        if rotates(training.stages) or not self._replays(rows, training.batch_size):
            return super()._steps(training, rows, order, table)
        steps = functools.partial(self._queue_steps, self._kernels(rows.observed, training.stages))
        graphs: replay.Replay = self._cache(training)["replay"]
        return graphs.run(steps, training, rows.map(self._on_card), order, table)

    def _replays(self, rows: Rows, batch_size: int) -> bool:
        """The kernels of a larger batch take longer than Python does to launch them."""
        is_small = batch_size * sum(self.plan.widths) <= replay.MOST_ELEMENTS
        return is_small and batch_size <= self._rows_at_once(rows.X)

    def _copied_pieces(
        self, rows: Rows, order: Array | None, batch_size: int
    ) -> Iterator[tuple[Rows, slice]]:
        """From the host, each piece sets off while the one before it computes."""
        pieces = super()._copied_pieces(rows, order, batch_size)
        if self.backend.holds(rows.X) or not self._replays(rows, batch_size):
            yield from pieces
            return
        most = min(row_count(rows, order), self._rows_at_once(rows.X))
        uploader = self.card.uploader(rows.arrays, most, self.plan.row_dtype)
        for piece, steps in pieces:
            yield piece.refilled(uploader.put(piece.arrays)), steps

    def _queue_steps(
        self, kernels: CallKernels, training: Training, rows: Rows, table: Array
    ) -> Scalar:
        """Queue the steps that a graph records. Either route uses the fused update if it can."""
        (fused, update, _), (theta, state) = kernels, training.working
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
                cost += super()._apply_stages(
                    training.stages, partials[0], theta, state, coefficients
                )
        return totals.sum()

    def _chunks(self, rows: Rows, out: AnyArray = None) -> Iterator[tuple[slice, Rows, AnyArray]]:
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

    def _rows_at_once(self, X: AnyArray) -> int:
        if self.backend.holds(X):
            return self.chunk_rows
        if isinstance(X, SparseRows):
            return super()._rows_at_once(X)
        return min(self.chunk_rows, max(FEWEST_IN_CHUNK, UPLOADED_ELEMENTS // X.shape[1]))

    def _reads(self, array: Array) -> bool:
        on_card = self.backend.holds(array)
        return bool(on_card and array.dtype == self.plan.row_dtype and array.flags.c_contiguous)

    def _on_card(self, array: Array) -> Array:
        return self.backend.asarray(array, self.plan.row_dtype)
