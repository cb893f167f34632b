import functools
import gc

import pytest
from hypothesis import HealthCheck, settings

import fastbp
from fastbp_kernels.cuda import routing

from . import emulator as emulation
from .emulator import selection
from .guards import guards  # noqa: F401 (It is a fixture.)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@functools.cache
def real_gpu():
    return fastbp.backends()["cupy"]


def pytest_addoption(parser):
    parser.addoption(
        "--only-gpu-skips", action="store_true", help="fail if any other test is skipped"
    )
    parser.addoption("--emulate-all", action="store_true", help="emulate every case of each test")


def pytest_configure():
    # It has to be there before any test imports CuPy. It has cards only within its fixtures.
    if not emulation.obstacle():
        emulation.install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    selection.mark(items, everything=config.getoption("--emulate-all"))


def _does_not_apply(test):
    """scikit-learn skips its check of `decision_function` for a classifier that has none."""
    return "[TabularClassifier(" in test and test.endswith("_format_decision_function]")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--only-gpu-skips") and reporter:
        for report in reporter.stats.get("skipped", []):
            needs_gpu = {"gpu", "not_emulated"}.intersection(getattr(report, "keywords", ()))
            if not needs_gpu and not _does_not_apply(report.nodeid):
                reporter.write_line(f"\nskipped, but not for want of a GPU: {report.nodeid}")
                session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not real_gpu().usable:
        pytest.skip(f"no GPU: {real_gpu().reason}")


@pytest.fixture
def emulator():
    """The emulated machine, with cards of sm_75, which take only the per-layer route."""
    if emulation.obstacle():
        pytest.skip(emulation.obstacle())
    # When CuPy runs out of memory it collects garbage, and earlier tests' would make room.
    gc.freeze()
    try:
        with emulation.emulated_gpu(capability=75) as machine:
            yield machine
    finally:
        gc.unfreeze()


@pytest.fixture
def fused_emulator(emulator):
    """The same with cards of sm_90, which take the fused route."""
    pytest.importorskip("triton")
    emulator.capability = 90
    return emulator


def backend_name(request):
    """For a fixture's parameter. One such as "sm_90" plugs in an emulated card of that kind."""
    if not request.param.startswith("sm_"):
        return request.param
    machine = request.getfixturevalue("emulator" if request.param == "sm_75" else "fused_emulator")
    machine.capability = int(request.param.removeprefix("sm_"))
    return "cupy"


GPU = pytest.param("cupy", marks=pytest.mark.gpu)
SM_89 = pytest.param("sm_89", marks=pytest.mark.cuda_offline)
SM_90 = pytest.param("sm_90", marks=pytest.mark.cuda_offline)


@pytest.fixture(params=["numpy", "numba", "sm_75", GPU])
def backend(request, monkeypatch):
    if request.param == "cupy" and hasattr(request.function, "hypothesis"):
        # Each drawn architecture would take seconds to compile. `fused_gpu` draws a few.
        monkeypatch.setattr(routing, "fused_kernel", lambda *_: "the architecture is drawn")
    return backend_name(request)


@pytest.fixture(params=["numpy", "numba", "sm_75", SM_89, SM_90, GPU])
def every_route(request):
    """A backend's name, for tests so small that the fused kernels can be emulated too."""
    return backend_name(request)


@pytest.fixture(params=["sm_75", GPU])
def cupy(request):
    """The module, with an emulated card or a real one."""
    backend_name(request)
    return pytest.importorskip("cupy")


@pytest.fixture
def only_fused(monkeypatch):
    """The test fails if any call falls back on the per-layer route."""
    pytest.importorskip("triton")
    choose = routing.fused_kernel

    def insist(*arguments):
        kernel = choose(*arguments)
        assert not isinstance(kernel, str), f"not fused: {kernel}"
        return kernel

    monkeypatch.setattr(routing, "fused_kernel", insist)


@pytest.fixture(params=[SM_90, GPU])
def fused_gpu(request, only_fused):
    return backend_name(request)
