"""Layers and halos as plain data, for `dump` and for the reports that quote a layer."""

import math
from collections import Counter
from contextlib import suppress
from typing import NotRequired, TypedDict

from cvdnn_layers.base import Params, Shape, error
from cvdnn_layers.geometry import Axis, Geometry
from cvdnn_layers.ops.convolution import Deconvolution
from cvdnn_onnx.graph import Declared, Node, prune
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


class TensorRecord(TypedDict):
    name: str
    shape: Shape | None  # at the sizes that were given or picked
    declared: tuple[int | str | None, ...] | None
    dtype: str | None


class Summary(TypedDict):
    inputs: list[TensorRecord]
    outputs: list[TensorRecord]
    types: dict[str, int]  # the commonest first
    weights: dict[str, int]  # stored values, by their type
    weight_bytes: int
    flops: int  # of a forward pass
    uncounted: int  # layers that `flops` leaves out, since their shapes are not known


def summarize(inspected: InspectedModel) -> Summary:
    graph = inspected.graph

    def record(name: str, declared: Declared | None) -> TensorRecord:
        known = inspected.specs.get(name) or declared
        return {
            "name": name,
            "shape": inspected.shape(name),
            "declared": declared.shape if declared else None,
            "dtype": str(known.dtype) if known else None,
        }

    weights = Counter[str]()
    for array in graph.constants.values():
        weights[str(array.dtype)] += array.size
    # What depends on no input is computed once, and is no part of a pass.
    flops = [inspected.flops(node) for node in graph.walk() if not inspected.varying.isdisjoint(node.outputs)]
    return {
        "inputs": [record(name, declared) for name, declared in graph.inputs.items()],
        "outputs": [record(name, graph.declared_outputs.get(name)) for name in graph.outputs],
        "types": dict(Counter(node.type for node in graph.walk()).most_common()),
        "weights": dict(weights.most_common()),
        "weight_bytes": sum(array.nbytes for array in graph.constants.values()),
        "flops": sum(filter(None, flops)),
        "uncounted": flops.count(None),
    }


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
    problem = node.problem or inspected.refusals.get(node, "").removeprefix(f"{node.label}: ")
    if problem:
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
    graph = prune(inspected.graph, inspected.graph.outputs[:1])
    records = []
    if any(node.problem for node in graph.walk()) or not graph.inputs.keys() <= inspected.inputs.keys():
        return []
    with suppress(error):
        inputs = {name: inspected.inputs[name] for name in graph.inputs}
        axes = spatial_axes(graph, inputs)
        for axis, field in zip(axes, receptive_fields(*resolve(graph, inputs), axes)):
            record: HaloRecord = {"input": axis.lead, "axis": axis.dim}
            if isinstance(field, Obstacle):
                records.append(record | {"layer": field.node.name, "type": field.node.type, "reason": field.reason})
            elif track := field.tracks.get(graph.outputs[0]):
                halo = [max(math.ceil(side), 0) for side in field.halo(graph.outputs[0])]
                records.append(record | {"scale": float(track.scale), "halo": halo, "period": field.period})
    return records
