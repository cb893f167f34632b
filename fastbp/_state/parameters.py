"""What `Network.weights`, `Network.biases` and `Network.parameters` give."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import ArrayBackend

from .._backends import on_backend
from .._data import inputs as _inputs


class Views(list[Array]):
    """Views of a flat vector. Assigning to an item writes into the vector."""

    def __init__(self, name: str, views: Iterable[Array], backend: ArrayBackend) -> None:
        super().__init__(views)
        self._name, self._backend = name, backend

    @on_backend
    def __setitem__(self, index: Any, value: Any) -> None:
        chosen = range(len(self))[index]
        indices, values = ([chosen], [value]) if isinstance(chosen, int) else (chosen, list(value))
        if len(values) != len(indices):
            raise ValueError(f"{self._name} must have {len(indices)} arrays, got {len(values)}")
        # All are checked and copied first: one may be bad, or a view of another.
        copies = [
            _inputs.finite(
                f"{self._name}[{i}]", array, self._backend, self[i].shape, self[i].dtype
            ).copy()
            for i, array in zip(indices, values, strict=True)
        ]
        for i, array in zip(indices, copies, strict=True):
            self[i][...] = array

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class NamedViews(dict[str, Array]):
    """Views of a flat vector, by name. Assigning to an item writes into the vector.

    `frequencies` has each Fourier's B, which does not learn and so is not among the items.
    """

    def __init__(
        self, views: Mapping[str, Array], frequencies: Mapping[str, Array], backend: ArrayBackend
    ) -> None:
        super().__init__(views)
        self._frequencies, self._backend = frequencies, backend

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    @on_backend
    def update(self, values: Mapping[str, Any]) -> None:  # type: ignore[override]
        if unknown := [name for name in values if name not in self]:
            raise KeyError(f"there is no parameter {unknown[0]!r}, only {', '.join(self)}")
        views = {**self, **self._frequencies}
        # Weights that were trained on a Fourier's random waves mean nothing on other waves.
        if isinstance(values, NamedViews):
            values = {**values, **{n: B for n, B in values._frequencies.items() if n in views}}
        copies = {name: self._checked_copy(name, views[name], values[name]) for name in values}
        for name, array in copies.items():
            views[name][...] = array

    def _checked_copy(self, name: str, view: Array, value: Any) -> Array:
        backend = self._backend
        if view.ndim == 0:  # The check of its numbers needs an axis.
            value = _inputs.shaped(name, value, backend, ()).reshape(1)
        array = _inputs.finite(name, value, backend, view.shape or (1,), view.dtype)
        return array.reshape(view.shape).copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def by_name(
    weights: Iterable[Array], biases: Iterable[Array], others: Mapping[str, Array]
) -> dict[str, Array]:
    dense = {"weights": weights, "biases": biases}
    named = {f"{kind}.{i}": a for kind, arrays in dense.items() for i, a in enumerate(arrays)}
    return named | dict(others)
