"""The part of `Operations` that exporting a network's prediction needs."""

from typing import NoReturn

from fastbp_kernels.graph.operations import M, Operations


class ForwardOperations(Operations[M]):
    """The other library differentiates for itself, so only a forward pass is asked of it."""

    def _only_in_gradients(self, *operands: object, **keywords: object) -> NoReturn:
        raise TypeError(f"{type(self).__name__} runs only the nodes of a forward pass")

    backward = reduce = gradient = basis = coefficient = _only_in_gradients
