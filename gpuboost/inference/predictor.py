"""The one prediction path. It selects Dask, a fast path or a backend for the input."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from gpuboost.backends.protocol import Backend
from gpuboost.data.adapters.table import Table, is_dask
from gpuboost.data.dataset import Dataset
from gpuboost.data.encoding import get_column_indices, index_column_names
from gpuboost.data.partitioned_table import PartitionedTable, map_matrix_partitions
from gpuboost.devices.cost import CostEstimate
from gpuboost.devices.selection import get_available_device, select_backend
from gpuboost.explain.explanation import Explanation, build_explanation
from gpuboost.explain.interventional import compute_interventional_values, select_output_link
from gpuboost.explain.path_contributions import compute_path_contributions
from gpuboost.explain.tree_shap import compute_shap_values
from gpuboost.formulas.links import IDENTITY_LINK, Link
from gpuboost.inference.background import create_background_dataset, encode_background
from gpuboost.inference.device_decoding import RowFunction, decode_dataset, map_rows
from gpuboost.inference.small_batch import predict_fast_path
from gpuboost.model.model import Model, convert_labels_to_list
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.utils.device_arrays import to_host

IterationRange = tuple[int, int] | None
ALL_ROUNDS = (0, 0)  # XGBoost's default `iteration_range`

_Method = TypeVar("_Method", bound=Callable[..., Any])


def accept_dask_input(method: _Method) -> _Method:
    """Decorate a prediction method, so that it maps itself over a Dask collection's partitions."""
    signature = inspect.signature(method)
    data_name = list(signature.parameters)[1]

    @wraps(method)
    def dispatch_call(model: Any, *arguments: Any, **options: Any) -> Any:
        data = arguments[0] if arguments else options.get(data_name)
        if type(data) is np.ndarray or not is_dask(data):
            return method(model, *arguments, **options)
        from gpuboost.inference.dask_predict import map_over_partitions

        _, _, *other_arguments = signature.bind(model, *arguments, **options).arguments.items()
        return map_over_partitions(dispatch_call, model, data, dict(other_arguments))

    return cast(_Method, dispatch_call)


def to_dataset(data: Any) -> Dataset:
    """``data`` itself if it is a ``Dataset``, or else one that wraps it without a copy."""
    if isinstance(data, Dataset):
        return data
    return Dataset(data if isinstance(data, PartitionedTable) else Table(data), None)


def drop_mismatched_names(
    data: Any, model: Model, create_dataset: Callable[[Any], Dataset] = to_dataset
) -> Any:
    """Implement ``validate_features=False``: match columns by index if a name is absent.

    Return ``data``, or a dataset of it without names if it has the model's number of columns.
    """
    model_names = model.schema.feature_names
    if model_names is None or type(data) is np.ndarray:
        return data
    dataset = data if isinstance(data, Dataset) else create_dataset(data)
    table = dataset.table
    if not isinstance(table, Table) or table.feature_names is None:
        return data
    has_all_names = index_column_names(table.feature_names, model_names).keys() >= set(model_names)
    if has_all_names or table.n_columns != len(model_names):
        return data
    dataset = copy.copy(dataset)
    dataset.table = table.copy_with_feature_names(None)
    dataset.encoding_cache = {}
    return dataset


