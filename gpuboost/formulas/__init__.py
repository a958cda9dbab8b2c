"""Scalar formulas, each written once and run on every backend.

A *formula* is a plain function with typed arguments. NumPy calls it on arrays, and
``codegen`` translates it to LLVM IR and to a CUDA device function. It may use only
operations that are correctly rounded on all three (``codegen.tracer.SUPPORTED_OPERATIONS``), so
their results are bitwise identical. Reordering a formula's operations can change trained models.

An *elementwise kernel* is a formula whose first argument is an item index, and which reads and
writes flat arrays. ``Backend.launch_elementwise`` runs it for all items in parallel, so no item may
read what another writes. Both branches of an ``np.where`` are evaluated, so every index must be in
bounds in both.
"""
