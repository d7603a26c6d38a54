"""Moved to runtime/blobs.py and runtime/channels.py."""

from cvdnn_onnx.graph import Graph
from cvdnn_onnx.runtime.blobs import convert, number
from cvdnn_onnx.runtime.channels import COLOURS, takes_channels_last

__all__ = ["COLOURS", "convert", "find_channel_axis", "number"]


def find_channel_axis(graph: Graph, name: str) -> int:
    return -1 if takes_channels_last(graph, name) else 1
