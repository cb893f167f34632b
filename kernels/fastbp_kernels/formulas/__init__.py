"""Activations, losses and update rules, each written once.

A formula is a plain function of a math namespace `xp` and its operands. It is traced to an
expression, which `derivatives` can differentiate and each backend translates.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Namespace: TypeAlias = Any
"""A `tracing.Tracer`, which has NumPy's elementwise functions, or NumPy or CuPy itself."""

Quantity: TypeAlias = Any
"""Whatever the namespace computes on."""

Formula: TypeAlias = Callable[..., tuple[Quantity, ...]]
"""`formula(xp, *operands)`, with its results in a tuple."""
