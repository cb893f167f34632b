"""`CrossEntropy(smoothing=)`, against PyTorch's label smoothing."""

import numpy as np
import pytest

import fastbp
from fastbp import CrossEntropy

from .. import blocks
from ..blocks import BlockOracle, everything, rows
from ..helpers import assert_close
from ..oracle import F, tensor, torch

X, LABELS = rows(30, 4), np.arange(30) % 5 % 3


@pytest.mark.parametrize("y", [LABELS, np.random.default_rng(0).dirichlet([1, 2, 3], 30)])
def test_against_pytorch(backend, y):
    net = blocks.network([4, 6, 3], "tanh", CrossEntropy(smoothing=0.2), backend=backend)
    oracle, class_weight = BlockOracle(net), np.array([1, 3, 0.5])

    def terms(X):
        targets = torch.tensor(y) if y.ndim == 1 else tensor(y)
        return F.cross_entropy(oracle.logits(X), targets, reduction="none", label_smoothing=0.2)

    got = net.gradients(X, y, class_weight=class_weight)
    wanted = oracle.gradients(X, terms, class_weight[y] if y.ndim == 1 else y @ class_weight)
    assert_close(got.loss, wanted.loss, 1e-5)
    assert_close(everything(got), everything(wanted), 1e-5)


def test_a_file_keeps_the_smoothing(tmp_path):
    net = fastbp.Network([4, 3], loss=CrossEntropy(0.1), backend="numpy")
    net.fit(X, LABELS, epochs=1, validation=0.2, metric="accuracy", checkpoint=tmp_path / "net")
    assert fastbp.load(tmp_path / "net").loss == CrossEntropy(0.1)


@pytest.mark.parametrize("smoothing", [-0.1, 1.1, np.nan])
def test_a_smoothing_beyond_0_to_1_is_refused(smoothing):
    with pytest.raises(ValueError, match="smoothing must be"):
        CrossEntropy(smoothing)
