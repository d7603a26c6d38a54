"""What `check`, `fix` and `compare` say of OpenCV, held against whichever version is installed."""

import cv2
import numpy as np
import pytest
from hypothesis import assume, given
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_onnx.tools import check, compare, peers
from misread import ask, assert_claim_holds, assert_fix_is_read_right, deconvolution, deconvolutions, examples, reading
from models import declare, graph_model, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*odd pixel")
OPENCV4 = cv2.__version__.startswith("4.")
DIALECT = "OpenCV 4" if OPENCV4 else "OpenCV 5"
FIXABLE = {"ranks": (1, 2, 2), "fed": (False,)} if OPENCV4 else {}


@examples
@given(deconvolutions(ranks=(2,)) if OPENCV4 else deconvolutions() | deconvolutions(dynamic=True))
def test_check_predicts_what_opencv_does(case):
    assume("does not support" not in reading(DIALECT, *case))  # those may corrupt this process: see below
    assert_claim_holds("opencv", DIALECT, *case)


@pytest.mark.parametrize(
    "x, weights, attributes",
    [
        ((1, 2, 5), (2, 2, 3), {"strides": [2]}),
        ((1, 2, 3, 3, 3), (2, 2, 2, 2, 2), {"strides": [2, 2, 2]}),
        ((1, 2, 4, 4), (2, 2, 3, 3), {"strides": [2, 2], "dilations": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 2, 4, 4), (2, 2, 1, 1), {"pads": [1, 1, 1, 1]}),
    ],
    ids=["1-D", "3-D", "dilation", "padded 1x1"],
)
def test_what_only_opencv_4_does_not_support(x, weights, attributes):
    model, feeds = deconvolution(randn(*x), randn(*weights), **attributes)
    [finding] = check(model).layers
    assert list(finding.engines) == ["OpenCV 4"] and finding.engines["OpenCV 4"].startswith("does not support")
    ours, theirs = dnn.readNetFromONNX(model).forward(feeds), ask("opencv", model, feeds, peers.run_apart).tensors
    right = "y" in theirs and theirs["y"].shape == ours.shape and np.allclose(theirs["y"], ours, atol=1e-4)
    assert right != OPENCV4


@examples
@given(deconvolutions(**FIXABLE) | deconvolutions(dynamic=True, output_shape=False, **FIXABLE))
def test_opencv_reads_a_fixed_model_right(case):
    assert_fix_is_read_right("opencv", *case, opencv4=OPENCV4)


def test_a_tensor_that_opencv_fuses_away_is_no_difference():
    nodes = [helper.make_node("MatMul", ["x", "w"], ["t"]), helper.make_node("Add", ["t", "b"], ["y"])]
    model = graph_model(nodes, {"x": randn(2, 3)}, {"w": randn(3, 4), "b": randn(4)})
    model.graph.output[0].CopyFrom(declare("y", randn(2, 4)))
    report = compare(model, "opencv")
    assert report.ok and report.layers[-1].tensor == "y"


def test_compare_tells_a_size_in_opencv_4_and_a_shift_in_5():
    model, _ = deconvolution(randn(1, 1, 8, 8), randn(1, 1, 3, 3), strides=[2, 2], output_shape=[1, 1, 16, 16])
    first = compare(model, "opencv").first
    assert first.outcome.name == "up"
    found = first.cause, first.outcome.their_shape, first.shift
    assert found == (("size", (1, 1, 17, 17), (0, 0)) if OPENCV4 else ("shift", (1, 1, 16, 16), (-1, -1)))
