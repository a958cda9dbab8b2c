"""The result of ``explain``: SHAP values with the feature names and values of the input table."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuboost.data import temporal
from gpuboost.data.adapters.columns import CategoricalValues
from gpuboost.data.adapters.mappings import MappingTable
from gpuboost.data.adapters.table import Table
from gpuboost.data.encoding import get_column_indices
from gpuboost.data.schema import Schema
from gpuboost.data.sparse import to_dense
from gpuboost.model.model import convert_labels_to_list
from gpuboost.parameters.validation import validate_integer


def format_feature_value(value: Any) -> str:
    """Format a value for display. None and NaN become "missing"."""
    if value is None or value != value:
        return "missing"
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e5 <= abs(float(value)) < 1e15 else f"{value:.6g}"
    return str(value)


class Reason(NamedTuple):
    """One feature's contribution to one prediction, as returned by ``Explanation.reasons``.

    Attributes
    ----------
    feature : str
        The feature name.
    value : object
        The value of the feature in the input row, or None if it is missing.
    effect : float
        The SHAP value: the contribution of the feature to the margin or the probability.

    Examples
    --------
    >>> from gpuboost.explain.explanation import Reason
    >>> print(Reason("credit", "bad", 1.25))
    credit = bad (+1.25)
    """

    feature: str
    value: Any
    effect: float

    def __str__(self) -> str:
        return f"{self.feature} = {format_feature_value(self.value)} ({self.effect:+.3g})"


@dataclass(frozen=True, eq=False)
class Explanation:
    """The SHAP values of a table, as returned by ``explain``.

    The ``values`` of a row and its ``base_values`` sum to its margin or probability.
    ``explanation[rows]`` selects rows by integer, slice, index array or boolean mask, and always
    preserves the row axis.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_features) or (n_rows, n_features, n_outputs)
        The SHAP values. The output axis is present only if the model has several outputs. For a
        binary classifier, positive values favor the second class.
    base_values : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        The expected margin or probability, before the contribution of any feature.
    feature_names : list of str
        The name of each feature. The features are in the order of the input's columns or, for
        dict input, in the training order.
    classes : list or None
        The class labels if the model predicts one class per row, and otherwise None.
    numbers : ndarray of shape (n_rows, n_features)
        The encoded input of the trees. Missing values are NaN, and categories are codes.
    kinds : ndarray of str, of shape (n_features,)
        The column kind of each feature, such as "float32" or "category".
    labels : dict of int to ndarray of shape (n_rows,)
        The original values of each categorical or boolean feature, by feature index.
    model_output : {"raw", "probability"}
        Whether the values explain the margin or the probability.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuboost import GPUBoostRegressor
    >>> X = {"size": [1, 2, 3, 4], "floor": [0, 0, 0, 0]}
    >>> model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, [0, 0, 1, 1])
    >>> explanation = model.explain(X)
    >>> explanation.values.shape, explanation[0].values.shape
    ((4, 2), (1, 2))
    >>> np.allclose(explanation.values.sum(axis=1) + explanation.base_values, model.predict(X))
    True
    """

    # Pickles store the fields under these names.
    values: np.ndarray
    base_values: np.ndarray
    feature_names: list[str]
    classes: list[Any] | None
    numbers: np.ndarray
    kinds: np.ndarray
    labels: dict[int, np.ndarray]
    model_output: str = "raw"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Explanation":
        row_indices = np.atleast_1d(np.arange(len(self))[rows])
        return replace(
            self,
            values=self.values[row_indices],
            base_values=self.base_values[row_indices],
            numbers=self.numbers[row_indices],
            labels={index: column[row_indices] for index, column in self.labels.items()},
        )

    @staticmethod
    def concatenate(explanations: list["Explanation"]) -> "Explanation":
        """Concatenate explanations from the same model along the row axis."""
        labels = {
            index: np.concatenate([explanation.labels[index] for explanation in explanations])
            for index in explanations[0].labels
        }
        return replace(
            explanations[0],
            values=np.concatenate([explanation.values for explanation in explanations]),
            base_values=np.concatenate([explanation.base_values for explanation in explanations]),
            numbers=np.concatenate([explanation.numbers for explanation in explanations]),
            labels=labels,
        )

    def get_feature_value(self, row_index: int, feature_index: int) -> Any:
        """Return an original input value: a number, a category, a date as text, or None."""
        if feature_index in self.labels:
            return self.labels[feature_index][row_index]
        value = self.numbers[row_index, feature_index]
        kind = self.kinds[feature_index]
        if np.isnan(value):
            return None
        if kind in temporal.TEMPORAL_KIND_DESCRIPTIONS:
            return temporal.format_temporal_value(float(value), kind)
        if kind == "float32":
            # The shortest decimal that round-trips: 30.1, not 30.100000381469727.
            return float(str(np.float32(value)))
        return float(value)

    @cached_property
    def data(self) -> np.ndarray:
        """The input values, of shape (n_rows, n_features).

        The dtype is floating point if every column is numeric. Otherwise it is ``object``, and
        the other columns contain categories, booleans, dates as text, and None if missing.
        """
        is_numeric = np.char.startswith(self.kinds, "float")
        non_numeric_features = set(np.flatnonzero(~is_numeric).tolist()) | set(self.labels)
        if not non_numeric_features:
            return self.numbers
        data = self.numbers.astype(object)
        for feature_index in non_numeric_features:
            data[:, feature_index] = [
                self.get_feature_value(row_index, feature_index) for row_index in range(len(self))
            ]
        return data

    def _get_output_index(self, output: Any) -> int:
        """Return the index of a class label or, without classes, validate an output index."""
        n_outputs = np.atleast_3d(self.values).shape[2]
        valid_outputs = self.classes or list(range(n_outputs))
        if isinstance(output, np.datetime64 | np.timedelta64):
            (output,) = convert_labels_to_list(np.array([output]))
        if output not in valid_outputs:
            raise ValueError(f"output must be one of {valid_outputs}, not {output!r}")
        return valid_outputs.index(output)

    def of_output(self, output: Any) -> "Explanation":
        """Select the SHAP values of one class or output.

        Parameters
        ----------
        output : class label or int
            A class of a classifier, or the index of an output of any other model.

        Returns
        -------
        Explanation
            Its ``values`` have shape (n_rows, n_features) and are positive where they favor
            ``output``. For the first class of a binary classifier, they are negated.

        Examples
        --------
        >>> from gpuboost import GPUBoostClassifier
        >>> X = {"size": [1, 2, 3] * 10}
        >>> model = GPUBoostClassifier(n_estimators=2, device="numpy")
        >>> explanation = model.fit(X, ["small", "medium", "large"] * 10).explain(X)
        >>> explanation.values.shape, explanation.of_output("large").values.shape
        ((30, 1, 3), (30, 1))
        """
        output_index = self._get_output_index(output)
        values = self.values
        base_values = self.base_values
        if values.ndim == 3:
            values = values[..., output_index]
            base_values = base_values[:, output_index]
        elif self.classes and output_index == 0:
            values = -values
            base_values = 1 - base_values if self.model_output == "probability" else -base_values
        return replace(self, values=values, base_values=base_values, classes=None)

    def _select_effects(self, output: Any) -> np.ndarray:
        """Return the (n_rows, n_features) SHAP values of ``output``.

        None selects each row's predicted class, or the only output of a model without classes.
        """
        if output is None and self.classes:
            scores = self.values.sum(axis=1) + self.base_values
            if scores.ndim == 1:
                threshold = 0.5 if self.model_output == "probability" else 0
                return np.where(scores[:, None] > threshold, self.values, -self.values)
            return self.values[np.arange(len(self)), :, scores.argmax(axis=1)]
        if output is None and self.values.ndim == 2:
            output = 0
        return self.of_output(output).values

    def reasons(
        self, n: int = 3, *, output: Any = None, sign: int | None = None
    ) -> list[list[Reason]]:
        """List the features with the largest effects on each row.

        Parameters
        ----------
        n : int, default=3
            The maximum number of reasons per row.
        output : class label or int, optional
            The class, or the index of the output. For a classifier, the default is the predicted
            class of each row. Required for any other model with several outputs.
        sign : {1, -1, 0}, optional
            1 selects the features that increase the output, -1 those that decrease it, and 0
            both. The default is 1 for a classifier, and 0 otherwise.

        Returns
        -------
        list of list of Reason
            For each row, the reasons in decreasing order of absolute effect. A row has fewer than
            ``n`` if fewer features have a nonzero effect of the requested sign.

        Examples
        --------
        >>> from gpuboost import GPUBoostClassifier
        >>> X = {"credit": ["bad", "good"] * 10, "salary": [50] * 20}
        >>> model = GPUBoostClassifier(n_estimators=2, device="numpy")
        >>> explanation = model.fit(X, ["declined", "approved"] * 10).explain(X)
        >>> [(reason.feature, reason.value) for reason in explanation.reasons()[0]]
        [('credit', 'bad')]
        """
        validate_integer("n", n, 1)
        default_sign = 1 if self.classes else 0
        sign = default_sign if sign is None else validate_integer("sign", sign, -1, 1)
        effects = self._select_effects(output)
        scores = np.abs(effects) if sign == 0 else sign * effects
        top_features = np.argsort(-scores, axis=1, kind="stable")[:, :n].tolist()
        return [
            [
                Reason(
                    self.feature_names[feature_index],
                    self.get_feature_value(row_index, feature_index),
                    float(effects[row_index, feature_index]),
                )
                for feature_index in feature_indices
                if scores[row_index, feature_index] > 0
            ]
            for row_index, feature_indices in enumerate(top_features)
        ]

    def to_shap(self) -> Any:
        """Convert to the explanation type of the ``shap`` package, for use with its plots.

        Returns
        -------
        shap.Explanation
            Its ``data`` is the encoded input. If any column is not numeric, its ``display_data``
            contains the original values, with "missing" in place of None.

        Examples
        --------
        >>> from gpuboost import GPUBoostRegressor
        >>> X = {"credit": ["bad", "good", None]}
        >>> model = GPUBoostRegressor(n_estimators=2, device="numpy").fit(X, [0, 1, 0])
        >>> model.explain(X).to_shap().display_data.tolist()
        [['bad'], ['good'], ['missing']]
        """
        import shap

        display_data = None
        if self.data is not self.numbers:
            is_missing = np.equal(self.data, np.array(None))
            display_data = np.where(is_missing, "missing", self.data)
        output_names = None
        if self.values.ndim == 3 and self.classes is not None:
            output_names = [str(label) for label in self.classes]
        return shap.Explanation(
            self.values,
            self.base_values,
            data=self.numbers,
            display_data=display_data,
            feature_names=self.feature_names,
            output_names=output_names,
        )


def _read_original_values(
    table: Table, column_index: int, schema: Schema, row_indices: Any
) -> np.ndarray:
    """Return a categorical or boolean column as an object array, with None for missing values.

    The column is read from ``table`` instead of being decoded from the encoded matrix, so that a
    category unseen in training keeps its name.
    """
    column = table.read_column(column_index, schema.is_implicit_missing)
    column = table.restore_large_integers(column_index, column)
    rows = slice(None) if row_indices is None else row_indices
    if isinstance(column, CategoricalValues):
        return np.array([*column.levels, None], object)[column.codes[rows]]

    numeric_column = column.seconds if isinstance(column, temporal.TemporalValues) else column
    integer_type = bool if table.is_boolean_column(column_index) else int
    original_values: list[Any] = []
    for value in numeric_column[rows].tolist():
        if value != value:  # NaN
            original_values.append(None)
        elif value % 1:
            original_values.append(value)
        else:
            original_values.append(integer_type(value))
    return np.array(original_values, object)


def build_explanation(
    contributions: np.ndarray,
    schema: Schema,
    classes: list[Any] | None,
    table: Table,
    row_indices: Any,
    matrix: Any,
) -> Explanation:
    """Combine the result of ``compute_shap_values`` with the input that it explains.

    ``contributions`` has shape (n_rows, n_outputs, n_features + 1), with the bias last. ``matrix``
    is the encoded form of the rows ``row_indices`` of ``table``, or of all rows if that is None.
    Both have the features in the order of ``schema``, and the result has them in that of ``table``.
    """
    column_indices = get_column_indices(table, schema)
    # The key order of a mapping is incidental, and may differ between rows.
    is_mapping = isinstance(table.data, MappingTable)
    is_reordered = not is_mapping and column_indices != sorted(column_indices)
    feature_indices = list(range(len(column_indices)))
    if is_reordered:
        feature_indices.sort(key=column_indices.__getitem__)
    feature_selector = feature_indices if is_reordered else slice(None)  # a slice does not copy
    values = contributions[..., :-1][..., feature_selector].transpose(0, 2, 1)
    base_values = contributions[..., -1]
    if base_values.shape[1] == 1:
        values = values[..., 0]
        base_values = base_values[:, 0]
    labels = {}
    for output_index, feature_index in enumerate(feature_indices):
        column_index = column_indices[feature_index]
        if schema.columns[feature_index].levels or table.is_boolean_column(column_index):
            labels[output_index] = _read_original_values(table, column_index, schema, row_indices)
    names = schema.display_names
    return Explanation(
        values=values,
        base_values=base_values,
        feature_names=[names[feature_index] for feature_index in feature_indices],
        classes=classes,
        numbers=to_dense(matrix)[:, feature_selector],
        kinds=schema.column_kinds[feature_selector],
        labels=labels,
    )
