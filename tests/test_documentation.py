"""Every example runs, and so does the Python of each page, from top to bottom."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastbp

from .mpi_launcher import ISOLATED, MPIEXEC

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code(page, language="python"):
    return "\n".join(
        re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


def run(command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example(example, tmp_path):
    launcher = [*ISOLATED, MPIEXEC, "-n", "2"] if example.stem == "cluster" else []
    printed = run([*launcher, sys.executable, example], tmp_path)
    if example.stem == "burgers":  # The manual says that it has five digits.
        assert float(printed.split()[-1]) < 5e-5
    if example.stem == "robertson":
        assert float(printed.split()[-1]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda path: path.name)
def test_a_page(page, tmp_path):
    run([sys.executable, "-c", code(page)], tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gfortran"), reason="it needs gfortran")
def test_the_call_from_fortran(tmp_path):
    page = ROOT / "docs/deployment.md"
    last_line = "print(*net.predict([[0.5, 0.25]])[0], net.jacobian([[0.5, 0.25]])[0, 0, 1])"
    wanted = run([sys.executable, "-c", f"{code(page)}\n{last_line}"], tmp_path).split()[-3:]
    (tmp_path / "main.f90").write_text(code(page, "fortran"))
    printed = run(["sh", "-ec", code(page, "sh")], tmp_path).split()
    assert list(map(float, printed)) == pytest.approx(list(map(float, wanted)), rel=1e-12)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    names = [*fastbp.__all__, *(f"schedules.{name}" for name in fastbp.schedules.__all__)]
    missing = {name for name in names if f"::: fastbp.{name}\n" not in pages}
    assert missing == {"schedules.Schedule"}  # That is only the name of a type.
