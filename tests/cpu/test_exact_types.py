"""Elementwise passes in integers and float64, and over short rows: to the bit, and against guard pages."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import cvdnn_onnx as dnn
from cvdnn_layers.base import create
from cvdnn_layers.fused import Fused
from cvdnn_onnx.net.explaining import explain
from guarded import check, run_guarded
from models import graph_model, randn
from one_node import assert_refused, ints

RNG = np.random.default_rng(0)


def assert_exact(op, *inputs, **params):
    layer = create(op, params)
    np.testing.assert_array_equal(run_guarded(layer, *inputs)[1][0], layer.evaluate(*inputs)[0], strict=True)


def integers(dtype):
    """Two lists: small values, then values of every size, and every pair of extremes. The second holds no 0."""
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 1, -1 if limits.min else 2], dtype)
    small = RNG.integers(max(limits.min, -70), 70, (2, 48)).astype(dtype)
    wide = RNG.integers(limits.min, limits.max, (2, 101), dtype) >> RNG.integers(0, limits.bits, (2, 101), dtype)
    a, b = np.concatenate([small, wide, [edges.repeat(4), np.tile(edges, 4)]], 1)
    return a, np.where(b == 0, 3, b)


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint64", "uint8"])
@pytest.mark.parametrize("op", ["Div", "Mod", "Max", "BitShift"])
def test_signs_and_extremes(op, dtype):
    params = {"direction": "RIGHT"} if op == "BitShift" else {}
    assert_exact(op, *integers(dtype), **params)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Min", "Equal", "Less", "GreaterOrEqual", "BitwiseXor"])
def test_int64_keeps_every_bit(op):
    assert_exact(op, *integers("int64"))


@pytest.mark.parametrize("op", ["Abs", "Neg", "Sign", "Relu", "Clip", "BitwiseNot"])
def test_functions_of_one_integer(op):
    assert_exact(op, integers("int32")[0])


@pytest.mark.parametrize(
    ("source", "to"),
    [("int64", "uint8"), ("int32", "int64"), ("uint32", "float64"), ("float64", "int64"), ("float64", "int8")],
)
def test_casts(source, to):
    assert_exact("Cast", (randn(50) * 40).astype(source) if source == "float64" else integers(source)[0], to=to)


@pytest.mark.parametrize("op", ["Exp", "Sigmoid", "Tanh"])
def test_exponentials_of_doubles_are_right_to_the_last_places(op):
    sizes = np.concatenate([np.geomspace(1e-300, 1, 300), RNG.uniform(0, 25, 2000), np.linspace(25, 800, 500)])
    x = np.concatenate([sizes, -sizes, [0, np.inf, -np.inf, np.nan]])
    layer = create(op, {})
    np.testing.assert_allclose(run_guarded(layer, x)[1][0], layer.evaluate(x)[0], rtol=1e-15, atol=1e-308)


def test_a_chain_mixes_types_and_rounds_each_double():
    x, limit = RNG.integers(-(2**60), 2**60, (3, 40)), ints([0], [5], [2**59])
    members = [("Less", {}, (0, 1)), ("Where", {}, (2, 0, 1)), ("Cast", {"to": "float64"}, (3,))]
    members += [("Mul", {}, (4, 4)), ("Add", {}, (5, 4))]
    _, [y] = run_guarded(Fused([(create(op, params), operands) for op, params, operands in members]), x, limit)
    least = np.minimum(x, limit).astype(np.float64)
    np.testing.assert_array_equal(y, least * least + least)


def test_masks_of_integers_combine():
    a, b = integers("int64")
    members = [("Less", (0, 1)), ("Not", (2,)), ("Equal", (0, 1)), ("Xor", (3, 4))]
    _, [y] = run_guarded(Fused([(create(op, {}), operands) for op, operands in members]), a, b)
    np.testing.assert_array_equal(y, a > b, strict=True)


def test_a_zero_divisor_is_refused():
    assert_refused("the divisor holds a 0", "Div", ints(1, 2, 3), ints(1, 0, 1))


@pytest.mark.parametrize("width", [2, 3, 4, 7])
def test_short_rows_broadcast(width):
    x = randn(2, 37, width)
    check(create("Sum", {}), x, randn(2, 1, width), randn(37, 1))
    assert_exact("Div", (x * 99).astype(np.int64), np.arange(1, width + 1))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("width", [1, 2, 3, 65, 200])
def test_columns_are_cut_out_and_joined(width, dtype):
    x = RNG.integers(0, 200, (2, 37, 2 * width + 3)).astype(dtype)
    assert_exact("Slice", x, ints(-width), ints(999), ints(2))
    assert_exact("Slice", x, ints(4), ints(999), ints(2), ints(2))
    assert_exact("Concat", x, x[..., :width].copy(), axis=2)


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_picture_is_split_into_planes(channels):
    assert_exact("Transpose", RNG.integers(0, 256, (1, 8, 16, channels), np.uint8), perm=[0, 3, 1, 2])


def test_a_picture_is_transposed_while_it_is_bytes():
    x = RNG.integers(0, 256, (1, 8, 16, 3), np.uint8)
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Sqrt", ["planes"], ["y"]),
    ]
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": x}))
    np.testing.assert_array_equal(net.forward(x), np.sqrt(x.transpose(0, 3, 1, 2), dtype=np.float32))
    assert [[node.type for node in call.node.members()] for call in explain(net).calls] == [
        ["Transpose"],
        ["Cast", "Sqrt"],
    ]
    np.testing.assert_array_equal(net.forward(x, ["floats", "y"])[0], x)


@pytest.mark.parametrize(("dtype", "start", "delta"), [("int64", 2**60, -3), ("float32", 0.3, 0.1), ("int32", -7, 2)])
def test_a_range_is_rounded_once(dtype, start, delta):
    assert_exact("Range", *[np.array(x, dtype) for x in (start, start + 30001 * delta, delta)])
