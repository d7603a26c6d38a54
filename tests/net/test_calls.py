"""forward and setInput: what they take, what they give and what they refuse."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

import cvdnn_onnx as dnn
from cvdnn_layers import threads
from cvdnn_onnx.net.explaining import explain
from models import assert_close, graph_model, node_model, randn, run_onnxruntime
from small_nets import WEIGHTS, X, autoencoder, difference, regression_case


@pytest.fixture
def net():
    return dnn.readNetFromONNX(autoencoder())


def expected(x, output="y"):
    return run_onnxruntime(autoencoder(outputs=[output]), {"x": x})[0]


def unaligned(array):
    result = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_blob_or_a_dict_gives_the_first_output_or_those_named(net):
    assert_close(net.forward(X), expected(X))
    assert_close(net.forward({"x": X}, "mask"), expected(X, "mask"))
    for names in ["mask", "y"], np.array(["mask", "y"]):
        mask, y = net.forward(X, outputs=names)
        assert_close(mask, expected(X, "mask"))
        assert_close(y, expected(X))
    assert type(net.forward(X, ["y"])) is tuple


def test_inner_results_by_tensor_or_layer_name(net):
    for result in net.forward(X, ["c", "conv", "onnx_node!conv"]):
        assert_close(result, expected(X, "c"))


def test_a_call_with_a_blob_leaves_no_state(net):
    net.setInput(X)
    net.forward(X * 2)
    assert_close(net.forward(), expected(X))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(">f4"),
        lambda x: x.repeat(2, axis=3)[..., ::2],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        np.asfortranarray,
        np.ndarray.tolist,
        unaligned,
    ],
    ids="float64 uint8 swapped strided read-only fortran lists unaligned".split(),
)
def test_ordinary_blobs(net, spoil):
    x = np.abs(X * 20).round()
    right = net.forward(x)
    np.testing.assert_array_equal(net.forward(spoil(x)), right)
    net.setInput(spoil(x))
    np.testing.assert_array_equal(net.forward(), right)


def test_a_declared_batch_or_size_binds_only_a_model_that_holds_it(net):
    assert net.forward(randn(0, 3, 6, 5)).shape == (0, 2, 8, 6)
    assert net.forward(randn(2, 3, 3, 9)).shape == (2, 2, 2, 14)
    keras = dnn.readNetFromONNX(regression_case("keras_83")[0])
    assert keras.forward(randn(2, 28, 28, 1)).shape == (2, 83, 83, 1)
    with pytest.raises(dnn.error, match="'deconv'.* output size 83 is stored"):
        keras.forward(randn(2, 29, 30, 1))
    sequence = dnn.readNetFromONNX(node_model("Relu", randn(1, 7, 4)))
    assert sequence.forward(randn(1, 9, 4)).shape == (1, 9, 4)


@pytest.mark.parametrize(
    "blob, cause",
    [
        (randn(1, 2, 6, 5), "'x'.* 2 channels, but must have 3"),
        (randn(1, 6, 5, 3), "NHWC"),
        (np.zeros((6, 5, 3), np.uint8), "rank 3.*image.*blobFromImage"),
        (np.zeros((6, 5), np.uint8), "rank 2.*image"),
        (X[0], "batch axis"),
        (X[None], "rank 5"),
        (None, "None"),
        ("photo.png", "'photo.png'"),
        (X.astype(str), "str"),
        (X.astype(complex), "complex"),
        ([[1, 2], [3]], "not an array"),
    ],
)
def test_a_bad_blob_is_explained_and_does_no_harm(net, blob, cause):
    for call in net.forward, net.setInput, lambda blob: net.forward({"x": blob}):
        with pytest.raises(dnn.error, match=cause):
            call(blob)
    assert_close(net.forward(X), expected(X))


def test_wrong_channels_are_refused_even_where_they_would_broadcast():
    net = dnn.readNetFromONNX(node_model("Sub", X, randn(1, 3, 1, 1)))
    with pytest.raises(dnn.error, match="1 channels, but must have 3"):
        net.forward(X[:, :1])


def test_a_channels_last_model_says_so():
    with pytest.raises(dnn.error, match="model takes NHWC"):
        dnn.readNetFromONNX(regression_case("keras_83")[0]).forward(randn(1, 1, 28, 28))


def test_a_model_without_shapes_gives_the_hints_too():
    model = autoencoder()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    for blob, cause in (randn(1, 6, 5, 3), "'conv'.*NHWC"), (randn(6, 5, 3), "'conv'.*image"):
        with pytest.raises(dnn.error, match=cause):
            dnn.readNetFromONNX(model).forward(blob)


def test_an_integer_input_takes_only_what_it_can_hold():
    net = dnn.readNetFromONNX(node_model("Identity", np.zeros(2, np.uint8)))
    assert net.forward([1.0, 255.0]).tolist() == [1, 255]
    for blob in [0.5, 1], [256, 0], [-1, 0], [np.nan, 0]:
        with pytest.raises(dnn.error, match="does not fit.*uint8"):
            net.forward(blob)


def test_unknown_and_unset_names_list_the_right_ones(net):
    two = dnn.readNetFromONNX(difference())
    two.setInput(X)
    for call, cause in [
        (lambda: net.forward({"image": X}), "'image'.*inputs are 'x'"),
        (lambda: net.setInput(X, "image"), "'image'.*inputs are 'x'"),
        (lambda: net.forward(X, "masks"), "'masks'.*outputs are 'y', 'mask'.*mean 'mask'"),
        (lambda: net.forward(X, [["y"]]), "no output"),
        (lambda: net.forward(X, X), "no output"),
        (net.forward, "'x' is not set"),
        (two.forward, "'b' is not set"),
        (lambda: two.forward(X), "'b' is not set.*'a', 'b'"),
        (dnn.Net().forward, "empty"),
    ]:
        with pytest.raises(dnn.error, match=cause):
            call()


def test_results_alias_nothing():
    nodes = [make_node("Identity", ["x"], ["same"]), make_node("Identity", ["w"], ["stored"])]
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": X}, {"w": WEIGHTS["w1"]}, ["same", "stored"]))
    x, names = X.copy(), ["same", "same", "x", "x", "stored", "w", "stored"]
    for _ in range(2):
        for name, result in zip(names, net.forward(x, names)):
            np.testing.assert_array_equal(result, X if name in ("same", "x") else WEIGHTS["w1"])
            result[...] = 0
    np.testing.assert_array_equal(x, X)


def test_each_thread_sees_its_own_input(net):
    everyone_has_set = threading.Barrier(4)

    def work(size):
        net.setInput(randn(1, 3, size, 4))
        everyone_has_set.wait(60)
        return net.forward()

    with ThreadPoolExecutor(4) as pool:
        for size, y in zip(range(3, 7), list(pool.map(work, range(3, 7)))):
            assert_close(y, dnn.readNetFromONNX(autoencoder()).forward(randn(1, 3, size, 4)))


def test_a_thread_that_has_set_nothing_sees_the_latest_input(net):
    net.setInput(X)
    in_a_thread(lambda: net.setInput(X * 2))
    assert_close(in_a_thread(net.forward), expected(X * 2))
    assert_close(net.forward(), expected(X))


def test_the_mean_goes_by_the_models_channel_axis():
    x = randn(1, 6, 5, 3)
    net = dnn.readNetFromONNX(node_model("Transpose", x, perm=[0, 3, 1, 2]))
    net.setInput(x, scalefactor=2, mean=(1, 2, 3))
    assert_close(net.forward(), ((x - [1, 2, 3]) * 2).transpose(0, 3, 1, 2))


def test_settings_leave_the_result_alone(net):
    for switch in net.enableFusion, net.enableWinograd:
        switch(False)
        assert_close(net.forward(X), expected(X))
    assert not explain(net).settings.fusion and not explain(net).settings.winograd


@pytest.mark.parametrize(
    "backend, target, cause",
    [
        (dnn.DNN_BACKEND_CUDA, dnn.DNN_TARGET_CUDA, "no GPU back end"),
        (dnn.DNN_BACKEND_CUDA, dnn.DNN_TARGET_CUDA_FP16, "CUDA is not available"),
        (dnn.DNN_BACKEND_CUDA, dnn.DNN_TARGET_CPU, "CUDA is not available"),
        (dnn.DNN_BACKEND_OPENCV, dnn.DNN_TARGET_OPENCL, "OPENCL"),
        (dnn.DNN_BACKEND_INFERENCE_ENGINE, dnn.DNN_TARGET_MYRIAD, "INFERENCE_ENGINE"),
    ],
)
def test_a_missing_device_warns_once_and_runs_on_the_cpu(net, backend, target, cause):
    with pytest.warns(UserWarning, match=cause) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            net.setPreferableBackend(backend)
            net.setPreferableTarget(target)
            y = net.forward(X)
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(y, expected(X))


def test_thread_counts():
    before = dnn.getNumThreads()
    try:
        counts = [dnn.setNumThreads(n) or dnn.getNumThreads() for n in (3, 0, -1)]
    finally:
        dnn.setNumThreads(before)
    assert counts == [3, 1, threads.available()]


def test_other_formats_are_refused_by_name():
    for arguments in ("net.caffemodel", "net.prototxt"), ("net.bin", "", "darknet"):
        with pytest.raises(dnn.error, match="only ONNX"):
            dnn.readNet(*arguments)


def test_opencvs_helpers_name_the_extra_that_brings_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(dnn.error, match=r"blobFromImage.*\[opencv\]"):
        dnn.blobFromImage(X)


def test_importing_loads_neither_numba_nor_opencv():
    script = "from cvdnn_onnx import *; import sys; assert not {'numba', 'cv2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("names", [None, ["y"], []])
def test_onnxruntimes_order_of_arguments_is_named(names):
    with pytest.raises(dnn.error, match=r"onnxruntime.*forward\(feeds, names\)"):
        dnn.readNetFromONNX(autoencoder()).forward(names, {"x": X})
