"""The CPU's scratch memory stays within its bound, for any widths and threads."""

import pytest
from hypothesis import example, given, settings

import fastbp
from fastbp_kernels.cpu import backend, threads
from fastbp_kernels.cpu.codegen.target import host
from fastbp_kernels.cpu.planning import multiplication, programs, scheduling
from fastbp_kernels.cpu.runtime.program import Sharing

from .. import strategies
from ..cpu.test_other_cpus import check
from ..helpers import Case


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("count", [1, 8, 64])
@pytest.mark.parametrize(
    "layers", [[64, 256, 50_000], [4, 10**6, 1], [10**6, 2, 2], [3000, 3000, 9], [784, 1024, 10]]
)
def test_the_bound(monkeypatch, layers, count, rounds):
    monkeypatch.setattr(backend, "host", lambda: host()._replace(rounds=rounds))
    monkeypatch.setattr(threads, "cores", lambda: count)
    model = fastbp.Network(layers, backend="numba", threads=count)._model
    for rows in (5, 256, 100_000):
        program = model.engine.usual_program("fit", fastbp.Adam().stages(), False, rows)
        gradient = model.theta.nbytes
        assert program._workspace_bytes <= gradient + 100e6 + count * 4e6


@pytest.fixture
def late_packing(monkeypatch):
    """Small networks then pack their weights as large ones do for a single tile."""
    late = Sharing(144, 2, splits_steps=False, shares_packing=False, packs_late=True)
    monkeypatch.setattr(scheduling, "sharing", lambda *_, **__: late)
    monkeypatch.setattr(multiplication, "PANEL_BYTES", 1 << 12)


@pytest.fixture
def little_room(monkeypatch):
    """Small networks are then planned as large ones are."""

    def forget():
        for cached in (scheduling.sharing, programs.prediction, programs.gradient, programs.steps):
            cached.cache_clear()

    monkeypatch.setattr(programs, "is_large", lambda plan: True)
    monkeypatch.setattr(scheduling, "SCRATCH_BYTES", 1 << 15)
    monkeypatch.setattr(multiplication, "PANEL_BYTES", 1 << 12)
    monkeypatch.setattr(multiplication, "BLOCK_BYTES", 1 << 12)
    forget()
    yield
    forget()


@pytest.mark.usefixtures("little_room", "guards")
@settings(max_examples=25)
@given(case=strategies.cases())
def test_a_program_with_no_room_for_copies(case):
    check(case, "float64")


@pytest.mark.usefixtures("late_packing", "guards")
@settings(max_examples=25)
@given(case=strategies.cases())
@example(case=Case((150, 3, 400, 70, 2, 300), rows=211))
def test_a_program_that_packs_late(case):
    check(case, "float64")
