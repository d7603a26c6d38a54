"""Code that says `cv2.dnn`, and that nobody may edit."""

import sys

import cv2
import numpy as np
import pytest

import cvdnn_onnx as dnn
from cvdnn_onnx import constants, opencv
from cvdnn_onnx.net import devices
from models import assert_close
from small_nets import as_buffer, autoencoder

FRAME = np.arange(90, dtype=np.uint8).reshape(6, 5, 3)
THEIRS = cv2.dnn


@pytest.fixture(autouse=True)
def restore_cv2(monkeypatch):
    monkeypatch.setattr(opencv, "_replaced", {})
    monkeypatch.setitem(sys.modules, "cv2.dnn", THEIRS)
    for name in dir(cv2):
        if name.startswith(("dnn", "FaceDetectorYN")):
            monkeypatch.setattr(cv2, name, getattr(cv2, name))


def assign():
    cv2.dnn = dnn


def script():
    net = cv2.dnn.readNetFromONNX(as_buffer(autoencoder(["y"])))
    net.setInput(cv2.dnn.blobFromImage(FRAME, 1 / 255))
    kept = cv2.dnn.NMSBoxes([[0, 0, 4, 4], [1, 0, 4, 4]], [0.8, 0.9], 0.5, 0.5)
    return net, net.forward(), cv2.dnn.Model(net).predict(FRAME)[0], kept


@pytest.mark.parametrize("move", [assign, dnn.install])
def test_a_script_gives_the_same_results_on_our_net(move):
    _, *expected = script()
    move()
    net, *results = script()
    assert type(net) is dnn.Net
    for pair in zip(results, expected):
        assert_close(*pair)


def test_install_covers_the_flat_spellings_and_imports_from_the_submodule():
    dnn.install()
    dnn.install()
    from cv2.dnn import blobFromImage, readNet

    assert readNet is dnn.readNet and blobFromImage is THEIRS.blobFromImage
    assert cv2.dnn_TextDetectionModel_DB is dnn.TextDetectionModel_DB and cv2.dnn_Net is dnn.Net
    assert cv2.dnn_registerLayer is dnn.registerLayer is not opencv.opencvs("dnn_registerLayer")
    assert cv2.FaceDetectorYN_create == cv2.FaceDetectorYN.create == dnn.FaceDetectorYN.create
    assert cv2.dnn_DetectionModel is THEIRS.DetectionModel


def test_the_constants_have_opencvs_values():
    ours = {name: value for name, value in vars(constants).items() if not name.startswith("_")}
    theirs = {name: getattr(THEIRS, name, getattr(cv2, name, None)) for name in ours}
    shared = [name for name in ours if theirs[name] is not None]
    assert len(shared) > 30 and [ours[name] for name in shared] == [theirs[name] for name in shared]
    for kind, names in ("BACKEND", devices.BACKENDS), ("TARGET", devices.TARGETS):
        assert [ours[f"DNN_{kind}_{name}"] for name in names] == list(range(len(names)))