class Predictor:
    """A model, and the device parameters to run it with. One is created per call."""

    __slots__ = ("_device", "_has_cpu_fallback", "_model", "_n_jobs")

    def __init__(
        self, model: Model, device: str | None, n_jobs: int | None, has_cpu_fallback: bool
    ) -> None:
        """With ``has_cpu_fallback``, a GPU that this machine lacks is not an error."""
        self._model = model
        self._device = device
        self._n_jobs = n_jobs
        self._has_cpu_fallback = has_cpu_fallback

    def copy_with_model(self, model: Model) -> "Predictor":
        return Predictor(model, self._device, self._n_jobs, self._has_cpu_fallback)

    def _select_backend(self, cost: CostEstimate, dataset: Dataset) -> Backend:
        device = get_available_device(self._device) if self._has_cpu_fallback else self._device
        return select_backend(device, self._n_jobs, cost, dataset.table.device_id)

    def _map_trees(
        self, dataset: Dataset, predict_matrix: Callable[..., Any], result_width: int
    ) -> np.ndarray:
        """``predict_matrix(backend, matrix, base_margins)`` over all rows of ``dataset``."""
        model = self._model
        base_margins = dataset.get_initial_margins(model.base_margins)
        cost = CostEstimate.estimate_prediction(dataset.num_row(), len(model.forest.tree_sizes))
        backend = self._select_backend(cost, dataset)
        function: RowFunction = partial(predict_matrix, backend)
        with backend.activate_context():
            return map_rows(function, dataset, model.schema, backend, base_margins, result_width)

    def predict_outputs(
        self,
        data: Any,
        link: Link | None = None,
        iteration_range: IterationRange = None,
        create_dataset: Callable[[Any], Dataset] = to_dataset,
    ) -> np.ndarray:
        """(n_rows, n_outputs): the margins through ``link``, by default the objective's.

        ``create_dataset`` converts ``data`` if no fast path accepts it as it is.
        """
        model = self._model
        link = link or OBJECTIVES[model.params.objective].link
        if iteration_range is None or iteration_range is ALL_ROUNDS:
            outputs = predict_fast_path(model, data, link, self._device, self._n_jobs)
            if outputs is not None:
                return outputs
            iteration_range = None
        dataset = data if isinstance(data, Dataset) else create_dataset(data)
        return self._predict_dataset(dataset, link, model.parse_iteration_range(iteration_range))

    def _predict_dataset(self, dataset: Dataset, link: Link, rounds: range | None) -> np.ndarray:
        def predict_matrix(backend: Backend, matrix: Any, base_margins: np.ndarray) -> Any:
            packed_forest = self._model.get_packed_forest(matrix.dtype, rounds)
            return backend.predict(matrix, packed_forest, base_margins, link).T

        return self._map_trees(dataset, predict_matrix, len(self._model.base_margins))

    def predict_leaves(self, dataset: Dataset, iteration_range: IterationRange) -> np.ndarray:
        """int32 (n_rows, n_trees): the index of the leaf that each row reaches in each tree."""
        rounds = self._model.parse_iteration_range(iteration_range)

        def predict_matrix(backend: Backend, matrix: Any, base_margins: np.ndarray) -> Any:
            index_forest = self._model.get_packed_forest(
                matrix.dtype, rounds
            ).to_leaf_index_forest()
            zeros = np.zeros((len(index_forest.trees), 1))
            return backend.predict(matrix, index_forest, zeros, IDENTITY_LINK).T.astype(np.int32)

        return self._map_trees(dataset, predict_matrix, len(self._model.forest.tree_sizes))

    def _select_rounds(self, iteration_range: IterationRange) -> Model:
        model = self._model
        rounds = model.parse_iteration_range(iteration_range)
        if rounds is None or len(rounds) == model.n_rounds:
            return model
        return model.select_rounds(rounds)

    def _compute_interventional_values(
        self, dataset: Dataset, iteration_range: IterationRange, background: Dataset, link: Link
    ) -> tuple[np.ndarray, Any]:
        """The values, and the feature matrix that they explain."""
        model = self._select_rounds(iteration_range)
        n_rows = dataset.num_row() + background.num_row()
        n_nodes = model.forest.value.size
        if link is not IDENTITY_LINK:
            n_nodes *= 1 + background.num_row() // 10
        backend = self._select_backend(CostEstimate.estimate_shap(n_rows, n_nodes), dataset)
        with backend.activate_context():
            matrix = to_host(decode_dataset(dataset, model.schema, backend))
            base_margins = dataset.get_initial_margins(model.base_margins)
            encoded_background = encode_background(background, model.schema, backend)
            values = compute_interventional_values(
                backend, model, matrix, base_margins, encoded_background, link
            )
        return values, matrix

    def _compute_shap_values(
        self, dataset: Dataset, iteration_range: IterationRange, with_interactions: bool
    ) -> tuple[np.ndarray, Any]:
        """The values, and the feature matrix that they explain."""
        model = self._select_rounds(iteration_range)
        cost = CostEstimate.estimate_shap(dataset.num_row(), model.forest.value.size)
        backend = self._select_backend(cost, dataset)
        with backend.activate_context():
            matrix = decode_dataset(dataset, model.schema, backend)
            base_margins = dataset.get_initial_margins(model.base_margins)
            explain_matrix = partial(
                compute_shap_values, backend, model, with_interactions=with_interactions
            )
            return map_matrix_partitions(explain_matrix, matrix, base_margins), matrix

    def _compute_path_contributions(
        self, dataset: Dataset, iteration_range: IterationRange
    ) -> np.ndarray:
        model = self._model
        return compute_path_contributions(
            self._select_rounds(iteration_range),
            self.predict_leaves(dataset, iteration_range),
            dataset.get_initial_margins(model.base_margins),
        )

    def predict_contributions(
        self,
        dataset: Dataset,
        iteration_range: IterationRange,
        with_interactions: bool,
        is_approximate: bool = False,
    ) -> np.ndarray:
        """SHAP values (n_rows, n_outputs, n_columns + 1), with one more axis for interactions.

        They follow the columns of ``dataset``. One that the model does not have contributes 0.
        """
        if is_approximate:
            values = self._compute_path_contributions(dataset, iteration_range)
        else:
            values, _ = self._compute_shap_values(dataset, iteration_range, with_interactions)
        table = dataset.table
        column_indices = get_column_indices(table, self._model.schema)  # type: ignore[arg-type]
        if column_indices == list(range(max(table.n_columns, len(column_indices)))):
            return values
        n_feature_axes = values.ndim - 2
        output_indices = [*column_indices, table.n_columns]  # the bias stays last
        reordered = np.zeros(values.shape[:2] + (table.n_columns + 1,) * n_feature_axes)
        reordered[(..., *np.ix_(*[output_indices] * n_feature_axes))] = values
        return reordered

    def explain(
        self,
        dataset: Dataset,
        iteration_range: IterationRange,
        background: Any = None,
        model_output: str = "raw",
        create_dataset: Callable[[Any], Dataset] = to_dataset,
    ) -> Explanation:
        """``create_dataset`` converts ``background``. Without one, values are path-dependent."""
        if not isinstance(dataset.table, Table):
            raise TypeError("explain takes one batch at a time; pred_contribs=True takes them all")
        model = self._model
        link = select_output_link(model, model_output, has_background=background is not None)
        if background is None:
            values, matrix = self._compute_shap_values(
                dataset, iteration_range, with_interactions=False
            )
        else:
            background = create_background_dataset(background, create_dataset)
            values, matrix = self._compute_interventional_values(
                dataset, iteration_range, background, link
            )
        classes = None if model.class_labels is None else convert_labels_to_list(model.class_labels)
        explanation = build_explanation(
            values, model.schema, classes, dataset.table, dataset.row_indices, to_host(matrix)
        )
        return replace(explanation, model_output=model_output)
