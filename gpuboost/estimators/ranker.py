"""The scikit-learn-style ranker."""

from collections.abc import Sequence
from typing import Any, Self

from gpuboost.data.adapters.table import Table
from gpuboost.data.dataset import Dataset
from gpuboost.engine.config import TrainingConfig, TrainingResult
from gpuboost.estimators.base import Estimator
from gpuboost.estimators.fit_arguments import RowMetadata
from gpuboost.estimators.params import generate_constructor
from gpuboost.metrics.registry import get_default_metric_name
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.training.evaluation import evaluate_margins
from gpuboost.utils.device_arrays import to_host


class GPUBoostRanker(Estimator):
    """Gradient-boosted trees for learning to rank (LambdaMART).

    The queries are defined by ``qid``, by the sizes in ``group``, or by a column of ``X`` named
    "qid", which is not a feature. ``predict`` returns scores that order the rows of a query, with
    the highest score first.

    {overview}

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Notes
    -----
    ``objective`` is ``rank:ndcg`` by default. The others are ``rank:pairwise`` and ``rank:map``.

    The ranking metrics are ``ndcg``, ``map`` and ``pre``, which accept a cutoff as in ``ndcg@10``,
    and ``auc`` and ``aucpr``. A custom metric is averaged over the queries. A custom objective is
    not supported: pass it to ``train`` as ``obj``.

    Examples
    --------
    >>> import gpuboost
    >>> X = {"size": [1, 2, 3, 4] * 5, "city": ["a", "b"] * 10}
    >>> y = [0, 0, 1, 1] * 5
    >>> qid = [row_index // 4 for row_index in range(20)]
    >>> model = gpuboost.GPUBoostRanker(n_estimators=5, device="numpy").fit(X, y, qid=qid)
    >>> model.predict({"size": [1, 4], "city": ["a", "a"]}).argmax().item()
    1
    """

    _default_objective = "rank:ndcg"

    def _create_dataset(self, X: Any) -> Dataset:
        dataset = super()._create_dataset(X)
        if isinstance(dataset.table, Table) and "qid" in (dataset.table.feature_names or ()):
            dataset.set_qid(dataset.table.pop_column("qid"))
        return dataset

    def _select_feature_types(self, X: Any, dataset: Dataset) -> Any:
        """``feature_types`` may have an entry for the column "qid", which is not a feature."""
        feature_types = self.feature_types
        if isinstance(dataset.table, Table) and len(feature_types) == dataset.table.n_columns + 1:
            names = Table(X).feature_names or ()
            if "qid" in names:
                index = names.index("qid")
                return [*feature_types[:index], *feature_types[index + 1 :]]
        return feature_types

    def _select_validation_backend(self, config: TrainingConfig, dataset: Dataset, y: Any) -> None:
        """Relevance labels and query weights are prepared on the host."""

    def _train_on_cluster(
        self, config: TrainingConfig, fields_by_name: dict[str, dict[str, Any]]
    ) -> TrainingResult:
        for fields in fields_by_name.values():
            X = fields["data"]
            if "qid" in getattr(X, "columns", ()):
                fields["data"] = X.drop(columns="qid")
                if fields["qid"] is None:
                    fields["qid"] = X["qid"]
        return super()._train_on_cluster(config, fields_by_name)

    def _build_labeled_dataset(
        self, config: TrainingConfig, name: str, fields: dict[str, Any]
    ) -> tuple[TrainingConfig, Dataset]:
        if fields.get("group") is not None and fields.get("qid") is not None:
            raise ValueError(f"Give eval_group or eval_qid for {name}, not both")
        return super()._build_labeled_dataset(config, name, fields)

    def _set_labels(
        self, dataset: Dataset, y: Any, config: TrainingConfig, is_training: bool
    ) -> TrainingConfig:
        if dataset.group_ids is None:
            argument_names = "qid or group" if is_training else "eval_qid or eval_group"
            raise ValueError(
                "Either `group` or `qid` must define the queries: "
                f'pass {argument_names}, or add a column named "qid"'
            )
        if config.initial_model is None and "objective" not in config.runtime_params.user_params:
            config = config.copy_with_user_params(objective=self._default_objective)
        objective = config.resolve_objective()
        if not objective.is_ranking:
            raise ValueError(f"objective {objective.name} does not rank")
        dataset.set_label(y)
        return config

    @fill_docstring
    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        *,
        group: Any = None,
        qid: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_group: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        verbose: bool | int | None = None,
        xgb_model: Any = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        feature_weights: Any = None,
    ) -> Self:
        """Train a new model, or add rounds to ``xgb_model``.

        Parameters
        ----------
        X : {training_data}
            A column named "qid" defines the queries. A Dask array or data frame is trained on the
            current ``distributed.Client``, with ``qid`` and one weight per row.
        y : array-like of shape (n_rows,)
            The relevance of each row, from 0. Higher is more relevant.
        group : {group}
        qid : {qid}
        sample_weight : {weight}
        groups : {groups}
        base_margin : {base_margin}
        eval_set : {eval_set}
        eval_group : list of array-like, optional
            The ``group`` of each eval set.
        eval_qid : list of array-like, optional
            The ``qid`` of each eval set.
        verbose : {verbose}
        xgb_model : {xgb_model}
        sample_weight_eval_set : {sample_weight_eval_set}
        base_margin_eval_set : {base_margin_eval_set}
        feature_weights : array-like of shape (n_features,) or dict, optional
            Replaces the parameter ``feature_weights`` in this fit.

        Returns
        -------
        self
            This estimator, fitted.

        Raises
        ------
        ValueError
            If a dataset has no queries, if both ``group`` and ``qid`` are passed, or if a parameter
            or the data is invalid.

        Examples
        --------
        >>> model.fit(X, y, group=[4] * 5, eval_set=[(X, y)], eval_qid=[qid]).evals_result()
        {'validation_0': {'ndcg@32': [1.0, 1.0, 1.0, 1.0, 1.0]}}
        """
        if group is not None and qid is not None:
            raise ValueError("Pass group or qid, not both")
        row_metadata = [
            RowMetadata("group", group, "eval_group", eval_group),
            RowMetadata("qid", qid, "eval_qid", eval_qid),
            RowMetadata("weight", sample_weight, "sample_weight_eval_set", sample_weight_eval_set),
            RowMetadata("base_margin", base_margin, "base_margin_eval_set", base_margin_eval_set),
        ]
        config = self._create_config(xgb_model, verbose, feature_weights)
        return self._fit(config, X, y, eval_set, row_metadata, groups)

    @fill_docstring
    def score(self, X: Any, y: Any, qid: Any = None) -> float:
        """Return a ranking metric, averaged over the queries.

        Parameters
        ----------
        X : {X}
        y : array-like of shape (n_rows,)
            The true relevance of each row.
        qid : {qid}
            It is required unless ``X`` has a column named "qid".

        Returns
        -------
        float
            The last function in ``eval_metric`` or, without one, its last name. The default is the
            objective's metric.

        Examples
        --------
        >>> model.score(X, y, qid)
        1.0
        """
        params = self.get_booster().model.params
        dataset = self._create_dataset(X)
        if qid is not None:
            dataset.set_qid(qid)
        if dataset.group_ids is None:
            raise ValueError('score needs qid, or a column named "qid"')
        dataset.set_label(y)
        config = self._create_config(xgb_model=None, verbose=None)
        metrics = sorted(config.runtime_params.eval_metric, key=callable)
        metric = metrics[-1] if metrics else get_default_metric_name(params)
        margins = to_host(self.predict(X))[:, None]
        _, score = evaluate_margins(params, [metric], dataset, margins).popitem()
        return score


generate_constructor(GPUBoostRanker)
