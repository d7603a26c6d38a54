"""Listing, measuring and editing a Net's layers."""

import pickle

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import cvdnn_onnx as dnn
from models import assert_close, graph_model, node_model, randn, run_onnxruntime
from small_nets import WEIGHTS, X, autoencoder


@pytest.fixture
def net():
    return dnn.readNetFromONNX(autoencoder())


def test_layers_are_as_imported_also_after_a_forward(net):
    for _ in range(2):
        assert net.getLayerNames() == ("conv", "relu", "up", "gate")
        assert [net.getLayerId(name) for name in ("conv", "up", "onnx_node!up", "y")] == [1, 3, 3, 3]
        assert net.getLayerTypes() == ("Convolution", "Deconvolution", "ReLU", "Sigmoid")
        layer = net.getLayer("up")
        assert (layer.name, layer.type, layer.params["stride_h"]) == ("up", "Deconvolution", 2)
        np.testing.assert_equal(layer.blobs, (WEIGHTS["w2"], WEIGHTS["b2"]))
        net.forward(X)


def test_output_ids_lead_to_every_output_of_one_layer():
    split = make_node("Split", ["x"], ["a", "b", "c"], "split", axis=1)
    net = dnn.readNetFromONNX(graph_model([split], {"x": X}, outputs=["c", "a", "x", "b"]))
    names = [net.getLayerNames()[i - 1] for i in net.getUnconnectedOutLayers()]
    np.testing.assert_equal(net.forward(X, names), (X[:, 2:], X[:, :1], X, X[:, 1:2]))


def test_new_weights_count_from_the_next_forward(net):
    net.setInput(X)
    net.forward()
    weights, bias = WEIGHTS["w2"] * 3, WEIGHTS["b1"] - 1
    net.getLayer("up").blobs = [weights.astype(np.float64), WEIGHTS["b2"]]
    net.setParam("conv", 1, bias)
    right = run_onnxruntime(autoencoder(w2=weights, b1=bias), {"x": X})[0]
    weights[:], bias[:], net.getParam("up")[:] = 0, 0, 0  # the Net has copies, and gives copies
    assert_close(net.forward(), right)


def test_an_edit_spares_the_layer_that_shares_the_weights():
    nodes = [make_node("Mul", ["x", "k"], ["t"], "first"), make_node("Mul", ["t", "k"], ["y"], "second")]
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": X}, {"k": np.float32(2)}))
    net.setParam("second", 0, 5)
    assert_close(net.forward(X), X * 10)
    assert (net.getParam("first"), net.getParam("second")) == (2, 5)


def test_an_edit_reaches_folded_constants():
    nodes = [make_node("Neg", ["k"], ["minus"], "negate"), make_node("Mul", ["x", "minus"], ["y"])]
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": X}, {"k": np.float32(2)}))
    net.forward(X)
    net.setParam("negate", 0, 3)
    assert_close(net.forward(X), X * -3)


def test_a_bad_edit_is_refused_and_changes_nothing(net):
    before = net.forward(X)
    for blobs, cause in [
        ([WEIGHTS["w2"]], "1 blobs.*list of 2"),
        ([WEIGHTS["w2"] * 2, randn(5)], r"blob 1.*\(5,\).*\(2,\)"),
        ([WEIGHTS["w2"], None], "None"),
    ]:
        with pytest.raises(dnn.error, match=f"'up'.*{cause}"):
            net.getLayer("up").blobs = blobs
    with pytest.raises(dnn.error, match="'relu'.*0 blobs"):
        net.getParam("relu")
    with pytest.raises(dnn.error, match="no layer 9"):
        net.getLayer(9)
    np.testing.assert_array_equal(net.forward(X), before)


def test_flops_and_memory(net):
    conv, up, pixels = 2 * 4 * 3 * 9, 2 * 4 * 2 * 4, 4 * 3
    assert net.getFLOPS(3, X.shape) == up * pixels
    assert net.getFLOPS(X.shape) == net.getFLOPS([X.shape], [5]) == net.getFLOPS() == (conv + up + 8) * pixels
    net.setInputShape("x", (2, 3, 6, 5))
    assert net.getFLOPS() == 2 * net.getFLOPS(netInputShape=X.shape)
    weights, results = net.getMemoryConsumption(X.shape)
    assert weights == sum(array.nbytes for array in WEIGHTS.values())
    assert results == sum(y.nbytes for y in net.forward(X, ["x", "c", "r", "y", "mask"]))


