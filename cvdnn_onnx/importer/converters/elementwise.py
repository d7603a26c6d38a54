"""The old forms of the elementwise ops, and the ops that name a type."""

from __future__ import annotations

import numpy as np

from cvdnn_layers.base import Params, error
from cvdnn_onnx.importer.protos import numpy_type, pb
from cvdnn_onnx.importer.registry import OnnxNode, as_written, converter


@converter("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
def binary(node: OnnxNode) -> Params:
    """Before opset 7, `broadcast` switched broadcasting on, and `axis` placed the second operand."""
    broadcast, axis = node.take("broadcast"), node.take("axis")
    return {"axis": axis} if broadcast and axis is not None else {}


@converter("PRelu")
def prelu(node: OnnxNode) -> Params:
    return {"axis": 1} if node.opset < 7 else {}  # a vector of slopes used to mean one per channel


@converter("Selu")
def selu(node: OnnxNode) -> Params:
    return ({"alpha": 1.6732, "gamma": 1.0507} if node.opset < 6 else {}) | as_written(node)


def with_type_names(node: OnnxNode, *attributes: str) -> Params:
    """The attributes, with these type codes as NumPy's names. The code 0 stands for the default."""
    codes = {name: node.take(name) for name in attributes}
    return {name: numpy_type(code).name for name, code in codes.items() if code} | as_written(node)


@converter("Cast", "CastLike", "BitCast", "QuantizeLinear", "DequantizeLinear", "DequantizePacked")
def retyping(node: OnnxNode) -> Params:
    node.take("saturate"), node.take("round_mode")  # they apply to 8-bit floats alone, which are refused as results
    if isinstance(name := node.attributes.get("to"), str):  # before opset 6
        node.attributes["to"] = pb.TensorProto.DataType.Value(name.upper())
    if node.attributes.get("to") == 0:
        raise error("to is 0, which is no tensor type")
    if node.type == "CastLike" and (dtype := node.dtype(1)) is not None:
        node.add_input(1, np.zeros((), dtype))  # so that the cast of a constant folds
    return with_type_names(node, "to", "output_dtype", "precision")
