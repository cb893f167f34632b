"""Each member must give what the same network gives alone, on a copy of its own rows."""

import copy
import importlib
import itertools
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import fastbp
from fastbp import Ensemble, Network
from fastbp._data import on_disk, windows
from fastbp.schedules import Cosine
from fastbp_kernels.cpu.runtime.series import Series

from ..helpers import Case, assert_close, parameters

CASE = Case(loss="cross_entropy", rows=90)
X, Y = CASE.data()
WEIGHTS = CASE.sample_weight()
FOLDS = np.array_split(np.random.default_rng(0).permutation(len(X)), 4)
# A fold, a bag with repeats, a few rows in falling order, and every row.
ROWS = [
    np.concatenate(FOLDS[1:]),
    np.random.default_rng(1).integers(len(X), size=len(X)),
    np.arange(60, 20, -1),
    np.arange(len(X)),
]
OWN = {
    "optimizer": [
        fastbp.Adam(0.05),
        fastbp.AdamW(Cosine(0.1, 9), clip_norm=0.5),
        fastbp.SGD(0.3, momentum=0.9),
        fastbp.LBFGS(),
    ],
    "l2": [0, 0.01, 0.1, 0.02],
    "dropout": [0.3, 0.1, 0, 0],
}
DIVERGING = fastbp.SGD(40.0)


def networks(backend="numba", count=4, case=CASE, dtype="float64"):
    return [case._replace(seed=seed).network(backend, dtype) for seed in range(count)]


def assert_same_run(member, history, alone, wanted, tolerance=1e-9):
    assert_close(parameters(member), parameters(alone), tolerance)
    assert_close(history.loss, wanted.loss, tolerance)
    assert_close(history.validation_loss, wanted.validation_loss, tolerance)
    assert (history.best_epoch, history.stopped_early) == (wanted.best_epoch, wanted.stopped_early)


def everything(ensemble):
    return np.stack([parameters(member) for member in ensemble.members])


@pytest.mark.parametrize("callback", [None, lambda histories: None], ids=["series", "singly"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_members_train_as_they_would_alone(backend, class_weight, callback):
    originals = networks(backend)
    ensemble = Ensemble(originals)
    common = {"epochs": 9, "batch_size": 16, "patience": 2, "class_weight": class_weight}
    lengths = set()
    for _ in range(2):  # The second call carries on.
        histories = ensemble.fit(
            X, Y, rows=ROWS, validation_rows=FOLDS, sample_weight=WEIGHTS, callback=callback,
            **common | {"batch_size": 16}, **OWN,
        )  # fmt: skip
        for i, (rows, held, alone) in enumerate(zip(ROWS, FOLDS, originals, strict=True)):
            common["batch_size"] = None if i == 3 else 16  # L-BFGS takes no batches.
            wanted = alone.fit(
                X[rows], Y[rows], sample_weight=WEIGHTS[rows],
                validation=(X[held], Y[held], WEIGHTS[held]),
                **common, **{name: each[i] for name, each in OWN.items()},
            )  # fmt: skip
            assert_same_run(ensemble.members[i], histories[i], alone, wanted)
            lengths.add(len(wanted.loss))
    assert len(lengths) > 1


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"batch_size": None}, {"dropout": (0.2,)}, {"validation": (X, Y)}],
    ids=lambda options: str(list(options)),
)
def test_settings_that_all_share(options):
    originals, options = networks(count=3), {"epochs": 4, "batch_size": 32} | options
    ensemble = Ensemble(originals)
    histories = ensemble.fit(X, Y, **options)
    for member, history, alone in zip(ensemble.members, histories, originals, strict=True):
        assert_same_run(member, history, alone, alone.fit(X, Y, **options))


