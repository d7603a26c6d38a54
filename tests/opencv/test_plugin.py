"""Our deconvolution inside cv2.dnn.Net."""

import gc
import subprocess
import sys
import textwrap

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import cvdnn_onnx as dnn
from cvdnn_onnx import plugin
from cvdnn_onnx.plugin.layer import _BY_KEY, LAYER_TYPE
from models import assert_close, graph_model, node_model, randn, run_onnxruntime
from small_nets import REFUSED, VALID, WEIGHTS, X, as_buffer, autoencoder, regression_case

W = randn(3, 2, 3, 3)


def run(net, x):
    net.setInput(cv2.Mat(x, wrap_channels=False))
    return net.forward("y")


def assert_right(model, x=X):
    net = plugin.readNetFromONNX(model)
    assert_close(run(net, x), run_onnxruntime(model, {"x": x})[0])
    return net


@pytest.mark.parametrize("name", VALID)
def test_every_geometry_at_two_sizes(name):
    path, x, expected = regression_case(name)
    net = plugin.readNetFromONNX(path)
    assert type(net) is cv2.dnn.Net and LAYER_TYPE in net.getLayerTypes()
    assert_close(run(net, x), expected)
    other = randn(3, *x.shape[1:2], x.shape[2] + 2, *x.shape[3:])
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.ClearField("shape")  # or a stored output_shape would hold the declared size
    assert_close(run(net, other), dnn.readNetFromONNX(model).forward(other))


@pytest.mark.parametrize("name", REFUSED)
def test_a_broken_node_is_refused_at_once(name):
    with pytest.raises(dnn.error, match=f"deconv.*{REFUSED[name]}"):
        plugin.readNetFromONNX(regression_case(name)[0])


def test_a_unet_of_undeclared_size():
    nodes = [
        helper.make_node("MaxPool", ["x"], ["small"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("ConvTranspose", ["small", "w"], ["large"], strides=[2, 2]),
        helper.make_node("Concat", ["x", "large"], ["y"], axis=1),
    ]
    model = graph_model(nodes, {"x": X}, {"w": randn(3, 2, 2, 2)})
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, ["n", 3, "h", "w"]))
    net = assert_right(model, randn(1, 3, 4, 6))
    assert run(net, randn(2, 3, 8, 2)).shape == (2, 5, 8, 2)


def test_weights_that_nodes_compute():
    nodes = [
        helper.make_node("Constant", [], ["half"], value=numpy_helper.from_array(W.astype(np.float16))),
        helper.make_node("Cast", ["half"], ["w"], to=onnx.TensorProto.FLOAT),
        helper.make_node("ConvTranspose", ["x", "w", ""], ["y"], strides=[2, 3]),
    ]
    assert_right(graph_model(nodes, {"x": X}))


def test_weights_that_a_convolution_shares():
    nodes = [
        helper.make_node("ConvTranspose", ["x", "w"], ["up"], strides=[2, 2]),
        helper.make_node("Conv", ["up", "w"], ["y"], kernel_shape=[3, 3]),
    ]
    assert_right(graph_model(nodes, {"x": X}, {"w": W}))


@pytest.mark.skipif(cv2.__version__.startswith("4."), reason="OpenCV 4 has no If, and needs stored weights")
def test_a_node_in_a_branch_and_one_with_fed_weights():
    def branch(name, **attributes):
        node = helper.make_node("ConvTranspose", ["x", "w"], [name], **attributes)
        return helper.make_graph([node], name, [], [helper.make_tensor_value_info(name, 1, None)])

    choice = helper.make_node("If", ["c"], ["y"], then_branch=branch("a", strides=[2, 2]), else_branch=branch("b"))
    assert_right(graph_model([choice], {"x": X}, {"w": W, "c": np.array(True)}))
    fed = graph_model([helper.make_node("ConvTranspose", ["x", "w"], ["y"], "up")], {"x": X, "w": W})
    with pytest.warns(UserWarning, match="'up'.*no stored weights"):
        plugin.readNetFromONNX(fed)
    fed.graph.node[0].attribute.append(helper.make_attribute("output_shape", [5, 5]))
    with pytest.raises(dnn.error, match="'up'.*may shift"):
        plugin.readNetFromONNX(fed)


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-5), (np.float16, 2e-3)])
def test_other_float_types(dtype, tolerance):
    model, x = node_model("ConvTranspose", X.astype(dtype), W.astype(dtype), strides=[2, 2]), X.astype(dtype)
    assert_close(run(plugin.readNetFromONNX(model), x), dnn.readNetFromONNX(model).forward(x), tolerance)


def test_external_data(tmp_path):
    onnx.save(autoencoder(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(run(plugin.readNetFromONNX(tmp_path / "model.onnx"), X), run_onnxruntime(autoencoder(), {"x": X})[0])


def test_nets_live_side_by_side_and_leave_opencv_as_it_was():
    models = [autoencoder(w2=WEIGHTS["w2"] * factor) for factor in (1, 2, 3)]
    nets = [plugin.readNetFromONNX(models[0]), plugin.readNetFromONNX(models[1])]
    nets.append(cv2.dnn.readNetFromONNX(as_buffer(models[2])))
    for net, model in zip(nets, models):
        assert_close(run(net, X), run_onnxruntime(model, {"x": X})[0])
    assert [LAYER_TYPE in net.getLayerTypes() for net in nets] == [True, True, False]


def test_the_weights_live_as_long_as_a_model_that_holds_the_net():
    gc.collect()
    before = set(_BY_KEY)
    segmenter = cv2.dnn.SegmentationModel(plugin.readNetFromONNX(autoencoder(outputs=["y"])))
    gc.collect()
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    segmenter.setInputParams(1 / 255, (8, 8))
    scores = dnn.readNetFromONNX(autoencoder()).forward(dnn.blobFromImage(image, 1 / 255))
    np.testing.assert_array_equal(segmenter.segment(image), scores[0].argmax(0))
    assert len(set(_BY_KEY) - before) == 1
    del segmenter
    assert set(_BY_KEY) == before


def test_faults_reach_the_caller_and_nothing_hangs():
    script = f"""
        import _thread, operator, signal, cv2, numpy as np, pytest
        from cvdnn_onnx import plugin

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
        net = plugin.readNetFromONNX({regression_case("plain")[0]!r})
        net.setInput(np.ones((1, 7, 4, 4), "f"))
        with pytest.raises(cv2.error, match="'deconv'.* 7 channels"):
            net.forward()
        model = cv2.dnn.SegmentationModel(net)
        model.setInputSize(4, 4)
        with pytest.raises(cv2.error, match="'deconv'.* 1 channels"):
            model.segment(np.ones((4, 4), "B"))

        net.setInput(np.ones((1, 3, 4, 4), "f"))
        with pytest.raises(KeyboardInterrupt):  # Ctrl-C, while OpenCV's own code runs
            list(map(operator.call, [_thread.interrupt_main, net.forward]))
        assert net.forward().shape == (1, 2, 8, 8)
        with pytest.raises(cv2.error, match="resize"):
            cv2.resize(np.ones((0, 0)), (2, 2))
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=300)
