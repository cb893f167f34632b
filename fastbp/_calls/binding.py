"""The one way into every call: it chooses the backend, checks the arrays, and finds the engine.

For NumPy's arrays all of that depends only on their dtypes, shapes and strides. So the network
keeps it, and a repeated call only looks at its arrays and runs.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.engine import Bound, Engine, Rows
from fastbp_kernels.graph.plan import Plan

from .._architecture.architecture import LossLike
from .._architecture.description import describe
from .._architecture.magnitude import gradient_magnitude
from .._data import inputs
from .._data.columns import Columns, ElementError
from .._data.observations import Given, shaped_rows
from .._dispatch import CallSize, rows_of
from .._ranks import ALONE, Ranks
from .._state.engines import EngineChoice
from .._state.model import Model

T = TypeVar("T")

MOST_CALLS = 256
"""How many a network or a `Backend` keeps, for different tasks and shapes."""


@dataclass(frozen=True, eq=False)
class Task(Generic[T]):
    """What a public method computes."""

    compute: Callable[..., T]
    """`compute(model, call, theta, rows, *options)`. It may run twice."""
    changes: tuple[tuple[str, Any], ...] = ()
    """To the network's plan."""
    has_loss: bool = False
    """Whether it reads y. It may then be part of an objective, and so sees a trial's weights."""
    makes_dense: bool = False
    """Whether it needs all of a sparse X, and not only the nonzeros."""
    bind: Callable[[Engine, Rows], Bound] = lambda engine, rows: engine.predict
    """It gives the call's `bound`."""


class Call(NamedTuple):
    """A task, bound to a backend and to a kind of arrays."""

    engine: Engine
    choice: EngineChoice
    plan: Plan
    """The network's own, of which the engine's is a variant."""
    gradient_magnitude: float
    bound: Bound
    has_vectors: bool = False
    """Whether any of the user's arrays has one axis, and so must be made a column."""


def run(
    model: Model,
    task: Task[T],
    arrays: tuple[Any, ...],
    options: tuple[Any, ...] = (),
    loss: LossLike | None = None,
    ranks: Ranks = ALONE,
    backend: ArrayBackend | None = None,
) -> T:
    """The task's result, at the parameters of one whole epoch. `arrays` are those of `Given`."""
    # Freezing replaces the dict after the plan, so a call of the earlier plan cannot get into it.
    calls, plan = model.calls if ranks is ALONE and backend is None else {}, model.plan
    key: tuple[Any, ...] = task, loss
    for a in arrays:
        key += (a.dtype, a.shape, a.strides) if type(a) is np.ndarray else (a is None,)
    try:
        call: Call | None = calls.get(key)
    except TypeError:  # An unhashable loss is invalid, and `_bound` will refuse it.
        call = None
    if call:
        backend = call.engine.backend
    elif backend is None:
        size = CallSize(plan, "gradients" if task.has_loss else "predict", rows_of(arrays[0]))
        backend, _ = model.dispatcher.choose(arrays[0], size, ranks)
        if model.dispatcher.is_chosen_card(backend, arrays[0]):
            on_backend = functools.partial(run, model, task, arrays, options, loss, ranks)
            # A rank that started again by itself would leave the others waiting.
            result: T = model.dispatcher.run_on_chosen_card(
                backend, on_backend, lambda: ranks.size == 1
            )
            return result

    with backend.active():
        try:
            if call and not call.has_vectors:
                rows = Rows(*arrays)
            elif call:
                rows = Rows(*[a if a is None or a.ndim == 2 else a[:, None] for a in arrays])
            else:
                call, rows = _bound(model, plan, task, Given(*arrays), loss, ranks, backend)
                if all(map(_is_read_in_place, arrays, rows)):
                    if len(calls) >= MOST_CALLS:
                        calls.clear()
                    has_vectors = any(a is not None and a.ndim == 1 for a in arrays)
                    calls[key] = call._replace(has_vectors=has_vectors)
            # A reader takes no lock. If a commit comes between, it computes again on a copy.
            if stamp := model.stamp:
                theta = model.theta
                theta = theta if backend is model.backend else backend.asarray(theta, plan.dtype)
                result = task.compute(model, call, theta, rows, *options)
                if model.stamp is stamp:
                    return result
            theta = backend.asarray(model.whole_theta(sees_trials=task.has_loss), plan.dtype)
            return task.compute(model, call, theta, rows, *options)
        except ElementError as error:
            Columns.of(*model.progress.columns.matched(*arrays[:2])).add_name(error)
            raise


def matched_rows(
    plan: Plan, backend: ArrayBackend, columns: Columns, given: Given, ranks: Ranks
) -> Rows:
    """The user's arrays for the plan's loss, with frames' columns in the network's order."""
    mask = columns.matched_mask(given.mask, given.y)
    X, y = columns.matched(given.X, given.y)
    return shaped_rows(plan, backend, Given(X, y, given.sample_weight, mask), ranks)


def _bound(
    model: Model,
    plan: Plan,
    task: Task[Any],
    given: Given,
    loss: LossLike | None,
    ranks: Ranks,
    backend: ArrayBackend,
) -> tuple[Call, Rows]:
    choice = model.engines._replace(backend=backend, changes=task.changes).with_loss(plan, loss)
    engine, columns = choice.engine(plan), model.progress.columns
    if task.has_loss:
        rows = matched_rows(engine.plan, backend, columns, given, ranks)
    else:
        rows = Rows(inputs.matrix("X", columns.matched(given.X)[0], backend, plan.n_in))
    if not task.makes_dense:
        engine = choice.engine(plan, rows) if task.has_loss else choice.predictor(plan, rows.X)
    takes_gradient = task.has_loss and not engine.plan.forward_only
    magnitude = gradient_magnitude(engine.plan) if takes_gradient else 1
    return Call(engine, choice, plan, magnitude, task.bind(engine, rows)), rows


def _is_read_in_place(given: object, checked: Array) -> bool:
    """Whether checking has left it as it was, but for making a column of a vector."""
    if given is None or checked is None:
        return given is checked
    return type(given) is np.ndarray and given.dtype == checked.dtype


def dispatched_fit(
    models: Sequence[Model],
    X: Any,
    size: CallSize,
    train: Callable[[ArrayBackend], None],
    ranks: Ranks,
) -> None:
    """`train(backend)`, on the backend that suits an epoch."""
    dispatcher, stamps = models[0].dispatcher, [model.stamp for model in models]
    backend, _ = dispatcher.choose(X, size, ranks)

    def train_and_release(backend: ArrayBackend) -> None:
        try:
            train(backend)
        finally:
            for model in models:
                model.drop_working_copy()  # It holds the card's memory, with the graphs.

    def is_repeatable() -> bool:
        """No callback or metric is called before the first commit, so none can run twice."""
        return ranks.size == 1 and stamps == [model.stamp for model in models]

    if dispatcher.is_chosen_card(backend, X):
        dispatcher.run_on_chosen_card(backend, train_and_release, is_repeatable)
    else:
        with backend.active():
            train(backend)


@contextmanager
def joined(models: Sequence[Model], comm: Any) -> Iterator[Ranks]:
    """The ranks of an MPI communicator. Each model moves to this rank's share of its host."""
    if comm is None:
        yield ALONE
        return
    from ..distributed import MpiRanks

    ranks = MpiRanks.of(comm)
    with ranks.together():
        ranks.insist_on("number of members", len(models))
        for model in models:
            ranks.insist_on("network", describe(model.architecture))
            model.move(ranks.share_of_host(model.placement, model.backend))
        yield ranks
