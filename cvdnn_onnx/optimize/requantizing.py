"""Moving each QuantizeLinear back to where its values are made, so that no floats are written on the way.

Q(Concat(a, b))       is Concat(Q(a), Q(b))
Q(DQ(x))              is x, if both have the same scale and zero point
Q(Add(DQ(a), DQ(b)))  needs no division: the Q's scale divides those of a and b once, here. So too for a product.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.ops.casting import DequantizeLinear, QuantizeLinear
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.substitutes import Saturate
from cvdnn_onnx.graph import Graph, Node, prune

BYTES = np.dtype(np.int8), np.dtype(np.uint8)
_PRODUCTS = "Convolution", "Deconvolution", "Gemm", "MatMul"
_HOMOGENEOUS = "Add", "Clip", "LeakyRelu", "Relu", "Sub"  # f(x / s, y / s) = f(x, y) / s
_MAX_DEPTH = 8  # of the layers that one QuantizeLinear moves back through


def stored_scales(node: Node, constants: Mapping[str, Array]) -> Array | None:
    """Those of a plain QuantizeLinear, or DequantizeLinear to float32, if they and any zero points are stored."""
    scales, *zeros = (constants.get(name) for name in filter(None, node.inputs[1:]))
    if scales is None or scales.dtype != FLOAT32 or scales.ndim > 1 or node.params.get("block_size"):
        return None
    for zero in zeros:
        if zero is None or zero.dtype not in BYTES or zero.ndim > 1 or zero.size != scales.size:
            return None
    return scales if node.params.get("output_dtype") in (None, "float32") else None


def single_step(node: Node, constants: Mapping[str, Array]) -> tuple[float, int, np.dtype] | None:
    """The one scale, zero point and type of a node that quantizes or dequantizes."""
    scales = stored_scales(node, constants)
    if scales is None or scales.size != 1 or not any(node.inputs[2:]) or not _is_ordinary(scales):
        return None
    zero = constants[node.inputs[2]]
    return None if node.params.get("precision") else (scales.item(), zero.item(), zero.dtype)


def quantize_early(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.add(node)
    return prune(replace(graph, nodes=tuple(rewriter.nodes), constants=rewriter.constants), graph.outputs)


def _is_ordinary(scales: Array) -> bool:
    return bool(((scales > 1e-30) & (scales < 1e30)).all())


class _Rewriter:
    """It only adds nodes. Those that they replace are left for `prune`.

    A new tensor's name tells its value, since programs for other outputs share folded constants by name.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)
        self._graph = graph
        self._names = graph.names()

    def add(self, node: Node) -> None:
        if type(node.layer) is QuantizeLinear and single_step(node, self.constants):
            self._quantize(node, node.inputs[0], node.outputs[0], _MAX_DEPTH)
        else:
            self.nodes.append(node)

    def _dequantizer(self, name: str) -> Node | None:
        maker = self._graph.makers.get(name)
        return maker if maker and type(maker.layer) is DequantizeLinear else None

    def _sole_maker(self, name: str) -> Node | None:
        """The node that makes this tensor for one reader alone, and makes no other."""
        maker = self._graph.makers.get(name)
        return maker if maker and len(maker.outputs) == 1 and self._graph.uses(name) == 1 else None

    def _quantize(self, quantizer: Node, source: str, target: str, depth: int) -> None:
        """Add nodes that make `target` from `source`, as `quantizer` would."""
        dequantizer = self._dequantizer(source)
        maker = self._sole_maker(source)
        if dequantizer and single_step(dequantizer, self.constants) == single_step(quantizer, self.constants):
            self.nodes.append(Node.of(quantizer.name, Identity({}), dequantizer.inputs[:1], [target]))
        elif maker and depth and maker.type == "Concat":
            pieces = [self._names.fresh(f"{name} as {quantizer.outputs[0]}") for name in maker.inputs]
            for name, piece in zip(maker.inputs, pieces):
                self._quantize(quantizer, name, piece, depth - 1)
            self.nodes.append(replace(maker, inputs=tuple(pieces), outputs=(target,)))
        elif not dequantizer and (steps := self._divided(source, self.constants[quantizer.inputs[1]].item(), depth)):
            zero = self._constant(self.constants[quantizer.inputs[2]].reshape(()))
            self.nodes.append(replace(quantizer, layer=Saturate({}), inputs=(steps, zero), outputs=(target,)))
        else:
            self.nodes.append(replace(quantizer, inputs=(source, *quantizer.inputs[1:]), outputs=(target,)))

    def _divided(self, name: str, step: float, depth: int) -> str | None:
        """A tensor that holds this one over `step`, if stored scales can take the division."""
        if name in self.constants:
            stored = self.constants[name]
            with np.errstate(over="ignore"):  # a Clip's bound may be the largest float
                return self._constant(stored / np.float32(step)) if stored.dtype == FLOAT32 else None
        maker = self._dequantizer(name) or self._sole_maker(name)
        if not maker or not depth or not (positions := self._scaled_operands(maker, step)):
            return None
        inputs = list(maker.inputs)
        for position in positions:
            if not (operand := self._divided(inputs[position], step, depth - 1)):
                return None
            inputs[position] = operand
        result = self._names.fresh(f"{name} / {step}")
        self.nodes.append(replace(maker, inputs=tuple(inputs), outputs=(result,)))
        return result

    def _scaled_operands(self, node: Node, step: float) -> Sequence[int]:
        """The positions of those that must be divided, for its result to be."""
        given = [position for position, name in enumerate(node.inputs) if name]
        if type(node.layer) is DequantizeLinear:
            scales = self.constants.get(node.inputs[1])
            return (1,) if scales is not None and _is_ordinary(scales / np.float64(step)) else ()
        if node.type in _PRODUCTS and all(map(self._dequantizer, node.inputs[:2])):
            return given[1:]
        return given if node.type in _HOMOGENEOUS and not {"min", "max"} & node.params.keys() else ()

    def _constant(self, value: Array) -> str:
        name = self._names.fresh("constant")
        self.constants[name] = np.asarray(value)
        return name
