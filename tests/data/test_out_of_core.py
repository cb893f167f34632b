import errno
import io
import pickle
import shutil
import sys
import tempfile
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import fastbp
from fastbp._data import buckets, lazy, on_disk, temporary, windows
from fastbp._data.observations import Given, observe, shaped_rows
from fastbp_kernels import engine

from ..helpers import Case, assert_close, assert_same_gradients, parameters
from ..on_disk import Recorded

CASE = Case(loss="cross_entropy", rows=3000)
X, Y = CASE.data()
X, WEIGHTS = np.round(3 * X), CASE.sample_weight()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(on_disk, "READ_BYTES", 2000)
    monkeypatch.setattr(windows, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr(on_disk, "FEWEST_WINDOWS", 16)
    for module in (engine, lazy):
        monkeypatch.setattr(module, "CONVERTED_ELEMENTS", 2000)


@pytest.fixture(params=["memmap", "hdf5", "zarr", "minimal"])
def store(request, tmp_path):
    names = (tmp_path / str(i) for i in range(99))

    def stored(array):
        if request.param == "memmap":
            mapped = np.memmap(next(names), array.dtype, "w+", shape=array.shape)
            mapped[:] = array
            return mapped
        if request.param == "hdf5":
            return (
                pytest.importorskip("h5py").File(next(names), "w").create_dataset("a", data=array)
            )
        if request.param == "zarr":
            chunks = (250, *array.shape[1:])
            return pytest.importorskip("zarr").create_array(next(names), data=array, chunks=chunks)
        return Recorded(array)

    return stored


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_arrays_on_disk(backend, store, dtype):
    network, other = CASE.network(backend), CASE.network(backend)
    rows, labels, weights = store(X.astype(dtype)), store(Y), store(WEIGHTS)
    got = network.gradients(rows, labels, sample_weight=weights, inputs=True)
    wanted = other.gradients(X, Y, sample_weight=WEIGHTS, inputs=True)
    assert_same_gradients(got, wanted, 1e-6)
    assert_close(got.inputs, wanted.inputs, 1e-6)
    out = store(np.zeros((3000, 3)))
    assert network.predict(rows, out=out) is out
    assert_close(out[:], other.predict(X), 1e-6)
    for batch_size in (128, 1100, None):
        network.fit(
            rows, labels, epochs=1, sample_weight=weights, batch_size=batch_size, shuffle=False
        )
        other.fit(X, Y, epochs=1, sample_weight=WEIGHTS, batch_size=batch_size, shuffle=False)
    assert_close(parameters(network), parameters(other), 1e-5)


def test_a_shuffled_epoch_from_disk_takes_each_row_once(backend, store):
    network = CASE.network(backend)
    history = network.fit(
        store(X), store(Y), epochs=2, optimizer=fastbp.SGD(0), sample_weight=WEIGHTS, batch_size=70
    )
    assert_close(history.loss, [network.gradients(X, Y, sample_weight=WEIGHTS).loss] * 2, 1e-6)
    assert network._model.progress.steps == 2 * 43


def test_only_y_on_disk(store):
    network = CASE.network("numba")
    history = network.fit(X, store(Y), epochs=1, optimizer=fastbp.SGD(0))
    assert_close(history.loss, [network.gradients(X, Y).loss], 1e-6)


def sorted_classes(rows, classes=100):
    random = np.random.default_rng(0)
    centres = random.standard_normal((classes, 16), np.float32)
    labels = np.sort(random.integers(classes, size=rows))
    return centres[labels] + random.standard_normal((rows, 16), np.float32), labels


def test_sorted_rows_train_as_they_do_in_memory(store, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 100_000)
    monkeypatch.setattr(on_disk, "READ_BYTES", 50_000)
    rows, labels = sorted_classes(30_000)
    scores = []
    for given in (rows, store(rows)):
        network = fastbp.Network([16, 32, 100], loss="cross_entropy", seed=0, backend="numba")
        network.fit(given, labels, epochs=10, optimizer=fastbp.Adam(0.003))
        scores.append(np.mean(network.predict(rows).argmax(1) == labels))
    assert scores[0] > 0.75
    assert abs(scores[1] - scores[0]) < 0.01


def dataset(rows, labels):
    model = fastbp.Network([rows.shape[1], 1], backend="numba")._model
    observations = observe(
        model.plan, model.backend, shaped_rows(model.plan, model.backend, Given(rows, labels))
    )
    return on_disk.OnDisk(model.engine, observations, lambda: observations)


def test_the_last_batch_of_an_epoch_is_not_from_one_end_of_the_file():
    numbers = np.arange(20 * 2496 + 64)
    data = dataset(Recorded(numbers[:, None]), numbers)
    *_, last = (part.rows for part in data.parts([0], 64))
    assert len(last.X) == 64
    assert np.histogram(last.X, 4, (0, len(numbers)))[0].min() > 5


@pytest.mark.parametrize("count", [2501, 6400, 9973])
def test_every_run_is_a_fair_sample_and_every_epoch_is_new(count):
    numbers = np.arange(count)
    data = dataset(Recorded(numbers[:, None]), numbers)
    sizes = [500, 0, 1, count - 1001, 500]
    first, second = ([run.map(np.array) for run in data.in_order(seed, sizes)] for seed in (1, 2))
    assert [len(run.X) for run in first] == sizes
    assert all(np.array_equal(run.X, run.y) for run in first)
    assert np.array_equal(np.sort(np.concatenate([run.X[:, 0] for run in first])), numbers)
    assert set(first[0].X[:, 0]) != set(second[0].X[:, 0])
    for run in (first[0], first[-1]):
        taken = run.X[:, 0].astype(int)
        # Classes that are sorted, and classes that take turns.
        for classes in (8 * taken // count, taken % 8):
            assert np.bincount(classes, minlength=8).min() > 35


@pytest.mark.parametrize(("count", "slab_bytes"), [(1000, 100), (1001, 1700), (997, 10**6)])
def test_a_copy_holds_the_buckets_of_blocks_of_several_rows(monkeypatch, count, slab_bytes):
    monkeypatch.setattr(buckets, "FEWEST_BLOCKS", 8)
    assignment = buckets.Assignment(count, row_bytes=20, bucket_bytes=1000)
    stored = engine.Rows(lazy.from_store(Recorded(X[:count]), np.asarray), X[:count].copy())
    copied = buckets.Buckets(stored, assignment, X.dtype, slab_bytes)
    copied.prepare()
    numbers = [
        assignment.rows(bucket, slice(0, assignment.cycles)) for bucket in range(assignment.buckets)
    ]
    assert assignment.block_rows == 6
    assert sorted(np.concatenate(numbers)) == list(range(count))
    for bucket, own in enumerate(numbers):
        blocks = [copied.read(bucket, cycles) for cycles in engine.spans(assignment.cycles, 4)]
        assert assignment.size(bucket, slice(0, assignment.cycles)) == len(own)
        assert np.array_equal(np.concatenate([block.X for block in blocks]), X[own])
        assert np.array_equal(np.concatenate([block.y for block in blocks]), X[own])


def trained(rows, calls=(3,)):
    network = CASE.network("numba")
    for epochs in calls:
        network.fit(rows, Y, epochs=epochs, batch_size=70)
    return parameters(network)


def test_the_bits_depend_neither_on_the_store_nor_on_the_calls(store, monkeypatch):
    wanted = trained(Recorded(X))
    for rows in (X, X.astype(np.int8), X.astype(">f8")):
        assert np.array_equal(trained(store(rows), calls=(1, 2)), wanted)
    # A mapped file that leaves the page cache after the first epoch.
    answers = iter([True, False])
    monkeypatch.setattr(buckets, "_is_cached", lambda mapped: next(answers))
    assert np.array_equal(trained(store(X)), wanted)


@pytest.mark.parametrize("cached", [True, False])
def test_views_of_a_mapped_file(tmp_path, monkeypatch, cached):
    monkeypatch.setattr(buckets, "_is_cached", lambda mapped: cached)
    np.save(tmp_path / "X.npy", np.asfortranarray(np.hstack([X, X])[::-1]))
    view = np.load(tmp_path / "X.npy", mmap_mode="r")[::-1, :5]
    for rows in (view, np.asarray(view), np.lib.stride_tricks.as_strided(view)):
        assert np.array_equal(trained(rows), trained(Recorded(X)))


@pytest.mark.parametrize(
    ("file_options", "options"),
    [
        ({"userblock_size": 512}, {}),
        ({"driver": "core"}, {}),
        ({}, {"chunks": (700, 2), "compression": "gzip"}),
        ({}, {"chunks": (3000, 1), "compression": "gzip"}),
    ],
)
def test_layouts_of_hdf5(tmp_path, file_options, options):
    with pytest.importorskip("h5py").File(tmp_path / "X.h5", "w", **file_options) as file:
        rows = file.create_dataset("X", X.shape, X.dtype, **options)
        assert np.array_equal(trained(rows), trained(Recorded(0 * X)))
        rows[:-1], rows[-1] = X[:-1], X[-1]
        assert np.array_equal(trained(rows), trained(Recorded(X)))
        (tmp_path / "X.h5").unlink()
        (tmp_path / "X.h5").write_bytes(bytes(10**6))
        assert np.array_equal(trained(rows), trained(Recorded(X)))


def test_a_store_is_read_once_for_a_fit_and_by_whole_chunks():
    rows = Recorded(X)
    rows.chunks = (70, 5)
    trained(rows)
    assert [row for read in rows.reads for row in read] == list(range(3000))
    assert all(read.start % 70 == 0 for read in rows.reads)


def test_rows_that_fit_in_a_window_train_exactly_as_in_memory(store, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 10**6)
    assert np.array_equal(trained(store(X)), trained(X))


def test_with_no_room_for_a_copy(tmp_path, monkeypatch):
    wanted, network = trained(Recorded(X)), CASE.network("numba")
    before = pickle.dumps(network)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"needs room for a temporary copy.*set TMPDIR"):
        network.fit(Recorded(X), Y)
    assert pickle.dumps(network) == before

    monkeypatch.setattr(buckets, "_is_cached", lambda mapped: False)
    np.save(tmp_path / "X.npy", X)
    assert np.array_equal(trained(np.load(tmp_path / "X.npy", mmap_mode="r")), wanted)


def test_a_disk_that_fills_up_during_the_copy(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: Full())
    with pytest.raises(OSError, match="filled up: set TMPDIR"):
        trained(Recorded(X))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a folder in memory")
def test_the_copy_is_not_put_in_memory(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert temporary.folder_with_room(1000) == temporary.SPARE_FOLDER


def test_memory_does_not_grow_with_the_rows_on_disk(monkeypatch):
    # The order of the buckets does grow, by an integer for each.
    monkeypatch.setattr(on_disk, "READ_BYTES", 50_000)
    monkeypatch.setattr(windows, "WINDOW_BYTES", 800_000)
    network, peaks = CASE.network("numba"), []
    for copies in (200, 200, 800):
        rows, labels = Recorded(np.tile(X, (copies, 1))), Recorded(np.tile(Y, copies))
        rows.reads = labels.reads = type("Forgetful", (), {"append": lambda self, rows: None})()
        tracemalloc.start()
        network.fit(rows, labels, epochs=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def chunks(sizes, *arrays):
    return list(zip(*(np.split(array, np.cumsum(sizes)) for array in arrays), strict=True))


def test_chunks_of_any_size_train_as_the_whole_does(backend):
    network, other = CASE.network(backend), CASE.network(backend)
    options = {"epochs": 2, "batch_size": 128, "shuffle": False, "class_weight": {0: 2}, "l2": 0.1}
    history = network.fit(chunks([1, 0, 50, 2000], X, Y, 1e9 * WEIGHTS + 1e6), **options)
    assert_close(
        history.loss, other.fit(X, Y, sample_weight=1e9 * WEIGHTS + 1e6, **options).loss, 1e-5
    )
    assert_close(parameters(network), parameters(other), 1e-5)


class Once:
    def __init__(self):
        self.generator = iter(chunks([1000], X, Y))

    def __iter__(self):
        return self.generator


def test_a_spent_generator_is_an_error():
    network = CASE.network("numba")
    assert len(network.fit(iter(Once()), epochs=1).loss) == 1
    with pytest.raises(TypeError, match="an iterator, which is spent after one"):
        network.fit(iter(Once()), epochs=2)
    with pytest.raises(ValueError, match="got none: is it a spent generator"):
        network.fit(Once(), epochs=2)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ((X * np.nan, Y), "X, in a run of its chunks, must be finite"),
        ((X, Y + 1), "y must hold class labels"),
        ((X, np.eye(3)[Y]), "the first one's kind of y"),
        (X, r"must give chunks \(X, y\)"),
    ],
)
def test_a_bad_chunk_loses_nothing(last, message):
    network = CASE.network("numba")
    before = pickle.dumps(network)
    with pytest.raises((ValueError, TypeError), match=message):
        network.fit([(X, Y), last])
    assert pickle.dumps(network) == before


def test_a_bad_out():
    network, square = CASE.network("numba"), np.zeros((3000, 5), np.float32)
    for out, message in [
        (np.zeros((3000, 1)), r"out must be floats of shape \(3000, 3\)"),
        (np.zeros((3000, 3), int), "out must be floats"),
        ([], "out must be an array"),
        (square[:, :3], "must not share memory"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            network.predict(square, out=out)
