"""The intermediates of backpropagation, kept for a person to look at."""

from dataclasses import dataclass

import numpy as np

from fastbp_kernels.aliases import Array

MOST_PRINTED = 400
"""A trace of more numbers than this prints only its sizes."""


@dataclass(frozen=True, repr=False)
class Trace:
    """Every intermediate of backpropagation, with an array of m rows for each layer.

    Printing a trace of up to 400 numbers shows them all, layer by layer.

    Attributes
    ----------
    Z : list of arrays
        The layer's A_prev Wᵀ + b. For any block but a last `Scaled`, it is the block's output.
    A : list of arrays
        Its activation, f(Z). For a last `Scaled` it is Z in y's units.
    D : list of arrays, or None if there was no y
        A row is ∂L/∂Z for that row's own loss, with no 1/m.

    Examples
    --------
    >>> trace = fastbp.Network([3, 8, 1]).trace(np.eye(3), [1, 2, 3])
    >>> [D.shape for D in trace.D]
    [(3, 8), (3, 1)]
    """

    Z: list[Array]
    A: list[Array]
    D: list[Array] | None = None

    def __repr__(self) -> str:
        *others, last = (str(A.shape[1]) for A in self.A)
        layers = f"layers of {', '.join(others)} and {last}" if others else f"a layer of {last}"
        names, rows = "Z and A" if self.D is None else "Z, A and D", len(self.A[0])
        return f"Trace({names} of {rows:,} row{'s' * (rows != 1)}, for {layers} units)"

    def __str__(self) -> str:
        named = {"Z": self.Z, "A": self.A} | ({} if self.D is None else {"D": self.D})
        if sum(array.size for arrays in named.values() for array in arrays) > MOST_PRINTED:
            return repr(self)
        paragraphs = [repr(self)]
        for layer in range(len(self.A)):
            lines = [_labelled(f"{name}[{layer}]", arrays[layer]) for name, arrays in named.items()]
            paragraphs.append("\n".join(lines))
        return "\n\n".join(paragraphs)


def _labelled(name: str, array: Array) -> str:
    """The array under NumPy's print options, with its rows lined up after the name."""
    prefix = f"{name} = "
    # `tolist` also reads an array that is on a GPU.
    return prefix + np.array2string(np.array(array.tolist(), array.dtype), prefix=prefix)
