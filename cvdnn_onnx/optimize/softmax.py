"""Recognising a softmax that the file spells out, as Keras exports and ONNX's own expansions do.

One layer takes fewer passes, and keeps the small log-probabilities that `log(sum(...))` rounds to zero.
"""

from __future__ import annotations

from dataclasses import replace

from cvdnn_layers.base import LAYERS, create
from cvdnn_onnx.graph import Graph, Node


def join_softmaxes(graph: Graph) -> Graph:
    """Replace the last node of each. The others are left for `prune`, since something else may read them."""
    makers = {node.outputs[0]: node for node in graph.nodes if type(node.layer) is LAYERS.get(node.type)}

    def operands(tensor: str, op: str) -> tuple[str, ...]:
        node = makers.get(tensor)
        return node.inputs if node and node.type == op and not node.params else ("", "")

    def reduction(tensor: str, op: str) -> tuple[str, int] | None:
        """What the op reduces to this tensor, if it does so along one axis and keeps it."""
        if (node := makers.get(tensor)) and node.type == op and node.layer.keepdims:
            axes = graph.constants.get(node.inputs[1]) if node.inputs[1:] else None
            listed = node.layer.axes if axes is None else axes.ravel().tolist()
            return (node.inputs[0], listed[0]) if len(listed) == 1 else None
        return None

    def joined(node: Node) -> Node:
        if node.type not in ("Div", "Sub"):
            return node
        first, second = operands(node.outputs[0], node.type)
        total = reduction(second if node.type == "Div" else operands(second, "Log")[0], "ReduceSum")
        if total is None:
            return node
        powers, axis = total
        shifted = operands(powers, "Exp")[0]
        x, peak = operands(shifted, "Sub")
        if first != (powers if node.type == "Div" else shifted) or reduction(peak, "ReduceMax") != (x, axis):
            return node
        layer = create("Softmax" if node.type == "Div" else "LogSoftmax", {"axis": axis})
        return Node.of(node.name, layer, [x], node.outputs)

    return replace(graph, nodes=tuple(map(joined, graph.nodes)))
