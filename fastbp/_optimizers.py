"""Optimizers. Each holds only its settings: the state belongs to the network that it trains."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastbp_kernels.formulas.updates import ADAM, DESCENT, Stage
from fastbp_kernels.plan import Array

from . import _arguments


class Optimizer(ABC):
    kind: ClassVar[str]
    """Optimizers of one kind can take over each other's state."""
    stages: ClassVar[tuple[Stage, ...]]

    @abstractmethod
    def coefficients(self, steps: Array) -> dict[str, Array]:
        """What the stages take, for each step number, counted from 1."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """Plain gradient descent: θ ← θ − η ∂J/∂θ."""

    learning_rate: float = 0.01
    kind, stages = "sgd", (DESCENT,)

    def __post_init__(self) -> None:
        _arguments.non_negative("learning_rate", self.learning_rate)

    def coefficients(self, steps: Array) -> dict[str, Array]:
        return {"rate": self.learning_rate}


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam as Kingma and Ba give it, with ε added after the bias correction."""

    learning_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    kind, stages = "adam", (ADAM,)

    def __post_init__(self) -> None:
        _arguments.non_negative("learning_rate", self.learning_rate)
        _arguments.non_negative("beta1", self.beta1, below=1)
        _arguments.non_negative("beta2", self.beta2, below=1)
        _arguments.positive("epsilon", self.epsilon)

    def coefficients(self, steps: Array) -> dict[str, Array]:
        correction = np.sqrt(1 - self.beta2**steps)
        return {
            "rate": self.learning_rate * correction / (1 - self.beta1**steps),
            "mean_uptake": 1 - self.beta1,
            "square_uptake": 1 - self.beta2,
            "epsilon": self.epsilon * correction,
        }
