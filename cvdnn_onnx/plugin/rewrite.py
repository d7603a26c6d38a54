"""Swapping each ConvTranspose for a custom op.

Taking over OpenCV's own layer type cannot work: 4.x tells it neither SAME's side nor every output_shape, and
5.x does not allow it.
"""

import copy
import warnings
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from cvdnn_layers.base import Array, error
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.importer import import_graph
from cvdnn_onnx.importer.loading import Model
from cvdnn_onnx.importer.wiring import drop_unread, subgraphs
from cvdnn_onnx.optimize.fold import fold_constants
from cvdnn_onnx.plugin.layer import LAYER_TYPE, PluginDeconvolution

# For each tensor that needs no input: the initializers and nodes that make it, by name and in order.
Recipes = Mapping[str, Mapping[str, TensorProto | NodeProto]]
Opsets = Iterable[onnx.OperatorSetIdProto]


def replace_deconvolutions(model: Model, opencv5: bool) -> tuple[onnx.ModelProto, list[PluginDeconvolution]]:
    """A self-contained copy of the model, and the layers that its custom ops stand for."""
    proto = model.inlined()
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    made = _rewrite(proto.graph, {}, proto.opset_import, opencv5)
    drop_unread(proto.graph)  # lest OpenCV keep a second copy of our weights
    for output in () if opencv5 else proto.graph.output:  # 4.x asserts that each has a type and a shape, of any kind
        output.type.tensor_type.elem_type = output.type.tensor_type.elem_type or TensorProto.FLOAT
        output.type.tensor_type.shape.SetInParent()
    return proto, made


def _rewrite(graph: GraphProto, outer: Recipes, opsets: Opsets, opencv5: bool) -> list[PluginDeconvolution]:
    recipes = {**outer, **{tensor.name: {tensor.name: tensor} for tensor in graph.initializer}}
    nodes = []
    made = []
    for node in graph.node:
        for subgraph in subgraphs(node):
            made += _rewrite(subgraph, recipes, opsets, opencv5)
        ours = node.op_type == "ConvTranspose" and node.domain in ("", "ai.onnx") and node.input and node.output
        if ours and all(name in recipes for name in node.input[1:] if name):
            made.append(_build(node, recipes, opsets))
            nodes += _custom_nodes(node, made[-1], graph, opencv5)
            continue
        if ours:
            _leave_to_opencv(node)
        elif all(name in recipes for name in node.input if name) and not subgraphs(node):
            recipe = _merged(node.input, recipes) | dict.fromkeys(node.output[:1], node)
            recipes.update((name, recipe) for name in node.output)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    return made


def _leave_to_opencv(node: NodeProto) -> None:
    """OpenCV 5 reads a ConvTranspose right, except that it may cut an output_shape's odd pixel from the wrong side."""
    label = f"node {node.name or node.output[0]!r} (Deconvolution)"
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    cuts_alike = attributes.get("auto_pad") == b"SAME_UPPER" and not any(attributes.get("output_padding", ()))
    if attributes.get("output_shape") and not cuts_alike:
        raise error(
            f"{label} has no stored weights, so OpenCV would run it, and may shift the result of an output_shape: "
            "give it pads in place of that, as `cvdnn-onnx fix` does, or use cvdnn_onnx.readNetFromONNX"
        )
    warnings.warn(f"{label} has no stored weights, so OpenCV runs it", stacklevel=6)


def _merged(names: Iterable[str], recipes: Recipes) -> dict[str, TensorProto | NodeProto]:
    return {key: part for name in names if name for key, part in recipes[name].items()}


def _build(node: NodeProto, recipes: Recipes, opsets: Opsets) -> PluginDeconvolution:
    """Compute the node's weights, and import it alone."""

    def imported(parts: Collection[object], inputs: list[onnx.ValueInfoProto], outputs: Iterable[str]) -> Graph:
        nodes = [p for p in parts if isinstance(p, NodeProto)]
        tensors = [p for p in parts if isinstance(p, TensorProto)]
        graph = helper.make_graph(nodes, "part", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], tensors)
        return import_graph(Model(helper.make_model(graph, opset_imports=opsets), None))

    names = dict.fromkeys(filter(None, node.input[1:]))
    stored = fold_constants(imported(_merged(names, recipes).values(), [], names), {}).constants
    if not names or names.keys() - stored.keys():
        raise error(f"node {node.name or node.output[0]!r} (Deconvolution): its weights are missing or not constant")
    tensors = [numpy_helper.from_array(stored[name], name) for name in names]
    alone = copy.deepcopy(node)
    alone.input[0] = f"{node.output[0]}/input"
    x = helper.make_tensor_value_info(alone.input[0], tensors[0].data_type, None)
    return PluginDeconvolution(imported([alone, *tensors], [x], node.output))


def _custom_nodes(node: NodeProto, layer: PluginDeconvolution, graph: GraphProto, opencv5: bool) -> list[NodeProto]:
    x = node.input[0]
    y = node.output[0]
    nodes = []

    def stored(name: str, value: Array) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"{y}/cvdnn/{name}"))
        return graph.initializer[-1].name

    def op(op_type: str, *inputs: str) -> str:
        name = f"{y}/cvdnn/{op_type}"
        nodes.append(helper.make_node(op_type, inputs, [name], name))
        return name

    inputs = [x]
    outputs = [y]
    if opencv5:  # it gives a Python layer one output per input, each shaped like the first input
        sizes = op("Add", op("Mul", op("Shape", x), stored("scale", layer.scale)), stored("offset", layer.offset))
        inputs.insert(0, op("ConstantOfShape", op("Max", sizes, stored("least", np.ones_like(layer.scale)))))
        zero = np.zeros(1, np.promote_types(layer.dtype, np.float32))  # its type becomes the outputs'
        nodes[-1].attribute.append(helper.make_attribute("value", numpy_helper.from_array(zero)))
        outputs.append(f"{y}/cvdnn/unused")
    return [*nodes, helper.make_node(LAYER_TYPE, inputs, outputs, node.name or None, key=layer.key)]
