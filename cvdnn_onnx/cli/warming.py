"""Typical layers, for filling the kernel cache when the model is not known yet."""

from collections.abc import Iterator

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, create
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.net import Net
from cvdnn_onnx.net.devices import target_id

# The type, the parameters, and the shapes of the input and the weights.
TYPICAL = [
    ("Convolution", {"stride": 2, "pad": 1}, (1, 3, 128, 128), (32, 3, 3, 3)),
    ("Convolution", {"pad": 1}, (1, 64, 56, 56), (64, 64, 3, 3)),
    ("Convolution", {}, (1, 64, 56, 56), (64, 64, 1, 1)),
    ("Convolution", {"pad": 1, "group": 64}, (1, 64, 56, 56), (64, 1, 3, 3)),
    ("Deconvolution", {"stride": 2}, (1, 64, 32, 32), (64, 32, 2, 2)),
    ("Deconvolution", {"stride": 2, "pad": 1}, (1, 64, 32, 32), (64, 32, 4, 4)),
    ("Deconvolution", {"stride": 2, "pad": 1, "adj": 1}, (1, 64, 32, 32), (64, 32, 3, 3)),
    ("Deconvolution", {"stride": 2, "pad": 1}, (1, 32, 64, 64), (32, 3, 4, 4)),
]


def typical_nets(target: str) -> Iterator[tuple[Net, dict[str, Array]]]:
    """Each layer with a bias, alone and before a Relu, and an input for it."""
    for kind, params, x, weights in TYPICAL:
        layer, channels = create(kind, params), weights[kind == "Deconvolution"]
        constants = {"w": np.ones(weights, FLOAT32), "b": np.ones(channels, FLOAT32)}
        nodes = Node.of(kind, layer, ["x", "w", "b"], ["y"]), Node.of("Relu", create("Relu", {}), ["y"], ["z"])
        for output in "yz":
            net = Net(Graph(nodes, {"x": Declared(FLOAT32, x)}, (output,), constants))
            net.setPreferableTarget(target_id(target))
            yield net, {"x": np.ones(x, FLOAT32)}
