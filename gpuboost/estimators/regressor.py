"""The scikit-learn regressor."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from gpuboost.data import label_validation
from gpuboost.data.dataset import Dataset
from gpuboost.engine.config import TrainingConfig
from gpuboost.estimators.base import Estimator
from gpuboost.estimators.params import generate_constructor
from gpuboost.inference.intervals import predict_intervals
from gpuboost.inference.predictor import accept_dask_input
from gpuboost.parameters.docstrings import fill_docstring


class GPUBoostRegressor(RegressorMixin, Estimator):
    """Gradient-boosted trees for regression on one or several targets, and survival analysis.

    {overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Notes
    -----
    ``objective`` is ``reg:squarederror`` by default. The others are ``reg:squaredlogerror``,
    ``reg:squaredlog1perror``, ``reg:absoluteerror``, ``reg:pseudohubererror``,
    ``reg:quantileerror``, ``reg:expectileerror``, ``reg:normal``, ``reg:logistic``,
    ``count:poisson``, ``reg:gamma``, ``reg:tweedie``, ``survival:cox`` and ``survival:aft``. For
    ``survival:cox``, a negative time is censored. For ``survival:aft``, ``y`` can have two columns:
    each time's lower and upper bound.

    The regression metrics are ``rmse``, ``rmsle``, ``mae``, ``mape``, ``mphe``, ``quantile``,
    ``expectile``, ``normal-nloglik``, ``poisson-nloglik``, ``gamma-nloglik``, ``gamma-deviance``,
    ``tweedie-nloglik@p`` (with the variance power p), ``cox-nloglik``, ``aft-nloglik`` and
    ``interval-regression-accuracy``.

    Examples
    --------
    >>> import gpuboost
    >>> X = {"size": [1, 2, 3, 4] * 5, "city": ["a", "b"] * 10}
    >>> y = [0, 0, 1, 1] * 5
    >>> model = gpuboost.GPUBoostRegressor(n_estimators=5, device="numpy").fit(X, y)
    >>> model.predict({"size": [1, 4], "city": ["a", "a"]}).round(1)
    array([0.1, 0.9])
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _set_labels(
        self, dataset: Dataset, y: Any, config: TrainingConfig, is_training: bool
    ) -> TrainingConfig:
        objective = config.resolve_objective()
        if objective.is_multiclass:
            raise ValueError(f"objective {objective.name} needs a GPUBoostClassifier")
        if objective.has_interval_labels:
            bounds = label_validation.validate_numeric_array(
                y, "y", dataset.num_row(), allow_2d=True, require_finite=False
            )
            if bounds.shape[1:] == (2,):
                dataset.set_label_bounds(bounds[:, 0], bounds[:, 1])
                return config
        dataset.set_label(y)
        return config

    @accept_dask_input
    @fill_docstring
    def predict_interval(
        self, X: Any, coverage: float = 0.9, *, base_margin: Any = None
    ) -> np.ndarray:
        """Predict bounds that contain the target with the probability ``coverage``.

        The intervals are conformal: their widths come from the out-of-fold errors of the
        hyperparameter search, and are larger where those errors are. ``coverage`` holds on average
        over rows that are distributed like the validation rows, not for each row.

        Parameters
        ----------
        X : {X}
        coverage : float, default=0.9
            The expected fraction of the targets within their bounds, between 0 and 1.
        base_margin : {base_margin}

        Returns
        -------
        ndarray of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and the upper bounds, which contain the result of ``predict``. An input on a
            GPU gives a CuPy array, and a Dask input gives a lazy Dask array.

        Raises
        ------
        ValueError
            If the fit ran no search, as when ``n_estimators`` is set; if the model was sliced or
            trained further since; if it does not predict one value per target; or if the search
            validated on too few rows for ``coverage``.

        Examples
        --------
        >>> tuned_model = gpuboost.GPUBoostRegressor().fit(X, y)  # doctest: +SKIP
        >>> lower, upper = tuned_model.predict_interval(X, coverage=0.8).T  # doctest: +SKIP
        """
        predictor = self._create_predictor()
        dataset = self._create_prediction_dataset(X, base_margin)
        bounds = predict_intervals(predictor, self._booster.model, dataset, coverage)
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    @fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination (R squared) of ``predict``.

        Parameters
        ----------
        X : {X}
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            The true targets.
        sample_weight : {sample_weight}

        Returns
        -------
        float
            1 for exact predictions, and 0 for the mean of ``y``. Several targets are averaged.
            With ``reg:normal``, the predicted mean is scored.

        Examples
        --------
        >>> round(model.score(X, y), 2)
        0.96
        """
        from sklearn.metrics import r2_score

        def score_means(y: Any, predictions: np.ndarray, sample_weight: Any) -> float:
            return r2_score(y, predictions[:, 0], sample_weight=sample_weight)

        is_normal = self.get_booster().model.params.objective == "reg:normal"
        return self._compute_score(score_means if is_normal else r2_score, X, y, sample_weight)


generate_constructor(GPUBoostRegressor)
