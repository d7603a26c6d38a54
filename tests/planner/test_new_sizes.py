"""A Net that replays its planning for a new size gives what a fresh Net gives."""

import random

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers.symbolic import Unrecordable, opaque
from cvdnn_onnx.net.explaining import explain
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.replay import Replayer, _Recordings
from fuzz.seeds import Seed
from models import assert_close, graph_model, randn, run_onnxruntime


def outcome(net, feeds, outputs):
    dnn.setRNGSeed(0)
    try:
        return net.forward(feeds, outputs)
    except dnn.error as refusal:
        return str(refusal)


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_random_models_at_random_sizes(first, replays):
    for number in range(first, first + 10):
        check_at_random_sizes(number)
    assert replays


def check_at_random_sizes(number):
    seed = Seed(random.Random(number))
    model, feeds = seed.grow()
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    net, outputs, shape = dnn.readNetFromONNX(model), [y.name for y in model.graph.output], feeds["x"].shape
    for _ in range(8):
        sizes = [
            size if axis == 1 else seed.pick([size, *seed.ints(1, 2 * size + 3, 2)]) for axis, size in enumerate(shape)
        ]
        feeds["x"] = seed.floats(*sizes)
        np.testing.assert_equal(outcome(net, feeds, outputs), outcome(dnn.readNetFromONNX(model), feeds, outputs))


def sizeless(nodes, stored, inputs="x"):
    """Each node is its op, its operands, its result, and optionally its attributes."""
    made = [helper.make_node(op, x.split(), [y], **dict(*more)) for op, x, y, *more in nodes]
    model = graph_model(made, dict.fromkeys(inputs.split(), randn(1)), stored)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


@pytest.fixture
def replays(monkeypatch):
    """The results of the recordings that met their conditions for a later size."""
    found, replay = [], _Recordings.replay

    def counting(self, inputs):
        if result := replay(self, inputs):
            found.append(result)
        return result

    monkeypatch.setattr(_Recordings, "replay", counting)
    return found


def attention():
    """Relative attention as exporters write it, with a good deal of shape arithmetic."""
    stored = {
        "w": randn(8, 8, 3),
        "up": randn(8, 4, 4),
        "zeros": np.zeros(5, np.int64),
        **{name: np.array([value]) for name, value in {"0": 0, "1": 1, "2": 2, "-1": -1}.items()},
    }
    nodes = [
        ("Conv", "x w", "c", {"pads": [1, 1]}),
        ("Transpose", "c", "t", {"perm": [0, 2, 1]}),
        ("MatMul", "t c", "scores", {}),
        ("Shape", "scores", "shape", {}),
        ("Gather", "shape 2", "length", {}),
        ("Sub", "length 1", "less", {}),
        ("Concat", "zeros less", "pads", {"axis": 0}),
        ("Pad", "scores pads", "padded", {}),
        ("Concat", "1 -1 length", "turned", {"axis": 0}),
        ("Reshape", "padded turned", "shifted", {}),
        ("Slice", "shifted 0 length 1", "cut", {}),
        ("Softmax", "cut", "shares", {}),
        ("MatMul", "c shares", "mixed", {}),
        ("Concat", "mixed c", "both", {"axis": 0}),
        ("ConvTranspose", "both up", "y", {"strides": [2], "auto_pad": "SAME_UPPER"}),
    ]
    return sizeless(nodes, stored)


def test_attention_at_every_length(replays):
    model = attention()
    net = dnn.readNetFromONNX(model)
    for length in np.random.default_rng(0).permutation(70) + 1:
        x = randn(1, 8, length) / 4
        assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0], 1e-4)
    assert len(replays) > 20


def cosine_attention():
    """The fused node is declined at 1 query, and refuses its operands at 4, where the norm is not one number."""
    nodes = [
        *[("ReduceSumSquare", "q", "squares", {"axes": [-1]}), ("Sqrt", "squares", "norm"), ("Div", "q norm", "unit")],
        *[("MatMul", "unit k", "scores"), ("Softmax", "scores", "shares"), ("MatMul", "shares k", "mixed")],
        *[("Relu", "k", "positive"), ("Concat", "mixed positive", "y", {"axis": 1})],
    ]
    return sizeless(nodes, {}, "q k")


