"""The scikit-learn classifier."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning

from gpuboost.data import label_validation
from gpuboost.data.dataset import Dataset
from gpuboost.data.label_encoding import (
    compute_class_weights,
    encode_classes_on_device,
    encode_known_classes,
    infer_classes,
)
from gpuboost.data.row_values import RowValues
from gpuboost.engine.config import TrainingConfig
from gpuboost.estimators.base import Estimator
from gpuboost.estimators.params import generate_constructor
from gpuboost.formulas.links import IDENTITY_LINK
from gpuboost.inference.predictor import IterationRange, accept_dask_input
from gpuboost.model.model import Model
from gpuboost.objectives.classification import Hinge
from gpuboost.objectives.registry import OBJECTIVES, get_objective_class
from gpuboost.parameters.declaration import Parameter
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.utils.device_arrays import activate_array_device, get_array_device_id, to_host


def _get_model_classes(model: Model) -> np.ndarray:
    """A model from ``train`` stores no classes: they are 0, 1 and so on."""
    objective_class = OBJECTIVES[model.params.objective]
    if not objective_class.is_classification:
        raise TypeError(f"A {model.params.objective} model needs a GPUBoostRegressor or Ranker")
    if model.classes is not None:
        return model.classes
    return np.arange(len(model.base_margins) if objective_class.is_multiclass else 2)


def _get_saved_class_weight(model: Model) -> Any:
    classes = _get_model_classes(model)
    saved_text = model.attributes.get("class_weight")
    if saved_text is None or saved_text == "balanced":
        return saved_text
    keys = classes if classes.dtype.kind in "Mm" else classes.tolist()
    try:
        return dict(zip(keys, map(float, saved_text.split()), strict=True))
    except ValueError:  # the user has set an attribute of this name
        return None


class GPUBoostClassifier(ClassifierMixin, Estimator):
    """Gradient-boosted trees for binary, multiclass and multilabel classification.

    {overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Notes
    -----
    ``objective`` is ``binary:logistic`` by default, and ``multi:softprob`` for more than two
    classes. The others are ``binary:logitraw``, ``binary:hinge`` and ``multi:softmax``.

    The classification metrics are ``logloss``, ``error``, ``error@t`` (with the threshold t),
    ``mlogloss``, ``merror``, ``auc``, ``aucpr`` and ``ams@f``.

    Examples
    --------
    >>> import gpuboost
    >>> X = {"size": [1, 2, 3, 4] * 5, "city": ["a", "b"] * 10}
    >>> y = [0, 0, 1, 1] * 5
    >>> model = gpuboost.GPUBoostClassifier(n_estimators=5, device="numpy").fit(X, y)
    >>> model.predict({"size": [1, 4], "city": ["a", "a"]})
    array([0, 1])
    """

    _default_objective = "binary:logistic"
    _extra_parameters: ClassVar[dict[str, Parameter]] = {
        "class_weight": Parameter(
            None,
            '"balanced" or dict, optional',
            "A weight multiplier per class. It applies to eval sets too.",
        )
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _get_saved_extra_params(self, model: Model) -> dict[str, Any]:
        class_weight = _get_saved_class_weight(model)
        return {} if class_weight is None else {"class_weight": class_weight}

    def _configure_classes(self, config: TrainingConfig, classes: np.ndarray) -> TrainingConfig:
        """``config`` with ``classes``, and an objective and ``num_class`` that fit them."""
        user_params = config.runtime_params.user_params
        n_classes = len(classes)
        name = user_params.get("objective", self._default_objective)
        objective_class = get_objective_class(name)
        if not objective_class.is_classification:
            raise ValueError(f"objective {name} does not classify: use GPUBoostRegressor")
        num_class = user_params.get("num_class", n_classes)
        if num_class != n_classes and (num_class, n_classes) != (1, 2):
            raise ValueError(f"num_class is {num_class}, but y has {n_classes} classes")
        if n_classes > 2 and not objective_class.is_multiclass:
            if objective_class is Hinge:
                raise ValueError(f"objective {name} needs two classes, but y has {n_classes}")
            name = "multi:softprob"
        num_class = n_classes if OBJECTIVES[name].is_multiclass else 1
        config = config.copy_with_user_params(objective=name, num_class=num_class)
        return replace(config, classes=classes)

    def _set_labels_on_device(
        self, dataset: Dataset, y: Any, config: TrainingConfig, is_training: bool
    ) -> TrainingConfig | None:
        """``_set_labels`` on a GPU. Returns None if the host must encode ``y``."""
        backend = dataset.validation_backend
        if backend is None or self.class_weight is not None or config.initial_model is not None:
            return None
        known_classes = None if is_training else config.classes
        encoded = encode_classes_on_device(y, dataset.num_row(), known_classes, backend)
        if encoded is None:
            return None
        classes, device_codes = encoded

        def encode_on_host() -> np.ndarray:
            return encode_known_classes(np.asarray(to_host(y)), classes, "y").astype(np.float32)

        dataset.label_values = RowValues(encode_on_host, device_codes)
        return self._configure_classes(config, classes) if is_training else config

    def _apply_class_weight(
        self, dataset: Dataset, codes: np.ndarray, config: TrainingConfig, is_training: bool
    ) -> TrainingConfig:
        class_weight = self.class_weight
        if class_weight is None and config.initial_model is not None:
            class_weight = _get_saved_class_weight(config.initial_model)
        if class_weight is None:
            return config
        sample_weights = dataset.validate_host_weights()
        if is_training:
            class_weights = compute_class_weights(
                class_weight,
                np.asarray(config.classes),
                codes,
                sample_weights,
                dataset.communicator,
            )
            is_named = isinstance(class_weight, str)
            saved_text = class_weight if is_named else " ".join(map(str, class_weights))
            config = replace(config, class_weights=class_weights)
            config = config.copy_with_attributes(class_weight=saved_text)
        weights = config.class_weights[codes.astype(np.intp)]
        dataset.has_only_class_weights = sample_weights is None
        dataset.set_weight(weights if sample_weights is None else weights * sample_weights)
        return config

    def _set_labels(
        self, dataset: Dataset, y: Any, config: TrainingConfig, is_training: bool
    ) -> TrainingConfig:
        dataset.is_label_on_gpu = get_array_device_id(y) is not None
        device_config = self._set_labels_on_device(dataset, y, config, is_training)
        if device_config is not None:
            return device_config
        labels = label_validation.to_row_array(y, "y", dataset.num_row(), allow_2d=True)
        if labels.ndim < len(getattr(y, "shape", ())):
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=5)
        if is_training and config.initial_model is None:
            classes, codes = infer_classes(labels, dataset.communicator)
            config = self._configure_classes(config, classes)
        else:
            if config.initial_model is not None:
                config = replace(config, classes=_get_model_classes(config.initial_model))
            codes = encode_known_classes(labels, np.asarray(config.classes), "y")
        dataset.label = codes.astype(np.float32)
        return self._apply_class_weight(dataset, codes, config, is_training)

    @property
    def classes_(self) -> np.ndarray:
        """The class labels in sorted order, as an ndarray of shape (n_classes,).

        For a model from ``train`` or from XGBoost, they are 0, 1 and so on.

        Examples
        --------
        >>> model.classes_
        array([0, 1])
        """
        return _get_model_classes(self.get_booster().model)

    @property
    def n_classes_(self) -> int:
        """The length of ``classes_``, as an int.

        Examples
        --------
        >>> model.n_classes_
        2
        """
        return len(self.classes_)

    @fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of ``predict``.

        Parameters
        ----------
        X : {X}
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            The true labels.
        sample_weight : {sample_weight}

        Returns
        -------
        float
            The weighted fraction of rows for which every label is predicted correctly.

        Examples
        --------
        >>> model.score(X, y)
        1.0
        """
        from sklearn.metrics import accuracy_score

        return self._compute_score(accuracy_score, X, y, sample_weight)

    @accept_dask_input
    @fill_docstring
    def predict_proba(
        self,
        X: Any,
        *,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: IterationRange = None,
    ) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : {X}
        validate_features : {validate_features}
        base_margin : {base_margin}
        iteration_range : {iteration_range}

        Returns
        -------
        ndarray of shape (n_rows, n_classes) or (n_rows, n_labels)
            float64 probabilities in the order of ``classes_`` or, for a multilabel model, the
            probability that each label is 1. With ``binary:hinge``, they are 0 or 1. An input on a
            GPU gives a CuPy array, and a Dask input gives a lazy Dask array.

        Examples
        --------
        >>> model.predict_proba({"size": 4, "city": "a"}).round(1)
        array([[0.2, 0.8]])
        """
        link = OBJECTIVES[self.get_booster().model.params.objective].get_response_link()
        probabilities = self._predict_outputs(
            X, link, base_margin, iteration_range, validate_features
        )
        if probabilities.ndim == 2:
            return probabilities
        with activate_array_device(probabilities):
            return np.concatenate([1 - probabilities[:, None], probabilities[:, None]], axis=1)

    @accept_dask_input
    @fill_docstring
    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: IterationRange = None,
    ) -> np.ndarray:
        """Predict the class of each row.

        Parameters
        ----------
        X : {X}
        output_margin : {output_margin}
        validate_features : {validate_features}
        base_margin : {base_margin}
        iteration_range : {iteration_range}

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_labels)
            Values of ``classes_``, on the host. With ``output_margin``, float64 margins of shape
            (n_rows,) or (n_rows, n_outputs). A Dask input gives a lazy Dask array.

        Examples
        --------
        >>> model.predict(X)[:4]
        array([0, 0, 1, 1])
        """
        margins = self._predict_outputs(
            X, IDENTITY_LINK, base_margin, iteration_range, validate_features
        )
        if output_margin:
            return margins
        if OBJECTIVES[self.get_booster().model.params.objective].is_multiclass:
            return self.classes_[to_host(margins).argmax(axis=1)]
        return self.classes_[(to_host(margins) > 0).astype(np.intp)]


generate_constructor(GPUBoostClassifier)
