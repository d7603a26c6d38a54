"""Telling each product what only the graph shows of its operands, so that a back end can choose how to run it."""

from dataclasses import replace

import numpy as np

from cvdnn_layers.base import Layer, OperandFacts
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.matrix import Gemm, MatMul
from cvdnn_layers.ops.quantized import IntegerProduct, Requantizing
from cvdnn_layers.substitutes import BiasedProduct, Dequantized
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize.filters import looks_trained

_FLOAT_PRODUCTS = Convolution, MatMul, Gemm
# The positions of the input's zero point, the weights, and their zero points.
_ZERO_POINT_PLACES = {
    IntegerProduct: (2, 1, 3),
    Requantizing: (2, 3, 5),
    BiasedProduct: (3, 2, 4),
    Dequantized: (2, 3, 5),
}
_INTEGER_PRODUCTS = tuple(_ZERO_POINT_PLACES)


def note_facts(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(_informed(node, graph) for node in graph.nodes))


def _informed(node: Node, graph: Graph) -> Node:
    if not isinstance(node.layer, _FLOAT_PRODUCTS + _INTEGER_PRODUCTS) or len(node.inputs) < 2:
        return node
    stored = frozenset(position for position, name in enumerate(node.inputs) if name in graph.constants)
    if isinstance(node.layer, _INTEGER_PRODUCTS):
        facts = _integer_facts(node, graph, stored)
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


def _integer_facts(node: Node, graph: Graph, stored: frozenset[int]) -> OperandFacts:
    positions = next(places for kind, places in _ZERO_POINT_PLACES.items() if isinstance(node.layer, kind))
    x_zero, weights, weight_zeros = ((*node.inputs, "", "")[position] for position in positions)

    def lies_above_lowest(name: str, distance: int) -> bool:
        zeros = graph.constants.get(name)
        if zeros is None or zeros.dtype not in (np.int8, np.uint8):
            return False
        return bool((zeros == np.iinfo(zeros.dtype).min + distance).all())

    is_signed = weights in graph.constants and graph.constants[weights].dtype == np.int8
    is_centred = lies_above_lowest(weight_zeros, 128) if weight_zeros else is_signed
    # A MatMul's image may be either factor.
    convolves = isinstance(_float_product(node.layer), Convolution)
    is_neutral = convolves and is_centred and lies_above_lowest(x_zero, 0)
    return OperandFacts(stored, centred_weights=is_centred, neutral_zero_points=is_neutral)


def _float_product(layer: Layer) -> Layer:
    integer = layer.integer if isinstance(layer, Requantizing | BiasedProduct) else layer
    assert isinstance(integer, IntegerProduct | Dequantized)
    return integer.product
