"""Trace formulas, emit them as Numba and CUDA source, and define the structs that they read."""
