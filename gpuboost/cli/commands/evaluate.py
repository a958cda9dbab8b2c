"""``gpuboost evaluate``: print a model's metrics on a labeled file."""

import json
from pathlib import Path

from gpuboost.booster import Booster
from gpuboost.cli.data_loading import load_evaluation_data
from gpuboost.cli.evaluation import compute_scores, print_scores
from gpuboost.cli.messages import format_count, print_field
from gpuboost.cli.options import ColumnRoles, FileOptions


def run_evaluate(
    booster: Booster,
    input_path: Path,
    file_options: FileOptions,
    column_roles: ColumnRoles,
    *,
    metrics: list[str],
    as_json: bool,
) -> None:
    """Print the scores. Each item of ``metrics`` is a comma-separated list of extra metrics."""
    data = load_evaluation_data(booster, input_path, file_options, column_roles)
    extra_metrics = [name for metric_list in metrics for name in metric_list.split(",")]
    scores = compute_scores(booster, data, extra_metrics)
    if as_json:
        print(json.dumps({"rows": len(data), **scores}))
        return
    description = f"{column_roles.target} in {format_count(len(data), 'row')}"
    if data.weights is not None:
        description += ", weighted"
    print_field("scores", description)
    print_scores(scores)
