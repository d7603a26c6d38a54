"""Reductions, pooling and sampling in each of their ways: against the references, and against guard pages."""

import numpy as np
import pytest

from cvdnn_layers.base import create
from guarded import check, run_guarded
from models import assert_close, randn
from one_node import ints

RNG = np.random.default_rng(0)


def assert_exact(op, *inputs, **params):
    layer = create(op, params)
    for y, expected in zip(run_guarded(layer, *inputs)[1], layer.evaluate(*inputs), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceL2"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 49, 130), [1]), ((600, 20), [0]), ((70, 1030), [0]), ((2, 70000), [1]), ((70, 3), [1]), ((3, 4, 5), [0, 2])],
)
def test_columns_long_axes_and_short_ones(op, shape, axes):
    check(create(op, {"axes": axes}), randn(*shape) + 1)


@pytest.mark.parametrize("length", [2, 3, 4, 7, 21])
def test_each_lane_takes_a_short_row(length):
    x = randn(67, length)
    check(create("Softmax", {}), x)
    check(create("LogSoftmax", {}), x)
    assert_exact("ArgMax", x.round(), axis=1, select_last_index=length % 2)


@pytest.mark.parametrize(("op", "last"), [("ArgMax", 0), ("ArgMin", 1)])
def test_extremes_of_wide_columns_with_ties_and_nans(op, last):
    x = randn(2, 7, 1101).round()
    x[RNG.random(x.shape) < 0.1] = np.nan
    x[0, :, 5] = -np.inf
    assert_exact(op, x, axis=1, select_last_index=last)


@pytest.mark.parametrize(("op", "dtype"), [("ReduceMean", "int64"), ("ReduceMax", "bool"), ("ArgMin", "int32")])
def test_integers_are_reduced_exactly(op, dtype):
    x = (RNG.integers(-9, 9, (3, 5, 150)) * (2**57 + 3)).astype(dtype)
    for axis in 1, 2:
        assert_exact(op, x, **({"axis": axis} if op == "ArgMin" else {"axes": [axis]}))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "way"),
    [((2, 17, 7, 9), 5, 1, "planes abreast"), ((1, 1, 100, 99), 35, 2, "sliding window, axis by axis")],
)
def test_small_maps_and_large_windows(op, shape, kernel, stride, way):
    params = {"kernel_size": [kernel] * 2, "stride": [stride] * 2, "pad": [2, 1, 0, 2], "ceil_mode": 1}
    assert check(create(op, params), randn(*shape)) == way
    if op == "AveragePool":
        check(create(op, params | {"count_include_pad": 1}), randn(*shape))


@pytest.mark.parametrize(("shape", "storage_order"), [((2, 3, 9, 41), 0), ((1, 2, 4, 5, 19), 1)])
def test_the_index_is_that_of_the_first_maximum(shape, storage_order):
    x = randn(*shape).round()
    x[0, 0] = -np.inf
    rank = len(shape) - 2
    params = {"kernel_size": [3] * rank, "stride": [2] * rank, "pad": [1] * 2 * rank}
    assert_exact("MaxPool", x, indices=True, storage_order=storage_order, **params)


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.6)])
def test_local_response(size, beta):
    check(create("LRN", {"size": size, "alpha": 0.5, "beta": beta}), randn(2, 7, 5, 9))


@pytest.mark.parametrize(("channels", "has_mask"), [(4, False), (36, True)])
def test_deformable_convolution(channels, has_mask):
    layer = create("DeformConv", {"pad": [1, 0, 1, 2], "stride": [1, 2], "group": 2, "offset_group": 2})
    offsets = randn(2, 24, 7, 6, seed=1) * 3
    offsets[0, 0, 0, :2] = np.inf, -1e30
    mask = randn(2, 12, 7, 6, seed=2) if has_mask else None
    check(layer, randn(2, channels, 7, 11), randn(6, channels // 2, 3, 2), offsets, randn(6), mask)


@pytest.mark.parametrize(("rows", "way"), [(3, "dot products"), (20, "gemm")])
def test_a_fed_gallery_is_not_packed(rows, way):
    layer = create("Gemm", {"transB": 1, "alpha": 0.5})
    assert check(layer, randn(rows, 100), randn(37, 100), randn(37)) == way


@pytest.mark.parametrize(("a", "b"), [((2, 37, 70), (70,)), ((70,), (2, 70, 37)), ((70,), (70,)), ((37, 70), (70, 1))])
def test_products_with_a_vector(a, b):
    check(create("MatMul", {}), randn(*a), randn(*b, seed=1))


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize(("mode", "width"), [("nearest", 9), ("linear", 90)])
def test_resizing_with_channels_last(channels, mode, width):
    x = randn(1, 5, 41, channels)
    layer = create("Resize", {"mode": mode})
    inputs = x, None, None, ints(1, 8, width, channels)
    assert_close(run_guarded(layer, *inputs)[1][0], layer.evaluate(*inputs)[0])


@pytest.mark.parametrize(("mode", "dtype"), [("constant", "f4"), ("constant", "i8"), ("reflect", "f4"), ("edge", "u1")])
def test_padding_with_channels_last(mode, dtype):
    x = RNG.integers(0, 99, (2, 5, 7, 3)).astype(dtype)
    assert_exact("Pad", x, ints(0, 2, -1, 0, 0, 1, 3, 0), np.array(7, dtype), mode=mode)


@pytest.mark.parametrize(("length", "way"), [(100, "normalize rows"), (5, "moments, then elementwise")])
def test_a_layer_norm_takes_one_step_unless_its_rows_are_short(length, way):
    layer = create("LayerNormalization", {})
    assert check(layer, randn(3, 45, length) + 3, randn(length), randn(45, length, seed=1)) == way


@pytest.mark.parametrize("stride", [1, 3])
def test_blocks_are_added_up(stride):
    layer = create("Col2Im", {"stride": [2, stride], "pad": [1, 2, 0, 2], "dilation": [1, 2]})
    check(layer, randn(2, 3 * 6, 4 * 39 // stride), ints(7, 39), ints(2, 3))


@pytest.mark.parametrize(("sizes", "align_corners"), [((5, 19), 0), ((1, 3, 19), 1)])
def test_affine_grids(sizes, align_corners):
    rank = len(sizes)
    check(create("AffineGrid", {"align_corners": align_corners}), randn(2, rank, rank + 1), ints(2, 1, *sizes))


def test_many_small_matrices():
    assert check(create("MatMul", {}), randn(2, 40, 5, 4), randn(2, 40, 4, 3, seed=1)) == "small matrices"


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("length", [7, 150])
def test_a_nan_spoils_its_own_row_of_a_softmax(op, length):
    x = randn(67, length)
    x[1, 0] = x[2, -1] = x[3] = np.nan
    [y] = run_guarded(create(op, {}), x)[1]
    assert (np.isnan(y) == np.isnan(x).any(1, keepdims=True)).all()


def test_a_nan_spoils_a_dynamic_scale():
    x = randn(100)
    x[3] = np.nan
    _, scale, _ = run_guarded(create("DynamicQuantizeLinear", {}), x)[1]
    assert np.isnan(scale)
