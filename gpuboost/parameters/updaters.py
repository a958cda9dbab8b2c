"""XGBoost's ``updater`` names, and their equivalents in the histogram method."""

from typing import Any

from gpuboost.parameters.validation import validate_choice, validate_string

# The `tree_method` that each updater which grows trees stands for.
TREE_METHOD_BY_UPDATER = {
    "grow_quantile_histmaker": "hist",
    "grow_gpu_hist": "hist",
    "grow_histmaker": "approx",
    "grow_gpu_approx": "approx",
    "grow_colmaker": "exact",
}
MODIFYING_UPDATERS = ("prune", "refresh", "sync")  # these change a tree that already exists


def validate_updaters(name: str, value: Any) -> tuple[str, ...]:
    """Return the names in a comma-separated ``value``."""
    updaters = tuple(updater.strip() for updater in validate_string(name, value).split(","))
    for updater in updaters:
        validate_choice(name, updater, *TREE_METHOD_BY_UPDATER, *MODIFYING_UPDATERS)
    if any(updater in TREE_METHOD_BY_UPDATER for updater in updaters[1:]):
        raise ValueError(f"Only the first name in {name} can grow trees, but {name} is {value!r}")
    return updaters


def is_exact_method(tree_method: str, updaters: tuple[str, ...]) -> bool:
    """Whether each distinct value should have a bin. An updater overrides ``tree_method``."""
    if updaters:
        tree_method = TREE_METHOD_BY_UPDATER.get(updaters[0], tree_method)
    return tree_method == "exact"


def check_updaters(updaters: tuple[str, ...], process_type: str, subsample: float) -> None:
    """Raise ``ValueError`` unless ``updaters`` suit ``process_type``.

    After an updater that grows trees, the others have nothing left to do: growth applies ``gamma``
    and ``max_depth``, and computes the statistics of the tree's rows.
    """
    grows_trees = not updaters or updaters[0] in TREE_METHOD_BY_UPDATER
    if process_type == "update" and grows_trees:
        raise ValueError(
            'process_type="update" needs updater="refresh", "prune" or "refresh,prune"'
        )
    if process_type != "update" and not grows_trees:
        raise ValueError(f'updater={updaters[0]!r} cannot grow trees: set process_type="update"')
    if grows_trees and "refresh" in updaters and subsample < 1:
        raise ValueError(
            'updater cannot "refresh" new trees on the rows outside their subsample: refresh the '
            'trained model with process_type="update"'
        )
