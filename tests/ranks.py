"""What each rank runs for `test_mpi`: `python -m tests.ranks SCENARIO FOLDER`."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI

import fastbp

from .emulator import emulated_gpu
from .helpers import Case, assert_close, assert_same_gradients, parameters
from .on_disk import Recorded

COMM = MPI.COMM_WORLD
CASE = Case(loss="cross_entropy", rows=500)
ALL, WEIGHTS = CASE.data(), CASE.sample_weight()
MINE = slice(*{2: [0, 130, 500], 3: [0, 430, 430, 500]}[COMM.size][COMM.rank :][:2])
X, Y = (array[MINE] for array in ALL)
IS_LAST = COMM.rank == COMM.size - 1


def network(backend="numba"):
    """Only the first rank's weights are the case's."""
    return CASE._replace(seed=COMM.rank).network(backend, "float64")


def assert_identical(value):
    assert len(set(COMM.allgather(pickle.dumps(value)))) == 1


def check_against_one_process(backend):
    options = {"l2": 0.1, "class_weight": "balanced"}
    ours, alone = network(backend), CASE.reference()
    got = ours.gradients(X, Y, sample_weight=1e9 * WEIGHTS[MINE], inputs=True, comm=COMM, **options)
    wanted = alone.gradients(*ALL, sample_weight=1e9 * WEIGHTS, inputs=True, **options)
    assert_same_gradients(got, wanted, 1e-12)
    assert_close(got.inputs, wanted.inputs[MINE], 1e-12)

    for own in (
        {"optimizer": fastbp.AdamW(0.01, clip_norm=0.2), "dropout": 0.2},
        {"optimizer": fastbp.LBFGS()},
        {"optimizer": fastbp.BFGS()},
    ):
        ours, alone, settings = (
            network(backend),
            CASE.reference(),
            {"epochs": 4, "batch_size": None} | options | own,
        )
        got = ours.fit(X, Y, sample_weight=WEIGHTS[MINE], validation=(X, Y), comm=COMM, **settings)
        wanted = alone.fit(*ALL, sample_weight=WEIGHTS, validation=ALL, **settings)
        assert_close(parameters(ours), parameters(alone), 1e-10)
        assert_close(got.loss + got.validation_loss, wanted.loss + wanted.validation_loss, 1e-10)
    return ours


def check_blocks_and_derivatives():
    laplace = fastbp.RowLoss(lambda xp, row: (row.laplacian[0] - row.da[1, 0]) ** 2)
    layers, known = [fastbp.Scaled(ALL[0]), 6, fastbp.Residual(4), 5], ALL[0] > 0
    for mine, whole in [
        ({"loss": laplace}, {"loss": laplace}),
        ({"y": X, "mask": known[MINE]}, {"y": ALL[0], "mask": known}),
    ]:
        ours, alone = (fastbp.Network(layers, "tanh", seed=0, dtype="float64") for _ in range(2))
        got, wanted = ours.gradients(X, comm=COMM, **mine), alone.gradients(ALL[0], **whole)
        assert_same_gradients(got, wanted, 1e-12)
        ours.fit(X, epochs=2, batch_size=None, comm=COMM, **mine)
        alone.fit(ALL[0], epochs=2, batch_size=None, **whole)
        assert_close(ours.predict(ALL[0]), alone.predict(ALL[0]), 1e-10)


def check_constants_and_formulas():
    loss = fastbp.RowLoss(
        lambda xp, row: (row.d3a[0, 0, 0, 1] - row.constants["k"] * row.a[0]) ** 2
    )
    last = fastbp.Formula(lambda xp, row: [xp.cos(row.x[0]) + row.constants["k"] * row.a[0]])
    for optimizer in (fastbp.Adam(0.01), fastbp.BFGS()):
        ours, alone = (
            fastbp.Network(
                [5, 6, 1, last], "tanh", loss, constants={"k": 1}, seed=0, dtype="float64"
            )
            for _ in range(2)
        )
        ours.fit(X, epochs=3, batch_size=None, optimizer=optimizer, comm=COMM)
        alone.fit(ALL[0], epochs=3, batch_size=None, optimizer=optimizer)
        assert alone.parameters["constants.k"] != 1
        assert_close(ours.parameters["constants.k"], alone.parameters["constants.k"], 1e-10)
        assert_close(ours.predict(ALL[0]), alone.predict(ALL[0]), 1e-9)


def check_lookups():
    """On a sparse X, and on an embedding beside a grid."""
    coordinates = 1 / (1 + np.exp(-ALL[0][:, :2]))
    mixed = np.column_stack([np.arange(len(coordinates)) % 7, coordinates])
    wide = scipy.sparse.random_array((len(mixed), 5000), density=0.002, format="csr", rng=0)
    first = [fastbp.Embedding(7, 3), fastbp.HashGrid(2, levels=2, finest=20)]
    for layer, features in ((first, mixed), (5000, wide)):
        ours, alone = (fastbp.Network([layer, 6, 5], seed=0, dtype="float64") for _ in range(2))
        ours.fit(features[MINE], X, epochs=2, batch_size=None, comm=COMM)
        alone.fit(features, ALL[0], epochs=2, batch_size=None)
        assert_close(ours.predict(features), alone.predict(features), 1e-9)


def equality(folder):
    check_constants_and_formulas()
    check_lookups()
    check_blocks_and_derivatives()
    for backend in ("numpy", "numba"):
        ours = check_against_one_process(backend)
    assert ours._backend.threads == max(1, fastbp.backends()["numba"].threads // COMM.size)

    for rows in (X, Recorded(X)):
        ours = network()
        history = ours.fit(rows, Y, epochs=1, batch_size=32, optimizer=fastbp.SGD(0), comm=COMM)
        assert_close(history.loss, [CASE.reference().gradients(*ALL).loss], 1e-12)
        assert ours._model.progress.steps == 16
    options = {"optimizer": fastbp.SGD(0), "epochs": 1, "batch_size": 32, "comm": COMM}
    history = network().fit(X, Y, validation=0.2, **options)
    (score,) = network().fit(X, Y, metric="accuracy", **options).metric
    assert score == (CASE.reference().predict(ALL[0]).argmax(axis=1) == ALL[1]).mean()
    both = 0.8 * history.loss[0] + 0.2 * history.validation_loss[0]
    assert_close(both, CASE.reference().gradients(*ALL).loss, 1e-3)
    validation = X, np.roll(Y, 1)
    history = ours.fit(
        X, Y, epochs=99, optimizer=fastbp.Adam(0.1), validation=validation, patience=2, comm=COMM
    )
    assert history.stopped_early
    assert len(ours.fit(X, Y, callback=lambda history: IS_LAST, comm=COMM).loss) == 1
    assert_identical((history, parameters(ours)))


def users_functions(folder):
    """What any rank's metric or callback decides or edits holds for all."""
    ours, scores = network(), iter([1, 2, 3] if IS_LAST else [3, 2, 1])
    history = ours.fit(X, Y, epochs=3, patience=1, metric=lambda y, A: next(scores), comm=COMM)
    assert (history.metric, history.best_epoch) == ([3, 2], 0)

    def prune(history):
        ours.weights[0][0], ours.frozen = 0, ["weights.0"]

    rate = fastbp.SGD(lambda epoch: 0.1 + (0.05 < epoch < 0.1) * COMM.rank)
    options = {"epochs": 2, "batch_size": 32, "optimizer": rate, "comm": COMM}
    ours.fit(X, Y, callback=prune if IS_LAST else None, **options)
    assert (ours.frozen, ours.weights[0][0].any()) == (["weights.0"], False)
    assert_identical(parameters(ours))
    with pytest.raises(ValueError, match="differently on different ranks"):
        ours.fit(X, Y, callback=lambda history: ours.biases[1].fill(COMM.rank), comm=COMM)
    with pytest.raises(ValueError, match="the same settings"):
        ours.fit(X, Y, optimizer=fastbp.Adam(0.1 + COMM.rank), comm=COMM)

    ours, options = network(), {"optimizer": fastbp.SGD(0), "epochs": 1, "validation": 0.2}
    first, second = (ours.fit(X, Y, comm=COMM, **options).validation_loss for _ in range(2))
    assert first == second


