"""Where a network's call runs: on which backend, and on which ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from fastbp_kernels.graph.plan import Plan

from .._dispatch import FEWEST_ROWS, CallSize, rows_of
from .._ranks import ALONE, Ranks
from .description import describe
from .engines import EngineChoice
from .model import Model

T = TypeVar("T")


def dispatched(model: Model, X: Any, call: Callable[[EngineChoice], T], ranks: Ranks = ALONE) -> T:
    """`call(engines)`, on the backend that suits one pass over X."""
    work = work_of(model.plan, rows_of(X))
    return model.dispatcher.run(X, work, lambda backend: call(model.engines.on(backend)), ranks)


def work_of(plan: Plan, rows: int, batch_size: int | None = None, networks: int = 1) -> CallSize:
    if rows < FEWEST_ROWS:
        return CallSize(rows)
    weights = networks * sum(W.size for W in plan.matrices)
    units = networks * (plan.n_in + sum(W.shape[0] for W in plan.matrices))
    return CallSize(rows, weights, units, plan.n_in + plan.n_out, batch_size)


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
