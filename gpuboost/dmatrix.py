"""``DMatrix``: XGBoost's container for a feature table and its per-row metadata."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from gpuboost.backends.numpy import NumpyBackend
from gpuboost.data import inspection
from gpuboost.data.adapters.batches import ROW_METADATA_FIELDS, is_batch_source, read_batches
from gpuboost.data.adapters.table import Table
from gpuboost.data.categories import Categories
from gpuboost.data.dataset import Dataset
from gpuboost.data.feature_types import infer_feature_types
from gpuboost.data.label_validation import validate_feature_weights
from gpuboost.data.partitioned_table import PartitionedTable
from gpuboost.data.row_values import RowValues, Vector
from gpuboost.devices.selection import select_backend
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.model_params import ModelParams
from gpuboost.parameters.names import resolve_param_name
from gpuboost.serialization.data_files import read_data_file
from gpuboost.serialization.dmatrix_file import write_dmatrix_file
from gpuboost.training.binned_dataset import get_encoded_table
from gpuboost.utils.device_arrays import get_array_device_id

_FLOAT_FIELDS = (
    "label",
    "weight",
    "base_margin",
    "label_lower_bound",
    "label_upper_bound",
    "feature_weights",
)


def _read_source(
    data: Any, arguments: dict[str, Any], cache_directory: Any
) -> tuple[Table | PartitionedTable, dict[str, Any]]:
    """Return the table, and the ``DMatrix`` arguments that remain to be set, with its own."""
    arguments = dict(arguments)
    feature_names = arguments.pop("feature_names", None)
    feature_types = arguments.get("feature_types")
    if isinstance(feature_types, Categories):
        feature_types = None
    if isinstance(data, PartitionedTable):
        return data, arguments

    column_list = feature_types if feature_names is None else feature_names
    file_content = read_data_file(data, None if column_list is None else len(column_list))
    if file_content is not None:
        table, saved_arguments = file_content
        if "group" in arguments:
            saved_arguments.pop("qid", None)
        if feature_names is not None:
            saved_arguments["feature_names"] = feature_names
        return table, saved_arguments | arguments
    if not is_batch_source(data):
        return Table(data, feature_names, copy=True), arguments

    metadata_columns = {
        field: arguments[field]
        for field in ROW_METADATA_FIELDS
        if isinstance(arguments.get(field), str)
    }
    batches, batch_metadata = read_batches(
        data, metadata_columns, feature_names, feature_types, cache_directory
    )
    for field in batch_metadata.keys() - metadata_columns.keys():
        if field in arguments:
            raise ValueError(f"{field} is both an argument and a field of the batches")
    return batches, arguments | batch_metadata


@fill_docstring
class DMatrix(Dataset):
    """A feature table with its labels, for ``train``, ``cv`` and ``Booster.predict``.

    A table in memory is copied. The binned data is cached for the next fit, on the device that
    computed it. ``QuantileDMatrix`` and ``ExtMemQuantileDMatrix`` are equivalent subclasses.

    Parameters
    ----------
    data : {training_data}

        It can also be a file: ``"path?format=libsvm"``, ``"path?format=csv"``, or a path that
        ``save_binary`` wrote. The other arguments replace the values that the file holds.

        It can also be a source of batches: a Parquet file or directory, a ``pyarrow.dataset``,
        a ``DataIter``, a list of batches, or a function that returns an iterable of them. A
        batch is a table, ``(X, y)``, ``(X, y, weights)``, or a dict of ``data`` and the
        per-row arguments below. The source is read several times, one batch at a time, and
        must yield the same rows in the same order. ``label``, ``weight`` and the other per-row
        arguments can then be column names. Sparse batches are concatenated in memory.
    label : {label}
    weight : {weight}
    base_margin : {base_margin}
    missing : {missing}
    feature_names : sequence of str of length n_features, optional
        Unique column names. The default is those of a data frame.
    feature_types : sequence of str of length n_features, or Categories, optional
        XGBoost's feature types: "c" marks a numeric column as categorical, and "q", "float", "int"
        and "i" leave it numeric. A result of ``get_categories`` marks its categorical columns.
    group : {group}
    qid : {qid}
    label_lower_bound : {label_lower_bound}
    label_upper_bound : {label_upper_bound}
    feature_weights : array-like of shape (n_features,), optional
        Non-negative weights of the columns in ``colsample_bytree`` and the other column sampling.
    max_bin : int, optional
        The ``max_bin`` of fits whose parameters leave it unset.
    cache_dir : str or os.PathLike, optional
        For a source of batches, the directory of the memory-mapped temporary files that hold the
        binned data. By default, such files are used only for 64 MB or more.
    ref : DMatrix, optional
        Training on this matrix uses the column types, the categories and the bin edges of ``ref``.
        An eval set needs none: it always uses those of the training set.
    silent : bool, default=False
        Accepted for compatibility with XGBoost, and ignored.
    nthread : int, optional
        Accepted for compatibility with XGBoost, and ignored.
    enable_categorical : bool, default=True
        Accepted for compatibility with XGBoost, and ignored: categories are always supported.
    data_split_mode : {0}, default=0
        Accepted for compatibility with XGBoost: data is split by rows.
    cache_host_ratio : float, optional
        Accepted for compatibility with XGBoost, and ignored: it cannot change the model.
    max_quantile_batches : int, optional
        Accepted for compatibility with XGBoost, and ignored: bins do not depend on the batches.
    **unknown_options
        Any other keyword raises a ``TypeError`` that suggests a known name or an alternative.

    Examples
    --------
    >>> import gpuboost
    >>> dmatrix = gpuboost.DMatrix({"size": [1, 2, 3], "city": ["a", "b", "a"]}, label=[0, 1, 1])
    >>> dmatrix.num_row(), dmatrix.num_col()
    (3, 2)
    """

    label_name = "label"
    weight_name = "weight"

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        weight: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | Categories | None = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_weights: Any = None,
        max_bin: int | None = None,
        cache_dir: Any = None,
        ref: "DMatrix | None" = None,
        silent: bool = False,
        nthread: int | None = None,
        enable_categorical: bool = True,
        data_split_mode: int = 0,
        cache_host_ratio: float | None = None,
        max_quantile_batches: int | None = None,
        **unknown_options: Any,
    ) -> None:
        for name in unknown_options:  # raises an error that suggests the closest known name
            resolve_param_name(
                name, ["label", "missing", "group", "qid", *_FLOAT_FIELDS], TypeError
            )
        if data_split_mode != 0:
            raise ValueError(
                f"data_split_mode must be 0, not {data_split_mode!r}. "
                "Column-wise data split has been removed from XGBoost, and gpuboost has none"
            )
        if ref is not None and not isinstance(ref, DMatrix):
            raise TypeError(f"ref must be a gpuboost.DMatrix, not {type(ref).__name__}")
        arguments = {
            "label": label,
            "weight": weight,
            "base_margin": base_margin,
            "group": group,
            "qid": qid,
            "label_lower_bound": label_lower_bound,
            "label_upper_bound": label_upper_bound,
            "feature_names": feature_names,
            "feature_types": feature_types,
            "feature_weights": feature_weights,
            "missing": missing,
            "max_bin": ref.max_bin if max_bin is None and ref is not None else max_bin,
        }
        arguments = {name: value for name, value in arguments.items() if value is not None}
        table, arguments = _read_source(data, arguments, cache_dir)
        super().__init__(table, arguments.pop("missing", None))
        self.max_bin: int | None = arguments.pop("max_bin", None)  # unless `params` sets it
        self.ref = ref
        self.set_info(**arguments)

    def _get_validation_backend(self, values: Any) -> Any:
        """Return the backend of the GPU that holds ``values``, or None to validate on the host."""
        device_id = get_array_device_id(values)
        if device_id is None or not isinstance(self.table, Table):
            return None
        backend = select_backend("auto", None, device_id=device_id)
        return None if backend.is_host else backend

    def _build_row_values(
        self, build_host_array: Callable[[], np.ndarray], device_vector: Vector
    ) -> RowValues:
        """The host reads ``device_vector``, a copy, because the caller may modify its array."""
        if device_vector is None:
            return RowValues(build_host_array())
        return RowValues(device_vector.download, device_vector)

    @fill_docstring
    def set_info(
        self,
        *,
        label: Any = None,
        weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | Categories | None = None,
        feature_weights: Any = None,
    ) -> None:
        """Set several fields of metadata. A field whose argument is None is unchanged.

        Parameters
        ----------
        label : {label}
        weight : {weight}
        base_margin : {base_margin}
        group : {group}
        qid : {qid}
        label_lower_bound : {label_lower_bound}
        label_upper_bound : {label_upper_bound}
        feature_names : sequence of str of length n_features, optional
            As in the constructor.
        feature_types : sequence of str of length n_features, or Categories, optional
            As in the constructor.
        feature_weights : array-like of shape (n_features,), optional
            As in the constructor. An empty array removes the weights.

        Examples
        --------
        >>> dmatrix.set_info(label=[2, 1, 0], qid=["q1", "q1", "q2"])
        >>> dmatrix.get_label(), dmatrix.get_group()
        (array([2., 1., 0.]), array([2, 1]))
        """
        if group is not None and qid is not None:
            raise ValueError("Pass group or qid, not both")
        if feature_names is not None:
            self.feature_names = feature_names
        if feature_types is not None:
            self.set_feature_types(feature_types)
        if feature_weights is not None:
            self.feature_weights = validate_feature_weights(feature_weights, self.num_col())
        if label is not None:
            self.set_label(label)
        if weight is not None:
            self.set_weight(weight)
        if base_margin is not None:
            self.set_base_margin(base_margin)
        if group is not None:
            self.set_group(group)
        if qid is not None:
            self.set_qid(qid)
        self.set_label_bounds(label_lower_bound, label_upper_bound)

    def release_caches(self) -> None:
        """Do nothing: a ``DMatrix`` keeps its bins, labels and weights for the next fit."""

    def set_float_info(self, field: str, data: Any) -> None:
        """Set one field of metadata by name.

        Parameters
        ----------
        field : str
            "label", "weight", "base_margin", "label_lower_bound", "label_upper_bound" or
            "feature_weights".
        data : array-like
            The values, as for the constructor argument of that name.

        Examples
        --------
        >>> dmatrix.set_float_info("weight", [1, 2, 1])
        >>> dmatrix.get_weight()
        array([1., 2., 1.])
        """
        self.set_info(**{resolve_param_name(field, _FLOAT_FIELDS): data})

    def get_float_info(self, field: str) -> Any:
        """Return one field of metadata by name.

        Parameters
        ----------
        field : str
            "label", "weight", "base_margin", "label_lower_bound", "label_upper_bound" or
            "feature_weights".

        Returns
        -------
        ndarray
            A copy of the values, or an empty array if the field is not set. A single column is
            returned as a 1-D array.

        Examples
        --------
        >>> dmatrix.get_float_info("label")
        array([0., 1., 1.])
        """
        values = getattr(self, resolve_param_name(field, _FLOAT_FIELDS))
        if values is None:
            return np.empty(0)
        return values[:, 0].copy() if values.shape[1:] == (1,) else values.copy()

    def get_label(self) -> Any:
        """Return the labels.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_labels)
            A copy, or an empty array if the labels are not set.

        Examples
        --------
        >>> dmatrix.get_label()
        array([0., 1., 1.])
        """
        return self.get_float_info("label")

    def get_weight(self) -> Any:
        """Return the weights.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_groups,)
            A copy, or an empty array if the weights are not set.

        Examples
        --------
        >>> dmatrix.get_weight()
        array([], dtype=float64)
        """
        return self.get_float_info("weight")

    def get_base_margin(self) -> Any:
        """Return the initial margins.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            A copy, or an empty array if ``base_margin`` is not set.

        Examples
        --------
        >>> dmatrix.set_base_margin([0.5, 0.5, 1.5])
        >>> dmatrix.get_base_margin()
        array([0.5, 0.5, 1.5])
        """
        return self.get_float_info("base_margin")

    def get_group(self) -> np.ndarray:
        """Return the number of rows in each query group.

        Returns
        -------
        ndarray of int, of shape (n_groups,)
            The sizes, in row order. It is empty if there are no query groups.

        Raises
        ------
        ValueError
            If the rows of a query are not consecutive, so that no sizes describe them.

        Examples
        --------
        >>> dmatrix.set_info(qid=[7, 7, 3])
        >>> dmatrix.get_group()
        array([2, 1])
        """
        if not self.has_contiguous_groups():
            raise ValueError(
                "The rows of a query are not consecutive, so neither group sizes nor group_ptr "
                "describe them: sort the rows by qid"
            )
        return np.empty(0, np.intp) if self.group_ids is None else np.bincount(self.group_ids)

    def set_uint_info(self, field: str, data: Any) -> None:
        """Set the query groups by the name of a field.

        Parameters
        ----------
        field : {"group", "qid"}
            The name of the field.
        data : array-like
            The values, as for the constructor argument of that name.

        Examples
        --------
        >>> dmatrix.set_uint_info("group", [1, 2])
        >>> dmatrix.get_group()
        array([1, 2])
        """
        self.set_info(**{resolve_param_name(field, ["group", "qid"]): data})

    def get_uint_info(self, field: str) -> np.ndarray:
        """Return the offsets of the query groups.

        Parameters
        ----------
        field : {"group_ptr"}
            The name of the field. No other is supported.

        Returns
        -------
        ndarray of int, of shape (n_groups + 1,)
            0, followed by the cumulative sums of ``get_group()``.

        Raises
        ------
        ValueError
            If the rows of a query are not consecutive.

        Examples
        --------
        >>> dmatrix.set_group([2, 1])
        >>> dmatrix.get_uint_info("group_ptr")
        array([0, 2, 3])
        """
        resolve_param_name(field, ["group_ptr"])
        return np.append(0, np.cumsum(self.get_group()))

    def num_col(self) -> int:
        """Return the number of columns.

        Returns
        -------
        int
            The number of features.

        Examples
        --------
        >>> dmatrix.num_col()
        2
        """
        return self.table.n_columns

    def num_nonmissing(self) -> int:
        """Return the number of feature values that are not missing.

        Returns
        -------
        int
            The number of entries of ``get_data()``. Of a sparse matrix, only stored entries count.

        Examples
        --------
        >>> gpuboost.DMatrix([[0, None], [2, 3]]).num_nonmissing()
        3
        """
        return inspection.count_nonmissing_values(self)

    def get_data(self) -> Any:
        """Return a copy of the feature values that are not missing.

        Returns
        -------
        scipy.sparse.csr_matrix of shape (n_rows, n_features)
            A missing value has no entry, and a zero of a dense table has one. A category is its
            index among the column's sorted or ordered categories, unless the column has a numeric
            dtype. A date is a number of seconds. Note that gpuboost reads an implicit entry of a
            sparse matrix as 0, so a ``DMatrix`` of this result has 0 for each missing value.

        Examples
        --------
        >>> dmatrix.get_data().toarray()
        array([[1., 0.],
               [2., 1.],
               [3., 0.]])
        """
        return inspection.build_csr_matrix(self)

    def get_categories(self, export_to_arrow: bool = False) -> Categories:
        """Return the categories of each column.

        Parameters
        ----------
        export_to_arrow : bool, default=False
            Whether ``to_arrow`` may be called on the result.

        Returns
        -------
        Categories
            The unordered categories that occur, sorted, and all declared ordered categories.

        Examples
        --------
        >>> dmatrix.get_categories(export_to_arrow=True).to_arrow()[1][1].to_pylist()
        ['a', 'b']
        """
        return Categories(inspection.infer_dataset_schema(self), export_to_arrow)

    def get_quantile_cut(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bin edges of the last fit on this matrix, or else those for its ``max_bin``.

        Returns
        -------
        offsets : ndarray of uint64, of shape (n_features + 1,)
            Column i has the values ``values[offsets[i]:offsets[i + 1]]``.
        values : ndarray of float64
            For a numeric column, the edges from -inf to inf; a bin includes its lower edge. For a
            categorical column, the indices of its categories.

        Examples
        --------
        >>> dmatrix.get_quantile_cut()
        (array([0, 4, 6], dtype=uint64), array([-inf,   2.,   3.,  inf,   0.,   1.]))
        """
        encoded_table: Any = self.encoding_cache.get(True)
        bin_edges = encoded_table and encoded_table.get_latest_bin_edges()
        if bin_edges is None:
            self.table.check_not_empty(self.num_row())
            dataset = self.sort_by_group(drop_zero_weights=True)
            encoded_table = get_encoded_table(dataset, None, NumpyBackend(), is_training=True)
            max_bin = ModelParams.from_mapping({"max_bin": self.max_bin}).max_bin
            bin_edges = encoded_table.get_bin_edges(max_bin, n_threads=1)
        return bin_edges.build_quantile_cut(encoded_table.schema)

    def save_binary(self, fname: str | os.PathLike[str], silent: bool = True) -> None:
        """Save the features and the metadata, except ``ref``, for ``DMatrix(fname)`` to load.

        The file is a NumPy archive without pickled objects, so loading it runs no code. XGBoost
        cannot read it.

        Parameters
        ----------
        fname : str or os.PathLike
            The file to write. It is replaced atomically.
        silent : bool, default=True
            Accepted for compatibility with XGBoost, and ignored.

        Raises
        ------
        TypeError
            If the matrix reads dense batches, which it does not hold in memory.

        Examples
        --------
        >>> dmatrix.save_binary("train.dmatrix")
        >>> gpuboost.DMatrix("train.dmatrix").feature_names
        ['size', 'city']
        """
        options = {
            "missing": self.missing,
            "feature_names": self.feature_names,
            "feature_types": self.declared_feature_types,
            "max_bin": None if self.max_bin is None else int(self.max_bin),
        }
        write_dmatrix_file(fname, self, options)

    @property
    def feature_names(self) -> list[str] | None:
        """The column names as a list of str, or None if the table has none.

        Assign n_features unique names, or None, to change them.

        Examples
        --------
        >>> dmatrix.feature_names
        ['size', 'city']
        """
        return None if self.table.feature_names is None else list(self.table.feature_names)

    @feature_names.setter
    def feature_names(self, feature_names: Sequence[str] | None) -> None:
        if not isinstance(self.table, Table):
            raise TypeError("For a source of batches, pass feature_names to the constructor")
        self.table = self.table.copy_with_feature_names(feature_names)
        self.encoding_cache = {}

    @property
    def feature_types(self) -> list[str] | None:
        """The type of each column as a list of str: the declared one, or else that of its dtype.

        A dtype gives "float", "int", "i" (boolean) or "c" (categorical). An array of numbers or a
        source of batches has None, unless types were declared.

        Assign n_features types, or None, to change them. Cached bins are then discarded.

        Examples
        --------
        >>> dmatrix.feature_types = ["c", "c"]
        >>> dmatrix.feature_types
        ['c', 'c']
        """
        if self.declared_feature_types is None and isinstance(self.table, Table):
            return infer_feature_types(self.table)
        return copy.copy(self.declared_feature_types)

    @feature_types.setter
    def feature_types(self, feature_types: Sequence[str] | None) -> None:
        self.set_feature_types(feature_types)

    def slice(self, rindex: Any, allow_groups: bool = True) -> Self:
        """Select rows, with their labels and other metadata.

        Parameters
        ----------
        rindex : array-like of int or bool
            Row indices, or a boolean mask of shape (n_rows,).
        allow_groups : bool, default=True
            Accepted for compatibility with XGBoost, and ignored: query groups are always kept.

        Returns
        -------
        DMatrix
            The selected rows. It references the same feature table, without a copy.

        Examples
        --------
        >>> dmatrix.slice([2, 0]).get_label()
        array([1., 0.])
        """
        return self.take_rows(np.arange(self.num_row())[np.asarray(rindex)])


class QuantileDMatrix(DMatrix):
    """``DMatrix`` under another of XGBoost's names: every ``DMatrix`` caches its bins."""


class ExtMemQuantileDMatrix(DMatrix):
    """``DMatrix`` under another of XGBoost's names: every ``DMatrix`` accepts batches."""
