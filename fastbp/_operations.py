"""The operations of backpropagation, one by one, as users call them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.backend import card_of
from fastbp_kernels.engine import Engine
from fastbp_kernels.formulas.activations import ACTIVATIONS
from fastbp_kernels.formulas.tracing import ROW_REDUCTIONS, expression_of
from fastbp_kernels.graph import single_operations
from fastbp_kernels.graph.layers import LayerEntry
from fastbp_kernels.graph.single_operations import SingleOperation

from ._architecture.architecture import ActivationLike, Architecture, LossLike, activation_for
from ._architecture.blocks import Dense
from ._backends import Placement
from ._data import inputs
from ._data.observations import Given, observe, shaped_rows
from ._dispatch import Dispatcher

P = ParamSpec("P")
R = TypeVar("R")


def _where_its_arrays_are(
    method: Callable[Concatenate["Backend", P], R],
) -> Callable[Concatenate["Backend", P], R]:
    """Under "auto", one operation never repays a trip: it runs on a card if an operand is there."""

    @functools.wraps(method)
    def dispatching(self: "Backend", /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if self._placement.backend == "auto":
            cards = (card_of(each) for each in (*arguments, *keywords.values()))
            if (card := next((card for card in cards if card is not None), None)) is not None:
                self = _on_card(card if self._placement.device is None else self._placement.device)
        with self._backend.active():
            return method(self, *arguments, **keywords)

    return dispatching


@functools.cache
def _on_card(device: int) -> "Backend":
    return Backend(Placement("cupy", device=device))


class Backend:
    """The operations of backpropagation, for your own loops. `get_backend` gives one.

    They compute in float32 if every operand fits it, and otherwise in float64. Like NumPy's, they
    pass NaN on. Results live where the first operand does. Each takes `out`, the array or arrays
    of floats to store them in, which may be operands too.

    Attributes
    ----------
    name : str
        "cupy", "numba" or "numpy".
    """

    def __init__(self, placement: Placement) -> None:
        dispatcher = Dispatcher(placement)
        self._backend, self._placement = dispatcher.default, dispatcher.placement
        self.name = self._backend.name
        self._heads: dict[tuple[Any, ...], Engine] = {}

    def __repr__(self) -> str:
        return f"fastbp.get_backend({self._placement.backend!r})"

    @_where_its_arrays_are
    def forward(
        self,
        A_prev: ArrayLike,
        W: ArrayLike,
        b: ArrayLike | None = None,
        activation: ActivationLike = "identity",
        *,
        out: tuple[Any, Any] | None = None,
    ) -> tuple[Array, Array]:
        """One layer's forward pass.

        Parameters
        ----------
        A_prev : array_like of shape (m, n_in)
        W : array_like of shape (n_out, n_in)
        b : array_like of shape (n_out,), optional
        activation : str or Activation, default="identity"
        out : tuple of two arrays of shape (m, n_out), optional

        Returns
        -------
        Z, A : arrays of shape (m, n_out)
            Z = A_prev Wᵀ + b, and A = f(Z).
        """
        ops, f = self._backend, activation_for("activation", activation, ACTIVATIONS)
        rows, weights = self._factors("A_prev", A_prev, W, axis=1)
        given = np.zeros(len(weights), np.float32) if b is None else b
        operands = rows, weights, inputs.shaped("b", given, ops, weights.shape[:1])
        operation = single_operations.forward(rows.shape[1], len(weights), f)
        Z, A = self._results(operation, dict(zip("XWb", operands, strict=True)), out)
        return Z, A.copy() if A is Z else A

    @_where_its_arrays_are
    def output_delta(
        self,
        Z: ArrayLike,
        y: ArrayLike,
        loss: LossLike = "squared_error",
        *,
        output: ActivationLike | None = None,
        out: Any = None,
    ) -> tuple[float, Array]:
        """The loss, and the δ with which the backward pass starts.

        Parameters
        ----------
        Z : array_like of shape (m, n_out)
            Of the last layer, before its activation.
        y : array_like
            Targets or class labels, as `Network.gradients` takes them.
        loss : str, Huber, Quantile or Loss, default="squared_error"
        output : str or Activation, optional
            The last layer's activation. By default, the one that suits the loss.
        out : array of shape (m, n_out), optional

        Returns
        -------
        loss : float
            The mean of L over the rows.
        D : array of shape (m, n_out)
            Each row's ∂L/∂Z. The 1/m comes in `reduce`.
        """
        ops, logits = self._backend, inputs.matrix("Z", Z, self._backend)
        dtype = _common_dtype([logits])
        engine = self._head(logits.shape[1], loss, output, dtype)
        rows = observe(engine.plan, ops, shaped_rows(engine.plan, ops, Given(logits, y))).rows
        rows = rows._replace(X=ops.asarray(logits, dtype))
        targets = _checked_out(out, [logits.shape])
        D = (_direct(targets, dtype, rows.arrays) or [ops.xp.empty_like(rows.X)])[0]
        _, total = engine.gradients(ops.xp.empty(0, dtype), rows, 1, 0, D)
        return total / len(logits), self._delivered([D], targets, logits)[0]

    @_where_its_arrays_are
    def delta(
        self, dA: ArrayLike, Z: ArrayLike, activation: ActivationLike, *, out: Any = None
    ) -> Array:
        """The Hadamard product that takes a gradient back through an activation.

        Parameters
        ----------
        dA, Z : array_like of shape (m, n)
        activation : str or Activation
            For "softmax", the product is with each row's whole Jacobian.
        out : array of shape (m, n), optional

        Returns
        -------
        D : array of shape (m, n)
            dA ⊙ f′(Z).
        """
        ops, f = self._backend, activation_for("activation", activation, ACTIVATIONS)
        rows = inputs.matrix("dA", dA, ops)
        operands = {"X": rows, "y": inputs.shaped("Z", Z, ops, rows.shape)}
        # A formula with no sum along the row need not know where a row ends.
        width = rows.shape[1] if expression_of(f.delta_from_z, 2).uses(ROW_REDUCTIONS) else 1
        (D,) = self._results(single_operations.delta(width, f), operands, out, rows.shape)
        return D

    @_where_its_arrays_are
    def backward(self, D: ArrayLike, W: ArrayLike, *, out: Any = None) -> Array:
        """The product that takes a δ back through a layer's weights.

        Parameters
        ----------
        D : array_like of shape (m, n_out)
        W : array_like of shape (n_out, n_in)
        out : array of shape (m, n_in), optional

        Returns
        -------
        dA_prev : array of shape (m, n_in)
            D W.
        """
        rows, weights = self._factors("D", D, W, axis=0)
        operation = single_operations.backward(weights.shape[1], len(weights))
        return self._results(operation, {"X": rows, "W": weights}, out)[0]

    @_where_its_arrays_are
    def reduce(
        self, D: ArrayLike, A_prev: ArrayLike, *, out: tuple[Any, Any] | None = None
    ) -> tuple[Array, Array]:
        """One layer's gradient, as a mean over the rows.

        Parameters
        ----------
        D : array_like of shape (m, n_out)
        A_prev : array_like of shape (m, n_in)
        out : tuple of two arrays, optional

        Returns
        -------
        dW : array of shape (n_out, n_in)
            (1/m) Dᵀ A_prev.
        db : array of shape (n_out,)
            (1/m) Dᵀ 1.
        """
        ops = self._backend
        rows, entering = inputs.matrix("D", D, ops), inputs.matrix("A_prev", A_prev, ops)
        if len(entering) != len(rows):
            raise ValueError(f"A_prev must have {len(rows)} rows, as D has, got {len(entering)}")
        operation = single_operations.reduce(entering.shape[1], rows.shape[1])
        slots, dtype = operation.slots.values(), _common_dtype([rows, entering])
        targets = _checked_out(out, [slot.shape for slot in slots])
        operands = {"X": ops.asarray(rows, dtype), "y": ops.asarray(entering, dtype)}
        with np.errstate(all="ignore"):
            means = ops.compute(operation, operands, {})["sums"]
            means /= len(rows)
        dW, db = self._delivered([slot.view(means) for slot in slots], targets, rows)
        return dW, db

    def _factors(self, name: str, rows: object, W: object, axis: int) -> tuple[Array, Array]:
        """The rows, and a W whose `axis` is as long as they are."""
        weights = inputs.matrix("W", W, self._backend)
        array = inputs.matrix(name, rows, self._backend)
        if weights.shape[axis] != array.shape[1] == weights.shape[1 - axis]:
            raise ValueError(
                f"W must have shape (n_out, n_in), which is {weights.shape[::-1]} for {name} of "
                f"shape {array.shape}, got {weights.shape}: pass its transpose"
            )
        return inputs.matrix(name, array, self._backend, weights.shape[axis]), weights

    @np.errstate(all="ignore")
    def _results(
        self,
        operation: SingleOperation,
        operands: dict[str, Array],
        out: Any,
        shape: tuple[int, ...] | None = None,
    ) -> list[Array]:
        """With a `shape`, every array has it, and the operation sees them in its own width."""
        ops = self._backend
        dtype = _common_dtype([*operands.values()])
        values = operation.graph.results
        shapes = [shape or (len(operands["X"]), value.width) for value in values.values()]
        targets = _checked_out(out, shapes)
        arrays = {name: ops.asarray(array, dtype) for name, array in operands.items()}
        direct = dict(zip(values, _direct(targets, dtype, [*arrays.values()]), strict=False))
        if shape:
            arrays, direct = (
                {name: array.reshape(-1, operation.n_out) for name, array in each.items()}
                for each in (arrays, direct)
            )
        results = list(ops.compute(operation, arrays, direct).values())
        if all(result is direct.get(name) for name, result in zip(values, results, strict=True)):
            return targets
        if shape:  # The identity's δ is its operand, which the caller must not get back.
            results = [(r.copy() if r is arrays["X"] else r).reshape(shape) for r in results]
        return self._delivered(results, targets, operands["X"])

    @np.errstate(all="ignore")
    def _delivered(self, results: list[Array], targets: list[Array], first: Array) -> list[Array]:
        """In the user's `targets`, or with none living where the `first` operand does."""
        for target, result in zip(targets, results, strict=False):
            if result is not target:
                target[...] = self._backend.beside(target, result)
        return targets or [self._backend.beside(first, result) for result in results]

    def _head(
        self, width: int, loss: LossLike, output: ActivationLike | None, dtype: DType
    ) -> Engine:
        """For a network with no layers, whose ∂J/∂X is the output δ."""
        key = width, loss, output, dtype
        if key not in self._heads:
            plan = Architecture.checked([1, width], (), loss, output, dtype).plan
            entries = (LayerEntry(Dense(width), plan.output, is_output=True),)
            if len(self._heads) >= 16:
                self._heads.clear()
            self._heads[key] = self._backend.engine(replace(plan, n_in=width, entries=entries))
        return self._heads[key]


