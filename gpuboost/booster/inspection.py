"""The methods of ``Booster`` that describe its features and trees."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.booster.base import BoosterBase
from gpuboost.data.adapters.table import Table
from gpuboost.data.categories import Categories
from gpuboost.data.feature_types import validate_feature_types
from gpuboost.model import importance
from gpuboost.model.threshold_histogram import compute_threshold_histogram
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.validation import validate_choice
from gpuboost.serialization import dump, files
from gpuboost.serialization.feature_map import FeatureMapPath, apply_feature_map

_FEATURE_TYPES_ATTRIBUTE = "feature_types"  # as the user assigned them, separated by spaces


class InspectionMixin(BoosterBase):
    def _check_has_final_model(self, setting_name: str) -> None:
        self._check_not_training(setting_name)
        if self._is_empty():
            raise ValueError(f"This Booster is empty: set {setting_name} on the training DMatrix")

    @property
    def feature_names(self) -> list[str] | None:
        """The column names as a list of str, or None if the training data had none.

        Assign n_features unique names, or None, to change them.

        Examples
        --------
        >>> booster.feature_names
        ['size', 'city']
        >>> booster.feature_names = ["area", "town"]
        """
        names = self.model.schema.feature_names
        return None if names is None else list(names)

    @feature_names.setter
    def feature_names(self, names: Any) -> None:
        self._check_has_final_model("feature_names")
        validated_names = Table(np.empty((0, self.num_features())), names).feature_names
        schema = replace(self.model.schema, feature_names=validated_names)
        self._replace_model(replace(self.model, schema=schema))

    @property
    def feature_types(self) -> list[str] | None:
        """The type of each column, as a list: "c" if it is categorical, and otherwise "float".

        It is None after training on an array of numbers without column names. The
        ``feature_types`` of training are reported as they were spelled, but are not saved.

        Assign XGBoost's types ("q", "float", "int", "i" or "c"), or None, to change how they are
        reported. A column cannot change between numeric and categorical.

        Examples
        --------
        >>> booster.feature_types
        ['float', 'c']
        """
        model = self.model
        columns = model.schema.columns
        names = model.attributes.get(_FEATURE_TYPES_ATTRIBUTE, "").split()
        names = names or self._declared_feature_types or []
        if len(names) != len(columns):
            if model.schema.feature_names is None and not any(column.levels for column in columns):
                return None
            names = ["float"] * len(columns)
        return [
            name if column.is_numeric or (column.kind == "empty" and name != "float") else "c"
            for name, column in zip(names, columns, strict=True)
        ]

    @feature_types.setter
    def feature_types(self, feature_types: Any) -> None:
        self._check_has_final_model("feature_types")
        schema = self.model.schema
        names = validate_feature_types(feature_types, len(schema.columns))
        attributes = self._get_attributes()
        if names is None:
            self._declared_feature_types = None
            attributes.pop(_FEATURE_TYPES_ATTRIBUTE, None)
            return
        for column_name, column, name in zip(
            schema.display_names, schema.columns, names, strict=True
        ):
            if column.kind != "empty" and column.is_numeric == (name == "c"):
                kind = "numeric" if column.is_numeric else "categorical"
                raise ValueError(
                    f"feature_types has {name!r} for {column_name!r}, which was {kind} in training"
                )
        attributes[_FEATURE_TYPES_ATTRIBUTE] = " ".join(names)

    def get_categories(self, export_to_arrow: bool = False) -> Categories:
        """Return the categories that each column had in training.

        Parameters
        ----------
        export_to_arrow : bool, default=False
            Whether the result's ``to_arrow`` method can be called.

        Returns
        -------
        Categories
            The categories. ``DMatrix`` accepts them as ``feature_types``.

        Examples
        --------
        >>> booster.get_categories().empty()
        False
        """
        return Categories(self.model.schema, export_to_arrow)

    def num_features(self) -> int:
        """Return the number of features.

        Returns
        -------
        int
            The number of columns in training, including those that no tree uses.

        Examples
        --------
        >>> booster.num_features()
        2
        """
        return len(self.model.schema.columns)

    def num_boosted_rounds(self) -> int:
        """Return the number of boosting rounds.

        Returns
        -------
        int
            The number of rounds. Each has ``num_parallel_tree`` trees per output.

        Examples
        --------
        >>> booster.num_boosted_rounds()
        3
        """
        if self._session is not None:
            return self._session.state.n_rounds
        return 0 if self._is_empty() else self.model.n_rounds

    @fill_docstring
    def trees_to_dataframe(self, fmap: FeatureMapPath = "") -> Any:
        """Return the nodes of all trees as a table with XGBoost's columns. It requires pandas.

        Parameters
        ----------
        fmap : {fmap}

        Returns
        -------
        pandas.DataFrame
            One row per node, with the columns Tree, Target, Node, ID, Feature, Split, Yes, No,
            Missing, Gain, Cover and Category. Yes is the ID of the child for ``x < Split``, or for
            the categories that Category lists by name. In a leaf, Feature is "Leaf" and Gain holds
            the leaf value.

        Examples
        --------
        >>> booster[0].trees_to_dataframe()["Feature"].tolist()
        ['size', 'Leaf', 'Leaf']
        """
        return importance.build_node_dataframe(apply_feature_map(self.model, fmap))

    @fill_docstring
    def get_score(
        self, fmap: FeatureMapPath = "", importance_type: str = "weight"
    ) -> dict[str, float]:
        """Return the importance of each feature that a split uses.

        Parameters
        ----------
        fmap : {fmap}
        importance_type : {"weight", "gain", "cover", "total_gain", "total_cover"}, default="weight"
            "weight" is the number of splits on the feature. "gain" and "cover" (the sum of the
            hessians in a node) are means over these splits, and the other two are sums.

        Returns
        -------
        dict of str to float
            Unnormalized importances by feature name. Unnamed features are "f0", "f1" and so on.

        Examples
        --------
        >>> booster.get_score(importance_type="total_cover")
        {'size': 12.0}
        """
        model = apply_feature_map(self.model, fmap)
        split_counts = importance.compute_feature_importances(model, "weight")
        scores = importance.compute_feature_importances(model, importance_type)
        names = model.schema.display_names
        return {names[index]: float(scores[index]) for index in np.flatnonzero(split_counts)}

    @fill_docstring
    def get_fscore(self, fmap: FeatureMapPath = "") -> dict[str, float]:
        """Return the number of splits on each feature, as ``get_score`` does by default.

        Parameters
        ----------
        fmap : {fmap}

        Returns
        -------
        dict of str to float
            The split counts by feature name. Unused features are omitted.

        Examples
        --------
        >>> booster.get_fscore()
        {'size': 3.0}
        """
        return self.get_score(fmap)

    @fill_docstring
    def get_dump(
        self, fmap: FeatureMapPath = "", with_stats: bool = False, dump_format: str = "text"
    ) -> list[str]:
        """Return each tree as text, JSON or a Graphviz graph, in XGBoost's layout.

        A categorical split lists the names of the categories that go left.

        Parameters
        ----------
        fmap : {fmap}
        with_stats : {with_stats}
        dump_format : {dump_format}

        Returns
        -------
        list of str
            One string per tree.

        Examples
        --------
        >>> booster.get_dump()[0].splitlines()[0]
        '0:[size<3.0] yes=1,no=2,missing=2'
        """
        model = apply_feature_map(self.model, fmap)
        validate_choice("dump_format", dump_format, *dump.DUMP_FORMATTERS)
        format_tree = dump.DUMP_FORMATTERS[dump_format]
        return [format_tree(nodes, with_stats) for nodes in dump.iter_tree_node_dicts(model)]

    @fill_docstring
    def dump_model(
        self,
        fout: Any,
        fmap: FeatureMapPath = "",
        with_stats: bool = False,
        dump_format: str = "text",
    ) -> None:
        """Write the result of ``get_dump`` to a file. ``load_model`` cannot read this file.

        Parameters
        ----------
        fout : {output_path}
            It can also be a text file that is open for writing.
        fmap : {fmap}
        with_stats : {with_stats}
        dump_format : {dump_format}

        Examples
        --------
        >>> booster.dump_model("trees.json", with_stats=True, dump_format="json")
        """
        trees = self.get_dump(fmap, with_stats, dump_format)
        if dump_format == "json":
            text = "[\n" + ",\n".join(trees) + "\n]"
        elif dump_format == "dot":
            text = "".join(trees)
        else:
            text = "".join(f"booster[{index}]:\n{tree}" for index, tree in enumerate(trees))
        if hasattr(fout, "write"):
            fout.write(text)
        else:
            files.write_file_atomically(fout, text.encode())

    @fill_docstring
    def get_split_value_histogram(
        self,
        feature: str,
        fmap: FeatureMapPath = "",
        bins: int | None = None,
        as_pandas: bool = True,
    ) -> Any:
        """Return a histogram of the thresholds of the splits on a numeric feature.

        Parameters
        ----------
        feature : str
            The name of the feature. Unnamed features are "f0", "f1" and so on.
        fmap : {fmap}
        bins : int, optional
            The maximum number of bins, which have equal widths. The default is the number of
            distinct thresholds.
        as_pandas : bool, default=True
            Whether to return a data frame, which requires pandas, instead of an array.

        Returns
        -------
        pandas.DataFrame or ndarray of shape (n_bins, 2)
            The upper edge "SplitValue" and the "Count" of each bin that is not empty.

        Raises
        ------
        ValueError
            If the feature is unknown or categorical.

        Examples
        --------
        >>> booster.get_split_value_histogram("size", as_pandas=False)
        array([[3.5, 3. ]])
        """
        histogram = compute_threshold_histogram(apply_feature_map(self.model, fmap), feature, bins)
        if not as_pandas:
            return histogram
        import pandas as pd

        return pd.DataFrame(histogram, columns=["SplitValue", "Count"])
