"""Pickles that name a class by its public place, so that private modules are free to move.

Setting `__module__` would do the same, but then `inspect` could not find the class's source.
"""

import copyreg
import functools
import pkgutil
from collections.abc import Iterable
from typing import Any

PACKAGES = "fastbp", "fastbp.sklearn", "fastbp.torch"


def pickle_as_members_of(package: str, classes: Iterable[type]) -> None:
    for kind in classes:
        copyreg.pickle(kind, functools.partial(_reduced, f"{package}:{kind.__name__}"))


def unpickled(name: str, method: str, *arguments: Any) -> Any:
    """Pickles call this as `fastbp.unpickled`."""
    kind = pkgutil.resolve_name(name) if name.partition(":")[0] in PACKAGES else None
    if kind is None or kind not in copyreg.dispatch_table:
        raise ValueError(f"a pickle must name one of fastbp's classes here, got {name!r}")
    if method == "__new__":
        return kind.__new__(kind, *arguments)
    return (getattr(kind, method) if method else kind)(*arguments)


unpickled.__module__ = "fastbp"


def _reduced(name: str, instance: Any) -> tuple[Any, ...]:
    """An object is made by its class, by a method of that, or by `copyreg` from its `__new__`."""
    maker, arguments, *rest = instance.__reduce_ex__(2)
    if maker.__module__ == "copyreg":
        return unpickled, (name, "__new__", *arguments[1:]), *rest
    return unpickled, (name, "" if maker is type(instance) else maker.__name__, *arguments), *rest
