"""Enumerate every CUDA program variant that the backend can build, as (stage, program) pairs."""

from functools import cache
from unittest import mock

import numpy as np
import scipy.sparse

from gpuboost import DMatrix, train
from gpuboost.backends.cuda import compact_forest, contributions, explain
from gpuboost.backends.cuda.blocks import get_binning_program
from gpuboost.backends.cuda.edges import get_edges_program
from gpuboost.backends.cuda.elementwise import _fill_margins
from gpuboost.backends.cuda.partition import _add_row_counts
from gpuboost.backends.cuda.predict import get_predict_program
from gpuboost.backends.cuda.program_builder import get_elementwise_program, get_program
from gpuboost.backends.cuda.sorting import get_sort_program
from gpuboost.backends.cuda.vectors import bind_elementwise, get_vectors_program
from gpuboost.backends.numpy import NumpyBackend, elementwise
from gpuboost.codegen.tracer import get_formula_arguments
from gpuboost.data.reductions import multiply_by_weight, select_class_weight
from gpuboost.objectives.classification import BinaryLogistic, Softprob, compute_positive_weight
from gpuboost.objectives.elementwise import ElementwiseObjective, scale_weight
from gpuboost.objectives.intercept import (
    compute_deviation,
    compute_log1p,
    compute_positive_indicator,
)
from gpuboost.objectives.registry import OBJECTIVES, create_objective
from gpuboost.parameters.model_params import ModelParams
from gpuboost.training.metric_log import _write_metric_sums
from gpuboost.tree.workspace_config import invert_weight
from tests.objectives.cases import OBJECTIVE_CASES, make_case_dmatrix, train_case

ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_120"]

_VALUE_DTYPES = [np.dtype(np.float32), np.dtype(np.float64)]
_BIN_DTYPES = [np.dtype(np.uint8), np.dtype(np.uint16)]
_SPARSE_BIN_DTYPE = np.dtype(np.int32)
_NODE_ID_DTYPES = [np.dtype(np.uint16), np.dtype(np.uint32)]
_KEY_DTYPES = [np.dtype(np.uint32), np.dtype(np.uint64)]


def list_inference_programs():
    """The programs for prediction and SHAP values."""
    float32, float64 = _VALUE_DTYPES
    for dtype, has_narrow_nodes in ((float32, True), (float32, False), (float64, False)):
        yield "compact_forest", compact_forest.get_compaction_program(dtype, has_narrow_nodes)
        for has_shared_keys, has_categories in ((True, False), (True, True), (False, True)):
            for is_sparse in (False, True):
                program = get_predict_program(
                    dtype, has_shared_keys, has_narrow_nodes, has_categories, is_sparse
                )
                yield "predict_sparse" if is_sparse else "predict", program
    for dtype, is_sparse in ((float32, False), (float64, True)):
        program = get_predict_program(dtype, True, not is_sparse, is_sparse, is_sparse, True)
        yield "predict_sparse" if is_sparse else "predict", program
    yield "explain", explain.get_explain_program()
    yield "shap_plan", explain.get_plan_program()
    for capacity in explain.POINT_CAPACITIES:
        yield "contributions", explain.get_contributions_program(capacity)
    for dtype in _VALUE_DTYPES:
        yield "shap_layout", contributions.get_layout_program(dtype)


def list_preprocessing_programs():
    """The programs for sorting, bin edges, binning and reductions."""
    for key_dtype in _KEY_DTYPES:
        yield "sort", get_sort_program(key_dtype)
        yield "edges", get_edges_program(key_dtype)
    for value_dtype in _VALUE_DTYPES:
        yield "vectors", get_vectors_program(value_dtype)
        for bin_dtype in _BIN_DTYPES:
            yield "binning", get_binning_program(value_dtype, bin_dtype)
    yield "sparse_edges", get_program("sparse_edges")


def list_gradient_formulas():
    """The distinct ``compute_gradient`` formulas of the elementwise objectives."""
    objectives = [
        create_objective(
            ModelParams.from_mapping({"objective": name, "aft_loss_distribution": distribution})
        )
        for name, objective_class in OBJECTIVES.items()
        if issubclass(objective_class, ElementwiseObjective)
        for distribution in ("normal", "logistic", "extreme")
    ]
    return list(dict.fromkeys(objective.compute_gradient for objective in objectives))


def _list_histogram_variants():
    uint8, uint16 = _BIN_DTYPES
    for bin_dtype, tile_widths in ((uint8, (4, 8, 16, 32)), (uint16, (2, 4, 8))):
        for tile_width in tile_widths:
            tile_options = {"TileBin": bin_dtype, "FEATURES_PER_TILE": tile_width}
            yield "tiles", {"Bin": bin_dtype, **tile_options}
            for has_row_lists in (False, True):
                yield "histograms", {"HAS_ROW_LISTS": has_row_lists, **tile_options}
    yield "tiles", {"Bin": uint16, "TileBin": uint8, "FEATURES_PER_TILE": 32}


