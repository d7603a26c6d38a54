"""The models in testdata/, against their stored outputs and against the OpenCV that is installed."""

import contextlib
import runpy

import cv2
import numpy as np
import onnx
import pytest

import cvdnn_onnx as dnn
from models import assert_close, run_onnxruntime
from small_nets import REFUSED, TESTDATA, VALID, regression_case

MAJOR = int(cv2.__version__.split(".")[0])
# Where OpenCV (4.14 and 5.1) departs from the right answer. A release that mends one fails the test: strike it out.
OPENCV_FAULTS = {
    4: {
        "dilated": "wrong size",
        "one_dimensional": "refuses",
        "output_padding_below_dilation": "refuses",
        "output_shape_odd_total": "wrong size",
        "pads_with_auto_pad": "accepts",
        "same_lower": "wrong size",
        "same_upper": "wrong size",
        "same_with_output_padding": "wrong values",
        "three_dimensional_block": "refuses",
        "uneven_pads": "refuses",
    },
    5: {"bias_of_wrong_length": "accepts", "full_rank_output_shape": "wrong values", "pads_with_auto_pad": "accepts"},
}[MAJOR]
ONNXRUNTIME_REFUSES = {"keras_83", "full_rank_output_shape", "output_padding_below_dilation"}


def run_opencv(path, x):
    """None if it refuses."""
    try:
        net = cv2.dnn.readNetFromONNX(path)
        net.setInput(cv2.Mat(x, wrap_channels=False))
        return net.forward()
    except cv2.error:
        return None


def layer_params(path):
    """The dict that OpenCV hands to a layer registered in place of its own."""
    seen, layer_type = [], {4: "Deconvolution", 5: "ConvTranspose2"}[MAJOR]

    class Spy:
        def __init__(self, params, blobs):
            seen.append(params)

        def getMemoryShapes(self, inputs):
            return inputs

    cv2.dnn_registerLayer(layer_type, Spy)
    try:
        with contextlib.suppress(cv2.error):  # the spy is no working layer
            cv2.dnn.readNetFromONNX(path)
    finally:
        cv2.dnn_unregisterLayer(layer_type)
    return seen[0]


@pytest.mark.parametrize("name", VALID)
def test_we_give_the_stored_output(name):
    path, x, expected = regression_case(name)
    assert_close(dnn.readNetFromONNX(path).forward(x), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_we_refuse_a_broken_node(name):
    path, x, _ = regression_case(name)
    with pytest.raises(dnn.error, match=f"deconv.*{REFUSED[name]}"):
        dnn.readNetFromONNX(path).forward(x)


@pytest.mark.parametrize("name", [*VALID, *REFUSED])
def test_opencv_agrees_with_us_but_for_its_known_faults(name):
    path, x, expected = regression_case(name)
    theirs = run_opencv(path, x)
    if expected is None:
        fault = None if theirs is None else "accepts"
    elif theirs is None:
        fault = "refuses"
    elif theirs.shape != expected.shape:
        fault = "wrong size"
    else:
        fault = None if np.allclose(theirs, dnn.readNetFromONNX(path).forward(x), atol=1e-5) else "wrong values"
    assert fault == OPENCV_FAULTS.get(name)


@pytest.mark.parametrize("name", sorted(set(VALID) - ONNXRUNTIME_REFUSES))
def test_onnxruntime_confirms_the_stored_output(name):
    path, x, expected = regression_case(name)
    assert_close(run_onnxruntime(onnx.load(path), {"x": x})[0], expected)


@pytest.mark.parametrize("name", VALID)
def test_our_dict_says_what_opencvs_does(name):
    path, x, _ = regression_case(name)
    ours, theirs = dnn.readNetFromONNX(path).getLayer("deconv").params, layer_params(path)
    axes = "dhw"[5 - x.ndim :]
    sides = [*("front", "t", "l")[5 - x.ndim :], *("back", "b", "r")[5 - x.ndim :]]
    spellings = {"kernel_size": [f"kernel_{axis}" for axis in axes], "pad": [f"pad_{side}" for side in sides]}
    spellings |= {family: [f"{family}_{axis}" for axis in axes] for family in ("stride", "dilation", "adj")}
    for key in theirs.keys() - {"depth", "has_dynamic_shapes", "output_shape_spatial"}:
        assert np.ravel([ours[k] for k in spellings.get(key, [key])]).tolist() == np.ravel(theirs[key]).tolist(), key
    assert {"pad_mode", "output_shape"} & ours.keys() <= theirs.keys()


@pytest.mark.parametrize("name", sorted(set(VALID) - set(OPENCV_FAULTS) - {"three_dimensional_block"}))
def test_opencvs_dict_builds_the_same_layer(name):
    path, x, expected = regression_case(name)
    layer = dnn.createLayer("Deconvolution", layer_params(path), dnn.readNetFromONNX(path).getLayer("deconv").blobs)
    if name in ("keras_83", "full_rank_output_shape"):
        x, expected = x.transpose(0, 3, 1, 2), expected.transpose(0, 3, 1, 2)
    assert_close(layer.forward(x), expected)


def test_the_keras_case_has_an_adj_of_one():
    params = dnn.readNetFromONNX(regression_case("keras_83")[0]).getLayer("deconv").params
    assert (params["adj_h"], params["adj_w"], params["pad_mode"]) == (1, 1, "SAME")


def test_the_script_regenerates_the_stored_files():
    script = runpy.run_path(str(TESTDATA / "generate.py"))
    assert sorted(script["CASES"]) == sorted([*VALID, *REFUSED])
    for name, case in script["CASES"].items():
        (model, arrays), (path, x, expected) = script["build"](name, case), regression_case(name)
        assert model == onnx.load(path)
        np.testing.assert_equal((arrays["x"], arrays.get("expected")), (x, expected))
