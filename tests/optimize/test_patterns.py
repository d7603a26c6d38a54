"""The optimizer finds a formula however its operands are ordered, and says why it missed one."""

import logging
import re

import numpy as np
import pytest
from onnx import parser
from onnx.reference import ReferenceEvaluator

import cvdnn_onnx as dnn
from cvdnn_onnx.net.explaining import explain
from models import assert_close, graph_model, randn, run_onnxruntime

STORED = "<float epsilon = {0.01}, float one = {1}, float two = {2}, float four = {4}, int64[1] last = {-1}>"
CENTRED = "mean = ReduceMean(x, last) centred = Sub(x, mean)"
SQUARES = ["Pow(centred, two)", "Mul(centred, centred)"]
SHIFTS = ["Add(variance, epsilon)", "Add(epsilon, variance)"]
DIVISIONS = [
    "y = Div(centred, root)",
    "inverse = Reciprocal(root) y = Mul(inverse, centred)",
    "inverse = Div(one, root) y = Mul(centred, inverse)",
]


def parse(inputs, body, opset=18, outputs="y"):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {body}')


def layer_norm(square=SQUARES[0], shift=SHIFTS[0], division=DIVISIONS[0]):
    spread = f"square = {square} variance = ReduceMean(square, last) shifted = {shift} root = Sqrt(shifted)"
    return parse("float[5, 40] x", f"{STORED} {{ {CENTRED} {spread} {division} }}")


def checked(model, feeds, tolerance=1e-5):
    """How it ran, once its results have matched those of ONNX's reference."""
    net = dnn.readNetFromONNX(model)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    for y, truth in zip(net.forward(feeds, []), expected, strict=True):
        assert_close(y, truth, tolerance)
    return explain(net)


@pytest.mark.parametrize("division", DIVISIONS)
@pytest.mark.parametrize("square, shift", list(zip(SQUARES, SHIFTS)))
def test_a_layer_norm_is_found_in_any_spelling(square, shift, division):
    calls = checked(layer_norm(square, shift, division), {"x": randn(5, 40)}).calls
    assert {call.node.type for call in calls} == {"Standardize"}


@pytest.mark.parametrize(
    "changed, reason",
    [
        ({"shift": "Sub(variance, epsilon)"}, "'shifted' comes from Sub, and not from Add"),
        ({"square": "Pow(centred, four)"}, "'four' is 4.0, and not 2"),
        ({"square": "Mul(x, x)"}, "it reads 'x' where it should read 'centred' again"),
    ],
)
def test_a_near_miss_says_why(changed, reason, caplog):
    with caplog.at_level(logging.DEBUG, "cvdnn_onnx.optimize"):
        calls = checked(layer_norm(**changed), {"x": randn(5, 40)}).calls
    assert "Standardize" not in {call.node.type for call in calls}
    assert any(re.search(rf"\(Div\) is no standardization: {reason}", line) for line in caplog.messages)


def test_operands_that_do_not_commute_keep_their_places():
    model = layer_norm()
    model.graph.node[1].input.reverse()  # mean - x
    assert "Standardize" not in {call.node.type for call in checked(model, {"x": randn(5, 40)}).calls}


def test_a_comparison_is_found_from_either_side():
    numbers = "<float zero = {0}, float pi = {3.14159274}>"
    body = """ratio = Div(b, a) angle = Atan(ratio) up = Add(pi, angle) down = Sub(angle, pi)
        above = Less(zero, b) turned = Where(above, up, down) left = Greater(zero, a) y = Where(left, turned, angle)"""
    model = parse("float[50] a, float[50] b", f"{numbers} {{ {body} }}")
    calls = checked(model, {"a": randn(50), "b": randn(50, seed=1)}).calls
    assert [call.node.type for call in calls] == ["Atan2"]


QUERIES, KEYS = 70, 90
STACKS = {"q": randn(2, 4, QUERIES, 8), "k": randn(2, 4, KEYS, 8), "v": randn(2, 4, KEYS, 12)}
ROWS = {"q": randn(2, QUERIES, 32), "k": randn(2, KEYS, 16), "v": randn(2, KEYS, 24)}
SHOWN = randn(2, 1, QUERIES, KEYS) > 0
SHOWN[1, 0, 5] = False  # a query that sees no key
ATTENTION_FORMS = {
    "plain": ("", STACKS),
    "scaled": ("<scale = 0.3>", STACKS),
    "causal": ("<is_causal = 1>", STACKS),
    "capped": ("<softcap = 2.0>", STACKS),
    "with a bias": ("", STACKS | {"mask": randn(QUERIES, KEYS)}),
    "with a mask": ("", STACKS | {"mask": SHOWN | (np.arange(KEYS) == 0)}),
    "with grouped queries": ("", STACKS | {name: STACKS[name][:, :2].copy() for name in "kv"}),
    "with the heads side by side": ("<q_num_heads = 4, kv_num_heads = 2>", ROWS),
    "with a cache": ("", STACKS | {"mask": randn(QUERIES, 2 * KEYS), "keys": STACKS["k"], "values": STACKS["v"]}),
    "in float16": ("", {name: x.astype(np.float16) for name, x in STACKS.items()}),
}


