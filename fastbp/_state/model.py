"""A network's state on its backend, and the rules by which threads read and change it.

One thread trains at a time, and it works on copies, which `commit` puts in place. A reader takes
no lock. It looks at a stamp before and after it computes, and if a commit came between, it
computes again on a copy of its own.
"""

import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import ArrayBackend, on_host
from fastbp_kernels.engine import Engine, Vectors
from fastbp_kernels.graph.plan import Plan

from .._architecture.architecture import Frozen
from .._backends import Placement
from .._dispatch import Dispatcher
from .engines import EngineChoice
from .progress import Progress
from .snapshots import Snapshot
from .working_copy import WorkingCopy

InPlace: TypeAlias = Sequence[Callable[[], object]]
"""Calls that complete a `Progress` by changing its arrays. They must run no Python code."""

_COPYING = threading.RLock()
"""Held while any network's parameters are copied in or out, so that no fork sees half of them."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_COPYING.acquire, after_in_parent=_COPYING.release, after_in_child=_COPYING.release
    )


class Model:
    progress: Progress
    plan: Plan
    calls: dict[Any, Any]
    """What `_calls.binding` has worked out for this plan and placement."""
    _working_copy: WorkingCopy | None

    def __init__(self, snapshot: Snapshot, placement: Placement) -> None:
        """It takes the snapshot's parameters for its own."""
        self.architecture, self.placement = snapshot.architecture, placement
        self.stamp: object = object()
        """It is None while the parameters change, and a new object afterwards."""
        # The thread that is trying a point, and the parameters from before that.
        self._trial: tuple[int, Array] | None = None
        self._trainer_locks: dict[int, threading.RLock] = {}
        self.left_by_run: tuple[str, str] | None = None
        """Digests of the weights at the start of the last checkpointed run, and as it left them."""
        self._place(snapshot, placement)

    @property
    def engine(self) -> Engine:
        """For the network's own plan and backend, and a dense X."""
        return self.engines.engine(self.plan)

    def freeze(self, frozen: Frozen) -> None:
        """What SOAP or a quasi-Newton method has learned goes, since it was of other parameters."""
        if frozen != self.progress.frozen:
            self.progress = self.progress.without_curvature()._replace(frozen=frozen)
            self.plan, self.calls = self.architecture.plan_with(frozen), {}

    def move(self, placement: Placement) -> None:
        """Compute elsewhere from now on. Copies keep the placement that was asked for."""
        if placement != self._placed:
            with self.backend.active():
                theta, progress = on_host(self.theta), self.progress.moved(on_host)
            self._place(Snapshot(self.architecture, theta, progress), placement)

    def snapshot(self, training: bool = True) -> Snapshot:
        with self.backend.active(), _COPYING:
            to_host = self.backend.to_host
            theta = to_host(self.whole_theta(sees_trials=False))
            progress = self.progress if training else self.progress.restarted()
            return Snapshot(self.architecture, theta, progress.moved(to_host))

    def trainer_lock(self) -> AbstractContextManager[object]:
        """Held by whatever trains, so that a second thread waits. A callback may take it again."""
        # A forked child gets a lock of its own: the thread that holds its parent's is not there.
        process = os.getpid()
        return self._trainer_locks.get(process) or self._trainer_locks.setdefault(
            process, threading.RLock()
        )

    def commit(
        self, theta: Array, progress: Progress, state: Array | None = None, in_place: InPlace = ()
    ) -> None:
        """Copy `theta` in, and any `state` into the progress's own. Views of them stay valid."""
        stamp, calls = object(), map(operator.call, in_place)
        with _COPYING:
            # Python looks for Ctrl-C only after its own calls and in its own loops. So it can come
            # once all of these calls are made, and then not until the network is whole.
            try:
                list(calls)
            finally:
                self.stamp = None
                self.theta[:] = theta
                if state is not None:
                    progress.state[:] = state
                self.progress, self._trial = progress, None
                try:
                    # A card has only queued the copy, and a reader may be on another stream.
                    self.backend.synchronize()
                finally:
                    self.stamp = stamp

    def working_copy(self, backend: ArrayBackend, state_vectors: int) -> WorkingCopy:
        copy = self._working_copy
        if not (
            copy and copy.backend.xp is backend.xp and len(copy.vectors.state) == state_vectors
        ):
            copy = WorkingCopy(backend, self.plan.size, state_vectors, self.plan.dtype)
            self._working_copy = copy
        return copy

    def drop_working_copy(self) -> None:
        self._working_copy = None

    def commit_copy(self, copy: WorkingCopy, progress: Progress) -> None:
        """If the progress has an average, that is the copy's last row, and the network takes it."""
        theta = copy.backend.beside(self.theta, copy.vectors.theta)
        state = copy.backend.beside(self.theta, copy.vectors.state)
        if progress.average:
            theta, state = state[-1], state[:-1]
        if not len(state):
            self.commit(theta, progress)
            return
        own = (
            self.backend.empty(state.shape, state.dtype)
            if progress.state is None
            else progress.state
        )
        # A card's recorded steps rely on the copy's addresses. On the host, the two trade states.
        if copy.backend.xp is np and state is copy.vectors.state:
            self._working_copy = None  # So that Ctrl-C cannot leave both with one array.
            self.commit(theta, progress._replace(state=state))
            copy.vectors = Vectors(copy.vectors.theta, own)
            self._working_copy = copy
        else:
            self.commit(theta, progress._replace(state=own), state)
            copy.equal_state = own

    def restore(self, snapshot: Snapshot) -> None:
        self.freeze(snapshot.progress.frozen)
        self.commit(self.to_backend(snapshot.theta), snapshot.progress.moved(self.to_backend))

    def move_towards(self, source: "Model", rate: float) -> None:
        """θ ← θ + rate (source's θ − θ). The weights bring the names of their columns along."""
        with source.backend.active():
            goal = source.whole_theta(sees_trials=False)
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
                    self.stamp, self._trial = None, (threading.get_ident(), accepted)
                    self.theta[:] = self.to_backend(theta)
                yield
            finally:
                self.commit(accepted, self.progress)

    def to_backend(self, array: Array) -> Array:
        return self.backend.asarray(array, self.plan.dtype)

    def whole_theta(self, sees_trials: bool) -> Array:
        """A copy of the parameters of one whole epoch.

        With `sees_trials`, a point that another thread is trying counts too: an objective may
        share its terms among threads.
        """
        with _COPYING:
            if self._trial and not sees_trials and self._trial[0] != threading.get_ident():
                return self._trial[1].copy()
            theta = self.theta.copy()
            self.backend.synchronize()  # The next commit must not overtake a queued copy.
            return theta

    def _place(self, snapshot: Snapshot, placement: Placement) -> None:
        dispatcher, dtype = Dispatcher(placement), self.architecture.plan.dtype
        backend = dispatcher.default
        with backend.active():
            theta = backend.aligned(backend.asarray(snapshot.theta, dtype))
            progress = snapshot.progress.moved(lambda state: backend.asarray(state, dtype))
        self.backend, self.theta, self.progress = backend, theta, progress
        self.dispatcher = dispatcher
        self.engines, self._placed = EngineChoice({}, backend), placement
        self._working_copy = None
        self.last_update: Any = None
        """What `Network.step` has worked out for its last optimizer."""
        self.plan, self.calls = self.architecture.plan_with(progress.frozen), {}
