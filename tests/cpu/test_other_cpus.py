import os
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastbp
from fastbp_kernels.cpu import backend, threads
from fastbp_kernels.cpu.codegen import compiler
from fastbp_kernels.cpu.codegen.target import describe, host
from fastbp_kernels.cpu.microkernels.elementwise import Elementwise
from fastbp_kernels.cpu.microkernels.products import OuterProducts
from fastbp_kernels.cpu.planning import scheduling
from fastbp_kernels.cpu.runtime import native, workers
from fastbp_kernels.cpu.runtime.program import Sharing
from fastbp_kernels.formulas.activations import TANH
from fastbp_kernels.formulas.tracing import expression_of

from .. import strategies
from ..cpu_checks import check
from ..helpers import (
    DTYPES,
    TOLERANCES,
    Case,
    assert_same_gradients,
    flat,
    parameters,
)
from ..targets import PLATFORMS, TARGETS


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12)
@given(case=strategies.cases())
def test_each_blocking(monkeypatch, name, dtype, case):
    monkeypatch.setattr(backend, "host", lambda: TARGETS[name])
    check(case, dtype)
    sparse = Case((150, 140, 2), rows=900)
    X, y = sparse.data()
    X *= X > 1.5
    wanted = sparse.reference().gradients(X, y)
    assert_same_gradients(sparse.network("numba", dtype).gradients(X, y), wanted, TOLERANCES[dtype])


@pytest.mark.parametrize("absent", [False, True])
@settings(max_examples=60)
@given(
    case=strategies.cases(),
    count=st.sampled_from([2, 3, 7]),
    splits_steps=st.booleans(),
    partitions=st.sampled_from([1, 3]),
)
@example(case=Case((16, 16), rows=193), count=2, splits_steps=False, partitions=1)
@example(case=Case((32, 16, 16), rows=2 * 96 * 3 + 1), count=3, splits_steps=False, partitions=1)
@example(case=Case((4, 70, 3), rows=100), count=2, splits_steps=True, partitions=1)
@example(
    case=Case((2, 11, 9, 12), loss="cross_entropy", rows=200),
    count=3,
    splits_steps=True,
    partitions=1,
)
@example(case=Case((2, 5, 6, 1), rows=200), count=2, splits_steps=False, partitions=3)
def test_any_number_of_threads_sharing_either_way(
    monkeypatch, absent, case, count, splits_steps, partitions
):
    def sharing(demand, rows, *_, **__):
        # Short batches go both ways: odd ones unpacked, and even ones packed.
        return (
            Sharing(64, count, True, packs=False, partitions_per_thread=partitions)
            if rows <= 64 and rows % 2
            else Sharing(
                96,
                count,
                splits_steps,
                partitions_per_thread=partitions,
                shares_packing=splits_steps or partitions == 1,
            )
        )

    monkeypatch.setattr(scheduling, "sharing", sharing)
    # With no workers the caller does each share in turn, so a clash shows every time.
    monkeypatch.setattr(threads, "limit", 1 if absent else count)
    check(case, "float64")


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize("layers", [(3, 20, 17, 24, 2), (2, 9, 12, 10), (1, 5, 6, 1)])
def test_widths_that_would_waste_lanes(layers):
    check(Case(layers, "relu", "logistic", rows=211), "float32")
    check(Case((*layers, layers[1]), "tanh", "cross_entropy", rows=211), "float32")


def test_the_bits_are_the_same_whoever_does_the_work(monkeypatch):
    def results():
        network = case.network("numba", threads=2)
        network.fit(X, y, epochs=2, batch_size=500)
        return flat([network.predict(X[:3]), parameters(network.gradients(X, y))])

    case = Case((300, 400, 3), rows=2000)
    X, y = case.data()
    wanted = results()
    monkeypatch.setattr(threads, "limit", 1)
    assert np.array_equal(results(), wanted)


@pytest.mark.parametrize("absent", [False, True])
@settings(max_examples=25)
@given(
    case=strategies.cases(),
    shape=st.sampled_from([(4, 2), (6, 3), (9, 3), (64, 16), (64, 2)]),
    partitions=st.sampled_from([1, 3]),
)
@example(case=Case((4, 70, 3), rows=2 * 48 + 1), shape=(4, 2), partitions=1)
@example(case=Case((4, 70, 3), rows=5), shape=(64, 16), partitions=1)
def test_groups_of_threads_on_rows_of_their_own(monkeypatch, absent, case, shape, partitions):
    count, groups = shape
    sharing = Sharing(48, count, True, partitions_per_thread=partitions, groups=groups)
    monkeypatch.setattr(scheduling, "sharing", lambda *_, **__: sharing)
    monkeypatch.setattr(threads, "limit", 1 if absent else min(count, 6))
    check(case, "float64")


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize(("count", "limit"), [(2, 1), (2, 2), (5, 3)])
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": fastbp.SGD(0.1), "batch_size": 50},
        {"optimizer": fastbp.AdamW(clip_norm=0.1), "l2": 0.1, "average": 0.9, "batch_size": 33},
        {"dropout": 0.2, "batch_size": 3, "validation": 0.2},
    ],
)
def test_threads_that_each_update_their_own_copy(monkeypatch, count, limit, options):
    def trained(own_updates):
        def sharing(demand, rows, threads, steps=0):
            is_own = own_updates and steps > 1
            return Sharing(48, count, False, shares_packing=False, own_updates=is_own)

        monkeypatch.setattr(scheduling, "sharing", sharing)
        network = case.network("numba", "float64")
        network.frozen = ["biases.1"]
        losses = network.fit(*case.data(), epochs=3, **options).loss
        return [*losses, *parameters(network)]

    case = Case((5, 21, 9, 2), rows=200)
    monkeypatch.setattr(threads, "limit", limit)
    np.testing.assert_allclose(trained(True), trained(False), rtol=1e-12, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [(512, 1024, 1024, 10), (784, 128, 10), (20, 32, 1)])
