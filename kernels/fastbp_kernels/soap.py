"""SOAP (Vyas et al. 2024): Adam, in the eigenbases of each dense layer's gradients.

A layer's gradient G is ∂J/∂W with ∂J/∂b as one more column. Each side of G has a Gram matrix, a
decaying sum of G Gᵀ or of Gᵀ G, and a basis that follows that matrix's eigenvectors. A step rotates
G into the two bases, takes Adam's direction there, and rotates that back.

Adam's two moments stay rotated, in the places of W and b. The Gram matrices and then the bases fill
further rows of the optimizer's state, so they are copied, stored and shared as any state is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .aliases import AnyArray, Array
from .formulas.updates import DIRECTION, GRADIENT, STATE, Stage
from .graph.plan import Plan
from .graph.slots import Slot

LARGEST_SIDE = 1024
"""A side of more units is left unrotated, since a basis costs the cube of its side."""

MATRICES = STATE + 2
"""The vector in which the Gram matrices start."""

RIDGE = 1e-6
"""Times its trace, what is added to a Gram matrix's diagonal. Directions that no gradient has had
would otherwise be left to rounding."""


class Side(NamedTuple):
    """The rows of a layer's G, or its columns."""

    axis: int
    length: int
    gram: int
    """Where the Gram matrix starts, counted from the start of `MATRICES`."""
    basis: int


class Layer(NamedTuple):
    parts: tuple[Slot, ...]
    """Those of W and b that learn."""
    sides: tuple[Side, ...]


class Matrices(Protocol):
    """What a step needs of a backend. Its matrices must have a transpose, `T`."""

    def view(self, vector: int, start: int, rows: int, columns: int) -> Any:
        """Part of a flat vector, which may run on into the state's next rows."""

    def join(self, parts: Sequence[Any]) -> Any: ...

    def split(self, whole: Any, parts: Sequence[Any]) -> None:
        """Copy its columns to the parts."""

    def scale(self, matrix: Any, factor: Any) -> None: ...

    def product(self, A: Any, B: Any, added_to: Any = None) -> Any: ...

    def wait(self) -> None:
        """What follows reads what came before. Between two of these, the order does not matter."""


def with_rotations(stages: tuple[Stage, ...], plan: Plan) -> tuple[Stage, ...]:
    """The stages, with the gradient rotated before its `DIRECTION` is taken, and back after it."""
    place = stages.index(DIRECTION)
    middle: tuple[Stage, ...] = (DIRECTION._replace(slots=frozenset(plan.learning)),)
    if layers(plan):
        vectors = GRADIENT, *range(STATE, STATE + state_rows(plan))
        forth = Stage(_rotate, vectors, vectors, ("gram_decay", "refreshes"), on_matrices=True)
        middle = forth, *middle, Stage(_rotate_back, vectors, (GRADIENT,), (), on_matrices=True)
    return *stages[:place], *middle, *stages[place + 1 :]


