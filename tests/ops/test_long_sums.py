"""Whatever adds up many values in NumPy stays near the true sum, in every type and along every axis."""

import tracemalloc

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers.base import create
from models import assert_close, graph_model, node_model, randn
from one_node import ints, run

N = 300_000
TENTH = float(np.float32(0.1))


def tenths(*shape, dtype=np.float32):
    return np.full(shape, 0.1, dtype)


def reference(layer_type, *operands, **params):
    return create(layer_type, params).evaluate(*operands)[0]


@pytest.mark.parametrize(
    "layer_type, operands, params, expected",
    [
        ("ReduceSum", [tenths(N, 2)], {"axes": [0]}, N * TENTH),
        ("ReduceL1", [tenths(N, 2)], {"axes": [0]}, N * TENTH),
        ("ReduceMean", [tenths(N, 2)], {"axes": [0]}, TENTH),
        ("ReduceL2", [tenths(N, 2)], {"axes": [0]}, N**0.5 * TENTH),
        ("ReduceSumSquare", [tenths(N, 2)], {"axes": [0]}, N * TENTH**2),
        ("ReduceLogSum", [tenths(N, 2)], {"axes": [0]}, np.log(N * TENTH)),
        ("ReduceProd", [np.full((N, 2), 1 + 2**-20, np.float32)], {"axes": [0]}, (1 + 2**-20) ** N),
        ("Einsum", [tenths(N, 2)], {"equation": "ij->j"}, N * TENTH),
        ("Einsum", [tenths(N, 2)], {"equation": "...j->j"}, N * TENTH),
        ("Einsum", [tenths(N, 2), tenths(N, 2)], {"equation": "ij,ij->j"}, N * TENTH**2),
        ("MatMul", [tenths(N), tenths(N, 2)], {}, N * TENTH**2),
        ("Gemm", [tenths(N, 2), tenths(N, 1)], {"transA": 1}, N * TENTH**2),
        ("GlobalAveragePool", [tenths(1, N, 2).swapaxes(1, 2)], {}, TENTH),
        ("AveragePool", [tenths(1, 1, 5000)], {"kernel_size": 5000}, TENTH),
        ("Convolution", [tenths(1, 1, 3000), tenths(1, 1, 3000)], {}, 3000 * TENTH**2),
        ("Resize", [tenths(5000), None, None, ints(1)], {"mode": "linear", "antialias": 1}, TENTH),
        ("ScatterElements", [tenths(1), np.zeros(N, int), tenths(N)], {"reduction": "add"}, (N + 1) * TENTH),
        ("ScatterND", [tenths(1), np.zeros((N, 1), int), tenths(N)], {"reduction": "add"}, (N + 1) * TENTH),
        ("Sum", [tenths(2)] * 5000, {}, 5000 * TENTH),
    ],
)
def test_a_long_sum_does_not_drift(layer_type, operands, params, expected):
    y = reference(layer_type, *operands, **params)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, expected, rtol=2e-5 if layer_type in ("MatMul", "Gemm") else 1e-6)


def test_softmax_and_norms_over_a_long_outer_axis():
    x = np.tile(np.float32([[0, 0], [-2.3, -2.3]]), (N // 2, 1))
    np.testing.assert_allclose(reference("Softmax", x, axis=0).sum(0, float), 1, rtol=1e-6)
    np.testing.assert_allclose(np.exp(reference("LogSoftmax", x, axis=0)).sum(0, float), 1, rtol=2e-6)
    normalized = reference("BatchNormalization", x + 10, *np.float32([[1, 1], [0, 0]] * 2), training_mode=1, epsilon=0)
    np.testing.assert_allclose(abs(normalized), 1, rtol=1e-5)


@pytest.mark.parametrize("attributes", [{}, {"reverse": 1}, {"exclusive": 1}])
def test_a_running_sum_is_rounded_once(attributes):
    counts = np.arange(N) + 1 - attributes.get("exclusive", 0)
    expected = np.float32(counts[:: -1 if "reverse" in attributes else 1] * TENTH)
    y = run("CumSum", tenths(2, N), np.int64(-1), **attributes)
    np.testing.assert_allclose(y, [expected] * 2, rtol=2e-7)


def test_float16_counts_past_2048():
    ones = np.ones(4000, np.float16)
    assert reference("CumSum", ones, np.array(0))[-1] == 4000
    assert reference("ScatterElements", ones[:1] * 0, np.zeros(4000, int), ones, reduction="add") == 4000
    blocks = np.ones((1, 2100, 2100), np.float16)
    assert reference("Col2Im", blocks, ints(4199), ints(2100)).max() == 2100


@pytest.mark.parametrize("layer_type, axis", [("CumSum", np.array(0)), ("ReduceSum", ints(0))])
def test_no_float64_copy_is_made(layer_type, axis):
    x = tenths(1 << 20, 4)
    tracemalloc.start()
    reference(layer_type, x, axis)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


@pytest.mark.parametrize("op, expected", [("Sum", 1500), ("Mean", 1), ("Max", 1)])
def test_an_op_takes_more_operands_than_python_has_frames(op, expected):
    x = np.ones(4, np.float32)
    model = graph_model([helper.make_node(op, ["x"] * 1500, ["y"])], {"x": x})
    assert dnn.readNetFromONNX(model).forward(x).tolist() == [expected] * 4


def test_mean_variance_normalization_of_a_blank_page():
    x = randn(1, 3, 16, 16) * 0.1 + 250
    wide = x.astype(float)
    expected = (wide - wide.mean((0, 2, 3), keepdims=True)) / wide.std((0, 2, 3), keepdims=True)
    net = dnn.readNetFromONNX(node_model("MeanVarianceNormalization", x, opset=13))
    assert_close(net.forward(x), expected, 1e-4)


def test_a_faint_bin_of_a_spectrum_survives():
    x = np.float32([[1, 0, 1e-9, 0, 0, 0, -1, 0]])
    spectrum = run("STFT", x[..., None], np.int64(8), None, np.int64(8))[0, 0]
    np.testing.assert_allclose(spectrum[0], [1e-9, 0], rtol=1e-5)
