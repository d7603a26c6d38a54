"""Where a forward pass spends its time."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

from cvdnn_layers.base import Array
from cvdnn_onnx.engine import timings
from cvdnn_onnx.graph import Node
from cvdnn_onnx.net.names import leader
from cvdnn_onnx.tools.inspected import InspectedModel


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
    used: dict[Node, dict[str, None]] = defaultdict(dict)
    nodes: dict[tuple[str, ...], Node] = {}
    for run in range(runs):
        start = time.perf_counter()
        net.forward(feeds, outputs)
        walls.append(time.perf_counter() - start)
        for node, algorithm, elapsed in timings(net._trace):
            node = nodes.setdefault((node.name, *node.outputs), node)
            seconds[node][run] += elapsed
            used[node][algorithm] = None
    medians = {node: statistics.median(values) for node, values in seconds.items()}
    total, layers = sum(medians.values()) or 1, []
    for node, median in medians.items():
        first, members = leader(node), node.members()
        rest = [member for member in members if member is not first]
        flops = sum(_flops(inspected, member) for member in members)
        rate = flops / median / 1e9 if _flops(inspected, first) and median else None
        algorithm, names, types = " + ".join(used[node]), [n.name for n in rest], [n.type for n in rest]
        layers.append(Cost(first.name, first.type, median * 1e3, median / total, rate, algorithm, names, types))
    return Profile(statistics.median(walls) * 1e3, runs, layers)


def algorithms(inspected: InspectedModel) -> dict[str, str]:
    """By layer name, how it runs at the inspected's shapes."""
    layers = profile(inspected, inspected.feeds(), runs=1).layers
    fused = {name: f"part of {layer.name}" for layer in layers for name in layer.fused}
    return fused | {layer.name: layer.algorithm for layer in layers}


def _flops(inspected: InspectedModel, node: Node) -> int:
    if node.layer is None or any(name and name not in inspected.specs for name in node.inputs + node.outputs):
        return 0
    outputs = [inspected.specs[name] for name in node.outputs if name]
    return node.layer.flops([inspected.specs.get(name) for name in node.inputs], outputs)
