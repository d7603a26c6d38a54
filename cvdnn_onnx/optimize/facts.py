"""Telling each product what only the graph shows of its operands, so that a back end can choose how to run it."""

from dataclasses import replace

import numpy as np

from cvdnn_layers.base import OperandFacts
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.matrix import Gemm, MatMul
from cvdnn_layers.ops.quantized import IntegerProduct, QLinearConv, Requantizing
from cvdnn_layers.substitutes import BiasedProduct, Dequantized
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize.filters import looks_trained

_FLOAT_PRODUCTS = Convolution, MatMul, Gemm
_INTEGER_PRODUCTS = IntegerProduct, Requantizing, BiasedProduct, Dequantized


def note_facts(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(_informed(node, graph) for node in graph.nodes))


def _informed(node: Node, graph: Graph) -> Node:
    if not isinstance(node.layer, _FLOAT_PRODUCTS + _INTEGER_PRODUCTS) or len(node.inputs) < 2:
        return node
    stored = frozenset(position for position, name in enumerate(node.inputs) if name in graph.constants)
    if isinstance(node.layer, _INTEGER_PRODUCTS):
        facts = OperandFacts(stored, neutral_zero_points=_has_neutral_zero_points(node, graph))
        return replace(node, layer=node.layer.knowing(facts))
    weights = node.inputs[1]
    trained = weights in graph.constants and looks_trained(graph.constants[weights])
    designed = not trained and isinstance(node.layer, Convolution) and not _comes_from_trained(weights, graph)
    facts = OperandFacts(stored, trained_weights=trained, designed_weights=designed)
    parts = tuple(_informed(part, graph) for part in node.parts)
    return replace(node, layer=node.layer.knowing(facts), parts=parts)


def _comes_from_trained(weights: str, graph: Graph) -> bool:
    """Whether they are computed from a constant that looks trained, as a modulated convolution's are."""
    waiting = [weights]
    seen = {weights}
    while waiting:
        name = waiting.pop()
        if name in graph.constants and looks_trained(graph.constants[name]):
            return True
        maker = graph.makers.get(name)
        if maker and not maker.layer.shape_only:
            waiting += set(maker.inputs) - seen
            seen.update(maker.inputs)
    return False


def _has_neutral_zero_points(node: Node, graph: Graph) -> bool:
    """Whether it is a convolution with such as 0 for uint8 input and 0 for int8 weights."""
    product = node.layer.product if isinstance(node.layer, Dequantized) else node.layer
    if not isinstance(product, Convolution | QLinearConv) or len(node.inputs) < 6:
        return False

    def lies_above_lowest(name: str, distance: int) -> bool:
        zeros = graph.constants.get(name)
        if zeros is None or zeros.dtype not in (np.int8, np.uint8):
            return False
        return bool((zeros == np.iinfo(zeros.dtype).min + distance).all())

    return lies_above_lowest(node.inputs[2], 0) and lies_above_lowest(node.inputs[5], 128)
