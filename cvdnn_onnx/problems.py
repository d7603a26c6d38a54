"""Nodes that cannot run. They stop only what needs them."""

from collections import defaultdict
from collections.abc import Iterable

from cvdnn_layers.base import error
from cvdnn_onnx.graph import Graph, Node

MAX_NAMES = 20  # of the nodes that share one problem, in a refusal
UNSUPPORTED = "unsupported op"


def stopped(graph: Graph) -> list[bool]:
    """For each output, whether it needs a node that cannot run."""
    lost: set[str] = set()
    for node in graph.nodes:
        if node.problem or lost and not lost.isdisjoint(node.inputs):
            lost.update(filter(None, node.outputs))
    return [name in lost for name in graph.outputs]


def refuse_problems(nodes: Iterable[Node]) -> None:
    """A line for each op and cause. A lone fault in a supported op reads as it does in a forward pass."""
    faulty = [node for node in nodes if node.problem]
    if len(faulty) == 1 and not faulty[0].problem.startswith(UNSUPPORTED):
        raise error(f"{faulty[0].label}: {faulty[0].problem}")
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in faulty:
        alike[node.type, node.problem].append(repr(node.name))
    lines = []
    for (op, problem), names in sorted(alike.items()):
        more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
        lines.append(f"{op} (node{'s' * (len(names) > 1)} {', '.join(names[:MAX_NAMES])}{more}): {problem}")
    if lines:
        raise error("\n".join(lines))
