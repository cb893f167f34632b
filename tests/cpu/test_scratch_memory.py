"""The CPU's scratch memory stays within its bound, for any widths and threads."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbp
from fastbp_kernels.cpu.codegen.target import host
from fastbp_kernels.cpu.planning import programs, scheduling
from fastbp_kernels.cpu.planning.sources import Source
from fastbp_kernels.graph import tasks

from .. import strategies
from ..cpu_checks import check, packs_within_tiles
from ..helpers import Case


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("count", [1, 8, 64])
@pytest.mark.parametrize(
    "layers", [[64, 256, 50_000], [4, 10**6, 1], [10**6, 2, 2], [3000, 3000, 9], [784, 1024, 10]]
)
def test_the_bound(layers, count, rounds):
    plan, target = (
        fastbp.Network(layers, backend="numpy")._model.plan,
        host()._replace(rounds=rounds),
    )
    X, y = (Source(plan.dtype, n, (4 * n, 4)) for n in (plan.n_in, plan.n_out))
    sources, stages = programs.Sources(X, y), fastbp.Adam().stages()
    graph = tasks.gradient(plan, sources.observed)
    demand = scheduling.with_copies(scheduling.demand(plan, graph), target)
    for rows in (5, 256, 100_000):
        sharing = scheduling.sharing(demand, rows, count, steps=100)
        program = programs.steps(target, plan, sharing, sources, stages, True)
        assert program._workspace_bytes <= 4 * plan.size + 100e6 + count * 4e6


def with_a_square_layer(case, width):
    """The layer goes before the last, so the first and the last keep their drawn widths."""
    *others, n_out = case.layers
    activation = [*case.activation, "tanh", "tanh"]
    return case._replace(layers=(*others, width, width + 2, n_out), activation=activation)


@pytest.mark.usefixtures("guards")
@settings(max_examples=12)
@given(strategies.cases(rows=strategies.around(96, 144), depth=3), strategies.around(384, 520))
def test_a_program_that_packs_late(case, width):
    case = with_a_square_layer(case, width)
    assert packs_within_tiles(case.network("numba", "float64", threads=1), "predict", case.rows)
    check(case, "float64", threads=1)


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("rows", [97, 601])
def test_wide_factors_of_a_gradient_are_copied(rows, threads):
    panel = host().panel(np.dtype(np.float64))
    case = Case((5 * panel + 1, 16 * panel + 3, 17 * panel, 3), rows=rows)
    source = case.network("numba", "float64", threads=threads).source("gradients", rows=rows)
    tile = source.partition("for each tile")[2]
    # Which factor is on the left, and so transposed, depends on the width of the CPU's vectors.
    transposed = re.findall(r"Pack\(.*transposing.*: (\d+) x m", tile)
    in_panels = re.findall(r"Pack\(.*: m x (\d+)", tile)
    assert transposed
    assert in_panels
    assert set(map(int, transposed + in_panels)) == set(case.layers[:3])
    check(case, "float64", threads=threads)


@pytest.mark.slow
@pytest.mark.usefixtures("guards")
@settings(max_examples=8)
@given(strategies.cases(rows=st.sampled_from([5, 67, 193]), depth=3), strategies.around(1536))
def test_a_program_with_no_room_for_copies(case, width):
    case = with_a_square_layer(case, width)
    # So many rows would otherwise repay a copy of the weights.
    assert packs_within_tiles(case.network("numba", "float64"), "predict", 100_000)
    check(case, "float64")


@pytest.mark.usefixtures("guards")
def test_a_layer_so_wide_that_a_tile_has_few_rows():
    case = Case((2, 100_001, 3), rows=50)
    source = case.network("numba", "float64").source("gradients", rows=case.rows)
    assert int(re.search(r"tiles of m <= (\d+)", source)[1]) < case.rows
    check(case, "float64")
