"""fastbp's cupy backend, with no network small enough to fuse."""

import functools

from fastbp_kernels.cuda import routing

from . import ours_gpu

routing.MOST_WEIGHTS = 0

forms = functools.partial(ours_gpu.forms, name="fastbp per-layer")
