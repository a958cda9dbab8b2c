"""Tests of formula tracing and binding."""

import numpy as np
import pytest

from gpuboost.codegen.tracer import F32, F64, Formula, bind_formula, trace_formula


def call_library_exp(x: F64):
    return np.exp(x)


def add_mixed_dtypes(x: F64, y: F32):
    return x + y


def branch_on_value(x: F64):
    return x if x > 0 else -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (call_library_exp, "not portable"),
        (add_mixed_dtypes, "mixes"),
        (branch_on_value, "np.where"),
    ],
)
def test_tracer_rejects_nonportable_formula(function, message):
    with pytest.raises(TypeError, match=message):
        trace_formula(function)


def apply_gradient(x: F64, compute_gradient: Formula):
    return compute_gradient(x)


class LinearLoss:
    @staticmethod
    def compute_gradient(x: F64):
        return x


class QuadraticLoss:
    @staticmethod
    def compute_gradient(x: F64):
        return x * x


def test_bound_formula_names_distinguish_methods_of_different_classes():
    linear = bind_formula(apply_gradient, compute_gradient=LinearLoss.compute_gradient)
    quadratic = bind_formula(apply_gradient, compute_gradient=QuadraticLoss.compute_gradient)
    assert linear.__name__ != quadratic.__name__
    assert linear.__qualname__ != quadratic.__qualname__


def test_bound_formula_name_is_valid_in_emitted_source():
    # The lambda's qualified name contains dots and angle brackets.
    bound_formula = bind_formula(apply_gradient, compute_gradient=lambda x: x * x)
    assert bound_formula.__name__.isidentifier()
