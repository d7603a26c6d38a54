"""The ops that make an empty container."""

from __future__ import annotations

from cvdnn_layers.base import Params
from cvdnn_onnx.importer.converters.elementwise import with_type_names
from cvdnn_onnx.importer.registry import OnnxNode, converter


@converter("SequenceEmpty", "Optional")
def empty(node: OnnxNode) -> Params:
    node.take("type")  # of the element that is not there
    return with_type_names(node, "dtype")
