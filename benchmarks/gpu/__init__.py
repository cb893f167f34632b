"""All that a GPU is needed for, in under eight minutes: `python -m benchmarks.gpu --out DIR`."""
