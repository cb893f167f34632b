"""Users' functions of a whole row, which keep the values that their variables had at the start.

Python looks a variable up when a function is called, so functions that are made in a loop would all
see the loop's last value. Most are therefore traced at once. One that asks for a size, as a loop
over `row.a` does, has to wait for a network. It is copied, and also traced at once for made-up
sizes. If that trace has changed when the network comes, it has read something that was not copied.
"""

import contextlib
import inspect
import io
import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Self, TypeAlias

import cloudpickle
import numpy as np

from fastbp_kernels.forks import uninterrupted
from fastbp_kernels.formulas import Quantity, plain_data, rows

from ._formulas import check_signature, name_of

Function: TypeAlias = Callable[..., Quantity]

Sizes: TypeAlias = tuple[int | None, ...]
"""The widths of what a function of a row reads. None stands for any width."""

Sample: TypeAlias = tuple[Sizes, list[Any]]
"""Some sizes, and as plain data what a function gave for them when it was new."""

ANY_SIZES: Sizes = ()

TRIAL_WIDTHS = 4, 3, 2, 1, 5, 6, 7, 8

LARGEST_COPY = 1 << 24
"""An array of more bytes is a data set that the function can reach, and is not copied."""


class RowFunction:
    """What `RowLoss` and `Formula` share: a formula for each size of network that uses them."""

    _size_count: ClassVar[int]

    def __init__(self, value: Function, name: str | None = None) -> None:
        check_signature(value, 1, "value(xp, row)")
        self.name, self._given = name_of(value, name), value
        self._function: Function | None = value
        self._traced: dict[Sizes, rows.RowFormula | None] = {}
        self._sample: Sample | None = None
        try:
            self._traced[ANY_SIZES] = self._trace(value, *[None] * self._size_count)
        except rows.WidthNeeded:
            self._sample, self._function = self._first_sample(value), _copied(value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Once it has been traced it is plain data, so that even a lambda pickles."""
        if self._traced:
            stored = {sizes: f and plain_data.dump_row(f) for sizes, f in self._traced.items()}
            return self._restored, (self.name, stored)
        try:
            pickle.dumps(self._given)
        except (pickle.PicklingError, AttributeError):
            # It has no name to be found by. Those who can pickle it, as joblib can, do so by
            # value, and must take the values that were kept.
            return self._untraced, (self._function, self.name, self._sample)
        return self._untraced, (self._given, self.name, self._sample)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def _untraced(cls, function: Function, name: str, sample: Sample | None = None) -> Self:
        restored = cls(function, name=name)
        restored._sample = sample or restored._sample
        return restored

    @classmethod
    def _restored(cls, name: str, stored: dict[Sizes, Any]) -> Self:
        restored = object.__new__(cls)
        restored.name, restored._function = name, None
        restored._traced = {sizes: f and plain_data.load_row(f) for sizes, f in stored.items()}
        return restored

    def _formula(self, *sizes: int | None) -> rows.RowFormula | None:
        """None says that the function needs a width that the sizes leave open."""
        if sizes not in self._traced:
            if general := self._traced.get(ANY_SIZES):
                self._traced[sizes] = rows.within(general, self._shapes(*sizes))
            else:
                self._traced[sizes] = self._trace_now(sizes)
        return self._traced[sizes]

    def _trace_now(self, sizes: Sizes) -> rows.RowFormula | None:
        if self._function is None:
            raise ValueError(
                f"{self!r} was pickled for other sizes of X, y or the output: define it again"
            )
        if self._sample and self._sample_at(self._function, self._sample[0]) != self._sample:
            raise ValueError(
                f"{self!r} reads a value that has changed since it was made, such as an attribute "
                "of a module or a class, so it could mean the old value or the new: read the "
                "value into a variable of its own first"
            )
        try:
            return self._trace(self._function, *sizes)
        except rows.WidthNeeded:
            return None

    def _first_sample(self, function: Function) -> Sample | None:
        for sizes in itertools.product(TRIAL_WIDTHS, repeat=self._size_count):
            with contextlib.suppress(Exception):  # It may be written for other sizes than these.
                return self._sample_at(function, sizes)
        return None

    def _sample_at(self, function: Function, sizes: Sizes) -> Sample:
        return sizes, plain_data.dump_row(self._trace(function, *sizes))

    def _shapes(self, *sizes: int | None) -> rows.Shapes:
        raise NotImplementedError

    def _trace(self, function: Function, *sizes: int | None) -> rows.RowFormula:
        raise NotImplementedError


class RowLoss(RowFunction):
    """A loss on a whole row: its inputs, targets and outputs, and the outputs' derivatives.

    It may use `len(row.a)`, slices, loops and `sum`. Arithmetic is on one number at a time, so
    write a loop in place of `row.x[:2] + row.a[:2]`. Only what it reads is computed, and compiling
    takes time in proportion. Any `output` may go with it, "softmax" included.

    Like a `Loss`, it keeps the values that its Python variables have when it is made, so you can
    make several in a loop. If it needs a width, as `len(row.a)` does, it cannot keep an attribute
    of a module or a class, or an array of over 16 MB, so leave those unchanged. A change raises an
    error if it shows when the function is tried on rows of up to eight columns.

    Parameters
    ----------
    value : callable
        `value(xp, row)` is one row's L. It may read `row.x[i]`, `row.y[j]`, `row.a[k]`,
        `row.da[k, i]` (which is ∂a_k/∂x_i), `row.d2a[k, i, j]`, likewise `row.d3a` and `row.d4a`,
        `row.laplacian[k]` and `row.constants[name]`. y may have any number of columns, and is left
        out if none is read.
    name : str, optional
        By which a file asks for it. By default, the name of `value`.

    Examples
    --------
    >>> poisson = fastbp.RowLoss(lambda xp, row: (row.laplacian[0] - row.y[0]) ** 2)
    >>> net = fastbp.Network([2, 16, 1], "tanh", poisson)
    """

    _size_count = 3

    def formula(self, n_in: int, n_out: int) -> rows.RowwiseLoss:
        """The form that backends take, for a network of these sizes."""
        if formula := self._formula(n_in, n_out, None):
            return rows.RowwiseLoss(self.name, formula)
        # y usually has the output's width. Tracing for that now lets a pickle that is made before
        # any training still train.
        with contextlib.suppress(IndexError, ValueError):
            self._formula(n_in, n_out, n_out)
        return rows.RowwiseLoss(self.name, None, _ForWidth(self, n_in, n_out))

    def _shapes(self, *sizes: int | None) -> rows.Shapes:
        return rows.loss_shapes(*sizes)

    def _trace(self, function: Function, *sizes: int | None) -> rows.RowFormula:
        return rows.trace_loss(function, self._shapes(*sizes))


@dataclass(frozen=True)
class _ForWidth:
    loss: RowLoss
    n_in: int
    n_out: int

    def __call__(self, y_width: int) -> rows.RowFormula:
        formula = self.loss._formula(self.n_in, self.n_out, y_width)
        assert formula is not None
        return formula


def _copied(function: Function) -> Function:
    """With all that it reads, but for modules and classes. If that fails, the function itself."""
    shared: list[object] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            # To unpickle a class in its own process would overwrite the original's attributes.
            is_large = isinstance(value, np.ndarray) and value.nbytes > LARGEST_COPY
            if not (is_large or isinstance(value, type | ModuleType)):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return shared[place]

    module, file = inspect.getmodule(getattr(function, "func", function)), io.BytesIO()
    with uninterrupted(), contextlib.ExitStack() as stack, contextlib.suppress(Exception):
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file).dump(function)
        function = Unpickler(io.BytesIO(file.getvalue())).load()
    return function