def emulated_cards(folder):
    with emulated_gpu() as gpu:
        ours = check_against_one_process("cupy")
        assert ours.weights[0].device.id == COMM.rank % 2
        # There are two cards, and NCCL refuses ranks that share one.
        assert (gpu.calls["ncclAllReduce"] > 0) == (COMM.size == 2)


def emulated_cards_without_nccl(folder):
    with emulated_gpu() as gpu:
        if IS_LAST:
            sys.modules["cupy.cuda.nccl"] = None
        check_against_one_process("cupy")
        assert gpu.calls["ncclAllReduce"] == 0


class Unreadable(Recorded):
    def __getitem__(self, rows):
        raise OSError("the disk is gone")


def errors(folder):
    ours = network()
    for bad, kind, message in [
        ({"X": X[:, 1:]}, ValueError, "X must have shape"),
        ({"X": X * np.nan}, ValueError, "X must be finite"),
        ({"X": X.astype(str)}, TypeError, "X must hold real numbers"),
        ({"X": Unreadable(X)}, OSError, "the disk is gone"),
        ({"y": Y + 5}, ValueError, "y must hold class labels"),
        ({"l2": -1}, ValueError, "l2 must be at least 0"),
        ({"l2": 1}, ValueError, "ranks must have the same settings"),
    ]:
        for call in (ours.gradients, ours.fit):
            with pytest.raises(kind, match=message):
                call(**{"X": X, "y": Y} | (bad if IS_LAST else {}), comm=COMM)
    with pytest.raises(ValueError, match="ranks must have the same network"):
        fastbp.Network([5, 3 + IS_LAST]).gradients(X, Y, comm=COMM)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        ours.fit(X, Y, callback=lambda history: IS_LAST and 1 / 0, comm=COMM)
    with pytest.raises(FloatingPointError, match="diverged"):
        ours.fit(X, Y, optimizer=fastbp.SGD(1e200), l2=1, comm=COMM)
    assert_identical(parameters(ours))


