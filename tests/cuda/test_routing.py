"""When the fused route is refused: for the card, for a kernel's needs, or by its self-check."""

import sys

import pytest

import fastbp
from fastbp_kernels.cuda.codegen import compiler

from ..helpers import Case, assert_close, assert_same_gradients

CASE = Case(loss="cross_entropy", rows=100)
X, Y = CASE.data()
WANTED = CASE.reference().gradients(X, Y)


def reason_for_per_layer(network):
    route = network.route()
    assert route.name == "per-layer"
    return route.reason


@pytest.mark.parametrize("capability", [75, 100])
def test_an_untested_architecture_gets_no_triton_kernel(emulator, capability):
    """For sm_100, Triton 3.6 would make this network's kernel a single `trap`."""
    emulator.capability, case = capability, Case((54, 64, 64, 7), "relu", "cross_entropy", rows=150)
    (X, y), network = case.data(), case.network("cupy")
    assert_same_gradients(network.gradients(X, y), case.reference().gradients(X, y), 1e-5)
    network.fit(X, y, epochs=1, batch_size=150)
    assert reason_for_per_layer(network).endswith(f"sm_90, sm_120, not sm_{capability}")
    assert emulator.calls["kernel fused"] == 0


@pytest.mark.cuda_offline
@pytest.mark.usefixtures("fused_emulator")
def test_networks_that_cannot_be_fused(monkeypatch):
    assert "not float64" in reason_for_per_layer(CASE.network("cupy", "float64"))
    wide = fastbp.Network([784, 128, 10], backend="cupy")
    assert "too many to keep on chip" in reason_for_per_layer(wide)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "Triton is not installed" in reason_for_per_layer(CASE.network("cupy"))


@pytest.mark.cuda_offline
@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        ({"shared_bytes": 300_000}, "300,000 bytes of shared memory, of 232,448"),
        ({"spilled_bytes": 2000}, "spills 2,000 bytes"),
        ({"tensor_columns": 896}, "896 columns of tensor memory, and can have 512"),
        ({"scratch_bytes": 128}, "128 bytes of scratch memory"),
    ],
)
def test_a_kernel_that_needs_too_much_is_never_loaded(fused_emulator, monkeypatch, needs, reason):
    binary = compiler.Binary(b"", 0, 0, 0, 0)._replace(**needs)
    monkeypatch.setattr(compiler, "build", lambda *_: binary)
    assert reason in reason_for_per_layer(CASE.network("cupy"))


@pytest.mark.cuda_offline
def test_a_kernel_with_too_many_threads_is_never_launched(fused_emulator):
    network = CASE.network("cupy")
    fused_emulator.most_threads = 16
    assert "no room for the kernel's 32 threads" in reason_for_per_layer(network)
    assert fused_emulator.calls["kernel fused"] == 0


@pytest.fixture
def sabotage(fused_emulator, monkeypatch):
    """A function that has some text replaced in the source of every Triton kernel."""
    build = compiler.build

    def replace(old, new):
        def build_another(kernel, target):
            body = tuple(line.replace(old, new) for line in kernel.body)
            return build(kernel._replace(body=body), target)

        monkeypatch.setattr(compiler, "build", build_another)

    return replace


@pytest.mark.cuda_offline
@pytest.mark.parametrize(
    ("precision", "old", "new"),
    [
        pytest.param("bf16", "= (trip *", "= (tl.minimum(trip, 0) *", id="later trips"),
        pytest.param("bf16", "in range(0, programs", "in range(0, 1", id="the update's sums"),
        pytest.param("bf16", "tile_math.quick_tanh", "float('nan') * tl.exp", id="NaN"),
        pytest.param("full", "split(v", "split(1.0001 * v", id="a small error"),
        pytest.param("tf32", "tl.load(coefficients", "1.005 * tl.load(coefficients", id="in tf32"),
        pytest.param("bf16", "tl.load(coefficients", "1.015 * tl.load(coefficients", id="in bf16"),
    ],
)
def test_the_self_check_notices(sabotage, precision, old, new):
    sabotage(old, new)
    with pytest.warns(RuntimeWarning, match="disagrees with the reference"):
        reason = reason_for_per_layer(CASE.network("cupy", precision=precision))
    assert reason.startswith("the fused update" if "programs" in old else "the fused kernel")


@pytest.mark.cuda_offline
@pytest.mark.parametrize(
    ("new", "message"), [("tl.exp", "disagrees with the reference"), ("tl.nothing", "failed")]
)
def test_a_kernel_that_fails_its_self_check_is_not_used(fused_emulator, sabotage, new, message):
    sabotage("tile_math.tanh", new)
    network = CASE.network("cupy")
    with pytest.warns(RuntimeWarning, match=message):
        assert_same_gradients(network.gradients(X, Y), WANTED, 1e-5)
    with pytest.warns(RuntimeWarning, match=message):
        assert_close(network.predict(X), CASE.reference().predict(X), 1e-5)
    assert message in reason_for_per_layer(network)
    fused_emulator.calls.clear()
    CASE.network("cupy").gradients(X, Y)
    assert fused_emulator.calls["kernel fused"] == 0
