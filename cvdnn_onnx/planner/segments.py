"""Cutting a graph wherever a shape depends on data. The cuts are the same for every input size."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cvdnn_layers.ops.movement import Slice
from cvdnn_onnx.graph import Graph, Node


class Segment(NamedTuple):
    """Nodes that can be planned together, given the specs of `inputs` and the values of those in `by_value`."""

    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]
    by_value: frozenset[str]  # every tensor whose value the planner needs


def cut(graph: Graph) -> list[tuple[Segment | Node, list[str]]]:
    """Put each node in the earliest segment that can plan it. A node stands alone if only running it tells its shapes.

    Each stage comes with the tensors that nothing needs afterwards.
    """
    level: dict[str, int] = defaultdict(int)
    known = {"", *graph.constants}  # values that follow from shapes and constants alone
    given = set(graph.inputs)  # values that exist before their level starts
    planned: dict[int, list[Node]] = defaultdict(list)
    alone: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        at = max((level[name] for name in node.inputs), default=0)
        computed = [name for name in node.value_inputs() if name not in known and name not in given]
        # A plan after `x[i : i + 1]` would hold for one `i`. If the Slice runs alone, it holds for any.
        if node.layer.data_dependent or (computed and isinstance(node.layer, Slice)):
            alone[at].append(node)
            given.update(node.outputs)
            at += 1
        else:
            at = max([at, *(level[name] + 1 for name in computed)])
            planned[at].append(node)
            if node.layer.shape_only or (node.layer.deterministic and known.issuperset(node.inputs)):
                known.update(node.outputs)
        level.update((name, at) for name in node.outputs if name)

    # Outputs that no node makes still need copying, which is a segment's job.
    unmade = [name for name in graph.outputs if name in graph.inputs or name in graph.constants]
    needed = set(graph.outputs)
    stages = []

    def add(work: Segment | Node) -> None:
        stages.append((work, [name for name in dict.fromkeys(work.inputs) if name and name not in needed]))
        needed.update(work.inputs)

    if unmade:
        add(_segment(graph, [], unmade))
    for at in sorted({*planned, *alone}, reverse=True):
        for node in reversed(alone[at]):
            add(node)
        if nodes := planned[at]:
            add(_segment(graph, nodes, [name for node in nodes for name in node.outputs if name and name in needed]))
    return stages[::-1]


def values_needed(nodes: Sequence[Node]) -> frozenset[str]:
    """The tensors whose values decide a shape or a branch, and all that those are computed from."""
    needed: set[str] = set()
    for node in reversed(nodes):
        feeds_a_shape = not node.layer.shape_only and not needed.isdisjoint(node.outputs)
        needed.update(filter(None, node.inputs) if feeds_a_shape else node.value_inputs())
    return frozenset(needed)


def _segment(graph: Graph, nodes: Sequence[Node], outputs: Sequence[str]) -> Segment:
    inside = {"", *(name for node in nodes for name in node.outputs)}
    read = dict.fromkeys([*(name for node in nodes for name in node.inputs), *outputs])
    inputs = [name for name in read if name not in inside and name not in graph.constants]
    return Segment(nodes, inputs, tuple(dict.fromkeys(outputs)), values_needed(nodes))
