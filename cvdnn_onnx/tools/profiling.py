"""Where a forward pass spends its time."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from cvdnn_layers.base import Array
from cvdnn_onnx.graph import Node
from cvdnn_onnx.net.explaining import explain
from cvdnn_onnx.net.names import main_layer
from cvdnn_onnx.tools.subject import InspectedModel


@dataclass(frozen=True)
class LayerTime:
    name: str
    type: str
    milliseconds: float
    share: float
    gflops: float | None  # per second; None where the shapes depend on data
    algorithm: str
    fused: list[str]  # the names of the other layers that it does
    fused_types: list[str]
    reason: str  # why it runs in NumPy; empty if it does not
    added: bool  # the file has no such layer: the optimizer put it in, as it does a change of layout


@dataclass(frozen=True)
class Profile:
    milliseconds: float  # of a whole call of `forward`
    runs: int
    layers: list[LayerTime]  # in running order; folded layers and views cost nothing and are left out
    without_winograd: str  # why the passes did without it, though they might have used it; or empty


@dataclass
class _Group:
    """One node of the optimized graph, over all runs."""

    node: Node
    seconds: list[float]
    reasons: dict[str, str] = field(default_factory=dict)  # by algorithm


def profile(inspected: InspectedModel, feeds: dict[str, Array], runs: int) -> Profile:
    """Medians over `runs` passes, after one that plans and compiles."""
    net = inspected.net()
    outputs = list(inspected.graph.outputs)
    net.forward(feeds, outputs)
    walls = []
    groups: dict[tuple[str, ...], _Group] = {}
    for run in range(runs):
        start = time.perf_counter()
        net.forward(feeds, outputs)
        walls.append(time.perf_counter() - start)
        for call in explain(net).calls:
            group = groups.setdefault((call.node.name, *call.node.outputs), _Group(call.node, [0.0] * runs))
            group.seconds[run] += call.seconds
            group.reasons[call.algorithm] = call.reason
    total = sum(statistics.median(group.seconds) for group in groups.values()) or 1
    # Names are unique only within one graph, so the outermost has the last word.
    imported = {node.name: node for node in (*inspected.graph.walk(), *inspected.graph.nodes)}
    layers = [_layer_time(inspected, imported, group, total) for group in groups.values()]
    return Profile(statistics.median(walls) * 1e3, runs, layers, explain(net).without_winograd)


def _layer_time(inspected: InspectedModel, imported: Mapping[str, Node], group: _Group, total: float) -> LayerTime:
    """In the file's terms: what runs in a layer's place may be of another type, and on other tensors."""
    members = list(dict.fromkeys(imported.get(member.name, member) for member in group.node.members()))
    main = main_layer(members)
    others = [member for member in members if member is not main]
    seconds = statistics.median(group.seconds)
    flops = sum(inspected.flops(member) or 0 for member in members)
    return LayerTime(
        name=main.name,
        type=main.type,
        milliseconds=seconds * 1e3,
        share=seconds / total,
        gflops=flops / seconds / 1e9 if inspected.flops(main) and seconds else None,
        algorithm=" + ".join(group.reasons),
        fused=[member.name for member in others],
        fused_types=[member.type for member in others],
        reason="; ".join(filter(None, group.reasons.values())),
        added=main.name not in imported,
    )


def algorithms(inspected: InspectedModel, report: Profile) -> dict[str, tuple[str, str]]:
    """By layer name, how it ran, and why if that is in NumPy."""
    fused = {name: (f"part of {layer.name}", "") for layer in report.layers for name in layer.fused}
    holders = {node.name: ("its subgraphs' layers", "") for node in inspected.graph.walk() if node.branches}
    return holders | fused | {layer.name: (layer.algorithm, layer.reason) for layer in report.layers}
