"""Faster forms for what exporters spell out.

A rule looks back from a node and offers a replacement. The nodes that it stands for stay on as its
`parts`, which run if the back end declines the offer or finds fault with its operands. So a rewrite
never changes what is refused, and needs no reference of its own.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from typing import cast

import numpy as np

from cvdnn_layers.base import FLOAT32, LAYERS, Array, Layer, create, error
from cvdnn_layers.fused import SmallComparison, SmallPower, Standardize
from cvdnn_layers.geometry import per_side
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.ops.movement import Transpose
from cvdnn_layers.ops.normalization import BatchNormalization
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.quantized import BiasedProduct, IntegerProduct
from cvdnn_layers.ops.reduction import Reduce
from cvdnn_layers.ops.signal import Atan2
from cvdnn_onnx.graph import Graph, Node

Offer = tuple[Layer, Sequence[str | Array]] | None  # a layer and its operands: tensors, or new constants
_NO_MATCH = ("", "")


class _Match:
    """A walk back from one node, which notes the nodes that it passes."""

    def __init__(self, makers: dict[str, Node], constants: dict[str, Array], node: Node) -> None:
        self.makers, self.constants, self.node, self.passed = makers, constants, node, {node}

    def maker(self, tensor: str, op: str) -> Node | None:
        if (node := self.makers.get(tensor)) and node.type == op:
            self.passed.add(node)
            return node
        return None

    def operands(self, tensor: str, op: str) -> tuple[str, ...]:
        node = self.maker(tensor, op)
        return node.inputs if node and not node.params else _NO_MATCH

    def reduction(self, tensor: str, op: str) -> tuple[str, tuple[int, ...]]:
        """What the op reduces to this tensor, and over which axes, if it keeps them."""
        if (node := self.maker(tensor, op)) and (layer := cast(Reduce, node.layer)).keepdims:
            axes = self.constants.get(node.inputs[1], np.empty(0)).ravel().tolist() if node.inputs[1:] else layer.axes
            if axes:
                return node.inputs[0], tuple(axes)
        return "", ()

    def scalar(self, tensor: str) -> float | None:
        value = self.constants.get(tensor)
        return value.item() if value is not None and value.shape == () else None


def _scale(m: _Match) -> Offer:
    stored = [m.constants.get(name, np.empty((0, 0))) for name in m.node.inputs[1:]]
    layer = cast(BatchNormalization, m.node.layer)
    if layer.training_mode or len(m.node.outputs) > 1 or {x.shape for x in stored} != {(stored[0].size,)}:
        return None
    scale, bias, mean, variance = (x.astype(np.float64) for x in stored)
    factor = scale / np.sqrt(variance + layer.epsilon)
    folded = [factor.astype(FLOAT32), (bias - mean * factor).astype(FLOAT32)]
    return (create("Scale", {}), [m.node.inputs[0], *folded]) if np.isfinite(folded).all() else None


def _power(m: _Match) -> Offer:
    x, exponent = m.operands(m.node.outputs[0], "Pow")
    return (SmallPower({"exponent": value}), [x]) if (value := m.scalar(exponent)) in SmallPower.EXPONENTS else None


def _comparison(m: _Match) -> Offer:
    small = [value for value in map(m.scalar, m.node.inputs) if type(value) is int and abs(value) < 2**24]
    return (SmallComparison({"op": m.node.type}), m.node.inputs) if small and not m.node.params else None


def _cast_like(m: _Match) -> Offer:
    like = m.constants.get(m.node.inputs[1])
    return None if like is None else (create("Cast", {"to": like.dtype.name}), m.node.inputs[:1])


def _biased_product(m: _Match) -> Offer:
    """Dynamic quantization adds the bias in int32, which no formula can."""
    for sums, bias in permutations(m.operands(m.node.inputs[0], "Add"), 2):
        product = m.maker(sums, "ConvInteger") or m.maker(sums, "MatMulInteger")
        if product and m.node.params["to"] == "float32":
            return BiasedProduct(cast(IntegerProduct, product.layer)), [bias, *product.inputs]
    return None


def _padded_convolution(m: _Match) -> Offer:
    pad, layer = m.maker(m.node.inputs[0], "Pad"), cast(Convolution, m.node.layer)
    if not pad or cast(Pad, pad.layer).mode != "constant" or any(pad.inputs[3:]) or "pad_mode" in layer.params:
        return None
    widths, *fill = (m.constants.get(name) for name in pad.inputs[1:3] if name)
    if widths is None or widths.ndim != 1 or widths.size % 2 or any(value is None or value.any() for value in fill):
        return None
    if (sides := widths.reshape(2, -1))[:, :2].any() or (sides < 0).any():
        return None
    geometry = layer.geometry(sides.shape[1] - 2)
    params = layer.params | per_side((sides[:, 2:] + [geometry.begins, geometry.ends]).ravel().tolist())
    return create("Convolution", params), [pad.inputs[0], *m.node.inputs[1:]]


def _standardization(m: _Match) -> Offer:
    centred, root = m.operands(m.node.outputs[0], "Div")
    variance, epsilon = m.operands(m.operands(root, "Sqrt")[0], "Add")
    square, axes = m.reduction(variance, "ReduceMean")
    base, exponent = m.operands(square, "Pow")
    squared = (base == centred and m.scalar(exponent) == 2) or m.operands(square, "Mul") == (centred, centred)
    x, mean = m.operands(centred, "Sub")
    if not axes or not squared or m.scalar(epsilon) is None or m.reduction(mean, "ReduceMean") != (x, axes):
        return None
    return Standardize({"axes": axes, "epsilon": m.scalar(epsilon)}), [x]


def _softmax(m: _Match) -> Offer:
    logarithm = m.node.type == "Sub"
    first, second = m.operands(m.node.outputs[0], m.node.type)
    powers, axes = m.reduction(m.operands(second, "Log")[0] if logarithm else second, "ReduceSum")
    shifted = m.operands(powers, "Exp")[0]
    x, peak = m.operands(shifted, "Sub")
    if len(axes) != 1 or first != (shifted if logarithm else powers) or m.reduction(peak, "ReduceMax") != (x, axes):
        return None
    m.passed.clear()  # no parts: they would round small log-probabilities to zero
    return create("LogSoftmax" if logarithm else "Softmax", {"axis": axes[0]}), [x]


def _atan2(m: _Match) -> Offer:
    """PyTorch's exporters write atan(y / x), and add or subtract pi where x < 0, by whether y > 0."""
    left, turned, angle = m.node.inputs
    y, x = m.operands(m.operands(angle, "Atan")[0], "Div")
    above, *arms = m.operands(turned, "Where")
    tests = (left, "Less", x, 0), (above, "Greater", y, 0)
    turns = (arms[0], "Add", angle, np.pi), (arms[-1], "Sub", angle, np.pi)
    for tensor, op, first, second in tests + turns:
        operand, constant = m.operands(tensor, op)
        if not x or operand != first or (value := m.scalar(constant)) is None or abs(value - second) > 1e-3 * second:
            return None
    m.passed.clear()  # no parts: where y is 0 they give -pi or NaN, and PyTorch gives pi or 0
    return Atan2({}), [y, x]


