"""The shapes that graphs come in, and the faults that they can have."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import cvdnn_onnx as dnn
from cvdnn_layers.base import create
from cvdnn_onnx.importer import import_graph, load_model
from cvdnn_onnx.optimize import optimize
from models import assert_close, graph_model, node_model, randn, run_onnxruntime

X = np.float32([-1, 2, 3])
IMPORTS = '"": {opset}, "my": 3'


def parse(body, functions=(), inputs="float[n] x", outputs="y", opset=18):
    imports = IMPORTS.format(opset=opset)
    text = f"<ir_version: 10, opset_import: [{imports}]> g ({inputs}) => ({outputs}) {{ {body} }}"
    return parser.parse_model(text + "".join(f' <domain: "my", opset_import: [{imports}]> {f}' for f in functions))


def run(model, feeds=X):
    return dnn.readNetFromONNX(model).forward(feeds).tolist()


def imported(model, **options):
    return import_graph(load_model(model), **options)


def test_nodes_may_come_in_any_order_and_number():
    names = ["x", *map(str, range(5000)), "y"]
    nodes = [helper.make_node("Neg", [a], [b]) for a, b in zip(names, names[1:])]
    graph = imported(graph_model(nodes[::-1], {"x": X}))
    assert [node.outputs[0] for node in graph.nodes] == names[1:]


def test_every_node_gets_a_name_of_its_own():
    model = parse("a = Neg(x) [same] b = Neg(a) [same] c = Neg(b) [Neg_0] d = Neg(c) [same_1] y = Neg(d)")
    assert [node.name for node in imported(model).nodes] == ["Neg_0_1", "same", "same_2", "Neg_0", "same_1"]


@pytest.mark.parametrize(
    "attribute, expected",
    [
        ("value = int32[2] {1, 2}", np.int32([1, 2])),
        ("value_float = 1.5", np.float32(1.5)),
        ("value_floats = [1.5, 2.5]", np.float32([1.5, 2.5])),
        ("value_int = 3", np.int64(3)),
        ("value_ints = [3, 4]", np.int64([3, 4])),
    ],
)
def test_constant_nodes_become_constants(attribute, expected):
    graph = imported(parse(f"y = Constant <{attribute}> ()"))
    assert not graph.nodes
    np.testing.assert_array_equal(graph.constants["y"], expected, strict=True)


def sparse(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    as_node, as_initializer = parse("y = Mul(x, w)"), parse("y = Mul(x, w)")
    as_node.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse(indices)))
    as_initializer.graph.sparse_initializer.append(sparse(indices))
    assert run(as_node) == run(as_initializer) == [[0, 10, 0], [0, 0, 21]]


def test_a_sparse_index_outside_the_tensor_is_refused():
    model = parse("y = Mul(x, w)")
    model.graph.sparse_initializer.append(sparse([1, 6]))
    with pytest.raises(dnn.error, match="indices of the sparse tensor 'w'"):
        imported(model)


def test_ir_3_lists_its_weights_as_inputs():
    model = graph_model([helper.make_node("Add", ["x", "w"], ["y"])], {"w": X, "x": X}, {"w": X}, opset=7)
    model.ir_version = 3
    assert run(model) == [-2, 4, 6]


def test_an_initializer_that_is_listed_as_an_input_can_be_fed():
    branches = "then_branch = t () => (r) { r = Mul(a, w) }, else_branch = e () => (r) { r = Neg(a) }"
    inputs = "float[n] x, bool c, float[1] w = {10}, float b = {1}"
    model = parse(f"k = Abs(w) a = Sum(x, k, b) y = If(c) <{branches}>", inputs=inputs)
    net, feeds = pickle.loads(pickle.dumps(dnn.readNetFromONNX(model))), {"x": X, "c": True}
    assert net.forward(feeds | {"w": [1, 2, 3]}).tolist() == [1, 10, 21]
    assert net.forward(feeds | {"w": [2], "b": 0, "c": False}).tolist() == [-1, -4, -5]
    assert net.forward(feeds).tolist() == [100, 130, 140]
    with pytest.raises(dnn.error, match="input 'c' is not set"):
        net.forward({"x": X, "b": 0})
    for name, blob in (feeds | {"b": -10}).items():
        net.setInput(blob, name)
    assert net.forward().tolist() == [-10, 20, 30]


def test_stale_value_info_is_ignored():
    model = parse("a = Neg(x) y = Relu(a)")
    model.graph.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.INT8, [7, 7]))
    assert run(model) == [1, 0, 0]


def test_trailing_omissions_are_trimmed():
    [node] = imported(graph_model([helper.make_node("Dropout", ["x", "", ""], ["y", ""])], {"x": X})).nodes
    assert (node.inputs, node.outputs) == (("x",), ("y",))


def test_an_omitted_part_of_a_split_still_counts():
    assert run(graph_model([helper.make_node("Split", ["x"], ["y", "", ""])], {"x": X})) == [-1]


@pytest.mark.parametrize(
    "body, message",
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("[sum] y = Add(x, ghost)", r"node 'sum' \(Add\): nothing makes its input 'ghost'"),
        ("a = Neg(x)", "nothing makes the output 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is made twice"),
        ("x = Neg(x) y = Abs(x)", "'x' is made twice"),
        ("y = my.Relu(x)", r"unsupported op \(domain my, opset 3\), which is not the standard Relu"),
        ("y = Convolution(x, x)", "unsupported op"),
        ("y = Relu <slope = 1.0> (x)", "unknown attribute 'slope'"),
        ("i = Shape(x) y = ReduceMean <axes = [0]> (x, i)", "unknown attribute 'axes': version 18"),
        ("y = Concat(x, x)", "required attribute 'axis'"),
        ("y = Reshape(x)", "needs a shape"),
        ('y = Elu <alpha = "one"> (x)', "'alpha' has the type STRING, but must be FLOAT"),
        ("y = Cast(x)", "required attribute 'to'"),
        ("y = Add(x)", "it has 1 inputs, but version 14 of Add takes 2"),
        ("y, z = Neg(x)", "it has 2 outputs"),
        ('y = Where("", x, x)', r"input 0 \(condition\) is omitted"),
        ("i = Shape(x) y = Sqrt(i)", r"input 0 \(X\) is int64"),
        ("i = Cast <to = 6> (x) y = Add(x, i)", "is int32, but must be float32"),
        ("y = Constant <value_int = 1, value_float = 1.0> ()", "exactly one value"),
    ],
)
def test_faults_are_refused_at_load(body, message):
    with pytest.raises(dnn.error, match=message):
        dnn.readNetFromONNX(parse(body))


UNSUPPORTED = '[first] a = my.Warp <mode = "fast", table = float[2] {1, 2}> (x) [second] b = my.Warp(a) y = Unheard(b)'


def test_all_unsupported_ops_are_reported_at_once():
    with pytest.raises(dnn.error) as refusal:
        imported(parse(UNSUPPORTED))
    assert str(refusal.value).splitlines() == [
        "Unheard (node 'Unheard_2'): unsupported op (domain ai.onnx, opset 18)",
        "Warp (nodes 'first', 'second'): unsupported op (domain my, opset 3)",
    ]


def test_an_unsupported_op_stops_only_the_outputs_that_need_it():
    net = dnn.readNetFromONNX(parse("y = Neg(x) [odd] w = my.Warp(y) z = Abs(w) idle = my.Idle(x)", outputs="y, z"))
    for each in net, pickle.loads(pickle.dumps(net)):
        assert each.forward(X).tolist() == [1, -2, -3] and "Warp" in each.dump()
        for asked in "z", "odd", []:
            with pytest.raises(dnn.error, match=r"^Warp \(node 'odd'\): unsupported op \(domain my, opset 3\)$"):
                each.forward(X, asked)


def test_a_lenient_import_keeps_what_cannot_run():
    first = imported(parse(UNSUPPORTED), lenient=True).nodes[0]
    assert first.layer is None and "unsupported" in first.problem
    assert first.params == {"mode": "fast", "table": "<float32 tensor of shape (2,)>"}


def test_custom_layers_serve_any_domain():
    custom = {"Warp": lambda node: create("Elu", {"alpha": node.take("by")})}
    [node] = imported(parse("y = my.Warp <by = 2.0> (x)"), custom=custom).nodes
    assert node.params == {"alpha": 2.0}


def test_local_functions_are_inlined():
    functions = [
        "Leak <slope: float = 0.5> (a) => (b) { x = LeakyRelu <alpha: float = @slope> (a) b = Identity(x) }",
        "Twice <by> (a, cap) => (b) { t = my.Leak <slope: float = @by> (a) u = my.Leak(t) b = Clip(u, , cap) }",
    ]
    body = "a = my.Twice <by = 0.25> (x) cap = Constant <value_float = 2.5> () y = my.Twice(a, cap)"
    assert run(parse(body, functions)) == [-1 / 32, 2, 2.5]


def test_a_function_may_return_its_input():
    assert run(parse("y = my.Same(x)", ["Same (a) => (a) { b = Neg(a) }"])) == X.tolist()


def calls(depth, times):
    body = " ".join(f"t{i + 1} = my.F{{next}}(t{i})" for i in range(times))
    functions = [f"F{i} (t0) => (t{times}) {{ {body.format(next=i + 1)} }}" for i in range(depth)]
    return parse("y = my.F0(x)", [*functions, f"F{depth} (a) => (b) {{ b = Neg(a) }}"])


def test_functions_stay_within_limits():
    assert run(calls(depth=40, times=1)) == [1, -2, -3]
    for model, message in [
        (calls(depth=100, times=1), "nested over 64 deep"),
        (calls(depth=40, times=2), r"expand to [\d,]+ nodes"),
        (parse("y = my.F(x)", ["F (a) => (b) { b = my.G(a) }", "G (a) => (b) { b = my.F(a) }"]), "'F' is recursive"),
    ]:
        with pytest.raises(dnn.error, match=message):
            imported(model)


def test_an_op_that_onnx_defines_by_others_is_expanded():
    x = randn(2, 3, 4, 5)
    model = node_model("MeanVarianceNormalization", x)
    assert_close(dnn.readNetFromONNX(model).forward(x), run_onnxruntime(model, {"x": x})[0])


def test_a_definition_may_depend_on_the_type_and_rank_of_an_inner_tensor():
    feeds = {"x": randn(1, 2, 3, 4, dtype=np.float64), "cos": randn(1, 3, 2), "sin": randn(1, 3, 2, seed=1)}
    nodes = [
        helper.make_node("Cast", ["x"], ["a"], to=1),
        helper.make_node("RotaryEmbedding", ["a", "cos", "sin"], "y"),
    ]
    model = graph_model(nodes, feeds, opset=23)
    assert_close(dnn.readNetFromONNX(model).forward(feeds), run_onnxruntime(model, feeds)[0])


BRANCHES = """
    y, z = If(c) <
        then_branch = t () => (p, q) { p = Mul(a, two) q = If(d) <
            then_branch = tt () => (r) { r = Add(p, x) }, else_branch = te () => (r) { r = Identity(two) }> },
        else_branch = e () => (p, q) { p = Concat <axis = 0> (x, x) q = Identity(a) }>
    a = Neg(x)
    two = Constant <value_floats = [2.0]> ()
