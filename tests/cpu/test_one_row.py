"""The numbers and the machine code of `to_function`."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import fastbp
from fastbp_kernels.cpu import function
from fastbp_kernels.cpu.codegen import compiler
from fastbp_kernels.cpu.codegen.one_row import row_kernel
from fastbp_kernels.cpu.codegen.target import describe, host
from fastbp_kernels.one_row import Member

from .. import blocks, one_row
from ..guards import guarded
from ..helpers import assert_close
from ..targets import PLATFORMS, TARGETS


def results(net, X):
    return [np.array(list(map(net.to_function(task), X))) for task in ("predict", "jacobian")]


def kernel_of(net, jacobian, target):
    return row_kernel([Member(net._model.plan, net._model.theta)], jacobian, target)[0]


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=8)
@given(net=one_row.networks())
def test_each_blocking_against_pytorch(monkeypatch, name, net):
    monkeypatch.setattr(function, "host", lambda: TARGETS[name])
    X = one_row.rows_for(net)
    one_row.check(results(net, X), one_row.by_pytorch(net, X), net.dtype)


@pytest.mark.slow
@settings(max_examples=60)
@given(one_row.networks())
def test_many_networks_against_pytorch(net):
    X = one_row.rows_for(net)
    one_row.check(results(net, X), one_row.by_pytorch(net, X), net.dtype)


@settings(max_examples=15)
@given(one_row.unusual_networks())
def test_parts_and_unknown_blocks(net):
    X = blocks.rows(4, 5)
    one_row.check(results(net, X), (net.predict(X), net.jacobian(X)), net.dtype)


@pytest.mark.parametrize("make", one_row.ENSEMBLES)
def test_an_ensemble_gives_its_mean(make):
    ensemble, X = make()
    one_row.check(results(ensemble, X), one_row.of_ensemble(ensemble, X), "float32")


@pytest.mark.parametrize("hidden", [[], [8]])
def test_what_predict_refuses_gives_nan(hidden):
    for result in results(*one_row.refused_rows(hidden)):
        assert np.isnan(result).all()


@pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@settings(max_examples=6)
@given(net=one_row.networks())
def test_the_kernel_keeps_to_its_memory_and_reads_no_stale_scratch(at_end, net):
    f, x = net.to_function("jacobian"), one_row.rows_for(net)[0]
    sizes = f._kernel.signature.scratch_bytes, len(f._weights), f(x).nbytes
    scratch, weights, out = arrays = [guarded(size, at_end) for size in sizes]
    scratch[:], weights[:], out[:] = 0xFF, f._weights, 0xFF
    scratch[: x.nbytes] = x.view(np.uint8)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(f._addresses[0])(
        *(a.ctypes.data for a in arrays)
    )
    assert_close(out.view(net.dtype), f(x).ravel(), 0)


@pytest.mark.parametrize("jacobian", [False, True])
def test_the_code_grows_with_neither_widths_nor_members(jacobian):
    def lines(width, count):
        net = fastbp.Network([width, width, width], "tanh", backend="numpy")
        members = [Member(net._model.plan, net._model.theta)] * count
        return row_kernel(members, jacobian, host())[0].text.count("\n")

    assert lines(1024, 5) == lines(256, 2)


@pytest.mark.parametrize("name", TARGETS)
def test_the_kernel_needs_no_library(name):
    net = blocks.network([[fastbp.Embedding(3, 2), 900], 1], backend="numpy")
    members = [Member(net._model.plan, net._model.theta)] * 2
    kernel, _ = row_kernel(members, True, TARGETS[name])
    assert not re.search("memset|memcpy|memmove|floor", compiler.assembly(kernel, TARGETS[name]))


def load_for_each_platform():
    net = blocks.network([one_row.FIRST_LAYERS[4], 19, 3], "gelu", "cross_entropy")
    for target in (describe(*platform) for platform in PLATFORMS):
        kernel = kernel_of(net, True, target)
        print(compiler.load(compiler.object_code(kernel, target), kernel, target) != 0, flush=True)


@pytest.mark.slow
def test_each_platforms_objects_load():
    # LLVM aborts the process on an object that it cannot load.
    program = f"from {__name__} import load_for_each_platform as load; load()"
    report = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert report.split() == [b"True"] * len(PLATFORMS)
