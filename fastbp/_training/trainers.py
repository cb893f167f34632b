"""What the training loop asks of a way to lower a network's cost."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

from fastbp_kernels.aliases import Array


class Outcome(NamedTuple):
    """Of one call of `Trainer.take`. Its epochs have been committed to the network."""

    losses: Sequence[float] = ()
    """One for each epoch."""
    validation_losses: Sequence[float] = ()
    """After each epoch, if the trainer has taken them in passing."""
    thetas: Sequence[Array] = ()
    """The parameters after each epoch, if there were several and the loop needs them."""
    reason: str | None = None
    """Why the trainer can go no further, in the words of `History.reason`."""
    advice: str = ""
    """After divergence, what to tell the user."""


class Trainer(ABC):
    evaluations = 1
    """Of the cost, as `max_evaluations` counts them: the first, and each trial of a line search."""

    @classmethod
    @abstractmethod
    def take(cls, group: Sequence[Self], most: int, abandoned: threading.Event) -> list[Outcome]:
        """Take from one to `most` epochs of each trainer in the group.

        Once `abandoned` is set, it may return at once, with no epochs.
        """

    def check(self, epochs: int) -> None:  # noqa: B027
        """Raise if so many epochs would teach the network nothing."""

    def after_callback(self) -> None:  # noqa: B027
        """The user's callback has run, and may have changed the objective."""

    def grouping(self) -> tuple[Hashable, int]:
        """A key that trainers must share to be in one group, and the size of the largest group."""
        return None, 1
