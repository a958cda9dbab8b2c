"""A feature table with its labels, weights, base margins, query groups and encoding cache."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from gpuboost.collective.communicator import Communicator
from gpuboost.data import label_validation
from gpuboost.data.adapters.table import Table
from gpuboost.data.categories import Categories
from gpuboost.data.encoding import parse_missing_sentinel, transform_table
from gpuboost.data.feature_types import (
    check_numeric_feature_types,
    find_categorical_indices,
    validate_feature_types,
)
from gpuboost.data.partitioned_table import PartitionedMatrix, PartitionedTable
from gpuboost.data.row_values import RowValues, Vector, upload_numeric_vector
from gpuboost.data.schema import Schema
from gpuboost.utils import memmap
from gpuboost.utils.device_arrays import get_array_device_id

PER_ROW_ATTRIBUTES = (
    "label",
    "base_margin",
    "label_lower_bound",
    "label_upper_bound",
    "group_ids",
    "split_group_ids",
    "split_roles",
)


@dataclass(frozen=True)
class LabelInfo:
    """The validated labels, weights and query groups that objectives and metrics read."""

    label_values: RowValues  # (n_rows,) or (n_rows, n_labels); lower bounds of interval labels
    upper_bounds: np.ndarray | None  # (1, n_rows) for interval labels
    weight_values: RowValues | None  # (n_rows,); None if all weights are 1
    group_offsets: np.ndarray | None  # (n_groups + 1,) row offsets of the query groups
    communicator: Communicator
    compute_global_indices: Callable[[np.ndarray], np.ndarray]  # the method of `Dataset`

    @property
    def labels(self) -> np.ndarray:
        """The labels as a host array of shape (n_labels, n_rows)."""
        return np.atleast_2d(self.label_values.get_host_array().T)

    @property
    def weights(self) -> np.ndarray | None:
        """The row weights as a host array, or None if all are 1."""
        return None if self.weight_values is None else self.weight_values.get_host_array()

    @property
    def is_on_device(self) -> bool:
        """Whether the labels and the weights, if there are any, are on a GPU."""
        if self.label_values.device_vector is None:
            return False
        return self.weight_values is None or self.weight_values.device_vector is not None

    def get_label_vectors(self) -> list[Vector]:
        """Return one vector per label column: on the GPU if ``is_on_device``, else on the host."""
        return [self.label_values.device_vector] if self.is_on_device else list(self.labels)

    def get_weight_vector(self) -> Vector:
        """Return the weights on the same device as ``get_label_vectors``, or None."""
        if self.weight_values is not None and self.is_on_device:
            return self.weight_values.device_vector
        return self.weights


class Dataset:
    """A reference to a feature table, with per-row metadata. The base class of ``DMatrix``.

    The table is not copied. A subset of the rows references the same table through ``row_indices``.
    """

    # The argument names that error messages use for the labels and the weights.
    label_name = "y"
    weight_name = "sample_weight"
    # (n_rows,) integers. Validation splits keep together the rows that share one, on any rank.
    split_group_ids: np.ndarray | None = None
    split_roles: np.ndarray | None = None  # (n_rows, n_splits), from `cv`: see `data.split`

    def __init__(self, table: Table | PartitionedTable, missing: Any) -> None:
        self.table = table
        self.missing = parse_missing_sentinel(missing)
        self.declared_feature_types: list[str] | None = None  # from `set_feature_types`
        self.communicator = table.communicator
        self.row_indices: np.ndarray | None = None  # into `table`; None for all rows
        self.parent_row_indices: np.ndarray | None = None  # the argument of `take_rows`
        self.validation_backend: Any = None  # the GPU backend that the setters validate on
        self.label_values: RowValues | None = None  # (n_rows,) or (n_rows, n_labels)
        self.is_label_on_gpu = False  # whether custom objectives and metrics expect CuPy arrays
        self.weight_values: RowValues | None = None  # (n_rows,) or (n_groups,)
        self.has_only_class_weights = False  # whether the user passed no sample weights
        self.base_margin: np.ndarray | None = None  # (n_rows, n_outputs)
        self.label_lower_bound: np.ndarray | None = None
        self.label_upper_bound: np.ndarray | None = None
        self.group_ids: np.ndarray | None = None  # (n_rows,), numbered in order of appearance
        self.feature_weights: np.ndarray | None = None  # (n_columns,)
        self.ref: Dataset | None = None  # training uses its schema and bin edges
        self.encoding_cache: dict[bool, Any] = {}  # filled by `training.binned_dataset`

    @property
    def label(self) -> Any:
        """The labels as a host array, or None if they are not set."""
        return None if self.label_values is None else self.label_values.get_host_array()

    @label.setter
    def label(self, values: Any) -> None:
        self.label_values = None if values is None else RowValues(values)

    @property
    def weight(self) -> Any:
        """The weights as a host array, or None if they are not set."""
        return None if self.weight_values is None else self.weight_values.get_host_array()

    @weight.setter
    def weight(self, values: Any) -> None:
        self.weight_values = None if values is None else RowValues(values)

    def num_row(self) -> int:
        """Return the number of rows.

        Returns
        -------
        int
            The number of rows, including those of zero weight.

        Examples
        --------
        >>> import gpuboost
        >>> gpuboost.DMatrix([[1.0], [2.0], [3.0]]).num_row()
        3
        """
        return self.table.n_rows if self.row_indices is None else len(self.row_indices)

    def _get_validation_backend(self, values: Any) -> Any:
        """Return the GPU backend that validates these labels or weights, or None for the host."""
        return self.validation_backend

    def _build_row_values(
        self, build_host_array: Callable[[], np.ndarray], device_vector: Vector
    ) -> RowValues:
        """Validate and copy on the host now, unless a GPU has validated ``device_vector``."""
        if device_vector is None:
            return RowValues(build_host_array())
        return RowValues(build_host_array, device_vector)

    def set_feature_types(self, feature_types: Any) -> None:
        """Replace the feature types. Other datasets that reference the table keep theirs."""
        if isinstance(feature_types, Categories):
            columns = self.table.copy_without_rows()
            self.set_categorical_indices(find_categorical_indices(columns, feature_types))
            self.declared_feature_types = None
            return
        feature_types = validate_feature_types(feature_types, self.table.n_columns)
        if feature_types is not None and isinstance(self.table, Table) and self.table.is_frame:
            check_numeric_feature_types(self.table, feature_types)
        self.set_categorical_indices(
            {index for index, feature_type in enumerate(feature_types or ()) if feature_type == "c"}
        )
        self.declared_feature_types = feature_types

    def set_categorical_indices(self, indices: set[int]) -> None:
        """Mark these columns as categorical. The types of the others follow from their dtypes."""
        self.table = copy.copy(self.table)
        self.table.categorical_indices = indices
        self.encoding_cache = {}

    def set_label(self, label: Any) -> None:
        """Set the labels.

        Parameters
        ----------
        label : array-like of shape (n_rows,) or (n_rows, n_labels)
            Finite numbers, on the host or on a GPU. They are copied as float64.

        Examples
        --------
        >>> import gpuboost
        >>> dmatrix = gpuboost.DMatrix([[1.0], [2.0], [3.0]])
        >>> dmatrix.set_label([0, 1, 1])
        >>> dmatrix.get_label()
        array([0., 1., 1.])
        """
        n_rows = self.num_row()
        build_host_array = partial(
            label_validation.validate_numeric_array, label, self.label_name, n_rows, allow_2d=True
        )
        max_label = label_validation.LABEL_RANGE[1]
        backend = self._get_validation_backend(label)
        device_vector = upload_numeric_vector(label, backend, -max_label, max_label)
        if device_vector is not None and len(device_vector) != n_rows:
            device_vector = None  # host validation raises the error
        self.label_values = self._build_row_values(build_host_array, device_vector)
        self.is_label_on_gpu = get_array_device_id(label) is not None
        if isinstance(self.table, PartitionedTable) and self.table.local_partitions is None:
            labels = self.label
            self.label = memmap.allocate_memmap(self.table.cache_directory, labels.shape, float)
            self.label[...] = labels

    def set_label_bounds(self, lower_bound: Any, upper_bound: Any) -> None:
        """Set the bounds of interval labels, each of shape (n_rows,). None keeps a bound as is."""
        if lower_bound is not None:
            self.label_lower_bound = label_validation.validate_numeric_array(
                lower_bound, "label_lower_bound", self.num_row(), require_finite=False
            )
        if upper_bound is not None:
            self.label_upper_bound = label_validation.validate_numeric_array(
                upper_bound, "label_upper_bound", self.num_row(), require_finite=False
            )

    def set_base_margin(self, margin: Any) -> None:
        """Set the initial margin of each row, which replaces the model's intercept.

        Parameters
        ----------
        margin : array-like of shape (n_rows,), (n_rows, n_outputs) or (n_rows * n_outputs,)
            Finite raw scores, before the link function. A flat array is in row-major order.

        Examples
        --------
        >>> import gpuboost
        >>> dmatrix = gpuboost.DMatrix([[1.0], [2.0], [3.0]])
        >>> dmatrix.set_base_margin([0.5, 0.0, 1.5])
        >>> dmatrix.get_base_margin()
        array([0.5, 0. , 1.5])
        """
        self.base_margin = label_validation.validate_base_margin(margin, self.num_row())

    def set_weight(self, weight: Any) -> None:
        """Set the weight of each row or, for ranking, of each query group.

        Cached bins are discarded, because the bin edges depend on the weights.

        Parameters
        ----------
        weight : array-like of shape (n_rows,) or (n_groups,)
            Finite, non-negative numbers, on the host or on a GPU. With query groups, row weights
            must be equal within each group. The length is checked when the weights are used.

        Examples
        --------
        >>> import gpuboost
        >>> dmatrix = gpuboost.DMatrix([[1.0], [2.0], [3.0]])
        >>> dmatrix.set_weight([1, 2, 1])
        >>> dmatrix.get_weight()
        array([1., 2., 1.])
        """
        max_weight = label_validation.WEIGHT_RANGE[1]
        backend = self._get_validation_backend(weight)
        device_vector = upload_numeric_vector(weight, backend, 0.0, max_weight)
        build_host_array = partial(label_validation.validate_weight_array, weight, self.weight_name)
        self.weight_values = self._build_row_values(build_host_array, device_vector)
        self.encoding_cache = {}

    def set_group(self, group: Any) -> None:
        """Set the sizes of the query groups, for ranking.

        Parameters
        ----------
        group : array-like of shape (n_groups,)
            The number of consecutive rows in each group: positive integers that sum to n_rows.

        Examples
        --------
        >>> import gpuboost
        >>> dmatrix = gpuboost.DMatrix([[1.0], [2.0], [3.0]])
        >>> dmatrix.set_group([2, 1])
        >>> dmatrix.get_group()
        array([2, 1])
        """
        self.group_ids = label_validation.expand_group_sizes(group, self.num_row())
        self.encoding_cache = {}

    def set_qid(self, qid: Any) -> None:
        """Set the query groups from each row's query ID. ``qid`` need not be sorted."""
        self.group_ids = label_validation.encode_query_ids(qid, self.num_row())
        self.encoding_cache = {}

    def upload_label_info(self, backend: Any) -> Self:
        """Return a shallow copy with the labels and weights on the device that reduces them.

        That is the host for ranking, for 2-D labels and for distributed training, and otherwise the
        device of ``backend``. This dataset is not modified, because concurrent fits may use it.
        """
        labels = self.label_values
        is_vector = labels is not None and labels.get_values().ndim == 1 and self.num_row() > 0
        is_local = self.group_ids is None and self.communicator.world_size == 1
        should_upload = is_vector and is_local and not backend.is_host

        def copy_values(values: RowValues | None) -> RowValues | None:
            if values is None:
                return None
            if should_upload and len(values.get_values()):
                return values.copy_with_device_vector(values.upload(backend))
            return values.copy_with_device_vector(None)

        dataset = copy.copy(self)
        dataset.label_values = copy_values(self.label_values)
        dataset.weight_values = copy_values(self.weight_values)
        return dataset

    def release_uploaded_label_info(self) -> None:
        """Free the GPU copies of the labels and weights that also have a host copy."""
        for values in (self.label_values, self.weight_values):
            if values is not None and values.is_on_host:
                values.device_vector = None

    def _get_row_weights(self) -> RowValues | None:
        """Return one weight per row, expanding group weights, or None if all weights are 1."""
        values = self.weight_values
        if values is None:
            return None
        weights = values.get_values() if self.group_ids is None else values.get_host_array()
        row_weights = label_validation.expand_row_weights(
            weights, self.weight_name, self.num_row(), self.group_ids
        )
        if row_weights is None:
            return None
        return values if row_weights is weights else RowValues(row_weights)

    def get_host_row_weights(self) -> np.ndarray | None:
        """Return the row weights as a host array, or None if all are 1."""
        row_weights = self._get_row_weights()
        return None if row_weights is None else row_weights.get_host_array()

    def validate_weights(self) -> RowValues | None:
        """Return the row weights, or None if they are 1 on every rank. A collective operation."""
        row_weights = self._get_row_weights()
        if not self.communicator.allreduce_any(row_weights is not None):
            return None
        if row_weights is None:
            row_weights = RowValues(np.ones(self.num_row()))
        weights = row_weights.get_values()
        if not self.communicator.allreduce_any(weights.any()):
            raise ValueError(f"{self.weight_name} must have at least one weight that is not zero")
        label_validation.check_min_magnitude(
            self.weight_name, weights, label_validation.WEIGHT_RANGE[0], self.communicator
        )
        return row_weights

    def validate_host_weights(self) -> np.ndarray | None:
        """Return the result of ``validate_weights`` as a host array."""
        row_weights = self.validate_weights()
        return None if row_weights is None else row_weights.get_host_array()

    def compute_global_indices(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the index of each selected row among the rows that all ranks select.

        A collective operation. ``row_indices`` must ascend, and the dataset be sorted by group.
        """
        if not isinstance(self.table, PartitionedTable):
            return np.arange(len(row_indices))
        return self.table.compute_global_indices(self._get_table_row_indices(row_indices))

    def _get_table_row_indices(self, row_indices: np.ndarray) -> np.ndarray:
        """Map row indices of this dataset to row indices of ``table``."""
        return row_indices if self.row_indices is None else self.row_indices[row_indices]

    def take_rows(self, row_indices: np.ndarray) -> Self:
        """Return a subset of the rows, which references the same table and has an empty cache.

        Weights that were given per query group stay per group.
        """
        row_weights = self.get_host_row_weights()
        subset = copy.copy(self)
        subset.row_indices = self._get_table_row_indices(row_indices)
        subset.parent_row_indices = row_indices
        subset.encoding_cache = {}
        subset.weight = None if row_weights is None else row_weights[row_indices]
        for attribute_name in PER_ROW_ATTRIBUTES:
            values = getattr(self, attribute_name)
            if values is not None:
                setattr(subset, attribute_name, values[row_indices])
        if subset.group_ids is not None:
            subset.group_ids = label_validation.encode_query_ids(subset.group_ids, len(row_indices))
            if row_weights is not None and len(self.weight) != self.num_row():
                _, first_row_indices = np.unique(subset.group_ids, return_index=True)
                subset.weight = subset.weight[first_row_indices]
        return subset

    def has_contiguous_groups(self) -> bool:
        """Return whether the rows of each query group are consecutive, or there are no groups."""
        return self.group_ids is None or not (self.group_ids[1:] < self.group_ids[:-1]).any()

    def sort_by_group(self, drop_zero_weights: bool) -> Self:
        """Return a dataset in which each query group is contiguous: ``self`` if no row changes.

        Training sets ``drop_zero_weights``, which also removes the rows of zero weight.
        """
        row_weights = self._get_row_weights()
        row_indices = None
        if self.group_ids is not None and not self.has_contiguous_groups():
            row_indices = np.argsort(self.group_ids, kind="stable")
        if (
            drop_zero_weights
            and row_weights is not None
            and row_weights.get_values().min(initial=1) == 0
        ):
            weights = row_weights.get_host_array()
            if row_indices is None:
                row_indices = np.flatnonzero(weights)
            else:
                row_indices = row_indices[weights[row_indices] > 0]
        if row_indices is None:
            return self
        sorted_dataset = self.take_rows(row_indices)
        sorted_dataset.encoding_cache = self.encoding_cache
        return sorted_dataset

    def has_same_rows(self, other: "Dataset") -> bool:
        """Return whether object identity shows that a model gives both datasets equal margins."""
        return (
            self.table.source is other.table.source
            and self.missing == other.missing
            and self.row_indices is other.row_indices
            and self.base_margin is other.base_margin
        )

    def build_matrix(self, schema: Schema, device: str) -> Any:
        """Encode the rows with ``schema``, for the backend whose name is ``device``."""
        if isinstance(self.table, PartitionedTable):
            return PartitionedMatrix(self.table, schema, self.missing, self.row_indices)
        return transform_table(self.table.to_device(device), schema, self.missing, self.row_indices)

    def release_caches(self) -> None:
        """Free the cached bins and the GPU copies of the labels and weights, after a fit."""
        self.encoding_cache.clear()
        for values in (self.label_values, self.weight_values):
            if values is not None:
                values.device_vector = None

    def get_initial_margins(self, base_margins: np.ndarray) -> np.ndarray:
        """Return the margins before the first tree, in the layout of ``Backend.predict``.

        The shape is (n_outputs, n_rows) if ``base_margin`` is set. Otherwise it is (n_outputs, 1),
        from the model's ``base_margins``.
        """
        if self.base_margin is None:
            return base_margins[:, None]
        if self.base_margin.shape[1] != len(base_margins):
            raise ValueError(
                f"base_margin has {self.base_margin.shape[1]} values per row, "
                f"but the model has {len(base_margins)} outputs"
            )
        return self.base_margin.T

    def build_label_info(self, has_interval_labels: bool) -> LabelInfo:
        """Validate the labels and weights of a dataset that is sorted by group."""
        group_offsets = None
        if self.group_ids is not None:
            n_groups = self.group_ids.max(initial=-1) + 1
            group_offsets = np.searchsorted(self.group_ids, np.arange(n_groups + 1))
        weight_values = self.validate_weights()
        if has_interval_labels:
            lower_bounds, upper_bounds = label_validation.validate_label_bounds(
                self.label, self.label_lower_bound, self.label_upper_bound, self.label_name
            )
            label_values = RowValues(lower_bounds)
            upper_bound_matrix = upper_bounds[None]
        elif self.label_values is None:
            raise ValueError(f"{self.label_name} is required for training and evaluation")
        else:
            label_values = self.label_values
            upper_bound_matrix = None
        return LabelInfo(
            label_values,
            upper_bound_matrix,
            weight_values,
            group_offsets,
            self.communicator,
            self.compute_global_indices,
        )
