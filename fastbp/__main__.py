"""`python -m fastbp`: the backends found, and one large-batch gradient on each."""

import functools
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

import fastbp
from fastbp_kernels.aliases import Array
from fastbp_kernels.arrays import blas

LAYERS, ROWS = [54, 64, 64, 7], 131_072

HOLDING_BACK = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
"""Some machines set these, which can halve the speed of NumPy's products."""


def flat(gradients: fastbp.Gradients) -> Array:
    return np.concatenate([array.ravel() for array in gradients.weights + gradients.biases])


def best_seconds(call: Callable[[], object]) -> float:
    """The quickest of a few calls, since other work on the machine can only add time."""
    time.sleep(0.15)  # The last call's idle threads stop spinning.
    return min(timeit.repeat(call, number=1, repeat=7))


def numpy_seconds(call: Callable[[], object]) -> float:
    """With the better of one BLAS thread and all. On a busy machine they wait for one another."""
    with threadpool_limits(1, "blas"):
        alone = best_seconds(call)
    if timeit.timeit(call, number=1) > 2 * alone:
        return alone
    return min(alone, best_seconds(call))


def main() -> None:
    found = fastbp.backends()
    for info in found.values():
        simd = f", {info.simd_bits}-bit SIMD, {info.threads} threads" if info.threads else ""
        print(
            f"{info.name:<6} {f'{info.device}{simd}' if info.usable else f'missing: {info.reason}'}"
        )

    print(f"NumPy's products run on {blas.describe()}.")

    random = np.random.default_rng(0)
    X = random.standard_normal((ROWS, LAYERS[0]), np.float32)
    y = random.integers(LAYERS[-1], size=ROWS)
    network = fastbp.Network(LAYERS, "tanh", "cross_entropy", seed=0, backend="numpy")
    reference = fastbp.Network.from_arrays(
        network.weights, network.biases, "tanh", "cross_entropy", backend="numpy", dtype="float64"
    )
    with threadpool_limits(1, "blas"):
        exact = flat(reference.gradients(X, y))

    print(
        f"\nThe float32 gradient of a {'-'.join(map(str, LAYERS))} network on {ROWS:,} host rows:"
    )
    print(f"{'':<6} {'route':<9} {'time':>10} {'over numpy':>11} {'error against float64':>22}")
    seconds: dict[str, float] = {}
    for name in (name for name in reversed(found) if found[name].usable):
        network = network.to(name)
        with threadpool_limits(1, "blas"):
            error = np.linalg.norm(flat(network.gradients(X, y)) - exact) / np.linalg.norm(exact)
        measure = numpy_seconds if name == "numpy" else best_seconds
        seconds[name] = measure(functools.partial(network.gradients, X, y))
        print(
            f"{name:<6} {network.route().name:<9} {1e3 * seconds[name]:>7.1f} ms "
            f"{seconds['numpy'] / seconds[name]:>10.1f}x {error:>22.1e}"
        )


if __name__ == "__main__":
    if HOLDING_BACK & os.environ.keys():  # NumPy has read them already, so it must be loaded anew.
        others = {name: value for name, value in os.environ.items() if name not in HOLDING_BACK}
        sys.exit(subprocess.call([sys.executable, "-m", "fastbp"], env=others))
    main()
