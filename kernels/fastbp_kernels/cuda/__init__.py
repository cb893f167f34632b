"""The `cupy` backend, with its fused and per-layer routes. `docs/gpu.md` describes both.

Only `card` touches CuPy, so all the rest runs without a GPU.
"""
