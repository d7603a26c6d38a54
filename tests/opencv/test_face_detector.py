"""FaceDetectorYN beside OpenCV's, on a small model with YuNet's inputs and outputs."""

import cv2
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import cvdnn_onnx as dnn
from models import graph_model, randn
from small_nets import as_buffer, autoencoder

NO_CONFIG = np.empty(0, np.uint8)


def yunet():
    """Each head is one random convolution, whose window is its grid's cell."""
    nodes = []
    stored = {}
    for stride in 8, 16, 32:
        for seed, (head, count) in enumerate({"cls": 1, "obj": 1, "bbox": 4, "kps": 10}.items()):
            y = f"{head}_{stride}"
            stored[f"{y}.w"] = randn(count, 3, stride, stride, seed=seed) / (stride * 300)
            stored[f"{y}.w"] -= stored[f"{y}.w"].mean()
            stored[f"{y}.b"] = np.full(count, 0.6, np.float32)  # so scores lie on both sides of 0 and of 1
            stored[f"{y}.shape"] = np.int64([1, -1, count])
            window = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
            nodes.append(make_node("Conv", ["input", f"{y}.w", f"{y}.b"], [f"{y}.planes"], **window))
            nodes.append(make_node("Transpose", [f"{y}.planes"], [f"{y}.cells"], perm=[0, 2, 3, 1]))
            nodes.append(make_node("Reshape", [f"{y}.cells", f"{y}.shape"], [y]))
    outputs = [node.output[0] for node in nodes if node.op_type == "Reshape"]
    return onnx.shape_inference.infer_shapes(graph_model(nodes, {"input": randn(1, 3, 64, 64)}, stored, outputs))


MODEL = as_buffer(yunet())


def both(*settings):
    return [module.FaceDetectorYN.create("onnx", MODEL, NO_CONFIG, *settings) for module in (dnn, cv2)]


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("settings", [(), (0.5,), (0.5, 0.05), (0.3, 0.9, 7), (0.0, 0.3, 0)])
def test_faces_are_opencvs_at_any_size(settings):
    ours, theirs = both((0, 0), *settings)
    for size in (64, 64), (75, 41):
        ours.setInputSize(size)
        theirs.setInputSize(size)
        for image in noise(*size), noise(*size)[::-1], noise(*size).astype(np.float32):
            status, faces = ours.detect(image)
            assert status == 1 and len(faces)
            np.testing.assert_allclose(by_place(faces), by_place(theirs.detect(image)[1]), atol=2e-3, strict=True)
            assert (np.diff(faces[:, -1]) <= 0).all()


def by_place(faces):
    """Faces of almost one score may come in either order."""
    return faces[np.argsort(faces[:, 0])]


def test_no_face_and_no_image():
    for detector in both((64, 64), 1.5):
        assert detector.detect(noise(64, 64)) == (1, None)
        assert detector.detect(None) == detector.detect(noise(0, 0)) == (0, None)


def test_the_settings_and_their_defaults():
    ours, theirs = both((64, 32))
    for name, value in {"InputSize": (5, 7), "ScoreThreshold": 0.1, "NMSThreshold": 0.7, "TopK": 3}.items():
        assert getattr(ours, f"get{name}")() == getattr(theirs, f"get{name}")()
        assert getattr(ours, f"set{name}")(value) is getattr(theirs, f"set{name}")(value)
        assert getattr(ours, f"get{name}")() == getattr(theirs, f"get{name}")()


def test_create_takes_a_path_or_a_buffer_by_position_or_by_name(tmp_path):
    path = tmp_path / "yunet.onnx"
    path.write_bytes(MODEL)
    create = dnn.FaceDetectorYN.create
    for detector in (
        create(path, "", (9, 8), 0.5, 0.3, 7, dnn.DNN_BACKEND_OPENCV, dnn.DNN_TARGET_CPU),
        create(model=str(path), config="", input_size=[9, 8], top_k=7),
        create("onnx", MODEL.tobytes(), b"", (9, 8), top_k=7),
        create(framework="onnx", bufferModel=MODEL, bufferConfig=NO_CONFIG, input_size=(9, 8), top_k=7),
    ):
        assert (detector.getInputSize(), detector.getTopK()) == ((9, 8), 7)


def test_a_mistake_is_named():
    detector, _ = both((64, 64))
    with pytest.raises(dnn.error, match=r"size is \(32, 64\).*setInputSize"):
        detector.detect(noise(32, 64))
    with pytest.raises(dnn.error, match="1 channels, but must have 3"):
        detector.detect(noise(64, 64)[..., 0])
    with pytest.raises(dnn.error, match="lacks the outputs 'cls_8'"):
        dnn.FaceDetectorYN.create(autoencoder(), "", (64, 64))
