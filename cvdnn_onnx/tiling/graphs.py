"""Sizing and cutting graphs. No limit on memory applies here, since the whole input is never run."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np

from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_layers.ops.control import Identity, If
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.optimize.fold import prune
from cvdnn_onnx.planner.keys import SMALL
from cvdnn_onnx.planner.segments import values_needed
from cvdnn_onnx.planner.shapes import Specs, can_infer, infer

Cached = TypeVar("Cached")


class Runnable(Protocol):
    """A Net. With no names it gives all of its graph's outputs."""

    def forward(self, blob: Mapping[str, Array], outputs: list[str], /) -> Sequence[Array]: ...


Spawn = Callable[[Graph], Runnable]


def remember(cache: dict[Hashable, Cached], key: Hashable, make: Callable[[], Cached], limit: int = 8) -> Cached:
    """`lru_cache` on a method would tie its object in a cycle, and a dropped Net must be freed at once."""
    try:
        return cache[key]
    except KeyError:
        if len(cache) >= limit:
            cache.clear()
    return cache.setdefault(key, make())


def check_inputs(graph: Graph, blobs: Mapping[str, Array]) -> None:
    if unset := [name for name in graph.inputs if name not in blobs]:
        raise error(f"input {unset[0]!r} is not set: give a dict with a blob for each of {list(graph.inputs)}")


def input_specs(graph: Graph, blobs: Mapping[str, Array]) -> Specs:
    """With the values of those that decide a shape, such as a Resize's scales."""
    check_inputs(graph, blobs)
    needed = values_needed(graph.nodes)
    dtypes = {name: declared.dtype for name, declared in graph.inputs.items()}
    values = {name: blobs[name].astype(dtypes[name]) for name in needed & dtypes.keys() if blobs[name].size <= SMALL}
    return {name: TensorSpec(blobs[name].shape, dtype, values.get(name)) for name, dtype in dtypes.items()}


def key_of(specs: Specs) -> Hashable:
    return tuple((name, x.shape, x.dtype, x.value is None or x.value.tobytes()) for name, x in specs.items())


def resolve(graph: Graph, inputs: Specs) -> tuple[Graph, Specs]:
    """Every spec that follows from these inputs, and the graph with each If that they decide replaced by its branch."""
    constants, nodes, waiting = dict(graph.constants), [], list(reversed(graph.nodes))
    specs = {name: TensorSpec.of(array) for name, array in constants.items()} | inputs
    while waiting:
        node = waiting.pop()
        ready = all(name in specs for name in node.inputs if name)
        if ready and isinstance(node.layer, If) and (condition := specs[node.inputs[0]].value) is not None:
            inner, stored = _inlined(node, 0 if condition.all() else 1)
            waiting += reversed(inner)
            constants |= stored
            specs |= {name: TensorSpec.of(array) for name, array in stored.items()}
            continue
        nodes.append(node)
        if can_infer(node, specs):
            infer(node, specs)
    return replace(graph, nodes=tuple(nodes), constants=constants), specs


def _inlined(node: Node, arm: int) -> tuple[list[Node], dict[str, Array]]:
    branch, prefix = node.branches[arm], f"{node.name}/{('then', 'else')[arm]}/"
    outer = {"": "", **dict(zip(branch.inputs, node.inputs[1:]))}

    def renamed(*names: str) -> tuple[str, ...]:
        return tuple(outer.get(name, prefix + name) for name in names)

    nodes = [
        replace(n, name=prefix + n.name, inputs=renamed(*n.inputs), outputs=renamed(*n.outputs)) for n in branch.nodes
    ]
    nodes += [Node.of(prefix + y, Identity({}), renamed(x), [y]) for x, y in zip(branch.outputs, node.outputs)]
    return nodes, {prefix + name: array for name, array in branch.constants.items()}


def between(graph: Graph, inputs: Mapping[str, np.dtype], outputs: Sequence[str]) -> Graph:
    """The part of the graph that computes `outputs`, if these tensors are given besides its own inputs."""
    nodes = [replace(n, outputs=tuple("" if y in inputs else y for y in n.outputs)) for n in graph.nodes]
    declared = {name: Declared(dtype, None) for name, dtype in inputs.items()}
    return prune(replace(graph, nodes=tuple(nodes), inputs=declared | graph.inputs), outputs)
