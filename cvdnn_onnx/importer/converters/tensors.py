"""The shape, indexing, pooling, resizing, normalization and matrix ops whose ONNX form is not their layer's."""

from __future__ import annotations

import numpy as np

from cvdnn_layers.base import Params, error
from cvdnn_layers.geometry import Geometry
from cvdnn_onnx.importer.converters.convolution import spatial_rank, window_params
from cvdnn_onnx.importer.registry import OnnxNode, as_written, converter

# Attributes that later opsets made operands, in the operands' order.
_BECAME_OPERANDS = {
    "Reshape": ("shape",),
    "Squeeze": ("axes",),
    "Unsqueeze": ("axes",),
    "Split": ("split",),
    "Slice": ("starts", "ends", "axes"),
    "Pad": ("pads", "value"),
}


def _without(node: OnnxNode, *obsolete: str) -> Params:
    """The attributes as parameters, less those that have no bearing on the result."""
    return {name: value for name, value in as_written(node).items() if name not in obsolete}


@converter("Reshape", "Squeeze", "Unsqueeze", "Slice", "Pad")
def with_operands(node: OnnxNode) -> Params:
    if "paddings" in node.attributes:
        node.attributes["pads"] = node.take("paddings")
    for index, name in enumerate(_BECAME_OPERANDS[node.type], 1):
        if (value := node.take(name)) is not None:
            node.add_input(index, np.array(value, np.float32 if name == "value" else np.int64))
    if node.type == "Reshape" and not node.operand(1):
        raise error("it has 1 input, but needs a shape too")
    return as_written(node)


@converter("Split")
def split(node: OnnxNode) -> Params:
    if (count := node.take("num_outputs", len(node.outputs))) != len(node.outputs):
        raise error(f"num_outputs is {count}, but the node has {len(node.outputs)} outputs")
    return with_operands(node) | {"num_outputs": count}


@converter("Concat")
def concat(node: OnnxNode) -> Params:
    return {"axis": node.take("axis", 1)}


@converter("Scatter")
def scatter(node: OnnxNode) -> Params:
    node.type = "ScatterElements"
    return as_written(node)


@converter("MaxPool", "AveragePool", "LpPool", "MaxUnpool")
def pool(node: OnnxNode) -> Params:
    if node.attributes.get("auto_pad", "").startswith("SAME"):
        node.take("pads")  # some exporters add the pads that it came to at their own input size
    rank, params = spatial_rank(node), window_params(node) | as_written(node)
    if rank:
        Geometry.from_params(params, rank)
    return params | ({"indices": True} if node.type == "MaxPool" and any(node.outputs[1:]) else {})


@converter("Upsample", "Resize")
def resize(node: OnnxNode) -> Params:
    if node.type == "Resize" and node.opset >= 11:
        return as_written(node)
    scales = node.take("scales")
    rounding = "floor" if node.type == "Upsample" else "opset_10"
    if "width_scale" in node.attributes:
        scales = 1, 1, node.take("height_scale"), node.take("width_scale")
    node.type, node.inputs = "Resize", [node.inputs[0], "", *node.inputs[1:]]
    if scales is not None:
        node.add_input(2, np.array(scales, np.float32))
    mode = node.take("mode", "nearest").lower().replace("bilinear", "linear")
    return {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}


@converter("BatchNormalization")
def batch_normalization(node: OnnxNode) -> Params:
    """Before opset 14, only asking for the statistics tells that a node trains."""
    training = {"training_mode": 1} if node.opset < 14 and not node.take("is_test") and any(node.outputs[1:]) else {}
    return _without(node, "spatial") | training


@converter("GroupNormalization", "Gemm", "LSTM", "GRU", "RNN")
def without_obsolete(node: OnnxNode) -> Params:
    return _without(node, "broadcast", "output_sequence", "stash_type")


@converter("LayerNormalization")
def layer_normalization(node: OnnxNode) -> Params:
    return _without(node, "stash_type") | ({"statistics": True} if any(node.outputs[1:]) else {})


@converter("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OnnxNode) -> Params:
    old = node.opset < 13
    return {"axis": node.take("axis", 1 if old else -1), "flatten": old}


@converter("GridSample")
def grid_sample(node: OnnxNode) -> Params:
    return {"mode": node.take("mode", "linear").removeprefix("bi")} | as_written(node)


@converter("RoiAlign")
def roi_align(node: OnnxNode) -> Params:
    return ({"coordinate_transformation_mode": "output_half_pixel"} if node.opset < 16 else {}) | as_written(node)


@converter("DFT")
def dft(node: OnnxNode) -> Params:
    return ({"axis": 1} if node.opset < 20 else {}) | as_written(node)
