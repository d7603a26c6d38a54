"""Faster forms for what exporters spell out.

A rule finds a formula and offers a replacement. The nodes that it stands for stay on as its `parts`, which run if the
back end declines the offer or finds fault with its operands. So a rewrite never changes what is refused, and needs no
reference of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, create, error
from cvdnn_layers.geometry import per_side
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.ops.movement import Transpose
from cvdnn_layers.ops.normalization import BatchNormalization
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.quantized import IntegerProduct
from cvdnn_layers.ops.reduction import Reduce
from cvdnn_layers.substitutes import Atan2, BiasedProduct, SmallComparison, SmallPower, Standardize
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize.patterns import Either, Made, Match, Miss, Number, Pattern, RewriteRule, Wildcard, matches, op


class Offer(NamedTuple):
    layer: Layer
    operands: Sequence[str | Array]  # tensors, or new constants
    parts: Sequence[Node]


def reduced_axes(match: Match, reduction: Pattern) -> tuple[int, ...]:
    """Those of a reduction that lists and keeps them."""
    node = match.node(reduction)
    layer = match.layer(reduction, Reduce)
    axes = _stored(match, node.inputs[1]).ravel().tolist() if any(node.inputs[1:]) else layer.axes
    if not axes or not layer.keepdims:
        raise Miss(f"{node.label} does not list its axes, or does not keep them")
    return tuple(axes)


def _common_axes(match: Match, first: Pattern, second: Pattern) -> tuple[int, ...]:
    axes = reduced_axes(match, first)
    if axes != reduced_axes(match, second):
        raise Miss("its two reductions take other axes")
    return axes


def _stored(match: Match, tensor: str) -> Array:
    if tensor not in match.graph.constants:
        raise Miss(f"{tensor!r} is not stored")
    return match.graph.constants[tensor]


def _standardization() -> RewriteRule[Offer]:
    x = Wildcard()
    epsilon = Number(rank=1)
    mean = op.ReduceMean(x, ...)
    centred = x - mean
    variance = op.ReduceMean(centred**2 | centred * centred, ...)
    deviation = op.Sqrt(variance + epsilon)
    formula = centred / deviation | centred * (1 / deviation | op.Reciprocal(deviation))

    def build(match: Match) -> Offer:
        layer = Standardize({"axes": _common_axes(match, mean, variance), "epsilon": match.number(epsilon)})
        return Offer(layer, [match.tensor(x)], match.nodes)

    return RewriteRule("standardization", formula, build)


def _softmax() -> RewriteRule[Offer]:
    x = Wildcard()
    peak = op.ReduceMax(x, ...)
    shifted = x - peak
    powers = op.Exp(shifted)
    total = op.ReduceSum(powers, ...)
    logarithm = shifted - op.Log(total)

    def build(match: Match) -> Offer:
        axis, *others = _common_axes(match, peak, total)
        if others:
            raise Miss("it is over several axes")
        layer = create("LogSoftmax" if logarithm in match.tensors else "Softmax", {"axis": axis})
        return Offer(layer, [match.tensor(x)], parts=())  # they would round small log-probabilities to zero

    return RewriteRule("softmax", powers / total | logarithm, build)


def _atan2() -> RewriteRule[Offer]:
    """As PyTorch's exporters write it."""
    y, x = Wildcard(), Wildcard()
    angle = op.Atan(y / x)
    turned = op.Where(y > 0, angle + Number(np.pi, 3e-3), angle - Number(np.pi, 3e-3))

    def build(match: Match) -> Offer:
        # No parts: where y is 0 they give -pi or NaN, and PyTorch gives pi or 0.
        return Offer(Atan2({}), [match.tensor(y), match.tensor(x)], parts=())

    return RewriteRule("atan2", op.Where(x < 0, turned, angle), build)


def _scale() -> RewriteRule[Offer]:
    x = Wildcard()
    norm = op.BatchNormalization(x, ...)

    def build(match: Match) -> Offer:
        node = match.node(norm)
        layer = match.layer(norm, BatchNormalization)
        stored = [_stored(match, name) for name in node.inputs[1:]]
        if layer.training_mode or len(node.outputs) > 1:
            raise Miss("it works out statistics of its own")
        if {vector.shape for vector in stored} != {(stored[0].size,)}:
            raise Miss("its statistics are not vectors of one length")
        scale, bias, mean, variance = (vector.astype(np.float64) for vector in stored)
        factor = scale / np.sqrt(variance + layer.epsilon)
        folded = [factor.astype(FLOAT32), (bias - mean * factor).astype(FLOAT32)]
        if not np.isfinite(folded).all():
            raise Miss("its scale or shift would not be finite")
        return Offer(create("Scale", {}), [match.tensor(x), *folded], match.nodes)

    return RewriteRule("scale and shift", norm, build)


def _small_power() -> RewriteRule[Offer]:
    x = Wildcard()
    exponent = Number()

    def build(match: Match) -> Offer:
        if match.number(exponent) not in SmallPower.EXPONENTS:
            raise Miss(f"its exponent is none of {SmallPower.EXPONENTS}")
        return Offer(SmallPower({"exponent": match.number(exponent)}), [match.tensor(x)], match.nodes)

    return RewriteRule("small power", x**exponent, build)


