"""The cases of the GPU benchmark: a data set and training parameters, under a short name."""

from dataclasses import dataclass, field, replace
from typing import Any

from bench.gpu_data import DataSpec


@dataclass(frozen=True)
class Case:
    """A data set, training parameters and the operations to time."""

    description: str
    spec: DataSpec
    round_count: int | None  # None uses each library's default rounds and parameters
    params: dict[str, Any] = field(default_factory=dict)  # under XGBoost's names
    eval_metric: str | None = None  # evaluated on the test rows in every round
    early_stopping_rounds: int | None = None
    fold_count: int = 0  # if positive, the case times `cv`
    has_shap_timing: bool = False

    @property
    def objective(self) -> str:
        if self.spec.kind == "ranking":
            return "rank:ndcg"
        if "quantile_alpha" in self.params:
            return "reg:quantileerror"
        objectives = {0: "reg:squarederror", 2: "binary:logistic"}
        return objectives.get(self.spec.class_count, "multi:softprob")

    def limit_size(self, max_row_count: int, max_round_count: int) -> "Case":
        """Return a copy with at most ``max_row_count`` rows and ``max_round_count`` rounds."""
        spec = replace(self.spec, row_count=min(self.spec.row_count, max_row_count))
        if self.round_count is None:
            return replace(self, spec=spec)
        return replace(self, spec=spec, round_count=min(self.round_count, max_round_count))


def make_params(max_depth: int, **overrides: Any) -> dict[str, Any]:
    return {"max_depth": max_depth, "learning_rate": 0.1, **overrides}


_TALL_SPEC = DataSpec(10_000_000, 28)
_MEDIUM_SPEC = DataSpec(1_000_000, 50)
_FRAME_SPEC = DataSpec(
    2_000_000, 20, kind="frame", category_counts=(5, 12, 30, 100, 300, 1000, 5000)
)
_FLIGHT_CATEGORY_COUNTS = 7, 12, 24, 31, 300, 300  # as in flight records: dates, carrier, airports

CASES = {
    "small": Case("50K x 30", DataSpec(50_000, 30), 500, make_params(6)),
    "tall": Case("10M x 28, depth 6", _TALL_SPEC, 500, make_params(6)),
    "deep": Case("10M x 28, depth 10", _TALL_SPEC, 500, make_params(10)),
    "classes7": Case("500K x 54", DataSpec(500_000, 54, 7, "indicators"), 200, make_params(8)),
    "sampled": Case(
        "500K x 90, eval set",
        DataSpec(500_000, 90, 0, "missing"),
        500,
        make_params(8, subsample=0.5, colsample_bytree=0.5),
        eval_metric="rmse",
    ),
    "lossguide": Case(
        "1M x 50, 255 leaves",
        _MEDIUM_SPEC,
        200,
        make_params(0, grow_policy="lossguide", max_leaves=255),
    ),
    "wide": Case("400K x 2000", DataSpec(400_000, 2000), 100, make_params(6)),
    "huge": Case(
        "50M x 13, 6 categorical",
        DataSpec(50_000_000, 13, category_counts=_FLIGHT_CATEGORY_COUNTS),
        100,
        make_params(8),
    ),
    "onehot": Case("2M x 20 frame", _FRAME_SPEC, 200, make_params(8)),
    "partition": Case("2M x 20 frame", _FRAME_SPEC, 200, make_params(8, max_cat_to_onehot=4)),
    # The learning rate is low so that no library stops early and all train equally many rounds.
    "auc": Case(
        "1M x 50, sampled, early stopping",
        _MEDIUM_SPEC,
        300,
        make_params(6, learning_rate=0.05, subsample=0.8, colsample_bytree=0.8),
        eval_metric="auc",
        early_stopping_rounds=20,
    ),
    "classes50": Case("200K x 50", DataSpec(200_000, 50, 50), 50, make_params(6)),
    "vector": Case(
        "200K x 50, 100 classes, vector leaves",
        DataSpec(200_000, 50, 100),
        50,
        make_params(6, multi_strategy="multi_output_tree"),
    ),
    "ranking": Case("1M x 136", DataSpec(1_000_000, 136, 0, "ranking"), 200, make_params(6)),
    "quantiles": Case(
        "1M x 50, 3 quantiles",
        DataSpec(1_000_000, 50, 0),
        100,
        make_params(6, quantile_alpha=[0.1, 0.5, 0.9]),
    ),
    "sparse": Case("1M x 1000, 2%", DataSpec(1_000_000, 1000, kind="sparse"), 200, make_params(6)),
    "bins1024": Case("1M x 50", _MEDIUM_SPEC, 300, make_params(8, max_bin=1024)),
    "cv": Case("1M x 50, 5 folds", _MEDIUM_SPEC, 100, make_params(6), fold_count=5),
    "shap": Case("200K x 50", DataSpec(200_000, 50), 200, make_params(8), has_shap_timing=True),
    "default": Case("200K x 50", DataSpec(200_000, 50), None),
}
