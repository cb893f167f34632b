"""A network's state on its backend, and the rules by which threads read and change it.

One thread trains at a time, and it works on copies, which `commit` puts in place. A reader takes
no lock. It looks at a stamp before and after it computes, and if a commit came between, it
computes again on a copy of its own.
"""

import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import Engine
from fastbp_kernels.graph.plan import Plan

from .._backends import Placement, open_backend
from .._data.observations import Observations, refuse_bad_rows
from .._ranks import ALONE, Ranks
from .architecture import LossLike, loss_for
from .description import describe
from .progress import Progress
from .snapshots import Snapshot

T = TypeVar("T")

_COPYING = threading.RLock()
"""Held while any network's parameters are copied in or out, so that no fork sees half of them."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_COPYING.acquire, after_in_parent=_COPYING.release, after_in_child=_COPYING.release
    )


@dataclasses.dataclass
class Draft:
    """The copies that an epoch works on. They are kept, so that the next touches no new pages."""

    theta: Array
    state: Array
    random: np.random.Generator = dataclasses.field(default_factory=np.random.default_rng)
    """Each epoch sets it to the progress's stream before it draws."""


class Model:
    progress: Progress
    plan: Plan
    engine: Engine

    def __init__(self, snapshot: Snapshot, placement: Placement) -> None:
        """It takes the snapshot's parameters for its own."""
        self.architecture, self.placement = snapshot.architecture, placement
        # It is None while the parameters change, and a new object afterwards.
        self._stamp: object = object()
        # The thread that is trying a point, and the parameters from before that.
        self._trial: tuple[int, Array] | None = None
        self._draft: Draft | None = None
        self._trainer_locks: dict[int, threading.RLock] = {}
        self._place(snapshot, placement)

    def variant(self, **changes: Any) -> Engine:
        """The engine for a plan with dropout, another loss or another query."""
        key = tuple(changes.items())
        if (engine := self._variants.get(key)) is None:
            if len(self._variants) >= 32:
                self._variants.clear()
            engine = self.backend.engine(dataclasses.replace(self.plan, **changes))
            self._variants[key] = engine
        return engine

    def engine_for(self, loss: LossLike | None, dropout: tuple[float, ...] = ()) -> Engine:
        """With no `loss`, for the network's own."""
        if loss is not None:
            return self.variant(loss=loss_for(self.plan, loss), dropout=dropout)
        return self.variant(dropout=dropout) if dropout else self.engine

    def freeze(self, count: int) -> None:
        """L-BFGS's pairs go, since they describe the curvature in other parameters."""
        if count != self.progress.frozen:
            self.progress = self.progress._replace(frozen=count, pairs=())
            self._plan()

    def join(self, comm: Any) -> Ranks:
        """The ranks of an MPI communicator. The model moves to this rank's share of its host."""
        if comm is None:
            return ALONE
        from ..distributed import MpiRanks

        ranks = MpiRanks.of(comm)
        ranks.insist_on("network", describe(self.architecture))
        with ranks.together():
            if (placement := ranks.share_of_host(self.placement, self.backend)) != self._placed:
                with self.backend.active():
                    theta = self.backend.to_host(self.theta)
                    progress = self.progress.moved(self.backend.to_host)
                self._place(Snapshot(self.architecture, theta, progress), placement)
        return ranks

    def gradient(
        self,
        theta: Array,
        seen: Observations,
        *,
        engine: Engine,
        scale: float,
        l2: float = 0.0,
        ranks: Ranks = ALONE,
        dX: Array = None,
    ) -> tuple[Array, float]:
        """The flat gradient and the cost. If that is not finite, bad input is looked for."""
        flat, loss = ranks.gradients(engine, theta, seen.rows, scale, l2, dX)
        if not math.isfinite(loss):
            with ranks.together():
                refuse_bad_rows(self.plan, seen.rows)
        return flat, loss

    def read(self, compute: Callable[[Array, Any], T], rows: Any, sees_trials: bool = False) -> T:
        """`compute(theta, rows)`, at the parameters of one whole epoch. It may be called twice.

        With `sees_trials`, a point that another thread is trying counts too: an objective may
        share its terms among threads.
        """
        if stamp := self._stamp:
            result = compute(self.theta, rows)
            if self._stamp is stamp:
                return result
        return compute(self._whole_theta(sees_trials), rows)

    def snapshot(self) -> Snapshot:
        with self.backend.active(), _COPYING:
            to_host = self.backend.to_host
            theta = to_host(self._whole_theta(sees_trials=False))
            return Snapshot(self.architecture, theta, self.progress.moved(to_host))

    def trainer_lock(self) -> AbstractContextManager[object]:
        """Held by whatever trains, so that a second thread waits. A callback may take it again."""
        # A forked child gets a lock of its own: the thread that holds its parent's is not there.
        process = os.getpid()
        return self._trainer_locks.get(process) or self._trainer_locks.setdefault(
            process, threading.RLock()
        )

    def commit(
        self,
        theta: Array,
        progress: Progress,
        state: Array = None,
        quick_copy: Callable[[], object] | None = None,
    ) -> None:
        """Copy `theta` in, and any `state` into the progress's own. Views of them stay valid.

        `quick_copy` is another way to copy `theta` in, which Ctrl-C may interrupt.
        """
        stamp, is_copied = object(), False
        with _COPYING:
            try:
                self._stamp = None
                if quick_copy:
                    quick_copy()
                    is_copied = True
            finally:
                # Python looks for Ctrl-C only at calls and loops, and there are none from here on.
                if not is_copied:
                    self.theta[:] = theta
                if state is not None:
                    progress.state[:] = state
                self.progress, self._trial, self._stamp = progress, None, stamp

    def restore(self, snapshot: Snapshot) -> None:
        self.freeze(snapshot.progress.frozen)
        self.commit(self.to_backend(snapshot.theta), snapshot.progress.moved(self.to_backend))

    def move_towards(self, source: "Model", rate: float) -> None:
        """θ ← θ + rate (source's θ − θ). The weights bring the names of their columns along."""
        with source.backend.active():
            goal = source._whole_theta(sees_trials=False)
            goal = goal if source.backend is self.backend else source.backend.to_host(goal)
        columns = source.progress.columns if source.progress.columns.X else self.progress.columns
        with self.backend.active(), np.errstate(all="ignore"):
            goal = self.to_backend(goal)
            theta = goal if rate == 1 else self.theta + rate * (goal - self.theta)
            if not self.backend.xp.isfinite(theta).all():
                raise ValueError(f"source must have parameters that are finite in {theta.dtype}")
            self.commit(theta, self.progress._replace(columns=columns))

    @contextmanager
    def trying(self, theta: Array) -> Iterator[None]:
        """Within this the network has these parameters, but other threads predict as before."""
        with self.backend.active():
            accepted = self.theta.copy()
            try:
                with _COPYING:
                    self._stamp, self._trial = None, (threading.get_ident(), accepted)
                    self.theta[:] = theta
                yield
            finally:
                self.commit(accepted, self.progress)

    @contextmanager
    def restarting(self, restart: bool) -> Iterator[None]:
        """Forget the optimizer's state and the clocks, unless the block fails before an epoch."""
        before = self.progress
        try:
            self.progress = before.restarted() if restart else before
            yield
        except BaseException:
            if self.progress.epochs == before.epochs:
                self.progress = before
            raise

    def draft(self, state_vectors: int) -> Draft:
        if self._draft is None or len(self._draft.state) != state_vectors:
            size, dtype, backend = self.plan.size, self.plan.dtype, self.backend
            self._draft = Draft(
                theta=backend.empty((size,), dtype),
                state=backend.empty((state_vectors, size), dtype),
            )
        return self._draft

    def to_backend(self, array: Array) -> Array:
        return self.backend.asarray(array, self.plan.dtype)

    def _whole_theta(self, sees_trials: bool) -> Array:
        with _COPYING:
            if self._trial and not sees_trials and self._trial[0] != threading.get_ident():
                return self._trial[1].copy()
            return self.theta.copy()

    def _place(self, snapshot: Snapshot, placement: Placement) -> None:
        backend, dtype = open_backend(placement), self.architecture.plan.dtype
        with backend.active():
            theta = backend.aligned(backend.asarray(snapshot.theta, dtype))
            progress = snapshot.progress.moved(lambda state: backend.asarray(state, dtype))
        self.backend, self.theta, self.progress = backend, theta, progress
        self._placed, self._draft = placement, None
        self._plan()

    def _plan(self) -> None:
        """A plan counts the input's own block too, which freezes with the first layer."""
        plan, frozen = self.architecture.plan, self.progress.frozen
        self.plan = dataclasses.replace(plan, frozen=frozen + 1) if frozen else plan
        with self.backend.active():
            self.engine = self.backend.engine(self.plan)
        self._variants: dict[tuple[Any, ...], Engine] = {}
