"""What `precision` changes on each route, and what it must leave exact."""

import numpy as np
import pytest

import fastbp

from ..helpers import Case, assert_close, assert_same_gradients, parameters

CASE = Case(loss="cross_entropy", rows=100)
X, Y = CASE.data()
WANTED = CASE.reference().gradients(X, Y)


@pytest.mark.parametrize(
    ("capability", "precision", "compute"),
    [
        (90, "full", "PEDANTIC"),
        (90, "tf32", "FAST_TF32"),
        (90, "bf16", "FAST_16BF"),
        (100, "bf16", "FAST_16BF"),
        (75, "bf16", "PEDANTIC"),
    ],
)
def test_cublas_is_told_the_precision(emulator, capability, precision, compute):
    emulator.capability = capability
    network = fastbp.Network([300, 2], backend="cupy", precision=precision)
    emulator.compute_types.clear()
    network.gradients(np.ones((2, 300)), np.ones((2, 2)))
    assert emulator.compute_types == {f"32F_{compute}"}


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 3e-3), ("bf16", 3e-2)])
def test_lower_precision_is_close_but_not_the_same(fused_gpu, precision, tolerance):
    gradients = CASE.network(fused_gpu, precision=precision).gradients(X, Y)
    assert_same_gradients(gradients, WANTED, tolerance)
    assert abs(parameters(gradients) - parameters(WANTED)).max() > 1e-6


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_fused_fourier_phases_are_not_rounded(fused_gpu, precision):
    layers, points = [fastbp.Fourier(2, 8, scale=100), 1], X[:40, :2]
    network = fastbp.Network(layers, seed=0, backend=fused_gpu, precision=precision)
    assert_close(network.predict(points), network.to("numpy").predict(points), 1e-3)


def test_cublas_computes_fourier_phases_in_full(emulator):
    emulator.capability = 90
    network = fastbp.Network([fastbp.Fourier(2, 300), 2], backend="cupy", precision="bf16")
    emulator.compute_types.clear()
    network.predict(np.ones((2, 2)))
    assert emulator.compute_types == {"32F_PEDANTIC", "32F_FAST_16BF"}


def test_a_cpu_computes_in_full_precision():
    assert_same_gradients(CASE.network("numba", precision="bf16").gradients(X, Y), WANTED, 1e-5)
