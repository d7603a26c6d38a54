"""Letting the work of a data-dependent layer be planned, and so run natively."""

from dataclasses import replace

from cvdnn_layers.ops.regions import NonMaxSuppression
from cvdnn_layers.ops.suppression import KeptBoxes, KeptRows
from cvdnn_onnx.graph import Graph, Node


def split_suppression(graph: Graph) -> Graph:
    """Each NonMaxSuppression as the search, whose shapes are fixed, and the listing of what it kept."""
    names = graph.names()
    nodes = []
    for node in graph.nodes:
        if type(node.layer) is not NonMaxSuppression:
            nodes.append(node)
            continue
        between = [names.fresh(f"{node.outputs[0]}/{part}") for part in ("kept", "counts")]
        nodes.append(Node.of(node.name, KeptBoxes(node.layer.params), node.inputs, between))
        nodes.append(Node.of(node.name, KeptRows({}), between, node.outputs))
    return replace(graph, nodes=tuple(nodes))
