"""The fused route's kernels: a network's whole graph, inside a loop over tiles of rows.

Of n programs, each takes every n-th tile, and keeps its sums in registers. It stores them in its
own row of `partials`, which `updates` adds up in a fixed order, so no atomics are needed.
"""

from typing import NamedTuple

from ...graph import tasks
from ...graph.heads import Observed
from ...graph.nodes import Graph
from ...graph.plan import Plan
from .tiles import PRODUCTS, TritonOperations
from .triton_source import FLOATS, INTEGER, Kernel, indented, padded

POINTERS = ("theta", "coefficients", "partials", "out", "X", "y", "weights", "mask")
INTEGERS = ("weighted", "rows", "trips")
"""`weighted` is the length of `weights`: the number of rows, or 0 if they have no weights."""


class FusedJob(NamedTuple):
    """What a kernel computes: with no `observed` a prediction, and otherwise a gradient."""

    plan: Plan
    observed: Observed | None = None
    inputs: bool = False
    """Whether it also gives ∂J/∂X."""

    @property
    def graph(self) -> Graph:
        if self.observed is None:
            return tasks.prediction(self.plan)
        return tasks.gradient(self.plan, self.observed, self.inputs)

    @property
    def sums(self) -> int:
        """How many numbers come before the cost in a row of `partials`."""
        return 0 if self.observed is None else self.plan.size


def gradient_job(plan: Plan, observed: Observed, inputs: bool = False) -> FusedJob:
    """In a kernel the rows always have weights, since the last tile is padded with weights of 0."""
    return FusedJob(plan, observed._replace(weighted=True), inputs)


class Tuning(NamedTuple):
    products: str
    """A key of `PRODUCTS`."""
    tile_rows: int
    warps: int
    pipeline_stages: int = 1
    """Triton's `num_stages`. With two, a tile is loaded while the one before it computes."""


def generate(job: FusedJob, tuning: Tuning) -> Kernel:
    """The job's kernel, which stores the prediction or ∂J/∂X in `out`.

    A prediction has a cost too: 0, or NaN if X is not finite.
    """
    plan, graph, tile_rows = job.plan, job.graph, tuning.tile_rows
    ops = TritonOperations(PRODUCTS[tuning.products], tile_rows)
    ops.check_finite(ops.read("X", plan.n_in))
    for result in ops.run(graph, plan.slots).values():
        ops.store("out", result)
    for span in tasks.unreached(plan, graph) if job.sums else ():
        places = f"tl.arange(0, {padded(len(span))})"
        ops.after.append(f"tl.store(sums + {span.start} + {places}, 0.0, {places} < {len(span)})")
    loop = [
        "tile = (trip * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)",
        f"place = tile * {tile_rows} + tl.arange(0, {tile_rows})[None, :]",
        "inside = place < rows",
        "row = tl.minimum(place, rows - 1)",
        *ops.code.lines,
    ]
    body = [
        *ops.before,
        # A `for` loop spills far fewer registers than a `while`.
        "for trip in range(trips):",
        *indented(loop),
        f"sums = partials + tl.program_id(0).to(tl.int64) * {job.sums + 1}",
        *ops.after,
        f"tl.store(sums + {job.sums}, {' + '.join(ops.costs)})",
    ]
    signature = dict.fromkeys(POINTERS, FLOATS) | dict.fromkeys(INTEGERS, INTEGER)
    return Kernel(tuple(signature.items()), tuple(body), tuning.warps, tuning.pipeline_stages)


def member_strides(job: FusedJob, coefficients: int) -> dict[str, int | str]:
    """How far apart the members' arrays are, if each member has so many `coefficients`."""
    assert job.observed is not None
    return {
        "theta": job.plan.size,
        "coefficients": coefficients,
        "partials": f"tl.num_programs(0) * {job.sums + 1}",
        "X": f"rows * {job.plan.n_in}",
        "y": f"rows * {job.observed.y_width}",
        "weights": "weighted",
        "mask": f"rows * {job.observed.y_width}",
    }
