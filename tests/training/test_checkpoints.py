"""A checkpoint gives the unbroken run's result, or is refused."""

import json
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import scipy.sparse

import fastbp
from fastbp._storage import files, saving
from fastbp._training import checkpoints
from fastbp.schedules import Cosine

from ..helpers import Case, parameters
from ..on_disk import Recorded

CASE = Case()
X, Y = CASE.data()
OPTIONS = {"X": X, "y": Y, "epochs": 6, "batch_size": 8, "optimizer": fastbp.Adam(0.05)}
OVERFITTING = OPTIONS | {"epochs": 40, "validation": (X[:9], Y[9:18])}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def run(seed=0, **options):
    network = CASE._replace(seed=seed).network("numpy")
    return network.fit(**options), parameters(network).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[::-1]}, "its data differs"),
        ({"y": np.vstack([Y[:-1], Y[:1]])}, "its data differs"),
        ({"X": X[1:], "y": Y[1:]}, "its data differs"),
        ({"sample_weight": CASE.sample_weight()}, "its data differs"),
        ({"validation": (X, Y)}, "its validation differs"),
        ({"loss": fastbp.RowLoss(lambda xp, row: row.a[0])}, "its loss differs"),
        ({"seed": 1}, "its seed is 0, not 1"),
        ({"batch_size": 9}, "its batch_size is 8, not 9"),
        ({"l2": 0.1}, "its l2 is"),
        ({"dropout": 0.1}, "its dropout is"),
        ({"shuffle": False}, "its shuffle is"),
        ({"optimizer": fastbp.Adam(0.06)}, "its learning_rate is 0.05, not 0.06"),
        ({"optimizer": fastbp.Adam(lambda epoch: 0.05)}, "its learning_rate is"),
        ({"optimizer": fastbp.Adam(0.05, clip_norm=1)}, "its clip_norm is"),
        ({"optimizer": fastbp.LBFGS(), "batch_size": None}, "its optimizer is Adam, not LBFGS"),
        ({"epochs": 5}, "it has 6 epochs"),
        ({"patience": 9}, "it had no patience"),
    ],
)
def test_another_run_is_refused(path, change, message):
    run(checkpoint=path, **OPTIONS)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"checkpoint of another run: {message}"):
        run(checkpoint=path, **OPTIONS | change)
    assert path.read_bytes() == before


def test_the_same_values_in_another_form_resume_and_so_does_an_unseeded_network(path):
    first, second = (fastbp.Network([5, 9, 3], backend="numpy") for _ in range(2))
    first.fit(checkpoint=path, **OPTIONS)
    second.fit(checkpoint=path, **OPTIONS | {"X": np.asfortranarray(X, np.float64)})
    assert np.array_equal(parameters(first), parameters(second))


def test_knowing_the_data_again_reads_it_about_once(path):
    rows = Recorded(np.broadcast_to(X[0], (2 * 10**6, 5)))
    run(X=rows, y=np.broadcast_to(Y[0], (2 * 10**6, 3)), epochs=0, checkpoint=path)
    assert 2 * 10**6 <= sum(map(len, rows.reads)) < 2.1 * 10**6


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("role", ["data", "validation"])
@pytest.mark.parametrize("changed", ["X", "y"])
def test_one_changed_value_of_a_large_array_is_noticed(path, role, changed, on_disk):
    arrays = {"X": np.zeros((300_000, 5), np.float32), "y": np.zeros((300_000, 3), np.float32)}
    if on_disk:
        file = path.with_suffix(".npy")
        arrays[changed] = np.lib.format.open_memmap(file, "w+", "f", arrays[changed].shape)
    given = arrays if role == "data" else {"X": X, "y": Y, "validation": tuple(arrays.values())}
    options = given | {"epochs": 1, "batch_size": None, "checkpoint": path}
    run(**options)
    arrays[changed][5000, 1] = 1  # It lies between the sampled stretches.
    with pytest.raises(ValueError, match=f"its {role} differs"):
        run(**options)


