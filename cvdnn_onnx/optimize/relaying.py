"""Rewriting a graph for the layouts that layout.py has chosen.

A map that lies channels last gets a new name. Its old name goes to a transposed copy, if anything still needs one.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cvdnn_layers.base import Layer, create
from cvdnn_layers.layout import Layout, MultiplyAdd, Relaid, to_last
from cvdnn_layers.ops.casting import Quantizing
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.ops.elementwise import Elementwise, Scale, is_fusable
from cvdnn_onnx.graph import Graph, Node, prune
from cvdnn_onnx.specs import Specs

_TO_LAST = Relaid(Identity({}), Layout(writes_last=True))
_TO_PLANAR = Relaid(Identity({}), Layout(reads_last=True))


def relaid(graph: Graph, specs: Specs, maps_read: Mapping[Node, Sequence[int]], last: Collection[Hashable]) -> Graph:
    """`last` has the nodes that read their maps channels last, and the tensors that are made so."""
    writer = _Relayer(graph, specs)
    for node in graph.nodes:
        layout = Layout(reads_last=node in last, writes_last=node.outputs[0] in last)
        if any(layout):
            writer.add(node, maps_read[node], layout)
        else:
            writer.nodes.append(node)
    return prune(replace(graph, nodes=tuple(writer.nodes), constants=writer.constants), graph.outputs)


def _transposition(layer: Relaid, source: str, target: str) -> Node:
    direction = "channels last" if layer.layout.writes_last else "planar"
    name = source if layer.layout.writes_last else target
    return Node(f"{name} to {direction}", "Transpose", {}, (source,), (target,), layer, is_inserted=True)


class _Relayer:
    def __init__(self, graph: Graph, specs: Specs) -> None:
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)
        self._specs = specs
        self._names = graph.names()
        self._last_names: dict[str, str] = {}

    def add(self, node: Node, maps: Sequence[int], layout: Layout) -> None:
        inputs = [self._last(name) if layout.reads_last and i in maps else name for i, name in enumerate(node.inputs)]
        outputs = [self._names.fresh(name) if layout.writes_last else name for name in node.outputs]
        # If it is declined, it runs as it was, between transpositions. So too a refusal quotes the file's shapes.
        before = [_transposition(_TO_PLANAR, new, old) for new, old in zip(inputs, node.inputs) if new != old]
        after = [_transposition(_TO_LAST, old, new) for new, old in zip(outputs, node.outputs) if new != old]
        parts: tuple[Node, ...] = *before, node, *after
        if is_fusable(node.layer):
            layer, inputs = self._elementwise(node, inputs)
        else:
            layer = Relaid(node.layer, layout)
            parts = () if layer.shape_only else parts
        self.nodes.append(replace(node, layer=layer, inputs=tuple(inputs), outputs=tuple(outputs), parts=parts))
        if layout.writes_last:
            self._last_names.update(zip(node.outputs, outputs))
            self.nodes += [_transposition(_TO_PLANAR, *names) for names in zip(outputs, node.outputs)]

    def _last(self, name: str) -> str:
        if name not in self._last_names:
            self._last_names[name] = self._names.fresh(name)
            self.nodes.append(_transposition(_TO_LAST, name, self._last_names[name]))
        return self._last_names[name]

    def _elementwise(self, node: Node, inputs: list[str]) -> tuple[Layer, list[str]]:
        """The layer and its operands, for maps that lie channels last."""
        layer = node.layer
        assert isinstance(layer, Elementwise)
        rank = self._specs[node.outputs[0]].rank
        if isinstance(layer, Quantizing):  # its scales are a list, along the axis that it names
            axis = to_last(range(rank)).index(layer.axis % rank)
            return create(node.type, node.params | {"axis": axis}), inputs
        operands = list(inputs)
        given = [i for i, name in enumerate(node.inputs) if name]
        for i, shape in zip(given, layer.aligned([self._specs[node.inputs[i]].shape for i in given])):
            if inputs[i] in self.constants and self.constants[inputs[i]].size != 1:
                operands[i] = self._stored_last(inputs[i], (1,) * (rank - len(shape)) + shape)
        return _plainly_broadcasting(layer), operands

    def _stored_last(self, name: str, shape: Sequence[int]) -> str:
        permuted = self.constants[name].reshape(shape).transpose(to_last(range(len(shape))))
        new_name = self._names.fresh(name)
        self.constants[new_name] = np.ascontiguousarray(permuted)
        return new_name


def _plainly_broadcasting(layer: Elementwise) -> Layer:
    """The same formula, for operands that are aligned already."""
    if isinstance(layer, Scale):
        return MultiplyAdd({})
    if "axis" in layer.params:
        return create(layer.type, {key: value for key, value in layer.params.items() if key != "axis"})
    return layer
