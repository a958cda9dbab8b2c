"""Conversion of a model to an object of the installed ``xgboost`` package."""

from typing import Any

from gpuboost.model.model import Model


def convert_to_xgboost(model: Model, class_name: str, n_jobs: int | None) -> Any:
    """Return an instance of ``class_name``, "Booster" or an estimator, that holds the export."""
    from gpuboost.serialization.xgboost import exporter

    try:
        import xgboost
    except ImportError as error:
        raise ImportError("to_xgboost requires XGBoost: pip install xgboost") from error
    if [int(part) for part in xgboost.__version__.split(".")[:2]] < exporter.XGBOOST_VERSION[:2]:
        raise ImportError(f"to_xgboost requires XGBoost 3.1 or later, not {xgboost.__version__}")

    # Tools that parse XGBoost's trees, such as shap, do not read vector leaves.
    content = bytearray(exporter.dumps(model.separate_outputs(), "xgboost", is_binary=True))
    n_threads = n_jobs if n_jobs is not None and n_jobs > 0 else None
    if class_name == "Booster":
        return xgboost.Booster({"nthread": n_threads or 0}, model_file=content)
    has_categories = any(column.levels for column in model.schema.columns)
    estimator = getattr(xgboost, class_name)(n_jobs=n_threads, enable_categorical=has_categories)
    estimator.load_model(content)
    return estimator
