"""Direct tests of the operations in ``gpuboost.backends.protocol``, with one file per stage.

Every backend is compared with a naive computation. Where that computation rounds differently, the
backend must also equal the NumPy backend exactly.

A fault can also fail the stages that read its output, so start with the first file that fails in
this order: binning, gradients, quantization, partition, histograms, find_splits, apply_splits,
margin_update. The predict and exact_sum files are independent of the others.
"""
