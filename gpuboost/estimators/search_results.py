"""The attributes that report an estimator's hyperparameter search."""

from typing import Any

import numpy as np

from gpuboost.estimators.accessors import ModelAccessors
from gpuboost.model.search_record import load_search_results


class SearchResultAccessors(ModelAccessors):
    """The properties read the model's record, so they are also defined after ``load_model``."""

    def _load_search_results(self, attribute_name: str) -> dict[str, Any]:
        results = load_search_results(self.get_booster().model)
        if results is None:
            raise AttributeError(
                f"{attribute_name} is only defined after a fit without n_estimators, on enough "
                "rows for a validation split"
            )
        return results

    @property
    def cv_results_(self) -> dict[str, Any]:
        """The configurations that the search scored, as a dict of columns for a data frame.

        The keys are those of ``GridSearchCV``: ``params``, ``param_<name>``,
        ``split<k>_test_score``, ``mean_test_score``, ``std_test_score`` and ``rank_test_score``.
        ``metric`` names the score, which is not negated. The mean and the standard deviation weight
        the folds by their row counts. If no search ran, it raises ``AttributeError``.

        Examples
        --------
        >>> tuned_model = gpuboost.GPUBoostRegressor().fit(X, y)  # doctest: +SKIP
        >>> pandas.DataFrame(tuned_model.cv_results_)  # doctest: +SKIP
        """
        results = self._load_search_results("cv_results_")
        trials = results["trials"]
        trial_params = [trial["params"] for trial in trials]
        columns: dict[str, Any] = {"params": trial_params}
        for name in sorted(set().union(*trial_params)):
            values = np.ma.masked_all(len(trials), object)
            for index, params in enumerate(trial_params):
                if name in params:
                    values[index] = None  # unmasks it, so that a list can be stored as one item
                    values.data[index] = params[name]
            columns[f"param_{name}"] = values
        fold_scores = np.array([trial["fold_scores"] for trial in trials])
        for fold_index, scores in enumerate(fold_scores.T):
            columns[f"split{fold_index}_test_score"] = scores
        means = np.array([trial["score"] for trial in trials])
        variances = np.average((fold_scores - means[:, None]) ** 2, 1, results["fold_rows"])
        losses = -means if results["maximize"] else means
        return columns | {
            "mean_test_score": means,
            "std_test_score": np.sqrt(variances),
            "rank_test_score": np.searchsorted(np.sort(losses), losses).astype(np.int32) + 1,
            "metric": [results["metric"]] * len(trials),
        }

    @property
    def best_index_(self) -> int:
        """The index of the selected configuration in ``cv_results_``, as an int.

        Examples
        --------
        >>> tuned_model.cv_results_["params"][tuned_model.best_index_]  # doctest: +SKIP
        """
        return self._load_search_results("best_index_")["best_index"]

    @property
    def best_score_(self) -> float:
        """The validation score of the selected configuration, as a float.

        The metric is the last ``eval_metric``, or else the objective's. A loss is not negated. If
        no search ran, it raises ``AttributeError``.

        Examples
        --------
        >>> gpuboost.GPUBoostRegressor(eval_metric="mae").fit(X, y).best_score_  # doctest: +SKIP
        """
        results = self._load_search_results("best_score_")
        return results["trials"][results["best_index"]]["score"]
