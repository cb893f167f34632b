"""`precision="bf16"` on the CPU, against NumPy on rounded factors.

A CPU without the instructions runs the same programs, with those instructions spelled out.
"""

import pickle
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import fastbp
from fastbp_kernels.backend import ArrayBackend
from fastbp_kernels.cpu import backend
from fastbp_kernels.cpu.codegen import bfloat16, compiler
from fastbp_kernels.cpu.codegen.target import describe, host
from fastbp_kernels.cpu.microkernels.copies import Pack, Round
from fastbp_kernels.cpu.microkernels.products import OuterProducts
from fastbp_kernels.cpu.runtime.program import Sharing

from .. import blocks
from ..cpu_checks import packs_within_tiles, shared_as
from ..helpers import Case, assert_close, assert_same_gradients, flat, parameters
from ..targets import TARGETS

TOLERANCE = 5e-4
"""A last bit of float32 can tip a value over to the next bfloat16. Not rounding gives 3e-3."""

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
ZEN, GRAVITON = (X86, "znver4", "+avx512f,+avx512bf16"), (ARM, "neoverse-v1", "+neon")


def rounded(array):
    """To 8 significant bits, with ties to even."""
    fraction, exponent = np.frexp(np.float64(array))
    return np.ldexp(np.rint(256 * fraction), exponent - 8)


def round_on(monkeypatch, target):
    """Networks then round as if this were the CPU. No setting asks for that where it is slow."""
    monkeypatch.setattr(backend, "host", lambda: target._replace(rounds=True))
    case = Case((40, 40), rows=101)
    assert "Round(" in case.network("numba").source("predict", rows=case.rows)


@pytest.fixture
def rounding(monkeypatch):
    """Both the CPU's kernels and the NumPy reference round. Batches must have over 64 rows."""

    def matmul(self, a, b, out=None):
        is_large = min(*a.shape, *b.shape) >= 32
        return np.matmul(*(map(rounded, (a, b)) if is_large else (a, b)), out=out)

    round_on(monkeypatch, host())
    monkeypatch.setattr(ArrayBackend, "matmul", matmul)


def check(case, order="C", **options):
    (X, y), network, reference = case.data(), case.network("numba", **options), case.reference()
    X, weights = np.asarray(X, order=order), case.sample_weight()
    got, wanted = (
        each.gradients(X, y, sample_weight=weights, inputs=True) for each in (network, reference)
    )
    assert_same_gradients(got, wanted, TOLERANCE)
    assert_close(got.inputs, wanted.inputs, TOLERANCE)
    assert_close(network.predict(X), reference.predict(X), TOLERANCE)
    before = parameters(reference)
    for each in (network, reference):
        each.fit(X, y, epochs=1, batch_size=case.rows, optimizer=fastbp.SGD(1.0))
    assert_close(parameters(network) - before, parameters(reference) - before, TOLERANCE)


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize("name", ["host", "avx2"])
@settings(max_examples=8)
@given(m=st.integers(65, 400), n_in=st.integers(32, 140), n_out=st.integers(32, 140))
@example(m=67, n_in=1101, n_out=1030)
def test_each_product(name, m, n_in, n_out):
    ops = fastbp.get_backend("numba")
    ops._backend = backend.CpuBackend(target=TARGETS.get(name, host())._replace(rounds=True))
    A, D, W = blocks.rows(m, n_in), blocks.rows(m, n_out, 1), blocks.rows(n_out, n_in, 2)
    A[:, 0] = 1 + 2**-8 * np.arange(m)  # Every other one is a tie.
    b = W[:, 0].copy()
    assert_close(ops.forward(A, W, b)[0], rounded(A) @ rounded(W).T + b, 1e-5)
    assert_close(ops.backward(D, W), rounded(D) @ rounded(W), 1e-5)
    assert_close(m * flat(ops.reduce(D, A)), flat([rounded(D).T @ rounded(A), D.sum(0)]), 1e-5)


@pytest.mark.usefixtures("rounding", "guards")
@settings(max_examples=12)
@given(
    layers=st.lists(st.sampled_from([3, 20, 32, 33, 64, 131]), min_size=3, max_size=4),
    rows=st.sampled_from([65, 96, 193, 300]),
    order=st.sampled_from("CF"),
    count=st.sampled_from([1, 2, 3]),
    splits_steps=st.booleans(),
    partitions=st.sampled_from([1, 3]),
)
@example(layers=[131, 257, 33], rows=193, order="F", count=2, splits_steps=True, partitions=1)
@example(layers=[131, 33, 3], rows=65, order="C", count=3, splits_steps=True, partitions=3)
@example(layers=[33, 64, 131], rows=300, order="F", count=3, splits_steps=False, partitions=3)
def test_threads_sharing_either_way(layers, rows, order, count, splits_steps, partitions):
    sharing = Sharing(
        48,
        count,
        splits_steps,
        partitions_per_thread=partitions,
        shares_packing=splits_steps or partitions == 1,
    )
    # With no workers the caller does each share in turn, so a clash shows every time.
    with shared_as(lambda rows: sharing), threadpool_limits(1, "fastbp"):
        check(Case(tuple(layers), rows=rows), order)


