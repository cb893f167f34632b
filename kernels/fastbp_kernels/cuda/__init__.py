"""The `cupy` backend, with its fused and per-layer routes. `docs/gpu.md` describes both.

Only `card` imports CuPy, so the kernels can be generated and compiled without it.
"""
