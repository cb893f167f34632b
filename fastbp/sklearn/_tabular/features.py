"""From a `Table` to a network's X. What is fitted is kept as plain arrays, which any version opens.

Numbers are scaled robustly and clipped softly, as in RealMLP, and also get a piecewise-linear code,
as in TabM. A small forest says how much each column matters, and one that matters gets more bins.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.engine import spans

from .reader import Table
from .training_rows import TrainingRows

MOST_LEVELS, FEWEST_USES = 64, 3
"""A column's one-hot code has at most so many levels. Rarer categories share the last."""

ENCODED_LEVELS = 16
"""A column with more categories than this is also encoded by the mean of the target."""

MOST_BINS, BINS_IN_ALL = 96, 400
FOREST_ROWS, BLOCK_ROWS = 6000, 8192

SOFT_LIMIT, HARD_LIMIT = 3.0, 1e100
"""Scaled numbers approach the first. The second keeps their squares finite on the way."""


@dataclass
class ScaledNumbers:
    """Gives values from -3 to 3, with 0 for a gap, and flags for the columns that had gaps."""

    centres: Array
    scales: Array
    flagged: Array
    """The indices of the columns that had gaps."""

    @classmethod
    def fit(cls, numbers: Array) -> Self:
        centres, scales = np.reshape([_centre_and_scale(each) for each in numbers.T], (-1, 2)).T
        return cls(centres, scales, np.flatnonzero(np.isnan(numbers).any(axis=0)))

    @np.errstate(over="ignore")
    def transform(self, numbers: Array) -> list[Array]:
        """Infinity is treated as the farthest of outliers."""
        is_gap = np.isnan(numbers)
        scaled = np.where(is_gap, 0, (numbers - self.centres) / self.scales)
        scaled = scaled.clip(-HARD_LIMIT, HARD_LIMIT)
        return [scaled / np.hypot(1, scaled / SOFT_LIMIT), is_gap[:, self.flagged]]


@dataclass
class Features:
    """Encodes a table in two steps.

    The base columns are the scaled numbers and target means, the flags for gaps, the one-hot
    levels, and the words. X has the base columns that vary, and then the ramps. A lookup table has
    an entry for each category's code, and a last one for a category that is new.
    """

    target_means: list[tuple[int, Array]]
    """Pairs of a column of the table's categories, and a lookup table of a target's means."""
    numbers: ScaledNumbers
    levels: list[Array]
    """For each column of categories, a lookup table of the one-hot level, or -1 for none."""
    kept: Array
    """The indices of the base columns that X has."""
    ramp_columns: Array
    ramp_starts: Array
    ramp_ends: Array
    """A ramp falls from 1 to 0 as its base column crosses one bin, from its start to its end."""

    def transform(self, table: Table) -> Array:
        means = [lookup[table.categories[:, [i]]] for i, lookup in self.target_means]
        table = table._replace(numbers=np.hstack([table.numbers, *means]))
        base = _base_columns(table, self.numbers, self.levels)
        if not len(self.kept):  # A network needs a column, even if the table has none that varies.
            return np.zeros((len(base), 1))
        ramps = (self.ramp_ends - base[:, self.ramp_columns]) / (self.ramp_ends - self.ramp_starts)
        return np.hstack([base[:, self.kept], ramps.clip(0, 1)])


def encode(
    rows: TrainingRows, targets: Array, category_counts: list[int], random: np.random.Generator
) -> tuple[Features, Array, Array]:
    """The features, the training rows as X, and the importance of each of its columns.

    `targets` is a few columns of numbers that summarise y. The importances are those of the base
    columns, which are about 1 on average and at least 0.1.
    """
    target_means, held_out_means = _fit_target_means(rows, targets, category_counts, random)
    table = rows.table._replace(numbers=np.hstack([rows.table.numbers, *held_out_means]))
    count = len(targets)
    scaler = ScaledNumbers.fit(table.numbers)
    levels = [
        _one_hot_levels(codes, categories, 1 if rows.has_few_rows else FEWEST_USES)
        for codes, categories in zip(table.categories.T, category_counts, strict=True)
    ]

    sample = random.permutation(count)[:FOREST_ROWS]
    base = _base_columns(table.select(sample), scaler, levels)
    importances = (base != base[0]).any(axis=0).astype(float)
    kept = np.flatnonzero(importances)
    if len(kept) and not rows.has_few_rows:
        importances[kept] = _importances(
            base[:, kept], targets[sample], rows.weights[sample], random
        )
    ramps = _fit_ramps(base[:, : rows.table.numbers.shape[1]], importances, count)
    # The training rows already have their target means.
    features = Features([], scaler, levels, kept, *ramps)

    importances = importances[[*kept, *features.ramp_columns]] if len(kept) else np.ones(1)
    X = np.empty((count, len(importances)), np.float32)
    for span in spans(count, BLOCK_ROWS):
        X[span] = features.transform(table.select(span))
    return replace(features, target_means=target_means), X, importances