@pytest.mark.usefixtures("rounding", "guards")
@pytest.mark.parametrize(
    "layers", [(71, 533, 531), pytest.param((35, 2051, 2053), marks=pytest.mark.slow)]
)
def test_a_program_that_packs_a_block_at_a_time(layers):
    """The first is read by a single tile, and the second is too large for a copy."""
    case = Case(layers, rows=101)
    assert packs_within_tiles(case.network("numba", threads=1), "predict", case.rows)
    check(case, threads=1)


@pytest.mark.slow
@pytest.mark.usefixtures("rounding", "guards")
@pytest.mark.parametrize("name", TARGETS)
def test_each_blocking(monkeypatch, name):
    round_on(monkeypatch, TARGETS[name])
    check(Case((71, 133, 35), rows=301))


@pytest.mark.usefixtures("rounding")
def test_blocks_and_derivatives():
    layers = [blocks.scaled(3), 40, fastbp.Residual(65), fastbp.LayerNorm(), 33, 2]
    network = blocks.network(layers, "tanh", backend="numba")
    reference = blocks.network(layers, "tanh", backend="numpy", dtype="float64")
    X, loss = blocks.rows(201, 3), fastbp.RowLoss(lambda xp, row: row.laplacian[0] ** 2)
    got, wanted = (each.gradients(X, loss=loss) for each in (network, reference))
    assert_close(blocks.everything(got), blocks.everything(wanted), 2 * TOLERANCE)
    assert_close(network.jacobian(X), reference.jacobian(X), TOLERANCE)


@pytest.mark.usefixtures("rounding")
@pytest.mark.parametrize("bits", [0x7F800000, 0x7F800001, 0x7FFFFFFF])
def test_rounding_hides_no_bad_input(bits):
    case = Case((70, 40, 2), rows=101)
    X, y = case.data()
    X.view(np.uint32)[100, 69] = bits
    for call in (lambda net: net.predict(X), lambda net: net.gradients(X, y)):
        with pytest.raises(ValueError, match="X"):
            call(case.network("numba"))


def test_only_float32_networks_that_ask_are_rounded(monkeypatch):
    monkeypatch.setattr(bfloat16, "pays", lambda target: True)
    case = Case((40, 40, 2), rows=101)
    X, _ = case.data()
    network, exact = case.network("numba", precision="bf16"), case.reference().predict(X)
    assert 1e-4 < np.abs(network.predict(X) - exact).max() < 1e-1
    assert np.array_equal(pickle.loads(pickle.dumps(network)).predict(X), network.predict(X))
    assert_close(network.to("numba", precision="tf32").predict(X), exact, 1e-5)
    assert_close(case.network("numba", "float64", precision="bf16").predict(X), exact, 1e-12)
    monkeypatch.setattr(bfloat16, "pays", lambda target: False)
    assert_close(case.network("numba", precision="bf16").predict(X), exact, 1e-5)


def test_which_cpus_round():
    slow = [(X86, "sapphirerapids", ZEN[2]), ("arm64-apple-darwin", "apple-m2", "+neon")]
    without = [(X86, "znver3", "+avx"), (ARM, "neoverse-n1", "+neon")]
    assert all(bfloat16.pays(describe(*cpu)) for cpu in (ZEN, GRAVITON))
    assert not any(bfloat16.pays(describe(*cpu)) for cpu in slow + without)


@pytest.mark.parametrize(
    ("cpu", "conversion", "dot", "count"),
    [(ZEN, "vcvtne2?ps2bf16", "vdpbf16ps", 24), (GRAVITON, "bfcvtn", "bfdot", 20)],
)
def test_the_kernels_use_the_instructions(cpu, conversion, dot, count):
    target, dtype = describe(*cpu), np.dtype("f")
    for kernel in (Round(dtype), Pack(dtype, False, True, True), Pack(dtype, True, True, True)):
        assert re.search(conversion, compiler.assembly(kernel, target))
    code = compiler.assembly(OuterProducts(dtype, paired=True), target)
    loops = re.split(r"\n\.?LBB\w+:|\n\s*(?:j\w+|b\.\w+|cbnz)\s", code)
    loop = max(loops, key=lambda lines: lines.count(dot))
    assert loop.count(dot) == count
    assert not re.search(r"%rsp|\[sp", loop)


@pytest.mark.usefixtures("rounding")
def test_fourier_phases_are_not_rounded():
    X, layers = blocks.rows(200, 32), [fastbp.Fourier(32, 32), 1]
    wanted = fastbp.Network(layers, seed=0, backend="numpy", dtype="float64").predict(X)
    assert_close(fastbp.Network(layers, seed=0, backend="numba").predict(X), wanted, 1e-3)