def _there_and_back(m: _Match) -> Offer:
    """Exporters of channels-last models put a Transpose on both sides of every convolution."""
    tensor, layer, scalars = m.node.inputs[0], create("Identity", {}), list[str]()
    between = m.makers.get(tensor)
    if between and isinstance(between.layer, Elementwise) and None not in map(m.scalar, between.inputs[1:]):
        m.passed.add(between)
        layer, (tensor, *scalars) = between.layer, between.inputs
    first, back = m.maker(tensor, "Transpose"), cast(Transpose, m.node.layer).perm or ()
    source = first and m.makers.get(first.inputs[0])
    if not first or not source or not isinstance(source.layer, Convolution) or source.inputs[1] not in m.constants:
        return None
    rank = m.constants[source.inputs[1]].ndim  # without it, a wrong perm would go unrefused
    if len(there := cast(Transpose, first.layer).perm or ()) != rank or sorted(back) != list(range(rank)):
        return None
    return (layer, [first.inputs[0], *scalars]) if [there[axis] for axis in back] == sorted(back) else None


_RULES: dict[str, Sequence[Callable[[_Match], Offer]]] = {
    "BatchNormalization": [_scale],
    "Cast": [_biased_product],
    "CastLike": [_cast_like],
    "Convolution": [_padded_convolution],
    "Div": [_standardization, _softmax],
    "Pow": [_power],
    "Sub": [_softmax],
    "Transpose": [_there_and_back],
    "Where": [_atan2],
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], [_comparison]),
}


def rewrite(graph: Graph) -> Graph:
    """Only the last node of a match is replaced. The others are left for `prune`, since something may read them."""
    makers = {node.outputs[0]: node for node in graph.nodes if type(node.layer) is LAYERS.get(node.type)}
    order = {node: index for index, node in enumerate(graph.nodes)}
    constants = dict(graph.constants)
    names = graph.names()

    def named(operand: str | Array) -> str:
        if isinstance(operand, str):
            return operand
        name = names.fresh("constant")
        constants[name] = operand
        return name

    def rewritten(node: Node) -> Node:
        for rule in _RULES.get(node.type, ()) if node.outputs[0] in makers else ():
            match = _Match(makers, constants, node)
            with suppress(error), np.errstate(all="ignore"):  # a faulty node is refused later, by name
                if offer := rule(match):
                    parts = tuple(sorted(match.passed, key=order.__getitem__))
                    return Node.of(node.name, offer[0], [named(x) for x in offer[1]], node.outputs, parts=parts)
        return node

    nodes = tuple(map(rewritten, graph.nodes))
    return replace(graph, nodes=nodes, constants=constants)