def get_backend(
    name: str = "auto", *, threads: int | None = None, device: int | None = None
) -> Backend:
    """A backend's single operations. `Network` takes the result as its `backend` too.

    Parameters
    ----------
    name : {"auto", "cupy", "numba", "numpy"}, default="auto"
        "auto" runs on a GPU if an operand is there, and otherwise on numba.
    threads : int, optional
        The most that numba uses.
    device : int, optional
        The card that cupy uses.

    Returns
    -------
    Backend

    Raises
    ------
    BackendUnavailableError
        If the one that is named cannot run here.
    """
    return Backend(Placement(name, threads, device))


def _common_dtype(arrays: Sequence[Array]) -> DType:
    fits = all(array.dtype.itemsize <= (4 if array.dtype.kind == "f" else 2) for array in arrays)
    return np.dtype(np.float32 if fits else np.float64)


def _checked_out(out: Any, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    if out is None:
        return []
    out = [out] if len(shapes) == 1 else out
    if not isinstance(out, tuple | list) or len(out) != len(shapes):
        raise TypeError(f"out must be a tuple of {len(shapes)} arrays, got a {type(out).__name__}")
    for array, shape in zip(out, shapes, strict=True):
        inputs.check_out(array, shape)
    return list(out)


def _direct(targets: list[Array], dtype: DType, operands: list[Array]) -> list[Array]:
    """The targets if a kernel on the host may write straight to all of them, and otherwise none."""
    arrays = [*operands, *targets]
    if not targets or any(type(array) is not np.ndarray for array in arrays):
        return []
    for target in targets:
        overlaps = sum(np.may_share_memory(target, array) for array in arrays) > 1
        if overlaps or target.dtype != dtype or not target.flags.carray:
            return []
    return targets
