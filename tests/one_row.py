"""Networks and rows for `to_function` and the exported C, and what each should give."""

import numpy as np
from hypothesis import strategies as st

import fastbp
from fastbp import Embedding, Formula, Fourier, HashGrid

from . import blocks, exported, first_layers, strategies
from .helpers import ACTIVATIONS, DTYPES, TOLERANCES, assert_close
from .oracle import tensor

PERIODIC = Formula(lambda xp, row: [xp.sin(row.x[0]), xp.cos(row.x[0]) * row.x[1], 2], n_in=2)
LAST = Formula(lambda xp, row: [row.x[0] * row.a[0] * row.constants["nu"], row.a[1], -row.a[0]])
FIRST_LAYERS = [
    1,
    19,
    blocks.scaled(3),
    Fourier(2, 9, 0.5),
    first_layers.MIXED,
    HashGrid(1, levels=1, features=19, coarsest=4),
    HashGrid(3, levels=3, table_size=100, coarsest=2, finest=9, bounds=(-1, [1, 3, 7])),
    [PERIODIC, Embedding(5, 2)],
]
ODD_CONSTANTS = fastbp.Activation(
    lambda xp, z: xp.where(z < -1e300, np.nan, xp.minimum(abs(z) - -0.1, xp.inf) + 1e-300),
    name="*/ odd",
)


@st.composite
def networks(draw):
    """With any first layer, blocks, and widths on each side of a vector and of a panel."""
    n_out = draw(st.sampled_from([2, 3, 7, 17]))
    _, *hidden, last = draw(blocks.layers(1, n_out, most_hidden=2))
    # The derivatives of a LayerNorm over very few units cancel, and float32 loses their digits.
    rest = [*(5 + entry if entry in (3, 4) else entry for entry in hidden), last]
    layers = [draw(st.sampled_from(FIRST_LAYERS)), draw(strategies.around(16, 128, 272)), *rest]
    options = {"loss": draw(st.sampled_from(["squared_error", "cross_entropy"]))}
    if layers[-1] != n_out or draw(st.booleans()):
        options = {}
    if layers[-1] == n_out and not options and draw(st.booleans()):
        layers, options = [*layers, LAST], {"constants": {"nu": 0.5}}
    activation, dtype = draw(st.sampled_from(ACTIVATIONS)), draw(st.sampled_from(DTYPES))
    return blocks.network(layers, activation, backend="numpy", dtype=dtype, **options)


def unusual_networks():
    """Parts of networks, and blocks and activations that PyTorch's oracle does not know."""
    constant = fastbp.Activation(lambda xp, z: z * 0 + 1, lambda xp, z, a: 0, name="constant")
    options = {"backend": "numpy", "dtype": "float64"}
    fixed = [blocks.network([5, 4, 9], f, **options) for f in (ODD_CONSTANTS, constant)]
    return st.sampled_from(fixed) | exported.networks()


def rows_for(net, count=4):
    """None is at the end of a range, where a grid's derivative has two sides."""
    return first_layers.features(net.layers[0], count + 2)[2:].astype(net.dtype)


def by_pytorch(net, X):
    A, dA = blocks.BlockOracle(net).derivatives(tensor(X, requires_grad=True), 1)
    return A.detach().numpy().T, dA.detach().numpy().transpose(2, 0, 1)


def check(got, wanted, dtype):
    """Each is a pair of predictions and Jacobians."""
    for own, other in zip(got, wanted, strict=True):
        assert own.dtype == dtype
        assert_close(own, other, TOLERANCES[np.dtype(dtype).name])


def ensemble_of_classifiers():
    """It has a member that diverged, and rows that suit it."""
    X, y = blocks.rows(50, 3), np.arange(50) % 4
    layers = [fastbp.Scaled(X), 9, fastbp.Residual(5), 4]
    net = fastbp.Network(layers, "elu", "cross_entropy", seed=0, backend="numpy")
    ensemble = fastbp.Ensemble(net, 4)
    ensemble.fit(X, y, epochs=3, optimizer=[fastbp.SGD(1e30), *[fastbp.Adam(0.01)] * 3])
    assert ensemble.diverged == [True, False, False, False]
    return ensemble, X[:4]


def ensemble_of_unlike_graphs():
    """A constant column gives the last member's `Scaled` one more node."""
    y = blocks.rows(9, 3)
    lasts = [fastbp.Scaled(data) for data in (y, 2 * y, y * [1, 0, 1])]
    nets = [blocks.network([2, 6, last], "tanh", backend="numpy") for last in lasts]
    return fastbp.Ensemble(nets), blocks.rows(4, 2)


ENSEMBLES = [ensemble_of_classifiers, ensemble_of_unlike_graphs]


def of_ensemble(ensemble, X):
    kept = [m for m, lost in zip(ensemble.members, ensemble.diverged, strict=True) if not lost]
    return ensemble.predict(X), np.mean([member.jacobian(X) for member in kept], axis=0)


def refused_rows(hidden):
    """A network whose derivatives could hide a NaN, and rows that `predict` refuses."""
    net = blocks.network([[Embedding(3, 2), HashGrid(1, 2, coarsest=2, finest=4), 1], *hidden, 2])
    bad = [(0, 3), (0, -1), (0, 0.5), (0, 1e30), (1, 1.01), (1, -1e30)]
    bad += [(column, value) for column in range(3) for value in (np.nan, np.inf, -np.inf)]
    X = np.full((len(bad), 3), [1, 0.3, 0.3], np.float32)
    for row, (column, value) in zip(X, bad, strict=True):
        row[column] = value
    return net, X
