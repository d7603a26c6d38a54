"""The small models that the tests of Net share."""

from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from models import graph_model, randn

TESTDATA = Path(__file__).parents[1] / "testdata"
X = randn(1, 3, 6, 5)
WEIGHTS = {"w1": randn(4, 3, 3, 3), "b1": randn(4), "w2": randn(4, 2, 2, 2), "b2": randn(2)}


def autoencoder(outputs=("y", "mask"), **changed):
    """x -> conv -> c -> relu -> r -> up -> y, and c -> gate -> mask."""
    nodes = [
        make_node("Conv", ["x", "w1", "b1"], ["c"], "conv", kernel_shape=[3, 3]),
        make_node("Relu", ["c"], ["r"], "relu"),
        make_node("ConvTranspose", ["r", "w2", "b2"], ["y"], "up", kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Sigmoid", ["c"], ["mask"], "gate"),
    ]
    model = onnx.shape_inference.infer_shapes(graph_model(nodes, {"x": X}, WEIGHTS | changed, outputs))
    del model.graph.value_info[:]
    return model


def difference():
    """y = a - b."""
    return onnx.shape_inference.infer_shapes(
        graph_model([make_node("Sub", ["a", "b"], ["y"], "sub")], {"a": X, "b": X})
    )


class Gain:
    """A user's layer. layers-v1.pickle.gz names this class, so it must stay here."""

    def __init__(self, params, blobs):
        self.gain, (self.offset,) = params["gain"], blobs

    def forward(self, inputs):
        return [inputs[0] * self.gain + self.offset]


def as_buffer(model):
    return np.frombuffer(model.SerializeToString(), np.uint8)


def regression_case(name):
    """The model's path, its input and the right output, which is None if it must be refused."""
    path = TESTDATA / "deconvolution" / f"{name}.onnx"
    with np.load(path.with_suffix(".npz")) as arrays:
        return str(path), arrays["x"], arrays.get("expected")


# What each refusal must say.
REFUSED = {
    "bias_of_wrong_length": "bias.*output channel",
    "group_does_not_divide": "group",
    "pads_with_auto_pad": "pads.*auto_pad",
}
VALID = sorted({path.stem for path in TESTDATA.glob("deconvolution/*.onnx")} - set(REFUSED))