@pytest.mark.parametrize("lengths", [(4, 1), (1, 4), (4, 0, 1, 5, 1)], ids=str)
def test_a_fused_node_may_run_its_parts_for_another_reason_at_each_size(lengths):
    model = cosine_attention()
    net = dnn.readNetFromONNX(model)
    for length in lengths:
        feeds = {"q": randn(1, length, 16), "k": randn(1, 16, 16)}
        np.testing.assert_array_equal(net.forward(feeds), dnn.readNetFromONNX(model).forward(feeds), strict=True)


@pytest.mark.parametrize("field", ["outputs", "sizes", "steps"])
def test_a_template_is_not_used_for_decisions_that_it_does_not_fit(field, monkeypatch):
    net = dnn.readNetFromONNX(sizeless([("Softmax", "x", "a"), ("Transpose", "a", "b"), ("Exp", "b", "y")], {}))
    net.forward(randn(3, 5))
    [first] = explain(net).schedules
    work_out = Decider._work_out

    def with_one_too_many(self, planned, keys, options):
        decision = work_out(self, planned, keys, options)
        if planned.node.type != "Softmax":
            return decision
        listed = getattr(decision, field)
        return decision._replace(**{field: (*listed, listed[-1])})

    monkeypatch.setattr(Decider, "_work_out", with_one_too_many)
    x = randn(4, 7)
    assert_close(net.forward(x), np.exp(np.exp(x) / np.exp(x).sum(1, keepdims=True)).T)
    assert explain(net).schedules[0].calls is not first.calls


def test_a_ramp_made_from_the_length_follows_it(replays):
    nodes = [
        ("Shape", "x", "shape"),
        ("Gather", "shape 0", "length"),
        ("Range", "0 length 1", "positions"),
        ("Cast", "positions", "ramp", {"to": 1}),
        ("Unsqueeze", "ramp last", "column"),
        ("Add", "x column", "y"),
    ]
    net = dnn.readNetFromONNX(sizeless(nodes, {"0": np.array(0), "1": np.array(1), "last": np.array([1])}))
    for length in 40, 50, 30, 3, 60, 1, 2000, 45:
        x = randn(length, 4)
        assert_close(net.forward(x), x + np.arange(length, dtype=np.float32)[:, None])
    assert replays


def test_a_mask_of_a_growing_length_is_soon_replayed(monkeypatch):
    """Each of the first lengths takes a path of its own, since a short Range is held as a list of sizes."""
    nodes = [
        *[("Shape", "x", "shape"), ("Gather", "shape 0", "length"), ("Range", "0 length 1", "positions")],
        *[("Greater", "positions 1", "later"), ("Where", "later x never", "masked"), ("Softmax", "masked", "y")],
    ]
    net = dnn.readNetFromONNX(sizeless(nodes, {"0": np.array(0), "1": np.array(1), "never": np.float32(-np.inf)}))
    for length in range(3, 40):
        net.forward(randn(length))
    monkeypatch.setattr(Replayer, "run", lambda *_: pytest.fail("it is planned afresh"))
    for length in range(40, 60):
        y = net.forward(randn(length))
        assert not y[:2].any() and np.isclose(y.sum(), 1)


def test_no_layer_is_decided_afresh_for_a_similar_size(monkeypatch):
    net = dnn.readNetFromONNX(attention())
    for length in 101, 103:
        net.forward(randn(1, 8, length))
    monkeypatch.setattr(Decider, "_work_out", lambda _, planned, *rest: pytest.fail(planned.node.label))
    assert net.forward(randn(1, 8, 105)).shape == (2, 4, 210)


