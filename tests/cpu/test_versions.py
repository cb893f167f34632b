"""A Numba or an llvmlite that cannot work is named in the error."""

import importlib.metadata
import subprocess
import sys

import llvmlite
import pytest

from fastbp_kernels.cpu.codegen import compiler
from fastbp_kernels.cpu.codegen.target import host


class Uncompilable:
    auto_vectorise = False

    def source(self, target):
        raise AttributeError("Numba has moved something")


def test_an_llvmlite_that_is_too_old():
    program = (
        "import llvmlite, fastbp; llvmlite.__version__ = '0.43.0'; "
        "fastbp.Network([1, 1], backend='numpy').predict([[1]]); print('numpy works'); "
        "fastbp.Network([1, 1], backend='numba').predict([[1]])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "numpy works"
    assert "llvmlite 0.43.0" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("numba", "llvmlite_version"), [("0.60.0", "0.44.0"), ("0.61.2", "0.50.0"), ("1.0rc1", "1.0")]
)
def test_a_failure_under_other_versions_names_them(monkeypatch, numba, llvmlite_version):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: numba)
    monkeypatch.setattr(llvmlite, "__version__", llvmlite_version)
    with pytest.raises(ImportError, match=f"found Numba {numba} and llvmlite {llvmlite_version}"):
        compiler.address(Uncompilable(), host())


def test_the_installed_versions_are_not_blamed():
    with pytest.raises(AttributeError, match="moved"):
        compiler.address(Uncompilable(), host())
