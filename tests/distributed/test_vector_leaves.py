"""Trees with vector leaves are the same on a Dask cluster as on one device."""

import pytest

from gpuboost import DMatrix, train
from gpuboost import distributed as gpuboost_dask
from tests.distributed.partitioning import distribute_rows
from tests.tree.test_vector_leaves import VECTOR_PARAMS, make_numeric_data


@pytest.mark.parametrize(
    "growth_params",
    [{"max_depth": 3}, {"max_leaves": 5, "multi_projection_ratio": 0.5, "subsample": 0.7}],
)
def test_cluster_matches_local_training(client, on_device, set_worker_count, growth_params):
    X, Y = make_numeric_data(n_outputs=5)
    params = VECTOR_PARAMS | growth_params
    split_indices = [3, 3, 90]  # the second worker has no rows
    collections = [distribute_rows(client, values, split_indices, 3) for values in (X, Y)]
    dtrain = gpuboost_dask.DaskDMatrix(client, *collections)
    result = gpuboost_dask.train(client, params | on_device, dtrain, 2)
    assert result["booster"].save_raw() == train(params, DMatrix(X, Y), 2).save_raw()
