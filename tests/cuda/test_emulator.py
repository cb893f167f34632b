"""The emulator is strict where a card is: it catches a planted fault of each kind."""

import gc
import multiprocessing
import re

import numpy as np
import pytest

from fastbp_kernels.cuda import engine

from ..emulator import images
from ..helpers import Case, assert_close

NUMBERS = np.arange(64, dtype=np.float32)


@pytest.fixture
def cupy(emulator):
    return pytest.importorskip("cupy")


@pytest.fixture
def ruined(emulator):
    """For a test that ends with a ruined context, as it should."""
    yield
    assert emulator.fault
    emulator.plug_in(emulator.capability)


def test_work_waits_until_something_waits_for_it(emulator, cupy):
    array = cupy.zeros(64, np.float32)
    array.get()
    with cupy.cuda.Stream(non_blocking=True) as other:
        array += 1
    assert not other.done
    assert not array.get().any()
    cupy.cuda.get_current_stream().wait_event(other.record())
    assert array.get().all()
    assert emulator.is_idle


def test_a_blocking_stream_takes_turns_with_the_default_stream(cupy):
    array = cupy.zeros(64, np.float32)
    with cupy.cuda.Stream():
        array += 1
    assert (array.get() == 1).all()


def test_pinned_memory_is_read_when_the_copy_runs(cupy):
    pinned, stream = pytest.importorskip("cupyx").empty_pinned(64, np.float32), cupy.cuda.Stream()
    for source, wanted in [(pinned, -NUMBERS), (NUMBERS.copy(), NUMBERS)]:
        array, source[:] = cupy.empty(64, np.float32), NUMBERS
        array.set(source, stream=stream)
        source[:] = -NUMBERS
        assert np.array_equal(array.get(), wanted)


@pytest.mark.parametrize("missing", [None, "Stream.wait_event", "Event.synchronize"])
def test_streaming_rows_needs_each_of_its_waits(cupy, monkeypatch, missing):
    """One is for a chunk to arrive, and the other for its buffers to be free again."""
    monkeypatch.setattr(engine, "UPLOADED_ELEMENTS", 1)
    case = Case(rows=1024)
    (X, y), network = case.data(), case.network("cupy")
    if missing:
        monkeypatch.setattr(f"cupy.cuda.{missing}", lambda *_: None)
    loss = network.gradients(X, y).loss
    assert (loss == pytest.approx(case.reference().gradients(X, y).loss, 1e-5)) == (not missing)


def test_fresh_memory_is_not_zero(cupy):
    with cupy.cuda.using_allocator(None):
        assert np.isnan(cupy.empty(64, np.float32).get()).all()


@pytest.mark.usefixtures("ruined")
def test_an_illegal_address_shows_at_the_next_wait_and_sticks(cupy):
    with cupy.cuda.using_allocator(None):
        array = cupy.zeros(64, np.float32)
    cupy.lib.stride_tricks.as_strided(array, (65,)).fill(1)
    for call in (array.get, array.get, lambda: cupy.cuda.Memory(8), cupy.cuda.Device().synchronize):
        with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
            call()


@pytest.mark.usefixtures("ruined")
def test_a_kernel_cannot_reach_another_cards_memory(cupy):
    with cupy.cuda.Device(1):
        array = cupy.empty(64, np.float32)
    here = cupy.cuda.UnownedMemory(array.data.ptr, array.nbytes, array, device_id=0)
    with pytest.raises(RuntimeError, match="on another card"):
        (cupy.ndarray(64, np.float32, cupy.cuda.MemoryPointer(here, 0)) + 1).get()


def recorded(cupy, work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


@pytest.mark.usefixtures("ruined")
@pytest.mark.parametrize(
    ("dropped", "message"), [("kernel", "has been unloaded"), ("array", "nothing is allocated")]
)
def test_a_graph_keeps_neither_its_kernels_nor_its_memory(cupy, dropped, message):
    with cupy.cuda.using_allocator(None):
        owned = {"array": cupy.zeros(64, np.float32)}
    owned["kernel"] = cupy.ElementwiseKernel("", "float32 y", "y += 1", "increment")
    graph = recorded(cupy, lambda: owned["kernel"](owned["array"]))
    assert not owned["array"].get().any()
    graph.launch()
    assert owned["array"].get().all()

    del owned[dropped]
    cupy.clear_memo()
    gc.collect()
    graph.launch()
    with pytest.raises(RuntimeError, match=message):
        cupy.cuda.get_current_stream().synchronize()


def test_a_capture_cannot_wait(cupy):
    with pytest.raises(RuntimeError, match="CAPTURE_UNSUPPORTED"):
        recorded(cupy, lambda: cupy.cuda.get_current_stream().synchronize())


def test_memory_runs_out_and_comes_back(emulator, cupy):
    cupy.get_default_memory_pool().free_all_blocks()
    emulator.capacity = emulator.used_bytes + (3 << 20)
    first = cupy.cuda.Memory(2 << 20)
    with pytest.raises(RuntimeError, match="OUT_OF_MEMORY"):
        cupy.cuda.Memory(2 << 20)
    del first
    assert cupy.cuda.Memory(2 << 20).ptr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_context_does_not_survive_a_fork(cupy):
    def child():
        with pytest.raises(RuntimeError, match="INITIALIZATION_ERROR"):
            array.get()

    array = cupy.asarray(NUMBERS)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert np.array_equal(array.get(), NUMBERS)


@pytest.mark.cuda_offline
@pytest.mark.usefixtures("fused_emulator", "ruined")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"bar\.sync\s+0;", "", "a race in shared memory: a warp"),
        (r"fence\.proxy\.async[^;]*;", "", "no proxy fence"),
        (r"\bret;", "trap;", "the kernel has trapped"),
        (r"(ld\.global\.b32.*\+) 0", r"\1 2", "misaligned"),
    ],
    ids=["barriers", "fences", "a trap", "alignment"],
)
def test_a_fault_in_a_fused_kernels_ptx(monkeypatch, old, new, message):
    ptx_at = images.ptx_at

    def sabotaged(address):
        ptx = ptx_at(address)
        return re.sub(old, new, ptx) if ".entry fused" in ptx else ptx

    monkeypatch.setattr(images, "ptx_at", sabotaged)
    network = Case((16, 64, 16)).network("cupy", precision="bf16")
    with pytest.warns(RuntimeWarning, match=message), pytest.raises(RuntimeError, match=message):
        network.route("predict")


def test_one_load_may_read_several_allocations(cupy):
    with cupy.cuda.using_allocator(None):
        a, b = cupy.asarray(NUMBERS), cupy.asarray(-NUMBERS)
    choose = cupy.ElementwiseKernel("T a, T b", "T y", "y = *(i % 2 ? &a : &b)", "choose")
    assert np.array_equal(choose(a, b).get(), np.where(NUMBERS % 2, NUMBERS, -NUMBERS))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log1p", "sin", "tanh", "floor", "sqrt", "argmax", "sum"])
def test_cupys_functions_give_numpys_results(cupy, name, dtype):
    """NVIDIA's mathematics is built from bit tricks and roundings, so it tries the interpreter."""
    x = np.random.default_rng(0).uniform(0, 30, 999).astype(dtype)
    got, wanted = getattr(cupy, name)(cupy.asarray(x)), getattr(np, name)(x)
    assert_close(got, np.asarray(wanted), 4 * np.finfo(dtype).eps)
