"""Inside other people's programs: threads, forks, and long lives."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import psutil
import pytest
import threadpoolctl

import fastbp
from fastbp_kernels.cpu import threads, topology
from fastbp_kernels.cpu.runtime import workers

from ..helpers import Case, flat, parameters

CASE = Case((20, 64, 3), rows=3000)
X, Y = CASE.data()


def work(network, rows=3000):
    return flat([network.predict(X[:rows]), parameters(network.gradients(X[:rows], Y[:rows]))])


def run(program, **environment):
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    result = subprocess.run(
        command, env=os.environ | environment, cwd=root, capture_output=True, text=True, timeout=200
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.parametrize("backend", ["numpy", "numba", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_eight_threads_on_one_network(backend):
    network, sizes = CASE.network(backend, threads=2), [1, 5, 100, 777, 3000] * 40
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda rows: work(network, rows), sizes))
    wanted = {rows: work(network, rows) for rows in set(sizes)}
    assert all(np.array_equal(got, wanted[rows]) for got, rows in zip(results, sizes, strict=True))


def test_networks_training_at_once():
    def trained(seed):
        network = CASE._replace(seed=seed).network("numba", threads=2)
        network.fit(X, Y, epochs=10, batch_size=1000)
        return parameters(network)

    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(
            list(pool.map(trained, range(3))), [trained(seed) for seed in range(3)]
        )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_child_processes_after_use(method):
    network = CASE.network("numba", threads=2)
    wanted = work(network)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert np.array_equal(pool.apply_async(work, [network]).get(200), wanted)
    assert np.array_equal(work(network), wanted)


def test_joblib():
    network = CASE.network("numba", threads=2)
    results = joblib.Parallel(2)(joblib.delayed(work)(network) for _ in range(2))
    assert np.array_equal(results, [work(network)] * 2)


FORK_DURING = """
import os, signal, sys, threading, time, warnings, fastbp
warnings.simplefilter("ignore")
reached = threading.Event()

def linger(frame, event, argument):
    if event == "call" and not reached.is_set() and ({condition}):
        reached.set()
        time.sleep(0.3)

def use():
    network = fastbp.Network([2, 2, 1], backend="numba", threads=2)
    return network.predict([[1, 2], [3, 4]]).size

def use_slowly():
    sys.setprofile(linger)
    use()

threading.Thread(target=use_slowly).start()
assert reached.wait(60)
if os.fork() == 0:
    signal.alarm(150)
    os._exit(use())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def in_module(name):
    return f"frame.f_code.co_name == '<module>' and frame.f_globals['__name__'] == '{name}'"


