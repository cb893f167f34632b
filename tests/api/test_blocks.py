"""Networks with blocks, masks and whole-row losses, against PyTorch in float64."""

import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp
from fastbp import LayerNorm, Network, Residual, RowLoss, Scaled
from fastbp._architecture.blocks import Block

from .. import blocks
from ..blocks import BlockOracle, everything, rows, scaled
from ..helpers import TOLERANCES, assert_close, host
from ..oracle import F, tensor, torch

EVERY_BLOCK = [scaled(5), 12, Residual(20), LayerNorm(), Residual(3), 9, scaled(4)]


def q_learning(xp, row):
    return (xp.where(row.y[0] > 0, row.a[1], row.a[0]) - row.y[1]) ** 2


def mixed(xp, row):
    """It reads every table, and the length of y."""
    return row.x[-1] * row.a[0] + sum(xp.tanh(a * y) for a, y in zip(row.a, row.y, strict=True))


def gaussian(oracle, X, y):
    mean, log_variance = oracle.standardised(oracle.output(X)).chunk(2, dim=1)
    y = oracle.standardised(tensor(y))
    return F.gaussian_nll_loss(mean, y, log_variance.exp(), reduction="none", eps=0).sum(1)


def check(net, X, y, terms, tolerance, **options):
    """`terms` takes the oracle and X to each row's L."""
    oracle, weights = BlockOracle(net), np.arange(len(X)) % 3 + 0.5
    got = net.gradients(X, y, sample_weight=weights, l2=0.1, inputs=True, **options)
    wanted = oracle.gradients(X, lambda X: terms(oracle, X), weights, l2=0.1)
    assert list(got.parameters) == list(net.parameters)
    assert_close(got.loss, wanted.loss, tolerance)
    assert_close(everything(got), everything(wanted), tolerance)
    assert_close(got.inputs, wanted.inputs, tolerance)
    assert_close(net.predict(X), oracle.predict(X), tolerance)


