"""A fixture that puts every array of the CPU's programs against a guard page."""

import ctypes
import mmap
import os

import numpy as np
import pytest

from fastbp_kernels.cpu.runtime.program import Program, Workspace
from fastbp_kernels.cpu.runtime.series import Series


def guarded(size, at_end):
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + start), page, 0) == 0
    return whole[page + (inner - size if at_end else 0) :][:size]


class GuardedWorkspace(Workspace):
    """It starts full of NaN, so that a read of stale memory shows in the result."""

    def __init__(self, program):
        self.size = program._workspace_bytes
        self.memory = guarded(self.size, at_end=True)
        self.memory[:], self.address = 0xFF, self.memory.ctypes.data


class Copies:
    """Guarded copies of the arrays of one native call."""

    def __init__(self, at_end):
        self.at_end, self.pairs = at_end, {}

    def of(self, array):
        if not (isinstance(array, np.ndarray) and array.flags.forc):
            return array
        if id(array) not in self.pairs:
            memory, order = guarded(array.nbytes, self.at_end), "CF"[array.flags.f_contiguous]
            copy = np.ndarray(array.shape, array.dtype, memory, order=order)
            copy[...] = array
            self.pairs[id(array)] = array, copy
        return self.pairs[id(array)][1]

    def of_each(self, arrays):
        return {name: self.of(array) for name, array in arrays.items()}

    def write_back(self):
        for array, copy in self.pairs.values():
            if array.tobytes() != copy.tobytes():
                array[...] = copy


def kind_of(program):
    takes = set(program.arguments)
    if "X" not in takes:
        return "update" if "gradient" in takes else "other"
    return "gradient" if "gradient" in takes else "steps" if "coefficients" in takes else "forward"


@pytest.fixture(params=[False, True], ids=["start", "end"])
def guards(request, monkeypatch):
    """Gives the kinds of program that have run. The test fails if any goes round the guard."""
    if os.name != "posix":
        pytest.skip("needs mprotect")
    kinds, original = set(), {"job": Program.job, "run": Program.run}
    in_series = dict(vars(Series))

    def job(program, spares, *others):
        # Every run of a program packs its job here, whichever way it is started.
        assert spares, "a program ran without the guard"
        assert isinstance(spares[-1], GuardedWorkspace), "a program ran without the guard"
        kinds.add(kind_of(program))
        return original["job"](program, spares, *others)

    def run(program, spares, rows, batch_rows, arrays):
        copies, workspaces = Copies(request.param), [GuardedWorkspace(program)]
        total = original["run"](program, workspaces, rows, batch_rows, copies.of_each(arrays))
        copies.write_back()
        return total

    def copies_of(series):
        return vars(series).setdefault("copies", Copies(request.param))

    def add_program(series, program, spares, rows, batch_rows, arrays):
        arrays, workspaces = copies_of(series).of_each(arrays), [GuardedWorkspace(program)]
        return in_series["program"](series, program, workspaces, rows, batch_rows, arrays)

    def add_copy(series, *given):
        return in_series["copy"](series, *map(copies_of(series).of, given))

    def run_series(series):
        totals = in_series["run"](series)
        copies_of(series).write_back()
        kinds.add("series")
        return totals

    monkeypatch.setattr(Program, "job", job)
    monkeypatch.setattr(Program, "run", run)
    monkeypatch.setattr(Series, "program", add_program)
    monkeypatch.setattr(Series, "run", run_series)
    monkeypatch.setattr(Series, "copy", add_copy)
    yield kinds
    assert kinds, "no program ran under the guard"
