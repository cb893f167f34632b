"""Training data, as parts that are each in memory while they are stepped through."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import Engine, Rows, spans

from .._ranks import ALONE, Ranks
from .observations import Observations, refuse_bad_rows

GATHERED_ELEMENTS = 1 << 20
"""How much of X is copied at a time, to go once through rows that are given by index."""


class Part(NamedTuple):
    """Rows to step through. All but an epoch's last part are whole batches."""

    rows: Rows
    mean_weight: float
    """Of a row, over all the data."""
    indices: Array | None = None
    """Which of the rows to take, in order. By default, all of them."""
    seeds: Sequence[int] = ()
    """For each epoch, the seed of a shuffle of those rows."""
    sizes: Array | None = None
    """If ranks share the batches, how many rows each rank brings to each."""


class Dataset(ABC):
    engine: Engine
    observations: Observations
    """As they were given. Chunks have none."""
    rows: Rows
    """The same rows, where the engine wants them."""
    indices: Array | None = None
    """Which of the rows belong to the data set, if not all do."""
    is_resident = False
    """Whether an epoch is one part, which any number of epochs and threads can read at once."""
    ranks: Ranks = ALONE
    """The processes that each have some of the rows."""
    _observe: Callable[[], Observations]
    """It gives the observations again, as the user's arrays now have them."""

    @property
    def count(self) -> int | None:
        """Of the rows of every rank, if that is known."""
        return self.observations.total

    @property
    def given(self) -> Rows:
        return self.observations.rows

    @property
    def total_weight(self) -> float:
        return self.observations.positive_weight

    @property
    def mean_weight(self) -> float:
        return self.total_weight / self.observations.total

    @abstractmethod
    def parts(self, seeds: Sequence[int], batch_size: int) -> Iterator[Part]:
        """With a seed for each epoch, or none if the rows are not to be shuffled."""

    def in_order(self, seed: int | None, sizes: Iterable[int]) -> Iterator[Rows]:
        """One epoch's rows, already shuffled, and so many at a time."""
        rows = self.rows
        order = self.indices if seed is None else self.engine.shuffled(rows, self.indices, seed)
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            yield rows.select(slice(start, stop) if order is None else order[start:stop])

    @property
    def piece_rows(self) -> int:
        return max(256, GATHERED_ELEMENTS // self.engine.plan.n_in)

    def pieces(self) -> Iterator[Rows]:
        """This process's rows, in one piece at least. Those given by index are copied in pieces."""
        if (indices := self.indices) is None:
            yield self.rows
            return
        for span in spans(max(1, len(indices)), self.piece_rows):
            yield self.rows.select(indices[span])

    def reread(self) -> None:
        """Bring all that was checked, summed or copied up to date with the user's arrays."""
        before, self.observations = self.given, self._observe()
        if (wanted := _shapes(before)) != (found := _shapes(self.given)):
            raise ValueError(f"a callback must leave the arrays' shapes {wanted}, got {found}")

    def checked_rows(self, part: Part | None = None) -> Rows:
        """The rows that may be why the part's cost is not finite. Raises if they are bad input."""
        refuse_bad_rows(self.engine.plan, self.given)
        return self.given


class Resident(Dataset):
    """Rows that can be read in any order."""

    is_resident = True

    def __init__(
        self,
        engine: Engine,
        observations: Observations,
        observe: Callable[[], Observations] | None = None,
        gathers: bool = False,
        epoch_order: Callable[[], Array] | None = None,
    ) -> None:
        """`gathers` is as for `make_resident`. `epoch_order` may give each epoch's shuffle."""
        self.engine, self.observations = engine, observations
        self._gathers, self._epoch_order = gathers, epoch_order
        self._observe = observe or (lambda: observations)
        observations.positive_weight  # noqa: B018 (It raises if the rows weigh nothing.)
        self.rows = (
            engine.make_resident(self.given, gathers=gathers) if len(self.given.X) else self.given
        )

    def parts(self, seeds: Sequence[int], batch_size: int) -> Iterator[Part]:
        indices = None
        if self._epoch_order:
            indices = self.engine.backend.module_of(self.rows.X).asarray(self._epoch_order())
        yield Part(self.rows, self.mean_weight, indices, seeds)

    def reread(self) -> None:
        copies = None if self.rows is self.given else self.rows
        super().reread()
        self.rows = self.given
        if len(self.given.X):
            self.rows = self.engine.make_resident(self.given, gathers=self._gathers, earlier=copies)


class Subset(Dataset):
    """Some of another data set's rows, by index, with no copy of X."""

    is_resident = True

    def __init__(self, whole: Dataset, observe: Callable[[], Observations]) -> None:
        """`observe` gives the whole's observations, but with indices and maybe other weights."""
        self.engine, self._whole, self._observe = whole.engine, whole, observe
        self.reread()
        self.indices = self._module.asarray(self.observations.indices)

    def parts(self, seeds: Sequence[int], batch_size: int) -> Iterator[Part]:
        yield Part(self.rows, self.mean_weight, self.indices, seeds)

    def reread(self) -> None:
        self.observations, self.rows = self._observe(), self._whole.rows
        self._module = self.engine.backend.module_of(self.rows.X)
        if (weights := self.given.weights) is not self._whole.given.weights:
            self.rows = self.rows._replace(weights=self._module.asarray(weights))


def _shapes(rows: Rows) -> list[tuple[int, ...]]:
    return [array.shape for array in rows if array is not None]
