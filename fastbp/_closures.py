"""A copy of a user's function that keeps the present values of the variables that it reads.

Python looks a closure's variables up when it is called. So functions that are made in a loop, and
called after it, would all see the loop's last value.
"""

import argparse
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

LARGEST_COPY = 1 << 16
"""An array or a container with more elements than this is data, and is not copied."""


def with_present_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """The copy reaches through containers, and through functions and objects of the same module."""
    defined = function.func if isinstance(function, functools.partial) else function
    copied: Callable[..., Any] = _Copier(getattr(defined, "__module__", None)).of(function)
    return copied


class _Globals(dict[str, Any]):
    """A name that the module defines only later, such as a helper's, is still found there."""

    def __init__(self, live: dict[str, Any]) -> None:
        super().__init__(__name__=live.get("__name__"))
        self._live = live

    def __missing__(self, name: str) -> Any:
        return self._live[name]


class _Copier:
    """Unlike `copy.deepcopy`, it copies functions, and leaves other libraries' objects alone."""

    def __init__(self, module: str | None) -> None:
        self._module = module
        self._copies: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, types.FunctionType):
            is_users = value.__module__ == self._module or value.__closure__
            return self._function(value) if is_users else value
        if isinstance(value, functools.partial):
            function, arguments, keywords = self.of((value.func, value.args, value.keywords))
            return functools.partial(function, *arguments, **keywords)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if isinstance(value, types.ModuleType):
            module = types.ModuleType(value.__name__)
            vars(module).update(vars(value))
            return module
        if isinstance(value, np.ndarray):
            return value.copy() if value.size <= LARGEST_COPY else value
        if type(value) is tuple and len(value) <= LARGEST_COPY:
            return tuple(map(self.of, value))
        if isinstance(value, list | dict) and len(value) <= LARGEST_COPY:
            self._copies[id(value)] = container = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                container[key] = self.of(item)
            return container
        is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
        if is_namespace or (type(value).__module__ == self._module and hasattr(value, "__dict__")):
            self._copies[id(value)] = instance = copy.copy(value)
            if instance is not value:  # An enumeration's member, for one, is its own copy.
                vars(instance).update({name: self.of(x) for name, x in vars(value).items()})
            return instance
        return value

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        code, live = function.__code__, function.__globals__
        # An empty cell is a variable that has no value yet, so the copy must share it.
        old_cells = function.__closure__ or ()
        cells = tuple(cell if cell == types.CellType() else types.CellType() for cell in old_cells)
        copied = types.FunctionType(code, _Globals(live), function.__name__, closure=cells)
        self._copies[id(function)] = copied
        for cell, old in zip(cells, old_cells, strict=True):
            if cell is not old:
                cell.cell_contents = self.of(old.cell_contents)
        copied.__globals__.update({n: self.of(live[n]) for n in _names(code) if n in live})
        copied.__defaults__ = self.of(function.__defaults__)
        copied.__kwdefaults__ = self.of(function.__kwdefaults__)
        return copied


def _names(code: types.CodeType) -> Iterator[str]:
    """The global names that the code may read, in its comprehensions and inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
