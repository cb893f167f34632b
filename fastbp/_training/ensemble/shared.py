"""What the members of an ensemble have in common during a fit: the rows, and the engines."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import Engine

from ..._backends import Placement, open_backend
from ..._data import temporary
from ..._data.datasets import Dataset, OnDisk
from ..._data.inputs import is_on_disk
from ..._data.lazy import is_mapped, is_stored
from ..._data.observations import Observations
from ..._model.model import Model


class Shared:
    """Each thing is made for the first member that asks, and the others get the same."""

    def __init__(self, model: Model, members: int, *, has_callback: bool) -> None:
        """`members` is how many this process trains, all on the backend of this one."""
        self._backend, self._has_callback = model.backend, has_callback
        allowed: int = getattr(model.backend, "allowed_threads", 1)
        self.threads = max(1, min(allowed, members))
        """How many members can train at the same time."""
        self._backend_of_thread = (
            open_backend(Placement("numba", allowed // self.threads))
            if self.threads > 1
            else model.backend
        )
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (made := self._made.get(key)) is None:
            made = self._made[key] = make()
        return made

    def engine(self, model: Model, changes: dict[str, Any], *, in_turn: bool) -> Engine:
        """Members that go `in_turn` each have all the threads, and others have their share."""
        backend = self._backend if in_turn else self._backend_of_thread
        return self.once(  # type: ignore[no-any-return]
            (model.plan, in_turn, *changes.items()),
            lambda: backend.engine(dataclasses.replace(model.plan, **changes)),
        )

    def staged(self, engine: Engine, seen: Observations) -> Observations:
        """With the rows where the engine wants them, such as on a card."""
        if is_on_disk(seen.rows.arrays):
            return seen._replace(rows=OnDisk(engine, seen).rows)
        return seen._replace(rows=Dataset(engine, seen, may_copy=not self._has_callback).rows)

    def reachable(self, seen: Observations) -> Observations:
        """With rows that can be picked by number, in any order."""

        def reachable(array: Array) -> Array:
            if is_mapped(array) or not is_stored(array):
                return array
            return self.once(("mapped", id(array)), lambda: temporary.mapped_copy(array))

        return seen._replace(rows=seen.rows.map(reachable))

    def on_disk(self, engine: Engine, seen: Observations) -> OnDisk:
        first: OnDisk = self.once(("on disk", id(seen)), lambda: OnDisk(engine, seen))
        return first.shared_with(engine)
