"""Those calls of cv2.dnn's Net that its samples use beside `forward`."""

import numpy as np
import pytest
from onnx import parser

import cvdnn_onnx as dnn

ONES = np.ones(2, np.float32)


@pytest.fixture
def net():
    model = parser.parse_model('<opset_import: ["": 18]> g (float[2] a, float[2] b) => (y) { y = Sub(a, b) }')
    model.graph.node[0].name = "minus\x1b[2J"
    return dnn.readNetFromONNX(model)


def test_further_names_go_by_position_but_never_displace_the_files(net):
    net.setInputsNames(["left", "right"])
    net.setInput(3 * ONES, "left")
    net.setInput(ONES, "b")
    assert net.forward().tolist() == net.forward({"a": 3 * ONES, "right": ONES}).tolist() == [2, 2]
    net.setInputsNames(["b", "a"])
    assert net.forward({"a": 3 * ONES, "b": ONES}).tolist() == [2, 2]
    for wrong in "ab", ["p", "p"], ["p", "q", "r"], [1]:
        with pytest.raises(dnn.error, match="inputBlobNames"):
            net.setInputsNames(wrong)


def test_passes_in_flight_keep_the_blobs_that_they_started_with(net):
    net.setInput(ONES, "b")
    pending = []
    for value in range(4):
        net.setInput(value * ONES, "a")
        pending.append(net.forwardAsync())
    assert pending[0].wait_for(-1) and pending[0].valid()
    is_ready, last = pending.pop().get(-1)
    assert is_ready and [y[0] for y in (*(each.get() for each in pending), last)] == [-1, 0, 1, 2]
    with pytest.raises(dnn.error, match="only once"):
        pending[0].get()


def test_a_pass_in_flight_raises_where_it_is_fetched(net):
    pending = net.forwardAsync("y")
    with pytest.raises(dnn.error, match="'a' is not set"):
        pending.get()


def test_the_profile_is_printed_once_there_is_one(net, capsys):
    net.printPerfProfile()
    assert not capsys.readouterr().out
    net.forward({"a": ONES, "b": ONES})
    net.printPerfProfile()
    layer, total = capsys.readouterr().out.splitlines()
    assert layer.split()[:2] == ["minus\\x1b[2J", "NaryEltwise"] and total.endswith("100.0%")
