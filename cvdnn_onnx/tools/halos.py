"""What `dump` says of tiling: for each spatial axis, the first output's scale and halo, or what makes it global."""

import math
from contextlib import suppress
from typing import TypedDict

from cvdnn_layers.base import error
from cvdnn_onnx.optimize.fold import prune
from cvdnn_onnx.tiling.axes import spatial_axes
from cvdnn_onnx.tiling.fields import Obstacle
from cvdnn_onnx.tiling.graphs import resolve
from cvdnn_onnx.tiling.tiles import receptive_fields
from cvdnn_onnx.tools.inspected import InspectedModel, walk


class HaloRecord(TypedDict, total=False):
    input: str
    axis: int
    scale: float
    halo: list[int]  # before and after, in input pixels
    period: int
    layer: str  # these three in place of those, if the axis is global
    type: str
    reason: str


def halos(inspected: InspectedModel) -> list[HaloRecord]:
    """None for a model that cannot run, or whose sizes are not known."""
    graph, records = prune(inspected.graph, inspected.graph.outputs[:1]), []
    if any(node.problem for node in walk(graph)) or not graph.inputs.keys() <= inspected.inputs.keys():
        return []
    with suppress(error):
        inputs = {name: inspected.inputs[name] for name in graph.inputs}
        axes = spatial_axes(graph, inputs)
        for axis, found in zip(axes, receptive_fields(*resolve(graph, inputs), axes)):
            record: HaloRecord = {"input": axis.lead, "axis": axis.dim}
            if isinstance(found, Obstacle):
                records.append(record | {"layer": found.node.name, "type": found.node.type, "reason": found.reason})
            elif track := found.tracks.get(graph.outputs[0]):
                halo = [max(math.ceil(side), 0) for side in found.halo(graph.outputs[0])]
                records.append(record | {"scale": float(track.scale), "halo": halo, "period": found.period})
    return records
