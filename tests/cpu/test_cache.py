"""Whatever happens to the kernel cache, the worst outcome is a recompile."""

import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llvmlite
import numpy as np
import pytest

import fastbp
from fastbp_kernels import cache
from fastbp_kernels.cpu.codegen import compiler
from fastbp_kernels.cpu.microkernels.copies import Prefetch

from ..targets import TARGETS

USE = (
    "import fastbp; "
    "print(fastbp.Network.from_arrays([[[2]]], [[1]], backend='numba').predict([[3]]))"
)
ENTRY = "from fastbp_kernels.cache import cached; print(len(cached('a', lambda: bytes(9999))))"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTBP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(program):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", program], stdout=subprocess.PIPE, text=True
    )


def output(process):
    return process.communicate(timeout=500)[0].strip()


def test_a_damaged_entry_heals(folder):
    cache.cached("other", lambda: b"other")
    (other,) = folder.iterdir()
    cache.cached("a", lambda: b"right")
    (entry,) = set(folder.iterdir()) - {other}
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"!", other.read_bytes()):
        entry.write_bytes(damaged)
        assert cache.cached("a", lambda: b"right") == cache.cached("a", pytest.fail) == b"right"


def test_a_folder_that_cannot_be_written(folder, monkeypatch):
    folder.write_text("a file is in the way")
    assert cache.cached("a", lambda: b"right") == b"right"


@pytest.mark.skipif(os.name != "posix", reason="needs the password database")
def test_no_home(monkeypatch, tmp_path):
    for name in ("FASTBP_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert cache.cached("a", lambda: b"right") == b"right"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits and signals")
@pytest.mark.parametrize(
    ("mishap", "first"),
    [
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))", "9999"),
        ("import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)", ""),
    ],
)
def test_a_full_disk_or_a_kill_during_a_write(mishap, first):
    assert output(python(f"{mishap}; {ENTRY}")) == first
    assert output(python(ENTRY)) == "9999"


@pytest.mark.slow
def test_eight_processes_compiling_at_once():
    assert [output(process) for process in [python(USE) for _ in range(8)]] == ["[[7.]]"] * 8
    assert output(python(f"import sys; sys.modules['numba'] = None; {USE}")) == "[[7.]]"


def test_each_version_and_cpu_has_its_own_entry(folder, monkeypatch):
    def entries_after(target):
        monkeypatch.setattr(compiler, "_loaded", {})
        compiler.address(Prefetch(np.dtype("f"), False), target)
        return len(list(folder.iterdir()))

    target = TARGETS["neon"]
    older = target._replace(cpu="nehalem" if target.is_x86 else "cortex-a53")
    assert [entries_after(each) for each in (target, target, older)] == [1, 1, 2]
    changes = [
        (llvmlite, "__version__", "99"),
        (llvmlite.binding, "llvm_version_info", (99, 0, 0)),
        (np, "__version__", "99"),
        (cache, "EXTENSION_SUFFIXES", [".cpython-314t-x86_64-linux-gnu.so"]),
    ]
    for count, change in enumerate(changes, start=3):
        monkeypatch.setattr(*change)
        assert entries_after(target) == count
    monkeypatch.setattr(cache, "_source_digest", lambda: "a later fastbp")
    monkeypatch.setattr(cache, "_IMPORTED_SOURCE", "a later fastbp")
    assert entries_after(target) == count + 1


def test_nothing_is_stored_after_an_upgrade_under_a_running_process(folder, monkeypatch):
    monkeypatch.setattr(cache, "_source_digest", lambda: "a later fastbp")
    assert cache.cached("a", lambda: b"mixed") == b"mixed"
    assert list(folder.iterdir()) == []


def test_installations_without_source_share_nothing(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "frozen" / "cache.pyc"))
    monkeypatch.setattr(cache, "_IMPORTED_SOURCE", cache._source_digest())
    assert (cache.cached("a", lambda: b"old"), cache.cached("a", lambda: b"new")) == (
        b"old",
        b"new",
    )


def test_it_is_the_users_own(folder, monkeypatch):
    cache.cached("a", bytes)
    assert os.name != "posix" or folder.stat().st_mode & 0o077 == 0
    monkeypatch.delenv("FASTBP_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.folder().is_relative_to(Path.home())
    assert cache.folder().parent != Path(tempfile.gettempdir())


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777])
def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(folder, mode):
    cache.cached("a", lambda: b"planted")
    (entry,) = folder.iterdir()
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="other users may be able to write"):
        assert cache.cached("a", lambda: b"right") == b"right"
    assert entry.read_bytes().endswith(b"planted")


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_an_entry_that_others_can_write_to_is_replaced(folder):
    cache.cached("a", lambda: b"planted")
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    usual = os.umask(0)
    try:
        assert cache.cached("a", lambda: b"right") == cache.cached("a", pytest.fail) == b"right"
    finally:
        os.umask(usual)


def test_nothing_is_loaded_from_another_users_folder(folder, monkeypatch, tmp_path):
    cache.cached("a", lambda: b"planted")
    if sys.platform == "win32":
        monkeypatch.setattr(Path, "home", lambda: tmp_path / "my home")
        monkeypatch.setattr("platformdirs.user_cache_path", lambda: tmp_path / "my caches")
    elif os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.warns(UserWarning, match="other users may be able to write"):
        assert cache.cached("a", lambda: b"right") == b"right"


def test_entries_that_are_long_unused_are_deleted_and_nothing_else(folder):
    def entry(description):
        before = set(folder.glob("*"))
        cache.cached(description, description.encode)
        (new,) = set(folder.iterdir()) - before
        return new

    unused, used, recent = entry("unused"), entry("used"), entry("recent")
    unfinished, users = unused.with_suffix("." + "0" * 32), [folder / "notes", folder / ("0" * 64)]
    for file in (unfinished, *users):
        file.write_text("text")
    last_month = time.time() - 31 * 24 * 3600
    for file in (unused, used, unfinished, *users):
        os.utime(file, (last_month, last_month))
    cache.cached("used", pytest.fail)

    before = set(folder.iterdir())
    assert output(python(ENTRY)) == "9999"
    assert before & set(folder.iterdir()) == {used, recent, *users}


@pytest.mark.parametrize("is_enabled", [False, True])
def test_compiling_leaves_the_garbage_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        compiler.object_code(Prefetch(np.dtype("f"), False), TARGETS["neon"])
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_sweep_over_a_constant_compiles_nothing_new(folder):
    def use(slope):
        leaky = fastbp.Activation(
            lambda xp, z: xp.maximum(z, z * slope), lambda xp, z, a: xp.where(z > 0, 1, slope)
        )
        weights = [np.ones((40, 1)), np.ones((1, 40))]
        network = fastbp.Network.from_arrays(weights, [np.zeros(40), [0]], leaky, backend="numba")
        X = -np.ones((100, 1))
        assert network.predict(X) == pytest.approx(-40 * slope, rel=1e-5)
        slopes = network.gradients(X, np.zeros(100)).biases[0]
        assert slopes == pytest.approx(-40 * slope * slope, rel=1e-5)
        return len(compiler._loaded), len(list(folder.glob("*")))

    assert use(0.1) == use(0.2) == use(0.987654)


@pytest.mark.slow
def test_numbas_debugging_settings_do_not_reach_the_driver(monkeypatch):
    for name in ("NUMBA_DISABLE_JIT", "NUMBA_BOUNDSCHECK", "NUMBA_DEBUGINFO"):
        monkeypatch.setenv(name, "1")
    assert output(python(f"{USE}; import numba; print(numba.config.DISABLE_JIT)")) == "[[7.]]\n1"
