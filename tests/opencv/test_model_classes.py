"""The Model classes, each beside OpenCV's own."""

import pickle

import cv2
import numpy as np
import onnx
import pytest

import cvdnn_onnx as dnn
from models import assert_close, graph_model, node_model, randn
from small_nets import X, as_buffer, autoencoder, difference

FRAME = np.random.default_rng(0).integers(0, 256, (21, 34, 3), np.uint8)
CLASSES = [name for name in dnn.__all__ if "Model" in name]


def both(kind, model):
    model = onnx.shape_inference.infer_shapes(model)
    return getattr(dnn, kind)(dnn.readNetFromONNX(model)), getattr(cv2.dnn, kind)(
        cv2.dnn.readNetFromONNX(as_buffer(model))
    )


def reshaping(height, width, *shape):
    """A model that gives a grey frame's pixels in this shape, so a test draws its output."""
    return node_model("Reshape", randn(1, 1, height, width), np.int64(shape))


def assert_same(ours, theirs, tolerance=0):
    """In type too, all the way down."""
    assert type(ours) is type(theirs)
    if isinstance(ours, tuple):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            assert_same(*pair, tolerance)
    else:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("kind", CLASSES)
def test_every_method_and_default_is_there(kind):
    ours, theirs = both(kind, autoencoder(["y"]))
    for name in [name for name in dir(theirs) if not name.startswith("_")]:
        assert callable(getattr(ours, name))
        if name.startswith("get"):
            assert repr(getattr(ours, name)()) == repr(getattr(theirs, name)())


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model,
        lambda model: model.setInputParams(1 / 255, (9, 7), (10, 20, 30), True, True),
        lambda model: model.setInputParams(size=(9, 7), mean=10),
        lambda model: model.setInputSize(8, 12).setInputScale(0.5).setInputCrop(True).enableWinograd(False),
        lambda model: model.setInputSize((4, 5)).setInputScale((1, 2, 3)).setInputMean((4, 5, 6)).setInputSwapRB(True),
        lambda model: model.setInputSize(width=6, height=3).setPreferableBackend(dnn.DNN_BACKEND_OPENCV),
    ],
)
def test_a_frame_is_prepared_as_opencv_does(prepare):
    ours, theirs = both("Model", node_model("Neg", X))
    prepare(ours), prepare(theirs)
    for frame in FRAME, FRAME[::2, 3:], FRAME.astype(np.float32):
        assert_same(ours.predict(frame), theirs.predict(frame), 1e-4)


def test_outputs_are_chosen_by_name_and_a_path_will_do(tmp_path):
    onnx.save(autoencoder(), path := tmp_path / "model.onnx")
    ours, theirs = dnn.Model(path), cv2.dnn.Model(str(path))
    assert [y.shape for y in ours.predict(FRAME)] == [(1, 2, 8, 6), (1, 4, 4, 3)]
    assert_same(*[model.setOutputNames(["mask"]).setInputScale(0.01).predict(FRAME) for model in (ours, theirs)], 1e-5)


def test_further_inputs_come_from_the_net():
    net = dnn.readNetFromONNX(difference())
    net.setInput(X, "b")
    assert_close(dnn.Model(network=net).predict(FRAME)[0], dnn.blobFromImage(FRAME, size=(5, 6)) - X)


def test_a_half_output_comes_as_float32():
    nodes = [onnx.helper.make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.FLOAT16)]
    (y,) = dnn.Model(graph_model(nodes, {"x": X})).predict(FRAME)
    assert_same(y, dnn.blobFromImage(FRAME, size=(5, 6)))


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("shape", [(1, 30), (1, 30, 1, 1)])
def test_classification_gives_the_first_of_the_best_classes(softmax, shape):
    ours, theirs = both("ClassificationModel", reshaping(6, 5, *shape))
    for model in ours, theirs:
        assert model.setEnableSoftmaxPostProcessing(softmax).getEnableSoftmaxPostProcessing() is softmax
    for scores in randn(6, 5), randn(6, 5).round(), randn(6, 5) * 1000:
        assert_same(ours.classify(scores), theirs.classify(scores), 1e-6)


@pytest.mark.parametrize("classes", [1, 2, 21])
def test_segmentation_gives_the_first_of_the_best_classes(classes):
    ours, theirs = both("SegmentationModel", reshaping(classes * 6, 5, 1, classes, 6, 5))
    scores = randn(classes * 6, 5).round()  # many ties
    assert_same(ours.segment(scores), theirs.segment(scores))
    mask = np.full((6, 5), 99, np.uint8)
    assert ours.segment(scores, mask) is mask and (mask == theirs.segment(scores)).all()


def test_more_classes_than_a_byte_holds_get_a_wider_mask():
    scores = randn(300 * 6, 5)
    mask = dnn.SegmentationModel(reshaping(300 * 6, 5, 1, 300, 6, 5)).segment(scores)
    assert mask.max() > 255 and (mask == scores.reshape(300, 6, 5).argmax(0)).all()


@pytest.mark.parametrize("shape", [(1, 5, 6, 7), (1, 1, 30, 7), (1, 105, 2)])
def test_keypoints_from_heat_maps_or_as_given(shape):
    ours, theirs = both("KeypointsModel", reshaping(30, 7, *shape))
    for frame in randn(30, 7), randn(45, 19):
        for arguments in (), (1.9,), (99,):
            assert_same(ours.estimate(frame, *arguments), theirs.estimate(frame, *arguments), 1e-5)


