"""Compare the special functions that objectives and metrics use with NumPy's and SciPy's."""

import numpy as np
from scipy import special

from gpuboost.formulas import math

X = np.geomspace(1e-12, 1e12, 5001)


def test_logarithms_match_numpy():
    np.testing.assert_allclose(math.log(X), np.log(X), rtol=1e-15, atol=1e-17)
    np.testing.assert_allclose(math.log1p(X), np.log1p(X), rtol=1e-15)


def test_log_factorial_matches_scipy():
    expected = special.gammaln(X + 1)
    np.testing.assert_allclose(math.compute_log_factorial(X), expected, rtol=1e-14, atol=1e-12)


def test_mills_ratio_matches_scipy():
    expected = special.erfcx(X / np.sqrt(2)) * np.sqrt(np.pi / 2)
    np.testing.assert_allclose(math.compute_mills_ratio(X), expected, rtol=1e-13)
