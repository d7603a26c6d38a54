"""Files in QDQ form: a product of two dequantized tensors is a product of integers, scaled afterwards.

This comes before the weights are folded, which would leave a copy of them as floats.
"""

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import replace

from cvdnn_layers.base import Array
from cvdnn_layers.constant import Constant
from cvdnn_layers.ops.casting import DequantizeLinear, Quantizing
from cvdnn_layers.ops.convolution import Convolution, Deconvolution
from cvdnn_layers.ops.matrix import Gemm, MatMul
from cvdnn_layers.ops.quantized import MAX_INT32_TERMS, MAX_INTEGER_TAPS
from cvdnn_layers.substitutes import Dequantized
from cvdnn_onnx.graph import Graph, Node, prune
from cvdnn_onnx.optimize.dequantizing import dequantize_late
from cvdnn_onnx.optimize.fold import fold_constants
from cvdnn_onnx.optimize.requantizing import BYTES, quantize_early, stored_scales


def keep_integers(graph: Graph, folded: MutableMapping[str, Constant]) -> Graph:
    if not any(isinstance(node.layer, Quantizing) for node in graph.nodes):
        return graph
    graph = dequantize_late(fold_constants(graph, folded, but=DequantizeLinear))
    graph = quantize_early(fold_constants(graph, folded, but=DequantizeLinear))  # weights may have been moved too
    nodes = tuple(_on_integers(node, graph) for node in graph.nodes)
    return prune(replace(graph, nodes=nodes), graph.outputs)


def _on_integers(node: Node, graph: Graph) -> Node:
    if type(node.layer) not in (Convolution, Deconvolution, MatMul, Gemm) or len(node.inputs) < 2:
        return node
    x, weights = (graph.makers.get(name) for name in node.inputs[:2])
    if not x or not weights or not _suits(node, x, weights, graph.constants):
        return node
    inputs = *x.inputs, *(*weights.inputs, "")[:3], *node.inputs[2:]
    return Node.of(node.name, Dequantized(node.layer), inputs, node.outputs, parts=(x, weights, node))


def _suits(node: Node, x: Node, weights: Node, constants: Mapping[str, Array]) -> bool:
    """The input needs one scale, and a zero point to tell its type. The weights may have a scale for each output."""
    if type(x.layer) is not DequantizeLinear or type(weights.layer) is not DequantizeLinear:
        return False
    stored = constants.get(weights.inputs[0])
    x_scales = stored_scales(x, constants)
    scales = stored_scales(weights, constants)
    if stored is None or x_scales is None or scales is None or x.inputs[0] in constants:
        return False
    if stored.dtype not in BYTES or stored.ndim < 2 or x_scales.size != 1 or not any(x.inputs[2:]):
        return False
    axis = _output_axis(node, stored, has_one_scale=scales.size == 1)
    if axis is None:
        return False
    terms = stored.shape[-2] if isinstance(node.layer, MatMul) else stored.size // max(stored.shape[axis], 1)
    per_output = weights.params.get("axis", 1) in (axis, axis - stored.ndim) and scales.size == stored.shape[axis]
    return terms <= MAX_INT32_TERMS and (scales.size == 1 or per_output)


def _output_axis(node: Node, weights: Array, has_one_scale: bool) -> int | None:
    """The axis of the weights that counts the outputs. None if the layer has no form on integers."""
    layer = node.layer
    if isinstance(layer, Deconvolution):
        # A depthwise one has no channels to pair, and any other's groups would share their scales.
        groups_suit = layer.group == 1 or has_one_scale and len(weights) > layer.group
        return 1 if groups_suit and math.prod(weights.shape[2:]) <= MAX_INTEGER_TAPS else None
    if isinstance(layer, Gemm):
        is_plain = not layer.transA and layer.alpha == layer.beta == 1 and weights.ndim == 2
        return (0 if layer.transB else 1) if is_plain else None
    return 0 if isinstance(layer, Convolution) else weights.ndim - 1
