"""Resize, Upsample and GridSample."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from models import assert_close, randn
from one_node import assert_like_onnxruntime, assert_refused, floats, ints, run

X = randn(2, 3, 7, 10)
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transform", [*TRANSFORMS, "tf_half_pixel_for_nn"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_settles_ties_as_onnxruntime_does(transform, rounding):
    attributes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding, "opset": 19}
    for height, width in np.random.default_rng(0).integers(1, 45, (8, 2)):
        assert_like_onnxruntime("Resize", X, None, None, ints(2, 3, height, width), **attributes)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_filters(transform, mode):
    attributes = {"coordinate_transformation_mode": transform, "mode": mode, "opset": 19}
    assert_like_onnxruntime("Resize", X, None, floats(1, 1, 1.7, 0.45), **attributes)
    assert_like_onnxruntime("Resize", X, None, floats(1, 1, 2, 2), **attributes)
    assert_like_onnxruntime("Resize", X, None, None, ints(2, 3, 3, 23), exclude_outside=mode == "cubic", **attributes)
    assert_like_onnxruntime("Resize", X, None, None, ints(2, 3, 3, 4), antialias=1, exclude_outside=1, **attributes)


def test_three_spatial_axes():
    assert_like_onnxruntime("Resize", randn(1, 2, 3, 4, 5), None, floats(1, 1, 2, 1.5, 0.7), mode="linear")


def test_a_scale_that_float32_rounds_down_loses_no_pixel():
    assert run("Resize", X, None, floats(1, 1, 1, 0.7)).shape == (2, 3, 7, 7)


def test_a_crop_extrapolates():
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear", "extrapolation_value": 9.0}
    y = run("Resize", floats([0, 10, 20, 30, 40]), floats(0, 0.625, 1, -0.375), None, ints(1, 5), **attributes)
    assert_close(y, floats([25, 15, 5, 9, 9]))


def test_empty_operands_count_as_omitted():
    assert_like_onnxruntime("Resize", X, floats(), floats(), ints(2, 3, 9, 4), opset=11)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_forms(mode):
    assert_like_onnxruntime("Upsample", X, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    assert_like_onnxruntime("Upsample", X, floats(1, 1, 3, 2), mode=mode, opset=9)
    assert_like_onnxruntime("Resize", X, floats(1, 1, 0.6, 2.5), mode=mode, opset=10)
    first = run("Upsample", X, height_scale=3.0, width_scale=2.0, mode=mode.replace("linear", "bilinear"), opset=1)
    assert_close(first, run("Upsample", X, floats(1, 1, 3, 2), mode=mode, opset=9))


def test_pytorch_shrinks_with_upsample_too():
    assert_array_equal(run("Upsample", floats(0, 1, 2, 3), floats(0.75), opset=9), [0, 1, 2])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_integers_round_and_do_not_wrap_around(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    y = run("Resize", np.array([low, low, high, high], dtype), None, floats(2), mode="cubic")
    assert y.dtype == dtype
    assert_array_equal(y[[0, 1, 2, 5, 6, 7]], [low] * 3 + [high] * 3)


def test_an_empty_result():
    assert run("Resize", X[:0], None, floats(1, 1, 2, 2), mode="linear").shape == (0, 3, 14, 20)
    assert run("Resize", X, None, floats(1, 1, 1, 1e-30), mode="cubic", antialias=1, opset=18).shape == (2, 3, 7, 0)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sample(padding_mode, align_corners):
    attributes = {"padding_mode": padding_mode, "align_corners": align_corners}
    for mode in "bilinear", "nearest", "bicubic":
        assert_like_onnxruntime("GridSample", X, randn(2, 5, 6, 2) * 2, mode=mode, **attributes)
    assert_like_onnxruntime("GridSample", randn(2, 2, 3, 4, 5), randn(2, 4, 3, 2, 3), opset=20, **attributes)


@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 3, 4, 5)])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(size, align_corners):
    theta = randn(size[0], len(size) - 2, len(size) - 1)
    assert_like_onnxruntime("AffineGrid", theta, ints(*size), align_corners=align_corners, opset=20)


def test_a_grid_far_outside_reads_zeros():
    assert not run("GridSample", X[:1], floats([[[np.nan, 0], [np.inf, 0], [0, -1e30]]])).any()


@pytest.mark.parametrize(
    ("message", "op", "stored", "attributes"),
    [
        ("neither", "Resize", [], {}),
        ("both", "Resize", [None, floats(1, 1, 2, 2), ints(2, 3, 4, 4)], {}),
        ("scales is", "Resize", [None, floats(2, 2)], {}),
        ("scales is", "Resize", [None, floats(1, 1, 0, 2)], {}),
        ("scales is", "Resize", [None, floats(1, 1, np.nan, 2)], {}),
        ("sizes is", "Resize", [None, None, ints(2, 3, -1, 4)], {}),
        ("limit", "Resize", [None, floats(1, 1, 1e6, 1e6)], {}),
        ("twice", "Resize", [None, floats(2, 2)], {"axes": [3, -1], "opset": 18}),
        ("mode is 'area'", "Resize", [None, floats(1, 1, 2, 2)], {"mode": "area"}),
        ("the grid has shape", "GridSample", [randn(2, 4, 4, 3)], {}),
        ("the grid has shape", "GridSample", [randn(1, 4, 4, 2)], {}),
    ],
)
def test_refusals(message, op, stored, attributes):
    assert_refused(message, op, X, *stored, **attributes)


def test_a_nearest_point_is_reflected_before_it_is_rounded():
    """As in PyTorch. -1.5 reflects to 0.5 and rounds to 0, where ONNX rounds to -2 and reflects to 1."""
    pixels = np.float32([-1.5, -2.5, 4.5, 5.5])
    grid = np.stack([(2 * pixels + 1) / 4 - 1, np.zeros(4, np.float32)], 1).reshape(1, 1, 4, 2)
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 1, 4)
    assert run("GridSample", x, grid, mode="nearest", padding_mode="reflection").ravel().tolist() == [0, 2, 2, 2]
