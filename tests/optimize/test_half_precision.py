"""float16 and bfloat16 files compute as their float32 twins do."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import cvdnn_onnx as dnn
from cvdnn_onnx.importer import import_graph, load_model
from cvdnn_onnx.optimize import optimize
from models import randn

HALVES = [np.float16, ml_dtypes.bfloat16]
CONVOLUTION = "a = Conv <pads = [1, 1, 1, 1]> (v, w) b = Add(a, v) r = Relu(b)"
BODIES = {
    "plain": f"v = Neg(x) {CONVOLUTION} y = Tanh(r)",
    "upcast": f"u = Cast <to = 1> (x) t = Tanh(u) v = Cast <to = CODE> (t) {CONVOLUTION} y = Mul(r, r)",
    "filled": f"s = Shape(x) k = ConstantOfShape <value = TYPE[1] {{0}}> (s) v = Add(x, k) {CONVOLUTION} y = Neg(r)",
    "mel": "n = Constant <value_int = 8> () l = Constant <value_int = 14> () r = Constant <value_int = 8000> () "
    "a = Constant <value_float = 0.0> () b = Constant <value_float = 4000.0> () "
    "m = MelWeightMatrix <output_datatype = CODE> (n, l, r, a, b) y = MatMul(x, m)",
    "loop": f'n = Constant <value_int = 3> () y = Loop(n, "", x) <body = b (i, c, v) => (c, r) {{ {CONVOLUTION} }}>',
    "branch": "c = Constant <value = bool {1}> () v = Tanh(x) "
    f"y = If(c) <then_branch = t () => (r) {{ {CONVOLUTION} }}, else_branch = e () => (q) {{ q = Neg(v) }}>",
}


def model_of(body, dtype, stored_as=None):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = f'<ir_version: 10, opset_import: ["": 22]> g (TYPE[1,4,8,8] x) => (y) {{ {body} }}'
    model = parser.parse_model(text.replace("TYPE", np.dtype(dtype).name.removesuffix("32")).replace("CODE", str(code)))
    weights = randn(4, 4, 3, 3, dtype=stored_as or dtype).astype(dtype)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", BODIES)
def test_the_result_is_the_twins_rounded_once(name, dtype):
    x, net = randn(1, 4, 8, 8, dtype=dtype), dnn.readNetFromONNX(model_of(BODIES[name], dtype))
    twin = dnn.readNetFromONNX(model_of(BODIES[name], np.float32, dtype)).forward(x.astype(np.float32))
    for each in net, pickle.loads(pickle.dumps(net)):
        np.testing.assert_array_equal(each.forward(x), twin.astype(dtype), strict=True)


def test_it_fuses_as_the_twin_does_and_shows_itself_as_it_is():
    def groups(dtype):
        graph = optimize(import_graph(load_model(model_of(BODIES["plain"], dtype))), ["y"], True, {})
        found = [[member.type for member in node.members() if member.type != "Cast"] for node in graph.nodes]
        return [group for group in found if group]

    assert groups(np.float16) == groups(np.float32) == [["Neg"], ["Convolution", "Add", "Relu", "Tanh"]]
    net = dnn.readNetFromONNX(model_of(BODIES["plain"], np.float16))
    assert [y.dtype for y in net.forward(randn(1, 4, 8, 8), ["x", "w", "b", "y"])] == [np.float16] * 4
    assert "float32" not in net.dump() and net.getParam("a").dtype == np.float16


def test_an_inner_value_may_exceed_float16():
    net = dnn.readNetFromONNX(model_of("s = Mul(x, x) y = Sqrt(s)", np.float16))
    assert (net.forward(np.full((1, 4, 8, 8), 800)) == 800).all()


def test_a_cast_there_and_back_still_rounds():
    x = randn(1, 4, 8, 8)
    net = dnn.readNetFromONNX(model_of("h = Cast <to = 10> (x) y = Cast <to = 1> (h)", np.float32))
    np.testing.assert_array_equal(net.forward(x), x.astype(np.float16).astype(np.float32), strict=True)


def test_a_users_layer_and_a_sequence_hold_the_declared_type():
    seen = []

    class Spy:
        def __init__(self, params, blobs):
            pass

        def forward(self, inputs):
            seen.append(inputs[0].dtype)
            return inputs

    body = (
        "a = Neg(x) s = SequenceConstruct(a) b = ConcatFromSequence <axis = 0> (s) c = Abs(b) d = Spy(c) y = Add(d, a)"
    )
    dnn.registerLayer("Spy", Spy)
    net = dnn.readNetFromONNX(model_of(body, np.float16))
    dnn.unregisterLayer("Spy")
    y, [held] = net.forward(x := randn(1, 4, 8, 8, dtype=np.float16), ["y", "s"])
    np.testing.assert_array_equal(y, abs(x) - x, strict=True)
    assert seen == [held.dtype] == [np.float16]
