"""Embeddings, grids and Fourier features, rows that suit them, and their check against PyTorch."""

import numpy as np

import fastbp
from fastbp import Embedding, Fourier, HashGrid

from . import blocks
from .blocks import BlockOracle, rows, scaled
from .helpers import TOLERANCES, assert_close
from .oracle import tensor

SMALL_GRID = HashGrid(2, levels=4, table_size=64, coarsest=2, finest=30)
MIXED = [Embedding(7, 3), scaled(2), SMALL_GRID, Embedding(40, 20), 1, Fourier(2, 5, 0.5)]


def features(first, count, seed=0):
    """Rows that suit a first layer. The first two are at the ends of each range."""
    if isinstance(first, list):
        return np.hstack([features(part, count, seed + i) for i, part in enumerate(first)])
    X = np.random.default_rng(seed).random((count, blocks.columns(first)), np.float32)
    X[:2] = np.array([[0], [1]])[:count]
    if isinstance(first, Embedding):
        return np.minimum(np.floor(X * first.categories), first.categories - 1)
    return X


def check_against_oracle(net, X, y, terms, tolerance, **options):
    oracle = BlockOracle(net)
    got = net.gradients(X, y, l2=0.1, inputs=True, **options)
    wanted = oracle.gradients(X, lambda X: terms(oracle, X), l2=0.1)
    assert_close(got.loss, wanted.loss, tolerance)
    for name, slope in wanted.parameters.items():
        assert_close(got.parameters[name], slope, tolerance)
    assert_close(got.inputs, wanted.inputs, tolerance)
    assert_close(net.predict(X), oracle.predict(X), tolerance)


def check_first_layer(first, backend, dtype, count):
    net = blocks.network([first, 12, 3], "tanh", backend=backend, dtype=dtype)
    X, y = features(first, count), rows(count, 3)
    check_against_oracle(
        net, X, y, lambda o, X: (o.output(X) - tensor(y)).square().sum(1) / 2, TOLERANCES[dtype]
    )


OPTIMIZERS = {
    "descent": (fastbp.SGD(0.1), 0),
    "descent, l2": (fastbp.SGD(0.1), 0.01),
    "nesterov": (fastbp.SGD(fastbp.schedules.Cosine(0.05, 2), 0.9, nesterov=True), 0),
    "adam": (fastbp.Adam(0.01), 0),
    "adamw, l2": (fastbp.AdamW(0.01, weight_decay=0.1), 0.01),
    "clipped": (fastbp.Adam(0.01, clip_norm=0.1), 0.01),
}
