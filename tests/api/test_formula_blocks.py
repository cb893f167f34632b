"""Formula blocks, constants and `evaluate` in training, files, slices and ensembles."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

import fastbp
from fastbp import Ensemble, Formula, HashGrid, Network, RowLoss

from ..blocks import everything, rows, scaled
from ..helpers import HEADS, Case, assert_close

X, Y = rows(40, 2), rows(40, 1, 1)


def formulas():
    """They are new each time, and all have a lambda's name."""
    return [
        Formula(lambda xp, row: [xp.sin(row.constants["k"] * row.x[0]), row.x[0]], n_in=1),
        Formula(lambda xp, row: [row.a[0] * row.a[1], *row.a]),
        Formula(lambda xp, row: [row.x[1] * row.a[0] + row.constants["shift"]]),
    ]


def network(given=None, k=2.0, **options):
    first, hidden, last = given or formulas()
    grid = HashGrid(1, levels=2, coarsest=2, finest=5, bounds=(-6, 6))
    layers, constants = [[first, grid], 6, hidden, 5, 1, last], {"k": k, "shift": 0.5}
    return Network(layers, "tanh", constants=constants, seed=0, **{"backend": "numpy"} | options)


@pytest.mark.parametrize("optimizer", [fastbp.BFGS(), fastbp.AdamW(0.05, weight_decay=0.5)])
def test_constants_learn_and_are_never_penalised(backend, optimizer):
    line = Formula(lambda xp, row: [row.constants["a"] * row.x[0] + row.constants["b"]])
    net = Network([2, line], constants={"a": 0, "b": 0}, backend=backend)
    batch_size = None if isinstance(optimizer, fastbp.BFGS) else 2
    net.fit(X, 3 * X[:, 0] - 1, optimizer=optimizer, l2=1, epochs=10, batch_size=batch_size)
    assert_close([float(value) for value in net.parameters.values()], [3, -1], 0.01)


def test_a_constant_is_read_set_and_frozen_by_name(backend):
    net = network(backend=backend)
    net.parameters["constants.k"] = 1.25
    with pytest.raises(ValueError, match=r"constants\.k must be finite"):
        net.parameters["constants.k"] = np.nan
    net.frozen = ["constants.k"]
    net.step(copy.deepcopy(net.gradients(X, Y)) * 2, fastbp.SGD(0.1))
    assert float(net.parameters["constants.k"]) == 1.25
    assert float(net.parameters["constants.shift"]) != 0.5
    assert "constants={'k': 2.0, 'shift': 0.5}" in repr(net)
    assert network(k=net.parameters["constants.k"]).parameters["constants.k"] == 1.25


def test_the_dense_layer_before_a_last_formula_has_no_activation_and_no_dropout():
    net = network()
    assert net.activation == ["tanh", "tanh"]
    net.fit(X, Y, dropout=[0.1, 0.2], epochs=1)
    with pytest.raises(ValueError, match="each of the 2 hidden layers"):
        Network(net.layers, ["tanh"] * 3, constants={"k": 1, "shift": 0})


def test_files_pickles_and_checkpoints_carry_on(tmp_path):
    net, path = network(), tmp_path / "net.safetensors"
    net.fit(X, Y, epochs=1, checkpoint=path)
    copies = [
        fastbp.load(path, "numpy", formulas=formulas()[::-1]),
        pickle.loads(pickle.dumps(net)),
    ]
    for each in (net, *copies):
        each.fit(X, Y, epochs=1)
    (resumed := network()).fit(X, Y, epochs=2, checkpoint=path)
    for each in (*copies, resumed):
        assert np.array_equal(everything(each), everything(net))
        each.assign(net)


def test_a_file_asks_for_its_formulas(tmp_path):
    network().save(path := tmp_path / "net.safetensors")
    with pytest.raises(ValueError, match="needs the custom Formula '<lambda>': pass it"):
        fastbp.load(path)
    other = Formula(lambda xp, row: [row.x[1] * row.a[0] - row.constants["shift"]])
    with pytest.raises(ValueError, match="the one given has other values"):
        fastbp.load(path, formulas=[*formulas()[:2], other])
    with pytest.raises(ValueError, match="source must have the layers"):
        network().assign(network([*formulas()[:2], other]))
    with pytest.raises(ValueError, match="must have the same formulas"):
        Ensemble([network(), network([*formulas()[:2], other])])


