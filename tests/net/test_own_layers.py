"""Layers that users make: from a dict with createLayer, and from a class with registerLayer."""

import json
import pickle

import numpy as np
import pytest
from onnx.helper import make_node

import cvdnn_onnx as dnn
from models import assert_close, graph_model, node_model, randn, run_onnxruntime
from small_nets import X, autoencoder, regression_case


def test_a_dict_written_by_hand():
    weights, bias = randn(3, 2, 4, 4), randn(2)
    params = {"kernel_size": 4, "stride": 2, "pad": 1, "num_output": 2, "bias_term": True}
    layer = dnn.createLayer("Deconvolution", params, [weights.astype(np.float64), bias.tolist()])
    model = node_model("ConvTranspose", X, weights, bias, strides=[2, 2], pads=[1] * 4)
    assert_close(layer.forward(X), run_onnxruntime(model, {"x": X})[0])


@pytest.mark.parametrize("adj, size", [(0, 82), (1, 83), (2, 84)])
def test_pad_mode_and_adj_give_opencvs_size(adj, size):
    params = {"stride_h": 3, "stride_w": 3, "pad_mode": "SAME", "adj_h": adj, "adj_w": adj}
    layer = dnn.createLayer("Deconvolution", params, [randn(1, 1, 4, 4)])
    assert layer.forward(randn(1, 1, 28, 28)).shape == (1, 1, size, size)


@pytest.mark.parametrize("name", ["same_lower", "same_with_output_padding", "uneven_pads", "one_dimensional"])
def test_an_imported_layers_dict_builds_the_same_layer(name):
    path, x, expected = regression_case(name)
    layer = dnn.readNetFromONNX(path).getLayer("deconv")
    assert_close(dnn.createLayer(layer.type, json.loads(json.dumps(layer.params)), layer.blobs).forward(x), expected)


def test_other_types_of_layer():
    np.testing.assert_array_equal(dnn.createLayer("ReLU").forward(X), np.maximum(X, 0))
    assert dnn.createLayer("Reshape", {}, [[3, -1]]).forward(X).shape == (3, 30)


def test_a_mistyped_dict_is_refused():
    with pytest.raises(dnn.error, match="no parameter 'strides_h'"):
        dnn.createLayer("Deconvolution", {"strides_h": 2}, [randn(3, 2, 2, 2)])
    with pytest.raises(dnn.error, match="no layer type 'Upconvolution'"):
        dnn.createLayer("Upconvolution", {}, [])
    with pytest.raises(dnn.error, match="'layer'.*weights"):
        dnn.createLayer("Deconvolution", {}, []).forward(X)


class CentreCrop:
    """Like many published layers, it notes in getMemoryShapes what forward will need."""

    def __init__(self, params, blobs):
        self.size, self.gain = params["size"], blobs[0]

    def getMemoryShapes(self, inputs):
        batch, channels, height, _ = inputs[0]
        self.top = (height - self.size) // 2
        return [[batch, channels, self.size, inputs[0][3]]]

    def forward(self, inputs):
        inputs[0] *= self.gain
        return [inputs[0][:, :, self.top : self.top + self.size]]


def read_with(cls, layer_type="Crop", model=None):
    nodes = [make_node("Crop", ["x", "gain"], ["t"], "crop", size=2, domain="mine"), make_node("Neg", ["t"], ["y"])]
    dnn.registerLayer(layer_type, cls)
    try:
        return dnn.readNetFromONNX(model or graph_model(nodes, {"x": X}, {"gain": np.float32(3)}))
    finally:
        dnn.unregisterLayer(layer_type)


