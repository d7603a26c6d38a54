"""Computing a float16 or bfloat16 graph in float32.

Each half tensor gets a float32 twin, and a Cast from whichever of the two is made to the other. Nodes then read and
write the twins, so that pruning leaves only the Casts at the ends:

    y = Relu(Conv(x, w))    becomes    y = Cast(Relu(Conv(Cast(x), Cast(w))))
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from cvdnn_layers.base import FLOAT32, create
from cvdnn_layers.ops.casting import TYPE_PARAMS, BitCast, CastLike, Retyping
from cvdnn_onnx.graph import Declared, Graph, Node

HALVES = ("float16", "bfloat16")


def widen(graph: Graph, ends: bool = False) -> Graph:
    """With `ends`, the graph also takes and gives float32, as the branch of a widened node does."""
    if not any(dtype.name in HALVES for dtype in set(graph.dtypes.values())):
        return graph
    types = _types(graph)
    names = [*types, *graph.inputs, *graph.makers]
    suffix = " as float32"
    while any(name.endswith(suffix) for name in names):
        suffix += "'"
    twins = {name: name + suffix for name, dtype in types.items() if dtype.name in HALVES}
    rounded: set[str] = set()  # what a Cast made half. A Cast of that sees it rounded: such a pair is there to round

    def wide(names: Iterable[str]) -> tuple[str, ...]:
        return tuple([twins.get(name, name) for name in names])

    def widening(names: Iterable[str]) -> list[Node]:
        return [_cast(twins[name], name, twins[name], FLOAT32) for name in names if name in twins]

    def narrowing(names: Iterable[str]) -> list[Node]:
        return [_cast(f"{name} as {types[name]}", twins[name], name, types[name]) for name in names if name in twins]

    nodes = widening(graph.constants)
    nodes += narrowing(graph.inputs) if ends else widening(graph.inputs)
    for node in graph.nodes:
        if twins.keys().isdisjoint((*node.inputs, *node.outputs)) or not _can_widen(node, types):
            nodes += [node, *widening(node.outputs)]
        elif isinstance(node.layer, CastLike):
            x = node.inputs[0]
            [y] = node.outputs
            source = x if x in rounded else twins.get(x, x)
            for made, dtype in {y: types[y], twins.get(y): FLOAT32}.items():
                if made:
                    nodes.append(_cast(node.name, source, made, dtype, same=types.get(source, FLOAT32) == dtype))
            rounded.update(twins.keys() & {y})
        else:
            widened = replace(node, inputs=wide(node.inputs), outputs=wide(node.outputs))
            if isinstance(node.layer, Retyping):
                params = node.params | {key: "float32" for key in TYPE_PARAMS if node.params.get(key) in HALVES}
                widened = replace(widened, params=params, layer=create(node.type, params))
            branches = tuple(widen(branch, ends=True) for branch in node.branches)
            nodes += [replace(widened, branches=branches), *narrowing(node.outputs)]
    # The half tensors leave `dtypes`, so that a second pass finds nothing to do.
    dtypes = {twins.get(name, name): FLOAT32 if name in twins else dtype for name, dtype in types.items()}
    graph = replace(graph, nodes=tuple(nodes), dtypes=dtypes)
    if not ends:
        return graph
    inputs = {
        twins.get(name, name): Declared(FLOAT32, x.shape) if name in twins else x for name, x in graph.inputs.items()
    }
    return replace(graph, inputs=inputs, outputs=wide(graph.outputs))


def _types(graph: Graph) -> dict[str, np.dtype]:
    return graph.dtypes | {name: cell.spec.dtype for name, cell in graph.cells.items()}


def _can_widen(node: Node, types: Mapping[str, np.dtype]) -> bool:
    """A user's layer, a random draw and a sequence keep the declared type, as does whatever may have any type."""
    return (
        all(name in types for name in (*node.inputs, *node.outputs) if name)
        and all({*branch.inputs, *branch.outputs} <= _types(branch).keys() for branch in node.branches)
        and not node.problem
        and node.layer.deterministic
        and not isinstance(node.layer, BitCast)
    )


def _cast(name: str, x: str, y: str, to: np.dtype, same: bool = False) -> Node:
    return Node.of(name, create("Identity", {}) if same else create("Cast", {"to": to.name}), [x], [y])
