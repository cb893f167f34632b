"""What goes wrong on Windows and macOS. Every test runs everywhere: `scripts/test-wine` runs them
where files are locked while they are open."""

import errno
import gc
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import fastbp
from fastbp._storage import saving
from fastbp_kernels.arrays import blas

from ..helpers import Case, parameters

CASE = Case((5, 9, 3), rows=200)
X, Y = CASE.data()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.safetensors"


def test_a_save_waits_for_a_reader(path):
    CASE.network("numpy").save(path)
    other = CASE._replace(seed=1).network("numpy")
    with path.open("rb") as reader:
        threading.Timer(0.2, reader.close).start()
        other.save(path)
    assert np.array_equal(parameters(fastbp.load(path, backend="numpy")), parameters(other))


def test_a_reader_that_never_closes_is_named_and_loses_nothing(path, monkeypatch):
    monkeypatch.setattr(saving, "LONGEST_WAIT", 0.05)
    old, new = (CASE._replace(seed=seed).network("numpy") for seed in range(2))
    old.save(path)
    with path.open("rb"):
        if sys.platform == "win32":
            with pytest.raises(PermissionError, match="Another program has the file open"):
                new.save(path)
        else:
            new.save(path)
    stored = parameters(fastbp.load(path, backend="numpy"))
    assert np.array_equal(stored, parameters(old if sys.platform == "win32" else new))
    assert list(path.parent.iterdir()) == [path]


def test_a_checkpoint_is_loaded_again_and_again_during_training(path):
    network, loaded, errors = CASE.network("numpy"), [], []
    is_over = threading.Event()

    def watch():
        while not is_over.wait(0.002):
            try:
                loaded.append(fastbp.load(path, backend="numpy"))
            except Exception as error:
                errors.append(error)

    network.fit(X, Y, epochs=1, checkpoint=path)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        history = network.fit(X, Y, epochs=60, checkpoint=path, callback=lambda _: time.sleep(1e-3))
    finally:
        is_over.set()
        watcher.join()
    assert (len(history.loss), errors) == (60, [])
    assert loaded


def test_a_name_that_is_too_long(tmp_path):
    with pytest.raises(OSError, match="too long") as caught:
        CASE.network("numpy").save(tmp_path / ("n" * 300))
    assert caught.value.errno == errno.ENAMETOOLONG
    assert list(tmp_path.iterdir()) == []


def test_a_folder_or_a_missing_one_is_refused_at_once(tmp_path):
    with pytest.raises(IsADirectoryError):
        CASE.network("numpy").save(tmp_path)
    with pytest.raises(IsADirectoryError):
        fastbp.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing"):
        CASE.network("numpy").save(tmp_path / "missing" / "network.safetensors")


def test_a_file_can_be_deleted_once_it_is_loaded(path):
    saved = CASE.network("numpy")
    saved.save(path)
    loaded = fastbp.load(path, backend="numpy")
    path.unlink()
    assert np.array_equal(parameters(loaded), parameters(saved))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mapped_x_can_be_deleted_after_fit(backend, tmp_path, shuffle):
    np.save(tmp_path / "X.npy", X)
    mapped, network = np.load(tmp_path / "X.npy", mmap_mode="r"), CASE.network(backend)
    reference = weakref.ref(mapped)
    gc.disable()
    try:
        network.fit(mapped, Y, epochs=2, validation=(mapped, Y), shuffle=shuffle)
        network.predict(mapped)
        del mapped
        (tmp_path / "X.npy").unlink()
        assert reference() is None
    finally:
        gc.enable()


def test_fit_with_no_console(monkeypatch):
    # So it is under pythonw, and in an application with only windows.
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert len(CASE.network("numpy").fit(X, Y, epochs=2, progress_bar=True).loss) == 2


def test_what_source_gives_can_be_printed_in_any_code_page(every_route):
    network = fastbp.Network([5, fastbp.LayerNorm(), 9, 3], "tanh", backend=every_route)
    assert network.source().isascii()
    assert repr(network).isascii()


@pytest.mark.parametrize(
    ("dependencies", "wanted"),
    [
        ({"blas": {"name": "accelerate"}}, True),
        ({"blas": {"name": "Accelerate"}}, True),
        ({"blas": {"name": "scipy-openblas"}}, False),
        ({}, False),
    ],
)
def test_accelerate_is_recognised(monkeypatch, dependencies, wanted):
    assert "name" in np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    monkeypatch.setattr(np, "show_config", lambda mode: {"Build Dependencies": dependencies})
    assert blas.is_accelerate.__wrapped__() is wanted
