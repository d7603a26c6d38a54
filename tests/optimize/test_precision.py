"""Sixteen bits on request, and files in QDQ form."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import cvdnn_onnx as dnn
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.target import TARGET
from cvdnn_onnx import tools
from cvdnn_onnx.net.explaining import explain
from models import assert_close, graph_model, node_model, randn, run_onnxruntime

gains = pytest.mark.skipif(TARGET.costs.dots_per_cycle <= 1, reason="this CPU has nothing to gain by 16 bits")
X = randn(1, 256, 24, 24)
LAYERS = {
    "Conv": (X, randn(128, 256, 3, 3)),
    "ConvTranspose": (X, randn(256, 128, 2, 2)),
    "MatMul": (randn(2, 100, 384), randn(384, 512)),
    "Gemm": (randn(200, 384), randn(384, 512)),
}


def on_target(model, target=dnn.DNN_TARGET_CPU_16BIT):
    net = dnn.readNetFromONNX(model)
    net.setPreferableTarget(target)
    return net


def algorithms(net):
    return " ".join(call.algorithm for call in explain(net).calls)


@gains
@pytest.mark.parametrize("op", LAYERS)
def test_16_bits_are_closer_than_bfloat16_on_any_threads_and_after_any_size(op, threads):
    model, x = node_model(op, *LAYERS[op]), LAYERS[op][0]
    net, truth = on_target(model), dnn.readNetFromONNX(model).forward(x)
    y = net.forward(x)
    assert "16 bits" in algorithms(net)
    assert 0 < np.linalg.norm(y - truth) / np.linalg.norm(truth) < 2e-3
    threads(7)
    other = pickle.loads(pickle.dumps(net))
    other.forward(np.concatenate([x, x]) * 1e6)
    np.testing.assert_array_equal(other.forward(x), y)
    net.setPreferableTarget(dnn.DNN_TARGET_CPU_FP16)
    np.testing.assert_array_equal(net.forward(x), truth)


@pytest.mark.parametrize(
    ("op", "x", "weights"),
    [
        ("Conv", X, np.ones((128, 256, 3, 3), np.float32)),
        ("MatMul", randn(200, 384), np.tri(384, dtype=np.float32)),
        ("Conv", X[:, :3], randn(8, 3, 3, 3)),
    ],
    ids=["a box filter", "a causal mask", "too few channels to gain"],
)
def test_what_stays_in_float32(op, x, weights):
    model = node_model(op, x, weights)
    np.testing.assert_array_equal(on_target(model).forward(x), dnn.readNetFromONNX(model).forward(x))


@gains
def test_a_transformer_in_16_bits_at_changing_sizes():
    text = "q = MatMul(x, a) k = MatMul(x, b) t = Transpose<perm=[0,2,1]>(k)"
    text += " s = MatMul(q, t) p = Softmax(s) y = MatMul(p, x)"
    stored = {"a": randn(128, 128) / 32, "b": randn(128, 128, seed=1) / 32}
    model = graph_model(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node, {"x": randn(2, 9, 128)}, stored)
    model.graph.input[0].type.tensor_type.shape.dim[1].Clear()
    net, plain = on_target(model), dnn.readNetFromONNX(model)
    for tokens in 700, 33, 513, 8, 777:
        y = net.forward(x := randn(2, tokens, 128))
        np.testing.assert_array_equal(y, on_target(model).forward(x))
        assert_close(y, plain.forward(x), 2e-3)
    assert "attention, 16 bits" in algorithms(net)


SMALL_SIGNAL_STACK = """
import ctypes, sys, numpy as np, cvdnn_onnx as dnn
from cvdnn_onnx.net.explaining import explain
stack = np.empty(6000, np.uint8)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_long * 3)(stack.ctypes.data, 0, stack.size), None) == 0
net = dnn.readNetFromONNX(sys.stdin.buffer.read())
net.setPreferableTarget(dnn.DNN_TARGET_CPU_16BIT)
net.forward(np.ones((2, 100, 384), np.float32))
print(explain(net).calls[-1].algorithm)
"""


@pytest.mark.skipif(not amx.available(), reason="this CPU has no AMX")
def test_int16_serves_where_linux_refuses_amx():
    model, x = node_model("MatMul", *LAYERS["MatMul"]), LAYERS["MatMul"][0]
    (net := on_target(model)).forward(x)
    assert algorithms(net) == "gemm, 16 bits on AMX"
    command = [sys.executable, "-c", SMALL_SIGNAL_STACK]
    assert subprocess.check_output(command, input=model.SerializeToString()).strip() == b"gemm, 16 bits"


def test_weights_that_are_fed_stay_in_float32():
    feeds = dict(zip("xw", LAYERS["MatMul"]))
    net = on_target(graph_model([helper.make_node("MatMul", ["x", "w"], ["y"])], feeds))
    net.forward(feeds)
    assert algorithms(net) == "gemm"


@gains
def test_compare_names_the_layer_that_loses_most():
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["t"], name="short"),
        helper.make_node("MatMul", ["t", "b"], ["y"], name="long"),
    ]
    model = graph_model(nodes, {"x": randn(200, 128)}, {"a": randn(128, 2048), "b": randn(2048, 256)})
    report = tools.compare(model, "float32", target="cpu16")
    assert report.ok and report.worst.name == "long" and 0 < report.worst.error < 1e-3
    assert tools.compare(model, "float32").worst is None


def qdq(op, x, weights, axis, scales, bias=None, **attributes):
    """With a zero point for each of the weights' scales."""
    rng = np.random.default_rng(0)
    stored = {"xs": np.float32(0.03), "xz": np.uint8(120), "w": rng.integers(-128, 128, weights, np.int8)}
    stored |= {"ws": rng.uniform(0.01, 0.02, scales).astype(np.float32), "wz": rng.integers(-9, 9, scales, np.int8)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "xs", "xz"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "xs", "xz"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "ws", "wz"], ["b"], axis=axis),
        helper.make_node(op, ["a", "b", *["c"] * bool(bias)], ["t"], name="product", **attributes),
        helper.make_node("Relu", ["t"], ["y"]),
    ]
    return graph_model(nodes, {"x": randn(*x)}, stored | ({"c": randn(bias)} if bias else {})), randn(*x)