def test_shapes_that_cannot_be_told_are_refused(net):
    with pytest.raises(dnn.error, match="'conv'"):
        net.getLayersShapes((1, 3, 2, 2))
    with pytest.raises(dnn.error, match="'node'.*depends on data"):
        dnn.readNetFromONNX(node_model("NonZero", X)).getFLOPS(X.shape)


def test_the_profile_shows_what_ran(net):
    assert net.getPerfProfile()[0] == 0
    net.enableFusion(False)
    net.forward(X, "mask")
    assert (net.getPerfProfile()[1] > 0).tolist() == [True, False, False, True]


def test_names_in_a_dump_stay_text(tmp_path):
    model = node_model("Relu", X)
    model.graph.node[0].name = 'é"]; a -> b\n\\N&lt;\\'
    dnn.readNetFromONNX(model).dumpToFile(tmp_path / "net.dot")
    lines = (tmp_path / "net.dot").read_text(encoding="utf-8").splitlines()
    assert lines[0] == "digraph G {" and "\tlayer1 -> output0" in lines
    assert "\t" + r'layer1 [label="é\"]; a -> b\\n\\N&amp;lt;\\\nReLU"]' in lines


def test_a_misnamed_shape_argument_is_not_ignored(net):
    with pytest.raises(dnn.error, match="'shape'.*netInputShapes"):
        net.getFLOPS(shape=(1, 3, 8, 8))


def test_the_declarations_and_metadata_survive_edits_and_pickling():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17], metadata_props: ["labels": "cat dog"]>
        g (float[n, 3, ?] x, int64 k) => (float[n, 3, ?] y, z) <float[1] w = {2}> { y = Mul (x, w)  z = Neg (k) }"""
    )
    net = dnn.readNetFromONNX(model)
    net.setParam("y", 0, [3])
    net.getMetadata().clear()
    for twin in net, pickle.loads(pickle.dumps(net)):
        inputs, outputs = ([(t.name, t.shape, t.dtype) for t in side] for side in (twin.getInputs(), twin.getOutputs()))
        assert inputs == [("x", ("n", 3, None), np.float32), ("k", (), np.int64)]
        assert outputs == [("y", ("n", 3, None), np.float32), ("z", None, np.int64)]
        assert twin.getMetadata() == {"labels": "cat dog"}


def test_a_branchs_time_goes_to_its_if_whatever_its_layers_are_called():
    net = dnn.readNetFromONNX(
        onnx.parser.parse_model(
            """<ir_version: 8, opset_import: ["": 17]> g (float[n] x, bool c) => (float[n] y, float[n] z) {
                [same] z = Abs (x)
                [choice] y = If (c) <then_branch = a () => (float[n] t) { [same] t = Exp (x) },
                                     else_branch = b () => (float[n] e) { [other] e = Neg (x) }>
            }"""
        )
    )
    for condition in True, False:
        net.forward({"x": np.ones(10_000), "c": condition}, "y")
        total, ticks = net.getPerfProfile()
        assert total > 0 and dict(zip(net.getLayerNames(), ticks)) == {"same": 0, "choice": total}


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_bodys_time_goes_to_its_loop_though_the_optimizer_copies_its_layers(kind):
    net = dnn.readNetFromONNX(
        onnx.parser.parse_model(
            f"""<ir_version: 8, opset_import: ["": 17]> g ({kind}[1, 1, n] x, {kind}[1, 1, 1] w) => (y)
            <int64 trips = {{3}}> {{
                [loop] y = Loop (trips, , x) <body = b (int64 i, bool c, {kind}[1, 1, n] v) => (c, u) {{
                    u = Conv (v, w)
                }}>
            }}"""
        )
    )
    net.forward({"x": np.ones((1, 1, 10_000)), "w": np.ones((1, 1, 1))})
    assert net.getPerfProfile()[1][net.getLayerId("loop") - 1] > 0


def test_an_initializer_that_is_also_an_input_is_not_among_the_inputs():
    text = "g (float[1] w, float[n] x) => (float[n] y) <float[1] w = {2}> { y = Mul (x, w) }"
    net = dnn.readNetFromONNX(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'))
    assert [found.name for found in pickle.loads(pickle.dumps(net)).getInputs()] == ["x"]
