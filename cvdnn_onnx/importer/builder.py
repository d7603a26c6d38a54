"""The walk over a model's nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx

import cvdnn_layers.ops  # noqa: F401  (registers the layers)
from cvdnn_layers.base import FAULTS, Layer, create, error
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.importer.loading import Model
from cvdnn_onnx.importer.registry import OnnxNode, find


def import_graph(
    model: Model, lenient: bool = False, custom: Mapping[str, Callable[[OnnxNode], Layer]] | None = None
) -> Graph:
    """With `lenient`, a node that cannot run is kept, with its `problem`.

    `custom` builds the layers for the ops that it names.
    """
    graph = model.proto.graph
    opset = next(entry.version for entry in model.proto.opset_import if entry.domain in ("", "ai.onnx"))
    constants = {tensor.name: model.array(tensor) for tensor in graph.initializer}
    inputs = {value.name: _declared(value) for value in graph.input if value.name not in constants}
    nodes = []
    for index, proto in enumerate(graph.node):
        attributes = {a.name: _attribute(a) for a in proto.attribute}
        name = proto.name or f"{proto.op_type}_{index}"
        node = OnnxNode(
            name, proto.op_type, opset, attributes, list(proto.input), list(proto.output), constants, inputs
        )
        params, layer, problem = dict(attributes), None, ""
        try:
            if custom and proto.op_type in custom:
                layer = custom[proto.op_type](node)
                params = layer.params
            elif convert := find(proto.op_type, opset):
                params = convert(node)
                layer = create(node.type, params)
            else:
                raise error("unsupported op")
        except FAULTS as fault:
            problem = str(fault)
        nodes.append(Node(name, node.type, params, tuple(node.inputs), tuple(node.outputs), layer, problem))
    if not lenient and (problems := [f"{node.label}: {node.problem}" for node in nodes if node.problem]):
        raise error("\n".join(problems))
    return Graph(tuple(nodes), inputs, tuple(value.name for value in graph.output), constants)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value


def _declared(value: onnx.ValueInfoProto) -> Declared:
    kind = value.type.tensor_type
    shape = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in kind.shape.dim)
    return Declared(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), shape if kind.HasField("shape") else None)
