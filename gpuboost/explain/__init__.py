"""Exact path-dependent SHAP values, and the ``Explanation`` that presents them."""
