"""An interpreter of PTX, NVIDIA's portable assembly, as its manual defines it.

A register is a NumPy array with an element for each thread of the grid, so each instruction is
carried out once for them all. There are only the instructions that our kernels and CuPy's use.
Any other is an error.
"""
