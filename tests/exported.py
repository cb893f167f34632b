"""Networks that every export has to carry."""

import dataclasses

from hypothesis import strategies as st

import fastbp
from fastbp._architecture.blocks import Block
from fastbp_kernels.graph.nodes import Count

from . import blocks

GUARDED = fastbp.Activation(
    lambda xp, z: xp.where(z > 1, xp.sqrt(z), xp.maximum(z, -2) * (z != 0)), name="guarded"
)
"""The branch that is not taken has a NaN for its derivative."""


@dataclasses.dataclass(frozen=True)
class Unheard(Block):
    """A block that no adapter knows of, with every kind of node that a forward pass may have."""

    def build(self, layer, A):
        left, right = layer.graph.split(A, [1, A.width - 1])
        units = layer.graph.value(Count(2), right.width)
        totals = layer.apply(lambda xp, a, n: xp.sum(a / n + xp.sum(xp.sum(a)) / 99), right, units)
        gated = layer.apply(lambda xp, a, gate: a * (gate > 0) + (a > xp.max(a) - 1), right, left)
        return layer.graph.join([totals, gated, left])


@st.composite
def networks(draw):
    """In float64, and whole or a part that may end in a block."""
    layers = draw(blocks.layers(5, 4))
    if draw(st.booleans()):
        layers.insert(-1, Unheard())
    activation = draw(st.sampled_from(["relu", "gelu", "tanh", "elu", GUARDED]))
    losses = ["squared_error", "cross_entropy"] if layers[-1] == 4 else ["gaussian"]
    net = blocks.network(
        layers, activation, draw(st.sampled_from(losses)), backend="numpy", dtype="float64"
    )
    return net[: draw(st.integers(1, len(layers) - 1))] if draw(st.booleans()) else net
