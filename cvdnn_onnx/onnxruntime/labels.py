"""ZipMap, in which scikit-learn's classifiers end. The graph gives the scores, and onnxruntime a dict for each row."""

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_onnx.importer.protos import pb
from cvdnn_onnx.onnxruntime.errors import InvalidArgument

Labels = list[int] | list[str]


def labels_of_outputs(graph: pb.GraphProto) -> dict[str, Labels]:
    """For each output that a ZipMap makes, perhaps by way of Identity nodes."""
    labels: dict[str, Labels] = {}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.domain == "ai.onnx.ml":
            texts = [text.decode(errors="replace") for attribute in node.attribute for text in attribute.strings]
            numbers = [number for attribute in node.attribute for number in attribute.ints]
            labels.update(dict.fromkeys(node.output, texts or numbers))
        elif node.op_type == "Identity" and node.input and node.input[0] in labels:
            labels.update(dict.fromkeys(node.output, labels[node.input[0]]))
    return {y.name: labels[y.name] for y in graph.output if y.name in labels}


def labelled(name: str, scores: Array, labels: Labels) -> list[dict[object, float]]:
    if scores.ndim not in (1, 2) or scores.shape[-1] != len(labels):
        raise InvalidArgument(f"output {name!r} has {len(labels)} labels, but scores of the shape {scores.shape}")
    return [dict(zip(labels, row)) for row in np.atleast_2d(scores).tolist()]
