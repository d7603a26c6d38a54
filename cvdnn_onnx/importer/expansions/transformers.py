"""onnxruntime's embedding and attention ops."""

from collections.abc import Sequence

import numpy as np

from cvdnn_layers.base import error
from cvdnn_onnx.importer.expansions.fused import biased
from cvdnn_onnx.importer.expansions.writer import MICROSOFT, Writer, expansion


def _positions(op: Writer, x: str, axis: int) -> str:
    """0, 1, 2 and so on, as far as that axis reaches."""
    return op.Range(0, op.Gather(op.Shape(x), axis), 1)


@expansion(MICROSOFT)
def EmbedLayerNormalization(
    op: Writer, ids: str, segment_ids: str, words: str, positions: str, segments: str, gamma: str, beta: str,
    mask: str = "", position_ids: str = "",
    *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[str]:  # fmt: skip
    total = op.Add(op.Gather(words, ids), op.Gather(positions, position_ids or _positions(op, ids, 1)))
    total = biased(op, total, segment_ids and op.Gather(segments, segment_ids))
    lengths = op.ReduceSum(mask or op.Sub(ids, ids), [1], keepdims=0)
    return [op.LayerNormalization(total, gamma, beta, epsilon=epsilon), lengths, total]


def _visible(op: Writer, mask: str, scores: str) -> str:
    """Which keys each query may see, in a shape that broadcasts to the scores: (batch, heads, queries, keys)."""
    if (rank := op.rank(mask)) in (2, 3):
        return op.Unsqueeze(op.Greater(mask, 0.0), [1, 2] if rank == 2 else [1])
    if rank != 1:
        raise error(f"its mask's rank is {'not known' if rank is None else rank}, but must be 1, 2 or 3")
    # Where each sequence ends, and then perhaps where each starts.
    rows = op.Reshape(mask, op.Concat([-1], op.Shape(scores, end=1), [1, 1, 1], axis=0))
    rows, keys = op.Pad(rows, [0, 1], "", [0]), op.CastLike(_positions(op, scores, 3), mask)
    return op.And(op.Less(keys, op.Gather(rows, 0)), op.GreaterOrEqual(keys, op.Gather(rows, 1)))


def _attend(
    op: Writer, qkv: Sequence[str], past: Sequence[str], mask: str, bias: str, num_heads: int, unidirectional: int = 0,
    scale: float = 0.0, mask_filter_value: float = -10000.0,
) -> list[str]:  # fmt: skip
    """The result, and the keys and values so far. `qkv` are each (batch, length, heads * size)."""
    q, k, v = (op.Transpose(op.Reshape(x, [0, 0, num_heads, -1]), perm=[0, 2, 1, 3]) for x in qkv)
    if any(past):
        k, v = (op.Concat(old, new, axis=2) for old, new in zip(past, (k, v)))
    scores = op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2]))
    scores = op.Mul(scores, float(scale)) if scale else op.Div(scores, op.Sqrt(op.CastLike(op.Shape(q, start=3), q)))
    scores = biased(op, scores, bias)
    if mask:
        shown, hidden = (op.CastLike(np.array(value), q) for value in (0.0, mask_filter_value))
        scores = op.Add(scores, op.Where(_visible(op, mask, scores), shown, hidden))
    if unidirectional:
        queries, keys = op.Shape(q, start=2, end=3), op.Shape(k, start=2, end=3)
        never = op.Expand(op.CastLike(np.array(-np.inf), q), op.Concat(queries, keys, axis=0))
        scores = op.Add(scores, op.Trilu(never, op.Squeeze(op.Add(op.Sub(keys, queries), 1))))
    y = op.Transpose(op.MatMul(op.Softmax(scores), v), perm=[0, 2, 1, 3])
    return [op.Reshape(y, [0, 0, -1]), k, v]


@expansion(MICROSOFT)
def Attention(
    op: Writer, x: str, weights: str, bias: str = "", mask: str = "", past: str = "", attention_bias: str = "",
    *, qkv_hidden_sizes: Sequence[int] = (), **options: int,
) -> list[str]:  # fmt: skip
    def thirds(stored: str) -> list[str]:
        if qkv_hidden_sizes:
            return op.several(3, "Split", stored, qkv_hidden_sizes, axis=-1)
        return op.several(3, "Split", stored, axis=-1, num_outputs=3)

    qkv = [biased(op, op.MatMul(x, w), b) for w, b in zip(thirds(weights), thirds(bias) if bias else [""] * 3)]
    y, k, v = _attend(op, qkv, [past and op.Gather(past, i) for i in (0, 1)], mask, attention_bias, **options)
    return [y, op.Concat(op.Unsqueeze(k, [0]), op.Unsqueeze(v, [0]), axis=0)]


@expansion(MICROSOFT)
def MultiHeadAttention(
    op: Writer, q: str, k: str, v: str, bias: str = "", mask: str = "", attention_bias: str = "", past_key: str = "",
    past_value: str = "",
    **options: int,
) -> list[str]:  # fmt: skip
    if not (k and v) or any(op.rank(x) not in (3, None) for x in (q, k, v)):
        raise error("only a separate query, key and value, each of rank 3, are supported")
    qkv = [op.Transpose(x, perm=[0, 1, 2]) if op.rank(x) is None else x for x in (q, k, v)]  # it checks the rank
    if bias:
        sizes = op.Concat(*(op.Shape(x, start=2) for x in qkv), axis=0)
        qkv = [op.Add(x, b) for x, b in zip(qkv, op.several(3, "Split", bias, sizes))]
    return _attend(op, qkv, [past_key, past_value], mask, attention_bias, **options)