def check_drawn(data, backend):
    n_in, m = data.draw(st.sampled_from([1, 3, 20])), data.draw(st.sampled_from([2, 70, 400]))
    n_out, dtype = data.draw(st.sampled_from([2, 4, 22])), data.draw(st.sampled_from([*TOLERANCES]))
    layers, f = data.draw(blocks.layers(n_in, n_out)), data.draw(st.sampled_from(["tanh", "silu"]))
    net, X, y = (
        blocks.network(layers, f, backend=backend, dtype=dtype),
        rows(m, n_in),
        rows(m, n_out, 1),
    )
    known, halves = y > -0.5, y[:, : n_out // 2]
    loss, targets, mask, terms = data.draw(
        st.sampled_from([
            (None, y, None, lambda o, X: o.errors(X, y).square().sum(1) / 2),
            (
                "absolute_error",
                np.where(known, y, np.nan),
                known,
                lambda o, X: (o.errors(X, y).abs() * tensor(known)).sum(1),
            ),
            ("gaussian", halves, None, lambda o, X: gaussian(o, X, halves)),
            (RowLoss(q_learning), y, None, lambda o, X: o.row_terms(q_learning, X, y, 0)),
            (RowLoss(mixed), y, None, lambda o, X: o.row_terms(mixed, X, y, 0)),
        ])
    )  # fmt: skip
    check(net, X, targets, terms, 10 * TOLERANCES[dtype], loss=loss, mask=mask)


@settings(max_examples=20)
@given(data=st.data())
def test_drawn_networks(backend, data):
    check_drawn(data, backend)


@pytest.mark.usefixtures("guards")
@settings(max_examples=20)
@given(data=st.data())
def test_drawn_networks_against_guard_pages(data):
    check_drawn(data, "numba")


@pytest.mark.parametrize("function", [q_learning, mixed])
def test_every_block_on_every_route(every_route, function):
    net, X, y = (
        blocks.network(EVERY_BLOCK, "tanh", RowLoss(function), backend=every_route),
        rows(40, 5),
        rows(40, 4),
    )
    check(net, X, y, lambda oracle, X: oracle.row_terms(function, X, y, 0), 1e-5)


def test_a_row_loss_behind_softmax(backend):
    def policy(xp, row):
        return -row.y[0] * xp.log(row.a[2]) + 0.1 * sum(a * xp.log(a) for a in row.a)

    net = blocks.network([3, 8, 12], "tanh", RowLoss(policy), output="softmax", backend=backend)
    X, y = rows(50, 3), rows(50, 1)
    check(net, X, y, lambda oracle, X: oracle.row_terms(policy, X, y, 0), 1e-5)


@pytest.mark.parametrize("loss", ["masked", "gaussian", "row"])
def test_training_follows_pytorch(every_route, loss):
    X, y, known = rows(64, 5), rows(64, 4, 1), rows(64, 4, 2) > 0
    net = blocks.network(EVERY_BLOCK, "tanh", backend=every_route)
    oracle, adam = BlockOracle(net), fastbp.AdamW(0.01, weight_decay=0.5)
    options, terms = {
        "masked": (
            {"y": np.where(known, y, np.nan), "mask": known},
            lambda X, at: (oracle.errors(X, y[at]).square() * tensor(known[at])).sum(1) / 2,
        ),
        "gaussian": (
            {"y": y[:, :2], "loss": "gaussian"},
            lambda X, at: gaussian(oracle, X, y[at, :2]),
        ),
        "row": (
            {"loss": RowLoss(lambda xp, row: row.a[3] ** 2)},
            lambda X, at: oracle.output(X)[:, 3] ** 2,
        ),
    }[loss]
    net.fit(X, epochs=1, batch_size=32, shuffle=False, optimizer=adam, **options)
    groups = [
        {"params": [p], "weight_decay": 0.5 * ("weights" in name)}
        for name, p in oracle.parameters.items()
    ]
    optimizer = torch.optim.AdamW(groups, 0.01)
    for at in (slice(32), slice(32, 64)):
        optimizer.zero_grad()
        terms(tensor(X[at]), at).mean().backward()
        optimizer.step()
    assert_close(net.predict(X), oracle.predict(X), 1e-4)


def test_dropout_in_a_residual_block_is_the_same_everywhere(every_route):
    nets = [blocks.network(EVERY_BLOCK, "tanh", backend=name) for name in (every_route, "numpy")]
    plain, X, y = nets[1].to("numpy"), rows(50, 5), rows(50, 4)
    for net, rates in zip([*nets, plain], [[0, 0.5, 0, 0]] * 2 + [0], strict=True):
        net.fit(X, y, epochs=1, optimizer=fastbp.SGD(0.1), dropout=rates)
    assert_close(everything(nets[0]), everything(nets[1]), 1e-5)
    assert abs(everything(nets[1]) - everything(plain)).max() > 1e-3


def test_blocks_and_row_losses_survive_files_and_pickles(backend, tmp_path):
    loss = RowLoss(lambda xp, row: mixed(xp, row), "mixed")
    net, X, y = (
        Network(EVERY_BLOCK, "gelu", loss, backend=backend, seed=0),
        rows(50, 5),
        rows(50, 4),
    )
    net.frozen = 1
    net.fit(X, y, epochs=1)
    net.save(tmp_path / "net")
    copies = [
        fastbp.load(tmp_path / "net", backend, formulas=[RowLoss(mixed)]),
        pickle.loads(pickle.dumps(net)).to(backend),
    ]
    for each in (net, *copies):
        each.fit(X, y, epochs=1)
        assert (each.layers, each.frozen) == (EVERY_BLOCK, 1)
        assert np.array_equal(everything(each), everything(net))
    with pytest.raises(ValueError, match="needs the custom loss 'mixed': the one given has other"):
        fastbp.load(
            tmp_path / "net", formulas=[RowLoss(lambda xp, row: 2 * mixed(xp, row), "mixed")]
        )


def test_scaled_takes_the_moments_of_any_container(tmp_path):
    data = 1e9 + rows(300_000, 3).astype(np.float64) * [1, 0, 50]
    data[::7, 0] = np.nan
    np.save(tmp_path / "data.npy", data)
    for block in (Scaled(data), Scaled(np.load(tmp_path / "data.npy", mmap_mode="r"))):
        np.testing.assert_allclose(block.mean, np.nanmean(data, axis=0), rtol=1e-12)
        np.testing.assert_allclose(block.spread, np.nanstd(data, axis=0) + np.eye(3)[1], rtol=1e-6)
    assert len(pickle.dumps(block)) < 300
    assert Scaled([0.1] * 7).spread == (1,)


def test_scaled_remembers_a_frames_columns():
    frame = pytest.importorskip("pandas").DataFrame(rows(50, 3) * [1, 10, 100], columns=[*"abc"])
    net = Network([Scaled(frame), 8, 1])
    assert np.array_equal(net.predict(frame[[*"cab"]]), net.predict(frame))


def test_scaled_in_a_list_remembers_them_too(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(rows(50, 3) * [1, 10, 100], columns=[*"abc"])
    turned, last_two = frame[[*"bca"]], Scaled(frame[[*"bc"]])
    net = Network([[Scaled(frame[["a"]]), last_two], 8, 1], backend="numpy")
    assert np.array_equal(net.predict(turned), net.predict(frame.to_numpy()))

    Network([[1, last_two], 8, 1]).save(tmp_path / "partly named")
    net = fastbp.load(tmp_path / "partly named", "numpy")
    for call in (net.predict, lambda X: net.fit(X, frame.a)):
        with pytest.raises(ValueError, match=r"must have 'b' as column 1, .* got it as column 0"):
            call(turned)
    for unnamed in (frame.to_numpy(), pandas.DataFrame(frame.to_numpy())):
        net.fit(unnamed, frame.a, epochs=1)
    net.fit(frame, frame.a, epochs=1)
    assert np.array_equal(net.predict(turned), net.predict(frame.to_numpy()))


def test_scaled_learns_raw_units_with_error_bars():
    X, noise = rows(4000, 2) * [1e4, 1e-3] + [1e5, 0], rows(4000, 1, 1)[:, 0]
    y = 1e6 + X[:, 0] + 1e7 * X[:, 1] + 1000 * noise
    net = Network([Scaled(X), 16, Scaled(y)], loss="gaussian", seed=0)
    net.fit(X, y, epochs=60, optimizer=fastbp.Adam(fastbp.schedules.Cosine(0.01, 60)))
    mean, log_variance = host(net.predict(X)).T
    assert np.std(mean - y) < 1100
    assert 900 < np.exp(log_variance / 2).mean() < 1100


def test_a_sine_network_starts_as_siren():
    first, hidden, _ = map(host, Network([2, 300, 300, 1], "sin", seed=0).weights)
    assert_close(
        [abs(first).max(), 100 * abs(hidden).max()], [30 / 2, 100 * (6 / 300) ** 0.5], 0.01
    )


def test_parameters_are_views_of_all_that_learns(backend):
    net = Network([Scaled(rows(9, 2)), Residual(3), 1], backend=backend)
    dense = [f"{kind}.{i}" for kind in ("weights", "biases") for i in range(3)]
    assert list(net.parameters) == [*dense, "layers.1.gain", "layers.1.bias"]
    net.parameters["biases.2"] = [5]
    net.parameters["weights.2"][...] = 0
    assert (host(net.predict(rows(3, 2))) == 5).all()


def test_gradients_of_blocks_add_and_step(backend):
    net, X, y = blocks.network(EVERY_BLOCK, backend=backend), rows(30, 5), rows(30, 4)
    g, before = net.gradients(X, y), everything(net)
    net.step(g + 2 * pickle.loads(pickle.dumps(g)), fastbp.SGD(0.1))
    assert_close(before - everything(net), 0.3 * everything(g), 1e-5)


def test_a_mask_in_chunks_and_validation():
    X, known = rows(300, 3), rows(300, 2, 1) > 0
    y = np.where(known, X[:, :2] > 0, np.nan)
    whole, chunked = (Network([3, 8, 2], loss="logistic", seed=0) for _ in range(2))
    history = whole.fit(X, y, mask=known, shuffle=False, validation=(X, y, None, known))
    chunked.fit(
        [(X[at], y[at], None, known[at]) for at in (slice(99), slice(99, 300))], shuffle=False
    )
    assert_close(everything(chunked), everything(whole), 1e-6)
    assert_close(history.validation_loss[-1], whole.gradients(X, y, mask=known).loss, 1e-6)


def test_a_mask_follows_the_columns_of_y():
    pandas, X = pytest.importorskip("pandas"), rows(50, 2)
    y = pandas.DataFrame(np.where(X > 0, X, np.nan), columns=["p", "q"])
    net = Network([2, 2])
    net.fit(X, y, mask=y.notna(), epochs=1)
    wanted, swapped = net.gradients(X, y, mask=y.notna()).loss, y[["q", "p"]]
    for mask in (swapped.notna(), swapped.notna().to_numpy(), y.notna()):
        assert net.gradients(X, swapped, mask=mask).loss == wanted


X, Y = rows(6, 3), rows(6, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Network([LayerNorm(), 3, 1]), r"LayerNorm\(\) must be a hidden .* layers\[0\]"),
        (lambda: Network([3, 4, Residual(2)]), r"Residual\(hidden=2\) must be .* layers\[2\]"),
        (lambda: Network([3, Scaled(X), 1]), r"Scaled.* must be a first or last .* layers\[1\]"),
        (lambda: Network([3, Scaled(Y)], loss="logistic"), "needs the identity or exp as output"),
        (lambda: Network([3, 3], loss="gaussian"), "an even number of outputs, got 3"),
        (lambda: Scaled([[1, np.inf]]), "finite numbers, got inf to inf in column 1"),
        (lambda: Scaled([[np.nan, 1]]), "only NaN in column 0"),
        (lambda: Network([3, 2]).gradients(X, Y, mask=X > 0), r"mask must have shape \(6, 2\)"),
        (lambda: Network([3, 2]).gradients(X, Y, mask=Y), "mask must hold True and False"),
        (
            lambda: Network([3, 2]).fit(X, Y * np.nan, mask=np.eye(6, 2, -3)),
            "y must be finite .* row 3",
        ),
        (lambda: Network([3, 2], loss="cross_entropy").fit(X, Y > 0, mask=Y > 0), "mask needs"),
        (lambda: Network([3, 2], loss=RowLoss(mixed)).fit(X, Y, mask=Y > 0), "mask needs"),
        (
            lambda: Network([3, 2]).gradients(X, Y > 0, loss="logistic"),
            "needs the output 'sigmoid'",
        ),
        (lambda: Network([3, LayerNorm, 2]), "got the class LayerNorm: call it"),
        (lambda: Network([3, 2], loss=q_learning), "wrap it in Loss or RowLoss"),
        (lambda: Network([3, 2]).gradients(X), "y must be given"),
        (lambda: Network([3, 1], loss=RowLoss(q_learning)), "index 1 is out of range for row.a"),
        (lambda: Network([3, 2], loss=RowLoss(q_learning)).fit(X, Y[:, 0]), r"reads row.y\[1\]"),
        (lambda: Network([3, 2], loss=RowLoss(q_learning)).fit(X), r"reads row.y\[1\]"),
        (lambda: Network([3, 2], loss=RowLoss(lambda xp, row: row.a[row.y[0]])), "write xp.where"),
        (lambda: Network([3, 2], loss=RowLoss(lambda xp, row: row.a[:])), "must give one number"),
        (lambda: Network([3, 2], loss=RowLoss(lambda xp, row: row.a - row.y)), "write a loop"),
        (lambda: Network([3, 2], loss=RowLoss(lambda xp, row: row.x[0])), "must depend on row.a"),
    ],
)
def test_what_makes_no_sense_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_scaled_refuses_what_float32_would_blur():
    seconds = 1.7e9 + 100 * X.astype(np.float64)
    for data in (seconds, 1e60 * seconds, 1e-60 * seconds):
        with pytest.raises(ValueError, match=r"float32 cannot tell apart .* column 0"):
            Network([Scaled(data), 1])
        assert Network([Scaled(data), 1], dtype="float64").predict(data).std() > 0.01
    exact = np.float32(1e7 + (3 * X).round())
    assert Network([Scaled(exact), 1], seed=0).predict(exact).std() > 0.01