def ramps_between(knots: dict[int, Array]) -> tuple[Array, Array, Array]:
    """The columns, starts and ends of the ramps between each base column's neighbouring knots."""
    columns = [column for column, each in knots.items() for _ in each[1:]]
    starts = [knot for each in knots.values() for knot in each[:-1]]
    ends = [knot for each in knots.values() for knot in each[1:]]
    return np.array(columns, int), np.array(starts), np.array(ends)


def _base_columns(table: Table, scaler: ScaledNumbers, levels: list[Array]) -> Array:
    one_hot = [
        lookup[codes, None] == np.arange(lookup.max() + 1)
        for lookup, codes in zip(levels, table.categories.T, strict=True)
    ]
    return np.hstack([*scaler.transform(table.numbers), *one_hot, table.words])


def _centre_and_scale(column: Array) -> tuple[float, float]:
    """The median and the interquartile range, or if that is 0, a usual distance from the median."""
    # Quartered, any two finite numbers can be added or subtracted.
    finite = column[np.isfinite(column)] / 4
    if not len(finite):
        return 0.0, 1.0
    lower, centre, upper = np.quantile(finite, [0.25, 0.5, 0.75])
    distances = abs(finite - centre)
    usual = np.median(distances[distances > 0]) if distances.any() else 0.25
    scale = upper - lower if upper - lower > 1e-14 * usual else usual
    return 4 * centre, 4 * min(scale, np.finfo(float).max / 4)


def _one_hot_levels(codes: Array, categories: int, fewest_uses: int) -> Array:
    """A new category counts as a rare one, or as none if there were no rare ones."""
    uses = np.bincount(codes, minlength=categories)
    commonest = np.argsort(-uses, kind="stable")[: MOST_LEVELS - 1]
    common = np.sort(commonest[uses[commonest] >= fewest_uses])
    levels = np.full(categories + 1, len(common) if len(common) < np.count_nonzero(uses) else -1)
    levels[common] = np.arange(len(common))
    return levels


def _fit_target_means(
    rows: TrainingRows, targets: Array, category_counts: list[int], random: np.random.Generator
) -> tuple[list[tuple[int, Array]], list[Array]]:
    """The lookup tables, and the training rows' values, which come from other folds' targets."""
    columns = [i for i, count in enumerate(category_counts) if count > ENCODED_LEVELS]
    if not columns or rows.has_few_rows:
        return [], []
    # Folds that balanced y would give each fold's rows a hint of their own targets.
    folds = rows._replace(y=np.zeros(len(targets))).folds(5, random)
    lookups, held_out = [], []
    for target in targets.T:
        for i in columns:
            codes, count = rows.table.categories[:, i], category_counts[i]
            values = np.empty((len(target), 1))
            for fold in folds:
                others = (np.delete(each, fold) for each in (codes, target, rows.weights))
                values[fold, 0] = _shrunk_means(count, *others)[codes[fold]]
            lookups.append((i, _shrunk_means(count, codes, target, rows.weights)))
            held_out.append(values)
    return lookups, held_out


def _shrunk_means(categories: int, codes: Array, target: Array, weights: Array) -> AnyArray:
    """Each category's mean, shrunk towards the overall mean by empirical Bayes.

    This is what scikit-learn's `TargetEncoder` gives, except that that takes no weights.
    """
    weights = weights / weights.max()
    totals = np.bincount(codes, weights, categories + 1)

    def by_category(values: Array) -> Array:
        return np.bincount(codes, weights * values, len(totals)) / np.where(totals > 0, totals, 1)

    overall, means = np.average(target, weights=weights), by_category(target)
    variance = np.average((target - overall) ** 2, weights=weights)
    evidence = variance * np.bincount(codes, minlength=len(totals))
    both = evidence + by_category((target - means[codes]) ** 2)
    return overall + (means - overall) * evidence / np.where(both > 0, both, 1)


def _importances(X: Array, targets: Array, weights: Array, random: np.random.Generator) -> AnyArray:
    from sklearn.ensemble import ExtraTreesRegressor  # It is slow to import, and only fit needs it.

    tried, seed = min(64, (X.shape[1] + 1) // 2), int(random.integers(2**31))
    forest = ExtraTreesRegressor(30, min_samples_leaf=5, max_features=tried, random_state=seed)
    # The forest subtracts sums of weights, in which much lighter rows would vanish.
    weights = np.maximum(weights / weights.max(), 1e-6)
    forest.fit(X, targets[:, 0] if targets.shape[1] == 1 else targets, weights)
    return forest.feature_importances_ * X.shape[1] + 0.1


def _fit_ramps(numbers: Array, importances: Array, rows: int) -> tuple[Array, Array, Array]:
    """The knots are quantiles. A column that would get one bin needs no ramp."""
    usual = min(3.5 * rows ** (1 / 3), rows / 20, BINS_IN_ALL / max(1, numbers.shape[1]))
    knots = {}
    for i, column in enumerate(numbers.T):
        bins = min(MOST_BINS, int(usual * importances[i] ** 0.5))
        quantiles = np.quantile(column, np.linspace(0, 1, bins + 1), method="nearest")
        knots[i] = np.unique(quantiles.round(6))
    return ramps_between({i: each for i, each in knots.items() if len(each) > 2})
