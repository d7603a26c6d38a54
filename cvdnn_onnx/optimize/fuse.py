"""Grouping elementwise layers with each other, and with the layer that feeds them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from cvdnn_layers.fused import Fused
from cvdnn_layers.ops.elementwise import Elementwise, is_fusable
from cvdnn_onnx.graph import Graph, Node

MAX_MEMBERS = 12  # beyond this, the operands no longer fit in registers
NO_GROUP = -1  # reads what must be in memory


def fuse(graph: Graph) -> Graph:
    return replace(graph, nodes=_grouped(graph.nodes, graph.outputs, lambda node: is_fusable(node.layer)))


def _is_of_one_type(node: Node) -> bool:
    return isinstance(node.layer, Elementwise) and not node.layer.mixes_types


def _grouped(nodes: Sequence[Node], outputs: Sequence[str], chains: Callable[[Node], bool]) -> tuple[Node, ...]:
    """Walking backwards, a node joins the group that holds all of its readers."""
    groups: list[list[Node]] = []  # each last member first
    heads: dict[int, Node] = {}
    reading_groups: dict[str, set[int]] = defaultdict(set, {name: {NO_GROUP} for name in outputs})
    for node in reversed(nodes):
        reading = reading_groups[node.outputs[0]] if len(node.outputs) == 1 else set()
        index = min(reading) if len(reading) == 1 else NO_GROUP
        joinable = index != NO_GROUP and chains(groups[index][0])
        if joinable and chains(node) and len(groups[index]) < MAX_MEMBERS:
            groups[index].append(node)
        elif joinable and node.layer.takes_epilogue and index not in heads:
            heads[index] = node
            index = NO_GROUP
        else:
            index = len(groups)
            groups.append([node])
        for name in node.inputs:
            reading_groups[name].add(index)
    return tuple(reversed([_fused(heads.get(index), group[::-1]) for index, group in enumerate(groups)]))


def _fused(head: Node | None, chain: Sequence[Node]) -> Node:
    """Its parts are what to try next if it is declined, as when one member works on int64."""
    members = [head, *chain] if head else chain
    if len(members) == 1:
        return members[0]
    parts: Sequence[Node] = chain
    if not all(map(_is_of_one_type, chain)):
        parts = _grouped(members, chain[-1].outputs, _is_of_one_type)
    elif head:
        parts = head, _fused(None, chain)
    made = [member.outputs[0] for member in members]
    inputs = list(members[0].inputs)
    inputs += dict.fromkeys(n for member in members for n in member.inputs if n and n not in made and n not in inputs)
    names = inputs + made
    wiring = [tuple(names.index(name) if name else None for name in member.inputs) for member in members]
    layer = Fused([(member.layer, operands) for member, operands in zip(members, wiring)])
    return Node.of(members[0].name, layer, inputs, made[-1:], parts=tuple(parts))
