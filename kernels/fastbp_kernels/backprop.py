"""Backpropagation, written once over the four operations.

On arrays these functions compute. The fused backends hand them operations that record
instead, and so get their tile program or their kernel source from the same lines.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from .formulas.activations import IDENTITY, Activation

M = TypeVar("M")


class Operations(Protocol[M]):
    def forward(self, A_prev: M, W: M, b: M, f: Activation) -> tuple[M, M]:
        """Z = A_prev Wᵀ + b, and A = f(Z)."""

    def delta(self, dA: M, Z: M, A: M, f: Activation) -> M:
        """D = dA ⊙ f′(Z)."""

    def backward(self, D: M, W: M) -> M:
        """dA_prev = D W."""

    def reduce(self, D: M, A_prev: M, dW: M, db: M) -> None:
        """dW = Dᵀ A_prev and db = Dᵀ 1."""


class Parameters(NamedTuple, Generic[M]):
    """Per-layer views of the parameters, or of a gradient."""

    weights: Sequence[M]
    biases: Sequence[M]


def forward(
    ops: Operations[M],
    X: M,
    theta: Parameters[M],
    activations: Sequence[Activation],
    drop: Callable[[M, int], M] = lambda A, layer: A,
) -> tuple[list[M], list[M], list[M]]:
    """Every layer's Z, its A, and what enters it. `drop` applies a layer's dropout mask."""
    Zs, As, entering = [], [], [X]
    for i, (W, b, f) in enumerate(zip(*theta, activations, strict=True)):
        Z, A = ops.forward(entering[i], W, b, f)
        Zs.append(Z)
        As.append(A)
        entering.append(drop(A, i))
    return Zs, As, entering[:-1]


def backpropagate(
    ops: Operations[M],
    X: M,
    theta: Parameters[M],
    activations: Sequence[Activation],
    output_delta: Callable[[M], M],
    gradient: Parameters[M],
    drop: Callable[[M, int], M],
) -> tuple[list[M], list[M], list[M]]:
    """Fill `gradient`, and return every layer's Z, A and D.

    `output_delta` takes the last layer's Z to its D, so that layer is not activated here.
    """
    Zs, As, entering = forward(ops, X, theta, [*activations[:-1], IDENTITY], drop)
    Ds = [output_delta(Zs[-1])]
    for i in reversed(range(len(Zs))):
        ops.reduce(Ds[0], entering[i], gradient.weights[i], gradient.biases[i])
        if i > 0:
            dA = drop(ops.backward(Ds[0], theta.weights[i]), i - 1)
            Ds.insert(0, ops.delta(dA, Zs[i - 1], As[i - 1], activations[i - 1]))
    return Zs, As, Ds
