"""What must come out to the bit: masks and their like, and the same input whatever came before."""

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_onnx.net.explaining import explain
from models import graph_model, node_model, randn

SHAPE = 64, 64, 3, 3
BLUR = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16
DESIGNED = {
    "ones": np.ones(SHAPE, np.float32),
    "box": np.full(SHAPE, 1 / 576, np.float32),
    "blur of each channel": np.eye(64, dtype=np.float32)[..., None, None] * BLUR,
    "sobel": np.broadcast_to(np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]]), SHAPE).copy(),
    "positive": abs(randn(*SHAPE)),
    "a mask among trained filters": np.concatenate([randn(63, *SHAPE[1:]), np.ones((1, *SHAPE[1:]), np.float32)]),
}


def holed():
    mask = np.ones((1, 64, 48, 48), np.float32)
    mask[..., 13:34, 10:39] = 0
    return mask


@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("name", DESIGNED)
def test_a_designed_filter_is_exactly_zero_in_a_hole(name, op, fusion):
    net = dnn.readNetFromONNX(node_model(op, holed(), DESIGNED[name], pads=[1] * 4))
    net.enableFusion(fusion)
    y = net.forward(holed())
    assert y.any() and not y[..., 14:33, 11:38].any()


def test_a_fed_filter_is_exact_too():
    feeds = {"x": holed(), "w": DESIGNED["ones"]}
    net = dnn.readNetFromONNX(graph_model([helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)], feeds))
    assert not net.forward(feeds)[..., 14:33, 11:38].any()


def test_trained_weights_keep_winograd_even_if_they_are_scaled_in_the_run():
    feeds = {"x": holed(), "style": np.float32([2])}
    nodes = [helper.make_node("Mul", ["w", "style"], ["v"]), helper.make_node("Conv", ["x", "v"], ["y"], pads=[1] * 4)]
    net = dnn.readNetFromONNX(graph_model(nodes, feeds, {"w": randn(*SHAPE)}))
    net.forward(feeds)
    assert "winograd" in explain(net).calls[-1].algorithm


def test_earlier_sizes_change_no_bit():
    model = node_model("Conv", randn(1, 192, 9), randn(384, 192, 5), pads=[2, 2])
    net = dnn.readNetFromONNX(model)
    for length in 500, 7, 260, 30, 120, 64, 12:
        x = randn(1, 192, length)
        np.testing.assert_array_equal(net.forward(x), dnn.readNetFromONNX(model).forward(x))
