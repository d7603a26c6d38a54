"""Files in QDQ form: a product of two dequantized tensors is a product of integers, scaled afterwards.

This comes before the weights are folded, which would leave a copy of them as floats.
"""

import copy
import math
from collections import Counter
from collections.abc import Mapping, MutableMapping
from dataclasses import replace

import numpy as np

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.ops.casting import DequantizeLinear, QuantizeLinear, Quantizing
from cvdnn_layers.ops.convolution import Convolution, Deconvolution
from cvdnn_layers.ops.matrix import Gemm, MatMul
from cvdnn_layers.ops.movement import Concat
from cvdnn_layers.ops.quantized import MAX_INT32_TERMS, MAX_INTEGER_TAPS, Dequantized, QLinearConv
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize.fold import fold_constants, prune

BYTES = np.dtype(np.int8), np.dtype(np.uint8)


def keep_integers(graph: Graph, folded: MutableMapping[str, Array]) -> Graph:
    if not any(isinstance(node.layer, Quantizing | QLinearConv) for node in graph.nodes):
        return graph
    graph = _quantize_before_concat(fold_constants(graph, folded, but=DequantizeLinear))
    makers = {node.outputs[0]: node for node in graph.nodes if type(node.layer) is DequantizeLinear}

    def rewritten(node: Node) -> Node:
        if type(node.layer) not in (Convolution, Deconvolution, MatMul, Gemm) or len(node.inputs) < 2:
            return node
        x, weights = (makers.get(name) for name in node.inputs[:2])
        if not x or not weights or not _suits(node, x, weights, graph.constants):
            return node
        inputs = *x.inputs, *(*weights.inputs, "")[:3], *node.inputs[2:]
        return Node.of(node.name, Dequantized(node.layer), inputs, node.outputs, parts=(x, weights, node))

    nodes = tuple(_marked(rewritten(node), graph.constants) for node in graph.nodes)
    return prune(replace(graph, nodes=nodes), graph.outputs)


def _marked(node: Node, constants: Mapping[str, Array]) -> Node:
    """A convolution of bytes is `rectified` with zero points such as 0 for uint8 input and 0 for int8 weights."""
    product = node.layer.product if isinstance(node.layer, Dequantized) else node.layer
    if not isinstance(product, Convolution | QLinearConv) or len(node.inputs) < 6:
        return node
    for name, above_lowest in (node.inputs[2], 0), (node.inputs[5], 128):
        zeros = constants.get(name)
        if zeros is None or zeros.dtype not in BYTES or (zeros != np.iinfo(zeros.dtype).min + above_lowest).any():
            return node
    layer = copy.copy(node.layer)
    layer.rectified, layer.signature = True, (layer.signature, "rectified")
    return replace(node, layer=layer)


def _quantize_before_concat(graph: Graph) -> Graph:
    """Each piece is then quantized by the layer that makes it, and is written once, as bytes."""
    concats = {node.outputs[0]: node for node in graph.nodes if type(node.layer) is Concat}
    readers = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    names = graph.names()

    def rewritten(node: Node) -> list[Node]:
        if type(node.layer) is not QuantizeLinear or not (concat := concats.get(node.inputs[0])):
            return [node]
        if readers[node.inputs[0]] > 1 or (scales := _scales(node, graph.constants)) is None or scales.size > 1:
            return [node]
        pieces = [
            replace(node, inputs=(name, *node.inputs[1:]), outputs=(names.fresh(node.outputs[0]),))
            for name in concat.inputs
        ]
        return [*pieces, replace(concat, inputs=tuple(piece.outputs[0] for piece in pieces), outputs=node.outputs)]

    return replace(graph, nodes=tuple(own for node in graph.nodes for own in rewritten(node)))


def _scales(node: Node, constants: Mapping[str, Array]) -> Array | None:
    """Those of a plain QuantizeLinear, or DequantizeLinear to float32, if they and any zero points are stored."""
    scales, *zeros = (constants.get(name) for name in filter(None, node.inputs[1:]))
    if scales is None or scales.dtype != FLOAT32 or scales.ndim > 1 or node.params.get("block_size"):
        return None
    fitting = all(own is not None and own.dtype in BYTES and own.ndim < 2 and own.size == scales.size for own in zeros)
    return scales if fitting and node.params.get("output_dtype") in (None, "float32") else None


def _suits(node: Node, x: Node, weights: Node, constants: Mapping[str, Array]) -> bool:
    """The input needs one scale, and a zero point to tell its type. The weights may have a scale for each output."""
    stored, x_scales, scales = constants.get(weights.inputs[0]), _scales(x, constants), _scales(weights, constants)
    if stored is None or x_scales is None or scales is None or x.inputs[0] in constants:
        return False
    if stored.dtype not in BYTES or stored.ndim < 2 or x_scales.size != 1 or not any(x.inputs[2:]):
        return False
    layer, groups = node.layer, node.params.get("group", 1)
    if isinstance(layer, Convolution):
        axis, channels = (1, len(stored) // max(groups, 1)) if layer.transposed else (0, stored.shape[1])
        terms = channels * (taps := math.prod(stored.shape[2:]))
        # A depthwise layer has no channels to pair. A grouped deconvolution's groups share their scales.
        if taps > MAX_INTEGER_TAPS or groups != 1 and (channels < 2 or layer.transposed and scales.size > 1):
            return False
    elif isinstance(layer, Gemm):
        if layer.transA or layer.alpha != 1 or layer.beta != 1 or stored.ndim != 2:
            return False
        axis, terms = int(not layer.transB), stored.shape[bool(layer.transB)]
    else:
        axis, terms = stored.ndim - 1, stored.shape[-2]
    per_output = weights.params.get("axis", 1) in (axis, axis - stored.ndim) and scales.size == stored.shape[axis]
    return terms <= MAX_INT32_TERMS and (scales.size == 1 or per_output)