def _list_gradient_variants(matrix_layouts):
    """Each formula with the last layout, the most expensive, and each layout with one formula."""
    combinations = [(formula, matrix_layouts[-1]) for formula in list_gradient_formulas()]
    combinations += [(BinaryLogistic.compute_gradient, layout) for layout in matrix_layouts[:-1]]
    for formula, layout in combinations:
        options = {
            "Label": get_formula_arguments(formula)[1].dtype,
            "IS_SOFTMAX": formula is Softprob.compute_gradient,
            "loss": formula,
            **layout,
        }
        yield "gradients", options


def _list_training_variants():
    """(stage, keyword arguments of ``get_program``) for the programs of a boosting round."""
    for stage in ("quantize", "sparse", "exact_sum", "control", "condition", "lossguide"):
        yield stage, {}
    yield "sampling", {}
    yield "vector_leaves", {}
    for is_bounded in (False, True):
        yield "splits", {"IS_BOUNDED": is_bounded}
        yield "vector_splits", {"IS_BOUNDED": is_bounded}
    yield from _list_histogram_variants()
    for node_id_dtype in _NODE_ID_DTYPES:
        yield "row_lists", {"NodeId": node_id_dtype}
    matrix_layouts = [
        {"Bin": bin_dtype, "NodeId": node_id_dtype}
        for bin_dtype in (*_BIN_DTYPES, _SPARSE_BIN_DTYPE)
        for node_id_dtype in _NODE_ID_DTYPES
    ]
    for layout in matrix_layouts:
        yield "partition", layout
    yield from _list_gradient_variants(matrix_layouts)


def list_all_programs():
    """Every variant of the programs in ``cuda_kernels/``."""
    training_programs = [
        (stage, get_program(stage, **options)) for stage, options in _list_training_variants()
    ]
    return [*training_programs, *list_inference_programs(), *list_preprocessing_programs()]


def _run_elementwise_workloads():
    """Use every objective and metric, and each optional stage, on the NumPy backend."""
    params = {"device": "numpy"}
    for case_name in OBJECTIVE_CASES:
        booster, _ = train_case(case_name, {**params, "colsample_bynode": 0.5}, 1)
        booster.predict(make_case_dmatrix(case_name))
    sampling_params = {"subsample": 0.5, "sampling_method": "gradient_based", "one_drop": True}
    sampling_params |= {"colsample_bynode": 0.5, "feature_weights": [1, 2]}
    booster = train(params | sampling_params, DMatrix(np.eye(2), [0, 1]), 2)
    update_params = {"process_type": "update", "updater": "refresh"}
    train(params | update_params, DMatrix(np.eye(2), [0, 1]), 2, xgb_model=booster)
    train(params, DMatrix(scipy.sparse.eye(2), [0, 1]), 1).explain(np.eye(2))
    stump = train({**params, "min_child_weight": 0}, DMatrix(np.eye(4), [0, 1, 1, 1]), 1)
    stump.explain(np.eye(4), background=np.eye(4))
    weighted_data = DMatrix(np.eye(2), label=[0, 1], weight=[0, 1])
    train(params, weighted_data, 1, obj=lambda margins, data: (margins, margins))
    vector_params = {
        "multi_strategy": "multi_output_tree",
        "multi_projection_ratio": 0.5,
        "max_leaves": 2,
        "max_cat_to_onehot": 1,
    }
    categorical_data = DMatrix(np.eye(2), np.eye(2), feature_types=["c", "c"])
    train(params | vector_params, categorical_data, 1)


@cache
def list_elementwise_programs():
    """(function name, program) for each elementwise kernel, most of them found by running fits."""
    # Only the CUDA backend launches these.
    names_by_function = {
        function: function.__name__
        for function in (_fill_margins, _add_row_counts, _write_metric_sums)
    }
    for formula in (
        multiply_by_weight,
        invert_weight,
        select_class_weight,
        compute_deviation,
        compute_log1p,
        compute_positive_indicator,
        compute_positive_weight,
        scale_weight,
    ):
        names_by_function[bind_elementwise(formula)] = "_apply_function"

    def record_launch(function, *arguments, **options):
        names_by_function[function] = getattr(function, "func", function).__name__
        elementwise.launch_elementwise(function, *arguments, **options)

    with mock.patch.object(NumpyBackend, "launch_elementwise", staticmethod(record_launch)):
        _run_elementwise_workloads()
    return [
        (name, get_elementwise_program(function)) for function, name in names_by_function.items()
    ]
