"""Giving a layer other weights."""

from collections.abc import Sequence
from dataclasses import replace

from cvdnn_layers.base import error
from cvdnn_layers.constant import Constant
from cvdnn_onnx.graph import Constants, Graph, Node
from cvdnn_onnx.runtime.blobs import convert
from cvdnn_onnx.runtime.custom import CustomLayer


def with_blobs(graph: Graph, node: Node, blobs: Sequence[object]) -> Graph:
    """A graph in which this node, and no other, has copies of these blobs."""
    stored = [i for i, name in enumerate(node.inputs) if name in graph.constants]
    if not isinstance(blobs, list | tuple) or len(blobs) != len(stored):
        given = f"{len(blobs)} blobs" if isinstance(blobs, list | tuple) else f"a {type(blobs).__name__}"
        raise error(f"{node.label}: it was given {given}, but needs a list of {len(stored)}")
    constants = Constants(dict(graph.cells))
    inputs = list(node.inputs)
    names = graph.names()
    for number, (i, blob) in enumerate(zip(stored, blobs)):
        name = inputs[i]
        old = graph.constants[name]
        if blob is old:
            continue
        new = convert(f"{node.label}: blob {number}", blob, old.dtype)
        if new.squeeze().shape != old.squeeze().shape:  # OpenCV 4 keeps a bias as (C, 1)
            raise error(f"{node.label}: blob {number} is given the shape {new.shape}, but must keep {old.shape}")
        if graph.uses(name) > 1:
            inputs[i] = names.fresh(name)
        constants.cells[inputs[i]] = Constant(new.reshape(old.shape).copy())
    edited = replace(node, inputs=tuple(inputs))
    if isinstance(node.layer, CustomLayer):
        edited = replace(edited, layer=CustomLayer(node.layer.user_class, edited, constants))
    return replace(graph, nodes=tuple(edited if n is node else n for n in graph.nodes), constants=constants)
