"""Environment variables that hold every library to some threads, or to AVX2.

Libraries read them as they load, so they are set before each library's process starts.
"""

import os

import llvmlite.binding as llvm
import numpy as np
from platformdirs import user_cache_path

from fastbp_kernels.arrays import blas

from . import AVX2_MARK

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",  # fastbp and PyTorch. ONNX Runtime is given fastbp's count.
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",  # Apple's Accelerate
    "PJRT_NPROC",  # XLA's pool
    "LOKY_MAX_CPU_COUNT",  # joblib's count of cores, for each of which JAX gets a device
)

NOT_HELD_TO_AVX2 = {
    "jax_jit": "JAX is held only in the code that XLA compiles, and not in its library of products",
    "onnx_runtime": "ONNX Runtime cannot be held",
}
"""YNNPACK and MLAS, which those two call, ask the CPU for its features and read no setting."""


def for_threads(count: int) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(count))


def for_avx2() -> dict[str, str]:
    if not llvm.get_host_cpu_features().get("avx2"):
        raise ValueError("--avx2 needs a CPU that has AVX2")
    # NumPy's names for AVX-512 change between releases, and it warns of any that it lacks.
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    wider = [name for name in found if name.startswith(("AVX512", "X86_V4"))]
    return {
        AVX2_MARK: "1",
        "NUMBA_CPU_NAME": "x86-64-v3",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma",
        "NPY_DISABLE_CPU_FEATURES": " ".join(wider),
        "OPENBLAS_CORETYPE": "Haswell",
        "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels, and those of `torch.compile`
        # With code in its cache from a run on AVX-512, `torch.compile` gives wrong numbers.
        "TORCHINDUCTOR_CACHE_DIR": str(user_cache_path("fastbp-benchmarks") / "inductor-avx2"),
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
    }


def avx2_note(peers: list[str]) -> str:
    exceptions = [NOT_HELD_TO_AVX2[peer] for peer in peers if peer in NOT_HELD_TO_AVX2]
    return ". ".join(["Held to AVX2", *exceptions]) + "."


def blas_note() -> str:
    return f"NumPy's products run on {blas.describe()}."
