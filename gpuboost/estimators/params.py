"""The estimators' constructor parameters, generated from the parameter declarations."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator

from gpuboost.parameters.declaration import Parameter
from gpuboost.parameters.docstrings import fill_docstring, format_parameters
from gpuboost.parameters.names import OBSOLETE_PARAMS, resolve_param_name
from gpuboost.parameters.runtime_params import get_training_parameters

# The parameters that every estimator handles itself. `train` accepts none of them in `params`.
ESTIMATOR_PARAMETERS = {
    "early_stopping_rounds": Parameter(
        None,
        "int, optional",
        "Stop after this many rounds without improvement in the last metric on the last eval set, "
        "and truncate the model at its best round.",
    ),
    "cv": Parameter(
        None,
        "int, scikit-learn splitter or iterable of splits, optional",
        "The folds of the hyperparameter search. Early stopping without an eval set holds out the "
        "last one. An integer is a number of shuffled folds, which keep groups, duplicates and "
        "runs of near-duplicate rows together, as the default folds do.",
    ),
    "callbacks": Parameter(
        None, "list of TrainingCallback, optional", "Called before and after each round."
    ),
    "missing": Parameter(
        np.nan, "float, default=nan", "A value that also means missing, in numeric columns."
    ),
    "feature_types": Parameter(
        None,
        "list of str, optional",
        'A type per column of the training data. "c" marks a column of numbers as categorical.',
    ),
    "importance_type": Parameter(
        None,
        '{"gain", "weight", "cover", "total_gain", "total_cover"}, default="gain"',
        "What ``feature_importances_`` measures.",
    ),
}
# Every other constructor default is None, which leaves the parameter unset.
_CONSTRUCTOR_DEFAULTS = {"missing": np.nan, "device": "auto"}

# The blocks that the docstrings of all estimator classes include.
_DOCSTRING_BLOCKS = {
    "overview": """\
If ``n_estimators`` is not set, ``fit`` runs a hyperparameter search on the training data. It
selects the number of rounds and each of these that is not set: ``learning_rate``,
``max_depth``, ``subsample``, ``colsample_bynode``, ``reg_lambda``, ``min_child_weight`` and
``max_cat_to_onehot``. If it is set, the defaults below apply, which are XGBoost's.

All parameters are keyword-only, and None leaves one unset. ``eta``, ``lambda``, ``alpha``,
``min_split_loss``, ``seed`` and ``nthread`` are aliases. ``use_label_encoder`` and ``silent``
are ignored, and any other unknown name raises a ``TypeError``. Without custom functions, the
model is identical on every device.""",
    "xgboost_overview": """\
The parameters are keyword-only, and have XGBoost's defaults: 100 for ``n_estimators``, and no
hyperparameter search. An unknown name raises a ``TypeError``.""",
    "dask_overview": """\
``fit`` on Dask collections gives the same model as on one device. It runs on the
``distributed.Client`` that is assigned to the attribute ``client``, or else on the current one.""",
    "attributes": """\
device_ : str
    The device on which ``fit`` ran, such as "cuda:0", "cpu" or "numpy".
evals_result_ : dict
    The evaluation history, as ``evals_result()`` returns it.""",
}


class EstimatorParams(BaseEstimator):
    """Stores each declared parameter as an attribute, as scikit-learn requires."""

    # Further parameters of one estimator class.
    _extra_parameters: ClassVar[dict[str, Parameter]] = {}
    # The constructor defaults that are specific to one estimator class.
    _default_overrides: ClassVar[Mapping[str, Any]] = {}

    if TYPE_CHECKING:
        objective: Any
        n_estimators: int | None
        early_stopping_rounds: int | None
        cv: Any
        validation_fraction: float | None
        callbacks: Any
        eval_metric: Any
        disable_default_eval_metric: bool | None
        missing: float
        feature_types: Any
        importance_type: str | None
        device: str | None
        n_jobs: int | None

    def __init__(self, **params: Any) -> None:
        defaults = self._get_constructor_defaults()
        values = {name: params.get(name, default) for name, default in defaults.items()}
        for user_name, value in params.items():
            if user_name in defaults or user_name in OBSOLETE_PARAMS:
                continue
            name = resolve_param_name(user_name, defaults, TypeError)
            if params.get(name) is not None and params[name] != value:
                raise TypeError(
                    f"{name} and {user_name} are aliases of one parameter: pass only one"
                )
            values[name] = value
        for name, value in values.items():
            setattr(self, name, value)

    @classmethod
    def _get_declared_parameters(cls) -> dict[str, Parameter]:
        return get_training_parameters() | ESTIMATOR_PARAMETERS | cls._extra_parameters

    @classmethod
    def _get_constructor_defaults(cls) -> dict[str, Any]:
        unset_values = dict.fromkeys(cls._get_declared_parameters())
        return {**unset_values, **_CONSTRUCTOR_DEFAULTS, **cls._default_overrides}

    @classmethod
    def _get_param_names(cls) -> list[str]:
        """A user's subclass has the declared parameters too if it passes on ``**kwargs``."""
        names: set[str] = set()
        for base in cls.__mro__:
            if base is EstimatorParams or vars(base).get("_has_generated_constructor"):
                names.update(cls._get_declared_parameters())
                break
            if issubclass(base, EstimatorParams) and "__init__" in vars(base):
                names.update(BaseEstimator._get_param_names.__func__(base))
                if not base.__init__.__code__.co_flags & inspect.CO_VARKEYWORDS:
                    break
        return sorted(names)

    def set_params(self, **params: Any) -> Self:
        """Set constructor parameters. A fitted model is unchanged until the next ``fit``.

        ``device``, ``n_jobs``, ``missing`` and ``importance_type`` also apply to a fitted model.

        Parameters
        ----------
        **params
            The new values by name. XGBoost's aliases, such as ``eta``, are accepted.

        Returns
        -------
        self
            This estimator.

        Raises
        ------
        ValueError
            If a name is unknown. The values are validated by ``fit``.

        Examples
        --------
        >>> model.set_params(eta=0.1).learning_rate
        0.1
        """
        names = self._get_param_names()
        values: dict[str, Any] = {}
        for user_name, value in params.items():
            name = resolve_param_name(user_name, names)
            if name in values and None not in (value, values[name]) and value != values[name]:
                raise ValueError(f"{name} has two values under its aliases: give only one")
            if value is not None or name not in values:
                values[name] = value
        self._apply_params(values)
        return super().set_params(**values)

    def _apply_params(self, values: dict[str, Any]) -> None:
        """Update the fitted state for the ``values`` that ``set_params`` is about to store."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The defaults supply parameters that were added after the pickle was written.
        super().__setstate__(self._get_constructor_defaults() | state)


def generate_constructor(estimator_class: type[EstimatorParams]) -> None:
    """List the declared parameters in the ``__init__`` signature and the class docstring."""
    parameters_block = format_parameters(estimator_class._get_declared_parameters())
    fill_docstring(estimator_class, _DOCSTRING_BLOCKS | {"parameters": parameters_block})

    def __init__(self: EstimatorParams, **params: Any) -> None:
        EstimatorParams.__init__(self, **params)

    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in estimator_class._get_constructor_defaults().items()
    ]
    instance = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(__init__)["__signature__"] = inspect.Signature([instance, *keywords])
    __init__.__module__ = estimator_class.__module__
    __init__.__qualname__ = f"{estimator_class.__name__}.__init__"
    estimator_class.__init__ = __init__  # type: ignore[method-assign]
    estimator_class._has_generated_constructor = True
