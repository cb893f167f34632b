"""The result of backpropagation, which adds and scales."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.backend import ArrayBackend, on_host
from fastbp_kernels.graph.plan import Plan
from fastbp_kernels.graph.slots import merged_ranges, outside

from .._state.parameters import NamedViews, Views, by_name


class _Packing(NamedTuple):
    """The flat vector behind some gradients."""

    flat: Array
    plan: Plan
    backend: ArrayBackend
    views: list[Array]
    """Those of it that the gradients have handed out, if they have been asked for any."""


class _Edited(dict[str, Array]):
    def __setitem__(self, name: str, value: Array) -> None:
        self[name][...] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True)
class Gradients:
    """A cost and its derivatives.

    They add, subtract and scale, as in ``g + 10 * h``, ``sum(parts) / 4`` or ``-g``. The arrays
    are the caller's own, and may be edited or replaced before `Network.step`.

    Parameters
    ----------
    loss : float
        The cost J.
    weights : list of arrays
        ∂J/∂W for each layer, of shape (n_out, n_in).
    biases : list of arrays
        ∂J/∂b for each layer, of shape (n_out,).
    inputs : array, optional
        ∂J/∂X, if it was asked for. A sum has it only if both terms do, with the same shape.
    others : dict of str to array, optional
        The derivatives by the parameters that blocks have beside their dense layers.

    Examples
    --------
    >>> g = fastbp.Network([3, 8, 1]).gradients(np.eye(3), [1, 2, 3])
    >>> (g + 10 * g).weights[0].shape
    (8, 3)
    """

    loss: float
    weights: list[Array]
    biases: list[Array]
    inputs: Array | None = None
    others: dict[str, Array] = field(default_factory=dict)

    # These are not fields, so that a copy with other arrays does not inherit them.
    _packing: ClassVar[_Packing | None] = None
    _magnitude: ClassVar[float] = 0.0
    """That of `gradient_magnitude` for the loss that was taken, or 0 if that is unknown."""
    _fault: ClassVar[str] = ""
    """If the loss is not finite, at which row that is first so."""
    _lacks_loss: ClassVar[bool] = False
    """Whether a term is from `Network.backward`, which was not told its true loss."""
    # NumPy's scalars then leave `scalar * gradients` to this class.
    __array_ufunc__: ClassVar[None] = None

    @property
    def parameters(self) -> dict[str, Array]:
        """Every derivative, by the names of `Network.parameters`. Assigning to one edits it."""
        return _Edited(by_name(self.weights, self.biases, self.others))

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            """The views are made when they are first asked for, since `step` needs none."""
            if self._packing is None or name not in ("weights", "biases", "others"):
                raise AttributeError(f"'Gradients' object has no attribute {name!r}")
            flat, plan, _, views = self._packing
            made = {"weights": plan.weights, "biases": plan.biases, "others": plan.others}
            for each, make in made.items():
                vars(self).setdefault(each, make(flat))
            views[:] = _arrays(self)
            return vars(self)[name]

    def __add__(self, other: "Gradients") -> "Gradients":
        return self._with(other, operator.add)

    def __radd__(self, zero: int) -> "Gradients":
        """`sum` starts from 0."""
        if not isinstance(zero, int | float) or zero:
            return NotImplemented
        return self * 1

    def __sub__(self, other: "Gradients") -> "Gradients":
        return self._with(other, operator.sub)

    def __mul__(self, factor: float) -> "Gradients":
        return self._by(factor, operator.mul)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Gradients":
        return self._by(divisor, operator.truediv)

    def __neg__(self) -> "Gradients":
        return self * -1

    def __getstate__(self) -> list[Any]:
        """Copies of the arrays are no longer views of one vector, so the packing stays behind."""
        return [self.loss, self.weights, self.biases, self.inputs, self.others, _notes(self)]

    def __setstate__(self, state: list[Any]) -> None:
        Gradients.__init__(self, *state[:5])
        vars(self).update(*state[5:])  # A pickle from 0.3.0 has no notes.

    def _by(self, number: object, operation: Callable[[Any, float], Any]) -> "Gradients":
        if isinstance(number, str | Gradients) or getattr(number, "shape", ()) != ():
            return NotImplemented  # type: ignore[no-any-return]
        factor = float(number)  # type: ignore[arg-type]
        return _combined(lambda array: operation(array, factor), self)

    def _with(self, other: object, operation: Callable[[Any, Any], Any]) -> "Gradients":
        if not isinstance(other, Gradients):
            return NotImplemented  # type: ignore[no-any-return]
        first, second = _intact(self), _intact(other)
        are_alike = first and second and first.plan is second.plan
        if not are_alike and (own := _shapes(self)) != (theirs := _shapes(other)):
            raise ValueError(f"gradients must have the same shapes to add, got {own} and {theirs}")
        return _combined(lambda *pair: operation(*_side_by_side(*pair)), self, other)


def from_flat(
    loss: float,
    flat: Array,
    plan: Plan,
    backend: ArrayBackend,
    inputs: Array | None = None,
    magnitude: float = 0.0,
    fault: str = "",
) -> Gradients:
    """Gradients whose arrays are views of `flat`."""
    gradients, packing = object.__new__(Gradients), _Packing(flat, plan, backend, [])
    vars(gradients).update(
        loss=loss, inputs=inputs, _packing=packing, _magnitude=magnitude, _fault=fault
    )
    return gradients


def to_flat(gradients: Gradients, plan: Plan, backend: ArrayBackend) -> Array:
    """The flat vector, on the backend, with zeros for what is frozen.

    It may be the gradients' own, and is then not checked.
    """
    if not isinstance(gradients, Gradients):
        raise TypeError(f"gradients must be fastbp's Gradients, got a {type(gradients).__name__}")
    packing = _intact(gradients)
    if packing and packing.plan is plan and packing.backend is backend:
        flat = backend.asarray(packing.flat, plan.dtype)
    else:
        flat = packed(gradients, plan, backend)
    if plan.frozen or plan.frozen_slots:
        flat = flat.copy()
        for span in outside([range(plan.size)], merged_ranges(plan.learning.values())):
            flat[span.start : span.stop] = 0
    return flat


def packed(gradients: Gradients, plan: Plan, backend: ArrayBackend) -> AnyArray:
    """A new flat vector. An array of the wrong shape, or that is not finite, is named."""
    flat = backend.xp.zeros(plan.size, plan.dtype)
    Views("gradients.weights", plan.weights(flat), backend)[:] = gradients.weights
    Views("gradients.biases", plan.biases(flat), backend)[:] = gradients.biases
    others = NamedViews(plan.others(flat), {}, backend)
    if list(others) != list(gradients.others):
        raise ValueError(f"gradients.others must have {list(others)}, got {list(gradients.others)}")
    others.update(gradients.others)
    return flat


def _combined(function: Callable[..., Any], *terms: Gradients) -> Gradients:
    """`function` of the terms' losses, and of each of their arrays."""
    loss, inputs = function(*(g.loss for g in terms)), [g.inputs for g in terms]
    shapes = {None if dX is None else dX.shape for dX in inputs}
    dX = function(*inputs) if len(shapes) == 1 and None not in shapes else None
    packings = [packing for packing in map(_intact, terms) if packing]
    if len(packings) < len(terms) or packings[0].plan.slots != packings[-1].plan.slots:
        weights = list(map(function, *(g.weights for g in terms)))
        biases = list(map(function, *(g.biases for g in terms)))
        others = {name: function(*(g.others[name] for g in terms)) for name in terms[0].others}
        combined = Gradients(loss, weights, biases, dX, others)
    else:
        with packings[0].backend.active():
            flat = function(*(packing.flat for packing in packings))
            combined = from_flat(loss, flat, packings[0].plan, packings[0].backend, dX)
    vars(combined).update(_notes(*terms))
    return combined


def _notes(*terms: Gradients) -> dict[str, Any]:
    """What a sum or a copy must know of its terms, beside their fields."""
    return {
        "_magnitude": max(g._magnitude for g in terms),  # A sum is as large as its largest term.
        "_fault": next((g._fault for g in terms if g._fault), ""),
        "_lacks_loss": any(g._lacks_loss for g in terms),
    }


def _intact(gradients: Gradients) -> _Packing | None:
    """The packing, unless there is none or one of its views has been replaced."""
    packing = gradients._packing
    if packing is None or "weights" not in vars(gradients):
        return packing
    arrays, views = _arrays(gradients), packing.views
    return packing if len(arrays) == len(views) and all(map(operator.is_, arrays, views)) else None


def _arrays(gradients: Gradients) -> list[Array]:
    return [*gradients.weights, *gradients.biases, *gradients.others.values()]


def _shapes(gradients: Gradients) -> list[tuple[int, ...]]:
    return [tuple(array.shape) for array in _arrays(gradients)]


def _side_by_side(*arrays: Any) -> tuple[Any, ...]:
    """On the host, if only some are on a card."""
    are_alike = len({isinstance(array, np.ndarray) for array in arrays}) == 1
    return arrays if are_alike else tuple(map(on_host, arrays))
