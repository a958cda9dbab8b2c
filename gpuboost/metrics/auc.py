"""Areas under the ROC and precision-recall curves, from weights summed by score.

The thresholds are the scores of a sample of rows, which in a small dataset is all of them. Only
integers are added, so workers that hold different rows get the same area as one device.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpuboost.backends.protocol import Array
from gpuboost.codegen.tracer import (
    F64,
    I64,
    U64,
    F64Array,
    Formula,
    I32Array,
    I64Array,
    U64Array,
    bind_formula,
)
from gpuboost.data.dataset import Dataset, LabelInfo
from gpuboost.data.quantile_sketch import sample_row_indices
from gpuboost.data.reductions import compute_power_of_two_bound
from gpuboost.formulas.exact_sum import round_exact_sums
from gpuboost.formulas.math import maximum, minimum
from gpuboost.metrics.base import Metric, MetricInputs, PendingScore
from gpuboost.metrics.curve_segments import compute_pr_segment_area, compute_roc_segment_area
from gpuboost.metrics.query_auc import launch_query_pr_auc, launch_query_roc_auc
from gpuboost.objectives.base import Objective
from gpuboost.objectives.device_labels import DeviceLabels
from gpuboost.objectives.scan_sort import (
    RowGroups,
    allocate_sum_buckets,
    compute_prefix_sums,
    compute_score_sort_key,
    count_keys_up_to,
    get_index_in_group,
)

MAX_EXACT_AUC_ROWS = 1 << 16
_SOFT_LABELS = -1  # as `positive_class`: each label is its row's probability of being positive


def _write_class_weights(
    rank: I64,
    keys: U64Array,
    index_bits: U64,
    labels: F64Array,
    weights: F64Array,
    positive_class: F64,
    weight_scale: F64,
    positive_weights: F64Array,
    negative_weights: F64Array,
) -> None:
    row = get_index_in_group(keys[rank], index_bits)
    indicator = (labels[row] == positive_class).astype(np.float64)
    positive_fraction = np.where(positive_class < 0.0, labels[row], indicator)
    weight = weights[row] * weight_scale
    positive_weights[rank] = np.rint(weight * positive_fraction)
    negative_weights[rank] = np.rint(weight * (1.0 - positive_fraction))


def _write_threshold_keys(
    sample: I64,
    scores: F64Array,
    sampled_rows: I32Array,
    threshold_indices: I32Array,
    index_bits: U64,
    thresholds: U64Array,
) -> None:
    group_bits = index_bits >> 32  # a traced 0
    key = compute_score_sort_key(scores[sampled_rows[sample]], group_bits, index_bits)
    thresholds[threshold_indices[sample]] = key


def _write_curve_points(
    point: I64,
    thresholds: U64Array,
    n_thresholds: I64,
    keys: U64Array,
    index_bits: U64,
    n_rows: I64,
    true_positives: F64Array,
    false_positives: F64Array,
    points: I64Array,
) -> None:
    """The prefix sums at each threshold, by binary search. The last point includes every row."""
    last_tied_key = thresholds[minimum(point, n_thresholds - 1)] | ((1 << index_bits) - 1)
    n_above = count_keys_up_to(keys, point * 0, n_rows, last_tied_key, index_bits)
    count: I64 = np.where(point == n_thresholds, n_rows, n_above)
    for column, prefix_sums in enumerate((true_positives, false_positives)):
        total = np.where(count > 0, prefix_sums[maximum(count - 1, 0)], 0.0)
        points[2 * point + column] = total.astype(np.int64)


def _write_segment_areas(
    point: I64, points: I64Array, areas: F64Array, compute_area: Formula
) -> None:
    previous = maximum(point - 1, 0)
    previous_tp = np.where(point > 0, points[2 * previous].astype(np.float64), 0.0)
    previous_fp = np.where(point > 0, points[2 * previous + 1].astype(np.float64), 0.0)
    tp = points[2 * point].astype(np.float64)
    fp = points[2 * point + 1].astype(np.float64)
    areas[point] = compute_area(previous_tp, previous_fp, tp, fp)


class CurveSampler:
    """The rows whose scores are a dataset's thresholds, and its weights as integers."""

    def __init__(self, device_labels: DeviceLabels) -> None:
        backend = self._backend = device_labels.backend
        label_info = device_labels.label_info
        n_rows = device_labels.n_rows
        self._communicator = label_info.communicator
        self._weights = device_labels.weights
        weight_bound = compute_power_of_two_bound(np.array([device_labels.total_weight]))
        self.weight_scale = 2.0**51 / weight_bound
        global_row_count = self._communicator.allreduce_sum(n_rows)
        self._row_groups = RowGroups(backend, np.array([0, n_rows]), 1, global_row_count)

        self._n_thresholds = min(global_row_count, MAX_EXACT_AUC_ROWS)
        sampled_rows = sample_row_indices(global_row_count, self._n_thresholds)
        threshold_indices = np.arange(self._n_thresholds)
        if self._communicator.world_size > 1:
            global_rows = label_info.compute_global_indices(np.arange(n_rows))
            _, sampled_rows, threshold_indices = np.intersect1d(
                global_rows, sampled_rows, assume_unique=True, return_indices=True
            )
        self._sampled_rows = backend.upload_array(sampled_rows.astype(np.int32))
        self._threshold_indices = backend.upload_array(threshold_indices.astype(np.int32))

    def _compute_thresholds(self, scores: Array) -> Array:
        thresholds = self._backend.zeros((self._n_thresholds,), np.uint64)
        self._backend.launch_elementwise(
            _write_threshold_keys,
            len(self._sampled_rows),
            scores,
            self._sampled_rows,
            self._threshold_indices,
            self._row_groups.index_bits,
            thresholds,
        )
        self._communicator.allreduce_sum_in_place(self._backend, thresholds)
        self._backend.sort(thresholds)
        return thresholds

    def compute_curve_points(self, scores: Array, labels: Array, positive_class: int) -> Array:
        """int64 (n_thresholds + 1, 2): the weights of the true and false positives."""
        backend = self._backend
        n_rows = self._row_groups.n_rows
        index_bits = self._row_groups.index_bits
        keys = self._row_groups.sort_by_score(scores)
        true_positives = backend.empty((n_rows,), np.float64)
        false_positives = backend.empty((n_rows,), np.float64)
        backend.launch_elementwise(
            _write_class_weights,
            n_rows,
            keys,
            index_bits,
            labels,
            self._weights,
            float(positive_class),
            self.weight_scale,
            true_positives,
            false_positives,
            cost=3,
        )
        compute_prefix_sums(backend, true_positives)
        compute_prefix_sums(backend, false_positives)
        points = backend.zeros((self._n_thresholds + 1, 2), np.int64)
        backend.launch_elementwise(
            _write_curve_points,
            len(points) if n_rows else 0,
            self._compute_thresholds(scores),
            self._n_thresholds,
            keys,
            index_bits,
            n_rows,
            true_positives,
            false_positives,
            points,
            cost=30,
        )
        self._communicator.allreduce_sum_in_place(backend, points)
        return points