def checkpointed(folder):
    def die_once(history):
        if IS_LAST and len(history.loss) == 3 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), 9)

    resumed, unbroken, options = (
        network(),
        network(),
        {"epochs": 6, "batch_size": 32, "dropout": 0.1, "comm": COMM},
    )
    history = resumed.fit(X, Y, checkpoint=folder / "checkpoint", callback=die_once, **options)
    assert history == unbroken.fit(X, Y, **options)
    assert np.array_equal(parameters(resumed), parameters(unbroken))


def ensemble(folder):
    def made(seed):
        return fastbp.Ensemble([CASE._replace(seed=seed + i).reference() for i in range(5)])

    options = {
        "validation_rows": np.arange(500).reshape(5, -1),
        "optimizer": [fastbp.Adam(0.1), fastbp.SGD(1e308), fastbp.LBFGS(), *[fastbp.Adam()] * 2],
        "l2": [0, 1, 0, 0, 0.1],
        "epochs": 8,
        "patience": 2,
    }
    alone = made(0)
    wanted, saving = alone.fit(*ALL, **options), {"checkpoint": folder / "ensemble", "comm": COMM}
    assert alone.diverged == [False, True, False, False, False]
    made(0).fit(*ALL, callback=lambda all: IS_LAST and len(all[0].loss) == 2, **options, **saving)
    for extra in ({"comm": COMM}, saving):
        ours = made(10 * COMM.rank)
        assert ours.fit(*ALL, **options, **extra) == wanted
        assert np.array_equal(ours.predict(ALL[0]), alone.predict(ALL[0]))
    with pytest.raises(ValueError, match="the same rows"):
        ours.fit(ALL[0] + COMM.rank, ALL[1], comm=COMM)
    with pytest.raises(ValueError, match="the same settings"):
        ours.fit(*ALL, l2=[0, 0, 0, 0, COMM.rank], comm=COMM)
    with pytest.raises(ValueError, match="from 0 to 499"):
        ours.fit(*ALL, rows=[[500 * IS_LAST]] * 5, comm=COMM)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print("passed")