def test_a_target_that_is_only_compared_must_be_finite(every_route):
    loss = RowLoss(lambda xp, row: xp.where(row.y[0] > 0, row.a[0], row.a[1]))
    with pytest.raises(ValueError, match="y must be finite"):
        Network([3, 2], loss=loss, backend=every_route).gradients(X, Y * np.nan)


def test_the_divergence_error_names_scaled():
    with pytest.raises(FloatingPointError, match=r"Scaled\(X\)"):
        Network([3, 8, 2], seed=0).fit(1e9 * X, Y, optimizer=fastbp.SGD(1))
    own = fastbp.Loss(lambda xp, a, y: (a - y) ** 2)
    with pytest.raises(FloatingPointError, match=r"give y in larger units.* spread is .*e\+1"):
        Network([3, 8, Scaled(1e12 * Y)], loss=own, seed=0).fit(X, 1e12 * Y, optimizer=fastbp.SGD())


@dataclasses.dataclass(frozen=True)
class Gate(Block):
    """The block that docs/architecture.md shows."""

    def build(self, layer, A):
        return layer.apply(lambda xp, a, z: a / (1 + xp.exp(-z)), A, layer.linear(A, 1))


@pytest.mark.parametrize("width", [3, 20])
def test_a_new_block_needs_only_its_forward_pass(every_route, width):
    net, X, y = (
        blocks.network([width, Gate(), 2], backend=every_route),
        rows(30, width),
        rows(30, 2),
    )
    W0, W1, b0, b1 = (oracle := BlockOracle(net)).parameters.values()

    def terms(X):
        A = F.linear(X * F.linear(X, W0, b0).sigmoid(), W1, b1)
        return (A - tensor(y)).square().sum(1) / 2

    assert_close(everything(net.gradients(X, y)), everything(oracle.gradients(X, terms)), 1e-5)
