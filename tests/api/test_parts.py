"""Networks that come apart: slices, frozen layers, logits and traces."""

import re

import numpy as np
import pytest

import fastbp
from fastbp import LayerNorm, Network, Residual, Scaled

from ..helpers import assert_close, flat, host

random = np.random.default_rng(0)
X, y = random.standard_normal((60, 5), np.float32), random.integers(3, size=60)


def network(backend="numpy"):
    layers = [Scaled(X), 12, Residual(7), LayerNorm(), 9, 3]
    return Network(layers, ["tanh", "gelu", "silu"], "cross_entropy", backend=backend, seed=0)


@pytest.mark.parametrize("cut", [1, 2, 3, 4, -1])
def test_the_parts_make_the_whole(backend, cut, tmp_path):
    net = network(backend)
    net[:cut].save(tmp_path / "body")
    body, head = fastbp.load(tmp_path / "body", backend), net[cut:]
    assert_close(codes := body.predict(X), net.trace(X).A[cut - 1], 1e-6)
    assert_close(head.predict(codes), net.predict(X), 1e-6)
    assert_close(head.gradients(codes, y).weights[-1], net.gradients(X, y).weights[-1], 1e-5)


def test_a_part_is_a_copy_with_its_own_description():
    net = network()
    part, before = net[1:4], flat(net.weights)
    assert (part.layers, part.activation, part.output) == (
        [12, Residual(7), LayerNorm(), 9],
        ["gelu"],
        "silu",
    )
    assert (part.loss, net[2:].loss, net[2:].output) == (
        "squared_error",
        "cross_entropy",
        "softmax",
    )
    part.weights[0][...] = 0
    assert np.array_equal(flat(net.weights), before)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (slice(6), "index 6 is out of range for the 5 layers"),
        (slice(-6, None), "index -6 is out of range"),
        (slice(2, 2), "must have a layer"),
        (slice(0, 4, 2), "step 1"),
        (2, "takes a slice"),
    ],
)
def test_a_bad_slice(index, message):
    with pytest.raises((TypeError, ValueError), match=message):
        network()[index]


TRAINERS = {
    "fit": lambda net, optimizer: net.fit(
        X, y, epochs=2, batch_size=25, optimizer=optimizer, l2=0.1
    ),
    "step": lambda net, optimizer: net.step(network().gradients(X, y), optimizer),
    "lbfgs": lambda net, optimizer: net.fit(X, y, epochs=3, optimizer=fastbp.LBFGS(), l2=0.1),
}


@pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
def test_frozen_layers_do_not_move_by_a_bit(every_route, train):
    net, optimizer = network(every_route), fastbp.AdamW(0.01, clip_norm=1)
    train(net, optimizer)  # The optimizer now has momentum for every layer.
    for frozen in (2, 0):
        net.frozen, below, above = frozen, net[:2], net[2:]
        train(net, optimizer)
        for before, after, moves in ((below, net[:2], not frozen), (above, net[2:], True)):
            for name, array in before.parameters.items():
                assert (host(array) != host(after.parameters[name])).any() == moves


def test_training_above_frozen_layers_is_training_on_their_output(backend):
    net = network(backend)
    head, codes, net.frozen = net[2:], net[:2].predict(X), 2
    g = net.gradients(X, y, l2=0.1)
    assert not flat(g.weights[:3], g.biases[:3]).any()
    assert_close(flat(g.weights[3:]), flat(head.gradients(codes, y, l2=0.1).weights), 1e-5)
    for each, rows in ((net, X), (head, codes)):
        each.fit(rows, y, epochs=2, batch_size=16, shuffle=False)
    assert_close(net.predict(X), head.predict(codes), 1e-5)


def test_a_callback_can_thaw_layers():
    at_once, in_turn = network(), network()
    at_once.frozen = in_turn.frozen = 4
    at_once.fit(
        X, y, epochs=4, callback=lambda h: setattr(at_once, "frozen", 4 * (len(h.loss) < 2))
    )
    for in_turn.frozen in (4, 0):
        in_turn.fit(X, y, epochs=2)
    assert np.array_equal(flat(at_once.weights), flat(in_turn.weights))


def test_frozen_is_checked():
    net = network()
    with pytest.raises(ValueError, match="frozen must be at most 5"):
        net.frozen = 6
    net.frozen = 5
    with pytest.raises(ValueError, match="every layer is frozen"):
        net.fit(X, y)


