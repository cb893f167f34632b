"""The unit in which Adam and L-BFGS measure a gradient.

Behind `Scaled(y)` the loss is in y's own units. With y in metres and a spread of a micron, every
slope is far below Adam's ε, and with y in dollars the slopes' squares can overflow float32.
"""

import math

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.formulas import losses, on_numpy, rows
from fastbp_kernels.formulas.tracing import expression_of

from .blocks import Scaled

SMALLEST_PLAIN, LARGEST_PLAIN = 2.0**-6, 2.0**40
"""Slopes of a size between these are taken as they are, so that Adam's steps are PyTorch's."""


def gradient_unit(last: Scaled, loss: losses.TermwiseLoss | rows.RowwiseLoss) -> float:
    """A power of two, so that dividing by it rounds nothing.

    It suits the column with the smallest slopes, unless those of another would then overflow.
    """
    if isinstance(loss, rows.RowwiseLoss):
        # Its size is unknown. Too small a unit ends in an error, and too large a one in silence.
        least, most = min(last.spread) ** 2, 0.0
    elif len(sizes := _slope_sizes(last, loss)):
        least, most = sizes.min(), sizes.max()
    else:
        return 1.0
    unit = max(least if least < SMALLEST_PLAIN else 1.0, most / LARGEST_PLAIN)
    return math.ldexp(0.5, math.frexp(unit)[1])


@np.errstate(all="ignore")
def _slope_sizes(last: Scaled, loss: losses.TermwiseLoss) -> Array:
    """For each column, the slope by the layer's own Z where the error is one spread."""
    if loss.parts > 1:  # The Gaussian loss divides by the variance, and so has no units.
        return np.empty(0)
    mean, spread = np.array([last.mean]), np.array([last.spread])
    _, slopes = on_numpy.evaluate(expression_of(loss.terms, 2), mean + spread, mean)
    sizes = abs(slopes * spread)
    return sizes[(sizes > 0) & np.isfinite(sizes)]