"""


def test_branches_read_from_around_them():
    model = parse(BRANCHES, inputs="float[n] x, bool c, bool d", outputs="y, z")
    net = dnn.readNetFromONNX(model)
    for c, d, expected in [(1, 1, [-2 * X, -X]), (1, 0, [-2 * X, [2]]), (0, 0, [[*X, *X], -X])]:
        results = net.forward({"x": X, "c": np.bool_(c), "d": np.bool_(d)}, ["y", "z"])
        assert [y.tolist() for y in results] == [list(y) for y in expected]


def test_a_branch_within_a_function():
    arms = "then_branch = t () => (x) { x = Neg(a) }, else_branch = e () => (x) { x = Abs(a) }"
    model = parse("y = my.F(x, c)", [f"F (a, k) => (b) {{ b = If(k) <{arms}> }}"], inputs="float[n] x, bool c")
    assert run(model, {"x": X, "c": np.False_}) == [1, 2, 3]


@pytest.mark.parametrize(
    "other, message",
    [("[inner] r = Unheard(x)", r"Unheard \(node 'inner'\): unsupported"), ("r = Shape(x)", "int64 in the other")],
)
def test_both_branches_are_checked_at_load(other, message):
    body = f"y = If(c) <then_branch = t () => (r) {{ r = Neg(x) }}, else_branch = e () => (r) {{ {other} }}>"
    with pytest.raises(dnn.error, match=message):
        imported(parse(body, inputs="float[n] x, bool c"))


def test_a_graph_pickles_and_holds_no_protobuf():
    data = pickle.dumps(dnn.readNetFromONNX(parse(BRANCHES, inputs="float[n] x, bool c, bool d", outputs="y, z")))
    assert b"Proto" not in data
    assert "If" in pickle.loads(data).getLayerTypes()


def test_shapes_may_depend_on_data():
    body = """zero = Constant <value_float = 0.0> () one = Constant <value_float = 1.0> ()
        top = ReduceMax <keepdims = 0> (x) steps = Range(zero, top, one) y = NonZero(steps)"""
    net = dnn.readNetFromONNX(parse(body))
    assert [net.forward(x).tolist() for x in (X, X + 2)] == [[[1, 2]], [[1, 2, 3, 4]]]


@pytest.mark.parametrize(
    "axis, ending, joined",
    [(1, "y = Div(e, s)", "Softmax"), (1, "l = Log(s) y = Sub(d, l)", "LogSoftmax"), (0, "y = Div(e, s)", "Div")],
)
def test_a_spelled_out_softmax_runs_as_one_layer(axis, ending, joined):
    body = f"m = ReduceMax <axes = [1]> (x) d = Sub(x, m) e = Exp(d) s = ReduceSum <axes = [{axis}]> (e) {ending}"
    model, x = parse(body, inputs="float[3, 3] x", outputs="float[3, 3] y", opset=11), randn(3, 3)
    assert optimize(imported(model), ["y"], True, {}).nodes[-1].type == joined
    assert_close(dnn.readNetFromONNX(model).forward(x), run_onnxruntime(model, {"x": x})[0])


def test_an_input_may_be_a_sequence():
    graph = imported(parse("y = ConcatFromSequence <axis = 0> (x)", inputs="seq(int32[n]) x"))
    assert graph.inputs["x"].dtype == object
    with pytest.raises(dnn.error, match="is sequence of int32, but Relu takes"):
        imported(parse("y = Relu(x)", inputs="seq(int32[n]) x"))
