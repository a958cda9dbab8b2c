"""Benchmarks of gpuboost against other libraries. Run ``python -m bench --help`` in a checkout."""
