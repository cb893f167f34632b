"""The one command for a machine with a card, rehearsed on the emulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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
    run = rehearse(tmp_path / "out", "ceilings", "sweep", carried=tmp_path)
    assert run.returncode == 0, run.stdout
    table = (tmp_path / "out" / "table.md").read_text(encoding="utf-8")
    assert run.stdout.endswith(table)
    assert "| ceilings | bf16 | copy" in table
    assert "(ieee 16×8)" in table
    assert len(list((tmp_path / "out").iterdir())) <= 8


def test_it_keeps_the_path_and_fails_loudly(tmp_path):
    (tmp_path / "platformdirs.py").write_text("raise ImportError('a broken wheel')")
    run = rehearse(tmp_path / "out", "ceilings", carried=tmp_path)
    assert run.returncode == 1
    assert "FAILED: exit status 1, after ImportError: a broken wheel" in run.stdout
    assert "Traceback" in (tmp_path / "out" / "errors.txt").read_text(encoding="utf-8")
