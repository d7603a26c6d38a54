"""Files in QDQ form: a product of two dequantised tensors is a product of integers, scaled afterwards.

This comes before the weights are folded, which would leave a copy of them as floats.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import replace

import numpy as np

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.ops.casting import DequantizeLinear
from cvdnn_layers.ops.convolution import Convolution, Deconvolution
from cvdnn_layers.ops.matrix import Gemm, MatMul
from cvdnn_layers.ops.quantized import MAX_INT32_TERMS, MAX_INTEGER_TAPS, Dequantized
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize.fold import fold_constants, prune

BYTES = np.dtype(np.int8), np.dtype(np.uint8)


def keep_integers(graph: Graph, folded: MutableMapping[str, Array]) -> Graph:
    if not any(type(node.layer) is DequantizeLinear for node in graph.nodes):
        return graph
    graph = fold_constants(graph, folded, but=DequantizeLinear)
    makers = {node.outputs[0]: node for node in graph.nodes if type(node.layer) is DequantizeLinear}

    def rewritten(node: Node) -> Node:
        if type(node.layer) not in (Convolution, Deconvolution, MatMul, Gemm) or len(node.inputs) < 2:
            return node
        x, weights = (makers.get(name) for name in node.inputs[:2])
        if not x or not weights or not _suits(node, x, weights, graph.constants):
            return node
        inputs = *x.inputs, *(*weights.inputs, "")[:3], *node.inputs[2:]
        return Node.of(node.name, Dequantized(node.layer), inputs, node.outputs, parts=(x, weights, node))

    return prune(replace(graph, nodes=tuple(map(rewritten, graph.nodes))), graph.outputs)


def _scales(node: Node, constants: Mapping[str, Array]) -> Array | None:
    """Those of a plain DequantizeLinear to float32, if they and any zero points are stored."""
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
