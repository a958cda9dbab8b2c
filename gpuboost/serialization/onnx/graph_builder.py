"""Incremental construction of an ONNX graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuboost._version import __version__

try:
    from onnx import AttributeProto, helper, numpy_helper
except ImportError as error:
    raise ImportError('format="onnx" needs the onnx package: pip install onnx') from error

ONNX_ML_DOMAIN = "ai.onnx.ml"
ROW_DIMENSION_NAME = "rows"
# The earliest versions that support tree ensembles in float64.
_OPSET_VERSIONS = {"": 21, ONNX_ML_DOMAIN: 5}
_IR_VERSION = 10


def get_onnx_tensor_type(dtype: Any) -> int:
    """Return the ONNX element type of a NumPy dtype. Strings have the dtype ``object``."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_attribute(name: str, value: Any) -> Any:
    """Return a node attribute. An array becomes a tensor, and a list must contain integers."""
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if isinstance(value, list):  # `helper.make_attribute` would inspect the type of every item
        return AttributeProto(name=name, type=AttributeProto.INTS, ints=value)
    return helper.make_attribute(name, value)


def _make_value_info(name: str, dtype: Any, row_shape: tuple[int, ...]) -> Any:
    shape = [ROW_DIMENSION_NAME, *row_shape]
    return helper.make_tensor_value_info(name, get_onnx_tensor_type(dtype), shape)


class OnnxGraphBuilder:
    """An ONNX graph under construction. Tensors are referred to by name.

    Only graph inputs may use ``reserved_names``. Other tensors are numbered in order of creation,
    so the order of the calls determines the serialized bytes.
    """

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self._used_names = set(reserved_names)
        self._model = helper.make_model(
            helper.make_graph([], "gpuboost", [], []),
            opset_imports=[
                helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSIONS.items()
            ],
            ir_version=_IR_VERSION,
            producer_name="gpuboost",
            producer_version=__version__,
        )
        self._graph = self._model.graph

    def _allocate_name(self, preferred_name: str = "") -> str:
        """Return an unused tensor name. Underscores are appended to resolve a collision."""
        name = preferred_name or f"_{len(self._used_names)}"
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def add_input(self, name: str, dtype: Any, *row_shape: int) -> str:
        """Declare a graph input of shape (n_rows, *row_shape) and return ``name``."""
        self._graph.input.append(_make_value_info(name, dtype, row_shape))
        return name

    def add_output(self, name: str, tensor: str, dtype: Any, *row_shape: int) -> None:
        """Declare ``tensor``, of shape (n_rows, *row_shape), as the graph output ``name``."""
        name = self._allocate_name(name)
        self._graph.node.append(helper.make_node("Identity", [tensor], [name]))
        self._graph.output.append(_make_value_info(name, dtype, row_shape))

    def _add_constant(self, value: Any) -> str:
        name = self._allocate_name()
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_node(
        self, operator: str, *inputs: Any, domain: str = "", n_outputs: int = 1, **attributes: Any
    ) -> str:
        """Add a node and return the name of its first output.

        A string in ``inputs`` is a tensor name. Any other value is added as a constant.
        """
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        output_names = [self._allocate_name() for _ in range(n_outputs)]
        node = self._graph.node.add(
            op_type=operator, domain=domain, input=input_names, output=output_names
        )
        node.attribute.extend(_make_attribute(name, value) for name, value in attributes.items())
        return output_names[0]

    def serialize_graph(self, metadata: dict[str, str]) -> bytes:
        """Return the serialized ``ModelProto``, with ``metadata`` as its ``metadata_props``."""
        helper.set_model_props(self._model, metadata)
        return self._model.SerializeToString()
