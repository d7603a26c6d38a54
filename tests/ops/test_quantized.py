"""The integer, QLinear and packed ops."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from cvdnn_layers.ops.gguf import _FORMATS
from models import node_model, randn
from one_node import assert_like_onnxruntime, assert_refused, floats, run, run_all


def quants(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


WINDOWS = [
    ((2, 4, 9, 8), (6, 4, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ((1, 4, 9, 8), (6, 2, 3, 2), {"group": 2, "dilations": [2, 1]}),
    ((1, 40, 20), (6, 40, 11), {"auto_pad": "SAME_LOWER"}),
    ((1, 2, 4, 4, 4), (6, 2, 2, 2, 2), {}),
]


@pytest.mark.parametrize("x, w, attributes", WINDOWS)
def test_integer_convolutions(x, w, attributes):
    x, w, bias = quants(np.uint8, *x), quants(np.uint8, *w), quants(np.int16, 6).astype(np.int32)
    assert_like_onnxruntime("ConvInteger", x, w, np.uint8(100), np.uint8(131), **attributes)
    assert_like_onnxruntime("ConvInteger", x, w, **attributes)
    weights = w, floats(1, 2, 3, 4, 5, 6) / 999, np.full(6, 120, np.uint8)
    operands = np.float32(0.02), np.uint8(100), *weights, np.float32(0.03), np.uint8(90), bias
    assert_like_onnxruntime("QLinearConv", x, *operands, **attributes)


def test_each_output_channel_may_have_its_own_zero_point():
    x, w, zeros = quants(np.int8, 1, 3, 5), quants(np.int8, 2, 3, 1), np.int8([-7, 9])
    expected = (w[..., 0].astype(int) - zeros[:, None]) @ (x.astype(int) - 3)
    np.testing.assert_array_equal(run("ConvInteger", x, w, np.int8(3), zeros), expected)


@pytest.mark.parametrize("terms", [258, 259, 5001, 40_001])
def test_sums_are_exact_and_wrap_like_int32(terms):
    a, b = np.full((2, terms), 255, np.uint8), np.full((terms, 3), 255, np.uint8)
    expected = np.int64(terms * 255**2).astype(np.int32)
    assert (run("MatMulInteger", a, b) == expected).all()
    assert (run("ConvInteger", a[:, None], b.T[:, None]) == expected).all()


@pytest.mark.parametrize("rows, columns", [((3,), (3,)), ((2, 3, 1), (2, 1, 3)), ((), (3,))])
def test_zero_points_and_scales_by_row_and_by_column(rows, columns):
    a, b = quants(np.uint8, 2, 3, 3), quants(np.int8, 2, 3, 3)
    a_zero, b_zero = quants(np.uint8, *rows), quants(np.int8, *columns)
    a_scale, b_scale = (np.asarray(0.5 ** (zero % 3), np.float32) for zero in (a_zero, b_zero))
    upright = (3, 1) if rows == (3,) else rows
    sums = (a.astype(int) - a_zero.reshape(upright)) @ (b.astype(int) - b_zero)
    np.testing.assert_array_equal(run("MatMulInteger", a, b, a_zero, b_zero), sums)
    y = run("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, np.float32(64), np.int8(5))
    np.testing.assert_array_equal(y, (np.rint(sums * a_scale.reshape(upright) * b_scale / 64) + 5).clip(-128, 127))


@pytest.mark.parametrize("x", [randn(5, 7), abs(randn(9)), -abs(randn(9)), floats(0, 0), np.array(2, np.float32)])
def test_dynamic_quantization(x):
    assert_like_onnxruntime("DynamicQuantizeLinear", x, outputs=3)


def test_dynamic_quantization_of_nothing():
    assert [y.tolist() for y in run_all("DynamicQuantizeLinear", floats(), outputs=3)] == [[], 1, 0]


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="this onnx does not know the op")
@pytest.mark.parametrize("name", _FORMATS)
def test_a_packed_format_decodes_as_onnx_defines_it(name):
    elements, fields, _ = _FORMATS[name]
    x, attributes = quants(np.uint8, 6 * sum(fields)), {"format": name, "shape": [3, 2 * elements], "opset": 29}
    with np.errstate(all="ignore"):
        [expected] = ReferenceEvaluator(node_model("DequantizePacked", x, **attributes)).run(None, {"x": x})
    np.testing.assert_array_equal(run("DequantizePacked", x, **attributes), expected)
    assert_refused("needs uint8", "DequantizePacked", x[1:], **attributes)


def test_refusals():
    a, one, zero = quants(np.uint8, 3, 4), np.float32(1), np.uint8(0)
    assert_refused(r"zero point has shape \(4,\)", "MatMulInteger", a, a.T.copy(), quants(np.uint8, 4))
    assert_refused("columns must be", "MatMulInteger", a, a)
    assert_refused("must be a single value", "ConvInteger", a[None], a[None], quants(np.uint8, 3))
    assert_refused("the bias is", "QLinearConv", a[None], one, zero, a[None], one, zero, one, zero, np.int32([1, 2]))