def test_a_sparse_matrix_is_known_by_every_nonzero_however_it_is_stored(path):
    def stored(values, columns):
        """Only row 5000 has any, and it lies between the sampled stretches."""
        starts = np.where(np.arange(300_001) > 5000, len(values), 0)
        return scipy.sparse.csr_array((np.float32(values), columns, starts), (300_000, 5))

    options = {"y": np.zeros((300_000, 3)), "epochs": 1, "batch_size": None, "checkpoint": path}
    first = run(X=stored([1, 2], [0, 3]), **options)
    assert run(X=stored([1.5, 0, 1, 0.5], [3, 2, 0, 3]), **options) == first
    for other in (stored([1, 3], [0, 3]), stored([1, 2], [0, 4])):
        with pytest.raises(ValueError, match="its data differs"):
            run(X=other, **options)


def test_the_same_values_resume_from_a_file(path, tmp_path):
    np.save(tmp_path / "X.npy", X)
    _, wanted = run(checkpoint=path, **OPTIONS)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert run(checkpoint=path, **OPTIONS | {"X": mapped})[1] == wanted


def test_a_list_of_chunks_is_known_by_all_its_rows_in_their_order(path):
    chunks = [(X[i : i + 3], Y[i : i + 3]) for i in range(0, len(X), 3)]
    run(X=chunks, epochs=2, checkpoint=path)
    recut = [(scipy.sparse.csr_array(X[:20]), Y[:20]), (X[20:].astype("d"), Y[20:])]
    assert run(X=recut, epochs=4, checkpoint=path) == run(X=chunks, epochs=4)
    for others in (chunks[:-1], chunks * 2, chunks[::-1], [*chunks[:-1], (X[-1:], -Y[-1:])]):
        with pytest.raises(ValueError, match="its data differs"):
            run(X=others, epochs=4, checkpoint=path, resume=True)


class Loader:
    """It gives the rows in a new order in each pass, and with new noise if it has any."""

    def __init__(self, y=Y, noise=0):
        self.y, self.noise, self.random = y, noise, np.random.default_rng()

    def __iter__(self):
        for rows in np.array_split(self.random.permutation(len(X)), 4):
            yield X[rows] + self.noise * self.random.random(X[rows].shape), self.y[rows]


def test_a_loader_that_shuffles_is_known_by_its_rows_in_any_order(path):
    first, _ = run(X=Loader(), epochs=2, checkpoint=path)
    assert run(X=Loader(), epochs=4, checkpoint=path)[0].loss[:2] == first.loss
    for y in (-Y, Y[::-1], Y[:, ::-1]):
        with pytest.raises(ValueError, match="its data differs"):
            run(X=Loader(y), epochs=4, checkpoint=path, resume=True)


@pytest.mark.parametrize("epochs", [1, 2])
def test_rows_that_cannot_be_recognised_resume_only_when_asked(path, epochs):
    first, _ = run(X=Loader(noise=0.1), epochs=epochs, checkpoint=path, resume=True)
    for more in (3, 4):
        with pytest.raises(ValueError, match=r"cannot be recognised.*resume=True"):
            run(X=Loader(noise=0.1), epochs=more, checkpoint=path)
        history, _ = run(X=Loader(noise=0.1), epochs=more, checkpoint=path, resume=True)
        assert (len(history.loss), history.loss[:epochs]) == (more, first.loss)
    with pytest.raises(ValueError, match="resume needs a checkpoint"):
        run(resume=True, **OPTIONS)


def test_a_schedule_that_differs_at_any_step_is_refused(path):
    def dropping_after(last, epochs):
        rate = fastbp.Adam(lambda epoch: 0.05 if epoch < last else 0.01)
        return OPTIONS | {"optimizer": rate, "epochs": epochs}

    run(checkpoint=path, **dropping_after(3, epochs=4))
    with pytest.raises(ValueError, match="its schedule differs"):
        run(checkpoint=path, **dropping_after(3.2, epochs=6))
    assert run(checkpoint=path, **dropping_after(3, 6)) == run(**dropping_after(3, 6))


def test_a_rate_that_a_callback_has_lowered_must_be_given_again(path):
    def program(epochs, first_rate=0.05, **options):
        rate = [first_rate]
        options |= {"optimizer": fastbp.Adam(lambda epoch: rate[0]), "epochs": epochs}
        return run(callback=lambda history: rate.insert(0, rate[0] / 2), **OPTIONS | options)

    program(3, checkpoint=path)
    with pytest.raises(ValueError, match=r"its schedule was changed while it ran.*resume=True"):
        program(6, checkpoint=path)
    assert program(6, 0.05 / 8, checkpoint=path) == program(6)


