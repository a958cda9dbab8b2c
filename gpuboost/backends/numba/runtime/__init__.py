"""Compilation, intrinsics, SIMD vectors and the thread pool. Nothing here depends on boosting."""
