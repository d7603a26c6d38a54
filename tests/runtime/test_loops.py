"""Loop, Scan, and the sequences and optionals around them."""

import pickle
import signal
import threading
from itertools import combinations

import numpy as np
import pytest
from onnx import parser

import cvdnn_onnx as dnn
from cvdnn_onnx.planner.template import PlanTemplate
from cvdnn_onnx.runtime.control import Branch
from models import randn, run_onnxruntime
from one_node import assert_all_close

X = randn(4, 3)
STORED = "<int64 zero = {0}, int64 one = {1}, int64 last = {-1}, int64 two = {2}, bool yes = {1}, float cap = {9}>"


def parse(body, outputs="y", opset=18, inputs="float[a, b] x, int64 n"):
    return parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {STORED} {{ {body} }}'
    )


def loop(operands, body, results="y"):
    """A loop that carries one tensor, from `v` to `w`, and stacks `s` if there is a second result."""
    stacks = ", float[?, ?] s" * ("," in results)
    return f"[repeat] {results} = Loop({operands}) <body = b (int64 i, bool c, v) => (bool d, w{stacks}) {{ {body} }}>"


def run(model, n=3, x=X):
    return dnn.readNetFromONNX(model).forward({"x": x, "n": n}, [])


def assert_like_onnxruntime(model, n=3, x=X):
    feeds = {"x": x, "n": np.array(n)}
    assert_all_close(
        pickle.loads(pickle.dumps(dnn.readNetFromONNX(model))).forward(feeds, []), run_onnxruntime(model, feeds)
    )


GO_ON, UNTIL_CAP = "d = Identity(c)", "m = ReduceMax <keepdims = 0> (w) d = Less(m, cap)"
ENDLESS = parse(loop('"", yes, x', f"w = Neg(v) {GO_ON}"))


@pytest.mark.parametrize("operands", ["n, yes, x", 'n, "", x', '"", yes, x'])
@pytest.mark.parametrize("n", [1, 2, 100])
def test_a_loop_ends_by_its_count_or_its_condition(operands, n):
    body = f"f = Cast <to = 1> (i) g = Abs(x) w = Sum(v, g, f) s = Neg(v) {UNTIL_CAP}"
    assert_like_onnxruntime(parse(loop(operands, body, "y, z"), "y, z"), n)


def test_a_carried_tensor_may_grow():
    assert_like_onnxruntime(parse(loop("n, yes, x", f"w = Concat <axis = 0> (v, x) {GO_ON}")), 20)


def test_no_trip_gives_copies_and_empty_stacks():
    y, z = run(parse(loop("n, yes, x", f"w = Neg(v) s = Transpose(v) {GO_ON}", "y, z"), "y, z"), 0)
    assert (y == X).all() and not np.shares_memory(y, X)
    assert (z.shape, z.dtype) == ((0, 3, 4), np.float32)


def test_loops_and_branches_nest():
    arms = "then_branch = t () => (p) { p = Add(u, x) }, else_branch = e () => (q) { q = Mul(u, v) }"
    inner = f"w = Loop(i, yes, v) <body = k (int64 j, bool e, u) => (bool f, t) {{ f = Identity(e) h = Less(j, one) t = If(h) <{arms}> }}>"  # noqa: E501
    assert_like_onnxruntime(parse(loop("n, yes, x", f"{inner} {GO_ON}")), 4)


@pytest.fixture
def handed(monkeypatch):
    """The inputs of each run of a subgraph."""
    runs, run = [], Branch.run

    def noting(self, inputs, *rest):
        runs.append(list(inputs))
        return run(self, inputs, *rest)

    monkeypatch.setattr(Branch, "run", noting)
    return runs


