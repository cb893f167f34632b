"""Every public class and function has an example in its docstring, and the examples run."""

import doctest
import importlib
import inspect

import numpy as np
import pytest

import fastbp

# Each public module, and the package that it needs.
MODULES = {
    "fastbp": "numpy",
    "fastbp.c": "numpy",
    "fastbp.onnx": "onnx",
    "fastbp.schedules": "numpy",
    "fastbp.sklearn": "sklearn",
    "fastbp.torch": "torch",
}


@pytest.fixture(params=MODULES)
def public(request):
    """A module's public classes and functions, by name."""
    pytest.importorskip(MODULES[request.param])
    module = importlib.import_module(request.param)
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: x for name, x in found.items() if inspect.isclass(x) or inspect.isfunction(x)}


def test_each_has_an_example(public):
    assert public
    assert [name for name, each in public.items() if ">>>" not in (each.__doc__ or "")] == []


def test_the_examples_run(public, tmp_path, monkeypatch):
    """They have only the two imports that the reference says they assume."""
    monkeypatch.chdir(tmp_path)
    runner, report = doctest.DocTestRunner(verbose=False), []
    for name, each in public.items():
        for test in doctest.DocTestFinder().find(each, name, globs={"fastbp": fastbp, "np": np}):
            runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
