"""From the names that users give to a plan, and its initial weights."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fastbp_kernels.formulas.activations import ACTIVATIONS, ELEMENTWISE
from fastbp_kernels.formulas.losses import LOSSES
from fastbp_kernels.plan import Array, DType, Plan

from . import _arguments

MAX_WIDTH = 1 << 24
"""Class labels pass through float32, which is exact up to here."""

MAX_PARAMETERS = 1 << 31


def make_plan(
    layers: Iterable[int],
    activation: str | Sequence[str],
    loss: str,
    output: str | None,
    dtype: DTypeLike,
) -> Plan:
    widths = _widths(layers)
    hidden = len(widths) - 2
    if isinstance(activation, str) or not isinstance(activation, Iterable):
        activations = [_arguments.choice("activation", activation, ELEMENTWISE)] * hidden
    else:
        activations = [_arguments.choice("activation", name, ELEMENTWISE) for name in activation]
    if len(activations) != hidden:
        raise ValueError(
            f"activation must be one name, or one for each of the {hidden} hidden layers, "
            f"got {len(activations)}"
        )
    cost = _arguments.choice("loss", loss, LOSSES)
    last = cost.outputs[0] if output is None else _arguments.choice("output", output, ACTIVATIONS)
    _arguments.choice(f"output for the {loss} loss", last.name, {f.name: f for f in cost.outputs})
    plan = Plan(widths, (*activations, last), cost, _float_type(dtype))
    if plan.size > MAX_PARAMETERS:
        raise ValueError(
            f"layers must give at most {MAX_PARAMETERS:,} parameters, got {plan.size:,}"
        )
    return plan


def _widths(layers: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of widths, got {layers!r}")
    widths = tuple(_arguments.whole("each width in layers", width, least=1) for width in layers)
    if len(widths) < 2:
        raise ValueError(f"layers must have an input and an output width, got {list(widths)}")
    if max(widths) > MAX_WIDTH:
        raise ValueError(f"each width in layers must be at most {MAX_WIDTH:,}, got {max(widths):,}")
    return widths


def _float_type(dtype: DTypeLike) -> DType:
    name = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
    return _arguments.choice("dtype", name, {n: np.dtype(n) for n in ("float32", "float64")})


def initial_parameters(plan: Plan, random: np.random.Generator) -> Array:
    """Uniform weights with Glorot's variance times the activation's gain, and zero biases."""
    theta = np.zeros(plan.size, plan.dtype)
    for W, f in zip(plan.weights(theta), plan.activations, strict=True):
        bound = math.sqrt(6 * f.gain / sum(W.shape))
        W[:] = random.uniform(-bound, bound, W.shape)
    return theta
