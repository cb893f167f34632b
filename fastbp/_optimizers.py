"""Optimizers. Each holds only its settings: the state belongs to the network that it trains."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastbp_kernels.formulas.updates import ADAM, DESCENT, UpdateRule
from fastbp_kernels.plan import Array

from . import _arguments


class Optimizer(ABC):
    rule: ClassVar[UpdateRule]

    @abstractmethod
    def coefficients(self, steps: Array) -> Array:
        """For each step number, counted from 1, a row of what the rule's formula takes."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """Plain gradient descent: θ ← θ − η ∂J/∂θ."""

    learning_rate: float = 0.01
    rule = DESCENT

    def __post_init__(self) -> None:
        _arguments.non_negative("learning_rate", self.learning_rate)

    def coefficients(self, steps: Array) -> Array:
        return np.full((len(steps), 1), self.learning_rate)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam as Kingma and Ba give it, with ε added after the bias correction."""

    learning_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    rule = ADAM

    def __post_init__(self) -> None:
        _arguments.non_negative("learning_rate", self.learning_rate)
        _arguments.non_negative("beta1", self.beta1, below=1)
        _arguments.non_negative("beta2", self.beta2, below=1)
        _arguments.positive("epsilon", self.epsilon)

    def coefficients(self, steps: Array) -> Array:
        correction = np.sqrt(1 - self.beta2**steps)
        table = np.empty((len(steps), 4))
        table[:, 0] = self.learning_rate * correction / (1 - self.beta1**steps)
        table[:, 1:3] = 1 - self.beta1, 1 - self.beta2
        table[:, 3] = self.epsilon * correction
        return table
