import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fastbp

from ..custom_formulas import SQUARED, TANH
from ..helpers import Case, assert_close, parameters

CASE = Case(loss=fastbp.Huber(2))
X, Y = CASE.data()
OPTIONS = {"epochs": 2, "batch_size": 8, "dropout": 0.2}
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def path(tmp_path):
    network = CASE.network("numba")
    network.fit(X, Y, **OPTIONS)
    network.save(tmp_path / "network.safetensors")
    return tmp_path / "network.safetensors"


def test_training_resumes_in_a_new_process_to_the_same_bits(path):
    np.savez(path.with_name("rows.npz"), X=X, y=Y)
    program = (
        "import fastbp, numpy; network = fastbp.load('network.safetensors', 'numba'); "
        f"network.fit(**numpy.load('rows.npz'), **{OPTIONS}); network.save('network.safetensors')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=path.parent, check=True)
    unbroken = CASE.network("numba")
    unbroken.fit(X, Y, **OPTIONS | {"epochs": 4})
    assert np.array_equal(parameters(fastbp.load(path)), parameters(unbroken))


@pytest.mark.parametrize("optimizer", [fastbp.SGD(), fastbp.Adam()])
def test_a_file_from_one_backend_opens_on_another(backend, path, optimizer):
    network = fastbp.load(path, backend=backend)
    network.fit(X, Y, epochs=1, optimizer=optimizer)
    network.save(path)
    other = fastbp.load(path, backend="numpy")
    assert np.array_equal(parameters(other), parameters(network))
    for each in (network, other):
        each.fit(X, Y, shuffle=False, optimizer=optimizer, **OPTIONS)
    assert_close(parameters(other), parameters(network), 1e-6)


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
@pytest.mark.parametrize("version", [1, 2])
def test_what_each_version_stored_opens_and_trains_on(version, suffix):
    """These files are never to be written again."""
    file = STORED / f"version{version}.{suffix}"
    expected = json.loads(file.with_suffix(".json").read_text())
    is_pickle = file.suffix == ".pickle"
    network = (
        pickle.loads(file.read_bytes())
        if is_pickle
        else fastbp.load(file, "numpy", formulas=[TANH])
    )
    assert_close(network.predict(expected["X"]), expected["before"], 1e-12)
    network.fit(expected["X"], expected["y"], epochs=1, dropout=0.3)
    assert_close(network.predict(expected["X"]), expected["after"], 1e-12)


def test_a_pickle_holds_no_training_data():
    network = CASE.network("numba")
    network.fit(np.tile(X, (1000, 1)), np.tile(Y, (1000, 1)), epochs=1)
    assert len(pickle.dumps(network)) < 3000


def test_custom_formulas_come_from_the_caller(path):
    network = Case(activation=TANH, loss=SQUARED).network("numpy")
    network.save(path)
    loaded = fastbp.load(path, "numpy", formulas=[SQUARED, TANH])
    assert loaded.gradients(X, Y).loss == network.gradients(X, Y).loss
    with pytest.raises(
        ValueError, match=r"needs the custom loss 'my squared': pass it in formulas="
    ):
        fastbp.load(path, formulas=[TANH])
    impostor = fastbp.Activation(lambda xp, z: z, lambda xp, z, a: 1, "my tanh")
    with pytest.raises(ValueError, match="'my tanh': the one given has other values"):
        fastbp.load(path, formulas=[SQUARED, impostor])


def test_a_truncated_or_foreign_file(path):
    whole = path.read_bytes()
    for content in (b"", whole[:5], whole[:100], whole[:-1], pickle.dumps(X), b"\xff" * 99):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is cut short, or is not a safetensors file"):
            fastbp.load(path)
    safetensors.numpy.save_file({"a": X}, path)
    with pytest.raises(ValueError, match="not one that fastbp saved"):
        fastbp.load(path)
    with pytest.raises(FileNotFoundError):
        fastbp.load(path.with_name("none"))


def architecture(**changes):
    plain = {"layers": [5, 9, 3], "activation": ["tanh"], "loss": "huber", "output": "identity"}
    return {"architecture": json.dumps(plain | {"dtype": "float32"} | changes)}


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"version": "5"}, {}, "has format version 5, and this fastbp reads up to 4: upgrade"),
        (architecture(layers=[40_000, 40_000, 3]), {}, "inconsistent: its tensor"),
        (architecture(dtype="float64"), {}, "inconsistent: its tensor"),
        (architecture(loss="__import__('os')"), {}, "inconsistent.*loss must be one of"),
        ({"architecture": "{"}, {}, "inconsistent"),
        ({"training": "[]"}, {}, "inconsistent"),
        ({}, {"biases.1": None}, "its tensor 'biases.1' is missing"),
        ({}, {"optimizer": np.zeros((2, 5), np.float32)}, "its tensor 'optimizer'"),
        ({}, {"optimizer": np.zeros((1, 84), np.float32)}, "does not suit its kind, 'adam'"),
        ({}, {"optimizer": np.full((2, 84), np.inf, np.float32)}, "state must be finite"),
        ({}, {"biases.1": np.full(3, np.nan, np.float32)}, "parameters must be finite"),
        ({}, {"extra": X}, "its tensor 'extra'"),
    ],
)
def test_an_inconsistent_or_newer_file(path, metadata, tensors, message):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    tensors = safetensors.numpy.load(path.read_bytes()) | tensors
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, path, metadata)
    with pytest.raises(ValueError, match=message):
        fastbp.load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits and signals")
