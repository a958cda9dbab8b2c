"""``compute_gradients``, by itself and as a part of ``add_leaf_values``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from gpuboost.backends.protocol import LossInputs
from gpuboost.objectives.classification import BinaryLogistic, Softprob
from gpuboost.objectives.device_labels import create_loss_params
from gpuboost.objectives.regression import SquaredError
from tests.backends.primitives.driver import ROW_COUNTS, TreeDriver, make_random_case


def upload_loss_inputs(backend, objective, labels, weights, n_outputs):
    device_labels = backend.upload_array(labels)
    return LossInputs(
        objective.compute_gradient,
        objective.is_multiclass,
        device_labels,
        device_labels,
        backend.upload_array(weights),
        backend.upload_array(create_loss_params(n_outputs, np.nan)),
    )


def compute_gradients(backend, objective, margins, labels, weights):
    """Return the backend's (n_outputs, 2, n_rows) gradients."""
    n_outputs, n_rows = margins.shape
    case = make_random_case(n_rows, n_outputs=n_outputs)
    workspace = TreeDriver(backend, case, margins, has_single_loss=True).workspace
    inputs = upload_loss_inputs(backend, objective, labels, weights, n_outputs)
    backend.compute_gradients(workspace, inputs)
    return backend.download_array(workspace.gradients)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
def test_squared_error_gradients_equal_residuals(backend, n_rows):
    margins, labels = np.random.default_rng(0).normal(size=(2, 2, n_rows))
    gradients = compute_gradients(backend, SquaredError, margins, labels, np.empty(0, np.float32))
    assert_array_equal(gradients[:, 0], (margins - labels).astype(np.float32))
    assert_array_equal(gradients[:, 1], 1)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
def test_weighted_logistic_gradients_equal_closed_form(backend, numpy_backend, n_rows):
    rng = np.random.default_rng(0)
    margins = rng.normal(0, 3, (1, n_rows))
    labels = rng.integers(0, 2, (1, n_rows)).astype(np.float32)
    weights = rng.random(n_rows, np.float32)
    gradients = compute_gradients(backend, BinaryLogistic, margins, labels, weights)

    probabilities = expit(margins)
    assert_allclose(gradients[:, 0], weights * (probabilities - labels), rtol=1e-5)
    assert_allclose(gradients[:, 1], weights * probabilities * (1 - probabilities), rtol=1e-5)
    expected = compute_gradients(numpy_backend, BinaryLogistic, margins, labels, weights)
    assert_array_equal(gradients, expected)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
def test_weighted_softmax_gradients_equal_closed_form(backend, numpy_backend, n_rows):
    rng = np.random.default_rng(0)
    margins = rng.normal(1000, 1, (3, n_rows))  # exp(margin) overflows
    labels = rng.integers(0, 3, (1, n_rows)).astype(np.float32)
    weights = rng.random(n_rows, np.float32)
    gradients = compute_gradients(backend, Softprob, margins, labels, weights)

    errors = softmax(margins, axis=0) - (labels == np.arange(3)[:, None])
    assert_allclose(gradients[:, 0], weights * errors, atol=1e-6)
    assert_allclose(gradients[:, 1], weights * np.abs(errors), atol=1e-6)
    expected = compute_gradients(numpy_backend, Softprob, margins, labels, weights)
    assert_array_equal(gradients, expected)


@pytest.mark.parametrize("n_outputs", [1, 2])  # CUDA fuses the two steps for one output
def test_add_leaf_values_computes_gradients_at_updated_margins(backend, n_outputs):
    labels = np.random.default_rng(0).normal(size=(n_outputs, 33))
    driver = TreeDriver(backend, make_random_case(33, n_outputs=n_outputs), has_single_loss=True)
    workspace = driver.workspace
    inputs = upload_loss_inputs(backend, SquaredError, labels, np.empty(0, np.float32), n_outputs)
    backend.compute_gradients(workspace, inputs)
    driver.grow_trees()
    backend.add_leaf_values(workspace, driver.tree_group, driver.n_searched_batches, inputs)

    margins = backend.download_array(workspace.margins)
    gradients = backend.download_array(workspace.gradients)
    assert margins[-1].all()
    assert_array_equal(gradients[:, 0], (margins - labels).astype(np.float32))
