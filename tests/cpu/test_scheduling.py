"""The plans for machines with more cores than the tests have: their work, barriers and bytes."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbp
from fastbp_kernels.cpu.codegen.target import host
from fastbp_kernels.cpu.planning import programs, scheduling
from fastbp_kernels.cpu.planning.scheduling import Batch, Machine
from fastbp_kernels.cpu.planning.sources import Source
from fastbp_kernels.cpu.runtime.program import Sharing
from fastbp_kernels.graph import tasks

WIDE, MNIST, TABULAR = (512, 1024, 1024, 10), (784, 128, 10), (54, 64, 64, 7)
ALIKE, CHIPLETS, HYBRID = Machine(), Machine(near=8), Machine(fast=2)


def plan_of(layers):
    return fastbp.Network(layers, backend="numpy")._model.plan


def batch(layers, rows, steps=0, machine=ALIKE):
    plan = plan_of(layers)
    demand = scheduling.demand(plan, tasks.gradient(plan, tasks.usual_rows(plan)))
    return Batch(scheduling.with_copies(demand, host()), rows, steps, machine)


@pytest.mark.parametrize(("threads", "least"), [(8, 7), (16, 12), (64, 30)])
def test_a_wide_gradient_scales(threads, least):
    wide = batch(WIDE, 4096)
    way = wide.sharing(threads)
    assert wide.work() / wide.time(way) >= least

    one_group = Sharing(528, threads, splits_steps=True)
    assert wide.barriers(way) < wide.barriers(one_group) / 2
    assert wide.bytes_taken_in(way) < wide.bytes_taken_in(one_group) / 4


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("layers", [WIDE, MNIST, (30, 200, 200, 200, 200, 20)])
def test_the_model_counts_the_barriers_that_the_program_has(layers, groups):
    plan, way = plan_of(layers), Sharing(528, 8, True, groups=groups)
    X, y = (Source(plan.dtype, n, (4 * n, 4)) for n in (plan.n_in, plan.n_out))
    program = programs.gradient(host(), plan, way, programs.Sources(X, y), False)
    _, tile, settle, finish = (sum(call.waits for call in calls) for calls in program.sections)
    found = 1 + tile * math.ceil(4096 / groups / 528) + settle + finish
    assert batch(layers, 4096).barriers(way) == pytest.approx(found, rel=0.35)


@given(
    st.lists(st.sampled_from([1, 7, 64, 300, 1100]), min_size=2, max_size=4),
    st.sampled_from([1, 40, 256, 5000, 10**6]),
    st.sampled_from([0, 100]),
    st.sampled_from([ALIKE, CHIPLETS, HYBRID]),
)
def test_no_job_is_slower_with_more_threads(layers, rows, steps, machine):
    job = batch(layers, rows, steps, machine)
    times = [job.time(job.quickest(threads)) for threads in (1, 2, 3, 6, 8, 13, 16, 64)]
    assert np.isfinite(times).all()
    assert all(later <= earlier for earlier, later in itertools.pairwise(times))


def test_small_jobs_wake_no_threads_and_large_ones_take_all():
    assert [batch(TABULAR, rows).sharing(64).threads for rows in (1, 32, 10**6)] == [1, 1, 64]


@pytest.mark.parametrize(("layers", "rows"), [(MNIST, 128), (TABULAR, 256)])
def test_small_batches_stay_within_one_level_3_cache(layers, rows):
    assert 2 <= batch(layers, rows, 500, CHIPLETS).sharing(64).threads <= 8
    assert batch(layers, rows, 500).sharing(64).threads <= 16


def test_only_frequent_barriers_keep_to_the_fast_cores():
    assert batch(TABULAR, 256, 500, HYBRID).sharing(10).threads == 2
    large = batch(TABULAR, 131_072, machine=HYBRID).sharing(10)
    assert (large.threads, large.partitions_per_thread) == (10, 3)
