"""The same scripts, run on cv2.dnn and on us."""

import pickle
import time

import cv2
import numpy as np
import onnx
import pytest

import cvdnn_onnx as dnn
from models import assert_close, node_model, randn
from small_nets import X, as_buffer, autoencoder, difference

like_opencv4 = pytest.mark.skipif(not cv2.__version__.startswith("4."), reason="here we follow OpenCV 4")
like_opencv5 = pytest.mark.skipif(cv2.__version__.startswith("4."), reason="here we follow OpenCV 5")
IMAGE = np.random.default_rng(0).integers(0, 256, (12, 10, 3), np.uint8)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs)
    else:
        assert ours == theirs


def on_both(script):
    """A test that runs `script(dnn, net, path)` with each module, on the autoencoder."""

    def test(tmp_path):
        onnx.save(autoencoder(), path := str(tmp_path / "model.onnx"))
        assert_same(*[script(module, module.readNetFromONNX(path), path) for module in (dnn, cv2.dnn)])

    return test


@on_both
def test_the_usual_script(dnn, _, path):
    net = dnn.readNet(path)
    net.setPreferableBackend(dnn.DNN_BACKEND_OPENCV)
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.enableWinograd(False)
    net.setInput(dnn.blobFromImage(IMAGE, 1 / 255, (5, 6), (10, 20, 30), swapRB=True))
    return net.empty(), dnn.imagesFromBlob(net.forward("mask"))


@on_both
def test_every_way_to_read(dnn, _, path):
    buffer = np.fromfile(path, np.uint8)
    nets = [dnn.readNet(model=path), dnn.readNet(path, "", "onnx"), dnn.readNet("onnx", buffer)]
    nets += [dnn.readNet(framework="onnx", bufferModel=buffer), dnn.readNetFromONNX(buffer=buffer)]
    nets += [dnn.readNet(framework="onnx", bufferModel=buffer, bufferConfig=buffer[:0])]
    for net in nets:
        net.setInput(X)
    return [net.forward("y") for net in nets], dnn.Net().empty()


@on_both
def test_every_form_of_forward(dnn, net, _):
    net.setInput(blob=X, name="x")
    return [
        net.forward("y"),
        net.forward(outputName="mask"),
        net.forward(["mask", "y"]),
        net.forward(("y",)),
        net.forward(outBlobNames=["y", "mask"]),
        net.forward(outputBlobs=[X], outputName="y"),
        net.forward(None, "y"),
        net.forward([], "y"),
        net.forward(np.array(["y", "mask"])),
        net.forwardAndRetrieve(["y"]),
    ]


@on_both
def test_a_umat_and_none_for_the_defaults(dnn, net, _):
    net.setInput(cv2.UMat(X), scalefactor=None, mean=None)
    return net.forward("y")


@on_both
def test_an_input_is_copied_and_persists_and_results_are_fresh(dnn, net, _):
    net.setInput(blob := X.copy())
    blob[:] = 0
    first, second = net.forward("y"), net.forward("y")
    second += 1
    net.setInput(randn(2, 3, 9, 4))
    return first, second, net.forward("y")


@on_both
def test_blobs_of_other_types(dnn, net, _):
    whole = np.abs(X * 9).round()
    blobs = [whole.astype(kind) for kind in ("uint8", "int32", "float16", "float64")] + [np.asfortranarray(X)]
    return [net.setInput(blob) or net.forward("y") for blob in blobs]


@on_both
def test_the_profile_has_one_entry_per_layer_name(dnn, net, _):
    net.setInput(X)
    net.forward("y")
    start = time.perf_counter()
    net.forward("y")
    elapsed, (ticks, layers) = time.perf_counter() - start, net.getPerfProfile()
    assert 0 < ticks / cv2.getTickFrequency() <= elapsed
    return type(ticks), layers.dtype, layers.shape == (len(net.getLayerNames()),), ticks == layers.sum()


@on_both
def test_a_script_catches_cv2_error(dnn, net, _):
    with pytest.raises(cv2.error):
        net.getLayer("absent")
    with pytest.raises(cv2.error):
        dnn.readNetFromONNX("absent.onnx")
    return net.getLayerId("absent")


@like_opencv4
@on_both
def test_ids_lead_to_the_outputs(dnn, net, _):
    names, ids = net.getLayerNames(), net.getUnconnectedOutLayers()
    net.setInput(X)
    return ids.dtype, sorted(net.forward([names[i - 1] for i in ids]), key=np.shape)


