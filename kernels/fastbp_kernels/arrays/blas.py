"""Which BLAS does NumPy's matrix products."""

import functools

import numpy as np


@functools.cache
def is_accelerate() -> bool:
    """Whether NumPy was built on Apple's Accelerate, as its wheels for macOS 14 and later are.

    conda-forge's NumPy names only a generic BLAS, so it counts as not, whichever it loads.
    """
    # NumPy leaves out every entry that its build did not fill in.
    blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    return str(blas.get("name")).lower() == "accelerate"