def attention_op(attributes, feeds, opset=23):
    types = {"float32": "float", "float16": "float16", "bool": "bool"}
    inputs = ", ".join(f"{types[x.dtype.name]}[{', '.join('?' * x.ndim)}] {name}" for name, x in feeds.items())
    return parse(inputs, f"{{ y = Attention {attributes} ({', '.join(feeds)}) }}", opset)


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize("form", ATTENTION_FORMS)
def test_the_attention_op_is_fused(form, opset):
    attributes, feeds = ATTENTION_FORMS[form]
    tolerance = 4e-3 if form == "in float16" else 1e-5  # the reference rounds after each step
    calls = checked(attention_op(attributes, feeds, opset), feeds, tolerance).calls
    assert "attention" in {call.algorithm for call in calls}


def test_the_attention_op_holds_no_bias_unless_it_has_a_mask():
    assert checked(attention_op("", STACKS), STACKS).schedules[0].arena_bytes < 4 * QUERIES * KEYS


def test_the_attention_op_gives_the_same_for_hidden_rows_and_nan_whether_fused_or_not():
    feeds = STACKS | {"q": STACKS["q"].copy(), "mask": SHOWN}
    feeds["q"][0, 0, 3] = np.nan
    fused, plain = (dnn.readNetFromONNX(attention_op("", feeds)) for _ in range(2))
    plain.enableFusion(False)
    y = fused.forward(feeds)
    assert np.isnan(y[0, 0, 3]).all()
    assert_close(y, plain.forward(feeds))


@pytest.mark.parametrize("scaling", ["Mul(q, two)", "Mul(two, q)", "Div(q, two)", "Div(two, q)"])
@pytest.mark.parametrize("values", [(2, 4, KEYS, 12), (1, 2, 4, KEYS, 12), (3, 1, 1, KEYS, 12)], ids=str)
def test_spelled_out_attention(scaling, values):
    body = f"a = {scaling} b = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(a, b) p = Softmax(s) y = MatMul(p, v)"
    feeds = STACKS | {"q": STACKS["q"] + 5, "v": randn(*values)}
    calls = checked(parse("float[] q, float[] k, float[] v", f"{STORED} {{ {body} }}"), feeds, 1e-4).calls
    if len(values) == 4:
        before = ["elementwise"] if scaling == "Div(two, q)" else []
        assert [call.algorithm for call in calls] == [*before, "attention"]


TOKENS = {name: randn(2, QUERIES, 32, seed=seed) for seed, name in enumerate("qkv")}
LENGTHS = np.int32([QUERIES, QUERIES - 9])
MICROSOFT_FORMS = {
    "Attention <num_heads = 4, unidirectional = 1> (q, w, b, lengths)": {
        "q": TOKENS["q"],
        "w": randn(32, 96) / 6,
        "b": randn(96),
        "lengths": LENGTHS,
    },
    "MultiHeadAttention <num_heads = 4> (q, k, v)": TOKENS,
    'MultiHeadAttention <num_heads = 4, scale = 0.2> (q, k, v, "", mask, bias)': TOKENS
    | {"mask": np.int32(np.arange(QUERIES) < LENGTHS[:, None]), "bias": randn(1, 4, QUERIES, QUERIES)},
    'GroupQueryAttention <num_heads = 4, kv_num_heads = 2, softcap = 3.0> (q, k, v, "", "", last, total)': {
        "q": TOKENS["q"],
        "k": randn(2, QUERIES, 16),
        "v": randn(2, QUERIES, 16, seed=1),
        "last": np.int32([QUERIES - 1] * 2),
        "total": np.array(QUERIES, np.int32),
    },
}


@pytest.mark.parametrize("node", MICROSOFT_FORMS)
def test_onnxruntimes_attention_ops_are_fused(node):
    feeds = MICROSOFT_FORMS[node]
    results = "y, keys, values" if node.startswith("Group") else "y"
    model = graph_model([parser.parse_node(f"{results} = com.microsoft.{node}")], feeds)
    model.opset_import.add(domain="com.microsoft", version=1)
    net = dnn.readNetFromONNX(model)
    assert_close(net.forward(feeds), run_onnxruntime(model, feeds)[0], 1e-4)
    assert "attention" in {call.algorithm for call in explain(net).calls}
