"""Training and prediction on Dask collections, with the API of ``xgboost.dask``.

The model is identical to one trained on a single device. The estimators are those of ``gpuboost``:
they accept Dask arrays and data frames, and train on the current ``distributed.Client``.
"""

from typing import Any

from gpuboost.booster import Booster
from gpuboost.data.adapters.dask import DaskDMatrix
from gpuboost.engine import api
from gpuboost.engine.cluster import WorkerLost
from gpuboost.estimators import GPUBoostClassifier, GPUBoostRanker, GPUBoostRegressor
from gpuboost.inference.dask_predict import LazyExplanation
from gpuboost.parameters.docstrings import fill_docstring

DaskQuantileDMatrix = DaskDMatrix

__all__ = [
    "DaskDMatrix",
    "DaskQuantileDMatrix",
    "GPUBoostClassifier",
    "GPUBoostRanker",
    "GPUBoostRegressor",
    "LazyExplanation",
    "WorkerLost",
    "inplace_predict",
    "predict",
    "train",
]


@fill_docstring
def train(client: Any, params: Any, dtrain: DaskDMatrix, *arguments: Any, **options: Any) -> dict:
    """Train a model on the workers that hold the partitions of ``dtrain``.

    If a worker fails, training resumes from the last completed round and gives the same model.
    Callbacks and custom functions run on every worker, on that worker's rows. Sparse matrices and
    ``survival:cox`` are not supported.

    Parameters
    ----------
    client : {client}
        Training uses the client of ``dtrain``.
    params : {params}
    dtrain : DaskDMatrix
        The training data, with labels.
    *arguments
        ``num_boost_round`` and ``evals``, as in ``gpuboost.train``. Each eval set must be a
        ``DaskDMatrix``.
    **options
        The keyword arguments of ``gpuboost.train``.

    Returns
    -------
    dict
        "booster" is the trained ``Booster``. "history" holds a list of scores, one per round, for
        each eval set and metric.

    Raises
    ------
    WorkerLost
        If a fourth worker failure occurs, or if Dask cannot recompute the lost partitions.

    Examples
    --------
    >>> import dask.array
    >>> from distributed import Client
    >>> from gpuboost.distributed import DaskDMatrix, train
    >>> X = dask.array.arange(200.0, chunks=100).reshape(100, 2)
    >>> with Client() as client:  # doctest: +SKIP
    ...     dtrain = DaskDMatrix(client, X, X[:, 0])
    ...     result = train(client, {"device": "numpy"}, dtrain, 2, evals=[(dtrain, "train")])
    >>> len(result["history"]["train"]["rmse"])  # doctest: +SKIP
    2
    """
    history = options.pop("evals_result", None)
    if history is None:
        history = {}
    booster = api.train(params, dtrain, *arguments, evals_result=history, **options)
    return {"booster": booster, "history": history}


def _get_booster(model: Any) -> Booster:
    return model["booster"] if isinstance(model, dict) else model


@fill_docstring
def predict(client: Any, model: Any, data: Any, **options: Any) -> Any:
    """Apply ``Booster.predict`` to each partition of a Dask collection.

    Parameters
    ----------
    client : {client}
    model : {dask_model}
    data : DaskDMatrix, Dask array or Dask data frame of shape (n_rows, n_features)
        The features.
    **options
        The keyword arguments of ``Booster.predict``. Some change the shape of the result.

    Returns
    -------
    dask.array.Array of shape (n_rows,) or (n_rows, n_outputs)
        The lazy predictions, with one chunk per partition of ``data``.

    Examples
    --------
    >>> import dask.array
    >>> import gpuboost.distributed
    >>> booster = gpuboost.train({"device": "numpy"}, gpuboost.DMatrix([[0], [1]], [0, 1]), 1)
    >>> X = dask.array.from_array([[0.0], [1.0]], chunks=1)
    >>> gpuboost.distributed.predict(None, booster, X).compute().round(3)
    array([0.425, 0.575])
    """
    return _get_booster(model).predict(data, **options)


@fill_docstring
def inplace_predict(client: Any, model: Any, data: Any, **options: Any) -> Any:
    """Apply ``Booster.inplace_predict`` to each partition of a Dask collection.

    Parameters
    ----------
    client : {client}
    model : {dask_model}
    data : Dask array or Dask data frame of shape (n_rows, n_features)
        The features.
    **options
        The keyword arguments of ``Booster.inplace_predict``.

    Returns
    -------
    dask.array.Array of shape (n_rows,) or (n_rows, n_outputs)
        The lazy predictions, with one chunk per partition of ``data``.

    Examples
    --------
    >>> import dask.array
    >>> import gpuboost.distributed
    >>> booster = gpuboost.train({"device": "numpy"}, gpuboost.DMatrix([[0], [1]], [0, 1]), 1)
    >>> X = dask.array.from_array([[0.0], [1.0]], chunks=1)
    >>> gpuboost.distributed.inplace_predict(None, booster, X).compute().round(3)
    array([0.425, 0.575])
    """
    return _get_booster(model).inplace_predict(data, **options)
