"""What exporters write, although ONNX's checker or text would have it otherwise."""

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal
from onnx import AttributeProto, helper, numpy_helper

import cvdnn_onnx as dnn
from cvdnn_onnx.importer import import_graph, load_model
from models import assert_close, graph_model, node_model, randn
from one_node import assert_like_onnxruntime, assert_refused, floats, ints, run

X, W, C = randn(2, 4, 6, 6), randn(4, 4, 3, 3), abs(randn(4))
DOUBLED = X.repeat(2, 2).repeat(2, 3)


def forward(model):
    return dnn.readNetFromONNX(model).forward(X)


@pytest.mark.parametrize(
    ("op", "stored", "attributes", "expected"),
    [
        ("Add", [C], {"broadcast": 1, "axis": 1, "opset": 9}, X + C[:, None, None]),
        ("Clip", [], {"min": 0, "max": 1, "opset": 11}, X.clip(0, 1)),
        ("Equal", [X], {"opset": 7}, X == X),
        ("MaxPool", [], {"kernel_shape": [1, 1], "ceil_mode": 0, "dilations": [1, 1], "opset": 9}, X),
        ("Pad", [np.zeros((1, 8), np.int64)], {}, X),
        ("ReduceMax", [ints(1)], {"keepdims": 0, "opset": 13}, X.max(1)),
        ("Relu", [], {"__origin": "layer 3"}, X.clip(0)),
        ("Reshape", [np.int32([-1])], {}, X.ravel()),
        ("Resize", [None, floats(1, 1, 2, 2)], {"nearest_mode": "", "opset": 11}, DOUBLED),
        ("Unsqueeze", [], {"axes": [0], "opset": 13}, X[None]),
        ("Upsample", [], {"scales": [1, 1, 2, 2], "mode": "NEAREST", "opset": 9}, DOUBLED),
        ("Upsample", [floats(1, 1, 2, 2)], {"opset": 7}, DOUBLED),
    ],
)
def test_forms_from_other_versions(op, stored, attributes, expected):
    assert_array_equal(run(op, X, *stored, **attributes), expected, strict=True)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_empty_lists_are_defaults(op):
    model = node_model(op, X, W, auto_pad="")
    for name in "pads", "strides", "dilations", "kernel_shape":
        model.graph.node[0].attribute.add(name=name, type=AttributeProto.INTS)
    assert_array_equal(forward(model), run(op, X, W))


def test_attributes_need_no_type():
    attributes = {"auto_pad": "SAME_LOWER", "strides": [2, 2], "group": 1, "opset": 1}
    model = node_model("ConvTranspose", X, W, **attributes)
    for attribute in model.graph.node[0].attribute:
        attribute.ClearField("type")
    assert_array_equal(forward(model), run("ConvTranspose", X, W, **attributes))
    assert not model.graph.node[0].attribute[0].type


def test_computed_weights_give_the_same_parameters_as_stored_ones():
    attributes = {"auto_pad": "VALID", "strides": [3, 3], "output_shape": [19, 19]}
    nodes = [
        helper.make_node("Cast", ["half"], ["single"], to=1),
        helper.make_node("Transpose", ["single"], ["w"], perm=[3, 2, 0, 1]),
        helper.make_node("ConvTranspose", ["x", "w"], ["y"], **attributes),
    ]
    computed = graph_model(nodes, {"x": X}, {"half": randn(3, 3, 4, 4, dtype=np.float16)})
    stored = node_model("ConvTranspose", X, W, **attributes)
    first, second = (import_graph(load_model(model)).nodes[-1].params for model in (computed, stored))
    assert first == second


def test_a_weight_may_be_listed_twice_with_one_value():
    model = node_model("Add", X, floats(1))
    model.graph.initializer.append(numpy_helper.from_array(floats(1), "stored0"))
    assert_array_equal(forward(model), X + 1)
    model.graph.initializer.append(numpy_helper.from_array(floats(2), "stored0"))
    with pytest.raises(dnn.error, match="listed twice, with different values"):
        forward(model)


def test_a_batch_norm_that_says_is_test_never_trains():
    assert_close(run("BatchNormalization", X, *[C] * 4, is_test=1, opset=9), run("BatchNormalization", X, *[C] * 4))
    assert_refused("lists 5 outputs", "BatchNormalization", X, *[C] * 4, is_test=1, opset=6, outputs=5)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_poolings(op):
    assert_like_onnxruntime(op, X, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER", pads=[1, 1, 1, 1])
    assert_like_onnxruntime(op, randn(1, 3, 2, 40), kernel_shape=[3, 2], strides=[3, 2])
    assert_like_onnxruntime(op, randn(1, 3, 1, 1), kernel_shape=[2, 2], strides=[2, 2])


@pytest.mark.parametrize("op", ["ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"])
def test_reductions_from_before_onnx_defined_them_by_others(op):
    assert_like_onnxruntime(op, abs(X) * 100, axes=[1, -1], opset=11)


def test_fold():
    attributes = {"strides": [2, 1], "pads": [1, 0, 0, 2], "dilations": [1, 2], "opset": 18}
    assert_like_onnxruntime("Col2Im", randn(2, 12, 15), ints(6, 5), ints(3, 2), **attributes)
    assert_refused(r"need \(N, C \* 6, 15\)", "Col2Im", randn(2, 12, 14), ints(6, 5), ints(3, 2), **attributes)


def spelled_out_atan2(turn):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[N] y, float[N] x) => (float[N] phase) <float zero = {{0}}, float pi = {{{turn}}}> {{
            slope = Div(y, x)  angle = Atan(slope)  above = Greater(y, zero)  left = Less(x, zero)
            more = Add(angle, pi)  less = Sub(angle, pi)  turned = Where(above, more, less)
            phase = Where(left, turned, angle)
        }}""")


def test_a_spelled_out_atan2_gives_what_pytorch_does_on_the_real_axis():
    feeds = {"y": floats(0, 0, 0, 1, -1, 1), "x": floats(-1, 0, 1, -1, -1, 0)}
    phases = dnn.readNetFromONNX(spelled_out_atan2(3.1415927)).forward(feeds)
    assert_close(phases, np.pi * floats(1, 0, 0, 0.75, -0.75, 0.5))
    assert dnn.readNetFromONNX(spelled_out_atan2(3.0)).forward(feeds)[0] == -3  # it is something else
