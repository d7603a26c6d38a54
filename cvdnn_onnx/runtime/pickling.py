"""A Net as plain data. Every later release must open what this one stores, so it holds none of our classes."""

from dataclasses import replace
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, create, error
from cvdnn_layers.ops.casting import named_type
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.runtime.custom import CustomLayer
from cvdnn_onnx.runtime.engine import Settings

VERSION = 1
_DECLARED = "inputs", "declared_outputs", "feedable"
_OF_A_NODE = "name", "type", "params", "inputs", "outputs"
Stored = dict[str, Any]  # a Net, a graph or a node, as the functions below lay it out


def store(graph: Graph, settings: Settings, backend: str, target: str) -> Stored:
    chosen = {"fusion": settings.fusion, "winograd": settings.winograd, "backend": backend, "target": target}
    return {"version": VERSION, "graph": store_graph(graph), "settings": chosen}


def restore(state: Stored) -> tuple[Graph, Settings, str, str]:
    if state.get("version") != VERSION:
        raise error(
            f"this Net was pickled in format version {state.get('version')!r}, "
            f"but this release of cvdnn-onnx reads version {VERSION}: upgrade it"
        )
    chosen = state["settings"]
    settings = Settings(fusion=chosen["fusion"], winograd=chosen["winograd"])
    return restore_graph(state["graph"]), settings, chosen["backend"], chosen["target"]


def store_graph(graph: Graph) -> Stored:
    nodes: list[Stored] = [{key: getattr(node, key) for key in (*_OF_A_NODE, "problem")} for node in graph.nodes]
    for stored, node in zip(nodes, graph.nodes):
        stored["branches"] = [store_graph(branch) for branch in node.branches]
        stored["custom"] = node.layer.user_class if isinstance(node.layer, CustomLayer) else None
    data: Stored = {
        side: {name: {"dtype": found.dtype.name, "shape": found.shape} for name, found in getattr(graph, side).items()}
        for side in _DECLARED
    }
    data |= {"nodes": nodes, "outputs": graph.outputs, "constants": graph.constants, "metadata": graph.metadata}
    return data | {"dtypes": {name: dtype.name for name, dtype in graph.dtypes.items()}}


def restore_graph(data: Stored) -> Graph:
    # Out-of-band buffers, as Dask sends them, can arrive at any address.
    constants = {name: np.require(array, requirements=("C", "A")) for name, array in data["constants"].items()}
    inputs, declared, feedable = (
        {name: Declared(named_type(found["dtype"]), found["shape"]) for name, found in data.get(side, {}).items()}
        for side in _DECLARED
    )
    nodes, metadata = tuple(_restore_node(node, constants) for node in data["nodes"]), data.get("metadata", {})
    dtypes = {name: named_type(dtype) for name, dtype in data.get("dtypes", {}).items()}
    return Graph(nodes, inputs, data["outputs"], constants, declared, metadata, feedable, dtypes)


def _restore_node(data: Stored, constants: dict[str, Array]) -> Node:
    branches, problem = tuple(map(restore_graph, data["branches"])), data.get("problem", "")
    node = Node(**{key: data[key] for key in _OF_A_NODE}, problem=problem, branches=branches)
    if cls := data["custom"]:
        return replace(node, layer=CustomLayer(cls, node, constants))
    return node if problem else replace(node, layer=create(node.type, node.params))
