"""Which BLAS does NumPy's matrix products."""

import functools

import numpy as np
import threadpoolctl


@functools.cache
def is_accelerate() -> bool:
    """Whether NumPy was built on Apple's Accelerate, as its wheels for macOS 14 and later are.

    conda-forge's NumPy names only a generic BLAS, so it counts as not, whichever it loads.
    """
    # NumPy leaves out every entry that its build did not fill in.
    blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    return str(blas.get("name")).lower() == "accelerate"


def describe() -> str:
    """Its name, and which CPU's kernels it has chosen, such as "openblas (SkylakeX)"."""
    # threadpoolctl does not see Accelerate.
    loaded = [each for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]
    names = {
        f"{each['internal_api']} ({each.get('architecture', 'its own choice')})" for each in loaded
    }
    return " and ".join(sorted(names)) or "the system's BLAS"