def test_members_lie_along_the_grid(fused_gpu, monkeypatch):
    Launcher = importlib.import_module("fastbp_kernels.cuda.card").Launcher
    grids, launch = [], Launcher.__call__

    def watched(launcher, *arguments, members=1):
        grids.append(members)
        launch(launcher, *arguments, members=members)

    case = Case(rows=45)
    (X, y), weights = case.data(), case.sample_weight()
    mask = np.random.default_rng(0).random(y.shape) < 0.7
    originals, options = networks(fused_gpu, 4, case, "float32"), {"epochs": 2, "dropout": 0.2}
    rows = [np.arange(first, first + 37) for first in (0, 3, 8)] + [np.arange(20)]
    optimizers = [fastbp.AdamW(rate, clip_norm=0.3) for rate in (0.1, 1e30, 0.03, 0.1)]
    ensemble = Ensemble(originals)
    monkeypatch.setattr(Launcher, "__call__", watched)
    histories = ensemble.fit(
        X, y, mask=mask, sample_weight=weights, rows=rows, optimizer=optimizers, batch_size=20,
        callback=lambda histories: None, **options,
    )  # fmt: skip
    # The callback made each epoch a call of its own, so the second lacked the diverged member.
    assert (set(grids), ensemble.diverged) == ({1, 2, 3}, [False, True, False, False])
    for i in (0, 2):
        own, alone = rows[i], originals[i]
        wanted = alone.fit(
            X[own], y[own], mask=mask[own], sample_weight=weights[own], optimizer=optimizers[i],
            batch_size=20, **options,
        )  # fmt: skip
        assert_same_run(ensemble.members[i], histories[i], alone, wanted, 1e-5)


def test_a_mask_another_loss_and_a_validation_set_for_each():
    case = Case(rows=50)
    (X, y), originals = case.data(), networks(count=2, case=case)
    mask = np.random.default_rng(0).random(y.shape) < 0.7
    y, validation = np.where(mask, y, np.nan), [(X[:9], y[:9]), None]
    ensemble, options = Ensemble(originals), {"epochs": 3, "batch_size": 8, "loss": "huber"}
    rows = np.arange(50) % 3 > 0
    histories = ensemble.fit(X, y, mask=mask, rows=[rows] * 2, validation=validation, **options)
    for i, alone in enumerate(originals):
        wanted = alone.fit(X[rows], y[rows], mask=mask[rows], validation=validation[i], **options)
        assert_same_run(ensemble.members[i], histories[i], alone, wanted)


def test_validation_rows_are_held_out_by_default():
    ensemble, other = Ensemble(networks()), Ensemble(networks())
    rest = [np.setdiff1d(np.arange(len(X)), fold) for fold in FOLDS]
    assert ensemble.fit(X, Y, validation_rows=FOLDS) == other.fit(
        X, Y, rows=rest, validation_rows=FOLDS
    )


def test_no_python_runs_between_epochs(monkeypatch):
    calls, run = [], Series.run
    monkeypatch.setattr(Series, "run", lambda series: calls.append(series.times) or run(series))
    histories = Ensemble(networks()).fit(X, Y, validation_rows=FOLDS, epochs=30, patience=40)
    assert [len(history.validation_loss) for history in histories] == calls == [30] * 4


def test_a_member_that_diverges_keeps_its_last_epoch_and_leaves_the_mean(backend, tmp_path):
    case = Case(activation="identity", rows=40)
    (X, y), originals = case.data(), networks(backend, 3, case)
    ensemble, options = Ensemble(originals), {"epochs": 12, "batch_size": None}
    histories = ensemble.fit(X, y, optimizer=[fastbp.SGD(), DIVERGING, fastbp.SGD()], **options)
    with pytest.raises(FloatingPointError):
        originals[1].fit(X, y, optimizer=DIVERGING, **options)
    assert [history.diverged for history in histories] == ensemble.diverged == [False, True, False]
    assert len(histories[0].loss) == 12 > len(histories[1].loss) > 0
    assert_close(parameters(ensemble.members[1]) / 1e100, parameters(originals[1]) / 1e100, 1e-9)

    wanted = np.mean([member.predict(X) for member in ensemble.members[::2]], axis=0)
    ensemble.save(tmp_path / "file")
    for each in (ensemble, fastbp.load(tmp_path / "file"), pickle.loads(pickle.dumps(ensemble))):
        assert_close(each.predict(X), wanted, 1e-12)

    ensemble.members[1].assign(originals[0])
    ensemble.fit(X, y, epochs=1)
    assert ensemble.diverged == [False] * 3
    for call in (lambda: ensemble.fit(X, y, optimizer=DIVERGING), lambda: ensemble.predict(X)):
        with pytest.raises(FloatingPointError, match="every member diverged"):
            call()


