"""The CPU's limit: multiply-adds on registers, on every core at once."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from fastbp_kernels.cpu import threads
from fastbp_kernels.cpu.codegen import compiler
from fastbp_kernels.cpu.codegen.simd import Variable, Vector
from fastbp_kernels.cpu.codegen.target import host
from fastbp_kernels.cpu.microkernels.microkernel import KernelFrame, Microkernel

CHAINS, ITERATIONS = 12, 20_000_000
SECONDS = 5
"""A virtual machine's cores can take a few seconds to reach their full speed."""


@dataclass(frozen=True)
class MultiplyAdds(Microkernel):
    chains: int

    def emit(self, frame: KernelFrame) -> Vector:
        sums = [Variable(frame.zero().constant(i + 2)) for i in range(self.chains)]
        with frame.depths().strides(1):
            for total in sums:
                total.value = total.value.multiply_add(0.999, 0.001)
        return sum((total.value for total in sums), frame.zero())


def flops_per_second() -> float:
    """The best rate of several tries, in float32. That of float64 is half of it."""
    dtype, cores = np.dtype(np.float32), threads.default_count()
    prototype = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 9)
    # Not by way of the cache, whose key does not cover this file.
    function = MultiplyAdds(dtype, CHAINS)
    kernel = prototype(compiler.load(compiler.object_code(function, host()), function, host()))
    times: list[float] = []
    with ThreadPoolExecutor(cores) as pool:
        while sum(times) < SECONDS:
            start = time.perf_counter()
            list(pool.map(lambda _: kernel(0, 0, 0, 0, 0, 0, 0, ITERATIONS, 0), range(cores)))
            times.append(time.perf_counter() - start)
    return 2 * CHAINS * ITERATIONS * host().lanes(dtype) * cores / min(times)
