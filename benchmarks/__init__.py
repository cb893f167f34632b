"""fastbp against its own reference, and against its peers. See `docs/performance.md`."""

import os
import sys

AVX2_MARK = "FASTBP_BENCHMARK_AVX2"
"""It is set in the processes that `--avx2` starts."""

HOLDING_BACK = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "NPY_DISABLE_CPU_FEATURES",
    "ATEN_CPU_CAPABILITY",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
)
"""Some machines set these, and the first alone can halve the speed of NumPy's products."""

# Libraries read them as they load. A program that has loaded NumPy already is not one of the
# benchmarks, and keeps its settings.
if "numpy" not in sys.modules and AVX2_MARK not in os.environ:
    for _name in HOLDING_BACK:
        os.environ.pop(_name, None)
