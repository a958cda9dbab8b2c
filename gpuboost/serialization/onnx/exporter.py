"""Export of a model as a float64 ONNX graph. docs/shipping.md lists its inputs and outputs."""

import json

import numpy as np

from gpuboost.formulas import links
from gpuboost.model.model import Model
from gpuboost.objectives.registry import OBJECTIVES
from gpuboost.serialization.onnx.graph_builder import OnnxGraphBuilder, get_onnx_tensor_type
from gpuboost.serialization.onnx.inputs import MATRIX_INPUT_NAME, add_input_nodes
from gpuboost.serialization.onnx.tree_ensemble import add_tree_ensemble


def _add_step_function(graph: OnnxGraphBuilder, margins: str, dtype: type) -> str:
    """Add ``margins > 0``, cast to ``dtype``."""
    is_positive = graph.add_node("Greater", margins, 0.0)
    return graph.add_node("Cast", is_positive, to=get_onnx_tensor_type(dtype))


def _add_softplus(graph: OnnxGraphBuilder, margins: str) -> str:
    """Runtimes have no Softplus operator for float64."""
    decays = graph.add_node("Exp", graph.add_node("Neg", graph.add_node("Abs", margins)))
    log_terms = graph.add_node("Log", graph.add_node("Add", 1.0, decays))
    return graph.add_node("Add", graph.add_node("Max", margins, 0.0), log_terms)


def _add_cumulative_gaps(graph: OnnxGraphBuilder, margins: str, n_outputs: int) -> str:
    gaps = graph.add_node("Add", _add_softplus(graph, margins), links.MIN_GAP)
    is_gap = np.minimum(np.arange(n_outputs), 1.0)
    terms = graph.add_node(
        "Add", graph.add_node("Mul", gaps, is_gap), graph.add_node("Mul", margins, 1 - is_gap)
    )
    return graph.add_node("CumSum", terms, np.int64(1))


def _add_link_function(
    graph: OnnxGraphBuilder, link: links.Link, margins: str, n_outputs: int
) -> str:
    """Add the nodes that convert ``margins``, of shape (n_rows, n_outputs), to predictions."""
    if link is links.IDENTITY_LINK:
        return margins
    if link is links.SIGMOID_LINK:
        # A runtime's Sigmoid operator may round small probabilities to 0, so it is not used.
        exponentials = graph.add_node("Exp", graph.add_node("Neg", margins))
        return graph.add_node("Div", 1.0, graph.add_node("Add", 1.0, exponentials))
    if link is links.EXP_LINK:
        return graph.add_node("Exp", margins)
    if link is links.EXPM1_LINK:
        return graph.add_node("Sub", graph.add_node("Exp", margins), 1.0)
    if link is links.SOFTPLUS_LINK:
        return _add_softplus(graph, margins)
    if link is links.SIGNED_SQUARE_LINK:
        return graph.add_node("Mul", margins, graph.add_node("Abs", margins))
    if link is links.STEP_LINK:
        return _add_step_function(graph, margins, np.float64)
    if link is links.SOFTMAX_LINK:
        return graph.add_node("Softmax", margins, axis=1)
    if link is links.SORT_LINK:
        # TopK over all columns sorts each row. Its two outputs are the values and their indices.
        n_columns = np.array([n_outputs], np.int64)
        return graph.add_node("TopK", margins, n_columns, n_outputs=2, axis=1, largest=0)
    if link is links.CUMULATIVE_GAP_LINK:
        return _add_cumulative_gaps(graph, margins, n_outputs)
    raise KeyError(link)


def _get_class_labels(model: Model) -> np.ndarray | None:
    """Return the class labels, or None unless ``model`` is a classifier. Dates become strings."""
    objective = OBJECTIVES[model.params.objective]
    classes = model.classes
    if classes is not None:
        return classes.astype(str).astype(object) if classes.dtype.kind in "MmU" else classes
    if not objective.is_classification or model.params.objective == "reg:logistic":
        return None
    n_classes = len(model.base_margins) if objective.is_multiclass else 2
    return np.arange(n_classes, dtype=np.int64)


def _add_matrix_output(
    graph: OnnxGraphBuilder, name: str, matrix: str, dtype: np.dtype | type, n_columns: int
) -> None:
    """Declare ``matrix`` as a graph output. A single column becomes a vector, as in ``predict``."""
    if n_columns == 1:
        graph.add_output(name, graph.add_node("Squeeze", matrix, np.ones(1, np.int64)), dtype)
    else:
        graph.add_output(name, matrix, dtype, n_columns)


def _add_classifier_outputs(
    graph: OnnxGraphBuilder, model: Model, labels: np.ndarray, margins: str, probabilities: str
) -> None:
    """Add the outputs "label" and "probabilities"."""
    n_outputs = len(model.base_margins)
    if OBJECTIVES[model.params.objective].is_multiclass:
        class_indices = graph.add_node("ArgMax", margins, axis=1)
        n_label_columns = 1
    else:
        class_indices = _add_step_function(graph, margins, np.int64)
        n_label_columns = n_outputs
    predicted_labels = graph.add_node("Gather", labels, class_indices)
    _add_matrix_output(graph, "label", predicted_labels, labels.dtype, n_label_columns)
    if n_outputs == 1:
        complements = graph.add_node("Sub", 1.0, probabilities)
        probabilities = graph.add_node("Concat", complements, probabilities, axis=1)
    _add_matrix_output(graph, "probabilities", probabilities, np.float64, max(n_outputs, 2))


def dumps(model: Model) -> bytes:
    """Return ``model`` as a serialized ONNX ``ModelProto``."""
    schema = model.schema
    forest = model.separate_outputs().forest  # a leaf of TreeEnsemble adds to one output
    n_outputs = len(model.base_margins)
    objective = OBJECTIVES[model.params.objective]
    labels = _get_class_labels(model)

    graph = OnnxGraphBuilder([MATRIX_INPUT_NAME, *schema.display_names])
    # TreeEnsemble needs an input column even if no tree has a split.
    used_features = np.unique(forest.feature[forest.left >= 0]).tolist() or [0]
    matrix, matrix_features = add_input_nodes(graph, schema, used_features)
    leaf_sums = add_tree_ensemble(graph, forest, matrix, matrix_features, n_outputs)
    margins = graph.add_node("Add", leaf_sums, model.base_margins)
    link = objective.link if labels is None else objective.get_response_link()
    predictions = _add_link_function(graph, link, margins, n_outputs)

    metadata = {"objective": model.params.objective}
    if labels is None:
        _add_matrix_output(graph, "prediction", predictions, np.float64, n_outputs)
    else:
        _add_classifier_outputs(graph, model, labels, margins, predictions)
        metadata["classes"] = json.dumps(labels.tolist())
    _add_matrix_output(graph, "margin", margins, np.float64, n_outputs)
    return graph.serialize_graph(metadata)
