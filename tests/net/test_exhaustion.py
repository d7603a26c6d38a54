"""Limits hold before memory is taken, and running out of memory or stack is our error at every entry."""

import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest

import cvdnn_onnx as dnn
from cvdnn_onnx import backend, plugin
from cvdnn_onnx.cli.files import InputFile, read_feeds
from cvdnn_onnx.cli.images import Preprocessing
from cvdnn_onnx.tools.subject import InspectedModel
from models import node_model
from small_nets import X, autoencoder

LARGE = np.broadcast_to(np.uint8(1), (1, 3, 2000, 2000))  # 12 MB as bytes, and 48 MB as floats


@pytest.fixture
def small_limit():
    defaults = dnn.getLimits()
    dnn.setLimits(tensor_bytes=1 << 20)
    yield
    dnn.setLimits(**defaults)


def assert_refused_at_once(call):
    tracemalloc.start()
    try:
        with pytest.raises(dnn.error, match="limit is 1,048,576"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: net.forward(LARGE),
        lambda net, x: net.forward(x[..., ::-1]),
        lambda net, x: net.setInput(LARGE),
        lambda net, x: net.setInput(x),
        lambda net, x: net.setInput(x, "", 0.5, (1, 2, 3)),
        lambda net, x: net.setParam("up", 0, LARGE),
        lambda net, x: dnn.createLayer("Add", {}, [x]),
        lambda net, x: dnn.readNetFromONNX(node_model("Abs", X.astype(np.uint8))).setInput(x),
        lambda net, x: dnn.compare(autoencoder(), "onnxruntime", LARGE),
    ],
)
def test_a_blob_above_the_limit_is_refused_before_it_is_copied(small_limit, call):
    net, x, _ = dnn.readNetFromONNX(autoencoder()), LARGE.astype(np.float32), dnn.compare
    assert_refused_at_once(lambda: call(net, x))


@pytest.mark.parametrize("save, name", [(np.save, "x.npy"), (np.savez_compressed, "x.npz")])
def test_a_file_above_the_limit_is_refused_by_its_header(small_limit, tmp_path, save, name):
    save(tmp_path / name, LARGE)
    inspected = InspectedModel(autoencoder())
    assert_refused_at_once(lambda: read_feeds([InputFile(tmp_path / name)], inspected, Preprocessing()))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_running_out_of_memory_is_our_error():
    script = """
        import pickle, re, resource, cv2, numpy as np, pytest, cvdnn_onnx as dnn

        cv2.setNumThreads(0)
        net, weights = dnn.createLayer("Relu"), np.zeros(50 << 20, "f")
        heavy, picture = dnn.createLayer("Add", {}, [weights]), np.zeros((1, 3, 6000, 6000), "B")
        model = dnn.Model(net).setInputSize(9000, 9000)
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (100 << 20), -1))
        for call in (
            lambda: net.forward(picture),
            lambda: net.setInput(picture),
            lambda: heavy.getParam(1),
            lambda: heavy.getLayer(1).blobs,
            lambda: heavy.setParam(1, 0, weights),
            lambda: dnn.createLayer("Add", {}, [weights]),
            lambda: model.predict(np.zeros((4, 4, 3), "B")),
        ):
            with pytest.raises(dnn.error, match="ran out of memory"):
                call()
        assert net.forward([-1.0, 2.0]).tolist() == [0, 2]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=300)


@pytest.mark.parametrize(
    "entry",
    [
        dnn.readNetFromONNX,
        dnn.readNet,
        dnn.check,
        dnn.compare,
        dnn.fix,
        dnn.Model,
        plugin.readNetFromONNX,
        backend.prepare,
    ],
)
def test_running_out_of_stack_while_reading_is_our_error(entry):
    assert_our_error_with_little_stack(entry, autoencoder())


def test_running_out_of_stack_in_a_pass_leaves_the_net_usable():
    net = dnn.readNetFromONNX(autoencoder())
    assert_our_error_with_little_stack(net.forward, X)
    assert net.forward(X).shape == (1, 2, 8, 6)


def assert_our_error_with_little_stack(entry, argument):
    def descend(levels):
        return descend(levels - 1) if levels else entry(argument)

    def room(levels=0):
        try:
            return room(levels + 1)
        except RecursionError:
            return levels

    with pytest.raises(dnn.error, match="recursion limit"):
        descend(room() - 7)