def test_predictions(backend):
    originals = networks(backend)
    ensemble, wanted = Ensemble(originals), np.stack([n.predict(X) for n in originals])
    assert_close(ensemble.predict(X, each=True), wanted, 1e-12)
    assert_close(ensemble.predict(X), wanted.mean(axis=0), 1e-12)
    assert_close(ensemble.predict(X, each=True, logits=True)[2], originals[2].trace(X).Z[-1], 1e-12)


def test_members_drawn_from_one_network():
    network = Network([5, 6, 7, 3], seed=3)
    first = everything(Ensemble(network, 5))
    assert len(np.unique(first, axis=0)) == 5
    assert np.array_equal(everything(Ensemble(network, 3)), first[:3])
    assert not np.array_equal(everything(Ensemble(Network([5, 6, 7, 3], seed=4), 5)), first)
    network.frozen = 1
    for member in Ensemble(network, 2).members:
        same = [np.array_equal(*pair) for pair in zip(member.weights, network.weights, strict=True)]
        assert (member.frozen, same) == (1, [True, False, False])


def test_each_fold_may_have_its_own_scaling(tmp_path):
    originals = [
        Network([fastbp.Scaled(X[rows]), 4, 3], loss="cross_entropy", seed=0, dtype="float64")
        for rows in ROWS
    ]
    Ensemble(originals).save(tmp_path / "file")
    ensemble = fastbp.load(tmp_path / "file")
    histories = ensemble.fit(X, Y, rows=ROWS, epochs=2)
    alone, rows = originals[2], ROWS[2]
    assert_same_run(ensemble.members[2], histories[2], alone, alone.fit(X[rows], Y[rows], epochs=2))


def test_copies_carry_on_and_are_independent(tmp_path):
    ensemble = Ensemble(networks())
    ensemble.fit(X, Y, epochs=2, batch_size=16)
    ensemble.save(tmp_path / "file")
    copies = [copy.copy(ensemble), copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble))]
    copies += [fastbp.load(tmp_path / "file"), ensemble.to("numba", threads=1)]
    wanted = ensemble.fit(X, Y, epochs=2, batch_size=16)
    for other in copies:
        assert other.fit(X, Y, epochs=2, batch_size=16) == wanted
    assert b"fastbp._" not in pickle.dumps(ensemble)


@pytest.mark.parametrize("how", ["crash", "stop"])
def test_a_checkpoint_resumes(tmp_path, how):
    path = tmp_path / "checkpoint"
    options = {"rows": ROWS, "validation_rows": FOLDS, "epochs": 9, "patience": 2, **OWN}

    def interrupt(histories):
        if len(histories[3].loss) == 3 and how == "crash":
            raise KeyboardInterrupt
        return len(histories[3].loss) == 3

    unbroken, resumed = Ensemble(networks()), Ensemble(networks())
    wanted = unbroken.fit(X, Y, callback=lambda histories: None, **options)
    try:
        histories = Ensemble(networks()).fit(X, Y, checkpoint=path, callback=interrupt, **options)
        assert all(history.stopped_early for history in histories)
    except KeyboardInterrupt:
        assert how == "crash"
    assert len(fastbp.load(path)) == 4
    seen = []
    assert resumed.fit(X, Y, checkpoint=path, callback=seen.append, **options) == wanted
    assert np.array_equal(everything(resumed), everything(unbroken))
    assert len(seen) < max(len(history.loss) for history in wanted)


