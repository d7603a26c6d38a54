"""Layers as plain data, for `dump` and for the reports that quote a layer."""

from __future__ import annotations

from typing import Any

from cvdnn_layers.geometry import Axis, Geometry
from cvdnn_onnx.graph import Node
from cvdnn_onnx.tools.subject import Subject, walk


def describe(subject: Subject) -> list[dict[str, Any]]:
    return [describe_layer(subject, node) for node in walk(subject.graph)]


def describe_layer(subject: Subject, node: Node) -> dict[str, Any]:
    """A shape that is not known is None."""

    def shapes(names: tuple[str, ...]) -> list[Any]:
        return [subject.specs[name].shape if name in subject.specs else None for name in names]

    layer: dict[str, Any] = {
        "name": node.name,
        "type": node.type,
        "params": dict(sorted(node.params.items())),
        "inputs": node.inputs,
        "outputs": node.outputs,
        "input_shapes": shapes(node.inputs),
        "output_shapes": shapes(node.outputs),
        "blobs": {name: subject.specs[name].shape for name in node.inputs if name in subject.graph.constants},
    }
    if problem := node.problem or subject.refusals.get(node, "").removeprefix(f"{node.label}: "):
        layer["problem"] = problem
    elif node.type == "Deconvolution" and node.outputs[0] in subject.specs:
        axes = node.layer.axes(*layer["input_shapes"][:2])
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