@like_opencv4
@on_both
def test_layers_by_id_and_by_name(dnn, net, _):
    net.enableFusion(False)
    net.setInput(X)
    layers = [net.getLayer(net.getLayerId(f"onnx_node!{name}")) for name in ("conv", "relu", "up")]
    return (
        [(layer.type, [blob.ravel() for blob in layer.blobs]) for layer in layers],
        [net.getLayerId(name) for name in ("_input", "onnx_node!up", "onnx_node!gate")],
        (net.getLayer(0).name, net.getLayersCount("Deconvolution"), net.getParam(3)),
        tuple(kind for kind in net.getLayerTypes() if kind not in ("Identity", "__NetInputLayer__")),
        net.forward(["onnx_node!relu", "y"]),
    )


@like_opencv4
@on_both
def test_editing_weights(dnn, net, _):
    weights, bias = net.getLayer(3).blobs
    net.getLayer(3).blobs = [weights * 2, bias.reshape(-1, 1) + 1]
    kernel = net.getParam(1, 0)
    kernel[0] = 0
    net.setParam("onnx_node!conv", 0, kernel)
    net.setInput(X)
    return net.forward("y")


@like_opencv4
@on_both
def test_shapes_and_memory(dnn, net, _):
    return [part[:5] for part in net.getLayersShapes(X.shape)], net.getMemoryConsumption(1, X.shape)


@like_opencv4
@on_both
def test_scalefactor_and_mean(dnn, net, _):
    choices = [(0.5, 0), (2, 3), (1, (1, 2)), (0.1, (4, 5, 6)), (3, (7, 7, 7))]
    return [net.setInput(np.abs(X * 9).astype(np.uint8), "", *choice) or net.forward("y") for choice in choices]


@like_opencv5
@on_both
def test_outputs_come_in_declared_order(dnn, net, _):
    net.setInput(X)
    return net.getLayerNames(), net.getUnconnectedOutLayersNames(), net.forward(), net.forward([])


def test_two_inputs():
    def script(dnn):
        net = dnn.readNetFromONNX(as_buffer(difference()))
        net.setInput(X * 3, "b")
        net.setInput(X, "a")
        return net.forward()

    assert_same(script(dnn), script(cv2.dnn))


def test_a_custom_layer():
    class Gain:
        def __init__(self, params, blobs):
            self.gain = params["gain"]

        def getMemoryShapes(self, inputs):
            return inputs

        def forward(self, inputs):
            return [inputs[0] * self.gain]

    model = node_model("Gain", X, gain=1.5)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)

    def script(dnn, register, unregister):
        register("Gain", Gain)
        try:
            net = dnn.readNetFromONNX(as_buffer(model))
            net.setInput(X)
            return net.forward()
        finally:
            unregister("Gain")

    theirs = script(cv2.dnn, cv2.dnn_registerLayer, cv2.dnn_unregisterLayer)
    assert_same(script(dnn, dnn.registerLayer, dnn.unregisterLayer), theirs)


def test_constants_and_helpers_are_opencvs():
    constants = [name for name in dir(cv2.dnn) if name.startswith(("DNN_BACKEND", "DNN_TARGET", "DNN_PMODE", "ENGINE"))]
    helpers = [name for name in dir(cv2.dnn) if "blobFrom" in name or "NMS" in name]
    assert len(constants) > 20 and len(helpers) > 5
    assert [getattr(dnn, name) for name in constants + helpers] == [getattr(cv2.dnn, n) for n in constants + helpers]
    assert_same(*[module.getAvailableTargets(module.DNN_BACKEND_OPENCV) for module in (dnn, cv2.dnn)])


def test_an_error_is_still_a_cv2_error_after_pickling():
    copy = pickle.loads(pickle.dumps(dnn.error("why")))
    assert isinstance(copy, cv2.error) and isinstance(copy, dnn.error) and str(copy) == "why"


@pytest.mark.parametrize(
    "arguments, named",
    [
        ((["y"], []), {}),
        ((["y"], [np.zeros((1, 1), "f")]), {}),
        ((("y",), None), {}),
        ((["y"],), {"outputBlobs": []}),
        ((), {"outputBlobs": None}),
        ((), {"outputBlobs": None, "outputName": "y"}),
        ((None, None), {}),
        ((None,), {}),
        ((), {"outputName": None}),
    ],
)
def test_each_overload_of_forward_gives_opencvs_type(arguments, named):
    model, results = as_buffer(autoencoder(["y"])), []
    for net in dnn.readNetFromONNX(model), cv2.dnn.readNetFromONNX(model):
        net.setInput(X)
        results.append(net.forward(*arguments, **named))
    assert type(results[0]) is type(results[1])
    assert_close(np.array(results[0]), np.array(results[1]))


def test_the_readers_take_opencv_5s_arguments():
    for arguments in (dnn.ENGINE_CLASSIC,), (dnn.ENGINE_NEW,), (dnn.ENGINE_AUTO, True):
        assert not dnn.readNetFromONNX(autoencoder(), *arguments).empty()
    assert not dnn.readNetFromONNX(onnxFile=autoencoder(), engine=0, mapExternalData=False).empty()
