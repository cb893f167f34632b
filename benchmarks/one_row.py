"""A trained network on one row: `to_function` and the exported C, beside Numba and ONNX Runtime.

Each call in a compiled loop waits for the one before it, as the steps of a simulation do.
"""

import argparse
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
import onnxruntime
from threadpoolctl import threadpool_limits

import fastbp
from fastbp_kernels.aliases import AnyArray, Array

from . import environment
from .report import markdown_header, markdown_row

NETWORKS = [
    ((4, 32, 16, 4), "relu"),
    ((54, 64, 64, 7), "relu"),
    ((7, 50, 30, 3), "relu"),
    ((11, 96, 80, 13), "relu"),
    ((2, 128, 128, 1), "relu"),
    ((20, 200, 300, 10), "relu"),
    ((30, 512, 512, 5), "relu"),
    ((4, 32, 16, 4), "tanh"),
    ((54, 64, 64, 7), "tanh"),
]
CALLS = 200
"""In a compiled loop, for each time that Python starts it."""

C_LOOP = """
void model(const float *x, float *out);
void loop(float *x, float *out, int count) {
    while (count--) { model(x, out); x[0] = 0.1f * out[0] + 1; }
}
"""

jit = numba.njit(fastmath=True, error_model="numpy")
ACTIVATIONS = {"relu": jit(lambda z: max(z, np.float32(0))), "tanh": jit(lambda z: np.tanh(z))}


def by_inputs(W: Array, b: Array) -> Any:
    """Each input adds a row of Wᵀ to the outputs. Numba takes a closure's arrays as constants."""
    (n_out, n_in), transposed = W.shape, W.T.copy()

    def product(a: Array, z: Array) -> None:
        for j in range(n_out):
            z[j] = b[j]
        for k in range(n_in):
            factor = a[k]
            for j in range(n_out):
                z[j] += factor * transposed[k, j]

    return jit(product)


def by_outputs(W: Array, b: Array) -> Any:
    n_out, n_in = W.shape

    def product(a: Array, z: Array) -> None:
        for j in range(n_out):
            total = b[j]
            for k in range(n_in):
                total += W[j, k] * a[k]
            z[j] = total

    return jit(product)


def by_blas(W: Array, b: Array) -> Any:
    def product(a: Array, z: Array) -> None:
        np.dot(W, a, z)
        for j in range(len(b)):
            z[j] += b[j]

    return jit(product)


FORMS = [
    (by_inputs, by_inputs, by_inputs),
    (by_inputs, by_inputs, by_outputs),
    (by_inputs, by_outputs, by_outputs),
    (by_outputs, by_outputs, by_outputs),
    (by_inputs, by_blas, by_outputs),
    (by_blas, by_blas, by_blas),
]
"""Ways to write the three layers by hand. The quickest counts."""


def hand_written(net: fastbp.Network) -> Iterator[Callable[[Array, Array, int], None]]:
    layer = functools.cache(lambda form, i: form(net.weights[i].copy(), net.biases[i].copy()))
    (m, n, _), activate = map(len, net.biases), ACTIVATIONS[str(net.activation[0])]

    def loop_of(first: Any, second: Any, third: Any) -> Any:
        def loop(x: Array, out: Array, count: int) -> None:
            a, b = np.empty(m, np.float32), np.empty(n, np.float32)
            for _ in range(count):
                first(x, a)
                for j in range(m):
                    a[j] = activate(a[j])
                second(a, b)
                for j in range(n):
                    b[j] = activate(b[j])
                third(b, out)
                x[0] = np.float32(0.1) * out[0] + np.float32(1)

        return jit(loop)

    for forms in FORMS:
        yield loop_of(*map(layer, forms, range(3)))


def our_loop(f: Callable[..., Array], x: Array, out: Array, count: int) -> None:
    for _ in range(count):
        f(x, out)
        x[0] = np.float32(0.1) * out[0] + np.float32(1)


