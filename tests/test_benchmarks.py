"""The comparison of backends runs where no peer and no tool for benchmarks is installed."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import bounds, environment, results, row_sweep
from benchmarks.contenders import ours
from benchmarks.harness import Timing, flat
from benchmarks.operations import OPERATIONS
from benchmarks.report import Race
from benchmarks.workloads import NARROW, Workload
from fastbp_kernels.cpu.codegen.target import host

WITHOUT_EXTRAS = """
import runpy, sys
for name in "torch jax onnx onnxruntime sklearn matplotlib cpuinfo psutil h5py".split():
    sys.modules[name] = None
runpy.run_module("benchmarks.compare", run_name="__main__")
"""


def compare(*arguments):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


@pytest.fixture
def data(tmp_path):
    random = np.random.default_rng(0)
    np.savez(tmp_path / "rows.npz", X=random.random((300, 5)), y=random.integers(3, size=300))
    return "--data", tmp_path / "rows.npz", "--loss", "cross_entropy", "--out", tmp_path


def test_help():
    assert "--layers" in compare("--help").stdout


def test_own_layers_and_rows(data, tmp_path):
    run = compare("--layers", 5, 8, 3, "--tasks", "gradients", *data)
    assert run.returncode == 0, run.stderr
    for rows in ("1 row", "10 rows", "100 rows", "300 rows"):
        assert f"5-8-3 relu float32, {rows} |" in run.stdout
    timings = json.loads((tmp_path / "timings.json").read_text(encoding="utf-8"))
    assert {"fastbp numba", "fastbp numpy"} <= {t["form"] for t in timings if t["seconds"] > 0}


def test_single_operations_on_one_thread(data, tmp_path):
    run = compare("--layers", 5, 8, 3, "--rows", 9, "--threads", 1, "--tasks", *OPERATIONS, *data)
    assert run.returncode == 0, run.stderr
    setup, races = results.load(tmp_path)
    assert " 1 cores" in setup.machine
    assert [race.task for race in races] == list(OPERATIONS)
    assert all(race.seconds("fastbp numba") > 0 < race.seconds("fastbp numpy") for race in races)


def test_a_sweep_does_not_time_a_wrong_result():
    forms = {"fastbp numba": lambda: np.full(3, np.nan), "fastbp numpy": lambda: np.ones(3)}
    assert row_sweep.timings(forms, 1e-3)[0][1:] == ("fastbp numba", None, "a different result")


def test_a_sweep_stops_before_it_is_too_large_or_slow():
    workload = Workload("narrow", (20, 32, 1), "sigmoid", "logistic", rows=10**7, batch=256)
    assert row_sweep.is_affordable(workload, "gradients")
    assert not row_sweep.is_affordable(workload, "delta")
    assert not row_sweep.is_affordable(workload, "epoch")


def test_the_median_of_runs(tmp_path):
    workload = Workload("small", (2, 1), "relu", "squared_error", rows=1, batch=1)
    setup, folders = results.Setup("", "", [], None, False), [tmp_path / n for n in "abcd"]
    for folder, seconds, task in zip(folders, [9, 2, 1, 1], ["epoch"] * 3 + ["delta"], strict=True):
        folder.mkdir()
        results.save(setup, [Race(workload, task, [Timing("ours", "form", seconds)])], folder)
    _, races = results.median_of_runs(folders[:3])
    assert races == [Race(workload, "epoch", [Timing("ours", "form", 2)])]
    with pytest.raises(ValueError, match="same races"):
        results.median_of_runs(folders)


def test_a_median_does_not_overwrite_its_runs(tmp_path):
    assert "would overwrite" in compare("--median-of", tmp_path, "--out", tmp_path).stderr


def test_peers_that_cannot_be_held_to_avx2_are_named():
    assert environment.avx2_note(["pytorch"]) == "Held to AVX2."
    assert "ONNX Runtime cannot be held" in environment.avx2_note(["pytorch", "onnx_runtime"])


def test_mistakes_are_named(data):
    assert "X must have shape (m, 4)" in compare("--layers", 4, 3, *data).stderr
    assert "pytorch is not installed" in compare("--peers", "pytorch").stderr


def test_the_count_of_a_rows_instructions():
    # With the identity, a prediction is its products alone.
    workload = Workload("linear", (20, 32, 4), "identity", "squared_error", rows=1, batch=1)
    counts, lanes = bounds.instructions(workload, "predict"), host().lanes(np.dtype("f"))
    assert counts == {"multiply": 24 * 32 / lanes, "add": 0, "divide": 0, "other": 0}
    if host().is_x86 and "+fma" in host().features:
        assert (
            bounds.instructions(replace(workload, activation="tanh"), "predict")["divide"]
            == 32 / lanes
        )


@pytest.mark.parametrize("task", [*OPERATIONS, "gradients", "predict", "epoch"])
@pytest.mark.parametrize("workload", NARROW[:3], ids=lambda workload: workload.name)
def test_numpy_by_hand_does_the_same_work(workload, task):
    workload = replace(workload, rows=5000, batch=5000, dtype="float64")
    forms = ours.numpy_forms(workload, task, *workload.problem()[:2])
    assert len(forms) > 1
    # A second epoch's loss shows the first one's step.
    (_, wanted), *others = ((form(), flat(form())) for form in forms.values())
    for _, found in others:
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-12)


def test_the_baseline_is_the_quicker_numpy():
    forms = {"fastbp numpy": 3, "plain NumPy": 4, "plain NumPy, chunks of 2048": 2, "JAX": 5}
    race = Race(NARROW[0], "predict", [Timing("", *each) for each in forms.items()])
    assert (race.numpy_seconds(), race.fastest_peer()) == (2, "JAX")


@pytest.mark.parametrize(
    ("first", "is_kept"),
    [("pass", False), ("import numpy", True), ("os.environ['FASTBP_BENCHMARK_AVX2'] = '1'", True)],
)
def test_only_a_benchmark_drops_a_setting_that_holds_numpy_back(first, is_kept):
    program = f"import os; {first}; import benchmarks; print('ATEN_CPU_CAPABILITY' in os.environ)"
    settings, root = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, Path(__file__).parents[1]
    answer = subprocess.check_output(
        [sys.executable, "-c", program], env=settings, cwd=root, text=True
    )
    assert answer.strip() == str(is_kept)