def test_another_metric_is_refused_and_the_network_is_left_as_it_was(path):
    def options(error, epochs):
        metric = {"metric": lambda y, A: -error(abs(y - A)), "patience": 9, "epochs": epochs}
        return OPTIONS | metric

    run(checkpoint=path, **options(np.max, 3))
    network = CASE.network("numpy")
    with pytest.raises(ValueError, match="its metric gave"):
        network.fit(checkpoint=path, **options(np.mean, 6))
    assert pickle.dumps(network) == pickle.dumps(CASE.network("numpy"))
    assert run(checkpoint=path, **options(np.max, 6)) == run(**options(np.max, 6))


def test_max_evaluations_counts_those_of_the_whole_run(path):
    options = OPTIONS | {"optimizer": fastbp.LBFGS(max_evaluations=9), "batch_size": None}
    for epochs in (2, 50, 50):
        resumed = run(checkpoint=path, **options | {"epochs": epochs})
    assert resumed == run(callback=lambda history: None, **options | {"epochs": 50})
    assert resumed[0].reason == "evaluations"
    with pytest.raises(ValueError, match="its max_evaluations is 9"):
        run(checkpoint=path, **options | {"optimizer": fastbp.LBFGS()})


def test_the_same_weights_with_another_state_are_another_start(path):
    (network := CASE.network("numpy")).fit(**OPTIONS)
    network.to("numpy").fit(checkpoint=path, **OPTIONS)
    with pytest.raises(ValueError, match="it started from another state of training"):
        network.fit(checkpoint=path, restart=True, **OPTIONS)


def test_rows_that_a_callback_has_edited_resume_only_when_asked(path):
    def program(**options):
        rows = X.copy()
        return run(callback=lambda history: rows.fill(1), **OPTIONS | {"X": rows} | options)

    program(checkpoint=path, epochs=2)
    with pytest.raises(ValueError, match=r"rows cannot be recognised.*resume=True"):
        program(checkpoint=path)
    assert len(program(checkpoint=path, resume=True)[0].loss) == 6


def test_the_same_network_resumes_after_a_failure_in_its_first_epoch(path):
    network = CASE.network("numpy")
    with pytest.raises(ZeroDivisionError):
        network.fit(checkpoint=path, callback=lambda history: 1 / 0, **OPTIONS)
    assert (network.fit(checkpoint=path, **OPTIONS), parameters(network).tolist()) == run(**OPTIONS)


@pytest.mark.parametrize("seed", [0, None])
def test_a_run_from_other_weights_is_refused(path, seed):
    def pretrained(y):
        network = fastbp.Network([5, 9, 3], backend="numpy", seed=seed)
        network.fit(X, y, epochs=2)
        return network

    first, second = pretrained(Y), pretrained(-Y)
    first.fit(checkpoint=path, **OPTIONS)
    with pytest.raises(ValueError, match="it started from other weights"):
        second.fit(checkpoint=path, resume=seed is not None, **OPTIONS)
    again = pretrained(Y)
    again.fit(checkpoint=path, resume=seed is None, **OPTIONS)
    assert np.array_equal(parameters(again), parameters(first))


def test_the_runs_own_network_goes_on_until_it_is_changed(path):
    network, options = CASE.network("numpy"), OVERFITTING | {"checkpoint": path}

    def freeze(history):
        network.frozen = 1

    network.fit(patience=2, callback=freeze, **options)
    with pytest.raises(
        ValueError, match="a callback has edited its network, and this call has none"
    ):
        network.fit(patience=4, **options)
    options["callback"] = lambda history: None
    fastbp.load(path, "numpy").fit(patience=4, **options)
    assert len(network.fit(**options).loss) == 40
    network.fit(X, -Y, epochs=1)
    network.frozen = 0
    with pytest.raises(ValueError, match="it started from other weights"):
        network.fit(**options)


def test_an_unseeded_ensemble_resumes(path):
    first, second = (fastbp.Ensemble(fastbp.Network([5, 9, 3]), 2) for _ in range(2))
    assert first.fit(checkpoint=path, **OPTIONS) == second.fit(checkpoint=path, **OPTIONS)