def test_the_checkpoint_of_another_run_is_refused(tmp_path):
    path, single = tmp_path / "checkpoint", tmp_path / "single"
    options = {"epochs": 2, "rows": ROWS, "checkpoint": path}
    Ensemble(networks()).fit(X, Y, **options)
    networks()[0].fit(X, Y, epochs=1, checkpoint=single)
    ensemble, content = Ensemble(networks()), path.read_bytes()
    for call, reason in [
        (lambda: ensemble.fit(X, Y, **options | {"rows": [*ROWS[:3], ROWS[0]]}), "data differs"),
        (lambda: ensemble.fit(X, Y, l2=[0, 0, 0, 1], **options), "its l2"),
        (lambda: ensemble.fit(X, Y, checkpoint=single), "of a single network"),
        (lambda: Ensemble(networks(count=2)).fit(X, Y, checkpoint=path), "4 members, not 2"),
        (lambda: networks()[0].fit(X, Y, checkpoint=path), "of an ensemble"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()
    assert np.array_equal(everything(ensemble), everything(Ensemble(networks())))
    assert path.read_bytes() == content


def test_one_bar(capsys):
    Ensemble(networks()).fit(X, Y, epochs=7, progress_bar=True)
    shown = capsys.readouterr().err
    assert (shown.count("\n"), "7/7" in shown) == (1, True)


class Store:
    """Slices by rows, as HDF5 and Zarr do."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        return self.array[rows]


def mapped(array, folder):
    np.save(folder / "X.npy", array)
    return np.load(folder / "X.npy", mmap_mode="r")


CONTAINERS = {
    "list": lambda X, folder: X.tolist(),
    "by columns": lambda X, folder: np.asfortranarray(X),
    "sparse": lambda X, folder: scipy.sparse.csr_array(X),
    "store": lambda X, folder: Store(X),
    "mapped": mapped,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_other_containers(container, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 1024)
    monkeypatch.setattr(on_disk, "FEWEST_WINDOWS", 2)
    given, options = CONTAINERS[container](X, tmp_path), {"epochs": 3, "batch_size": 16}
    ensemble, plain = Ensemble(networks()), Ensemble(networks())
    ensemble.fit(given, Y, rows=ROWS, validation_rows=FOLDS, **options)
    plain.fit(X, Y, rows=ROWS, validation_rows=FOLDS, **options)
    assert_close(everything(ensemble), everything(plain), 1e-9)

    alone = copy.copy(ensemble.members[3])
    histories = ensemble.fit(given, Y, **options)
    assert_same_run(ensemble.members[3], histories[3], alone, alone.fit(given, Y, **options))


def test_chunks():
    chunks, originals = [(X[:50], Y[:50]), (X[50:], Y[50:])], networks(count=2)
    ensemble = Ensemble(originals)
    histories = ensemble.fit(chunks, epochs=2)
    assert_same_run(
        ensemble.members[1], histories[1], originals[1], originals[1].fit(chunks, epochs=2)
    )
    with pytest.raises(TypeError, match="to each member"):
        ensemble.fit(iter(chunks), epochs=1)
    with pytest.raises(ValueError, match="got chunks"):
        ensemble.fit(chunks, rows=ROWS[:2])


def test_a_frame_is_matched_by_its_columns():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcde"))
    ensemble = Ensemble(networks())
    ensemble.fit(frame, Y, epochs=2, rows=ROWS)
    assert_close(ensemble.predict(frame[list("edcba")]), ensemble.predict(X), 1e-12)


def test_x_exists_once():
    X, ensemble = np.ones((8000, 500), np.float32), Ensemble(Network([500, 2, 1], seed=0), 6)
    options = {"validation_rows": np.arange(2400).reshape(6, -1), "epochs": 2}
    ensemble.fit(X, X[:, 0], **options)
    tracemalloc.start()
    ensemble.fit(X, X[:, 0], **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


def test_an_error_in_one_thread_ends_them_all():
    calls = itertools.count()

    def schedule(epoch):
        if next(calls) == 5000:
            raise KeyboardInterrupt
        return 0.01

    ensemble, optimizers = Ensemble(networks()), [fastbp.Adam(schedule)] + [fastbp.Adam()] * 3
    with pytest.raises(KeyboardInterrupt):
        ensemble.fit(X, Y, epochs=10**9, batch_size=8, optimizer=optimizers)
    for thread in threading.enumerate():
        if thread.name == "fastbp-members":
            thread.join(10)
            assert not thread.is_alive()
    assert np.isfinite(everything(ensemble)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2": [0, 1]}, "l2 must have an entry for each of the 4 members, got 2"),
        ({"l2": [0, 0, 0, -1]}, "l2 must be at least 0"),
        ({"dropout": [0.1]}, "goes in a tuple"),
        ({"rows": [[0], [1], [2], [90]]}, "rows must be from 0 to 89, got 90"),
        ({"rows": [[0], [1], [2], [-1]]}, "got -1"),
        ({"rows": [[0], [1], [2], []]}, "at least one row"),
        ({"rows": [[0], [1], [2], [0.5]]}, "integers or booleans"),
        ({"rows": [0, 1, 2, 3]}, "a list of row numbers for each"),
        ({"rows": [[True]] * 4}, "90 booleans"),
        ({"rows": ROWS, "sample_weight": np.arange(90) < 9}, "rows that weigh 0"),
        ({"validation_rows": FOLDS, "validation": (X, Y)}, "got both"),
        ({"callback": 3}, "callback must be"),
        (
            {"X": np.where(np.arange(90)[:, None] == 41, np.nan, X), "rows": ROWS[1:] + ROWS[2:3]},
            "row 41",
        ),
    ],
)
def test_bad_input_changes_nothing(options, message):
    ensemble = Ensemble(networks())
    before = everything(ensemble)
    with pytest.raises((TypeError, ValueError), match=message):
        ensemble.fit(**{"X": X, "y": Y} | options)
    assert np.array_equal(everything(ensemble), before)


def test_what_makes_no_ensemble():
    network = Network([2, 3, 1])
    for arguments, message in [
        ([[network, Network([2, 4, 1])]], r"same layers, got \[2, 3, 1\] in network 0"),
        ([[network, Network([2, 3, 1], "tanh")]], "same activation"),
        ([[]], "at least one"),
        ([network], "one network and a count"),
        ([network, 0], "count must be at least 1"),
        ([[network, 3]], "must hold Networks"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Ensemble(*arguments)


def test_dropout_that_could_be_by_member_or_by_layer_is_refused():
    ensemble = Ensemble(Network([5, 4, 4, 3], loss="cross_entropy", seed=0), 2)
    with pytest.raises(ValueError, match=r"write \[\(0.2, 0.2\), \(0, 0\)\] .* or \(0.2, 0\)"):
        ensemble.fit(X, Y, dropout=[0.2, 0])
    for clear in ([(0.2, 0.2), (0, 0)], [0.2, (0, 0)], (0.2, 0), [0.2, 0.2]):
        assert len(ensemble.fit(X, Y, epochs=1, dropout=clear)) == 2


def test_freezing_an_ensemble_reaches_every_member():
    net = fastbp.Network([3, 4, 1], seed=0)
    net.frozen = 1
    ensemble = fastbp.Ensemble(net, 2)
    ensemble.frozen = iter(["biases.1"])
    assert [ensemble.frozen, *(member.frozen for member in ensemble.members)] == [["biases.1"]] * 3
    ensemble.members[1].frozen = 0
    with pytest.raises(ValueError, match="different layers frozen"):
        ensemble.frozen  # noqa: B018


def test_members_that_order_their_columns_differently_do_not_go_by_position(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(X[:, :2], columns=["a", "b"])
    swapped, y = frame[["b", "a"]], X[:, 0]
    ensemble = fastbp.Ensemble([fastbp.Network([fastbp.Scaled(f), 1]) for f in (frame, swapped)])
    ensemble.fit(frame, y, epochs=1)
    assert_close(ensemble.predict(frame), ensemble.predict(swapped), 1e-6)
    for by_position in (
        lambda: ensemble.predict(X[:, :2]),
        lambda: ensemble.fit(X[:, :2], y),
        ensemble.to_function,
        lambda: fastbp.c.export(ensemble, tmp_path / "model.c"),
    ):
        with pytest.raises(ValueError, match=r"X as \['a', 'b'\], and another as \['b', 'a'\]"):
            by_position()

    ensemble = fastbp.Ensemble([fastbp.Network([5, fastbp.Scaled(f)]) for f in (frame, swapped)])
    with pytest.raises(ValueError, match="the columns of y"):
        ensemble.predict(X)
