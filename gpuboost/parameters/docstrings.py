"""The documentation of arguments that several public functions share, written once.

A docstring line ``data : {X}`` documents its argument ``data`` with the type and description of
``SHARED_TEXTS["X"]``. A line ``{name}`` inserts a whole block of text.
"""

import re
import textwrap
from collections.abc import Mapping
from functools import cache
from typing import TypeVar

from gpuboost.parameters.declaration import Parameter

_Documented = TypeVar("_Documented")
_PLACEHOLDER_PATTERN = re.compile(r"^( *)((?:\w+ : )?)\{(\w+)\}$", re.MULTILINE)
_DESCRIPTION_WIDTH = 88

# The text of an argument has its type on the first line, and then its indented description.
SHARED_TEXTS = {
    "training_data": """array-like, sparse matrix or data frame of shape (n_rows, n_features)
    The features: a NumPy, CuPy or PyTorch array; a list of rows; a pandas, Polars, Arrow
    or cuDF table; a SciPy sparse matrix, whose implicit entries are 0; a list of dicts,
    one per row; or a dict of columns. Strings and unordered categoricals are categories.
    Numbers, dates and ordered categoricals are ordered values. NaN, None and nulls are
    missing values. The input is never modified.""",
    "X": """array-like, sparse matrix or data frame of shape (n_rows, n_features)
    The features, in any format that training accepts, or a dict that holds one row. Named
    columns are matched by name, and extra ones are ignored. The columns of an array are
    matched by position. A category that did not occur in training is a missing value.""",
    "data": """DMatrix, array-like, sparse matrix or data frame of shape (n_rows, n_features)
    The features: a ``DMatrix``, or any table that a ``DMatrix`` accepts. Named columns are
    matched by name, and extra ones are ignored. The columns of an array are matched by
    position. A category that did not occur in training is a missing value.""",
    "label": """array-like of shape (n_rows,) or (n_rows, n_labels), optional
    The labels, as finite numbers. Classes are numbered from 0.""",
    "sample_weight": """array-like of shape (n_rows,), optional
    Non-negative row weights. A row with zero weight is equivalent to an omitted row.""",
    "weight": """array-like of shape (n_rows,) or (n_groups,), optional
    Non-negative weights: one per row or, for ranking, one per query in order of first
    appearance. Row weights must be equal within each query.""",
    "base_margin": """array-like of shape (n_rows,) or (n_rows, n_outputs), optional
    The initial margin (the raw score before the link function) of each row. It replaces
    the model's intercept.""",
    "groups": """array-like of shape (n_rows,), optional
    An ID for each row, such as its customer. The folds of the search and the holdout set of
    early stopping keep each group on one side. A ``cv`` splitter receives it. With metadata
    routing, it is requested by default.""",
    "group": """array-like of shape (n_groups,), optional
    For ranking, the number of consecutive rows in each query. Pass either this or ``qid``.""",
    "qid": """array-like of shape (n_rows,), optional
    For ranking, the query ID of each row. The IDs can have any type and order.""",
    "label_lower_bound": """array-like of shape (n_rows,), optional
    For ``survival:aft``, the lower bound of each survival time.""",
    "label_upper_bound": """array-like of shape (n_rows,), optional
    For ``survival:aft``, the upper bound of each survival time; inf if right-censored.""",
    "missing": """float, optional
    A value that is treated as missing in numeric columns, in addition to NaN.""",
    "eval_set": """list of (X, y) tuples, optional
    Datasets on which ``eval_metric`` is computed after each round. They are named
    "validation_0", "validation_1" and so on, and early stopping uses the last one. Without
    ``n_estimators``, the last one that is not the training data also scores the
    hyperparameter search, unless ``cv`` is set.""",
    "sample_weight_eval_set": """list of array-like, optional
    The ``sample_weight`` of each eval set. An entry can be None.""",
    "base_margin_eval_set": """list of array-like, optional
    The ``base_margin`` of each eval set. An entry can be None.""",
    "verbose": """bool or int, optional
    True prints the metrics after every round, and an integer sets the period in rounds.
    False disables all output. By default, a fit that takes more than two seconds shows a
    progress bar in a terminal or a notebook.""",
    "xgb_model": """Booster, fitted estimator, path or bytes, optional
    A model to add rounds to; it is not modified. A path or bytes can also hold an XGBoost
    model. Unset parameters, the columns and the classes are inherited from it. A custom
    objective must be passed again. The data can have the model's columns in another order,
    but no others. Column indices in constraints refer to the data as it is passed.""",
    "params": """dict or list of (str, object) tuples
    The training parameters, such as ``{"objective": "binary:logistic", "eta": 0.1}``, with
    XGBoost's names and defaults. They are those that ``help(GPUBoostRegressor)`` lists,
    except ``n_estimators``, ``early_stopping_rounds``, ``cv``, ``callbacks``, ``missing``,
    ``feature_types`` and ``importance_type``. ``objective`` and ``eval_metric`` take only
    names here. None leaves a parameter unset, and an unknown name is an error.""",
    "obj": """callable, optional
    A custom objective ``obj(margins, dmatrix) -> (grad, hess)``. Both results have the
    shape of ``margins``. A negative hessian is treated as 0.""",
    "custom_metric": """callable, optional
    A metric ``custom_metric(y_pred, dmatrix) -> (name, value)``, which is computed after
    those in ``eval_metric``. With ``obj``, it receives margins as ``y_pred``.""",
    "maximize": """bool, optional
    Whether a higher value of the early stopping metric is better. By default, this is known
    for a built-in metric, and inferred for a custom one by calling it up to five times.
    It also applies to an ``EarlyStopping`` callback that leaves its own unset.""",
    "callbacks": """list of TrainingCallback, optional
    Called before and after training, and before and after each round.""",
    "output_margin": """bool, default=False
    Whether to return the margins: the raw scores before the link function.""",
    "iteration_range": """tuple of (int, int), optional
    ``(begin, end)`` uses only the rounds from ``begin`` to ``end - 1``. An ``end`` of 0 is
    the number of rounds. By default, all rounds are used.""",
    "validate_features": """bool, default=True
    Named columns are matched by name, and an absent one raises a ``ValueError``. With False, a
    table in memory that lacks a name but has the model's number of columns is matched by index.""",
    "strict_shape": """bool, default=False
    Whether to keep the output axis of the result if the model has only one output.""",
    "background": """table of shape (n_background_rows, n_features), optional
    Reference rows, such as 100 rows of the training data, in any format of the explained rows.
    With them, the values are interventional: an absent feature takes its value from each
    background row in turn. Without them, the values are path-dependent.""",
    "model_output": """{"raw", "probability"}, default="raw"
    Whether to explain the margin or the probability. "probability" requires ``background``, and
    a logistic or softmax objective.""",
    "explanation": """Explanation
    ``values`` has shape (n_rows, n_features) and ``base_values`` has shape (n_rows,). With
    several outputs, both have a last axis of length n_outputs. A row's values and base value
    sum to its margin or probability. ``feature_names`` lists the model's features in the order
    of the input's columns or, for dict input, in the training order. ``reasons()`` lists the
    largest effects on each row. A Dask input gives a ``LazyExplanation``.""",
    "output_path": """str or os.PathLike
    The file to write. It is replaced atomically, so an error leaves it unchanged.""",
    "format": """{"gpuboost", "xgboost", "treelite", "onnx"}, optional
    By default "onnx" if ``fname`` ends in ".onnx", "xgboost" if it ends in ".ubj", and
    otherwise "gpuboost", which is a JSON file with the complete model and its parameters.
    "xgboost" is XGBoost's JSON format, or UBJSON if ``fname`` ends in ".ubj". "treelite" is
    the same without category names, so it takes category codes as input. "onnx" requires
    the ``onnx`` package.""",
    "model_source": """str, os.PathLike, bytes or bytearray
    The path or the content of a model file: gpuboost's format, the JSON or UBJSON format
    of XGBoost 2.0 to 3.5, LightGBM's text format or CatBoost's JSON format. The format
    is detected from the content.""",
    "fmap": """str or os.PathLike, default=""
    XGBoost's feature map file, whose names replace those of the model. Each line has a
    feature's index, name and type, separated by tabs or spaces.""",
    "with_stats": """bool, default=False
    Whether to include the gain of each split and the cover of each node.""",
    "dump_format": """{"text", "json", "dot"}, default="text"
    The format of each tree.""",
    "callback_model": """Booster
    The model that is being trained. In ``cv``, it is the model of the first fold, and
    ``cvfolds`` lists all folds.""",
    "epoch": """int
    The index of the round. It counts from the model's first round, also when training
    continues from ``xgb_model``.""",
    "evals_log": """dict
    ``evals_log[data_name][metric_name]`` is a list with a score for each completed round
    of this fit. In ``cv``, each score is a ``(mean, standard deviation)`` tuple.""",
    "settings": """``verbosity`` is from 0 to 3: 0 hides progress bars, and the other values are
equivalent. ``nthread`` is the default of ``n_jobs``: 0 is all cores. None leaves a setting
unchanged. ``use_rmm`` and ``use_cuda_async_pool`` are accepted for compatibility with XGBoost,
and have no effect: ``cupy.cuda.set_allocator`` selects the GPU allocator.""",
    "client": """distributed.Client or None
    Accepted for compatibility with ``xgboost.dask``, and ignored.""",
    "dask_model": """Booster or dict
    The model, or the result of ``gpuboost.distributed.train``.""",
}


def fill_docstring(api_object: _Documented, texts: Mapping[str, str] = SHARED_TEXTS) -> _Documented:
    """Replace the placeholders in the docstring of a function or class, and return it unwrapped."""

    def expand_placeholder(match: re.Match[str]) -> str:
        indentation, prefix, key = match.groups()
        return textwrap.indent(prefix + texts[key], indentation)

    if api_object.__doc__ is not None:  # `python -OO` removes docstrings
        api_object.__doc__ = _PLACEHOLDER_PATTERN.sub(expand_placeholder, api_object.__doc__)
    return api_object


@cache  # the estimators share almost all of their parameters
def _format_parameter(name: str, parameter: Parameter) -> str:
    lines = textwrap.wrap(parameter.description, _DESCRIPTION_WIDTH, break_on_hyphens=False)
    return "\n    ".join([f"{name} : {parameter.type_description}", *lines])


def format_parameters(parameters: Mapping[str, Parameter]) -> str:
    """Return the body of a numpydoc Parameters section for declared parameters."""
    return "\n".join(_format_parameter(name, parameter) for name, parameter in parameters.items())
