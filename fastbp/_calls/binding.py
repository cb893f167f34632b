"""Where a network's call runs: on which backend, and on which ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from fastbp_kernels.backend import ArrayBackend

from .._architecture.description import describe
from .._dispatch import CallSize, rows_of
from .._ranks import ALONE, Ranks
from .._state.engines import EngineChoice
from .._state.model import Model

T = TypeVar("T")


def dispatched(
    model: Model,
    X: Any,
    call: Callable[[EngineChoice], T],
    ranks: Ranks = ALONE,
    task: str = "predict",
) -> T:
    """`call(engines)`, on the backend that suits one pass over X. It must change no network."""
    dispatcher, engines = model.dispatcher, model.engines
    backend, _ = dispatcher.choose(X, CallSize(model.plan, task, rows_of(X)), ranks)
    if dispatcher.is_chosen_card(backend, X):
        # A rank that started again by itself would leave the others waiting.
        return dispatcher.run_on_chosen_card(
            backend, lambda backend: call(engines.on(backend)), lambda: ranks.size == 1
        )
    with backend.active():
        return call(engines.on(backend))


def dispatched_fit(
    models: Sequence[Model],
    X: Any,
    size: CallSize,
    train: Callable[[ArrayBackend], None],
    ranks: Ranks,
) -> None:
    """`train(backend)`, on the backend that suits an epoch."""
    dispatcher, stamps = models[0].dispatcher, [model._stamp for model in models]
    backend, _ = dispatcher.choose(X, size, ranks)

    def train_and_release(backend: ArrayBackend) -> None:
        try:
            train(backend)
        finally:
            for model in models:
                model._working_copy = None  # It holds the card's memory, with the graphs.

    def is_repeatable() -> bool:
        """No callback or metric is called before the first commit, so none can run twice."""
        return ranks.size == 1 and stamps == [model._stamp for model in models]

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
