"""What Adam and L-BFGS divide by: the size of the gradient of a user's own loss behind `Scaled(y)`.

Such a loss reads y in its own units. With y in metres and a spread of a micron, its gradient is far
below Adam's ε, and with y in dollars its square can overflow float32.
"""

import math

import numpy as np

from fastbp_kernels.formulas import losses, on_numpy
from fastbp_kernels.formulas.tracing import expression_of
from fastbp_kernels.graph.plan import Plan

from .blocks import Scaled

SMALLEST_PLAIN, LARGEST_PLAIN = 2.0**-6, 2.0**40
"""A gradient between these sizes is taken as it is, so that Adam's steps are PyTorch's."""

LEAST_FLOAT32_SPREAD = 1e-15
"""Much below this, the square of an error underflows."""


@np.errstate(all="ignore")
def gradient_magnitude(plan: Plan) -> float:
    """For the plan's loss. It is a power of two, so that dividing by it rounds nothing."""
    last, loss = plan.entries[-1].block, plan.loss
    if not isinstance(last, Scaled) or loss.standardises:
        return 1.0
    if min(last.spread) < LEAST_FLOAT32_SPREAD and plan.dtype == np.float32:
        raise ValueError(
            f"float32 cannot hold the loss {loss.name!r} of targets whose spread is "
            f'{min(last.spread):.3g}: change their units, or pass dtype="float64"'
        )
    # A loss of unknown size is taken for a squared error, but only to make the magnitude smaller.
    # Too small a one ends in an error, while too large a one would silently stop the training.
    least, most = min(last.spread) ** 2, 0.0
    if isinstance(loss, losses.TermwiseLoss) and loss is not losses.UPSTREAM:
        mean, spread = np.array([last.mean]), np.array([last.spread])
        _, derivatives = on_numpy.evaluate(expression_of(loss.terms, 2), mean + spread, mean)
        sizes = [size for size in abs(derivatives * spread).flat if 0 < size < math.inf]
        least, most = min(sizes, default=1.0), max(sizes, default=1.0)
    size = max(least if least < SMALLEST_PLAIN else 1.0, most / LARGEST_PLAIN)
    return math.ldexp(0.5, math.frexp(size)[1])
