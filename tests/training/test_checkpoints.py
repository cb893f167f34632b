"""A checkpoint gives the unbroken run's result, or is refused."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import scipy.sparse

import fastbp
from fastbp._model import files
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
        ({"optimizer": fastbp.LBFGS()}, "its optimizer is Adam, not LBFGS"),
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


def test_knowing_the_data_again_reads_a_bounded_sample(path):
    def rows_read(count):
        rows = Recorded(np.broadcast_to(X[0], (count, 5)))
        run(X=rows, y=np.broadcast_to(Y[0], (count, 3)), epochs=0, checkpoint=path)
        return sum(map(len, rows.reads))

    assert 0 < rows_read(2 * 10**6) == rows_read(10**8) < 10**5


@pytest.mark.parametrize("role", ["data", "validation"])
@pytest.mark.parametrize("changed", ["X", "y"])
def test_one_changed_value_of_a_large_array_is_noticed(path, role, changed):
    arrays = {"X": np.zeros((300_000, 5), np.float32), "y": np.zeros((300_000, 3), np.float32)}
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


def test_chunks_are_known_by_their_beginning_unless_that_varies(path):
    chunks, options = [(X[:20], Y[:20]), (X[20:], Y[20:])], {"epochs": 2, "checkpoint": path}
    run(X=chunks, **options)
    assert run(X=chunks, **options | {"epochs": 4}) == run(X=chunks, epochs=4)
    with pytest.raises(ValueError, match="its data differs"):
        run(X=chunks[:1], **options | {"epochs": 4})

    class Shuffled:
        def __iter__(self):
            chunks.reverse()
            return iter(chunks)

    path.unlink()
    run(X=Shuffled(), **options)
    chunks.reverse()
    assert len(run(X=Shuffled(), **options | {"epochs": 4})[0].loss) == 4


@pytest.mark.parametrize("optimizer", [fastbp.Adam(Cosine(0.1, epochs=3)), fastbp.LBFGS(3)])
@pytest.mark.parametrize("restart", [False, True])
def test_an_extended_run_equals_the_unbroken_one(path, optimizer, restart):
    options = OPTIONS | {"optimizer": optimizer, "restart": restart}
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
