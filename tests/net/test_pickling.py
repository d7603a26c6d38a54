"""A Net as a stored format."""

import copy
import gzip
import io
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers.base import LAYERS, create
from cvdnn_onnx.net.explaining import explain
from models import assert_close, graph_model, run_onnxruntime
from one_node import assert_all_close
from small_nets import TESTDATA, WEIGHTS, X, autoencoder, regression_case


def test_a_pickle_holds_the_edits_and_settings_and_needs_no_file(tmp_path):
    onnx.save(autoencoder(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    net = dnn.readNetFromONNX(tmp_path / "model.onnx")
    for file in tmp_path.iterdir():
        file.unlink()
    net.setParam("up", 0, WEIGHTS["w2"] * 2)
    net.enableFusion(False)
    right = run_onnxruntime(autoencoder(w2=WEIGHTS["w2"] * 2), {"x": X})[0]
    for twin in pickle.loads(pickle.dumps(net)), copy.deepcopy(net), pickle.loads(pickle.dumps(net.forward)).__self__:
        assert_close(twin.forward(X), right)
        assert twin.getLayerNames() == net.getLayerNames() and not explain(twin).settings.fusion


def test_running_adds_nothing_to_it():
    net = dnn.readNetFromONNX(autoencoder())
    before = pickle.dumps(net)
    net.setInput(X)
    net.forward()
    assert pickle.dumps(net) == before


def test_it_names_no_class_of_ours_but_net():
    def branch(op):
        return helper.make_graph(
            [helper.make_node(op, ["t"], [op])], op, [], [helper.make_tensor_value_info(op, 1, None)]
        )

    nodes = [
        helper.make_node("Cast", ["x"], ["t"], to=onnx.TensorProto.FLOAT),
        helper.make_node("If", ["c"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]
    net, named = dnn.readNetFromONNX(graph_model(nodes, {"x": X, "c": np.array(True)})), set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    twin = Recorder(io.BytesIO(pickle.dumps(net))).load()
    assert {entry for entry in named if not entry[0].startswith("numpy")} == {("cvdnn_onnx", "Net")}
    np.testing.assert_equal([twin.forward({"x": X, "c": c}) for c in (True, False)], [-X, abs(X)])


def test_weights_can_travel_out_of_band():
    buffers = []
    data = pickle.dumps(dnn.readNetFromONNX(autoencoder()), 5, buffer_callback=buffers.append)
    shifted = [memoryview(b"." + buffer.raw())[1:] for buffer in buffers]
    assert len(shifted) == len(WEIGHTS)
    assert_close(pickle.loads(data, buffers=shifted).forward(X), run_onnxruntime(autoencoder(), {"x": X})[0])


def test_a_version_1_pickle_still_opens():
    """Release 0.1.0 wrote the file, from these cases. It is never written again."""
    nets = pickle.loads((TESTDATA / "nets-v1.pickle").read_bytes())
    assert list(nets) == ["keras_83", "three_dimensional_block"]
    for name, net in nets.items():
        _, x, expected = regression_case(name)
        assert_close(net.forward(x), expected)
        assert [(y.shape, y.dtype) for y in net.getOutputs()] == [(None, np.float32)] and net.getMetadata() == {}


def test_the_later_form_of_version_1_opens_whole():
    """Commit 409cdb5 wrote the file: y = Reshape(x, [3, 2]) * gain, with a default gain, and z = Unheard(x)."""
    net = pickle.loads((TESTDATA / "net-v1-later.pickle").read_bytes())
    x = np.float32([[1, -2, 3], [-4, 5, 6]])
    assert_close(net.forward({"x": x, "gain": [3]}), 3 * x.reshape(3, 2))
    assert net.getMetadata() == {"author": "a test"} and net.getOutputs()[0].shape == (3, 2)
    assert not explain(net).settings.fusion
    with pytest.raises(dnn.error, match="Unheard"):
        net.forward(x, "z")
    with pytest.raises(dnn.error, match=r"declared \(2, 3\)"):
        net.forward(x.T)


def test_it_keeps_the_exported_size_and_the_inputs_further_names():
    net = pickle.loads((TESTDATA / "net-v1-later.pickle").read_bytes())
    net.setInputShape("x", (3, 2))
    net.setInputsNames(["picture"])
    twin = pickle.loads(pickle.dumps(net))
    assert twin.getInputs()[0].shape == (3, 2)
    with pytest.raises(dnn.error, match=r"declared \(2, 3\)"):
        twin.forward({"picture": np.ones((3, 2))})


def golden_nets():
    """By name: a Net, an input and the outputs. Release 0.1.0 wrote the file, with scripts/golden_pickle.py."""
    return pickle.loads(gzip.decompress((TESTDATA / "layers-v1.pickle.gz").read_bytes()))


def golden_nodes():
    return [node for net, _, _ in golden_nets().values() for node in net.session.graph.nodes]


def test_every_layer_of_version_1_opens_and_gives_the_same_outputs():
    for name, (net, x, expected) in golden_nets().items():
        try:
            assert_all_close(net.forward(x, list(net.getUnconnectedOutLayersNames())), expected)
        except (AssertionError, dnn.error) as fault:
            fault.add_note(f"in the Net {name}")
            raise


def test_the_golden_pickle_holds_every_type_and_key_of_version_1():
    nodes = golden_nodes()
    assert len({node.type for node in nodes} - {"custom Gain"}) == 141
    assert len({(node.type, key) for node in nodes for key in node.params}) == 291
    assert any(node.branches for node in nodes)


def test_a_lost_type_keeps_the_golden_pickle_from_opening(monkeypatch):
    monkeypatch.delitem(LAYERS, "Xor")
    with pytest.raises(dnn.error, match="no layer type 'Xor'"):
        golden_nets()


def test_a_key_that_its_layer_does_not_know_is_refused():
    """So a renamed key cannot fall back on its default in silence."""
    for node in golden_nodes():
        for key in node.params if node.type in LAYERS else ():
            with pytest.raises(dnn.error, match=f"no parameter 'old_{key}'"):
                create(node.type, node.params | {f"old_{key}": node.params[key]})


def test_a_later_version_is_refused():
    state = dnn.readNetFromONNX(autoencoder()).__getstate__()
    with pytest.raises(dnn.error, match="version 3"):
        dnn.Net().__setstate__(state | {"version": 3})
