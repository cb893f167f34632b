"""Runs a recorded program on a pool of threads, without the GIL."""