def c_loop(net: fastbp.Network, folder: Path, march: str) -> Callable[[Array, Array, int], None]:
    fastbp.c.export(net, folder / "model.c")
    (folder / "loop.c").write_text(C_LOOP)
    command = f"gcc -O3 -march={march} -fPIC -shared model.c loop.c -o model.so -lm"
    subprocess.run(command.split(), cwd=folder, check=True)
    loop = ctypes.CDLL(str(folder / "model.so")).loop
    return lambda x, out, count: loop(
        *(ctypes.byref(ctypes.c_float.from_buffer(array.data)) for array in (x, out)), count
    )


def onnx_calls(net: fastbp.Network, folder: Path, x: Array) -> list[Callable[[], Array]]:
    """A plain run, and one whose input and output are bound beforehand."""
    fastbp.onnx.export(net, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feed, out = {"X": x[None]}, net.predict(x[None]) * 0
    binding = session.io_binding()
    binding.bind_cpu_input("X", feed["X"])
    binding.bind_output("A", "cpu", 0, np.float32, out.shape, out.ctypes.data)

    def bound() -> AnyArray:
        session.run_with_iobinding(binding)
        return out

    return [lambda: session.run(["A"], feed)[0], bound]


def nanoseconds(groups: list[list[Any]], number: int) -> list[float]:
    """The time of each group's quickest call. They take turns, so that noise hits all alike."""
    rounds = [
        [min(timeit.timeit(call, number=number) for call in group) for group in groups]
        for _ in range(25)
    ]
    return list(1e9 * np.min(rounds, axis=0) / number)


def race(shape: tuple[int, ...], activation: str, folder: Path, march: str) -> list[str]:
    net, random = (
        fastbp.Network(shape, activation, seed=0, backend="numpy"),
        np.random.default_rng(0),
    )
    net.biases = [random.normal(0, 0.1, b.shape) for b in net.biases]
    x, f = random.standard_normal(shape[0], np.float32), net.to_function()
    wanted, out = net.predict(x[None])[0], np.empty(shape[-1], np.float32)
    loops: list[list[Any]] = [
        [functools.partial(numba.njit(our_loop), f)],
        list(hand_written(net)),
        [c_loop(net, folder, march)],
    ]
    calls: list[list[Any]] = [[lambda: f(x)], onnx_calls(net, folder, x)]
    for loop in (loop for group in loops for loop in group):
        out[:] = np.nan
        loop(x.copy(), out, 1)
        np.testing.assert_allclose(out, wanted, atol=1e-5, equal_nan=False)
    for call in (call for group in calls for call in group):
        np.testing.assert_allclose(call().ravel(), wanted, atol=1e-5, equal_nan=False)

    count = CALLS * max(1, 50_000 // sum(W.size for W in net.weights))
    started = [[functools.partial(loop, x.copy(), out, count) for loop in group] for group in loops]
    ours, by_hand, c = (time / count for time in nanoseconds(started, 1))
    python, onnx = nanoseconds(calls, CALLS)
    return [
        f"{ours:,.0f}",
        f"{by_hand:,.0f} ({by_hand / ours:.1f}×)",
        f"{c:,.0f} ({c / ours:.1f}×)",
        f"{python:,.0f}",
        f"{onnx:,.0f} ({onnx / python:.1f}×)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avx2", action="store_true", help="hold what can be held to AVX2")
    is_held = parser.parse_args().avx2
    if is_held and os.environ.get("NUMBA_CPU_NAME") != "x86-64-v3":
        # The libraries read their settings as they load, so a new process does the timing.
        print(environment.avx2_note(["onnx_runtime"]), end="\n\n", flush=True)
        command = [sys.executable, "-m", "benchmarks.one_row", "--avx2"]
        sys.exit(subprocess.call(command, env=os.environ | environment.for_avx2()))
    columns = "in a jitted loop", "Numba by hand", "the C file", "from Python", "ONNX Runtime"
    print(markdown_header("ns a row", *columns))
    with threadpool_limits(1, "blas"):
        for shape, activation in NETWORKS:
            with tempfile.TemporaryDirectory() as folder:
                cells = race(shape, activation, Path(folder), "x86-64-v3" if is_held else "native")
            print(markdown_row(f"{'-'.join(map(str, shape))}, {activation}", *cells), flush=True)


if __name__ == "__main__":
    main()