def test_the_plans_of_64_threads_on_as_many(monkeypatch, layers):
    monkeypatch.setattr(threads, "cores", lambda: 64)
    monkeypatch.setattr(workers, "pool", workers.Pool())
    check(Case(layers, "tanh", rows=1500), "float64", threads=64)


@pytest.mark.slow
@pytest.mark.skipif(not host().is_x86, reason="SSE2 is x86's")
def test_the_sse2_build():
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    report = subprocess.check_output([sys.executable, "-m", "fastbp"], env=environment, text=True)
    assert "128-bit SIMD" in report
    assert float(re.search(r"numba +fused.* (\S+)\n", report)[1]) < 1e-5


@pytest.mark.parametrize(
    ("target", "multiply_add", "count"),
    [
        (("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), r"vfmadd\w+ps.*%zmm", 24),
        (("x86_64-unknown-linux-gnu", "haswell", "+avx"), r"vfmadd\w+ps.*%ymm", 12),
        (("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s", 20),
        (("arm64-apple-darwin", "apple-m1", "+neon"), r"fmla\.4s", 20),
    ],
)
def test_the_inner_loop_is_vector_multiply_adds_with_no_spills(target, multiply_add, count):
    target = describe(*target)
    blocks = re.split(r"\n\.?LBB\w+:", compiler.assembly(OuterProducts(np.dtype("f")), target))
    loops = [re.split(r"\n\s*(?:j\w+|b\.\w+|cbnz)\s", block)[0] for block in blocks]
    loop = max(loops, key=lambda block: len(re.findall(multiply_add, block)))
    assert len(re.findall(multiply_add, loop)) == count
    assert not re.search(r"%rsp|\[sp", loop)


@pytest.mark.parametrize("name", ["DRIVER", "RUN_IN_TEAM", "REPEAT", "COPY"])
def test_numbas_functions_need_no_library_at_run_time(name):
    function = getattr(native, name)
    module = compiler.optimised(function, host())
    undefined = [s.name for s in (*module.functions, *module.global_variables) if s.is_declaration]
    assert [name for name in undefined if not name.startswith("llvm.")] == []
    # LLVM may turn some of its own intrinsics into calls of the C library.
    assert not re.search("memset|memcpy|memmove", compiler.assembly(function, host()))


@pytest.mark.parametrize("name", ["DRIVER", "RUN_IN_TEAM"])
def test_spin_loops_pause(name):
    assert re.search(r"\b(pause|isb)\b", compiler.assembly(getattr(native, name), host()))


def test_the_copy_runs_in_vectors():
    assert re.search(r"store <\d+ x i32>", str(compiler.optimised(native.COPY, host())))


def load_for_each_platform():
    kernel = Elementwise(np.dtype("f"), expression_of(TANH.activate, 1), (False,), False, False)
    for target in (describe(*platform) for platform in PLATFORMS):
        print(compiler.load(compiler.object_code(kernel, target), kernel, target) != 0, flush=True)


def test_each_platforms_objects_load():
    # LLVM aborts the process on an object that it cannot load.
    program = f"from {__name__} import load_for_each_platform as load; load()"
    report = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert report.split() == [b"True"] * len(PLATFORMS)


def test_a_cpu_that_llvm_cannot_name_keeps_its_extensions(monkeypatch):
    for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "generic")
    assert host.__wrapped__().features == llvm.get_host_cpu_features().flatten()
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert host.__wrapped__().features == ""


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("classes", [3, 7, 20])
def test_validation_gives_the_bits_of_a_gradients_loss(name, classes, monkeypatch):
    monkeypatch.setattr(backend, "host", lambda: TARGETS[name])
    case = Case((5, 64, classes), loss="cross_entropy", rows=90)
    network, rows = case.network("numba"), case.data()
    history = network.fit(*rows, epochs=1, optimizer=fastbp.SGD(0), validation=rows)
    assert history.validation_loss == [network.gradients(*rows).loss]


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_float16_is_read_exactly(monkeypatch, name, dtype):
    monkeypatch.setattr(backend, "host", lambda: TARGETS[name])
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    for width, order in [(1, "C"), (3, "C"), (31, "C"), (31, "F")]:
        X = np.array(np.resize(values, (len(values) // width + 1, width)), order=order)
        net = fastbp.Network.from_arrays([np.eye(width)], [np.zeros(width)], dtype=dtype)
        assert np.array_equal(net.predict(X), X)
        X[-1, -1] = np.inf
        with pytest.raises(ValueError, match="must be finite"):
            net.predict(X)