@pytest.mark.parametrize(
    "mishap",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))",
        "os.fsync = lambda file: os.kill(os.getpid(), 9)",
    ],
)
def test_a_full_disk_or_a_kill_leaves_the_old_file(path, mishap):
    before = path.read_bytes()
    program = "import fastbp, os, resource, sys; network = fastbp.Network([99, 9]); "
    program += f"{mishap}; network.save(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert result.returncode == -9 or f"File too large: '{path}'" in result.stderr
    assert path.read_bytes() == before
    fastbp.Network([2, 2]).save(path)
    assert list(path.parent.iterdir()) == [path]


def test_threads_that_save_to_one_path_do_not_fail_each_other(path):
    networks = [fastbp.Network([2, n], backend="numpy") for n in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda network: network.save(path), networks * 5))
    assert fastbp.load(path).layers in [network.layers for network in networks]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    network = CASE.network("numpy")
    for call in (network.save, fastbp.load, lambda path: network.fit(X, Y, checkpoint=path)):
        with pytest.raises(ValueError, match="must be a regular file"):
            call(pipe)
    assert pipe.is_fifo()


def test_a_write_protected_file_is_not_replaced(path):
    before = path.read_bytes()
    path.chmod(0o444)
    program = "import fastbp, sys; fastbp.Network([2, 2], backend='numpy').save(sys.argv[1])"
    # Root may write anywhere, except in a user namespace where it has no identity.
    prefix = ["unshare", "--user"] if os.access(path, os.W_OK) else []
    command = [*prefix, sys.executable, "-c", program, path]
    assert "PermissionError" in subprocess.run(command, capture_output=True, text=True).stderr
    assert path.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_keeps_a_link_and_a_private_mode(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    fastbp.Network([2, 2]).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, fastbp.load(path).layers) == (
        True,
        0o600,
        [2, 2],
    )
    assert len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize("crash_after", [1, 4])
def test_a_checkpoint_resumes_the_same_call(backend, tmp_path, crash_after):
    options = OPTIONS | {
        "epochs": 40,
        "validation": (X[:9], Y[9:18]),
        "patience": 5,
        "optimizer": fastbp.Adam(0.05),
    }
    unbroken, resumed, path = CASE.network(backend), CASE.network(backend), tmp_path / "checkpoint"
    wanted = unbroken.fit(X, Y, **options)
    with pytest.raises(ZeroDivisionError):
        CASE.network(backend).fit(
            X,
            Y,
            checkpoint=path,
            callback=lambda h: len(h.loss) == crash_after and 1 / 0,
            **options,
        )
    seen = []
    options |= {"checkpoint": path, "callback": lambda history: seen.append(len(history.loss))}
    for network in (resumed, CASE.network(backend)):
        assert network.fit(X, Y, **options) == wanted
        assert np.array_equal(parameters(network), parameters(unbroken))
    # An epoch whose callback has failed is not saved, so it is taken again.
    assert seen == list(range(crash_after, len(wanted.loss) + 1))


def test_a_checkpoint_never_replaces_something_else(path):
    other = path.with_name("other")
    Case(activation="relu").network("numpy").fit(X, Y, epochs=1, checkpoint=other)
    path.with_name("notes").write_text("mine")
    for name, message in [
        ("other", "another architecture"),
        ("notes", "not a safetensors"),
        (path.name, "not a checkpoint"),
    ]:
        before = path.with_name(name).read_bytes()
        with pytest.raises(ValueError, match=message):
            CASE.network("numpy").fit(X, Y, checkpoint=path.with_name(name))
        assert path.with_name(name).read_bytes() == before


