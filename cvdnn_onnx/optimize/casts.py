"""Transposing a picture while it is bytes."""

from dataclasses import replace

from cvdnn_layers.ops.casting import Cast
from cvdnn_layers.ops.movement import Transpose
from cvdnn_onnx.graph import Graph, Node


def _gains_by_swapping(graph: Graph, first: Node, second: Node) -> bool:
    before, after = graph.dtypes.get(first.inputs[0]), graph.dtypes.get(second.outputs[0])
    if before is None or after is None or graph.uses(first.outputs[0]) > 1:
        return False
    if isinstance(first.layer, Cast) and isinstance(second.layer, Transpose):
        return before.itemsize == 1 < after.itemsize
    return (
        isinstance(first.layer, Transpose) and isinstance(second.layer, Cast) and after.itemsize == 1 < before.itemsize
    )


def transpose_bytes(graph: Graph) -> Graph:
    """Swap a Transpose with a Cast from or to bytes. It then moves less, and the Cast fuses with the arithmetic."""
    names = graph.names()
    dtypes = dict(graph.dtypes)
    swapped: dict[Node, list[Node]] = {}
    for second in graph.nodes:
        first = graph.makers.get(second.inputs[0]) if len(second.inputs) == 1 else None
        if first and len(first.inputs) == 1 and first not in swapped and _gains_by_swapping(graph, first, second):
            between = names.fresh(first.outputs[0])
            dtypes[between] = dtypes[second.outputs[0] if isinstance(second.layer, Cast) else first.inputs[0]]
            swapped[first] = []
            swapped[second] = [
                replace(second, inputs=first.inputs, outputs=(between,)),
                replace(first, inputs=(between,), outputs=second.outputs),
            ]
    nodes = [each for node in graph.nodes for each in swapped.get(node, [node])]
    return replace(graph, nodes=tuple(nodes), dtypes=dtypes)
