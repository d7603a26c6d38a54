"""A file that was exported for one size gives the right result for another, or names the node that holds the size."""

from contextlib import nullcontext

import numpy as np
import pytest
from onnx import numpy_helper, parser

import cvdnn_onnx as dnn
from cvdnn_onnx.runtime.fixed_sizes import check
from models import assert_close, randn

LANDSCAPE, PORTRAIT, LARGER = (1, 4, 4, 6), (1, 4, 6, 4), (1, 4, 8, 12)


def net_of(body, declared="1,4,4,6", outputs="y", more_inputs="", **stored):
    """Each keyword is a stored tensor. A node is named after its first output."""
    header = f'<opset_import: ["": 18]> g (float[{declared}] x {more_inputs}) => ({outputs})'
    model = parser.parse_model(f"{header} {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return dnn.readNetFromONNX(model)


TOKENS = "flat = Reshape(x, merged) tokens = Transpose <perm = [0, 2, 1]> (flat)"
SLICE = "y = Slice(x, first, last, axis)"
STORED = {"merged": [0, 0, -1], "axis": [3], "first": [0], "two": [2], "zero": [0]}
IN_A_BRANCH = """
    top = ReduceMax <keepdims = 0> (x) bright = Cast <to = 9> (top)
    y = If(bright) <then_branch = a () => (p) { p = Relu(x) }, else_branch = b () => (q) { [q] q = Reshape(x, s) }>"""
IN_A_LOOP = """
    y = Loop(trips, , x) <body = b (int64 i, bool on, float[] z) => (bool more, w) {
        more = Identity(on) [column] column = Gather <axis = 3> (x, i) kept = Unsqueeze(column, axis) w = Add(z, kept)
    }>"""
HOLDING = {
    "blocks": ("y = Reshape(x, s)", {"s": [1, 1, 2, 2, 4, 6]}, PORTRAIT, "y"),
    "a width": ("y = Reshape(x, s)", {"s": [1, 2, 2, -1, 6]}, (1, 4, 4, 12), "y"),
    "rows into the batch": ("y = Reshape(x, s)", {"s": [-1, 96]}, (1, 4, 8, 6), "y"),
    "a count of elements": ("y = Reshape(x, s)", {"s": [1, 96]}, LARGER, "y"),
    "tokens to a map": (f"{TOKENS} y = Reshape(tokens, s)", {"s": [0, -1, 6, 4]}, (1, 4, 6, 8), "y"),
    "a shape that is stored in part": (
        "n = Shape <end = 1> (x) s = Concat <axis = 0> (n, rest) y = Reshape(x, s)",
        {"rest": [4, -1, 6]},
        (2, 4, 6, 4),
        "y",
    ),
    "positions": (f"{TOKENS} y = Add(tokens, table)", {"table": randn(24, 4)}, PORTRAIT, "y"),
    "a table that a row would stretch to": ("y = Add(x, table)", {"table": randn(4, 6)}, (1, 4, 1, 6), "y"),
    "a dense layer": ("f = Flatten(x) y = MatMul(f, w)", {"w": randn(96, 2)}, PORTRAIT, "y"),
    "a target size": ("y = Resize(x, , , s)", {"s": [1, 4, 8, 12]}, PORTRAIT, "y"),
    "PyTorch's target size": (
        "n = Shape <end = 2> (x) s = Concat <axis = 0> (n, rest) y = Resize(x, , , s)",
        {"rest": [8, 12]},
        LARGER,
        "y",
    ),
    "a global pooling": ("y = AveragePool <kernel_shape = [4, 6]> (x)", {}, LARGER, "y"),
    "a crop": (SLICE, {"last": [5]}, LARGER, "y"),
    "a slice to the end": (SLICE, {"last": [6]}, LARGER, "y"),
    "the last step": ("y = Gather <axis = 3> (x, five)", {"five": 5}, LARGER, "y"),
    "a mean": ("total = ReduceSum(x, axis) y = Div(total, n)", {"n": np.float32(6)}, LARGER, "y"),
    "a variance": ("sq = Mul(x, x) total = ReduceSum(sq, axis) y = Div(total, n)", {"n": np.float32(5)}, LARGER, "y"),
    "a Gram matrix": (f"{TOKENS} gram = MatMul(flat, tokens) y = Div(gram, n)", {"n": np.float32(96)}, LARGER, "y"),
    "a Gram matrix by Einsum": (
        'gram = Einsum <equation = "nchw,ndhw->ncd"> (x, x) y = Div(gram, n)',
        {"n": np.float32(24)},
        LARGER,
        "y",
    ),
    "a peak from 0 to 1": ("peak = ArgMax <axis = 3> (x) y = Div(peak, last)", {"last": 5}, LARGER, "y"),
    "a peak's column": (f"{TOKENS} peak = ArgMax <axis = 1> (tokens) y = Mod(peak, w)", {"w": 6}, PORTRAIT, "y"),
    "the best anchor": (
        f"{TOKENS} best = ArgMax <axis = 1> (tokens) y = Gather(anchors, best)",
        {"anchors": randn(24, 2)},
        PORTRAIT,
        "y",
    ),
    "a sort": ("y, order = TopK(x, k)", {"k": [6]}, LARGER, "y"),
    "a grid": ("y = GridSample(x, grid)", {"grid": randn(1, 4, 6, 2)}, PORTRAIT, "y"),
    "a branch": (IN_A_BRANCH, {"s": LANDSCAPE}, PORTRAIT, "q"),
    "a loop's count": (IN_A_LOOP, {"trips": 6}, LARGER, "column"),
}


@pytest.mark.parametrize("case", HOLDING)
def test_a_node_that_holds_the_size_is_named(case):
    body, stored, shape, holder = HOLDING[case]
    net = net_of(body, **STORED | stored)
    assert net.session.check_sizes({"x": LANDSCAPE})
    net.setInputShape("x", shape)  # which does not make it so
    with pytest.raises(dnn.error, match=rf"node '[^']*{holder}'.* 'x' is declared \(1, 4, 4, 6\), but given"):
        net.forward(randn(*shape))


FOLLOWING = {
    "pixels in a row": ("y = Reshape(x, s)", {"s": [1, 4, -1]}, PORTRAIT),
    "any batch": ("y = Reshape(x, s)", {"s": [-1, 2, 2, 4, 6]}, (3, 4, 4, 6)),
    "a group norm": ("g = Reshape(x, s) whole = Shape(x) y = Reshape(g, whole)", {"s": [0, 2, -1]}, (2, 4, 6, 4)),
    "heads": (f"{TOKENS} y = Reshape(tokens, s)", {"s": [0, 0, 2, 2]}, (2, 4, 6, 4)),
    "only more rows": (f"{TOKENS} y = Reshape(tokens, s)", {"s": [0, -1, 6, 4]}, (1, 4, 7, 6)),
    "a bias for each channel": (f"{TOKENS} y = Add(tokens, bias)", {"bias": randn(4)}, PORTRAIT),
    "scales": ("y = Resize(x, , s)", {"s": np.float32([1, 1, 1.5, 0.3])}, PORTRAIT),
    "a target size from a shape": ("s = Shape(x) y = Resize(x, , , s)", {}, LARGER),
    "margins": (SLICE, {"first": [1], "last": [-1]}, LARGER),
    "a slice of all of a shorter one": (SLICE, {"last": [6]}, (1, 4, 4, 5)),
    "the first and the last": ("y = Gather <axis = 3> (x, ends)", {"ends": [0, -1]}, LARGER),
    "stored tokens in front": (
        "joined = Concat <axis = 3> (head, x) y = Slice(joined, first, last, axis)",
        {"head": randn(1, 4, 4, 8), "last": [8]},
        (1, 4, 4, 9),
    ),
    "a table that is cut to size": (
        "w = Shape <start = 3> (x) rows = Slice(table, zero, w) y = Add(x, rows)",
        {"table": randn(16)},
        LARGER,
    ),
    "a loop of its own length": (IN_A_LOOP, {"trips": 2}, LARGER),
}


@pytest.mark.parametrize("case", FOLLOWING)
def test_a_model_that_follows_its_input_takes_another_size(case):
    body, stored, shape = FOLLOWING[case]
    x = randn(*shape)
    dynamic = net_of(body, "n,4,h,w", **STORED | stored)
    assert np.array_equal(net_of(body, **STORED | stored).forward(x), dynamic.forward(x))


@pytest.mark.parametrize(
    ("last_node", "stored", "holds"),
    [
        ("Clip(tokens, , s)", 48, True),
        ("Min(tokens, s)", 47, True),
        ("Mul(tokens, s)", [256, 48, 256, 48], True),
        ("Clip(tokens, , s)", 255, False),
        ("Clip(x, , s)", 48, False),
        ("Mul(tokens, s)", 48, False),
    ],
)
def test_boxes_in_pixels_hold_the_pictures_size(last_node, stored, holds):
    net = net_of(f"{TOKENS} y = {last_node}", "1,4,48,256", s=np.float32(stored), **STORED)
    with pytest.raises(dnn.error, match="'y'.* the stored size") if holds else nullcontext():
        assert net.forward(randn(1, 4, 8, 8)).size == 256


def test_a_mask_may_still_broadcast():
    net = net_of("y = Mul(x, mask)", more_inputs=", float[4,6] mask")
    assert net.forward({"x": randn(*LANDSCAPE), "mask": randn(1, 6)}).shape == LANDSCAPE


def test_only_what_the_outputs_need_counts():
    net = net_of("inner = Relu(x) y = Reshape(inner, s)", s=LANDSCAPE)
    assert net.forward(randn(*PORTRAIT), "inner").shape == PORTRAIT


def test_prior_boxes_beside_the_scores_hold_the_size():
    net = net_of(f"{TOKENS} priors = Identity(table)", outputs="tokens, priors", table=randn(24, 4), **STORED)
    with pytest.raises(dnn.error, match="'priors'.* stored table of 24 rows"):
        net.forward(randn(*PORTRAIT), [])


def test_a_dynamic_batch_does_not_hide_a_fixed_picture():
    with pytest.raises(dnn.error, match=r"declared \(3, 4, 4, 6\)"):
        net_of("y = Reshape(x, s)", "n,4,4,6", s=[0, 2, 2, 4, 6]).forward(randn(3, *PORTRAIT[1:]))


@pytest.mark.parametrize("shape", [[1, 96], [1, -1], [1, -1, 6], [1, 2, -1]])
def test_a_fixed_batch_runs_item_by_item(shape):
    net = net_of("flat = Reshape(x, s) y = Softmax <axis = 1> (flat)", s=shape)
    x = randn(3, 4, 4, 6)
    assert_close(net.forward(x), np.concatenate([net.forward(item[None]) for item in x]))


def test_items_share_an_input_that_has_no_batch():
    net = net_of("flat = Reshape(x, s) y = Mul(flat, gain)", more_inputs=", float[1] gain", s=[1, 96])
    x = randn(2, 4, 4, 6)
    assert_close(net.forward({"x": x, "gain": [2]}), 2 * x.reshape(2, 96))


def test_items_are_not_joined_without_a_batch_axis():
    with pytest.raises(dnn.error, match=r"'y' \(Reshape\).* Nor can the items run one by one"):
        net_of("y = Reshape(x, s)", s=[4, -1]).forward(randn(2, 4, 4, 6))


def test_time_on_the_first_axis_is_not_cut_like_a_batch():
    with pytest.raises(dnn.error, match=r"'y' \(Add\)"):
        net_of("y = Add(x, table)", "4,1,6", table=randn(4, 1, 6)).forward(randn(8, 1, 6))


def test_a_model_that_depends_on_no_size_is_searched_once(monkeypatch):
    searches = []
    search = check.search
    monkeypatch.setattr(check, "search", lambda *arguments: searches.append(arguments) or search(*arguments))
    net = net_of("y = Reshape(x, s)", s=[1, 4, -1])
    for size in range(7, 12):
        net.forward(randn(1, 4, size, size))
    assert len(searches) == 1
