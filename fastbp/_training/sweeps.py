"""The steps of one epoch: a sweep through every row, by one process or by several ranks."""

import math
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.engine import FIRST, Engine, Rows, Training, spans

from .._data.datasets import Dataset, Part, window_rows
from .._ranks import Ranks

STEPS_IN_GROUP = 1024
"""The most steps that ranks take before they compare notes on errors and on the cost."""


def sweep_alone(training: Training, data: Dataset, parts: Iterable[Part]) -> float:
    """Step through the data set's parts. Returns the scaled cost, or NaN after overflow."""
    engine, total = data.engine, 0.0
    for rows, order in parts:
        total += float(engine.train(training, rows, order))  # The only wait for a card.
        if not math.isfinite(total):
            data.refuse_bad_rows(rows)
            break
    return total


def sweep_together(training: Training, data: Dataset, seed: int | None, ranks: Ranks) -> float:
    """Each step takes the same share of every rank's rows, so that all run out together."""
    engine = data.engine
    ranks.connect(engine.backend)
    counts, batch = np.array(ranks.gather(len(data.given.X))), training.batch_size
    steps = -(-int(counts.sum()) // batch)
    columns = max(ranks.gather(sum(array.shape[1] for array in data.given.arrays)))
    at_once = window_rows(columns * engine.plan.dtype.itemsize, batch) // batch
    groups = list(spans(steps, min(at_once, STEPS_IN_GROUP)))

    def taken(step: Array) -> Array:
        """How many rows each rank has used before each of these steps."""
        return np.floor(np.outer(step / steps, counts) + 0.5).astype(np.int64)

    edges = taken(np.array([0, *(group.stop for group in groups)]))[:, ranks.rank]
    runs, total = data.runs(seed, np.diff(edges).tolist()), 0.0
    for group in groups:
        # A row of `sizes` is one step, and says how many rows each rank brings to it.
        sizes = np.diff(taken(np.arange(group.start, group.stop + 1)), axis=0)
        cuts = [slice(*pair) for pair in pairwise([0, *np.cumsum(sizes[:, ranks.rank]).tolist()])]
        with ranks.together():
            rows = next(runs)
            # No optimizer that ranks use reads a batch's own weight, so its rows stand in for it.
            table = engine.table(training, sizes.sum(axis=1), sizes.sum(axis=1))
            table[:, FIRST] = engine.xp.asarray(sizes[:, : ranks.rank].sum(axis=1))
        total += _steps(engine, training, rows, cuts, table, ranks)
        if not math.isfinite(total):
            with ranks.together():
                data.refuse_bad_rows(rows)
            break
    # Different processors may round an update differently.
    for array in (training.theta, training.state):
        ranks.copy_first(engine.backend, array)
    return total + float(engine.probe(training.vectors))


def _steps(
    engine: Engine, training: Training, rows: Rows, cuts: list[slice], table: Array, ranks: Ranks
) -> float:
    """One step for each cut of this rank's rows. Returns the cost over all ranks."""
    theta, state, own_cost, common_cost = training.theta, training.state, 0.0, 0.0
    owed, spare = len(table), engine.xp.zeros_like(theta)
    with ranks.together():
        try:
            for cut, coefficients in zip(cuts, table, strict=True):
                gradient, cost = engine.sums(theta, rows.select(cut), coefficients)
                ranks.add_up(gradient)
                owed, own_cost = owed - 1, own_cost + cost
                common_cost += engine.finish(training.stages, gradient, theta, state, coefficients)
        finally:
            # A rank that fails still takes its part in every sum, or the others would wait.
            for _ in range(owed):
                ranks.add_up(spare)
    training.steps += len(table)
    return sum(ranks.gather(float(own_cost) + (float(common_cost) if ranks.rank == 0 else 0)))
