"""Where a call runs, when ranks share it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .._ranks import ALONE, Ranks
from .description import describe
from .model import Model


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
