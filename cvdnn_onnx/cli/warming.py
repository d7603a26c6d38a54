"""The `warmup` command: a model's sizes, or some typical layers when the model is not known yet."""

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, create, error
from cvdnn_onnx.cli.reports import count
from cvdnn_onnx.cli.terminal import progress
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.net import Net
from cvdnn_onnx.net.devices import target_id
from cvdnn_onnx.tools.inspected import InspectedModel
from cvdnn_onnx.tools.warming import SAMPLES, Ranges, warm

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


def warm_typical(target: str) -> None:
    """Each layer with a bias, alone and before a Relu."""
    with progress("warming up", len(TYPICAL)) as advance:
        for kind, params, x, weights in TYPICAL:
            layer, channels = create(kind, params), weights[kind == "Deconvolution"]
            constants = {"w": np.ones(weights, FLOAT32), "b": np.ones(channels, FLOAT32)}
            nodes = Node.of(kind, layer, ["x", "w", "b"], ["y"]), Node.of("Relu", create("Relu", {}), ["y"], ["z"])
            net = Net(Graph(nodes, {"x": Declared(FLOAT32, x)}, ("y", "z"), constants))
            net.setPreferableTarget(target_id(target))
            for output in "yz":
                net.forward(np.ones(x, FLOAT32), output)
            advance()


def warm_model(inspected: InspectedModel, ranges: Ranges, given: dict[str, Array]) -> list[str]:
    """Gives notes."""
    ranged = [name for name, axes in ranges.items() if any(len(axis) > 1 for axis in axes)]
    if not ranged:
        given = inspected.feeds(given)
    elif both := [name for name in ranged if name in given]:
        raise error(f"the input {both[0]!r} has both a range of sizes and a file, which has one size")
    else:
        inspected.require_runnable(at_these_shapes=False)
    with progress("warming up", SAMPLES if ranged else None) as advance:
        sweep = warm(inspected, ranges, given, advance)
    notes = [f"planned {count(sweep.sizes, 'size')} within the ranges"] * bool(ranged)
    notes += [f"the model refuses {sweep.refused} others, as in: {sweep.refusal}"] * bool(sweep.refused)
    return inspected.notes + notes
