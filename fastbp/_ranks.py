"""The processes that train together. Here there is one, and `distributed` has MPI's."""

from collections.abc import Sequence
from typing import TypeVar

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.engine import Engine, EpochResults, Rows, Training

T = TypeVar("T")


class Ranks:
    """How the processes talk. Each must make the same calls, in the same order.

    If one of them fails, the others raise an error at their next call.
    """

    rank, size, rank_on_host = 0, 1, 0

    def gather(self, value: T) -> list[T]:
        """Every rank's, in order."""
        return [value]

    def share(self, value: T) -> T:
        """The first rank's."""
        return self.gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def wait(self) -> None:
        """Go on only once every rank has come this far."""
        self.gather(None)

    def insist_on(self, what: str, value: object) -> None:
        """Raise unless every rank has this value."""
        first, *others = self.gather(value)
        for rank, theirs in enumerate(others, 1):
            if theirs != first:
                raise ValueError(
                    f"ranks must have the same {what}: 0 has {first}, and {rank} {theirs}"
                )

    def copy_first(self, backend: ArrayBackend, array: Array) -> None:
        """Overwrite the array with the first rank's."""

    def add_up(self, backend: ArrayBackend, gradient: Array, cost: float) -> tuple[Array, float]:
        """The sums over every rank. Only the first rank's terms may include the penalty."""
        return gradient, cost

    def train(
        self, engine: Engine, trainings: Sequence[Training], rows: Rows, sizes: Array
    ) -> list[EpochResults]:
        """`Engine.train`. A row of `sizes` says how many rows each rank brings to one step."""
        return engine.train(trainings, rows)


ALONE = Ranks()
