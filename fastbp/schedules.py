"""Learning rates that change. Pass one, or any such function, as an optimizer's `learning_rate`.

A schedule takes the number of epochs that the network has trained for, with the fraction of the
current one, and gives the rate for the next step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from . import _arguments

__all__ = ["Cosine", "Exponential", "Schedule", "Step", "WarmUp"]

Schedule: TypeAlias = Callable[[float], float]


@dataclass(frozen=True)
class Cosine:
    """From `rate` down to `final` along half a cosine, and then constant."""

    rate: float
    epochs: float
    final: float = 0.0

    def __post_init__(self) -> None:
        _arguments.positive("epochs", self.epochs)

    def __call__(self, epoch: float) -> float:
        left = (1 + math.cos(math.pi * min(1, epoch / self.epochs))) / 2
        return self.final + (self.rate - self.final) * left


@dataclass(frozen=True)
class Exponential:
    """Smoothly smaller, by `factor` in each epoch."""

    rate: float
    factor: float

    def __post_init__(self) -> None:
        _arguments.positive("factor", self.factor)

    def __call__(self, epoch: float) -> float:
        return self.rate * math.pow(self.factor, epoch)


@dataclass(frozen=True)
class Step:
    """Multiplied by `factor` after every so many epochs."""

    rate: float
    epochs: float
    factor: float = 0.1

    def __post_init__(self) -> None:
        _arguments.positive("epochs", self.epochs)

    def __call__(self, epoch: float) -> float:
        return self.rate * math.pow(self.factor, epoch // self.epochs)


@dataclass(frozen=True)
class WarmUp:
    """Another rate or schedule, scaled up from zero over the first epochs."""

    rate: float | Schedule
    epochs: float

    def __post_init__(self) -> None:
        _arguments.positive("epochs", self.epochs)

    def __call__(self, epoch: float) -> float:
        return min(1, epoch / self.epochs) * (
            self.rate(epoch) if callable(self.rate) else self.rate
        )
