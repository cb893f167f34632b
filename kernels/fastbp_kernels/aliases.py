"""Names for types that every layer uses."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
"""A NumPy array, or a CuPy array, which has the same methods."""

AnyArray: TypeAlias = Any
"""An array that mypy cannot check: one from an untyped library, or rows that are sparse or lazy."""

Scalar: TypeAlias = Any
"""A float, or a number on a card for which nothing has waited yet."""

DType: TypeAlias = np.dtype[Any]
