"""An epoch of several members of an ensemble at once, along the second axis of each grid."""

from __future__ import annotations

from collections.abc import Sequence

from ..aliases import AnyArray, Array, Scalar
from ..engine import Rows, Training, Vectors, spans
from .launches import FusedKernel, FusedUpdate
from .replay import Replay


class Stack:
    """The members' parameters and states, stacked in arrays whose addresses the graphs hold.

    To `Replay` this is one network, whose batch is all the members' batches, one after another.
    """

    def __init__(
        self, fused: FusedKernel, update: FusedUpdate, like: Training, members: int
    ) -> None:
        self.members, self._fused, self._update = members, fused, update
        self._xp, self._replay = fused.card.xp, Replay(fused.card)
        stacked = Vectors(
            *(self._xp.empty((members, *vector.shape), vector.dtype) for vector in like.working)
        )
        self._training = Training(
            stacked, stacked, like.stages, members * like.batch_size, like.table
        )

    def train(
        self,
        trainings: Sequence[Training],
        rows: Rows,
        orders: Sequence[AnyArray],
        tables: Sequence[Array],
    ) -> AnyArray:
        """Returns each member's cost, or NaN after overflow. The orders have the same length."""
        xp, stacked, batch = self._xp, self._training, trainings[0].batch_size
        thetas, states = stacked.working
        for i, training in enumerate(trainings):
            thetas[i], states[i] = training.working

        every = xp.stack(orders)
        steps, whole = len(orders[0]) // batch, len(orders[0]) // batch * batch
        by_steps = every[:, :whole].reshape(self.members, steps, batch).transpose(1, 0, 2)
        order = xp.concatenate([by_steps.ravel(), every[:, whole:].ravel()])
        costs = self._replay.run(self._queue_steps, stacked, rows, order, xp.stack(tables, axis=1))

        for i, training in enumerate(trainings):
            training.working.assign(Vectors(thetas[i], states[i]))
        return costs

    def _queue_steps(self, stacked: Training, rows: Rows, table: Array) -> Scalar:
        totals, (thetas, states) = self._update.new_totals(self.members), stacked.working
        batches = map(rows.select, spans(len(rows.X), stacked.batch_size))
        for batch, coefficients in zip(batches, table, strict=True):
            partials = self._fused.run(thetas, batch, coefficients)
            self._update.run(partials, coefficients, totals, theta=thetas, state=states)
        return totals.sum(axis=1)