@pytest.mark.parametrize(
    "optimizer", [fastbp.Adam(Cosine(0.1, epochs=3)), fastbp.LBFGS(3), fastbp.BFGS()]
)
@pytest.mark.parametrize("restart", [False, True])
def test_an_extended_run_equals_the_unbroken_one(path, optimizer, restart):
    options = OPTIONS | {"optimizer": optimizer, "restart": restart}
    options["batch_size"] = 8 if isinstance(optimizer, fastbp.Adam) else None
    for epochs in (2, 4, 6):
        extended = run(checkpoint=path, **options | {"epochs": epochs})
    assert extended == run(**options)


@pytest.mark.parametrize("patience", [2, 7, None])
def test_more_patience_carries_on_and_none_restores_no_stale_weights(path, patience):
    assert run(checkpoint=path, patience=2, **OVERFITTING)[0].stopped_early
    unbroken = run(patience=patience, **OVERFITTING)
    assert run(checkpoint=path, patience=patience, **OVERFITTING) == unbroken
    with pytest.raises(ValueError, match="with patience=1 it would have ended sooner"):
        run(checkpoint=path, patience=1, **OVERFITTING)


def test_a_callback_that_stopped_the_run_is_asked_again(path):
    options = OPTIONS | {"callback": lambda history: len(history.loss) == 3}
    for _ in range(2):
        assert run(checkpoint=path, **options) == run(**options)
    assert run(checkpoint=path, callback=lambda history: False, **OPTIONS) == run(**OPTIONS)


@pytest.mark.parametrize("crashes", [[(1, "after")], [(3, "before"), (4, "before"), (5, "after")]])
def test_a_callbacks_edits_are_part_of_the_run(path, crashes):
    def trained(crash=None, **options):
        network = CASE.network("numpy")

        def shrink(history):
            assert crash != (len(history.loss), "before")
            network.weights[0] *= 0.9
            assert crash != (len(history.loss), "after")

        return network.fit(callback=shrink, **OPTIONS, **options), parameters(network).tolist()

    for crash in crashes:
        with pytest.raises(AssertionError):
            trained(crash, checkpoint=path)
    assert trained(checkpoint=path) == trained()


def test_what_a_long_run_writes_grows_no_faster_than_its_epochs(path, monkeypatch):
    written = []
    monkeypatch.setattr(checkpoints, "EPOCHS_ALL_SAVED", 10)
    monkeypatch.setattr(files, "write", lambda _, at, tidy: written.append(len(at.run.loss)))
    fastbp.Network([1, 1], backend="numpy").fit([[1]], [1], epochs=500, checkpoint=path)
    assert (written[:9], written[-1]) == (list(range(1, 10)), 500)
    assert sum(written) < 12 * 500


def test_a_version_1_checkpoint_resumes(path):
    options = OPTIONS | {"optimizer": fastbp.Adam(Cosine(0.1, epochs=6)), "patience": 9}
    history, _ = run(checkpoint=path, **options | {"epochs": 3})
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    training = json.loads(metadata.pop("training"))
    training = {name: training[name] for name in ("steps", "epochs", "random")}
    del metadata["run"]
    metadata |= {"training": json.dumps(training), "history": json.dumps(vars(history))}
    tensors = safetensors.numpy.load(path.read_bytes())
    tensors = {name: array for name, array in tensors.items() if "history" not in name}
    safetensors.numpy.save_file(tensors, path, metadata | {"version": "1"})
    for _ in range(2):
        assert run(checkpoint=path, **options) == run(**options)


def test_a_file_that_another_program_holds_does_not_end_the_run(path, monkeypatch):
    write = files.write

    def blocked_at_first(path, snapshot, tidy):
        if len(snapshot.run.loss) < 3:
            raise saving.FileInUseError
        write(path, snapshot, tidy=tidy)

    monkeypatch.setattr(files, "write", blocked_at_first)
    with pytest.warns(UserWarning, match="not saved"), pytest.raises(PermissionError):
        run(checkpoint=path, **OPTIONS | {"epochs": 2})
    with pytest.warns(UserWarning, match="not saved"):
        assert run(checkpoint=path, **OPTIONS) == run(**OPTIONS)
