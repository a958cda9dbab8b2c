"""Create the scikit-learn estimators of gpuboost and of the baselines with equivalent parameters.

An estimator name has the form "<library> <device>", such as "xgboost cpu".
"""

import importlib.util
from typing import Any

from bench.data import TrainTestSplit
from gpuboost import GPUBoostClassifier, GPUBoostRegressor
from gpuboost.devices.selection import get_available_device


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def list_available_estimators() -> list[str]:
    """Return the estimator names that can run here. On each device, XGBoost precedes gpuboost."""
    devices = ["cuda", "cpu"] if get_available_device("cuda") == "cuda" else ["cpu"]
    libraries = ["xgboost", "gpuboost"] if is_installed("xgboost") else ["gpuboost"]
    names = [f"{library} {device}" for device in devices for library in libraries]
    return [*names, "gpuboost numpy"]


def _create_lightgbm_estimator(device: str, is_classifier: bool, params: dict[str, Any]) -> Any:
    """LightGBM grows leaf-wise, so ``num_leaves`` defaults to a value that the depth implies."""
    import lightgbm

    estimator_class = lightgbm.LGBMClassifier if is_classifier else lightgbm.LGBMRegressor
    max_depth = params.pop("max_depth", 6)
    max_leaves = params.pop("max_leaves", 2**max_depth)
    params.pop("grow_policy", None)
    defaults = {"reg_lambda": 1, "min_child_weight": 1, "min_child_samples": 1, "verbose": -1}
    return estimator_class(
        device_type=device,
        max_depth=max_depth or -1,
        num_leaves=max_leaves,
        subsample_freq=1 if "subsample" in params else 0,
        **(defaults | params),
    )


def _create_catboost_estimator(device: str, is_classifier: bool, params: dict[str, Any]) -> Any:
    import catboost

    estimator_class = catboost.CatBoostClassifier if is_classifier else catboost.CatBoostRegressor
    if "max_leaves" in params:
        params |= {"grow_policy": "Lossguide", "max_depth": 16}
    if "subsample" in params:
        params["bootstrap_type"] = "Bernoulli"
    column_fraction = params.pop("colsample_bytree", None)
    if column_fraction and device == "cpu":
        params["rsm"] = column_fraction
    n_jobs = params.pop("n_jobs", -1)
    defaults = {"border_count": 254, "verbose": False, "allow_writing_files": False}
    return estimator_class(
        task_type="GPU" if device == "cuda" else "CPU", thread_count=n_jobs, **(defaults | params)
    )


def create_estimator(name: str, is_classifier: bool, **params: Any) -> Any:
    """Create the unfitted estimator ``name`` from ``params``, which have XGBoost's names.

    The library "lightgbm-quantized" is LightGBM with integer gradients.
    """
    library, device = name.split()
    estimator_class: Any
    if library == "gpuboost":
        estimator_class = GPUBoostClassifier if is_classifier else GPUBoostRegressor
        return estimator_class(device=device, **params)
    if library == "xgboost":
        import xgboost

        estimator_class = xgboost.XGBClassifier if is_classifier else xgboost.XGBRegressor
        params.setdefault("enable_categorical", True)
        return estimator_class(device=device, **params)
    params.setdefault("learning_rate", 0.3)  # XGBoost's default
    params.pop("feature_types", None)  # LightGBM and CatBoost read these columns as numeric
    if library == "catboost":
        return _create_catboost_estimator(device, is_classifier, params)
    if library == "lightgbm-quantized":
        params["use_quantized_grad"] = True
    return _create_lightgbm_estimator(device, is_classifier, params)


def fit_estimator(model: Any, split: TrainTestSplit, has_eval_set: bool = False) -> None:
    """Fit ``model`` on the training rows. With ``has_eval_set``, the test rows are the eval set."""
    fit_options: dict[str, Any] = {}
    if has_eval_set:
        fit_options["eval_set"] = [(split.X_test, split.y_test)]
    if type(model).__module__.startswith("xgboost"):
        fit_options["verbose"] = False
    model.fit(split.X, split.y, **fit_options)