@pytest.mark.parametrize(
    "node",
    [
        ("Resize", "x roi scales", "y", {"mode": "nearest"}),
        ("Resize", "x roi scales", "y", {"mode": "cubic", "coordinate_transformation_mode": "align_corners"}),
        ("Pad", "x pads", "y", {"mode": "reflect"}),
        ("Pad", "x pads", "y", {}),
        ("AveragePool", "x", "y", {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("DepthToSpace", "x", "y", {"blocksize": 2}),
        ("ReduceMin", "x", "y", {"axes": [2, 3]}),
    ],
    ids=str,
)
def test_a_native_layer_is_recorded_whole(node, monkeypatch, fallbacks):
    stored = {"roi": np.float32([]), "scales": np.float32([1, 1, 1.5, 2]), "pads": np.array([0, 0, 1, 2] * 2)}
    net = dnn.readNetFromONNX(model := sizeless([node], stored))
    for size in 100, 104:
        net.forward(randn(1, 4, size, size + 20))
    monkeypatch.setattr(Decider, "_work_out", lambda _, planned, *rest: pytest.fail(planned.node.label))
    x = randn(1, 4, 108, 130)
    assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0], 1e-4)
    assert not fallbacks


@pytest.mark.parametrize(
    "node",
    [
        ("Transpose", "x", "y", {"perm": [0, 1, 3, 2]}),
        ("MaxPool", "x", "y", {"kernel_shape": [3, 3]}),
        ("Pad", "x pads", "y", {"mode": "reflect"}),
        ("Resize", "x roi scales", "y", {"mode": "linear"}),
        ("Slice", "x one far last", "y", {}),
    ],
    ids=str,
)
def test_one_recording_serves_tall_and_wide_maps_of_any_size(node, monkeypatch):
    stored = {"roi": np.float32([]), "scales": np.float32([1, 1, 1.5, 2]), "pads": np.array([0, 0, 1, 2] * 2)}
    stored |= {"one": np.array([1]), "far": np.array([600]), "last": np.array([3])}
    net = dnn.readNetFromONNX(model := sizeless([node], stored))
    for size in (36, 50), (40, 54):
        net.forward(randn(1, 4, *size))
    monkeypatch.setattr(Decider, "_work_out", lambda _, planned, *rest: pytest.fail(planned.node.label))
    for size in (54, 40), (700, 30), (30, 700):
        x = randn(1, 4, *size)
        assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0], 1e-4)


def test_one_recording_serves_every_algorithm_of_a_convolution(monkeypatch):
    monkeypatch.setattr("cvdnn_layers.cpu.products._cheapest", lambda offers: offers[0]())  # each GEMM has its own
    model = sizeless([("Conv", "x w", "y", {"pads": [1] * 4})], {"w": randn(64, 64, 3, 3) / 24})
    net, algorithms = dnn.readNetFromONNX(model), set()
    for size in (25, 26), (27, 29):
        net.forward(randn(1, 64, *size))
    monkeypatch.setattr(Decider, "_work_out", lambda _, planned, *rest: pytest.fail(planned.node.label))
    for size in (4, 3), (12, 17), (90, 130), (4, 200), (4, 5):
        x = randn(1, 64, *size)
        assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0], 1e-4)
        algorithms.add(explain(net).calls[0].algorithm)
    assert len(algorithms) > 1


@pytest.mark.parametrize(
    "node, shapes",
    [
        (("Gemm", "x w", "y", {"transB": 1}), lambda n: [(3, n + 1), (n, n + 1)]),
        (("Conv", "x w", "y"), lambda n: [(2, 3, 2, 2), (n, 3, 2, 2)]),
        (("Conv", "x w", "y"), lambda n: [(1, 8, n, 3 * n), (8, 8, 3, 3)]),
    ],
)
def test_weights_that_are_fed_are_packed_for_each_size(node, shapes, replays):
    net = dnn.readNetFromONNX(model := sizeless([node], {}, "x w"))
    for size in 20, 21, 22, 23, 4, 70, 24:
        feeds = dict(zip("xw", (randn(*shape) for shape in shapes(size))))
        assert_close(net.forward(feeds), run_onnxruntime(model, feeds)[0], 1e-4)
    assert replays


