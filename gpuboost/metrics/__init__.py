"""Evaluation metrics. Their sums are computed in the backend's memory, in any row order."""
