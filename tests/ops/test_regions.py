"""RoiAlign, MaxRoiPool and DeformConv."""

import numpy as np
import pytest

from models import assert_close, randn
from one_node import assert_like_onnxruntime, assert_refused, floats, ints, run

MAPS = randn(2, 3, 12, 15)
# Inside, over each edge, off the map, smaller than a pixel, and far larger than the map.
BOXES = np.float32(
    [[2, 3, 20, 17.5], [-6, -5, 9, 8], [20, 15, 40, 33], [50, 50, 60, 60], [4, 4, 4.5, 4.25], [-300, -200, 400, 500]]
)
IMAGES = ints(0, 1, 1, 0, 1, 0)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 3])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, sampling_ratio, coordinates):
    settings = {"mode": mode, "sampling_ratio": sampling_ratio, "coordinate_transformation_mode": coordinates}
    settings |= {"output_height": 3, "output_width": 4, "spatial_scale": 0.5}
    assert_like_onnxruntime("RoiAlign", MAPS, BOXES, IMAGES, **settings)


def test_roi_align_did_not_shift_by_half_a_pixel_before_opset_16():
    old = run("RoiAlign", MAPS, BOXES, IMAGES, opset=10)
    assert_close(old, run("RoiAlign", MAPS, BOXES, IMAGES, coordinate_transformation_mode="output_half_pixel"))


def test_roi_align_of_no_box_an_empty_box_and_a_vast_one():
    assert run("RoiAlign", MAPS, BOXES[:0], IMAGES[:0], output_height=2).shape == (0, 3, 2, 1)
    assert not run("RoiAlign", MAPS, np.float32([[5, 5, 5, 5], [5, 5, 2, 2]]), ints(0, 0)).any()
    y = run("RoiAlign", np.ones((1, 1, 4, 4), np.float32), np.float32([[0, 0, 1e5, 1e5]]), ints(0))
    np.testing.assert_allclose(y, 25 / 1e10, rtol=1e-5)


def test_max_roi_pool():
    boxes = np.float32(np.c_[IMAGES, BOXES])
    assert_like_onnxruntime("MaxRoiPool", MAPS, boxes, pooled_shape=[3, 2], spatial_scale=0.5)


@pytest.mark.parametrize("sizes", [(7,), (7, 6), (5, 6, 4)])
def test_whole_offsets_shift_a_convolution(sizes):
    rank = len(sizes)
    x, w, bias = randn(2, 4, *sizes), randn(6, 2, *[2] * rank), randn(6)
    settings = {"group": 2, "strides": [2] * rank, "dilations": [2] * rank, "opset": 19}
    expected = run("Conv", x, w, bias, pads=[2] + [1] * (rank - 1) + [0] + [1] * (rank - 1), **settings)
    offsets = np.zeros((2, 2**rank * rank, *expected.shape[2:]), np.float32)
    offsets[:, ::rank] = -1
    assert_close(run("DeformConv", x, w, offsets, bias, pads=[1] * 2 * rank, **settings), expected)


@pytest.mark.parametrize("group, offset_group", [(1, 1), (2, 3), (3, 2)])
def test_deformable_convolution(group, offset_group):
    x, w = randn(2, 6, 7, 8), randn(6, 6 // group, 3, 2)
    offsets, mask = 2 * randn(2, offset_group * 12, 4, 7), randn(2, offset_group * 6, 4, 7)
    settings = {"group": group, "offset_group": offset_group, "pads": [1, 0, 1, 0], "strides": [2, 1], "opset": 19}
    assert_like_onnxruntime("DeformConv", x, w, offsets, randn(6), mask, **settings)


def test_refusals():
    assert_refused("batch index 2", "RoiAlign", MAPS, BOXES[:1], ints(2))
    assert_refused("corner that is NaN", "RoiAlign", MAPS, floats(0, 0, np.nan, 1)[None], ints(0))
    assert_refused("must be 6 integers", "RoiAlign", MAPS, BOXES, ints(0))
    assert_refused("batch index -1", "MaxRoiPool", MAPS, floats(-1, 0, 0, 1, 1)[None], pooled_shape=[1, 1])
    assert_refused(r"need \(2, 2, 12, 15\)", "DeformConv", MAPS, randn(1, 3, 1, 1), randn(2, 2, 12, 14), opset=19)
