"""Telling designed filters from trained ones.

Winograd's transforms turn an exact 0 into 1e-7 of its neighbours. No trained layer minds, but a mask, a box filter
or a dilation is often followed by a comparison or a division, which makes that a wrong answer. Sixteen
bits would do it more harm still, so only weights that are stored and trained are `roundable`.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.matrix import Gemm, MatMul
from cvdnn_onnx.graph import Graph, Node

SAMPLES = 1024
MAX_DESIGNED_SIZES = 32  # distinct magnitudes; even weights that were stored in 8 bits have more


def looks_trained(weights: Array) -> bool:
    """Trained weights are dense, of both signs and of many sizes, and no filter repeats one value."""
    if weights.dtype.kind not in "fV" or weights.size <= MAX_DESIGNED_SIZES:
        return False
    # Steps of the golden ratio keep in time with no period of the tensor.
    sample = weights.ravel()[(np.arange(SAMPLES) * 0.6180339887 % 1 * weights.size).astype(np.intp)].astype(np.float32)
    negative, positive = np.count_nonzero(sample < 0), np.count_nonzero(sample > 0)
    if min(negative, positive) < SAMPLES // 32 or len(set(np.abs(sample).tolist())) <= MAX_DESIGNED_SIZES:
        return False
    if weights.ndim < 3 or weights[0, 0].size < 3:
        return True
    # A mask may ride along as one more channel, on either side.
    firsts = (own.reshape(len(own), -1) for own in (weights[:, :2], weights[:2].swapaxes(0, 1)))
    return not any(((own == own[:, :1]).all(1) & (np.abs(own[:, 0]) > 1e-6)).any() for own in firsts)


def mark_designed(graph: Graph) -> Graph:
    """Ask for a plain sum wherever the weights were not trained, nor computed from some that were."""
    makers = {name: node for node in graph.nodes for name in node.outputs if name}

    def is_trained(weights: str) -> bool:
        sources, seen = [weights], {weights}
        for name in sources:
            if name in graph.constants and looks_trained(graph.constants[name]):
                return True
            if (maker := makers.get(name)) and not maker.layer.shape_only:
                sources += [own for own in maker.inputs if own not in seen]
                seen.update(maker.inputs)
        return False

    return replace(graph, nodes=tuple(_marked(node, graph, is_trained) for node in graph.nodes))


def _marked(node: Node, graph: Graph, is_trained: Callable[[str], bool]) -> Node:
    if not isinstance(node.layer, Convolution | MatMul | Gemm) or len(node.inputs) < 2:
        return node
    stored = graph.constants.get(weights := node.inputs[1])
    roundable = stored is not None and looks_trained(stored)
    exact = not roundable and isinstance(node.layer, Convolution) and not is_trained(weights)
    layer = copy.copy(node.layer)
    layer.exact, layer.roundable, layer.signature = exact, roundable, (node.layer.signature, exact, roundable)
    return replace(node, layer=layer, parts=tuple(_marked(part, graph, is_trained) for part in node.parts))
