"""Changing a layer's weights."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from cvdnn_layers.base import error
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.net.blobs import convert
from cvdnn_onnx.net.custom import CustomLayer


def with_blobs(graph: Graph, node: Node, blobs: Sequence[object]) -> Graph:
    """A graph in which this node, and no other, has copies of these blobs."""
    stored = [i for i, name in enumerate(node.inputs) if name in graph.constants]
    if not isinstance(blobs, list | tuple) or len(blobs) != len(stored):
        found = f"{len(blobs)} blobs" if isinstance(blobs, list | tuple) else f"a {type(blobs).__name__}"
        raise error(f"{node.label}: it was given {found}, but needs a list of {len(stored)}")
    constants, inputs = dict(graph.constants), list(node.inputs)
    others = {*graph.outputs, *(name for other in graph.nodes if other is not node for name in other.inputs)}
    taken = {*graph.inputs, *(name for other in graph.nodes for name in other.outputs)}
    for number, (i, blob) in enumerate(zip(stored, blobs)):
        name, old = inputs[i], graph.constants[inputs[i]]
        if blob is old:
            continue
        new = convert(f"{node.label}: blob {number}", blob, old.dtype)
        if new.squeeze().shape != old.squeeze().shape:  # OpenCV 4 keeps a bias as (C, 1)
            raise error(f"{node.label}: blob {number} is given the shape {new.shape}, but must keep {old.shape}")
        if name in others or inputs.count(name) > 1:
            inputs[i] = next(own for n in count(1) if (own := f"{name}#{n}") not in constants and own not in taken)
        constants[inputs[i]] = new.reshape(old.shape).copy()
    layer = node.layer
    if isinstance(layer, CustomLayer):
        layer = CustomLayer(layer.user_class, layer.type, layer.params, inputs, len(node.outputs), constants)
    edited = replace(node, inputs=tuple(inputs), layer=layer)
    return replace(graph, nodes=tuple(edited if n is node else n for n in graph.nodes), constants=constants)
