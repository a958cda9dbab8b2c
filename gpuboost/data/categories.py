"""``Categories``: the result of ``get_categories``."""

from typing import Any

from gpuboost.data.schema import ColumnSchema, Schema


def _convert_levels_to_arrow(column: ColumnSchema) -> Any:
    import pyarrow

    if len({isinstance(level, str) for level in column.levels}) > 1:
        return pyarrow.array(map(str, column.levels))  # an Arrow array has one type
    is_unsigned = any(type(level) is int and level >= 2**63 for level in column.levels)
    return pyarrow.array(column.levels, pyarrow.uint64() if is_unsigned else None)


class Categories:
    """The categories of each column of a ``DMatrix`` or a ``Booster``.

    ``DMatrix`` accepts it as ``feature_types``, to mark the same columns as categorical. A data
    frame does not need that, because categories are always matched by value.

    Examples
    --------
    >>> import gpuboost
    >>> dmatrix = gpuboost.DMatrix({"size": [1, 2, 3], "city": ["b", "a", "b"]})
    >>> categories = dmatrix.get_categories(export_to_arrow=True)
    >>> dict(categories.to_arrow())["city"].to_pylist()
    ['a', 'b']
    """

    def __init__(self, schema: Schema, export_to_arrow: bool) -> None:
        self._schema = schema
        self._export_to_arrow = export_to_arrow

    def to_arrow(self) -> list[tuple[str, Any]]:
        """Return the categories as Arrow arrays. It requires PyArrow.

        Returns
        -------
        list of (str, pyarrow.Array or None) tuples
            The name of each column, and its categories or None if it is not categorical.

        Raises
        ------
        ValueError
            If ``get_categories`` was called without ``export_to_arrow=True``.

        Examples
        --------
        >>> categories.to_arrow()[0]
        ('size', None)
        """
        if not self._export_to_arrow:
            raise ValueError("to_arrow requires get_categories(export_to_arrow=True)")
        return [
            (name, _convert_levels_to_arrow(column) if column.levels else None)
            for name, column in zip(self._schema.display_names, self._schema.columns, strict=True)
        ]

    def empty(self) -> bool:
        """Return whether no column is categorical.

        Returns
        -------
        bool
            True if every column holds numbers, dates or only missing values.

        Examples
        --------
        >>> categories.empty()
        False
        """
        return not any(column.levels for column in self._schema.columns)
