"""The `numba` backend: tiles of rows go through the whole network while they are in cache.

`recorder` turns the shared algorithm into a `program` of microkernel calls, and the Numba loop in
`driver` replays that program for each tile. `docs/architecture.md` has the picture.
"""
