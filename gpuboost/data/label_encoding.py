"""Encode class labels of any type as indices into the sorted classes, and compute class weights.

Throughout, ``name`` is the argument name that error messages use.
"""

import datetime as dt
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from gpuboost.collective.communicator import Communicator
from gpuboost.data import label_validation
from gpuboost.data.adapters.columns import is_missing
from gpuboost.data.reductions import sum_by_class
from gpuboost.data.row_values import Vector, get_numeric_vector
from gpuboost.parameters.validation import validate_real_number
from gpuboost.utils.device_errors import DeviceOutOfMemoryError

_MAX_NON_INTEGER_CLASSES = 100  # with more, the labels are assumed to be a regression target
_MAX_EXACT_INTEGER = 2**53  # of float64


def _factorize_objects(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Factorize an object array by hashing, which is much faster than sorting all its objects."""
    try:
        unique_labels = set(labels.tolist())
        if any(map(is_missing, unique_labels)):
            label_validation.check_no_missing(name, labels)
        sorted_labels = sorted(unique_labels)
    except TypeError as error:
        raise TypeError(f"{name} must contain labels of one type: {error}") from None
    first_label = sorted_labels[0]
    is_text = isinstance(first_label, str)
    classes = np.array(sorted_labels, dtype=object if is_text else None)
    if isinstance(first_label, dt.date) and getattr(first_label, "tzinfo", None) is None:
        classes = classes.astype("M8[us]" if isinstance(first_label, dt.datetime) else "M8[D]")
    if classes.ndim != 1 or not (is_text or classes.dtype.kind in "biufMm"):
        raise TypeError(
            f"{name} has {type(first_label).__name__} labels, which a model file cannot store: "
            "convert them to strings"
        )
    label_to_code = {label: code for code, label in enumerate(sorted_labels)}
    return classes, np.array([label_to_code[label] for label in labels.tolist()])


def _factorize_labels(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes and each row's class index (possibly boolean for two classes)."""
    if labels.dtype.kind not in "biufMm":
        classes, codes = _factorize_objects(labels.astype(object), name)
    else:
        if labels.dtype.kind == "f" and labels.itemsize > 8:
            labels = labels.astype(np.float64)
        # Binary labels are detected from their extremes, which avoids a sort.
        extremes = labels[[labels.argmin(), labels.argmax()]] if len(labels) else labels
        is_binary = not len(labels) or ((labels == extremes[0]) | (labels == extremes[1])).all()
        native_dtype = labels.dtype.newbyteorder("=")
        classes = np.unique(extremes if is_binary else labels).astype(native_dtype)
        if classes.dtype.kind == "f":
            classes += 0.0  # converts -0.0 to 0.0, so that the row order does not matter
        codes = labels == classes[-1] if len(classes) == 2 else np.searchsorted(classes, labels)
    if classes.dtype.kind != "O" and not np.isfinite(classes).all():
        is_invalid = ~np.isfinite(labels.astype(classes.dtype))
        label_validation.check_row_values(
            name, labels, is_invalid, "must not contain NaN or infinity"
        )
    return classes, codes


def _validate_multilabel(labels: np.ndarray, name: str) -> np.ndarray:
    """Return a float64 copy of an indicator matrix of shape (n_rows, n_labels)."""
    values = label_validation.validate_numeric_array(labels, name, None, allow_2d=True)
    is_invalid = (values != 0) & (values != 1)
    requirement = "with multiple columns must be 0 or 1"
    label_validation.check_row_values(name, values, is_invalid, requirement)
    return values


def infer_classes(labels: np.ndarray, communicator: Communicator) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of all ranks, and the class index of each local row.

    For a 2-D indicator matrix, the classes are 0 and 1, and the values are not changed.
    """
    if labels.ndim == 2:
        dtype = labels.dtype if labels.dtype.kind in "biuf" else np.int64
        return np.array([0, 1], dtype), _validate_multilabel(labels, "y")
    classes, codes = _factorize_labels(labels, "y")
    if communicator.world_size > 1:
        local_classes = classes
        classes, _ = _factorize_labels(np.concatenate(communicator.allgather(local_classes)), "y")
        codes = np.searchsorted(classes, local_classes)[codes.astype(np.intp)]
    if len(classes) < 2:
        raise ValueError(f"y has only one class ({classes[0]}); a classifier needs two or more")
    n_global_rows = communicator.allreduce_sum(len(labels))
    has_many_classes = len(classes) > max(2, min(n_global_rows // 2, _MAX_NON_INTEGER_CLASSES))
    if has_many_classes and classes.dtype.kind == "f" and (classes != np.rint(classes)).any():
        raise ValueError(
            f"Unknown label type: y looks continuous ({len(classes)} distinct values). "
            "Use GPUBoostRegressor."
        )
    return classes, codes


def encode_known_classes(labels: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    """Return each row's index into the training ``classes``. Raises for any other label."""
    if labels.ndim == 2:
        return _validate_multilabel(labels, name)
    if not len(labels):
        return np.empty(0, np.intp)
    unique_labels, codes = _factorize_labels(labels, name)
    label_to_code = {label: code for code, label in enumerate(classes)}
    for label in unique_labels:
        if label not in label_to_code:
            raise ValueError(f"{name} has the class {label}, which is not in the training labels")
    return np.array([label_to_code[label] for label in unique_labels])[codes.astype(np.intp)]


def _is_sorted_and_exact(classes: np.ndarray) -> bool:
    """Return whether ``classes`` are strictly increasing numbers that float64 preserves."""
    return bool(
        classes.dtype.kind in "biuf"
        and (abs(classes) < _MAX_EXACT_INTEGER).all()
        and (classes[1:] > classes[:-1]).all()
    )


def encode_classes_on_device(
    y: Any, n_rows: int, known_classes: np.ndarray | None, backend: Any
) -> tuple[np.ndarray, Vector] | None:
    """Return the classes and the class indices of integer-valued labels, computed on a GPU.

    This is ``infer_classes`` or, with ``known_classes``, ``encode_known_classes``. Returns None for
    other labels and for invalid ones: the host then encodes them or raises the error.
    """
    # The fit raises its own out-of-memory error later, which states the memory required.
    with suppress(DeviceOutOfMemoryError), backend.activate_context():
        array = get_numeric_vector(y, backend)
        if array is None or len(array) != n_rows:
            return None
        labels = backend.upload_vector(array, np.float64)  # the kernels flush float32 subnormals
        extremes = labels.summary_values  # has a third value if a label is not an integer
        if len(extremes) > 2 or not (np.abs(extremes) < _MAX_EXACT_INTEGER).all():
            return None
        if extremes[1] - extremes[0] < 2:
            unique_labels = np.unique(extremes)
        else:
            unique_labels, _ = labels.count_distinct_values()
        if known_classes is None:
            classes = unique_labels.astype(array.dtype)
        elif _is_sorted_and_exact(known_classes) and np.isin(unique_labels, known_classes).all():
            classes = known_classes
        else:
            return None
        if len(classes) > 1:
            return classes, labels.find_indices(classes)
    return None


def compute_class_weights(
    class_weight: Any,
    classes: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray | None,
    communicator: Communicator,
) -> np.ndarray:
    """Return the weight factor of each class. "balanced" gives all classes equal total weight."""
    if codes.ndim == 2:
        raise ValueError("class_weight requires one label per row; use scale_pos_weight")
    if isinstance(class_weight, str) and class_weight == "balanced":
        class_totals = sum_by_class(codes, weights, len(classes), communicator)
        n_nonempty_classes = sum(1 for total in class_totals if total)
        mean_total = sum(class_totals) / n_nonempty_classes
        return np.array([float(mean_total / total) if total else 1.0 for total in class_totals])
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be "balanced" or a dict, not {class_weight!r}')
    factors = [class_weight.get(label) for label in classes]
    # A fold may have no rows of a class, so an unknown key is an error only if a class has no key.
    if None in factors:
        unknown_keys = set(class_weight) - set(classes)
        if unknown_keys:
            raise ValueError(
                f"class_weight names {unknown_keys.pop()!r}, which is not a class of y"
            )
    return np.array(
        [
            1.0 if factor is None else validate_real_number("class_weight", factor, "[0, inf)")
            for factor in factors
        ]
    )
