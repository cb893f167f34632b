"""The operations of backpropagation, one by one, as users call them."""

from __future__ import annotations  # So that `help` shows the short names of types.

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbp_kernels.aliases import Array, DType
from fastbp_kernels.backend import ArrayBackend, card_of
from fastbp_kernels.engine import Engine
from fastbp_kernels.formulas.activations import ACTIVATIONS
from fastbp_kernels.formulas.tracing import ROW_REDUCTIONS, expression_of
from fastbp_kernels.graph import single_operations
from fastbp_kernels.graph.layers import LayerEntry
from fastbp_kernels.graph.single_operations import SingleOperation

from ._architecture.architecture import ActivationLike, Architecture, LossLike, activation_for
from ._architecture.blocks import Dense
from ._backends import Placement
from ._calls.binding import MOST_CALLS
from ._data import inputs
from ._data.observations import Given, observe, shaped_rows
from ._dispatch import Dispatcher


class _Checked(NamedTuple):
    """An operation's graph, and its operands by the graph's names for them."""

    operation: SingleOperation
    operands: dict[str, Array]
    shapes: list[tuple[int, ...]]
    """Of the results, as the user gets them."""


class _Call(NamedTuple):
    """An operation, bound to a backend and to a kind of arrays."""

    backend: ArrayBackend
    operation: SingleOperation
    shapes: list[tuple[int, ...]]
    dtype: DType
    defaults: dict[str, Array]
    """For the operands that the user has left out."""


@functools.cache
def _on_card(device: int) -> Backend:
    return Backend(Placement("cupy", device=device))


