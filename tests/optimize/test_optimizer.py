"""Graph rewrites and memory planning change the speed, and never the result."""

import gc
import weakref

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers.lowering import Declined
from cvdnn_onnx.net.explaining import explain
from cvdnn_onnx.runtime import plans
from models import assert_close, graph_model, node_model, randn, run_onnxruntime

CHANNELS = 4
STORED = {
    "w": randn(CHANNELS, CHANNELS, 3, 3) / 6,
    "grouped": randn(CHANNELS, CHANNELS // 2, 3, 3) / 4,
    "depthwise": randn(CHANNELS, 1, 3, 3) / 3,
    "halving": randn(CHANNELS, 2 * CHANNELS, 1, 1) / 3,
    "shift": randn(CHANNELS),
    "gain": abs(randn(CHANNELS, seed=1)) + 0.5,
    "column": randn(CHANNELS, 1, 1),
    "double": np.float32([1, 1, 2, 2]),
    "half": np.float32([1, 1, 0.5, 0.5]),
    "two": np.float32(2),
    "small": np.float32(0.1),
    "zero": np.array([0]),
    "one": np.array([1]),
    "last": np.array([CHANNELS]),
    "border": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
}
SAME = {"pads": [1, 1, 1, 1]}

# Each block keeps the shape. It reads the earlier tensors "a" and "b", and its own results by number.
BLOCKS = {
    "convolution": [("Conv", "a w shift", SAME)],
    "depthwise": [("Conv", "a depthwise", SAME | {"group": CHANNELS})],
    "grouped deconvolution": [("ConvTranspose", "a grouped", SAME | {"group": 2})],
    "padded convolution": [("Pad", "a border", {}), ("Conv", "0 w", {})],
    "mirrored convolution": [("Pad", "a border", {"mode": "reflect"}), ("Conv", "0 w", {})],
    "batch norm": [("BatchNormalization", "a gain shift shift gain", {})],
    "instance norm": [("InstanceNormalization", "a gain shift", {"epsilon": 0.1})],
    "relu": [("Relu", "a", {})],
    "prelu": [("PRelu", "a column", {})],
    "residual": [("Add", "a b", {})],
    "scalar": [("Mul", "a small", {}), ("Add", "0 two", {})],
    "gelu": [("Div", "a two", {}), ("Erf", "0", {}), ("Add", "1 two", {}), ("Mul", "a 2", {})],
    "gate": [("GlobalAveragePool", "a", {}), ("Conv", "0 w", SAME), ("Sigmoid", "1", {}), ("Mul", "b 2", {})],
    "concat": [("Concat", "a b", {"axis": 1}), ("Conv", "0 halving", {})],
    "channels last": [
        ("Transpose", "a", {"perm": [0, 2, 3, 1]}),
        ("Mul", "0 two", {}),
        ("Transpose", "1", {"perm": [0, 3, 1, 2]}),
    ],
    "up and down": [("Resize", "a - double", {}), ("Tanh", "0", {}), ("Resize", "1 - half", {}), ("Add", "2 b", {})],
    "identity": [("Identity", "a", {})],
    "slices": [("Slice", "a one last one", {}), ("Slice", "b zero one one", {}), ("Concat", "0 1", {"axis": 1})],
    "pool": [("MaxPool", "a", SAME | {"kernel_shape": [3, 3]})],
    "layer norm": [
        ("ReduceMean", "a", {"axes": [1]}),
        ("Sub", "a 0", {}),
        ("Pow", "1 two", {}),
        ("ReduceMean", "2", {"axes": [1]}),
        ("Add", "3 small", {}),
        ("Sqrt", "4", {}),
        ("Div", "1 5", {}),
    ],
}


def build(x, blocks, outputs=None):
    """`blocks` holds each block's name, and how many blocks back its "a" and its "b" come from."""
    nodes, results = [], ["x"]
    for index, (name, *back) in enumerate(blocks):
        names = {role: results[max(len(results) - 1 - steps, 0)] for role, steps in zip("ab", back)} | {"-": ""}
        for step, (op, operands, attributes) in enumerate(BLOCKS[name]):
            made = names[str(step)] = f"t{index}_{step}"
            nodes.append(helper.make_node(op, [names.get(n, n) for n in operands.split()], [made], made, **attributes))
        results.append(made)
    return graph_model(nodes, {"x": x}, STORED, outputs or results[-1:])


def calls(net):
    return [(timing.algorithm, [node.type for node in timing.node.members()]) for timing in explain(net).calls]


back = st.sampled_from([0, 0, 0, 1, 2])
graphs = st.lists(st.tuples(st.sampled_from(sorted(BLOCKS)), back, st.integers(0, 3)), min_size=2, max_size=7)


@settings(max_examples=60)
@given(graphs, st.integers(1, 2), st.data())
def test_random_graphs_give_the_same_fused_or_not(blocks, batch, data):
    x = randn(batch, CHANNELS, 7, 19)
    model = build(x, blocks)
    last = model.graph.output[0].name
    inner = data.draw(st.sampled_from([node.output[0] for node in model.graph.node]))
    truth = run_onnxruntime(build(x, blocks, list(dict.fromkeys([last, inner]))), {"x": x})
    fused, plain = dnn.readNetFromONNX(model), dnn.readNetFromONNX(model)
    plain.enableFusion(False)
    assert_close(fused.forward(x), plain.forward(x), 1e-4)
    for y, expected in zip(fused.forward(x, [last, inner]), (truth[0], truth[-1])):
        assert_close(y, expected, 1e-4)


def test_a_pad_a_norm_an_activation_and_a_residual_join_the_convolution():
    x = randn(1, CHANNELS, 7, 19)
    net = dnn.readNetFromONNX(
        build(x, [("padded convolution", 0, 0), ("batch norm", 0, 0), ("relu", 0, 0), ("residual", 0, 3)])
    )
    net.forward(x)
    assert [types for _, types in calls(net)] == [["Pad", "Convolution", "BatchNormalization", "Relu", "Add"]]
    net.enableFusion(False)
    net.forward(x)
    assert len(calls(net)) == 5


def test_a_spelled_out_layer_norm_takes_two_passes():
    x = randn(1, CHANNELS, 7, 19)
    net = dnn.readNetFromONNX(build(x, [("layer norm", 0, 0), ("gelu", 0, 0)]))
    net.forward(x)
    assert [algorithm for algorithm, _ in calls(net)] == ["moments, then elementwise"] * 2


def test_transposes_that_undo_each_other_are_dropped():
    x = randn(1, CHANNELS, 7, 19)
    net = dnn.readNetFromONNX(build(x, [("convolution", 0, 0), ("channels last", 0, 0)]))
    net.forward(x)
    assert [types for _, types in calls(net)] == [["Convolution", "Transpose", "Mul", "Transpose"]]


def test_producers_write_straight_into_a_concat():
    x = randn(1, CHANNELS, 7, 19)
    net = dnn.readNetFromONNX(build(x, [("pool", 0, 0), ("convolution", 1, 0), ("concat", 0, 1)]))
    net.forward(x)
    assert [types for _, types in calls(net)] == [["MaxPool"], ["Convolution"], ["Convolution"]]


@pytest.mark.parametrize("source", ["x", "r", "s"], ids=["an input", "a result", "stored"])
def test_a_split_of_channels_copies_no_piece(source):
    text = f"r = Abs(x) h = Shape(x) s = Reshape(w, h) a, b = Split<axis=1>({source}) c, d = Split<axis=1>(b)"
    nodes = onnx.parser.parse_graph(f"g () => () {{ {text} e = Mul(c, d) y = Add(a, e) }}").node
    x, w = randn(1, 4, 70, 19), randn(4 * 70 * 19, seed=1)
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": x}, {"w": w}))
    whole = {"x": x, "r": abs(x), "s": w.reshape(x.shape)}[source]
    assert_close(net.forward(x), whole[:, :2] + whole[:, 2:3] * whole[:, 3:])
    # Stored bytes lie outside the call's memory, so they are copied there once, whole. The pieces still lie within.
    assert [types for _, types in calls(net)].count(["Split"]) == (1 if source == "s" else 0)


@pytest.mark.parametrize("op, function", [("Equal", np.equal), ("Less", np.less), ("GreaterOrEqual", np.greater_equal)])
@pytest.mark.parametrize("bound", [-3, 2**24 - 1, 2**24])
def test_whole_numbers_are_compared_exactly(op, function, bound):
    x = np.array([-(2**63), -4, -3, 0, 2**24 - 2, 2**24 - 1, 2**24, 2**24 + 1, 2**63 - 1])
    net = dnn.readNetFromONNX(node_model(op, x, np.array(bound)))
    assert net.forward(x).tolist() == function(x, bound).tolist()
    assert calls(net)[0][0] == "elementwise"


def test_a_long_chain_reuses_two_buffers():
    x = randn(1, CHANNELS, 8, 16)
    net = dnn.readNetFromONNX(build(x, [("convolution", 0, 0)] * 20))
    net.forward(x)
    assert explain(net).schedules[0].arena_bytes == 2 * x.nbytes


def test_a_fused_node_is_refused_under_its_own_name():
    x = randn(1, CHANNELS, 7, 19)
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"], "conv"), helper.make_node("Add", ["c", "x"], ["y"], "skip")]
    with pytest.raises(dnn.error, match="'skip'.*broadcast"):
        dnn.readNetFromONNX(graph_model(nodes, {"x": x}, STORED)).forward(x)


def test_a_rewritten_node_and_a_plain_one_like_it_are_decided_apart(monkeypatch):
    def decline(*_):
        raise Declined("it has no kernel")

    monkeypatch.setattr("cvdnn_layers.cpu.backend.CpuBackend.lower", decline)
    x = randn(3, 4)  # the CastLike becomes a Cast, and then falls back on its parts
    nodes = [helper.make_node("CastLike", ["x", "like"], ["a"]), helper.make_node("Cast", ["x"], ["y"], to=7)]
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": x}, {"like": np.int64(0)}, ["a", "y"]))
    np.testing.assert_array_equal(net.forward(x, ["a", "y"]), [x.astype(np.int64)] * 2)
    assert [call.node.type for call in explain(net).calls] == ["CastLike", "Cast"]


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    "op, shape, attributes",
    [
        ("Conv", (8, 8, 3, 3), {"pads": [1] * 4}),
        ("ConvTranspose", (8, 8, 3, 3), {"pads": [1] * 4}),
        ("Gemm", (16, 16), {"transB": 1}),
    ],
)
def test_an_epilogue_reads_the_weights_as_they_were_before_packing(op, shape, attributes, stored):
    nodes = [helper.make_node(op, ["x", "w"], ["a"], **attributes), helper.make_node("Add", ["a", "w"], ["y"])]
    weights = {"w": np.random.default_rng(1).standard_normal(shape, np.float32)}
    feeds = {"x": randn(*shape)} | ({} if stored else weights)
    model = graph_model(nodes, feeds, weights if stored else {})
    assert_close(dnn.readNetFromONNX(model).forward(feeds), run_onnxruntime(model, feeds)[0], 1e-4)


