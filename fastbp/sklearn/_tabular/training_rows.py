"""The training rows with their copies merged, and folds that keep related rows on one side."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fastbp_kernels.aliases import AnyArray, Array

from .kinds import FEW_VALUES
from .reader import Table, row_numbers

FEW_ROWS = 50
"""A table with no more distinct rows than this has none to spare for validation."""

MOST_COPIES = 1e9
"""A larger weight counts as so many copies, which keeps their sums exact."""

USUAL_PIECES, ROWS_TO_SPARE = 20, 100_000
"""A row that recurs by chance is spread over pieces that share its weight. It gets more than the
first number of them only as far as the table stays within the second."""


class TrainingRows(NamedTuple):
    """Rows to train on. Each array has an entry for each row of the table."""

    table: Table
    y: Array
    """Class labels, or columns of targets."""
    weights: Array
    groups: Array
    """Numbers from 0. Rows that share one stay on one side of every fold."""
    counts: Array
    """How many independent observations each row stands for."""

    @classmethod
    def merged(cls, table: Table, y: Array, weights: Array, groups: Array | None) -> Self:
        """Each distinct row once, with its copies' total weight, in an order that X's does not set.

        So oversampling gives exactly what weights give. Rows that recur by chance are not copies,
        and are spread out again: holding out all of them at once would mislead validation.
        """
        same_X = row_numbers((column for part in table for column in part.T), len(y))
        same_y = row_numbers(y.reshape(len(y), -1).T, len(y))
        same_row = row_numbers([same_X, same_y], len(y))
        merged = same_row if groups is None else row_numbers([same_row, groups], len(y))
        _, rows = np.unique(merged, return_index=True)
        # Whole weights may count copies. Other weights cannot, so then the rows are counted.
        are_whole = (weights == weights.round()).all()
        copies = np.bincount(merged, np.minimum(weights, MOST_COPIES) if are_whole else None)
        table, y, weights = table.select(rows), y[rows], np.bincount(merged, weights)

        by_chance = _recurs_by_chance(table, y, same_X[rows], same_y[rows], same_row[rows])
        counts = np.where(by_chance, copies, 1)
        if groups is not None:
            return cls(table, y, weights, _linked(groups[rows], same_row[rows]), counts)
        if len(rows) <= FEW_ROWS:
            return cls(table, y, weights, np.arange(len(rows)), counts)
        # A factor that all rows share comes from copying the table, unless X simply decides y.
        if same_X.max() < same_row.max():
            counts = np.ceil(counts / np.gcd.reduce(copies.astype(np.int64)))
        pieces = np.minimum(counts, max(USUAL_PIECES, ROWS_TO_SPARE // len(rows))).astype(int)
        rows = np.repeat(np.arange(len(rows)), pieces)
        weights, counts = (weights / pieces)[rows], (counts / pieces)[rows]
        return cls(table.select(rows), y[rows], weights, np.arange(len(rows)), counts)

    def reweighted(self, factors: Array) -> Self:
        """Without the rows that then weigh 0."""
        kept = np.flatnonzero(weights := self.weights * factors)
        _, groups = np.unique(self.groups[kept], return_inverse=True)
        return type(self)(
            self.table.select(kept), self.y[kept], weights[kept], groups, self.counts[kept]
        )

    @property
    def has_few_rows(self) -> bool:
        return len(self.y) <= FEW_ROWS or not self.groups.any()

    def folds(self, count: int, random: np.random.Generator) -> list[Array]:
        """The rows in so many parts, or one for each group if those are fewer.

        Each part has a fair share of every range of y.
        """
        sizes = np.bincount(self.groups)
        means = np.bincount(self.groups, self.y.reshape(len(self.y), -1)[:, 0]) / sizes
        count = min(count, len(sizes))
        # Groups with neighbouring targets go to different parts, and which goes where is random.
        shuffled = random.permutation(len(sizes))
        by_target = shuffled[np.argsort(means[shuffled], kind="stable")]
        runs = np.tile(np.arange(count), (math.ceil(len(sizes) / count), 1))
        parts = np.empty(len(sizes), int)
        parts[by_target] = random.permuted(runs, axis=1).ravel()[: len(sizes)]
        parts = parts[self.groups]
        return [np.flatnonzero(parts == part) for part in range(count)]


def _recurs_by_chance(
    table: Table, y: Array, same_X: Array, same_y: Array, same_row: Array
) -> AnyArray:
    """Whether each row's X also comes with another y, and its y could easily recur.

    That shows in its coming with another X, or in its X's having the next value on y's scale. If X
    always decides y, rows recur by chance only where the columns allow few others.
    """
    _, distinct = np.unique(same_row, return_index=True)
    rows_by_X, rows_by_y = np.bincount(same_X[distinct]), np.bincount(same_y[distinct])
    if rows_by_X.max() == 1:
        return np.full(len(same_row), _has_most_combinations(table, len(distinct)))
    # The distinct rows are sorted by X and then by y. Halved, any two targets can be subtracted.
    halves = y[distinct].reshape(len(distinct), -1) / 2
    finest = abs(np.diff(np.unique(halves, axis=0), axis=0)).max(axis=1).min()
    is_step = abs(np.diff(halves, axis=0)).max(axis=1) / 1.5 < finest
    is_step &= np.diff(same_X[distinct]) == 0
    has_neighbour = np.append(is_step, False) | np.append(False, is_step)
    could_recur = (rows_by_y[same_y] > 1) | has_neighbour[same_row] | (len(rows_by_X) == 1)
    return (rows_by_X[same_X] > 1) & could_recur


def _has_most_combinations(table: Table, distinct_rows: int) -> bool:
    """Whether the columns are discrete, and allow so few rows that a new one is a known one."""
    combinations = 1
    for part in table:
        for column in part.T:
            values = len(np.unique(column))
            combinations *= values
            if combinations > 2 * distinct_rows or (part is table.numbers and values > FEW_VALUES):
                return False
    return True


def _linked(groups: Array, same_row: Array) -> Array:
    """The groups, numbered from 0. Those that hold copies of one row become one group."""
    _, groups = np.unique(groups, return_inverse=True)
    count = groups.max() + 1
    size = count + same_row.max() + 1
    links = coo_array((np.ones(len(groups)), (groups, count + same_row)), (size, size))
    _, linked = np.unique(
        connected_components(links, directed=False)[1][groups], return_inverse=True
    )
    # Rows that are equal by chance can link most of the table, which would leave no folds.
    largest = max(2 * np.bincount(groups).max(), len(groups) / 10)
    return linked if linked.any() and np.bincount(linked).max() <= largest else groups
