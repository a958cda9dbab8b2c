"""The estimators of ``xgboost.dask``: the ``XGB`` estimators with a ``client`` attribute."""

from typing import Any

from gpuboost.data.adapters.dask import get_current_client
from gpuboost.engine.config import TrainingConfig, TrainingResult
from gpuboost.estimators import xgb
from gpuboost.estimators.params import generate_constructor


class _DaskModel(xgb.XGBModel):
    """Trains on an assigned client, which pickles and the copies sent to workers omit."""

    _client: Any = None

    @property
    def client(self) -> Any:
        """The ``distributed.Client`` that trains: the assigned one, or else the current one."""
        return get_current_client(self._client)

    @client.setter
    def client(self, client: Any) -> None:
        self._client = client

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_client"}

    def _train_on_cluster(
        self, config: TrainingConfig, fields_by_name: dict[str, dict[str, Any]]
    ) -> TrainingResult:
        with self.client.as_current():
            return super()._train_on_cluster(config, fields_by_name)


class DaskXGBRegressor(xgb.XGBRegressor, _DaskModel):
    """``XGBRegressor`` under its name in ``xgboost.dask``.

    {dask_overview}

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from gpuboost.dask import DaskXGBRegressor
    >>> model = DaskXGBRegressor(n_estimators=5)
    >>> model.client = client  # doctest: +SKIP
    >>> model.fit(X, y).predict(X).compute()  # doctest: +SKIP
    """


class DaskXGBClassifier(xgb.XGBClassifier, _DaskModel):
    """``XGBClassifier`` under its name in ``xgboost.dask``.

    {dask_overview}

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from gpuboost.dask import DaskXGBClassifier
    >>> model = DaskXGBClassifier(n_estimators=5)
    >>> model.client = client  # doctest: +SKIP
    >>> model.fit(X, y).predict(X).compute()  # doctest: +SKIP
    """


class DaskXGBRanker(xgb.XGBRanker, _DaskModel):
    """``XGBRanker`` under its name in ``xgboost.dask``.

    {dask_overview}

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from gpuboost.dask import DaskXGBRanker
    >>> model = DaskXGBRanker(n_estimators=5)
    >>> model.client = client  # doctest: +SKIP
    >>> model.fit(X, y, qid=qid).predict(X).compute()  # doctest: +SKIP
    """


class DaskXGBRFRegressor(xgb.XGBRFRegressor, _DaskModel):
    """``XGBRFRegressor`` under its name in ``xgboost.dask``.

    {dask_overview}

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from gpuboost.dask import DaskXGBRFRegressor
    >>> model = DaskXGBRFRegressor(n_estimators=5)
    >>> model.client = client  # doctest: +SKIP
    >>> model.fit(X, y).predict(X).compute()  # doctest: +SKIP
    """


class DaskXGBRFClassifier(xgb.XGBRFClassifier, _DaskModel):
    """``XGBRFClassifier`` under its name in ``xgboost.dask``.

    {dask_overview}

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from gpuboost.dask import DaskXGBRFClassifier
    >>> model = DaskXGBRFClassifier(n_estimators=5)
    >>> model.client = client  # doctest: +SKIP
    >>> model.fit(X, y).predict(X).compute()  # doctest: +SKIP
    """


generate_constructor(DaskXGBRegressor)
generate_constructor(DaskXGBClassifier)
generate_constructor(DaskXGBRanker)
generate_constructor(DaskXGBRFRegressor)
generate_constructor(DaskXGBRFClassifier)