def test_a_replayed_layer_keeps_the_name_of_its_algorithm(replays, monkeypatch):
    monkeypatch.setattr("cvdnn_layers.cpu.products.cycles_of", lambda way: -len(way.steps))
    net = dnn.readNetFromONNX(sizeless([("ConvTranspose", "x w", "y", {"strides": [2]})], {"w": randn(8, 1, 4)}))
    for length in 20, 22, 24, 26:
        net.forward(randn(1, 8, length))
        assert explain(net).calls[0].algorithm == "gemm, then overlap-add"
    assert replays


def test_a_new_limit_holds_for_replayed_layers(limits, replays):
    net = dnn.readNetFromONNX(attention())
    for length in 101, 103, 107:
        net.forward(randn(1, 8, length))
    assert replays
    limits(tensor_bytes=20_000)
    with pytest.raises(dnn.error, match="MatMul.*the limit is 20,000"):
        net.forward(randn(1, 8, 105))


def test_earlier_sizes_do_not_push_a_plan_over_the_limit(limits):
    nodes = [
        *[("ReduceMax", "b", "peak"), ("Add", "a peak", "raised")],
        *[("Softmax", "b", "1"), ("Softmax", "1", "2"), ("Softmax", "2", "3")],
        *[("ReduceMax", "raised", "top"), ("Add", "3 top", "sum"), ("ReduceMax", "sum", "y")],
    ]
    limits(plan_bytes=100_000)
    net = dnn.readNetFromONNX(sizeless(nodes, {}, "a b"))
    for a, b in (20_000, 100), (100, 10_000):
        assert net.forward({"a": randn(a), "b": randn(b)}).shape == (1,)


def test_a_replay_refuses_a_bad_index_even_if_only_its_shape_is_used(replays):
    nodes = [
        *[("Shape", "x", "size"), ("Gather", "table size", "entry"), ("Shape", "entry", "one")],
        *[("Cast", "one", "factor", {"to": 1}), ("Mul", "x factor", "y")],
    ]
    net = dnn.readNetFromONNX(sizeless(nodes, {"table": randn(5)}))
    for length in 2, 3, 4:
        net.forward(randn(length))
    assert replays
    with pytest.raises(dnn.error, match="index 9 is out of range"):
        net.forward(randn(9))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a * b // 3 - a % 4, [a / 2, -b]),
        lambda a, b: (min(a, b), max(a, 5), abs(a - b), a == b, not a),
        lambda a, b: (opaque(divmod)(a, b + 1), opaque(lambda n: [n] * (n % 3))(b)),
    ],
)
def test_a_replay_gives_what_the_function_gives(function, replays):
    replayer = Replayer()
    for a, b in np.random.default_rng(0).integers(0, 9, (200, 2)).tolist():
        assert (replayer.replay([(a, b)]) or replayer.run(lambda rows: function(*rows[0]), [(a, b)])) == function(a, b)
    assert len(replays) > 20


def test_a_recording_that_fails_its_own_conditions_is_reported(fallbacks):
    replayer, calls = Replayer(), []
    count = opaque(lambda size: calls.append(size) or len(calls))  # not pure: a replay takes the other branch
    for size in 1, 2:
        replayer.run(lambda rows: ["odd" if count(rows[0][0]) % 2 else "even"], [(size,)])
    assert [str(fall.fault) for fall in fallbacks] == ["a recording fails its own conditions"]
    fallbacks.clear()


def test_what_cannot_be_recorded_is_reported_and_still_right(fallbacks):
    replayer = Replayer()
    for a in range(9):
        assert replayer.run(lambda rows: [len(range(rows[0][0]))], [(a,)]) == [a]
    assert {type(fall.fault) for fall in fallbacks} == {Unrecordable}
    fallbacks.clear()
