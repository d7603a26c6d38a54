"""The ops that make, draw or rank values."""

from __future__ import annotations

from cvdnn_layers.base import Params, error
from cvdnn_onnx.importer.converters.elementwise import with_type_names
from cvdnn_onnx.importer.registry import OnnxNode, as_written, converter


@converter("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Params:
    if (value := node.take("value")) is None:
        return {}
    if value.size != 1 or value.dtype.kind == "O":
        raise error(f"value is a {value.dtype} tensor of shape {value.shape}, but must be a single number")
    return {"value": value.item(), "dtype": value.dtype.name}


@converter("Range")
def range_(node: OnnxNode) -> Params:
    node.take("stash_type")  # the least precision to count in, and we count in doubles
    return {}


@converter("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial")
@converter("EyeLike", "MelWeightMatrix")
def typed(node: OnnxNode) -> Params:
    return with_type_names(node, "dtype", "output_datatype")


@converter("Dropout")
def dropout(node: OnnxNode) -> Params:
    node.take("is_test"), node.take("ratio")  # before opset 12, runtimes take every Dropout for inference
    params, training = as_written(node), node.constant(2)
    if node.operand(2) and (training is None or training.any()):
        params["trainable"] = True
    if node.opset < 10 and len(node.outputs) > 1:
        params["mask_like_input"] = True
    return params


@converter("TopK")
def top_k(node: OnnxNode) -> Params:
    if node.opset < 10:
        node.add_input(1, [node.take("k")])
    return as_written(node)