def test_members_may_start_from_other_constants(backend, tmp_path):
    given = formulas()
    alone = [network(given, k, backend=backend) for k in (1, 3)]
    Ensemble(alone).save(path := tmp_path / "ensemble.safetensors")
    (ensemble := fastbp.load(path, backend, formulas=given)).fit(X, Y, epochs=2)
    for member, net in zip(ensemble.members, alone, strict=True):
        net.fit(X, Y, epochs=2)
        assert_close(everything(member), everything(net), 1e-5)


@pytest.mark.parametrize("stop", range(1, 6))
def test_a_slice_gives_what_the_whole_has_at_that_layer(stop):
    net = network()
    net.parameters["constants.k"] = 0.7
    for part in (net[:stop], pickle.loads(pickle.dumps(net[:stop]))):
        assert_close(part.predict(X), net.trace(X).A[stop - 1], 1e-6)


def test_a_later_slice_cannot_read_the_input():
    net = network()
    assert_close(net[1:4].predict(net[:1].predict(X)), net[:4].predict(X), 1e-6)
    with pytest.raises(ValueError, match=r"reads row\.x, so a slice that has it must start at 0"):
        net[1:]


def test_a_formula_may_read_a_sparse_input(backend):
    last = Formula(lambda xp, row: [row.x[1] * row.a[0]])
    net, sparse = Network([2, 4, 1, last], backend=backend), scipy.sparse.csr_array(X * (X > 0))
    assert_close(net.evaluate(sparse, Y), net.evaluate(X * (X > 0), Y), 1e-6)
    assert_close(net[:2].evaluate(sparse, Y), net[:2].evaluate(X * (X > 0), Y), 1e-6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Formula(lambda xp, row: [row.x[0]]), 1], "as a first layer needs n_in"),
        ([Formula(lambda xp, row: [row.a[0]], 2), 1], r"no row\.a here, only row\.x"),
        ([2, 3, Formula(lambda xp, row: [row.a[0]], 3)], "n_in=3, but X has 2"),
        ([2, 3, Formula(lambda xp, row: [row.x[0]])], r"must depend on row\.a"),
        ([2, 3, Formula(lambda xp, row: [row.a[3]])], "index 3 is out of range"),
        ([2, 3, Formula(lambda xp, row: [row.a[:2]])], "must give a flat list"),
        ([2, Formula(lambda xp, row: [row.a[0] * row.constants["nu"]])], "constants are none"),
        ([2, scaled(1), Formula(lambda xp, row: row.a)], "must be a first or last layer"),
    ],
)
def test_a_formula_that_makes_no_sense_is_refused(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Network(layers)


def test_what_no_network_could_take_is_refused_at_once():
    with pytest.raises(ValueError, match=r"no row\.y here"):
        Formula(lambda xp, row: [row.y[0]])
    with pytest.raises(TypeError, match="must give a flat list"):
        Formula(lambda xp, row: row.a[0])


@pytest.mark.parametrize("given", [["nu"], {"a b": 1}, {1: 1}, {"a": "1"}, {"a": [1]}, {"a": 1e40}])
def test_bad_constants_are_refused(given):
    with pytest.raises((TypeError, ValueError), match=r"constants.* must"):
        Network([2, 1], constants=given)


@pytest.mark.parametrize(("loss", "output"), HEADS[-6:])
def test_evaluate_gives_each_rows_own_loss(backend, loss, output):
    case = Case(loss=loss, output=output, rows=9)
    (X, y), reference = case.data(), case.reference()
    wanted = [reference.gradients(X[i : i + 1], y[i : i + 1]).loss for i in range(len(X))]
    assert_close(case.network(backend).evaluate(X, y), wanted, 1e-5)


def test_evaluate_gives_signed_residuals_of_many_rows_and_names_a_bad_one(backend):
    net, X = Network([2, 4, 1], "tanh", backend=backend), rows(5000, 2)
    residual = RowLoss(lambda xp, row: row.da[0, 1] - row.x[0])
    assert_close(net.evaluate(X, loss=residual), net.jacobian(X)[:, 0, 1] - X[:, 0], 1e-5)
    X[4000, 1] = np.nan
    with pytest.raises(ValueError, match=r"X must be finite .* row 4000"):
        net.evaluate(X, loss=residual)
