"""ConvTranspose's rule, as docs/deconvolution.md states it."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from onnx import helper

import cvdnn_onnx as dnn
from geometries import cases
from models import assert_close, graph_model, node_model, randn, run_onnxruntime

ONE = np.ones(1, np.float32)


def deconvolve(x, weights, *bias, **attributes):
    return dnn.readNetFromONNX(node_model("ConvTranspose", x, weights, *bias, **attributes)).forward(x)


def uncropped(x, taps, stride, dilation):
    """The definition for one channel in 1-D, with zeros beyond its end."""
    y = np.zeros(stride * len(x) + dilation * len(taps) + 8)
    for i, j in np.ndindex(len(x), len(taps)):
        y[i * stride + j * dilation] += x[i] * taps[j]
    return y


# Four inputs, and unless stated a kernel of 3 and a stride of 2: nine pixels before cropping.
WINDOWS = [
    ({}, 9, 0),
    ({"auto_pad": "VALID"}, 9, 0),
    ({"auto_pad": "SAME_UPPER"}, 8, 0),
    ({"auto_pad": "SAME_LOWER"}, 8, 1),
    ({"auto_pad": "SAME_UPPER", "opset": 10}, 8, 0),
    ({"auto_pad": "SAME_UPPER", "output_padding": [1]}, 8, 1),
    ({"auto_pad": "SAME_UPPER", "kernel_shape": [1]}, 8, 0),
    ({"auto_pad": "SAME_LOWER", "kernel_shape": [2], "strides": [4]}, 16, 0),
    ({"auto_pad": "SAME_UPPER", "pads": [0, 0]}, 8, 0),
    ({"output_shape": [8]}, 8, 1),
    ({"output_shape": [8], "auto_pad": "SAME_UPPER"}, 8, 0),
    ({"output_shape": [8], "auto_pad": "SAME_UPPER", "output_padding": [1]}, 8, 1),
    ({"output_shape": [8], "pads": [0, 1]}, 8, 1),
    ({"output_shape": [3]}, 3, 3),
    ({"output_shape": [10], "auto_pad": "SAME_UPPER"}, 10, 0),
    ({"output_shape": [0, 1, 8], "auto_pad": "SAME_LOWER"}, 8, 0),
    ({"output_shape": [-1, 7, 8]}, 8, 0),
    ({"output_padding": [1], "strides": [1], "dilations": [2]}, 9, 0),
    ({"pads": [0, 1]}, 8, 0),
    ({"pads": [1, 1], "dilations": [2]}, 9, 1),
]


@pytest.mark.parametrize(("attributes", "size", "begin"), WINDOWS, ids=str)
def test_the_output_is_a_window_on_the_uncropped_result(attributes, size, begin):
    attributes = {"kernel_shape": [3], "strides": [2], "dilations": [1]} | attributes
    x, weights = randn(1, 1, 4), randn(1, 1, *attributes["kernel_shape"], seed=1)
    whole = uncropped(x.ravel(), weights.ravel(), *attributes["strides"], *attributes["dilations"])
    assert_close(deconvolve(x, weights, ONE, **attributes).ravel(), whole[begin : begin + size] + 1)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"output_shape": [13, 13]}, "output_shape.*at most 10"),
        ({"output_shape": [8, 8, 8]}, "output_shape"),
        ({"output_padding": [2, 2]}, "output_padding"),
        ({"pads": [1, 1, 1, 1], "auto_pad": "VALID"}, "pads.*auto_pad"),
        ({"pads": [-1, 0, 0, 0]}, "pads"),
        ({"pads": [5, 0, 4, 0]}, "pads.*leaves nothing"),
        ({"pads": [0] * 9}, "pads.*needs 4 values"),
        ({"strides": [2, 2, 2]}, "strides.*needs 2 values"),
        ({"strides": [0, 2]}, "strides"),
        ({"dilations": [1, -1]}, "dilations"),
        ({"auto_pad": "SAME_MIDDLE"}, "auto_pad"),
        ({"kernel_shape": [3, 4]}, "kernel_shape"),
        ({"group": 3}, "group"),
    ],
    ids=str,
)
def test_refusals_name_the_node_and_the_attribute(attributes, words):
    with pytest.raises(dnn.error, match=f"'node'.*{words}"):
        deconvolve(randn(1, 2, 4, 4), randn(2, 1, 3, 3), **{"strides": [2, 2]} | attributes)


def test_the_keras_case_is_83_pixels_wide():
    x, weights = randn(1, 1, 28, 28), randn(1, 1, 4, 4)
    attributes = {"strides": [3, 3], "auto_pad": "SAME_LOWER", "output_shape": [-1, 1, 83, 83]}
    net = dnn.readNetFromONNX(node_model("ConvTranspose", x, weights, opset=1, **attributes))
    assert_close(net.forward(x), deconvolve(x, weights, strides=[3, 3])[..., 1:84, 1:84])
    params = net.getLayer(1).params
    assert (params["adj_h"], params["adj_w"], params["pad_mode"]) == (1, 1, "SAME")


def test_an_odd_cut_at_an_old_opset_gets_a_warning():
    with pytest.warns(UserWarning, match="'node'.*odd"):
        deconvolve(randn(1, 1, 4), randn(1, 1, 3), strides=[2], output_shape=[8], opset=10)


def test_weights_and_bias_may_be_fed():
    feeds = {"X": randn(1, 2, 3, 3), "W": randn(2, 3, 3, 3), "B": randn(3)}
    window = {"pads": [1] * 4, "strides": [2, 2]}
    node = helper.make_node("ConvTranspose", list(feeds), ["y"], output_shape=[1, 3, 5, 5], **window)
    net = dnn.readNetFromONNX(graph_model([node], feeds))
    for gain in (1, 2):
        given = {name: (array * gain).astype(np.float64) for name, array in feeds.items()}
        y = net.forward(given)
        assert y.shape == (1, 3, 5, 5)
        assert_close(y, deconvolve(*(array * gain for array in feeds.values()), **window))
    with pytest.raises(dnn.error, match="one value per output channel"):
        net.forward(feeds | {"B": randn(2)})


def test_weights_may_be_computed_on_each_call():
    feeds = {"x": randn(1, 4, 9, 9), "v": randn(4, 3, 4, 4)}
    nodes = [
        helper.make_node("Tanh", ["v"], ["w"]),
        helper.make_node("ConvTranspose", ["x", "w"], ["y"], strides=[2, 2]),
    ]
    model = graph_model(nodes, feeds)
    assert_close(dnn.readNetFromONNX(model).forward(feeds), run_onnxruntime(model, feeds)[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-6)])
def test_other_float_types(dtype, tolerance):
    x, weights = randn(1, 8, 6, 7, dtype=dtype), randn(8, 3, 3, 3, dtype=dtype)
    y = deconvolve(x, weights, strides=[2, 3])
    assert y.dtype == dtype
    assert_close(y, deconvolve(x.astype(np.float32), weights.astype(np.float32), strides=[2, 3]), tolerance)


def test_one_net_takes_any_size():
    weights = randn(4, 3, 3, 3)
    net = dnn.readNetFromONNX(
        node_model("ConvTranspose", randn(1, 4, 8, 8), weights, strides=[2, 2], auto_pad="SAME_LOWER")
    )
    for shape in [(1, 4, 8, 8), (3, 4, 1, 1), (1, 4, 33, 70), (0, 4, 2, 2)]:
        expected = deconvolve(randn(*shape), weights, strides=[2, 2], pads=[1, 1, 0, 0])
        assert_close(net.forward(randn(*shape)), expected)


@settings(max_examples=120)
@given(cases("ConvTranspose") | cases("Conv"))
def test_onnxruntime_agrees_wherever_it_follows_the_rule(case):
    a, kernel = case.attributes, case.weights[2:]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, a["dilations"])]
    same = a.get("auto_pad", "").startswith("SAME")
    if case.op == "Conv":  # it refuses dilations with SAME, and lets SAME's pads go negative
        assume(not same or max(a["dilations"]) == 1 and all(k >= s for k, s in zip(kernel, a["strides"])))
    else:
        assume(all(padding < s for padding, s in zip(a["output_padding"], a["strides"])))
        assume(not same or "output_shape" in a or all(span >= s for span, s in zip(spans, a["strides"])))
    model, x = case.model(), case.arrays()[0]
    model.graph.input[0].type.tensor_type.ClearField("shape")  # its shape inference rejects valid models
    assert_close(dnn.readNetFromONNX(model).forward(x), run_onnxruntime(model, {"x": x})[0], 1e-4)
