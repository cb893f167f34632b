"""What a RowLoss reads: slices of a row, its own constants, and very many numbers."""

import functools
import pickle
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from joblib import wrap_non_picklable_objects

from fastbp import Network, RowLoss
from fastbp_kernels.formulas.tracing import Tracer
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.heads import Observed
from fastbp_kernels.graph.nodes import Apply

from ..helpers import Case, assert_close, assert_same_gradients

ONE = Network.from_arrays([[[0]]], [[1]], backend="numpy", dtype="float64")
"""Its output is 1."""

ENDS = st.none() | st.integers(-4, 4)


@given(st.builds(slice, ENDS, ENDS, st.sampled_from([None, 1, 2, -1, -2])))
def test_slices_are_those_of_a_list(part):
    y = [1, 10, 100, 1000, 10000]

    def in_order(numbers):
        return sum(place * number for place, number in enumerate(numbers, 1))

    loss = RowLoss(lambda xp, row: row.a[0] + in_order(row.y[part]))
    assert ONE.gradients([[0]], [y], loss=loss).loss == 1 + in_order(y[part])


@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda row: row.x[:1] + row.a[:1],
        lambda row: [1] + row.a[:],  # noqa: RUF005
        lambda row: 2 * row.a[:][:1],
        lambda row: [row.a[0] * (row.y[:1] == 0)],
        lambda row: [row.a[0] * (row.y != 0)],
    ],
)
def test_arithmetic_on_slices_is_refused(arithmetic):
    with pytest.raises(TypeError, match="one number at a time"):
        ONE.gradients([[0]], [1], loss=RowLoss(lambda xp, row: sum(arithmetic(row))))


PROGRAMS = {
    "a global": "for k in ks: losses.append(RowLoss(lambda xp, row: k * row.a[0]))",
    "a closure": "losses += [RowLoss(lambda xp, row: sum(k * a for a in row.a)) for k in ks]",
    "a helper": """
def times_k(a): return k * a
for k in ks: losses.append(RowLoss(lambda xp, row: sum(times_k(a) for a in row.a)))
""",
    "a class": """
class Settings: pass
for Settings.k in ks: losses.append(RowLoss(lambda xp, row: Settings.k * row.a[0]))
""",
    "a large array": """
settings = np.zeros(3 * 10**6)
for settings[-1] in ks: losses.append(RowLoss(lambda xp, row: settings[-1] * row.a[0]))
""",
    "an object of another library": """
from collections import deque
settings = deque([0])
for settings[0] in ks: losses.append(RowLoss(lambda xp, row: settings[0] * row.a[0]))
""",
    "containers": """
settings = {"k": [np.zeros(1)]}
for settings["k"][0][0] in ks:
    losses.append(RowLoss(lambda xp, row: settings["k"][0][0] * row.a[0]))
""",
    "a method": """
class Equation:
    def loss(self, xp, row): return self.settings.k * row.a[0]
equation = Equation()
equation.settings = SimpleNamespace(owner=equation)
for equation.settings.k in ks: losses.append(RowLoss(equation.loss))
""",
    "a module": """
settings = ModuleType("settings")
for settings.k in ks: losses.append(RowLoss(lambda xp, row: settings.k * row.a[0]))
""",
    "a partial": """
def loss(settings, xp, row): return settings[0] * row.a[0]
settings = [0]
for settings[0] in ks: losses.append(RowLoss(functools.partial(loss, settings)))
""",
}


def made_in_a_loop(program):
    names = {"__name__": "script", "ks": [2, 3, 5], "losses": [], "RowLoss": RowLoss, "np": np}
    names |= {"functools": functools, "ModuleType": ModuleType, "SimpleNamespace": SimpleNamespace}
    exec(program, names)
    return names["losses"]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_one_that_is_made_in_a_loop_keeps_its_constants(program):
    assert [ONE.gradients([[0]], loss=loss).loss for loss in made_in_a_loop(program)] == [2, 3, 5]


@pytest.mark.parametrize("holder", PROGRAMS)
def test_one_that_needs_a_size_keeps_them_or_is_refused(holder):
    losses = made_in_a_loop(PROGRAMS[holder].replace("row.a[0]", "row.a[-1]"))
    if holder in ("a module", "a class", "a large array"):
        with pytest.raises(ValueError, match="reads a value that has changed since it was made"):
            ONE.gradients([[0]], loss=losses[0])
        assert ONE.gradients([[0]], loss=losses[-1]).loss == 5
    else:
        assert [ONE.gradients([[0]], loss=loss).loss for loss in losses] == [2, 3, 5]


FACTORS = np.ones(12)


def weighted(xp, row):
    return FACTORS @ list(row.a)


def test_a_function_of_a_module_keeps_that_modules_values():
    loss = RowLoss(weighted)
    FACTORS[-1] += 1
    network = Network.from_arrays([np.zeros((12, 1))], [np.ones(12)])
    assert network.gradients([[0]], loss=loss).loss == FACTORS.sum() - 1


def test_it_takes_them_to_joblibs_workers():
    losses = made_in_a_loop(PROGRAMS["a helper"])
    losses = pickle.loads(pickle.dumps(wrap_non_picklable_objects(losses, keep_wrapper=False)))
    assert [ONE.gradients([[0]], loss=loss).loss for loss in losses] == [2, 3, 5]


def squares(xp, row):
    return sum((a - y) ** 2 / 2 for a, y in zip(row.a, row.y, strict=True))


def test_a_named_function_pickles_before_its_first_use():
    assert ONE.gradients([[0]], [4], loss=pickle.loads(pickle.dumps(RowLoss(squares)))).loss == 4.5


def test_very_many_outputs(backend):
    def guarded(xp, row):
        is_counted = row.x[0] < np.inf  # One comparison serves the whole of a long formula.
        pairs = zip(row.a, row.y, strict=True)
        return sum(xp.where(is_counted, (a - y) ** 2 / 2, 0) for a, y in pairs)

    case = Case((3, 4, 100))
    X, y = case.data()
    got = case.network(backend).gradients(X, y, loss=RowLoss(guarded), inputs=True)
    wanted = case.reference().gradients(X, y, inputs=True)
    assert_same_gradients(got, wanted, 1e-5)
    assert_close(got.inputs, wanted.inputs, 1e-5)


def test_the_work_grows_as_the_outputs_do():
    def traced_instructions_and_longest_formula(outputs):
        plan, count = Network([2, outputs], loss=RowLoss(squares), backend="numpy")._model.plan, 0

        def counted(self, instruction):
            nonlocal count
            count += 1
            return intern(self, instruction)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Tracer, "intern", counted)
            graph = tasks.gradient(plan, Observed(outputs))
        formulas = [node.expression for node in graph.nodes if isinstance(node, Apply)]
        return count, max(len(formula.instructions) for formula in formulas)

    intern = Tracer.intern
    few, many = map(traced_instructions_and_longest_formula, (200, 800))
    assert 0 < many[0] < 5 * few[0]
    # A compiler's time grows faster than a formula does.
    assert many[1] < 1.5 * few[1]