def test_a_dropped_net_frees_its_weights_without_the_garbage_collector():
    x = randn(1, CHANNELS, 7, 19)
    model = build(x, [(name, 0, 1) for name in BLOCKS])
    dnn.readNetFromONNX(model).forward(x)  # the compiler makes cycles of its own
    gc.disable()
    try:
        net = dnn.readNetFromONNX(model)
        net.forward(x)
        [schedule] = explain(net).schedules
        holders = [*schedule.packings, *[buffer for call in schedule.calls for buffer in call.buffers]]
        stored = [holder.array for holder in holders if holder.array is not None]
        weights = [weakref.ref(array) for array in stored if array.size > 8]
        del net, schedule, holders, stored
        assert weights and all(array() is None for array in weights)
    finally:
        gc.enable()


def test_a_packing_goes_with_its_last_plan_and_is_made_again(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 1)
    tiny, large = randn(1, CHANNELS, 1, 1), randn(1, CHANNELS, 7, 19)  # one pixel needs only the middle tap
    model = build(large, [("convolution", 0, 0)])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    net = dnn.readNetFromONNX(model)
    expected = net.forward(tiny)
    [packed] = [weakref.ref(packing.array) for packing in explain(net).schedules[0].packings]
    net.forward(large)
    assert packed() is None
    np.testing.assert_array_equal(net.forward(tiny), expected)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_number_of_threads_does_not_change_a_bit(threads, count):
    x = randn(2, CHANNELS, 150, 211)
    net = dnn.readNetFromONNX(build(x, [(name, 0, 1) for name in BLOCKS]))
    threads(1)
    alone = net.forward(x)
    first = explain(net).schedules
    threads(count)
    for _ in range(5):
        np.testing.assert_array_equal(net.forward(x), alone)
    assert explain(net).schedules[0] is not first[0]