def state_rows(plan: Plan) -> int:
    numbers = sum(2 * side.length**2 for layer in layers(plan) for side in layer.sides)
    return MATRICES - STATE + -(-numbers // plan.size)


@functools.lru_cache(maxsize=64)
def layers(plan: Plan) -> tuple[Layer, ...]:
    """Those that are rotated. A first W that is laid out for sparse rows is not."""
    found: list[tuple[tuple[Slot, ...], dict[int, int]]] = []
    for W in (W for W in plan.matrices if not W.transposed):
        names = W.name, W.name.replace("weights", "biases")
        parts = tuple(plan.learning[name] for name in names if name in plan.learning)
        lengths = W.shape[0], sum(part.size // W.shape[0] for part in parts)
        # The bias is not counted, so that a layer of exactly the largest width is rotated.
        is_small = [min(pair) <= LARGEST_SIDE for pair in zip(W.shape, lengths, strict=True)]
        sides = {axis: n for axis, n in enumerate(lengths) if n > 1 and is_small[axis]}
        if parts and sides:
            found.append((parts, sides))

    placed, start = [], 0
    grams = sum(n * n for _, sides in found for n in sides.values())
    for parts, sides in found:
        own = []
        for axis, n in sides.items():
            own.append(Side(axis, n, gram=start, basis=grams + start))
            start += n * n
        placed.append(Layer(parts, tuple(own)))
    return tuple(placed)


def _rotate(ops: Matrices, plan: Plan, gram_decay: Any, refreshes: Any) -> tuple[()]:
    """Add each G to its Gram matrices, and replace it with Q_leftᵀ G Q_right."""
    rotated = layers(plan)
    gradients = [ops.join(_parts(ops, GRADIENT, layer)) for layer in rotated]
    ops.scale(ops.view(MATRICES, 0, 1, rotated[0].sides[0].basis), gram_decay)
    ops.wait()
    for layer, G in zip(rotated, gradients, strict=True):
        for side in layer.sides:
            lines = G.T if side.axis else G
            ops.product(lines, lines.T, added_to=_square(ops, side, side.gram))
    _change_bases(ops, rotated, gradients, lambda Q: Q)
    return ()


def _rotate_back(ops: Matrices, plan: Plan) -> tuple[()]:
    directions = [ops.join(_parts(ops, GRADIENT, layer)) for layer in layers(plan)]
    ops.wait()
    _change_bases(ops, layers(plan), directions, lambda Q: Q.T)
    return ()


def _change_bases(
    ops: Matrices,
    rotated: Sequence[Layer],
    matrices: list[Any],
    basis: Callable[[Any], Any],
) -> None:
    """Store each layer's matrix as its gradient, once it is in the `basis` of each side's Q."""
    for axis in (0, 1):
        for i, layer in enumerate(rotated):
            for side in (side for side in layer.sides if side.axis == axis):
                Q = basis(_square(ops, side, side.basis))
                matrices[i] = ops.product(matrices[i], Q) if axis else ops.product(Q.T, matrices[i])
        ops.wait()
    for layer, matrix in zip(rotated, matrices, strict=True):
        ops.split(matrix, _parts(ops, GRADIENT, layer))


def refresh(plan: Plan, state: Array) -> None:
    """Move each basis towards its Gram matrix's eigenvectors, by one power iteration on the host.

    The first moment is carried over exactly. The second cannot be, and stays with its columns.
    """
    ops = ArrayMatrices(np, np.matmul, None, state)
    for layer in layers(plan):
        parts = [_parts(ops, vector, layer) for vector in (STATE, STATE + 1)]
        mean, square = map(ops.join, parts)
        for side in layer.sides:
            gram, old = _square(ops, side, side.gram), _square(ops, side, side.basis)
            trace = float(gram.trace(dtype=np.float64))
            if not old.any():  # The state is new.
                np.fill_diagonal(old, 1)
            if not 0 < trace < np.inf:
                continue

            # In order of their eigenvalues, so that each is made orthogonal to the larger ones.
            moved = gram.astype(np.float64) @ old + RIDGE * trace * old.astype(np.float64)
            order = np.argsort(-np.einsum("ij,ij->j", old, moved), kind="stable")
            new = np.linalg.qr(moved[:, order])[0].astype(old.dtype)
            mean = mean @ old.T @ new if side.axis else new.T @ (old @ mean)
            square, old[:] = square.take(order, side.axis), new
        ops.split(mean, parts[0])
        ops.split(square, parts[1])


class ArrayMatrices:
    """`Matrices` on NumPy's or CuPy's arrays."""

    def __init__(
        self, xp: Any, matmul: Callable[..., Array], gradient: AnyArray, state: Array
    ) -> None:
        self._xp, self._matmul, self._gradient, self._state = xp, matmul, gradient, state

    def view(self, vector: int, start: int, rows: int, columns: int) -> Array:
        flat = self._gradient if vector == GRADIENT else self._state[vector - STATE :].reshape(-1)
        return flat[start : start + rows * columns].reshape(rows, columns)

    def join(self, parts: Sequence[Array]) -> AnyArray:
        return self._xp.concatenate(parts, axis=1)

    def split(self, whole: Array, parts: Sequence[Array]) -> None:
        start = 0
        for part in parts:
            part[:] = whole[:, start : start + part.shape[1]]
            start += part.shape[1]

    def scale(self, matrix: Array, factor: Array) -> None:
        matrix *= factor

    def product(self, A: Array, B: Array, added_to: Array | None = None) -> Array:
        if added_to is None:
            return self._matmul(A, B)
        added_to += self._matmul(A, B)
        return added_to

    def wait(self) -> None:
        """Arrays are computed in order."""


def _parts(ops: Matrices, vector: int, layer: Layer) -> list[Any]:
    rows = layer.parts[0].shape[0]
    return [ops.view(vector, part.start, rows, part.size // rows) for part in layer.parts]


def _square(ops: Matrices, side: Side, start: int) -> Any:
    return ops.view(MATRICES, start, side.length, side.length)