MOMENTS = {
    "our own late import": in_module("fastbp_kernels.cpu.backend"),
    "the import of a dependency": in_module("joblib"),
    "the import of a part of NumPy": in_module("numpy.polynomial"),
    "a cached property": "frame.f_code.co_name == 'n_out'",
    "a call of LLVM": "frame.f_code.co_name == 'finalize_object'",
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_fork_while_another_thread_is_in(moment):
    assert run(FORK_DURING.format(condition=MOMENTS[moment])) == "2"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_fork_while_another_thread_compiles(tmp_path):
    program = FORK_DURING.format(condition="frame.f_code.co_name == 'type_inference_stage'")
    assert run(program, FASTBP_CACHE_DIR=str(tmp_path)) == "2"


@pytest.mark.slow
@pytest.mark.parametrize("order", ["theirs, ours", "ours, theirs"])
def test_pytorch_before_and_after(order):
    pytest.importorskip("torch")
    program = f"""
def ours():
    from tests.api.test_processes import CASE, work
    return work(CASE.network("numba", threads=2)).sum()
def theirs():
    import torch
    return (torch.ones(999, 999) @ torch.ones(999, 999)).sum().item()
print([call() for call in ({order})] == [call() for call in ({order})])
"""
    assert run(program) == "True"


def test_a_clean_exit_while_threads_still_compute():
    program = """
import atexit, threading, fastbp, numpy
network, X = fastbp.Network([64, 64, 1], backend="numba", threads=4), numpy.ones((20000, 64), "f")
def forever():
    while True:
        network.predict(X)
network.predict(X)
threading.Thread(target=forever, daemon=True).start()
atexit.register(lambda: print(len(network.predict(X))))
"""
    assert run(program) == "20000"


def test_the_first_call_after_the_main_thread_has_ended():
    program = """
import threading, fastbp
def later():
    threading.main_thread().join()
    print(fastbp.Network([2, 2], backend="numba").predict([[1, 2]]).size)
threading.Thread(target=later).start()
"""
    assert run(program) == "2"


def test_threads_never_outnumber_cores():
    assert CASE.network("numba", threads=999)._backend.threads == threads.cores()


def test_all_callers_share_one_bounded_pool():
    program = """
import threading
from concurrent.futures import ThreadPoolExecutor
from fastbp_kernels.cpu import threads, topology
from tests.api.test_processes import CASE, work
threads.cores = lambda: 3
with ThreadPoolExecutor(8) as callers:
    list(callers.map(work, [CASE.network("numba", threads=3) for _ in range(80)]))
print(sum(thread.name.startswith("fastbp") for thread in threading.enumerate()))
"""
    assert run(program) == "2"


def test_threadpoolctl_sees_and_limits_the_pool(monkeypatch):
    def seen():
        pools = threadpoolctl.ThreadpoolController().select(user_api="fastbp").info()
        return [pool["num_threads"] for pool in pools], workers.pool.alert(1) > 0

    monkeypatch.setattr(threads, "cores", lambda: 2)
    network = CASE.network("numba", threads=2)
    wanted = work(network)
    with threadpoolctl.threadpool_limits(1):
        assert seen() == ([1], False)
        assert np.array_equal(work(network), wanted)
    assert seen() == ([2], True)


def test_a_limit_that_is_set_before_the_first_use():
    program = """
import threading, fastbp, numpy, threadpoolctl
with threadpoolctl.threadpool_limits(1):
    fastbp.Network([64, 64, 1], backend="numba", threads=2).predict(numpy.ones((20000, 64)))
print([thread.name for thread in threading.enumerate() if "fastbp" in thread.name])
"""
    assert run(program) == "[]"


def test_a_process_that_can_start_no_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    network = CASE.network("numba", threads=2)
    wanted = work(network)
    monkeypatch.setattr(workers, "pool", workers.Pool())
    monkeypatch.setattr("threading.Thread.start", refuse)
    assert np.array_equal(work(network), wanted)


def test_the_default_thread_count(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 16)
    monkeypatch.setattr(topology, "cores", lambda: topology.Cores(total=8, fast=2))
    for setting, wanted in [("", 8), ("3", 3), ("2,4", 2), ("99", 8), ("0", 8), ("many", 8)]:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        assert fastbp.backends()["numba"].threads == wanted


@pytest.mark.skipif(sys.platform != "linux", reason="affinity and quotas are Linux's")
@pytest.mark.parametrize(
    "restriction",
    [
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
        "real, exists = open, os.path.exists; quota = '/sys/fs/cgroup/cpu.max'; "
        "os.path.exists = lambda path: path == quota or exists(path); "
        "builtins.open = lambda p, *a, **k: io.StringIO('9 9') if p == quota else real(p, *a, **k)",
    ],
)
def test_affinity_and_quotas(restriction):
    program = (
        f"import builtins, io, os, fastbp; {restriction}; print(fastbp.backends()['numba'].threads)"
    )
    assert run(program) == "1"


def use_for_long(calls, networks):
    network = CASE.network("numba", threads=2)
    for i in range(calls):
        work(network, 1 + i % 50 + 1000 * (i % 100 == 0))
    for i in range(networks):
        other = fastbp.Network([20, 1 + i % 500, 3], backend="numba", threads=2)
        other.fit(X, Y, epochs=1), work(other)
    gc.collect()
    print(psutil.Process().memory_info().rss, psutil.Process().num_threads())


@pytest.mark.slow
def test_nothing_leaks():
    program = f"from {__name__} import use_for_long as use; use(1000, 500); use(50_000, 1000)"
    # Left to adapt this threshold, glibc holds on to tens of megabytes of freed arrays.
    output = run(program, MALLOC_MMAP_THRESHOLD_="65536")
    memory, thread_count, later_memory, later_count = map(int, output.split())
    assert later_memory < memory + 10e6
    assert later_count == thread_count
