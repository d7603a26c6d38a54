"""What ONNX's node tests leave out of the elementwise, reducing and random ops: old forms, edges and refusals."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import cvdnn_onnx as dnn
from cvdnn_layers.base import LAYERS
from cvdnn_layers.expression import NUMPY
from cvdnn_layers.ops.elementwise import Elementwise
from models import graph_model, node_model, randn, run_onnxruntime

X = randn(2, 3, 4, 3)
EDGES = np.float32([-100, -20, -2.5, -1.5, -0.5, -0.49999997, -1e-3, 0, 1e-3, 0.5, 1.5, 2.5, 30, 2**23 + 1])


def run(op, x, *stored, **attributes):
    return dnn.readNetFromONNX(node_model(op, x, *stored, **attributes)).forward(x)


FORMULAS = {op: cls.formula for op, cls in LAYERS.items() if issubclass(cls, Elementwise) and hasattr(cls, "formula")}
NOT_IN_ONNXRUNTIME = ("Not", "Expm1", "Log1p", "Erfc")  # for floats
UNARY = [op for op, formula in FORMULAS.items() if formula.__code__.co_argcount == 3 and op not in NOT_IN_ONNXRUNTIME]


@pytest.mark.parametrize("op", UNARY)
def test_a_formula_holds_at_the_edges(op):
    expected = run_onnxruntime(node_model(op, EDGES, opset=20), {"x": EDGES})[0]
    np.testing.assert_allclose(run(op, EDGES, opset=20), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("op", ["Round", "Sign"])
def test_a_formula_agrees_with_a_reference_of_its_own(op):
    x, layer = np.float32([*EDGES, np.inf, -np.inf, np.nan]), LAYERS[op]({})
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(layer.formula(NUMPY, x), layer.reference(x))


V = np.float32([1, 2, 3])


@pytest.mark.parametrize(
    "op, opset, stored, attributes, expected",
    [
        ("Add", 6, [V], {"broadcast": 1, "axis": 1}, X + V[:, None, None]),
        ("Div", 6, [V], {"broadcast": 1}, X / V),
        ("Mul", 1, [X[0, :, :, 0]], {"broadcast": 1, "axis": 1, "consumed_inputs": [0]}, X * X[0, :, :, :1]),
        ("Greater", 1, [V - 2], {"broadcast": 1, "axis": 1}, np.greater(X, V[:, None, None] - 2)),
        ("Pow", 1, [V], {"broadcast": 1, "axis": 1}, X ** V[:, None, None]),
        ("PRelu", 6, [V], {}, np.where(X < 0, X * V[:, None, None], X)),
        ("PRelu", 7, [V], {}, np.where(X < 0, X * V, X)),
        ("Relu", 1, [], {"consumed_inputs": [0]}, np.maximum(X, 0)),
        ("Selu", 1, [], {}, 1.0507 * np.where(X < 0, 1.6732 * np.expm1(X), X)),
        ("Clip", 6, [], {"min": -0.5}, np.maximum(X, -0.5)),
        ("Cast", 1, [], {"to": "INT32"}, X.astype(np.int32)),
        ("Dropout", 6, [], {"is_test": 1, "ratio": 0.3}, X),
        ("TopK", 1, [], {"k": 2, "axis": 2}, -np.sort(-X, 2)[:, :, :2]),
        ("ReduceSum", 1, [], {"axes": [1, 3], "keepdims": 0}, X.sum((1, 3))),
        ("HardSwish", 11, [], {}, X * np.clip(X / 6 + 0.5, 0, 1)),
    ],
)
def test_old_forms(op, opset, stored, attributes, expected):
    model = node_model(op, X, *stored, opset=opset, **attributes)
    np.testing.assert_allclose(dnn.readNetFromONNX(model).forward(X), expected, rtol=1e-5, atol=1e-6, strict=True)


BIG = 2**62 + 1


@pytest.mark.parametrize(
    "op, x, stored, expected",
    [
        ("Div", np.int64([-7, 7, BIG]), [np.int64([2, -2, 1])], [-3, -3, BIG]),
        ("Pow", np.int64([3, 2, -1, 3]), [np.int64([39, -1, -3, 2])], [3**39, 0, -1, 9]),
        ("Pow", np.int64([3]), [np.uint64([39])], [3**39]),
        ("Sign", np.uint8([0, 200]), [], [0, 1]),
        ("Clip", np.int64([0, BIG]), [np.int64(5)], [5, BIG]),
        ("ReduceMean", np.int32([-3, -4]), [], [-3]),
        ("ReduceSum", np.float16([1] * 4000), [], [4000]),
        ("ReduceMax", np.zeros(0, np.int8), [], [-128]),
        ("TopK", np.int8([-128, 127, 0]), [np.int64([3])], [127, 0, -128]),
        ("CumSum", np.int64([BIG, 1]), [np.int32(0)], [BIG, BIG + 1]),
        ("Range", np.int64(BIG), [np.int64(BIG - 3), np.int64(-2)], [BIG, BIG - 2]),
        ("Range", np.float32(0), [np.float32(0.3), np.float32(0.1)], np.float32([0, 0.1, 0.2]).tolist()),
    ],
)
def test_results_are_exact_and_keep_their_type(op, x, stored, expected):
    y = run(op, np.asarray(x), *map(np.asarray, stored), opset=18)
    assert (y.tolist(), y.dtype) == (expected, x.dtype)


@pytest.mark.parametrize(
    "op, x, stored, attributes, message",
    [
        ("Add", X, [randn(4)], {}, r"\(2, 3, 4, 3\) and \(4,\) do not broadcast"),
        ("Add", X, [V], {"opset": 6, "broadcast": 1, "axis": 4}, "axis is 4"),
        ("PRelu", V, [randn(2, 3)], {}, "slope has shape"),
        ("Clip", X, [V], {}, "a bound has shape"),
        ("Celu", X, [], {"alpha": 0.0}, "alpha is 0"),
        ("Gelu", X, [], {"opset": 20, "approximate": "fast"}, "approximate is 'fast'"),
        ("Div", np.int32([1]), [np.int32([0])], {}, "divided by zero"),
        ("Mod", np.int32([1]), [np.int32([0])], {}, "divided by zero"),
        ("Cast", X, [], {"to": TensorProto.STRING}, "string is not supported"),
        ("Cast", X, [], {"to": 999}, "999 is no tensor type"),
        ("ReduceMean", X, [], {"axes": [4]}, "axis 4 is out of range"),
        ("ArgMax", X[:0], [], {}, "no elements along axis 0"),
        ("TopK", X, [np.int64([4])], {}, "k is 4"),
        ("CumSum", X, [np.int64(-5)], {}, "axis -5 is out of range"),
        ("Range", np.array(0), [np.array(5), np.array(0)], {}, "has no end"),
        ("Range", np.array(0), [np.array(2**50), np.array(1)], {}, "limit"),
        ("ConstantOfShape", np.int64([2, -1]), [], {}, "cannot be negative"),
        ("QuantizeLinear", X, [randn(4)], {}, r"scale has shape \(4,\)"),
        ("RandomNormalLike", np.int32([1]), [], {}, "floating-point"),
    ],
)
def test_refusals_name_the_node_and_the_cause(op, x, stored, attributes, message):
    with pytest.raises(dnn.error, match=rf"node 'node' \({op}\).*{message}"):
        run(op, x, *stored, **attributes)


def noise(op, **attributes):
    """A Net that adds two draws of this op, which depend on no input."""
    like = ["like"] if op.endswith("Like") else []
    attributes |= {} if like else {"shape": [4000]}
    nodes = [helper.make_node(op, like, [name], **attributes) for name in "ab"]
    return dnn.readNetFromONNX(graph_model(nodes, {}, {"like": np.zeros(4000, np.float32)}, outputs="ab"))


@pytest.mark.parametrize(
    "op, attributes, mean, deviation",
    [
        ("RandomNormal", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormalLike", {}, 0, 1),
        ("RandomUniform", {}, 0.5, 12**-0.5),
        ("RandomUniformLike", {"low": -4.0, "high": 2.0}, -1, 6 * 12**-0.5),
    ],
)
def test_random_ops_draw_anew_until_they_are_seeded(op, attributes, mean, deviation):
    net = noise(op, **attributes)
    dnn.setRNGSeed(7)
    first, twin = net.forward({}, ["a", "b"])
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.06 * deviation)
    assert not np.array_equal(first, twin)
    assert not np.array_equal(first, net.forward({}, ["a", "b"])[0])
    dnn.setRNGSeed(7)
    np.testing.assert_array_equal(net.forward({}, ["a", "b"])[0], first)


def test_a_seed_in_the_file_fixes_the_numbers():
    first, again, other = (noise("RandomNormal", seed=seed).forward({}) for seed in (1.0, 1.0, 1.5))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_omitted_bound_of_clip_is_finite(dtype):
    x, highest = np.array([-np.inf, 1, np.inf, np.nan], dtype), np.finfo(dtype).max
    np.testing.assert_array_equal(run("Clip", x, dtype(0)), [0, 1, highest, np.nan])
    np.testing.assert_array_equal(run("Clip", x, None, dtype(2)), [-highest, 1, 2, np.nan])
    np.testing.assert_array_equal(run("Clip", x, min=0.0, opset=9), [0, 1, highest, np.nan])


def test_a_slope_that_fits_only_the_channels_is_per_channel():
    net = dnn.readNetFromONNX(node_model("PRelu", randn(1, 3, 5, 5), V))
    for width in 5, 6, 7, 8, 3, 9:  # where it fits the last axis, ONNX's rule holds
        x = randn(1, 3, 5, width)
        np.testing.assert_array_equal(net.forward(x), np.where(x < 0, x * (V if width == 3 else V[:, None, None]), x))
