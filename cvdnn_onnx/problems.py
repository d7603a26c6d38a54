"""Nodes that cannot run. They stop only what needs them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cvdnn_layers.base import error
from cvdnn_onnx.graph import Graph, Node

MAX_NAMES = 20  # of the nodes that share one problem, in a refusal
UNSUPPORTED = "unsupported op"


class NodeWarning(UserWarning):
    """Advice on one node, which runs all the same."""

    def __init__(self, node: str, layer_type: str, advice: str) -> None:
        super().__init__(node, layer_type, advice)
        self.node = node
        self.layer_type = layer_type
        self.advice = advice

    def __str__(self) -> str:
        return f"node {self.node!r} ({self.layer_type}): {self.advice}"


class Lines(str):
    """A refusal's message that has several lines. `parts` tells them apart from a line break within a model's name."""

    parts: tuple[str, ...] = ()

    @classmethod
    def joined(cls, parts: Sequence[str]) -> "Lines":
        message = cls("\n".join(parts))
        message.parts = tuple(parts)
        return message


def lines_of(refusal: BaseException) -> Sequence[str]:
    message = refusal.args[0] if refusal.args else None
    return message.parts if isinstance(message, Lines) else [str(refusal)]


def stopped(graph: Graph) -> list[bool]:
    """For each output, whether it needs a node that cannot run."""
    lost: set[str] = set()
    for node in graph.nodes:
        if node.problem or not lost.isdisjoint(node.inputs):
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
        noun = "nodes" if len(names) > 1 else "node"
        lines.append(f"{op} ({noun} {', '.join(names[:MAX_NAMES])}{more}): {problem}")
    if lines:
        raise error(Lines.joined(lines))