def test_an_ensemble_whose_description_is_too_long_for_a_header(tmp_path):
    rows = np.random.default_rng(0).normal(size=(3, 30_000))
    one, other = (fastbp.Network([fastbp.Scaled(x), 1], backend="numpy") for x in (rows, rows + 1))
    ensemble = fastbp.Ensemble([one, other, *[one] * 10])
    ensemble.save(tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "numpy") as file:
        assert len(json.dumps(file.metadata())) < 100
    assert (tmp_path / "file").stat().st_size < 2 * 12 * 3 * 30_000 * 4
    loaded = fastbp.load(tmp_path / "file", "numpy")
    assert np.array_equal(loaded.predict(rows, each=True), ensemble.predict(rows, each=True))


def set_at(*keys_and_value):
    """An edit of a file's tensors and documents."""
    *keys, last, value = keys_and_value

    def edit(parts):
        for key in keys:
            parts = parts[key]
        parts[last] = value

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_at("architecture", "loss", "rows", 0, 1, 10**9), "its loss is for the sizes"),
        (set_at("architecture", "loss", "rows", 0, 2, 10**9), "its loss is for the sizes"),
        (set_at("architecture", "layers", -1, 10**7), "does not fit"),
        (set_at("layers.0.spread", 2, 0), "spreads must be above 0"),
        (set_at("optimizer", (1, 0), -1), "mean squares must not be negative"),
        (set_at("training", "frozen", 3), "frozen must be at most 2"),
        (set_at("training", "frozen", ["weights.9"]), "each name in frozen"),
        (set_at("training", "steps", 10**30), "steps must be"),
        (set_at("training", "seed", "one"), "seed must be an integer"),
        (set_at("training", "columns", "X", ["a", "b"]), "one for each column"),
        (set_at("history.validation_loss", np.ones(1)), "one for each epoch"),
        (set_at("run", "best_epoch", 2), "best epoch must be in range"),
        (set_at("run", "best_epoch", 1), "best epoch must have parameters"),
        (set_at("run", "settings", None), "settings must be a mapping"),
        (set_at("run", "digests", "data", 5), "digests must be mappings"),
    ],
)
def test_an_edited_checkpoint_is_refused_by_name(tmp_path, edit, message):
    path, loss = tmp_path / "run", fastbp.RowLoss(lambda xp, row: sum(a * a for a in row.a))
    fastbp.Network([fastbp.Scaled(X), 4, 3], loss=loss).fit(X, epochs=2, checkpoint=path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    documents = {name: json.loads(metadata[name]) for name in ("architecture", "training", "run")}
    edit(parts := safetensors.numpy.load_file(path) | documents)
    metadata |= {name: json.dumps(parts.pop(name)) for name in documents}
    safetensors.numpy.save_file(parts, path, metadata)
    with pytest.raises(ValueError, match=f"run is inconsistent.*{message}"):
        fastbp.load(path, formulas=[loss])


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: fastbp.Ensemble([net, net])])
def test_a_file_without_the_state_of_training(tmp_path, wrap):
    model, path = wrap(CASE.network("numpy")), tmp_path / "file"
    model.fit(X, Y, **OPTIONS)
    model.save(path, training=False)
    assert not any("optimizer" in name for name in safetensors.numpy.load_file(path))
    loaded = fastbp.load(path, "numpy")
    assert np.array_equal(loaded.predict(X), model.predict(X))
    assert loaded.fit(X, Y, **OPTIONS) == model.fit(X, Y, restart=True, **OPTIONS)


@pytest.mark.parametrize(("saved", "other"), [(5e-12, 1e-12), (1, 1 + 1e-9)])
def test_load_takes_the_formula_that_was_saved_however_near_another_is(tmp_path, saved, other):
    def scaling(factor):
        return fastbp.Formula(lambda xp, row: [row.a[0], factor * xp.tanh(row.a[0])])

    right, wrong = scaling(saved), scaling(other)
    fastbp.Network([2, 1, right]).save(tmp_path / "network")
    assert fastbp.load(tmp_path / "network", formulas=[wrong, right]).layers[-1] is right
    with pytest.raises(ValueError, match="other values"):
        fastbp.load(tmp_path / "network", formulas=[scaling(2 * saved)])
