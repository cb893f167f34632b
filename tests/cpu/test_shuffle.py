"""The order of an epoch's rows on the CPU."""

import itertools
import time
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastbp_kernels.cpu.backend import CpuBackend
from fastbp_kernels.cpu.planning import programs
from fastbp_kernels.cpu.runtime import tables, workers
from fastbp_kernels.cpu.runtime.series import Series

from ..targets import TARGETS

stats = pytest.importorskip("scipy.stats")


def orders(count, seeds):
    backend = CpuBackend()
    return np.array([backend.permutation(range(count), seed) for seed in range(seeds)])


@given(st.integers(1, 300) | st.integers(1, 200_000), st.integers(0, 2**62), st.integers(1, 7))
@example(65_537, 0, 2)
def test_it_is_one_permutation_on_any_cpu_and_threads(count, seed, threads):
    wanted = CpuBackend(1).permutation(range(count), seed)
    assert np.array_equal(np.sort(wanted), np.arange(count))

    items, target = 3 * np.arange(count), list(TARGETS.values())[seed % len(TARGETS)]
    arrays = {"order": np.full(count + 1, -1), "seed": np.array([seed]), "items": items}
    programs.shuffle(target, count, threads, True).run([], 1, 1, arrays)
    assert np.array_equal(arrays["order"], [*3 * wanted, -1])


@pytest.mark.parametrize("count", [2, 3, 5])
def test_every_order_of_a_few_rows_is_as_likely(count):
    found = Counter(map(tuple, orders(count, 12_000).tolist()))
    assert set(found) == set(itertools.permutations(range(count)))
    assert stats.chisquare(list(found.values())).pvalue > 0.001


@pytest.mark.parametrize("count", [64, 150, 1000, 70_001])
def test_a_row_tells_nothing_of_its_place_or_its_neighbours(count):
    found = orders(count, 1_000_000 // count)
    places = np.broadcast_to(np.arange(count), found.shape)
    for distance in (1, 8, 32):
        gaps = (found[:, distance:] - found[:, :-distance]) % count
        assert stats.chisquare(np.bincount(gaps.ravel(), minlength=count)[1:]).pvalue > 1e-4
    assert stats.chisquare(np.bincount((found - places).ravel() % count)).pvalue > 1e-4


def test_a_worker_does_not_sleep_during_a_series(monkeypatch):
    monkeypatch.setattr("fastbp_kernels.cpu.threads.cores", lambda: 2)
    monkeypatch.setattr(workers, "pool", pool := workers.Pool())
    arrays = {"order": np.empty(1 << 17, np.int64), "seed": np.zeros(1, np.int64)}
    shuffle = programs.shuffle(CpuBackend().target, 1 << 17, 2, False)

    # Each repetition copies the pool's count, as a worker would see it then.
    count = np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type(np.int64) * 1).from_address(
            pool.address + tables.SERIES_COUNT_AT
        )
    )
    series, seen = Series(3), np.zeros(3, np.int64)
    series.program(shuffle, [], 1, 1, arrays)
    series.copy(seen, count)
    series.run()
    assert (seen.tolist(), count[0]) == ([1, 1, 1], 0)

    # While it is above zero, a worker stays in the driver, and so takes no second signal.
    count[0] = 1
    (signals,) = pool._wake_up_queues
    signals.put(None)
    signals.put(None)
    time.sleep(0.2)
    is_awake, count[0] = not signals.empty(), 0
    assert is_awake
