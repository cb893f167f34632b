"""Which engine serves a call: one for its backend, its variant of the plan, and its kind of X."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from fastbp_kernels.aliases import AnyArray
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.engine import Engine, Rows
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.plan import Plan
from fastbp_kernels.sparse import SparseRows

from .._architecture.architecture import LossLike, loss_for

MOST_ENGINES = 256


class EngineChoice(NamedTuple):
    """All that decides the engine, apart from the network's plan, which a callback may change."""

    known: dict[Any, Engine]
    """The network's engines so far. They are kept, since each remembers its programs."""
    backend: ArrayBackend
    changes: tuple[tuple[str, Any], ...] = ()
    """To the plan's fields, such as its loss, its dropout or its query."""

    def on(self, backend: ArrayBackend) -> Self:
        return self if backend is self.backend else self._replace(backend=backend)

    def changed(self, **changes: Any) -> Self:
        return self._replace(changes=(*self.changes, *changes.items()))

    def with_loss(self, plan: Plan, loss: LossLike | None) -> Self:
        """With no `loss`, the network's own stays."""
        return self if loss is None else self.changed(loss=loss_for(plan, loss))

    def engine(self, plan: Plan, rows: Rows | None = None) -> Engine:
        """For the gradient of these rows."""
        engine = self._get(plan)
        if (
            rows
            and type(rows.X) is SparseRows
            and tasks.needs_only_nonzeros(engine.plan, rows.observed)
        ):
            return self.changed(sparse=True)._get(plan)
        return engine

    def predictor(self, plan: Plan, X: AnyArray) -> Engine:
        """For a forward pass. Where more than its nonzeros are needed, a sparse X is made dense."""
        engine = self._get(plan)
        if type(X) is SparseRows and tasks.needs_only_nonzeros(engine.plan, None):
            return self.changed(sparse=True)._get(plan)
        return engine

    def for_plan(self, plan: Plan) -> Callable[[Rows], Engine]:
        return functools.partial(self.engine, plan)

    def _get(self, plan: Plan) -> Engine:
        key = self.backend, plan, self.changes
        if (engine := self.known.get(key)) is None:
            if len(self.known) >= MOST_ENGINES:
                self.known.clear()
            variant = dataclasses.replace(plan, **dict(self.changes)) if self.changes else plan
            engine = self.known[key] = self.backend.engine(variant)
        return engine