@pytest.mark.parametrize(
    ("model", "x", "integers"),
    [
        (*qdq("Conv", (2, 7, 9, 20), (10, 7, 3, 3), 0, (10,), 10, pads=[1] * 4), True),
        (*qdq("Conv", (1, 6, 9, 20), (10, 3, 1, 1), 0, (10,), group=2, strides=[2, 2]), True),
        (*qdq("Conv", (1, 4, 5, 6, 7), (5, 4, 3, 3, 3), 0, (), 5), True),
        (*qdq("ConvTranspose", (1, 9, 3, 4, 5), (9, 6, 2, 2, 2), 1, (6,), 6, strides=[2] * 3), True),
        (*qdq("MatMul", (2, 5, 33), (33, 12), -1, (12,)), True),
        (*qdq("Gemm", (5, 133), (133, 12), 1, (12,), 12), True),
        (*qdq("Gemm", (1, 133), (20, 133), 0, (20,), 20, transB=1), True),
        (*qdq("Gemm", (5, 33), (12, 33), 0, (), 1, transB=1), True),
        (*qdq("Gemm", (5, 33), (12, 33), 0, (12,), 12, transB=1, alpha=2.0), False),
        (*qdq("MatMul", (5, 12), (12, 12), 0, (12,)), False),  # its scales run along the sum
        (*qdq("ConvTranspose", (1, 6, 5), (6, 3, 2), 1, (3,), group=2), False),
        (*qdq("Conv", (1, 2, 300), (4, 2, 65), 0, (4,)), True),
        (*qdq("Conv", (1, 6, 9, 9), (6, 1, 3, 3), 0, (6,), group=6), True),
    ],
    ids=lambda value: "",
)
def test_qdq_runs_on_integers_where_it_can(model, x, integers):
    net, plain = dnn.readNetFromONNX(model), dnn.readNetFromONNX(model)
    plain.enableFusion(False)
    for blob in x, np.concatenate([x, -x]):
        assert_close(net.forward(blob), plain.forward(blob))
    assert ("8 bits" in algorithms(net)) == integers


@pytest.mark.parametrize(("group", "kernel"), [(1, 1), (1, 3), (8, 3)])
def test_a_dynamically_quantized_layer_scales_in_its_epilogue_at_any_size(group, kernel):
    weights = np.random.default_rng(0).integers(0, 256, (8, 8 // group, kernel, kernel), np.uint8)
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        helper.make_node("ConvInteger", ["q", "w", "zero", "wz"], ["sums"], group=group),
        helper.make_node("Cast", ["sums"], ["t"], to=1),
        helper.make_node("Mul", ["t", "scale"], ["y"]),
    ]
    model = graph_model(nodes, {"x": randn(1, 8, 9, 9)}, {"w": weights, "wz": np.uint8(131)})
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.Clear()
    net = dnn.readNetFromONNX(model)
    for size in (9, 9), (5, 30), (21, 4), (22, 17):
        x = randn(1, 8, *size)
        assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0])
    assert explain(net).calls[-1].algorithm.endswith(("8 bits", "8 bits in pairs", "8 bits in quads", "8 bits on AMX"))


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize("shape", [(8, 1, 1), (), (2, 1, 8, 1, 1)], ids=["by channel", "one", "larger than the sums"])
def test_a_bias_of_int32_is_added_exactly_in_the_epilogue(group, shape):
    """A float holds neither the sums nor the bias."""
    stored = {"w": np.full((8, 1 if group > 1 else 400, 1, 1), 255, np.uint8)}
    stored |= {"bias": np.full(shape, 3 - 399 * 255 * 255, np.int32)}
    x = np.full((1, 8 if group > 1 else 400, 3, 19), 255, np.uint8)
    x[:, 0] = np.arange(19)
    nodes = [
        helper.make_node("ConvInteger", ["x", "w"], ["sums"], group=group),
        helper.make_node("Add", ["sums", "bias"] if shape else ["bias", "sums"], ["t"]),
        helper.make_node("Cast", ["t"], ["y"], to=1),
    ]
    net = dnn.readNetFromONNX(model := graph_model(nodes, {"x": x}, stored))
    np.testing.assert_array_equal(net.forward(x), run_onnxruntime(model, {"x": x})[0])
    assert ("elementwise elementwise" in algorithms(net)) == (len(shape) > 4)  # the Add and the Cast


