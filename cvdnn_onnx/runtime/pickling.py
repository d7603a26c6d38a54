"""A graph as plain data. Every later release must open what this one stores, so it holds none of our classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, create
from cvdnn_layers.ops.casting import named_type
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.runtime.custom import CustomLayer

Stored = dict[str, Any]  # a Net, a graph or a node
_PLAIN_FIELDS = "name", "type", "params", "inputs", "outputs", "problem"  # of a node


def store_graph(graph: Graph) -> Stored:
    return {
        "nodes": [_store_node(node) for node in graph.nodes],
        "inputs": _store_declared(graph.inputs),
        "outputs": graph.outputs,
        "constants": dict(graph.constants),
        "declared_outputs": _store_declared(graph.declared_outputs),
        "metadata": graph.metadata,
        "feedable": _store_declared(graph.feedable),
        "dtypes": {name: dtype.name for name, dtype in graph.dtypes.items()},
    }


def restore_graph(stored: Stored) -> Graph:
    # Out-of-band buffers, as Dask sends them, can arrive at any address.
    constants = {name: np.require(array, requirements=("C", "A")) for name, array in stored["constants"].items()}
    return Graph(
        nodes=tuple(_restore_node(node, constants) for node in stored["nodes"]),
        inputs=_restore_declared(stored["inputs"]),
        outputs=stored["outputs"],
        constants=constants,
        declared_outputs=_restore_declared(stored["declared_outputs"]),
        metadata=stored["metadata"],
        feedable=_restore_declared(stored["feedable"]),
        dtypes={name: named_type(dtype) for name, dtype in stored["dtypes"].items()},
    )


def _store_node(node: Node) -> Stored:
    stored: Stored = {field: getattr(node, field) for field in _PLAIN_FIELDS}
    stored["branches"] = [store_graph(branch) for branch in node.branches]
    stored["custom"] = node.layer.user_class if isinstance(node.layer, CustomLayer) else None
    return stored


def _restore_node(stored: Stored, constants: dict[str, Array]) -> Node:
    branches = tuple(map(restore_graph, stored["branches"]))
    node = Node(**{field: stored[field] for field in _PLAIN_FIELDS}, branches=branches)
    if stored["custom"]:
        return replace(node, layer=CustomLayer(stored["custom"], node, constants))
    return node if node.problem else replace(node, layer=create(node.type, node.params))


def _store_declared(tensors: Mapping[str, Declared]) -> Stored:
    return {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in tensors.items()}


def _restore_declared(stored: Stored) -> dict[str, Declared]:
    return {name: Declared(named_type(x["dtype"]), x["shape"]) for name, x in stored.items()}
