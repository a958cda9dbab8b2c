"""Group the arguments of an estimator's ``fit`` by dataset."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class RowMetadata(NamedTuple):
    """A per-row argument of ``fit``, such as the weights, for the training set and eval sets."""

    field_name: str  # as `DMatrix` calls it
    training_values: Any
    eval_argument_name: str
    eval_values: Any

    def list_eval_values(self, n_eval_sets: int) -> Sequence[Any]:
        if self.eval_values is None:
            return [None] * n_eval_sets
        if not isinstance(self.eval_values, list | tuple) or len(self.eval_values) != n_eval_sets:
            raise ValueError(
                f"{self.eval_argument_name} must be a list with an entry for each of the "
                f"{n_eval_sets} eval sets"
            )
        return self.eval_values


def collect_dataset_fields(
    X: Any, y: Any, eval_set: Any, row_metadata: list[RowMetadata]
) -> dict[str, dict[str, Any]]:
    """The ``DMatrix`` arguments of each dataset, by name. The training set's name is ""."""
    pairs = [] if eval_set is None else eval_set
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise TypeError("eval_set must be a list of (X, y) pairs")
    training_fields = {"data": X, "label": y}
    eval_fields = [{"data": eval_X, "label": eval_y} for eval_X, eval_y in pairs]
    for metadata in row_metadata:
        training_fields[metadata.field_name] = metadata.training_values
        for fields, values in zip(eval_fields, metadata.list_eval_values(len(pairs)), strict=True):
            fields[metadata.field_name] = values
    named_fields = {f"validation_{index}": fields for index, fields in enumerate(eval_fields)}
    return {"": training_fields} | named_fields