@pytest.mark.parametrize(("zero", "weights_zero"), [(np.uint8(0), np.int8(0)), (np.int8(-128), np.uint8(128))], ids=str)
@pytest.mark.parametrize(
    ("op", "x", "weights"), [("Conv", (1, 133, 9, 20), (40, 133, 3, 3)), ("MatMul", (70, 133), (133, 40))]
)
def test_zero_points_that_need_no_correction(op, x, weights, zero, weights_zero):
    model, x = qdq(op, x, weights, 0, (), **{"pads": [1] * 4} if op == "Conv" else {})
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    bytes_ = numpy_helper.to_array(stored["w"]).view(weights_zero.dtype)
    for name, value in {"xz": zero, "wz": weights_zero, "w": bytes_}.items():
        stored[name].CopyFrom(numpy_helper.from_array(np.asarray(value), name))
    net, plain = dnn.readNetFromONNX(model), dnn.readNetFromONNX(model)
    plain.enableFusion(False)
    assert_close(net.forward(x), plain.forward(x))
    facts = explain(net).calls[-1].node.layer.head.facts
    assert facts.neutral_zero_points == (op == "Conv")  # a MatMul's image is its weights


@pytest.mark.parametrize("outputs", [["y"], ["y", "both"]], ids=["alone", "with the floats"])
def test_the_pieces_of_a_concat_are_quantized_by_their_makers(outputs):
    nodes = [
        helper.make_node("Relu", ["x"], ["a"]),
        helper.make_node("Neg", ["x"], ["b"]),
        helper.make_node("Concat", ["a", "b", "a", "stored"], ["both"], axis=1),
        helper.make_node("QuantizeLinear", ["both", "scale", "zero"], ["y"]),
    ]
    feeds, stored = {"x": randn(1, 3, 40)}, {"scale": np.float32(0.03), "zero": np.uint8(99), "stored": randn(1, 2, 40)}
    net = dnn.readNetFromONNX(model := graph_model(nodes, feeds, stored, outputs))
    np.testing.assert_array_equal(net.forward(feeds, outputs)[0], run_onnxruntime(model, feeds)[0])
    assert ("Fused" in [call.node.type for call in explain(net).calls]) == (outputs == ["y"])


@pytest.mark.parametrize("shape", [(33,), (0, 33), (5, 33)], ids=["a vector", "empty", "a matrix"])
def test_qdq_tensors_that_others_read_too(shape):
    """The first two are left to the layers that the file has."""
    model, x = qdq("MatMul", shape, (33, 12), 1, (12,))
    net, plain = dnn.readNetFromONNX(model), dnn.readNetFromONNX(model)
    plain.enableFusion(False)
    for names in ["y"], ["b", "a", "y"], ["t"]:
        for y, expected in zip(net.forward(x, names), plain.forward(x, names), strict=True):
            assert_close(y, expected)


def test_a_faulty_qdq_layer_is_refused_by_its_own_name():
    model, x = qdq("Conv", (1, 6, 9, 9), (4, 5, 3, 3), 0, (4,))
    with pytest.raises(dnn.error, match="'product'.*6 channels"):
        dnn.readNetFromONNX(model).forward(x)


@pytest.mark.parametrize(
    ("op", "x", "weights", "axis"), [("Conv", (1, 64, 30, 30), (64, 64, 3, 3), 0), ("MatMul", (12, 64), (64, 64), 1)]
)
def test_qdq_weights_stay_bytes_and_are_packed_before_the_first_pass(op, x, weights, axis):
    model, x = qdq(op, x, weights, axis, (64,))
    net = dnn.readNetFromONNX(model)
    net.forward(x)
    [schedule] = explain(net).schedules
    [packing] = schedule.packings
    constants = net.session.program(net.session.graph.outputs).graph.constants
    assert [array.dtype for array in constants.values() if array.shape == weights] == [np.int8]
    assert packing.nbytes < 4 * np.prod(weights)
    assert any("8 bits" in step.algorithm for step in schedule.steps)
    assert all(step.algorithm != "pack weights" for step in schedule.steps)