def test_a_plan_follows_the_number_of_threads(threads):
    x = randn(1, CHANNELS, 16, 24)
    net, tasks = dnn.readNetFromONNX(build(x, [("convolution", 0, 0)])), []
    for count in 1, 4, 1:
        threads(count)
        np.testing.assert_array_equal(net.forward(x), net.forward(x))
        tasks.append(explain(net).schedules[0].steps[0].kernel.tasks)
    assert tasks[0] == tasks[2] < tasks[1]


def test_an_activation_joins_the_pooling_before_it():
    x = randn(1, CHANNELS, 7, 19)
    net = dnn.readNetFromONNX(build(x, [("pool", 0, 0), ("relu", 0, 0)]))
    net.forward(x)
    assert calls(net) == [("sliding window", ["MaxPool", "Relu"])]


def test_a_batch_norm_with_an_infinite_scale_is_left_as_it_is():
    x, stored = randn(1, CHANNELS, 2, 2), STORED | {"infinite": np.full(CHANNELS, np.inf, np.float32)}
    node = helper.make_node("BatchNormalization", ["x", "infinite", "shift", "shift", "gain"], ["y"])
    assert np.isinf(dnn.readNetFromONNX(graph_model([node], {"x": x}, stored)).forward(x)).all()


def test_a_tensor_whose_shape_alone_is_read_is_not_computed():
    nodes = [("Exp", ["x"], ["e"]), ("Shape", ["e"], ["shape"]), ("Expand", ["one", "shape"], ["y"])]
    net = dnn.readNetFromONNX(
        graph_model([helper.make_node(*node) for node in nodes], {"x": randn(9)}, {"one": randn(1)})
    )
    assert net.forward(randn(5000)).shape == (5000,) and [types for _, types in calls(net)] == [["Expand"]]