@pytest.mark.parametrize(
    "passing",
    [
        "w = Identity(v)",
        "u = Cast <to = 1> (v) w = Identity(u)",
        "w = If(c) <then_branch = t () => (p) { p = Identity(v) }, else_branch = e () => (q) { q = Neg(v) }>",
        "w = Loop(two, yes, v) <body = k (int64 j, bool e, u) => (bool f, t) { f = Identity(e) t = Identity(u) }>",
    ],
)
def test_a_tensor_that_a_body_hands_on_is_copied_once_at_the_end(passing, handed):
    [y] = run(parse(loop("n, yes, x", f"{passing} {GO_ON}")), 5)
    assert len({id(x) for inputs in handed for x in inputs if x.shape == X.shape}) == 1
    assert (y == X).all() and not np.shares_memory(y, X)


def test_carried_tensors_may_change_places_or_be_stored_ones():
    body = "b (int64 i, bool c, p, q, r) => (bool d, s, t, u, float[?, ?] e)"
    swaps = "s = Identity(q) t = Identity(p) u = Identity(cap) e = Identity(p) d = Identity(c)"
    model = parse(f"m = Neg(x) y, z, k, all = Loop(n, yes, x, m, cap) <body = {body} {{ {swaps} }}>", "y, z, k, all")
    y, z, k, stacked = run(model)
    np.testing.assert_array_equal([y, z, *stacked], [-X, X, X, -X, X])
    assert k == 9 and k.flags.writeable and k.flags.owndata


LARGE = randn(40, 1000)
FILL = "row = Gather(v, i) next = Add(row, cap) at = Unsqueeze(i, axis) u = ScatterND(v, at, next) w = Identity(u)"
AXIS = "axis = Constant <value_ints = [0]> ()"


def test_a_tensor_that_a_loop_fills_in_is_copied_once(handed):
    x = LARGE.copy()
    [y] = run(parse(loop("n, yes, x", f"{AXIS} {FILL} {GO_ON}")), 30, x)
    np.testing.assert_array_equal(y, np.vstack([LARGE[:30] + 9, LARGE[30:]]))
    np.testing.assert_array_equal(x, LARGE)
    assert len({id(inputs[2]) for inputs in handed}) == 2
    with pytest.raises(dnn.error, match="index 40 is out of range"):
        run(parse(loop("n, yes, x", f"{AXIS} {FILL.replace('Gather(v, i)', 'Gather(v, zero)')} {GO_ON}")), 41, x)


@pytest.mark.parametrize(
    "stacked",
    [
        "s = Identity(v)",
        "s = Identity(u)",
        "s = Neg(u)",
        "s = Neg(v)",
        "s = If(c) <then_branch = t () => (p) { p = Identity(v) }, else_branch = e () => (q) { q = Neg(v) }>",
    ],
)
def test_what_else_a_body_gives_does_not_see_later_writes(stacked):
    assert_like_onnxruntime(parse(loop("n, yes, x", f"{AXIS} {FILL} {stacked} {GO_ON}", "y, z"), "y, z"), 3, LARGE)


def test_a_slice_at_the_trips_count_needs_no_plan_for_each_trip(monkeypatch):
    plans, plan = [], PlanTemplate.plan
    monkeypatch.setattr(PlanTemplate, "plan", lambda *given, **named: plans.append(1) or plan(*given, **named))
    bounds = "start = Unsqueeze(i, axis) end = Add(start, one)"
    body = f"{AXIS} {bounds} row = Slice(x, start, end, axis) w = Add(v, row) {GO_ON}"
    assert_like_onnxruntime(parse(loop("n, yes, x", body)), 30, randn(30, 3))
    assert len(plans) == 2  # before the Slice, and after it


def test_a_list_that_grows_is_seldom_copied(handed):
    appending = loop("n, yes, empty", f"w = SequenceInsert(v, i) {GO_ON}", "all")
    [y] = run(parse(f"empty = SequenceEmpty() {appending} y = ConcatFromSequence <axis = 0, new_axis = 1> (all)"), 500)
    assert y.tolist() == list(range(500))
    assert len({id(inputs[2].base) for inputs in handed}) < 12


