"""Real jobs on this host. The checks are in `ranks`."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from ..mpi_launcher import ISOLATED, MPIEXEC

pytestmark = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and the mpich wheel"
)


def launch(ranks, scenario, folder):
    job = [
        MPIEXEC,
        "-n",
        str(ranks),
        sys.executable,
        "-m",
        "mpi4py",
        "-m",
        "tests.ranks",
        scenario,
        folder,
    ]
    return subprocess.run(
        [*ISOLATED, *job],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=200,
    )


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "scenario",
    [
        "equality",
        "errors",
        "users_functions",
        "ensemble",
        pytest.param("emulated_cards", marks=pytest.mark.slow),
    ],
)
def test_a_job(tmp_path, ranks, scenario):
    result = launch(ranks, scenario, tmp_path)
    assert (result.returncode, result.stdout.count("passed")) == (0, ranks), result.stderr


@pytest.mark.slow
def test_cards_add_up_through_mpi_if_a_rank_has_no_nccl(tmp_path):
    result = launch(2, "emulated_cards_without_nccl", tmp_path)
    assert (result.returncode, result.stdout.count("passed")) == (0, 2), result.stderr


def test_a_killed_rank_ends_the_job_and_a_second_run_resumes(tmp_path):
    killed = launch(2, "checkpointed", tmp_path)
    assert (killed.returncode != 0, (tmp_path / "died").exists()) == (True, True), killed.stderr
    result = launch(2, "checkpointed", tmp_path)
    assert (result.returncode, result.stdout.count("passed")) == (0, 2), result.stderr
