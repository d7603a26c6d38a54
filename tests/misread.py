"""ConvTranspose models over the whole geometry, and the checks that hold `check` and `fix` against an engine."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, settings
from hypothesis import strategies as st
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_onnx.tools import check, fix, peers
from cvdnn_onnx.tools.checking import case_of
from cvdnn_onnx.tools.dialects import DIALECTS
from cvdnn_onnx.tools.subject import InspectedModel
from models import assert_close, graph_model, randn

examples = settings(max_examples=120)


def deconvolution(x, weights, *, opset=17, fed=False, dynamic=False, **attributes):
    """The node "up", with a bias, and a Neg after it that an engine's wrong idea of the shape would trip."""
    stored = {"w": weights, "b": randn(weights.shape[1] * attributes.get("group", 1))}
    feeds = {"x": x} | ({"w": stored.pop("w")} if fed else {})
    nodes = [
        helper.make_node("ConvTranspose", ["x", "w", "b"], ["t"], name="up", **attributes),
        helper.make_node("Neg", ["t"], ["y"], name="neg"),
    ]
    model = graph_model(nodes, feeds, stored, opset=opset)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * x.ndim))
    if dynamic:
        model.graph.input[0].CopyFrom(
            helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", x.shape[1], *"dhw"[5 - x.ndim :]])
        )
    return model, feeds


@st.composite
def deconvolutions(draw, ranks=(1, 2, 2, 3), fed=(False, False, True), dynamic=False, output_shape=True):
    rank, group = draw(st.sampled_from(ranks)), draw(st.integers(1, 2))
    sizes, kernel, strides = ([draw(st.integers(1, 4)) for _ in range(rank)] for _ in range(3))
    dilations = [draw(st.integers(1, 3)) for _ in sizes] if draw(st.booleans()) else [1] * rank
    attributes = {"strides": strides, "dilations": dilations, "group": group}
    if draw(st.integers(0, 3)) < 3:
        attributes["kernel_shape"] = kernel
    if draw(st.booleans()):
        attributes["output_padding"] = [draw(st.integers(0, max(pair) - 1)) for pair in zip(strides, dilations)]
    auto_pad = draw(st.sampled_from([None, None, "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if output_shape and (leading := draw(st.sampled_from([None, None, [], [-1, 2 * group]]))) is not None:
        full = [s * (n - 1) + (k - 1) * d + 1 for n, k, s, d in zip(sizes, kernel, strides, dilations)]
        attributes["output_shape"] = leading + [
            draw(st.integers(max(f - 4, 1), f + s - 1)) for f, s in zip(full, strides)
        ]
    if draw(st.integers(0, 3)) > (2 if auto_pad else 0):
        most = 0 if auto_pad and "output_shape" not in attributes else 3
        attributes["pads"] = [draw(st.integers(0, most)) for _ in range(2 * rank)]
    model, feeds = deconvolution(
        randn(draw(st.integers(1, 2)), 2 * group, *sizes),
        randn(2 * group, 2, *kernel),
        opset=draw(st.sampled_from([9, 11, 17])),
        fed=draw(st.sampled_from(fed)),
        dynamic=dynamic,
        auto_pad=auto_pad,
        **attributes,
    )
    assume(not InspectedModel(model, {"x": feeds["x"].shape}).refusals)
    return model, feeds


def ask(engine, model, feeds, run=peers.run_here):
    if engine in ("onnxruntime", "openvino"):
        pytest.importorskip(engine)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        return run(engine, path, feeds, ["y"])


def reading(dialect, model, feeds):
    inspected = InspectedModel(model, feeds["x"].shape)
    return DIALECTS[dialect](case_of(inspected, inspected.graph.nodes[0], inspected.specs))


def assert_claim_holds(engine, dialect, model, feeds):
    """The engine gives the very window that the dialect predicts, and `check` warns just if that is not ours."""
    predicted, answer, ours = (
        reading(dialect, model, feeds),
        ask(engine, model, feeds),
        dnn.readNetFromONNX(model).forward(feeds),
    )
    claims = [
        finding.engines[dialect] for finding in check(model, feeds["x"].shape).layers if dialect in finding.engines
    ]
    assume("may shift" not in predicted)
    if isinstance(predicted, str):
        assert predicted.startswith("refuses") and claims == [predicted] and answer.refusal
        return
    if answer.refusal and claims and "may refuse" in claims[0]:
        return
    assert not answer.refusal
    assert_close(answer.tensors["y"], window(model, feeds, predicted))
    if not claims:
        assert_close(answer.tensors["y"], ours)


def window(model, feeds, windows):
    """A window of the uncropped result, which holds the bias alone beyond its end."""
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | feeds
    attributes = {a.name: helper.get_attribute_value(a) for a in model.graph.node[0].attribute}
    params = {"stride": attributes["strides"], "dilation": attributes["dilations"], "group": attributes["group"]}
    full = dnn.createLayer("Deconvolution", params, [stored["w"]]).forward(feeds["x"])
    full = np.pad(full, [(0, 0), (0, 0), *[(0, 8)] * len(windows)])
    cut = full[(..., *[slice(begin, begin + out) for out, begin in windows])]
    return -(cut + stored["b"].reshape(-1, *[1] * len(windows)))


def assert_fix_is_read_right(engine, model, feeds, opencv4=False):
    """If the model's sizes are dynamic, at a second size too."""
    fixed = fix(model, opencv4=opencv4).model
    assert fixed.graph.input[0] == model.graph.input[0]
    inputs = [feeds["x"]]
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        inputs.append(randn(*feeds["x"].shape[:2], *[size + 3 for size in feeds["x"].shape[2:]]))
    for x in inputs:
        answer = ask(engine, fixed, feeds | {"x": x})
        assert not answer.refusal
        assert_close(answer.tensors["y"], dnn.readNetFromONNX(model).forward(feeds | {"x": x}))
