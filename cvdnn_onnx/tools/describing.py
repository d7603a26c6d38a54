"""Layers and halos as plain data, for `dump` and for the reports that quote a layer."""

import math
from contextlib import suppress
from typing import NotRequired, TypedDict

from cvdnn_layers.base import Params, Shape, error
from cvdnn_layers.geometry import Axis, Geometry
from cvdnn_layers.ops.convolution import Deconvolution
from cvdnn_onnx.graph import Node
from cvdnn_onnx.optimize.fold import prune
from cvdnn_onnx.tiling.axes import spatial_axes
from cvdnn_onnx.tiling.fields import Obstacle
from cvdnn_onnx.tiling.graphs import resolve
from cvdnn_onnx.tiling.tiles import receptive_fields
from cvdnn_onnx.tools.subject import InspectedModel


class LayerRecord(TypedDict):
    name: str
    type: str
    params: Params
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    input_shapes: list[Shape | None]  # None if it is not known
    output_shapes: list[Shape | None]
    blobs: dict[str, Shape]
    problem: NotRequired[str]
    pads: NotRequired[list[int]]
    arithmetic: NotRequired[list[str]]
    algorithm: NotRequired[str]
    reason: NotRequired[str]  # why that is NumPy


class HaloRecord(TypedDict, total=False):
    input: str
    axis: int
    scale: float
    halo: list[int]  # before and after, in input pixels
    period: int
    layer: str  # these three in place of those, if the axis is global
    type: str
    reason: str


def describe(inspected: InspectedModel) -> list[LayerRecord]:
    return [describe_layer(inspected, node) for node in inspected.graph.walk()]


def describe_layer(inspected: InspectedModel, node: Node) -> LayerRecord:
    layer: LayerRecord = {
        "name": node.name,
        "type": node.type,
        "params": dict(sorted(node.params.items())),
        "inputs": node.inputs,
        "outputs": node.outputs,
        "input_shapes": [inspected.shape(name) for name in node.inputs],
        "output_shapes": [inspected.shape(name) for name in node.outputs],
        "blobs": {name: inspected.specs[name].shape for name in node.inputs if name in inspected.graph.constants},
    }
    if problem := node.problem or inspected.refusals.get(node, "").removeprefix(f"{node.label}: "):
        layer["problem"] = problem
    elif isinstance(node.layer, Deconvolution) and node.outputs[0] in inspected.specs:
        axes = node.layer.axes(*[inspected.specs[name].shape for name in node.inputs[:2]])
        geometry = node.layer.geometry(len(axes))
        layer["pads"] = [axis.begin for axis in axes] + [axis.end for axis in axes]
        layer["arithmetic"] = [_arithmetic(geometry, index, axis) for index, axis in enumerate(axes)]
    return layer


def _arithmetic(geometry: Geometry, index: int, axis: Axis) -> str:
    """The resolved size as a sum, in OpenCV's terms wherever those reach it."""
    if geometry.auto_pad.startswith("SAME") and axis.stride * (axis.size - 1) + 1 + geometry.adj[index] == axis.out:
        terms = [1, geometry.adj[index]]
    else:
        added = 0 if geometry.output_shape else geometry.output_padding[index]
        terms = [axis.span, -axis.begin, -axis.end - added, added]
    rest = "".join(f" {'-' if term < 0 else '+'} {abs(term)}" for term in terms if term)
    return f"{axis.stride} * ({axis.size} - 1){rest} = {axis.out}"


def halos(inspected: InspectedModel) -> list[HaloRecord]:
    """One for each spatial axis of the first output. None if the model cannot run, or its sizes are not known."""
    graph, records = prune(inspected.graph, inspected.graph.outputs[:1]), []
    if any(node.problem for node in graph.walk()) or not graph.inputs.keys() <= inspected.inputs.keys():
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