def test_a_registered_class_runs_an_op_that_we_lack():
    net = read_with(CentreCrop)
    for height in 6, 10, 6:
        x = randn(1, 3, height, 5)
        assert_close(net.forward(x), -3 * randn(1, 3, height, 5)[:, :, height // 2 - 1 :][:, :, :2])
        np.testing.assert_array_equal(x, randn(1, 3, height, 5))


def test_its_blobs_can_be_edited_and_it_pickles():
    net = read_with(CentreCrop)
    net.setParam("crop", 0, 5)
    assert_close(pickle.loads(pickle.dumps(net)).forward(X), -5 * X[:, :, 2:4])


def test_unregistering_ends_it():
    read_with(CentreCrop)
    with pytest.raises(dnn.error, match="Crop.*unsupported"):
        read_with(CentreCrop, "Other")


def test_a_class_can_take_over_deconvolution():
    class Stride:
        def __init__(self, params, blobs):
            self.stride = params["stride_h"]

        def forward(self, inputs):
            return [np.full_like(inputs[0], self.stride)]

    np.testing.assert_array_equal(
        read_with(Stride, "Deconvolution", autoencoder()).forward(X), np.full((1, 4, 4, 3), 2)
    )


def test_a_class_can_take_over_an_op_that_the_optimizer_knows():
    model = graph_model([make_node("Identity", ["x"], ["t"], "twice"), make_node("Neg", ["t"], ["y"])], {"x": X})
    net = read_with(Double, "Identity", model)
    np.testing.assert_array_equal(net.forward(X), -2 * X)
    assert net.getLayer("twice").type == "Identity"


@pytest.mark.parametrize(
    "forward, cause",
    [
        (lambda self, inputs: self.absent, "AttributeError.*absent"),
        (lambda self, inputs: inputs, r"\(1, 3, 6, 5\).*promised.*\(1, 3, 2, 5\)"),
        (lambda self, inputs: inputs[0], "list of arrays"),
    ],
)
def test_a_faulty_class_is_explained(forward, cause):
    with pytest.raises(dnn.error, match=f"'crop'.*{cause}"):
        read_with(type("Faulty", (CentreCrop,), {"forward": forward})).forward(X)


class Double:
    def __init__(self, params, blobs):
        pass

    def forward(self, inputs):
        return [inputs[0] * 2]


def test_a_name_with_a_domain_supplies_that_domains_op_alone():
    nodes = [make_node("Neg", ["x"], ["t"], domain="com.mine"), make_node("Neg", ["t"], ["y"])]
    np.testing.assert_array_equal(read_with(Double, "com.mine.Neg", graph_model(nodes, {"x": X})).forward(X), -2 * X)


@pytest.mark.parametrize(
    "op, attributes, told",
    [
        ("Tanh", {}, {}),
        ("LeakyRelu", {"alpha": 0.5}, {"alpha": 0.5, "negative_slope": 0.5}),
        ("MaxPool", {"kernel_shape": [1, 2]}, {"kernel_shape": (1, 2), "kernel_size": (1, 2), "pool": "MAX"}),
        ("GlobalAveragePool", {}, {"pool": "AVE", "global_pooling": 1}),
        ("Sum", {}, {"operation": "sum"}),
        ("ReduceLogSumExp", {}, {"reduce": "LOG_SUM_EXP"}),
    ],
)
def test_a_class_replaces_the_type_that_get_layer_reports(op, attributes, told):
    model = node_model(op, X, **attributes)
    kind = dnn.readNetFromONNX(model).getLayer("node").type
    net = read_with(Double, kind, model)
    np.testing.assert_array_equal(net.forward(X), 2 * X)
    assert (net.getLayer("node").type, net.getLayer("node").params) == (kind, told)


def test_an_ops_own_name_stands_for_that_op_alone():
    model = node_model("LogSoftmax", X)
    assert_close(read_with(Double, "Softmax", model).forward(X), run_onnxruntime(model, {"x": X})[0])


def test_a_class_is_told_opencvs_names_beside_onnxs():
    model = node_model("Probe", X, strides=[2], dilations=[1, 2], pads=[1, 2, 3, 4], auto_pad="SAME_LOWER")
    onnx_names = {"strides": (2,), "dilations": (1, 2), "pads": (1, 2, 3, 4), "auto_pad": "SAME_LOWER"}
    opencv_names = {"stride": 2, "dilation": (1, 2), "pad": (1, 2, 3, 4), "pad_mode": "SAME"}
    assert read_with(Double, "Probe", model).getLayer("node").params == onnx_names | opencv_names


class Above(Double):
    dataDependent = True

    def forward(self, inputs):
        x, threshold = inputs
        return [x[x > threshold].astype(float), np.flatnonzero(x > threshold)]


def above(*outputs):
    nodes = [make_node("Above", ["x", "t"], ["kept", *outputs], "above"), make_node("Neg", ["kept"], ["y"])]
    return read_with(Above, "Above", graph_model(nodes, {"x": X, "t": np.float32(0)}, outputs=["y", *outputs]))


def test_values_may_decide_the_shapes_of_a_class_that_says_so():
    for net in above("where"), pickle.loads(pickle.dumps(above("where"))):
        for threshold in 0, 1, 9:
            y, where = net.forward({"x": X, "t": threshold}, [])
            np.testing.assert_array_equal(y, -X[threshold < X], strict=True)
            np.testing.assert_array_equal(where, np.flatnonzero(threshold < X), strict=True)
    with pytest.raises(dnn.error, match="'above'.*2 arrays, but the node has 3 outputs"):
        above("where", "more").forward({"x": X, "t": 0})
