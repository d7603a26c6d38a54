"""Where a forward pass spends its time."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

from cvdnn_layers.base import Array
from cvdnn_onnx.graph import Node
from cvdnn_onnx.net.explaining import explain
from cvdnn_onnx.net.names import leader
from cvdnn_onnx.tools.subject import InspectedModel


@dataclass(frozen=True)
class Cost:
    name: str
    type: str
    milliseconds: float
    share: float
    gflops: float | None  # per second; None where the shapes depend on data
    algorithm: str
    fused: list[str]  # the names of the other layers that it does
    fused_types: list[str]
    reason: str  # why it runs in NumPy; empty if it does not


@dataclass(frozen=True)
class Profile:
    milliseconds: float  # of a whole call of `forward`
    runs: int
    layers: list[Cost]  # in running order; folded layers and views cost nothing and are left out


def profile(inspected: InspectedModel, feeds: dict[str, Array], runs: int) -> Profile:
    """Medians over `runs` passes, after one that plans and compiles."""
    net, outputs = inspected.net(), list(inspected.graph.outputs)
    net.forward(feeds, outputs)
    walls = []
    seconds: dict[Node, list[float]] = defaultdict(lambda: [0.0] * runs)
    used: dict[Node, dict[str, str]] = defaultdict(dict)
    nodes: dict[tuple[str, ...], Node] = {}
    for run in range(runs):
        start = time.perf_counter()
        net.forward(feeds, outputs)
        walls.append(time.perf_counter() - start)
        for node, algorithm, reason, elapsed in explain(net).calls:
            node = nodes.setdefault((node.name, *node.outputs), node)
            seconds[node][run] += elapsed
            used[node][algorithm] = reason
    medians = {node: statistics.median(values) for node, values in seconds.items()}
    total, layers = sum(medians.values()) or 1, []
    imported = {node.name: node for node in inspected.graph.nodes}  # a half-precision layer runs on other tensors
    for node, median in medians.items():
        first, members = leader(node), node.members()
        rest = [member for member in members if member is not first]
        flops = sum(_flops(inspected, imported.get(member.name, member)) for member in members)
        rate = flops / median / 1e9 if _flops(inspected, imported.get(first.name, first)) and median else None
        algorithm, names, types = " + ".join(used[node]), [n.name for n in rest], [n.type for n in rest]
        reason = "; ".join(filter(None, used[node].values()))
        layers.append(Cost(first.name, first.type, median * 1e3, median / total, rate, algorithm, names, types, reason))
    return Profile(statistics.median(walls) * 1e3, runs, layers)


def algorithms(inspected: InspectedModel) -> dict[str, tuple[str, str]]:
    """By layer name, how it runs at the model's shapes, and why if that is in NumPy."""
    layers = profile(inspected, inspected.feeds(), runs=1).layers
    fused = {name: (f"part of {layer.name}", "") for layer in layers for name in layer.fused}
    holders = {node.name: ("its subgraphs' layers", "") for node in inspected.graph.walk() if node.branches}
    return holders | fused | {layer.name: (layer.algorithm, layer.reason) for layer in layers}


def _flops(inspected: InspectedModel, node: Node) -> int:
    known = all(name in inspected.specs for name in node.inputs + node.outputs if name)
    return node.flops(inspected.specs) if known else 0