def test_two_lists_may_grow_from_one():
    start = "m = Neg(x) e = SequenceEmpty() s = SequenceInsert(e, x) t = SequenceInsert(s, x) u = SequenceInsert(s, m)"
    shrunk = "v = SequenceErase(t) w = SequenceInsert(v, m) r = SequenceErase(t, zero) q = SequenceInsert(r, m)"
    joined = " ".join(f"{name}{name} = ConcatFromSequence <axis = 0> ({name})" for name in "stuwq")
    assert_like_onnxruntime(parse(f"{start} {shrunk} {joined}", "ss, tt, uu, ww, qq"))


def test_the_limit_on_trips(limits):
    limits(trips=5)
    assert len(run(parse(loop("n, yes, x", f"w = Neg(v) s = Neg(v) {GO_ON}", "y, z"), "z"), 5)[0]) == 5
    with pytest.raises(dnn.error, match=r"'repeat' \(Loop\): it has not ended after 5 trips.*setLimits"):
        run(ENDLESS)


def test_what_a_loop_collects_stays_within_the_limits(limits):
    limits(tensor_bytes=4800, plan_bytes=100_000)
    with pytest.raises(dnn.error, match=r"'repeat'.*\(101, 4, 3\) needs 4,848 bytes"):
        run(parse(loop("n, yes, x", f"w = Neg(v) s = Neg(v) {GO_ON}", "y, z"), "z"), 10**9)
    appending = loop("n, yes, empty", f"w = SequenceInsert(v, x) {GO_ON}", "all")
    with pytest.raises(dnn.error, match="'repeat'.*sequences reach"):
        run(parse(f"empty = SequenceEmpty() {appending} y = SequenceLength(all)"), 10**9)


def test_ctrl_c_stops_a_loop(limits):
    limits(trips=2**62)
    net = dnn.readNetFromONNX(parse(loop("n, yes, x", f"w = Neg(v) {GO_ON}")))
    net.forward({"x": X, "n": 1})
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            net.forward({"x": X, "n": 2**60})
    finally:
        signal.signal(signal.SIGINT, before)
    assert (net.forward({"x": X, "n": 3}) == -X).all()


def test_a_bodys_time_counts_but_its_trace_does_not_grow():
    net = dnn.readNetFromONNX(parse(loop("n, yes, x", f"w = Neg(v) {GO_ON}")))
    net.forward({"x": X, "n": 1000})
    assert net.getPerfProfile()[0] > 0 and len(net._thread.trace) < 100


