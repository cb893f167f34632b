"""A network's architecture, and where each layer lies in the flat parameter vector."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .formulas.activations import Activation
from .formulas.losses import Head, Loss

Array: TypeAlias = Any
"""A NumPy or CuPy array."""

DType: TypeAlias = np.dtype[Any]


class Layer(NamedTuple):
    n_in: int
    n_out: int
    weights_at: int
    bias_at: int


@dataclass(frozen=True)
class Plan:
    """The flat vector holds every W, row by row, and then every b: L2 acts on a prefix of it."""

    widths: tuple[int, ...]
    activations: tuple[Activation, ...]
    """One per layer, the output's included."""
    loss: Loss
    dtype: DType
    dropout: tuple[float, ...] = ()
    """In training, the rate for each hidden layer."""

    @cached_property
    def weight_count(self) -> int:
        return sum(n_in * n_out for n_in, n_out in pairwise(self.widths))

    @cached_property
    def size(self) -> int:
        return self.weight_count + sum(self.widths[1:])

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        weights_at = accumulate((i * o for i, o in pairwise(self.widths)), initial=0)
        bias_at = accumulate(self.widths[1:], initial=self.weight_count)
        return tuple(map(Layer, self.widths, self.widths[1:], weights_at, bias_at))

    def weights(self, flat: Array) -> list[Array]:
        return [flat[at : at + i * o].reshape(o, i) for i, o, at, _ in self.layers]

    def biases(self, flat: Array) -> list[Array]:
        return [flat[at : at + o] for _, o, _, at in self.layers]

    def dropped_units(self, layer: int) -> range:
        """A hidden layer's numbers among all the hidden units, if it has dropout."""
        first = sum(self.widths[1 : layer + 1])
        has_dropout = layer < len(self.dropout) and self.dropout[layer] > 0
        return range(first, first + self.widths[layer + 1] * has_dropout)

    def head(self, labels: bool) -> Head:
        return Head(self.loss, self.activations[-1], labels)
