"""Attention as exporters write it: fused where it can be, and the same as its parts either way."""

import numpy as np
import onnx
import pytest

import cvdnn_onnx as dnn
from cvdnn_layers.jit import amx
from cvdnn_onnx.importer import import_graph, load_model
from cvdnn_onnx.net.explaining import explain
from cvdnn_onnx.optimize import optimize
from guarded import run_guarded
from models import assert_close, graph_model, randn

HEADS = "a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,3,1]>(k) c = Transpose<perm=[0,2,1,3]>(v)"
FORMS = {
    "plain": "s = MatMul(a, b) p = Softmax(s)",
    "scaled before": "d = Mul(a, half) e = Div(b, half) s = MatMul(d, e) p = Softmax(s)",
    "biased": "s = MatMul(a, b) t = Mul(s, half) u = Add(bias, t) p = Softmax(u)",
    "masked": "s = MatMul(a, b) t = Where(keep, s, never) p = Softmax(t)",
    "masked to zeros": "s = MatMul(a, b) t = Where(keep, s, never) u = Softmax(t) n = IsNaN(u) p = Where(n, zero, u)",
    "by windows": "s = MatMul(a, b) t = Reshape(s, split) u = Add(t, windows) w = Reshape(u, whole) p = Softmax(w)",
}


def attention(text, queries, keys, depth=5, outputs=("y",)):
    feeds = {"q": randn(4, queries, 3, depth), "k": randn(4, keys, 3, depth, seed=1), "v": randn(4, keys, 3, 19)}
    keep = randn(4, 1, queries, keys) > 0
    keep[0, :, 0], keep[1, :, :, :-1] = False, False
    stored = {"half": np.float32(0.5), "zero": np.float32(0), "never": np.float32(-np.inf), "keep": keep}
    stored |= {"bias": randn(3, queries, keys), "windows": randn(2, 1, queries, keys)}
    stored |= {"split": np.array([2, 2, 3, queries, keys]), "whole": np.array([4, 3, queries, keys])}
    nodes = onnx.parser.parse_graph(f"g () => () {{ {HEADS} {text} y = MatMul(p, c) }}").node
    return graph_model(nodes, feeds, stored, outputs), feeds


def unfused(model, feeds):
    net = dnn.readNetFromONNX(model)
    net.enableFusion(False)
    return net.forward(feeds)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("queries", "keys", "depth"), [(9, 1, 1), (49, 49, 32), (150, 211, 5)])
def test_fused_attention_gives_what_its_parts_give(form, queries, keys, depth):
    model, feeds = attention(FORMS[form], queries, keys, depth)
    graph = optimize(import_graph(load_model(model)), ["y"], True, {})
    [node] = graph.nodes
    _, [y] = run_guarded(node.layer, *[{**feeds, **graph.constants}[name] for name in node.inputs])
    assert_close(y, unfused(model, feeds))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("queries", "keys", "depth"), [(9, 1, 2), (49, 49, 32), (150, 211, 5)])
@pytest.mark.parametrize("unit", ["", " on AMX"][: 1 + amx.available()])
def test_attention_in_16_bits(form, queries, keys, depth, unit, monkeypatch):
    monkeypatch.setattr("cvdnn_layers.cpu.attention.lowering._is_worth_rounding", lambda *_: True)
    monkeypatch.setattr("cvdnn_layers.cpu.attention.lowering._is_worth_splitting", lambda *_: bool(unit))
    model, feeds = attention(FORMS[form], queries, keys, depth)
    graph = optimize(import_graph(load_model(model)), ["y"], True, {})
    [node] = graph.nodes
    algorithm, [y] = run_guarded(
        node.layer, *[{**feeds, **graph.constants}[name] for name in node.inputs], rounding=True
    )
    assert algorithm == "attention, 16 bits" + unit
    assert_close(y, unfused(model, feeds), 2e-3 if unit else 1e-3)  # it rounds both products, to 12 bits


def test_the_scores_are_never_held():
    model, feeds = attention(FORMS["scaled before"], 200, 300)
    (net := dnn.readNetFromONNX(model)).forward(feeds)
    assert explain(net).schedules[0].arena_bytes == 0