def _small_comparison() -> RewriteRule[Offer]:
    x = Wildcard()
    bound = Number()
    types = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
    comparison = Either(*[Made(name, x, bound) | Made(name, bound, x) for name in types])

    def build(match: Match) -> Offer:
        node = match.node(comparison)
        value = match.number(bound)
        if type(value) is not int or abs(value) >= 2**24 or node.params:
            raise Miss("its bound is no whole number below 2**24")
        return Offer(SmallComparison({"op": node.type}), node.inputs, match.nodes)

    return RewriteRule("small comparison", comparison, build)


def _cast_like() -> RewriteRule[Offer]:
    x, like = Wildcard(), Wildcard()

    def build(match: Match) -> Offer:
        dtype = _stored(match, match.tensor(like)).dtype
        return Offer(create("Cast", {"to": dtype.name}), [match.tensor(x)], match.nodes)

    return RewriteRule("plain cast", op.CastLike(x, like), build)


def _biased_product() -> RewriteRule[Offer]:
    """Dynamic quantization adds the bias in int32, before the cast."""
    bias = Wildcard()
    product = op.ConvInteger(...) | op.MatMulInteger(...)
    cast = op.Cast(product + bias)

    def build(match: Match) -> Offer:
        if match.node(cast).params["to"] != "float32":
            raise Miss("it is not cast to float32")
        layer = BiasedProduct(match.layer(product, IntegerProduct))
        return Offer(layer, [match.tensor(bias), *match.node(product).inputs], match.nodes)

    return RewriteRule("biased product", cast, build)


def _padded_convolution() -> RewriteRule[Offer]:
    x, pads = Wildcard(), Wildcard()
    padded = op.Pad(x, pads, ...)
    convolution = op.Convolution(padded, ...)

    def build(match: Match) -> Offer:
        pad = match.node(padded)
        layer = match.layer(convolution, Convolution)
        fills = [_stored(match, name) for name in pad.inputs[2:3] if name]
        if match.layer(padded, Pad).mode != "constant" or any(fill.any() for fill in fills):
            raise Miss("it is not padded with zeros")
        widths = _stored(match, match.tensor(pads))
        if any(pad.inputs[3:]) or widths.ndim != 1 or widths.size % 2 or "pad_mode" in layer.params:
            raise Miss("its pads are not listed for every axis")
        sides = widths.reshape(2, -1)
        if sides[:, :2].any() or (sides < 0).any():
            raise Miss("its Pad crops, or pads the batch or the channels")
        geometry = layer.geometry(sides.shape[1] - 2)
        params = layer.params | per_side((sides[:, 2:] + [geometry.begins, geometry.ends]).ravel().tolist())
        operands = [match.tensor(x), *match.node(convolution).inputs[1:]]
        return Offer(create("Convolution", params), operands, match.nodes)

    return RewriteRule("padded convolution", convolution, build)


def _there_and_back() -> RewriteRule[Offer]:
    """Exporters of channels-last models put a Transpose on both sides of every convolution."""
    x = Wildcard()
    there = op.Transpose(x)
    activation = Made(Elementwise, there, ...)
    back = op.Transpose(there | activation)

    def build(match: Match) -> Offer:
        graph = match.graph
        source = graph.makers.get(match.tensor(x))
        if not source or not isinstance(source.layer, Convolution):
            raise Miss("no convolution tells the rank")  # without it, a wrong perm would go unrefused
        axes = list(range(_stored(match, source.inputs[1]).ndim))
        first, second = (match.layer(transpose, Transpose).perm or () for transpose in (there, back))
        if len(first) != len(axes) or sorted(second) != axes or [first[axis] for axis in second] != axes:
            raise Miss("its transposes do not undo each other")
        if activation not in match.tensors:
            return Offer(create("Identity", {}), [match.tensor(x)], match.nodes)
        node = match.node(activation)
        if not all(any(matches(Number(), name, graph)) for name in node.inputs[1:]):
            raise Miss(f"{node.label} reads more than single numbers")
        return Offer(node.layer, [match.tensor(x), *node.inputs[1:]], match.nodes)

    return RewriteRule("pair of transposes", back, build)


RULES = (
    _standardization(),
    _softmax(),
    _atan2(),
    _scale(),
    _small_power(),
    _small_comparison(),
    _cast_like(),
    _biased_product(),
    _padded_convolution(),
    _there_and_back(),
)


def rewrite(graph: Graph) -> Graph:
    """Only the last node of a match is replaced. The others are left for `prune`, since something may read them."""
    constants = dict(graph.constants)
    names = graph.names()

    def named(operand: str | Array) -> str:
        if isinstance(operand, str):
            return operand
        name = names.fresh("constant")
        constants[name] = operand
        return name

    def rewritten(node: Node) -> Node:
        for rule in RULES:
            try:
                offer = rule.apply(node, graph)
            except error:
                continue  # a faulty node is refused later, by name
            if offer:
                operands = [named(operand) for operand in offer.operands]
                return Node.of(node.name, offer.layer, operands, node.outputs, parts=graph.in_order(offer.parts))
        return node

    with np.errstate(all="ignore"):
        nodes = tuple(map(rewritten, graph.nodes))
    return replace(graph, nodes=nodes, constants=constants)
