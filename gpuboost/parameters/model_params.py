"""The parameters that determine a model. Their defaults are XGBoost's.

Boosting and tree parameters are fields of ``ModelParams``. An objective declares its own, as
``objectives.base.ObjectiveParameter``, which adds them to ``MODEL_PARAMETERS``.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuboost.parameters.declaration import Parameter, declare_field, get_declared_fields
from gpuboost.parameters.validation import (
    MAX_UINT32,
    format_name_suggestion,
    make_choice_validator,
    make_integer_validator,
    make_interval_validator,
    parse_literal,
    validate_boolean,
    validate_real_numbers,
    validate_seed,
    validate_string,
)

MAX_BINS = 1 << 16  # including the missing bin

# Model format 1 holds these for every objective, in this order, and metrics read some of them.
# Any other objective parameter is saved only if it was set or its objective is used.
_ALWAYS_SAVED_OBJECTIVE_PARAMS = (
    "scale_pos_weight",
    "quantile_alpha",
    "huber_slope",
    "tweedie_variance_power",
    "aft_loss_distribution",
    "aft_loss_distribution_scale",
    "lambdarank_pair_method",
    "lambdarank_num_pair_per_sample",
    "lambdarank_normalization",
    "lambdarank_score_normalization",
    "ndcg_exp_gain",
)

_validate_non_negative = make_interval_validator("[0, inf)")
_validate_fraction = make_interval_validator("(0, 1]")
_validate_probability = make_interval_validator("[0, 1]")


def _validate_base_score(name: str, value: Any) -> float | list[float]:
    scores = validate_real_numbers(name, value, "[-1e75, 1e75]")
    return scores if len(scores) > 1 else scores[0]


def _validate_quantile_calibration(name: str, value: Any) -> list[list[float]]:
    pairs = list(value) if isinstance(value, Iterable) else [value]
    pairs = [validate_real_numbers(name, pair, "[-1e75, 1e75]") for pair in pairs]
    if not all(len(pair) == 2 and pair[0] > 0 for pair in pairs):
        raise ValueError(f"{name} must list pairs of a positive scale and an offset, not {value!r}")
    return pairs


def _validate_feature_weights(name: str, value: Any) -> list[float] | dict[Any, float]:
    value = parse_literal(name, value)
    if isinstance(value, Mapping):
        return {key: _validate_non_negative(name, weight) for key, weight in value.items()}
    return [_validate_non_negative(name, weight) for weight in np.ravel(value).tolist()]


@dataclass(frozen=True)
class ModelParams:
    """Validated values. Model files hold the fields under these names and in this order."""

    objective: str = declare_field(
        "reg:squarederror",
        "str or callable, default depends on the estimator",
        "The loss, by XGBoost's name. An estimator also takes a function "
        "``(y_true, y_pred) -> (grad, hess)``.",
        validate_string,
    )
    n_estimators: int = declare_field(
        100,
        "int, default chosen from the data",
        "Boosting rounds; ``num_boost_round`` in ``train``. A round adds a tree per output. If it "
        "is not set, an estimator selects it and other unset parameters by cross-validation.",
        make_integer_validator(0),
    )
    learning_rate: float = declare_field(
        0.3, "float, default=0.3", "Multiplier of every leaf weight.", _validate_non_negative
    )
    num_parallel_tree: int = declare_field(
        1, "int, default=1", "Trees averaged per round and output.", make_integer_validator(1)
    )
    base_score: float | list[float] | None = declare_field(
        None,
        "float or list of float, default fitted",
        "The prediction before any tree, or one per output. For softmax, these are margins.",
        _validate_base_score,
    )
    random_state: int = declare_field(
        0,
        "int, RandomState or Generator, default=0",
        "Seed of row and column sampling, ranking pairs and internal validation splits.",
        validate_seed,
    )

    max_depth: int = declare_field(
        6, "int, default=6", "Maximum depth of a tree; 0 is no limit.", make_integer_validator(0)
    )
    max_leaves: int = declare_field(
        0, "int, default=0", "Maximum leaves per tree; 0 is no limit.", make_integer_validator(0)
    )
    grow_policy: str = declare_field(
        "depthwise",
        '{"depthwise", "lossguide"}, default="depthwise"',
        "Split the shallowest node first, or the one with the highest gain. It matters only with "
        "``max_leaves``.",
        make_choice_validator("depthwise", "lossguide"),
    )
    max_bin: int = declare_field(
        256,
        "int, default=256",
        "Maximum bins per numeric column, including the missing bin; 2 to 65536.",
        make_integer_validator(2, MAX_BINS),
    )
    max_cat_to_onehot: int = declare_field(
        MAX_UINT32,
        "int, default=2**32 - 1",
        "A column with fewer categories splits one against the rest; any other, by a sorted "
        "partition.",
        make_integer_validator(1),
    )
    max_cat_threshold: int = declare_field(
        64,
        "int, default=64",
        "Maximum categories that a sorted partition sends left.",
        make_integer_validator(1),
        kernel_dtype="i8",
    )

    reg_lambda: float = declare_field(
        1.0,
        "float, default=1",
        "L2 penalty on leaf weights.",
        _validate_non_negative,
        kernel_dtype="f8",
    )
    reg_alpha: float = declare_field(
        0.0,
        "float, default=0",
        "L1 penalty on leaf weights.",
        _validate_non_negative,
        kernel_dtype="f8",
    )
    gamma: float = declare_field(
        0.0,
        "float, default=0",
        "Minimum gain of a split.",
        _validate_non_negative,
        kernel_dtype="f8",
    )
    min_child_weight: float = declare_field(
        1.0, "float, default=1", "Minimum sum of hessians in a child.", _validate_non_negative
    )
    max_delta_step: float = declare_field(
        0.0,
        "float, default=0",
        "Maximum absolute leaf weight; 0 is no limit.",
        _validate_non_negative,
    )
    # `tree.constraints` validates these two against the columns.
    monotone_constraints: Any = declare_field(
        None,
        "sequence, dict or str, optional",
        "1 (increasing), -1 (decreasing) or 0 per column, or a dict by column name or index. "
        "Unordered categories cannot be constrained.",
        parse_literal,
    )
    interaction_constraints: Any = declare_field(
        None,
        "list of lists or str, optional",
        "Lists of column names or indices. A path from the root uses the columns of one list, or "
        "any single column.",
        parse_literal,
    )

    subsample: float = declare_field(
        1.0, "float, default=1", "Probability that a tree uses a row.", _validate_fraction
    )
    sampling_method: str = declare_field(
        "uniform",
        '{"uniform", "gradient_based"}, default="uniform"',
        'With "gradient_based", rows with larger gradients are more likely to be in the '
        "``subsample``, and are weighted so that the sums stay unbiased.",
        make_choice_validator("uniform", "gradient_based"),
        is_always_saved=False,
    )
    colsample_bytree: float = declare_field(
        1.0, "float, default=1", "Fraction of the columns sampled per tree.", _validate_fraction
    )
    colsample_bylevel: float = declare_field(
        1.0,
        "float, default=1",
        "Fraction of the tree's columns sampled per level.",
        _validate_fraction,
    )
    colsample_bynode: float = declare_field(
        1.0,
        "float, default=1",
        "Fraction of the level's columns sampled per node.",
        _validate_fraction,
    )
    # `tree.constraints` validates this against the columns.
    feature_weights: Any = declare_field(
        None,
        "array-like or dict, optional",
        "The relative probability that column sampling draws each column. A dict by column name or "
        "index gives the other columns a weight of 1.",
        _validate_feature_weights,
        is_always_saved=False,
    )

    rate_drop: float = declare_field(
        0.0,
        "float, default=0",
        "Probability that a round drops each earlier tree while it computes its gradients (DART).",
        _validate_probability,
        is_always_saved=False,
    )
    one_drop: bool = declare_field(
        False,
        "bool, default=False",
        "Drop one tree in a round for which ``rate_drop`` selects none.",
        validate_boolean,
        is_always_saved=False,
    )
    skip_drop: float = declare_field(
        0.0,
        "float, default=0",
        "Probability that a round drops no tree, regardless of ``rate_drop`` and ``one_drop``.",
        _validate_probability,
        is_always_saved=False,
    )
    sample_type: str = declare_field(
        "uniform",
        '{"uniform", "weighted"}, default="uniform"',
        "Drop all trees equally often, or in proportion to the factors that have scaled them.",
        make_choice_validator("uniform", "weighted"),
        is_always_saved=False,
    )
    normalize_type: str = declare_field(
        "tree",
        '{"tree", "forest"}, default="tree"',
        "A new tree has the weight of one dropped tree, or of all of them together.",
        make_choice_validator("tree", "forest"),
        is_always_saved=False,
    )

    multi_strategy: str = declare_field(
        "one_output_per_tree",
        '{"one_output_per_tree", "multi_output_tree"}, default="one_output_per_tree"',
        "Grow a tree for each class, target or quantile, or one tree with a vector in each leaf.",
        make_choice_validator("one_output_per_tree", "multi_output_tree"),
        is_always_saved=False,
    )
    multi_projection_ratio: float | None = declare_field(
        None,
        "float, default depends on the number of outputs",
        "With ``multi_output_tree``, search splits on a random projection that keeps this "
        "fraction of the outputs; 1 is exact. Leaf values always use all outputs.",
        _validate_fraction,
        is_always_saved=False,
    )
    num_class: int | None = declare_field(
        None,
        "int, default inferred from the labels",
        "Number of classes, for ``multi:softprob`` and ``multi:softmax``.",
        make_integer_validator(1, 2**24),
    )

    quantile_calibration: list[list[float]] | None = declare_field(
        None,
        "list of (float, float), optional",
        "A scale and an offset for each ``quantile_alpha``, applied to a new model after its last "
        "round. The hyperparameter search fits them to out-of-fold predictions.",
        _validate_quantile_calibration,
        is_always_saved=False,
    )

    objective_params: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        defaults = {name: MODEL_PARAMETERS[name].default for name in _ALWAYS_SAVED_OBJECTIVE_PARAMS}
        additions = dict(sorted(self.objective_params.items()))
        object.__setattr__(self, "objective_params", defaults | additions)

    @property
    def has_dropout(self) -> bool:
        return (self.rate_drop > 0 or self.one_drop) and self.skip_drop < 1

    @property
    def has_gradient_sampling(self) -> bool:
        return self.sampling_method == "gradient_based" and self.subsample < 1

    @classmethod
    def from_validated(cls, values: Mapping[str, Any]) -> "ModelParams":
        """Build from a flat mapping of values that have passed their validators."""
        field_values = {name: value for name, value in values.items() if name in _FIELD_NAMES}
        objective_params = {
            name: value for name, value in values.items() if name not in _FIELD_NAMES
        }
        return cls(**field_values, objective_params=objective_params)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "ModelParams":
        """Validate a flat mapping of values. None selects the default."""
        for name in values:
            if name not in MODEL_PARAMETERS:
                suggestion = format_name_suggestion(name, MODEL_PARAMETERS)
                raise ValueError(f"Unknown parameter {name!r}.{suggestion}")
        return cls.from_validated(
            {
                name: validate_model_param(name, value)
                for name, value in values.items()
                if value is not None
            }
        )

    def has_vector_leaves(self, n_outputs: int) -> bool:
        """Whether every tree of a model with ``n_outputs`` outputs adds to all of them."""
        return self.multi_strategy == "multi_output_tree" and n_outputs > 1

    def count_trees_per_round(self, n_outputs: int) -> int:
        return self.num_parallel_tree * (1 if self.has_vector_leaves(n_outputs) else n_outputs)

    def to_dict(self) -> dict[str, Any]:
        """A flat copy of all values, in the order of a model file."""
        field_values = {name: getattr(self, name) for name in _FIELD_NAMES}
        return deepcopy({**field_values, **self.objective_params})

    def to_saved_dict(self) -> dict[str, Any]:
        """``to_dict`` without the default values that a model file omits."""
        return {
            name: value
            for name, value in self.to_dict().items()
            if MODEL_PARAMETERS[name].is_always_saved or value != MODEL_PARAMETERS[name].default
        }


MODEL_PARAMETERS: dict[str, Parameter] = get_declared_fields(ModelParams)
_FIELD_NAMES = tuple(MODEL_PARAMETERS)


def validate_model_param(name: str, value: Any, user_name: str | None = None) -> Any:
    """Validate and normalize ``value``. Errors name ``user_name``, the user's alias for it."""
    return MODEL_PARAMETERS[name].validate_value(user_name or name, value)