def text_map(seed):
    """Slanted, upright, faint, tiny and hollow lines, some cut by the edge."""
    draw = np.random.default_rng(seed)
    lines = np.zeros((96, 128), np.float32)
    for _ in range(9):
        box = draw.uniform(0, (128, 96)), draw.uniform(1, (40, 12)), draw.choice([0, 90, draw.uniform(-90, 90)])
        cv2.fillPoly(lines, [np.int32(cv2.boxPoints(box))], draw.choice([0.1, 0.4, 0.8, 1]))
    return lines


@pytest.mark.parametrize("size", [(128, 96), (256, 192), (301, 170)])
@pytest.mark.parametrize(
    "settings", [{}, {"BinaryThreshold": 0.6, "UnclipRatio": 1.3}, {"PolygonThreshold": 0.2, "MaxCandidates": 3}]
)
def test_text_boxes(size, settings):
    models, turns = both("TextDetectionModel_DB", reshaping(96, 128, 96, 128)), []
    for model in models:
        for name, value in settings.items():
            getattr(model, f"set{name}")(value)
    for frame in [np.zeros(size[::-1], np.float32), *[cv2.resize(text_map(seed), size) for seed in range(12)]]:
        ours, theirs = (model.detect(frame) for model in models)
        assert_same(ours[0], theirs[0], 1)  # a corner at half a pixel may round either way
        assert_same(ours[1], theirs[1], 1e-6)
        ours, theirs = (model.detectTextRectangles(frame)[0] for model in models)
        assert_same(tuple(box[:2] for box in ours), tuple(box[:2] for box in theirs), 0.5)
        turns += [abs(a[2] - b[2]) for a, b in zip(ours, theirs)]
    # One of these boxes has two smallest rectangles of one area, 2 degrees apart, and the last bit picks between them.
    assert len(turns) > 12 and sorted(turns)[-2] < 0.01 and max(turns) < 3


def test_the_detector_takes_a_map_with_batch_and_channel_as_pp_ocr_gives():
    plain, published = (dnn.TextDetectionModel_DB(reshaping(96, 128, *lead, 96, 128)) for lead in ((), (1, 1)))
    assert plain.detect(text_map(0))[0]
    assert_same(published.detect(text_map(0)), plain.detect(text_map(0)))


def reader(model, decoding="CTC-greedy", letters=29):
    return model.setDecodeType(decoding).setVocabulary([chr(ord("α") + i) for i in range(letters)])


@pytest.mark.parametrize("letters", [2, 29])
@pytest.mark.parametrize("beam", [None, (), (1,), (3, 2), (25,)])
def test_ctc_decoding(letters, beam):
    models = both("TextRecognitionModel", reshaping(12, letters + 1, 12, 1, letters + 1))
    for model in models:
        reader(model, "CTC-greedy" if beam is None else "CTC-prefix-beam-search", letters)
        if beam:
            model.setDecodeOptsCTCPrefixBeamSearch(*beam)
    for seed in range(10):
        scores = randn(12, letters + 1, seed=seed) * 2
        assert models[0].recognize(scores) == models[1].recognize(scores) != ""


def test_the_recognizer_takes_probabilities_with_the_batch_first_as_pp_ocr_gives():
    model, steps = dnn.TextRecognitionModel(reshaping(2, 2, 1, 2, 2)), np.float32([[0.6, 0.4], [0.6, 0.4]])
    assert reader(model, "CTC-greedy", 1).recognize(steps) == ""
    assert reader(model, "CTC-prefix-beam-search", 1).recognize(steps) == "α"
    assert model.recognize(np.float32([[0.9, 0.1], [0.9, 0.1]])) == ""


def test_rectangles_are_read_one_by_one():
    model, frame = reader(dnn.TextRecognitionModel(reshaping(12, 30, 12, 1, 30))), randn(20, 40)
    expected = model.recognize(frame[:12, :30]), model.recognize(frame[5:, 3:13])
    assert model.recognize(frame, [(0, 0, 30, 12), (3, 5, 10, 15)]) == expected
    assert model.recognize(frame, []) == (model.recognize(frame),)
    with pytest.raises(dnn.error, match=r"\(30, 0, 11, 5\) does not lie in the frame"):
        model.recognize(frame, [(30, 0, 11, 5)])


def test_a_model_pickles_with_its_settings():
    model = dnn.SegmentationModel(autoencoder()).setInputSize(9, 7).setInputMean((99, 99, 99))
    assert_same(pickle.loads(pickle.dumps(model)).segment(FRAME), model.segment(FRAME))


def without_size():
    model = dnn.Model(autoencoder())
    model.setInputParams(scale=0.5)
    return model


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: dnn.Model(autoencoder()).predict(None), "imread"),
        (lambda: dnn.Model(autoencoder()).predict(X), r"frame has the shape \(1, 3, 6, 5\)"),
        (lambda: dnn.Model(autoencoder()).predict(FRAME[..., 0]), "1 channels, but must have 3"),
        (lambda: without_size().predict(FRAME), "size is not specified"),
        (lambda: dnn.Model(autoencoder()).setInputSize(10**6, 10**6).predict(FRAME), "limit"),
        (lambda: dnn.Model(cv2.dnn.readNetFromONNX(as_buffer(autoencoder()))), "OpenCV's own"),
        (lambda: dnn.KeypointsModel(autoencoder()).estimate(FRAME), "setOutputNames"),
        (lambda: dnn.SegmentationModel(reshaping(2, 2, 4)).segment(randn(2, 2)), r"shape \(4,\)"),
        (lambda: dnn.TextDetectionModel_DB(autoencoder(["y"])).detect(FRAME), "one map"),
        (lambda: dnn.TextRecognitionModel(autoencoder()).recognize(FRAME), "setDecodeType"),
        (lambda: reader(dnn.TextRecognitionModel(reshaping(2, 2, 2, 1, 2))).recognize(randn(2, 2)), "30 classes"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(dnn.error, match=cause):
        call()