def test_logits_and_a_trace_with_no_targets(every_route):
    net = network(every_route)
    trace, logits = net.trace(X), net.predict(X, logits=True)
    assert trace.D is None
    assert_close(logits, trace.Z[-1], 1e-5)
    assert_close(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), net.predict(X), 1e-5)
    assert repr(trace) == "Trace(Z and A of 60 rows, for layers of 12, 12, 12, 9 and 3 units)"


def test_a_network_takes_the_single_operations_as_its_backend():
    net = Network([2, 2], backend=fastbp.get_backend("numba", threads=1))
    assert (net.backend, net._backend.threads) == ("numba", 1)
    assert net.to(fastbp.get_backend("numpy")).backend == "numpy"


def test_transposed_weights_are_blamed():
    with pytest.raises(ValueError, match=r"weights .* \(n_out, n_in\).* transposes"):
        Network.from_arrays([np.ones((5, 4)), np.ones((4, 2))], [np.ones(4), np.ones(2)])


def test_the_source_shows_what_a_call_runs(every_route):
    net = Network([5, 9, 3], "tanh", backend=every_route)
    assert "apply     v2[9] = tanh(v1)" in net.source("predict")
    assert "backward" not in net.source("predict").partition("# On")[0]
    assert "result    dX" in net.source(inputs=True)
    assert "places" in net.source("fit", dropout=0.5).partition("# On")[0]


def test_the_source_leads_to_the_machine_code():
    net = Network([5, 9, 3], backend="numba")
    assert "sqrt" in net.source("fit").partition("finish")[2]
    assert "sqrt" not in net.source("fit", optimizer=fastbp.SGD())
    kernel = re.search(r"\n +0  (\w+)", net.source())[1]
    assert re.search(rf"{kernel}_\w+:", net.source(step=0))
    with pytest.raises(ValueError, match="step must be below"):
        net.source(step=999)


@pytest.mark.parametrize(
    ("output", "loss"), [("sin", "squared_error"), ("softmax", "cross_entropy")]
)
def test_a_later_part_gives_up_a_loss_on_the_inputs(output, loss):
    slope = fastbp.RowLoss(lambda xp, row: row.da[0, 4] ** 2)
    net = Network([5, 2, 3], "tanh", slope, output=output, backend="numpy", seed=0)
    assert_close(net[1:].predict(net[:1].predict(X)), net.predict(X), 1e-6)
    assert (net[1:].loss, net[:].loss) == (loss, slope)
    value = fastbp.RowLoss(lambda xp, row: row.a[0] * row.y[0])
    assert Network([5, 2, 3], loss=value, backend="numpy")[1:].loss == value


@pytest.mark.parametrize("optimizer", [fastbp.AdamW(0.01), fastbp.LBFGS(), fastbp.BFGS()])
def test_parameters_are_frozen_by_name(backend, optimizer, tmp_path):
    rows = np.column_stack([np.arange(30) % 4, np.linspace(0, 1, 30)])
    layers, names = [[fastbp.Embedding(4, 2), 1], 5, 4, 1], ["layers.0.0.table", "weights.1"]
    net = fastbp.Network(layers, "tanh", seed=0, backend=backend)
    wanted = net.gradients(rows, rows[:, 1]).parameters
    net.frozen = names[::-1]
    for name, gradient in net.gradients(rows, rows[:, 1]).parameters.items():
        assert_close(gradient, host(wanted[name]) * (name not in names), 1e-5)

    before = {name: host(array).copy() for name, array in net.parameters.items()}
    for epochs in (1, 3):
        net.fit(
            rows,
            rows[:, 1],
            epochs=epochs,
            l2=0.1,
            optimizer=optimizer,
            checkpoint=tmp_path / "run",
        )
    for each in (fastbp.load(tmp_path / "run"), *fastbp.Ensemble(net, 1).members):
        kept = [
            name for name in before if np.array_equal(host(each.parameters[name]), before[name])
        ]
        assert each.frozen == names
        assert {name for name in kept if "biases" not in name} == set(names)
    assert (net[1:].frozen, net[2:].frozen) == (["weights.0"], 0)
    with pytest.raises(ValueError, match=r"each name in frozen must be one of .* got 'weight'"):
        net.frozen = ["weight"]
