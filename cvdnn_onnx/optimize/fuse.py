"""Grouping elementwise layers with each other, and with the layer that feeds them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cvdnn_layers.fused import Fused
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_onnx.graph import Graph, Node

MAX_MEMBERS = 12  # beyond this, the operands no longer fit in registers


def fuse(graph: Graph) -> Graph:
    """Walking backwards, a node joins the group that holds all of its readers."""
    groups: list[list[Node]] = []  # each last member first
    heads: dict[int, Node] = {}
    readers: dict[str, set[int]] = defaultdict(set, {name: {-1} for name in graph.outputs})
    for node in reversed(graph.nodes):
        elementwise = isinstance(node.layer, Elementwise)
        found = readers[node.outputs[0]] if len(node.outputs) == 1 else set()
        index = min(found) if len(found) == 1 else -1
        joinable = index >= 0 and isinstance(groups[index][0].layer, Elementwise)
        if joinable and elementwise and len(groups[index]) < MAX_MEMBERS:
            groups[index].append(node)
        elif joinable and node.layer.takes_epilogue and index not in heads:
            heads[index] = node
            index = -1  # what the head reads must be in memory
        else:
            index = len(groups)
            groups.append([node])
        for name in node.inputs:
            readers[name].add(index)
    nodes = []
    for index, group in enumerate(groups):
        chain = _fused(group[::-1], group[::-1])
        nodes.append(_fused([heads[index], *group[::-1]], [heads[index], chain]) if index in heads else chain)
    return replace(graph, nodes=tuple(reversed(nodes)))


def _fused(members: Sequence[Node], parts: Sequence[Node]) -> Node:
    if len(members) == 1:
        return members[0]
    made = [member.outputs[0] for member in members]
    inputs = list(members[0].inputs)
    inputs += dict.fromkeys(n for member in members for n in member.inputs if n and n not in made and n not in inputs)
    names = inputs + made
    wiring = [tuple(names.index(name) if name else None for name in member.inputs) for member in members]
    layer = Fused([(member.layer, operands) for member, operands in zip(members, wiring)])
    return Node.of(members[0].name, layer, inputs, made[-1:], parts=tuple(parts))
