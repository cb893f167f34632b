"""Which Triton kernel to launch on a card, or why none."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ..engine import Stages
from ..graph import nodes
from ..graph.plan import Plan
from . import self_check
from .codegen import compiler, kernels, updates
from .codegen.compiler import GpuTarget
from .codegen.kernels import FusedJob, Tuning
from .codegen.tiles import PRODUCTS
from .codegen.triton_source import padded
from .launches import FusedKernel, FusedUpdate, Unfit

if TYPE_CHECKING:
    from .card import Card

T = TypeVar("T")

TENSOR_CORES = 80
"""The first compute capability with tf32 and bfloat16."""

ARCHITECTURES = 80, 86, 89, 90, 120
"""The compute capabilities for which the tests compile and check the Triton kernels. On another,
Triton may emit other instructions, and a faulty kernel can ruin the process's CUDA context."""

MOST_SPILLED = 1024
"""The most bytes that a thread may spill. That many stay in the L1 cache, and cost about a tenth
of the loop."""

MOST_WEIGHTS, WIDEST, MOST_LIVE_UNITS = 1 << 15, 256, 2048
"""No kernel fits beyond these limits, so none is compiled. The weights count with their padding."""

SUMS_PER_THREAD, LIVE_PER_THREAD = 80, 150
"""How many of a gradient's sums, and of a tile's values, a thread's 255 registers can take."""

FUSED_NODES = (
    *(nodes.Forward, nodes.Apply, nodes.Backward, nodes.Reduce, nodes.Split, nodes.Join),
    *(nodes.Read, nodes.Basis, nodes.Parameter, nodes.Coefficient, nodes.Count),
)


def tunings(job: FusedJob, precision: str) -> list[Tuning]:
    """The tunings to try, best first by the compiled loop's instructions for each row."""
    # A warp computes 16 units of a product. In a narrower layer, further warps only repeat work.
    widest = max(padded(W.shape[0]) for W in job.plan.matrices)
    warps = 1 if widest < 64 else min(8, widest // 16)
    while job.sums and warps < 8 and _padded_weights(job.plan) > 32 * warps * SUMS_PER_THREAD:
        warps *= 2
    tile_rows = 16 if warps == 1 else 32
    if not job.sums:
        tile_rows *= 2
    products = "bf16x6" if precision == "full" else precision
    shapes = dict.fromkeys([(tile_rows, warps), (16, warps), (16, min(8, 2 * warps))])
    # Products on the ordinary cores are the slowest, but spread a tile over the most threads.
    found = [*(Tuning(products, *shape) for shape in shapes), Tuning("ieee", 16, 8)]
    live = job.graph.live_units
    return [each for each in found if live * each.tile_rows <= 32 * each.warps * LIVE_PER_THREAD]


def fit(job: FusedJob, precision: str, target: GpuTarget) -> Tuning:
    """The first tuning for which the compiler's report is within the card's limits."""
    _need_triton(job.plan, target.capability)
    graph, weights = job.graph, _padded_weights(job.plan)
    if unknown := [node for node in graph.nodes if not isinstance(node, FUSED_NODES)]:
        raise Unfit(f"the fused kernels have no {type(unknown[0]).__name__.lower()} operation")
    if not weights:
        raise Unfit("there is no product to fuse")
    if weights > MOST_WEIGHTS:
        raise Unfit("the weights are too many to keep on chip")
    widest = max(value.width for node in graph.nodes for value in node.outputs)
    if widest > WIDEST or graph.live_units > MOST_LIVE_UNITS:
        raise Unfit("a row's values are too many to keep on chip")
    for tuning in tunings(job, precision):
        shared_bytes, spilled_bytes = weights * PRODUCTS[tuning.products].bytes_each, 0
        if shared_bytes <= target.shared_limit:
            binary = compiler.build(kernels.generate(job, tuning), target)
            shared_bytes, spilled_bytes = binary.shared_bytes, binary.spilled_bytes
        if shared_bytes <= target.shared_limit and spilled_bytes <= MOST_SPILLED:
            return tuning
    raise Unfit(
        f"the smallest kernel needs {shared_bytes:,} bytes of shared memory, of "
        f"{target.shared_limit:,}, and spills {spilled_bytes:,} bytes a thread, of {MOST_SPILLED:,}"
    )


@functools.lru_cache(maxsize=256)
def fused_kernel(card: Card, precision: str, job: FusedJob) -> FusedKernel | str:
    """A kernel that fits and has passed its self-check, or the reason why there is none."""

    def load() -> FusedKernel:
        return FusedKernel.load(card, job, fit(job, precision, card.target))

    return _checked(card, "the fused kernel", load, self_check.kernel_agrees)


@functools.lru_cache(maxsize=256)
def fused_update(card: Card, plan: Plan, stages: Stages, summing: bool) -> FusedUpdate | str:
    """An update that has passed its self-check, or the reason why there is none."""

    def load() -> FusedUpdate:
        _need_triton(plan, card.target.capability)
        if not updates.is_supported(stages):
            raise Unfit("the fused update cannot take these stages")
        return FusedUpdate(card, plan, stages, summing)

    agrees = functools.partial(self_check.update_agrees, xp=card.xp)
    return _checked(card, "the fused update", load, agrees)


@functools.lru_cache(maxsize=256)
def along_members(fused: FusedKernel, stages: Stages) -> tuple[FusedKernel, FusedUpdate] | str:
    """A gradient's kernel and update for several members at once, or why there are none."""
    card = fused.card

    def load() -> tuple[FusedKernel, FusedUpdate]:
        update = FusedUpdate(card, fused.job.plan, stages, summing=True, along_members=True)
        return fused.along_members(stages), update

    def agree(pair: tuple[FusedKernel, FusedUpdate]) -> bool:
        return self_check.kernel_agrees(pair[0]) and self_check.update_agrees(pair[1], card.xp)

    return _checked(card, "an ensemble's kernel", load, agree)


def describe(fused: FusedKernel) -> str:
    binary = compiler.build(fused.kernel, fused.card.target)
    products, tile_rows, warps, _ = fused.tuning
    return (
        f"{products} products, tiles of {tile_rows} rows on {warps} warps, "
        f"{binary.shared_bytes / 1024:.0f} KiB shared, {binary.spilled_bytes} bytes spilled"
    )


def _checked(card: Card, what: str, load: Callable[[], T], agrees: Callable[[T], bool]) -> T | str:
    """What `load` gives if it agrees, or else the reason. Only an unexpected failure warns."""
    try:
        with card.active():  # It turns every lack of memory into `MemoryError`.
            if agrees(loaded := load()):
                return loaded
        reason = f"{what} disagrees with the reference"
    except Unfit as unfit:
        return str(unfit)
    except MemoryError:
        raise
    except Exception as error:
        reason = f"{what} failed: {error!r}"
    warnings.warn(f"{reason}, so fastbp takes the per-layer route", RuntimeWarning, stacklevel=2)
    return reason


def _need_triton(plan: Plan, capability: int) -> None:
    if plan.dtype != np.float32:
        raise Unfit(f"the fused kernels compute in float32, not {plan.dtype}")
    if capability not in ARCHITECTURES:
        known = ", ".join(f"sm_{each}" for each in ARCHITECTURES)
        raise Unfit(f"the fused kernels are for {known}, not sm_{capability}")
    if importlib.util.find_spec("triton") is None:
        raise Unfit("Triton is not installed")


def _padded_weights(plan: Plan) -> int:
    return sum(padded(W.shape[0]) * padded(W.shape[1]) for W in plan.matrices)