@pytest.mark.parametrize(
    ("text", "queries", "outputs"),
    [
        (FORMS["plain"], 1, ["y"]),
        (FORMS["plain"], 20, ["y", "p"]),
        ("s = MatMul(a, b) p = Softmax<axis=2>(s)", 20, ["y"]),
        ("f = Abs(a) g = Sqrt(f) d = Mul(a, g) s = MatMul(d, b) p = Softmax(s)", 20, ["y"]),
    ],
)
def test_what_only_looks_like_attention_runs_as_its_parts(text, queries, outputs):
    model, feeds = attention(text, queries, 20, outputs=outputs)
    net = dnn.readNetFromONNX(model)
    assert_close(net.forward(feeds, outputs)[0], unfused(model, feeds))
    assert "attention" not in [call.algorithm for call in explain(net).calls]


def masked_attention(q, k, v, mask, masking="t = Add(s, mask)"):
    """The result, that of its parts, and the names of the algorithms that gave the first."""
    feeds = {"q": q, "k": k, "v": v, "mask": mask}
    nodes = onnx.parser.parse_graph(f"g () => () {{ s = MatMul(q, k) {masking} p = Softmax(t) y = MatMul(p, v) }}").node
    model = graph_model(nodes, feeds, {"lowest": np.finfo(q.dtype).min}, ["y"])
    net = dnn.readNetFromONNX(model)
    return net.forward(feeds), unfused(model, feeds), [call.algorithm for call in explain(net).calls]


def left_padded(tokens, pads):
    """Causal. The first queries see no key at all, and the later ones none in the first block."""
    visible = np.tril(np.ones((1, 1, tokens, tokens), bool))
    visible[..., :pads] = False
    return visible


@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -3.2e38, -1e30, -1e9, -np.inf, np.inf, np.nan, 3.4e38])
def test_every_value_of_a_mask_gives_what_a_softmax_gives(hidden):
    mask = np.where(left_padded(130, 100), 0, hidden).astype(np.float32)
    y, expected, algorithms = masked_attention(randn(1, 2, 130, 4), randn(1, 2, 4, 130), randn(1, 2, 130, 3), mask)
    assert "attention" in algorithms
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert np.isnan(y).any() == (not np.isfinite(hidden))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("kind", ["bool", "uint8", "int64", "added"])
def test_every_type_of_mask_leaves_a_padded_batch_finite(dtype, kind):
    visible = left_padded(20, 3)
    q, k, v = (randn(*shape).astype(dtype) for shape in [(1, 2, 20, 4), (1, 2, 4, 20), (1, 2, 20, 3)])
    if kind == "added":
        y, expected, _ = masked_attention(q, k, v, np.where(visible, 0, np.finfo(dtype).min).astype(dtype))
    else:
        y, expected, _ = masked_attention(q, k, v, visible.astype(kind), "b = Cast<to=9>(mask) t = Where(b, s, lowest)")
    assert np.isfinite(y).all()
    np.testing.assert_allclose(y, expected, atol=1e-5 if dtype is np.float32 else 4e-3)


def test_every_operand_broadcasts_as_in_a_matmul():
    rng = np.random.default_rng(0)

    def operand(*matrix):
        stack = [rng.choice([1, size]) for size in (2, 3, 2)[rng.integers(4) :]]
        return rng.standard_normal((*stack, *matrix), np.float32)

    fused = 0
    for _ in range(60):
        q, k, v = operand(9, 4), operand(4, 5), operand(5, 3)
        mask = operand(rng.choice([1, 9]), rng.choice([1, 5]))
        y, _, algorithms = masked_attention(q, k, v, mask)
        shares = np.exp(q.astype(np.float64) @ k + mask)
        assert_close(y, shares / shares.sum(-1, keepdims=True) @ v)
        fused += "attention" in algorithms
    assert fused >= 10


@pytest.mark.parametrize("form", ["biased", "by windows"])
def test_v_may_have_more_axes_than_the_scores(form):
    model, feeds = attention(FORMS[form], 20, 20)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "first"))
    model.graph.node[-1].input[1] = "wider"
    model.graph.node.insert(3, onnx.helper.make_node("Unsqueeze", ["c", "first"], ["wider"]))
    net = dnn.readNetFromONNX(model)
    assert_close(net.forward(feeds), unfused(model, feeds))
    assert "attention" in [call.algorithm for call in explain(net).calls]
