"""The one command for a machine with a card, rehearsed on the emulator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import sweep
from benchmarks.workloads import NAMED
from fastbp_kernels.cuda.codegen import compiler, kernels

pytestmark = pytest.mark.cuda_offline
pytest.importorskip("triton")
pytest.importorskip("cupy")


def rehearse(out, *parts, carried):
    path = os.pathsep.join([str(carried), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--out", out, "--parts", *parts],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_it_ends_with_one_table(tmp_path):
    run = rehearse(tmp_path / "out", "ceilings", "auto", "sweep", carried=tmp_path)
    assert run.returncode == 0, run.stdout
    table = (tmp_path / "out" / "table.md").read_text(encoding="utf-8")
    assert run.stdout.endswith(table)
    assert "| ceilings | bf16 | copy" in table
    assert "(ieee 16×8)" in table
    assert "| auto | tabular start-up | empty caches: " in table
    assert re.search(r"tabular epoch \| numba .*, cupy .*, auto .*; on numba", table)
    assert len(list((tmp_path / "out").iterdir())) <= 8


def test_it_keeps_the_path_and_fails_loudly(tmp_path):
    (tmp_path / "platformdirs.py").write_text("raise ImportError('a broken wheel')")
    run = rehearse(tmp_path / "out", "ceilings", carried=tmp_path)
    assert run.returncode == 1
    assert "FAILED: exit status 1, after ImportError: a broken wheel" in run.stdout
    assert "Traceback" in (tmp_path / "out" / "errors.txt").read_text(encoding="utf-8")


def test_it_names_every_missing_package_before_it_starts_a_part(tmp_path):
    hidden = "import sys; sys.modules.update(platformdirs=None, tqdm=None, hypothesis=None)"
    (tmp_path / "sitecustomize.py").write_text(hidden)
    run = rehearse(tmp_path / "out", "ceilings", "tests", carried=tmp_path)
    assert run.returncode == 1
    assert run.stdout.startswith("missing packages: platformdirs, tqdm, hypothesis\n")
    assert "the whole part" not in run.stdout


def test_the_sweep_tries_small_tiles_and_a_second_stage():
    tabular = NAMED["tabular"]
    first, *others = sweep.candidates(tabular, "bf16")
    assert first._replace(tile_rows=16) in others
    assert first._replace(pipeline_stages=2) in others
    for stages in (1, 2):
        kernel = kernels.generate(sweep.job_of(tabular), first._replace(pipeline_stages=stages))
        assert ("cp.async" in compiler.translate(kernel, 90).asm["ptx"]) == (stages == 2)
