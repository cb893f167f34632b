"""The `numba` backend: tiles of rows go through the whole network while they are in cache.

`planning` turns the graph into a program of microkernel calls, and the Numba loop in `runtime`
replays that program for each tile. `docs/architecture.md` has the picture.
"""