class Backend:
    """The operations of backpropagation, for your own loops. `get_backend` gives one.

    They compute in float32 if every operand fits it, and otherwise in float64. Like NumPy's, they
    pass NaN on. Results live where the first operand does. Each takes `out`, the array or arrays
    of floats to store them in, which may be operands too. Each operation takes a trip through
    memory, so `Network.gradients` is quicker than all of them in turn.

    Attributes
    ----------
    name : str
        "cupy", "numba" or "numpy".

    Examples
    --------
    >>> ops, X, W = fastbp.get_backend("numba"), np.ones((5, 4)), np.ones((3, 4))
    >>> Z, A = ops.forward(X, W)
    >>> loss, D = ops.output_delta(Z, [0, 1, 2, 0, 1], "cross_entropy")
    >>> dW, db = ops.reduce(D, X)
    """

    def __init__(self, placement: Placement) -> None:
        dispatcher = Dispatcher(placement)
        self._backend, self._placement = dispatcher.default, dispatcher.placement
        self.name = self._backend.name
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._heads: dict[tuple[Any, ...], Engine] = {}

    def __repr__(self) -> str:
        return f"fastbp.get_backend({self._placement.backend!r})"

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
        Z, A = self._results(_forward, {"X": A_prev, "W": W, "b": b}, out, activation)
        return Z, A.copy() if A is Z else A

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
        own = self._beside(Z, y, out)
        with (ops := own._backend).active():
            logits = inputs.matrix("Z", Z, ops)
            dtype = _common_dtype([logits])
            engine = own._head(logits.shape[1], loss, output, dtype)
            rows = observe(engine.plan, ops, shaped_rows(engine.plan, ops, Given(logits, y))).rows
            rows = rows._replace(X=ops.asarray(logits, dtype))
            targets = _checked_out(out, [logits.shape])
            D = (_direct(targets, dtype, rows.arrays) or [ops.xp.empty_like(rows.X)])[0]
            _, total = engine.gradients(ops.xp.empty(0, dtype), rows, 1, 0, D)
            return total / len(logits), _delivered(ops, [D], targets, logits)[0]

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
        return self._results(_delta, {"X": dA, "y": Z}, out, activation)[0]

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
        return self._results(_backward, {"X": D, "W": W}, out)[0]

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
        dW, db = self._results(_reduce, {"X": D, "y": A_prev}, out)
        return dW, db

    def _beside(self, *arrays: Any) -> Backend:
        """Under "auto", one operation never repays a trip: it runs where its arrays are."""
        if self._placement.backend == "auto":
            for card in (card for card in map(card_of, arrays) if card is not None):
                return _on_card(card if self._placement.device is None else self._placement.device)
        return self

    def _results(
        self, check: Callable[..., _Checked], given: dict[str, Any], out: Any, *options: Any
    ) -> list[Array]:
        """As in a network, what depends only on the kind of NumPy's arrays is worked out once."""
        kinds = [
            (a.dtype, a.shape, a.strides) if type(a) is np.ndarray else a is None
            for a in given.values()
        ]
        try:
            call = self._calls.get(key := (check, *options, *kinds))
        except TypeError:  # An unhashable activation is invalid, and `check` will refuse it.
            call = None
        if call and (out is None or card_of(out) is None):
            return _run(call, given | call.defaults, out, given["X"])

        ops = self._beside(*given.values(), out)._backend
        with ops.active(), np.errstate(over="ignore"):
            operation, operands, shapes = check(ops, *given.values(), *options)
            dtype = _common_dtype([*operands.values()])
            arrays = {name: ops.asarray(array, dtype) for name, array in operands.items()}
            defaults = {name: arrays[name] for name in given if given[name] is None}
            call = _Call(ops, operation, shapes, dtype, defaults)
            if all(type(a) is np.ndarray and arrays[n] is a for n, a in (given | defaults).items()):
                if len(self._calls) >= MOST_CALLS:
                    self._calls.clear()
                self._calls[key] = call
            return _run(call, arrays, out, operands["X"])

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

    Examples
    --------
    >>> fastbp.get_backend("numba", threads=1).name
    'numba'
    """
    return Backend(Placement(name, threads, device))


def _forward(ops: ArrayBackend, A_prev: Any, W: Any, b: Any, activation: Any) -> _Checked:
    f = activation_for("activation", activation, ACTIVATIONS)
    rows, weights = _factors(ops, "A_prev", A_prev, W, axis=1)
    n_out, n_in = weights.shape
    biases = inputs.shaped("b", np.zeros(n_out, np.float32) if b is None else b, ops, (n_out,))
    operands = {"X": rows, "W": weights, "b": biases}
    return _Checked(single_operations.forward(n_in, n_out, f), operands, [(len(rows), n_out)] * 2)


def _delta(ops: ArrayBackend, dA: Any, Z: Any, activation: Any) -> _Checked:
    f, rows = activation_for("activation", activation, ACTIVATIONS), inputs.matrix("dA", dA, ops)
    operands = {"X": rows, "y": inputs.shaped("Z", Z, ops, rows.shape)}
    # A formula with no sum along the row need not know where a row ends.
    width = rows.shape[1] if expression_of(f.delta_from_z, 2).uses(ROW_REDUCTIONS) else 1
    return _Checked(single_operations.delta(width, f), operands, [rows.shape])


def _backward(ops: ArrayBackend, D: Any, W: Any) -> _Checked:
    rows, weights = _factors(ops, "D", D, W, axis=0)
    n_out, n_in = weights.shape
    operation = single_operations.backward(n_in, n_out)
    return _Checked(operation, {"X": rows, "W": weights}, [(len(rows), n_in)])


def _reduce(ops: ArrayBackend, D: Any, A_prev: Any) -> _Checked:
    rows, entering = inputs.matrix("D", D, ops), inputs.matrix("A_prev", A_prev, ops)
    if len(entering) != len(rows):
        raise ValueError(f"A_prev must have {len(rows)} rows, as D has, got {len(entering)}")
    operation = single_operations.reduce(entering.shape[1], rows.shape[1])
    shapes = [slot.shape for slot in operation.slots.values()]
    return _Checked(operation, {"X": rows, "y": entering}, shapes)


def _factors(
    ops: ArrayBackend, name: str, rows: object, W: object, axis: int
) -> tuple[Array, Array]:
    """The rows, and a W whose `axis` is as long as they are."""
    weights, array = inputs.matrix("W", W, ops), inputs.matrix(name, rows, ops)
    if weights.shape[axis] != array.shape[1] == weights.shape[1 - axis]:
        raise ValueError(
            f"W must have shape (n_out, n_in), which is {weights.shape[::-1]} for {name} of "
            f"shape {array.shape}, got {weights.shape}: pass its transpose"
        )
    return inputs.matrix(name, array, ops, weights.shape[axis]), weights


def _run(call: _Call, arrays: dict[str, Array], out: Any, first: Array) -> list[Array]:
    """The results, in `out` or else living where the `first` operand does."""
    ops, operation, shapes, dtype, _ = call
    names, targets = operation.graph.results, _checked_out(out, shapes)
    if not names:  # That is `reduce`, whose graph gives sums and no rows.
        means = ops.compute(operation, arrays, {})["sums"]
        with np.errstate(all="ignore"):
            means /= len(first)
        return _delivered(ops, [s.view(means) for s in operation.slots.values()], targets, first)

    direct: dict[str, Array] = {}
    if targets:
        direct = dict(zip(names, _direct(targets, dtype, [*arrays.values()]), strict=False))
    # An elementwise δ has a graph of width 1, so it sees each array as one long column.
    if is_flattened := next(iter(names.values())).width != shapes[0][1]:
        arrays = {name: array.reshape(-1, 1) for name, array in arrays.items()}
        direct = {name: array.reshape(-1, 1) for name, array in direct.items()}
    results = list(ops.compute(operation, arrays, direct).values())
    if direct and all(map(operator.is_, results, direct.values())):
        return targets
    if results[0] is arrays["X"]:  # The identity's δ, which the caller must not get back.
        results = [results[0].copy()]
    if is_flattened:
        results = [results[0].reshape(shapes[0])]
    return _delivered(ops, results, targets, first)


def _delivered(
    ops: ArrayBackend, results: list[Array], targets: list[Array], first: Array
) -> list[Array]:
    if not targets:
        return [ops.beside(first, result) for result in results]
    with np.errstate(all="ignore"):
        for target, result in zip(targets, results, strict=True):
            if result is not target:
                target[...] = ops.beside(target, result)
    return targets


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
