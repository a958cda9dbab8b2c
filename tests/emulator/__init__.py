"""Run ``cuda_kernels/`` on the CPU under the real CUDA backend, by replacing CuPy.

The emulator is only a test tool: it is not a ``device``, and it provides no timings.
"""
