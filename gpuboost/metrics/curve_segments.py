"""The area under one segment of a ROC or precision-recall curve.

The arguments are the weights of the true (tp) and false (fp) positives at the segment's two ends.
"""

import numpy as np

from gpuboost.codegen.tracer import F64
from gpuboost.formulas.math import log


def compute_roc_segment_area(previous_tp: F64, previous_fp: F64, tp: F64, fp: F64) -> F64:
    return (fp - previous_fp) * (previous_tp + tp) * 0.5


def compute_pr_segment_area(previous_tp: F64, previous_fp: F64, tp: F64, fp: F64) -> F64:
    """The integral of precision over true positives, with false positives linear in them."""
    tp_increase = tp - previous_tp
    slope = (fp - previous_fp) / tp_increase
    intercept = previous_fp - slope * previous_tp
    log_ratio = log((tp + fp) / (previous_tp + previous_fp))
    correction = np.where(intercept == 0.0, 0.0, intercept / (1.0 + slope) * log_ratio)
    return np.where(tp_increase > 0.0, (tp_increase - correction) / (1.0 + slope), 0.0)