def _is_per_query(objective: Objective, label_info: LabelInfo, n_outputs: int) -> bool:
    return n_outputs == 1 and (objective.is_ranking or label_info.group_offsets is not None)


@dataclass(frozen=True)
class AucMetric(Metric):
    """The mean over label columns, over classes against the rest, or over queries."""

    is_roc: bool  # if not, the curve is precision against recall

    def check_labels(self, dataset: Dataset, objective: Objective, n_outputs: int) -> None:
        if not _is_per_query(objective, objective.build_label_info(dataset), n_outputs):
            super().check_labels(dataset, objective, n_outputs)

    def _average_areas(self, is_multiclass: bool, buckets: np.ndarray, totals: np.ndarray) -> float:
        """An output with one class has an area of NaN. ROC weights the classes by frequency."""
        weighted_sum = 0.0
        weight_sum = 0.0
        areas = round_exact_sums(buckets)
        for area, (positive, negative) in zip(areas, totals.tolist(), strict=True):
            if is_multiclass and not positive:
                continue
            max_area = positive * negative if self.is_roc else positive
            score = min(area / max_area, 1.0) if positive and negative else math.nan
            weight = positive if is_multiclass and self.is_roc else 1
            weighted_sum += weight * score
            weight_sum += weight
        return weighted_sum / weight_sum

    def launch_evaluation(self, inputs: MetricInputs) -> PendingScore:
        device_labels = inputs.device_labels
        backend = device_labels.backend
        n_outputs = len(inputs.margins)
        if _is_per_query(inputs.objective, device_labels.label_info, n_outputs):
            launch_query_auc = launch_query_roc_auc if self.is_roc else launch_query_pr_auc
            return launch_query_auc(device_labels, inputs.margins[0])

        is_multiclass = inputs.objective.is_multiclass
        scores = inputs.get_predictions() if is_multiclass else inputs.margins
        sampler = device_labels.get_derived_state(CurveSampler)
        labels, _ = device_labels.get_label_bounds()
        compute_area = compute_roc_segment_area if self.is_roc else compute_pr_segment_area
        area_kernel = bind_formula(_write_segment_areas, compute_area=compute_area)
        buckets = allocate_sum_buckets(backend, n_outputs)
        totals = backend.empty((n_outputs, 2), np.int64)
        for output in range(n_outputs):
            positive_class = output if is_multiclass else _SOFT_LABELS
            output_labels = labels[output % len(labels)]
            points = sampler.compute_curve_points(scores[output], output_labels, positive_class)
            areas = backend.empty((len(points),), np.float64)
            backend.launch_elementwise(area_kernel, len(points), points, areas, cost=3)
            backend.accumulate_exact_sum(areas, buckets[output])
            backend.copy(points[-1], totals[output])
        return PendingScore([buckets, totals], partial(self._average_areas, is_multiclass))