@pytest.mark.parametrize(
    "body, message",
    [
        (loop("n, yes, x", f"w = Concat <axis = 0> (v, x) s = Neg(v) {GO_ON}", "q, y"), r"\(4, 3\) and later \(8, 3\)"),
        (loop("n, yes, x", f"w = Shape(v) {GO_ON}"), "'x' is float32 before the first trip and int64 after it"),
        (loop("n, yes, x, x", f"w = Neg(v) {GO_ON}"), "its body declares 3 inputs, but is given 4"),
        (loop("n, yes, x", "w = Neg(v) d = Less(v, w)"), r"the body's condition has shape \(4, 3\)"),
        (loop("n, yes, x", f"w = Unheard(v) {GO_ON}"), "in its body, Unheard"),
        ("s = SplitToSequence(x) y = SequenceAt(s, n)", "position is 7, but the sequence has 4 tensors"),
        ("s = SplitToSequence(x, zero) y = SequenceAt(s, zero)", "split is 0"),
        ("s = SequenceEmpty() y = ConcatFromSequence <axis = 0> (s)", "the sequence is empty"),
        ("t = Transpose(x) s = SequenceConstruct(x, t) y = ConcatFromSequence <axis = 0> (s)", "cannot be joined"),
        ("s = SequenceConstruct(x) y = SequenceInsert(s, n)", "is int64, but the sequence holds float32"),
        ("s = SequenceConstruct(x) y = Neg(s)", "is sequence of float32, but Neg takes"),
        ("y = SequenceLength(x)", "is float32, but SequenceLength takes sequence"),
        ("o = Optional <type = float[1]> () y = OptionalGetElement(o)", "the optional is empty"),
    ],
)
def test_faults_are_named(body, message):
    with pytest.raises(dnn.error, match=message):
        run(parse(body), 7)


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_directions = [1, 0], scan_output_directions = [1]",
        ", scan_input_axes = [-1, 1], scan_output_axes = [-1]",
    ],
)
def test_scan(attributes):
    body = (
        "body = b (float[?] v, float[?] p, float[?] q) => (float[?] w, float[?] s) { s = Mul(p, v) w = Sum(v, q, cap) }"
    )
    scan = f"start = Gather(x, zero) t = Neg(x) y, z = Scan(start, x, t) <num_scan_inputs = 2, {body}{attributes}>"
    assert_like_onnxruntime(parse(scan, "y, z"), x=randn(3, 3))


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence <axis = -1, keepdims = 0> (x) y = SequenceAt(s, last)",
        "s = SplitToSequence(x, n) y = SequenceAt(s, one)",
        "k = Constant <value_ints = [1, 0, 2]> () s = SplitToSequence <axis = 1> (x, k) y = SequenceAt(s, two)",
        "s = SplitToSequence(x) t = SequenceErase(s) u = SequenceErase(t, zero) y = ConcatFromSequence <axis = 1> (u)",
        "m = Neg(x) s = SequenceConstruct(x, x) t = SequenceInsert(s, m, last) u = Identity(t) "
        "y = ConcatFromSequence <axis = -1, new_axis = 1> (u)",
        "s = SplitToSequence(x) t = SequenceMap(s, x) <body = f (float[1, ?] p, float[?, ?] q) => (float[?, ?] r) "
        "{ r = Add(p, q) }> y = ConcatFromSequence <axis = 0> (t)",
        "o = Optional(x) p = Identity(o) y = OptionalGetElement(p)",
        "o = Optional <type = float[1]> () p = Identity(o) y = OptionalHasElement(p)",
    ],
)
def test_sequences_and_optionals(body):
    assert_like_onnxruntime(parse(body))


def test_a_list_that_a_loop_appends_to():
    """As PyTorch exports it. The list that is read passes through the body unchanged."""
    body = "r = SequenceAt(rows, i) p = Mul(r, r) more = SequenceInsert(made, p) d = Identity(c)"
    model = parse(
        "all = SplitToSequence(x) count = SequenceLength(all) empty = SequenceEmpty() "
        f"same, full = Loop(count, yes, all, empty) <body = b (i, c, rows, made) => (d, rows, more) {{ {body} }}> "
        "y = ConcatFromSequence <axis = 0> (full) z = SequenceAt(same, last)",
        "y, z, full",
    )
    y, z, full = run(model)
    assert (y == X * X).all() and (z == X[-1:]).all()
    assert [row.shape for row in full] == [(1, 3)] * 4


@pytest.mark.parametrize(
    "then",
    [
        "p = Neg(x) q = Abs(x)",
        "p = Neg(x) q = Identity(p)",
        "p = Neg(x) q = Identity(x)",
        "p = Neg(x) q = Reshape(p, sizes)",
        "p = Neg(x) q = Mul(x, unit)",
        "p = Neg(x) q = Add(unit, unit)",
        "p = Neg(x) s = SequenceConstruct(x) q = SequenceAt(s, zero)",
    ],
)
def test_the_results_of_an_if_are_the_callers_to_change(then):
    stored = "sizes = Shape(x) unit = Constant <value_float = 1.0> ()"
    otherwise = "else_branch = e () => (u, v) { u = Abs(x) v = Neg(x) }"
    branches = f"then_branch = t () => (p, q) {{ {stored} {then} }}, {otherwise}"
    net = dnn.readNetFromONNX(parse(f"go = Greater(n, zero) y, z = If(go) <{branches}>", "y, z"))
    first, second = (net.forward({"x": X, "n": 1}, []) for _ in range(2))
    assert not any(np.shares_memory(a, b) for a, b in combinations([X, *first, *second], 2))
