"""onnxruntime's attention ops, and the rotary embedding that goes with them.

Queries, keys and values come as (batch, length, heads * size), and are multiplied as (batch, heads, length, size).
"""

from collections.abc import Sequence
from typing import Literal

from cvdnn_layers.base import error
from cvdnn_layers.ops.operands import Flag, Positive
from cvdnn_onnx.importer.expansions.forms import Lacking, Omittable
from cvdnn_onnx.importer.expansions.fused import biased
from cvdnn_onnx.importer.expansions.writer import END, MICROSOFT, Value, Writer, expansion
from cvdnn_onnx.importer.protos import pb

INT64 = pb.TensorProto.INT64


def _split_heads(op: Writer, x: str, heads: int) -> str:
    return op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _join_heads(op: Writer, x: str) -> str:
    return op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def _scaled(op: Writer, scores: str, q: str, scale: float) -> str:
    """A scale of 0 stands for 1 / sqrt(a head's size)."""
    if scale:
        return op.Mul(scores, scale)
    return op.Div(scores, op.Sqrt(op.CastLike(op.size(q, -1), q)))


def _check_together(**operands: str) -> None:
    if any(operands.values()) and not all(operands.values()):
        raise error(f"{' and '.join(operands)} must be given together")


def _attend(
    op: Writer, q: str, k: str, v: str, past: Sequence[str], mask: str, bias: str,
    *, causal: int, scale: float, hidden: float,
) -> list[str]:  # fmt: skip
    """The result, the keys and values so far, and the scores before the softmax."""
    new_keys = k
    if any(past):
        k = op.Concat(past[0], k, axis=2)
        v = op.Concat(past[1], v, axis=2)
    scores = _scaled(op, op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), q, scale)
    scores = biased(op, scores, bias)
    if mask or causal:
        added = op.PaddingMask(op.Shape(q), op.Shape(new_keys), op.Shape(k), mask, hidden=hidden, causal=causal)
        scores = op.Add(scores, op.CastLike(added, q))
    return [_join_heads(op, op.MatMul(op.Softmax(scores), v)), k, v, scores]


@expansion(MICROSOFT)
def Attention(
    op: Writer, x: str, weights: str, bias: str = "", mask_index: str = "", past: str = "", attention_bias: str = "",
    past_sequence_length: Lacking = "",
    *, num_heads: Positive, qkv_hidden_sizes: Sequence[int] = (), unidirectional: int = 0, scale: float = 0.0,
    mask_filter_value: float = -10000.0, past_present_share_buffer: Literal[0] = 0, do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
) -> list[str]:  # fmt: skip
    def thirds(stored: str) -> list[str]:
        if qkv_hidden_sizes:
            return op.several(3, "Split", stored, qkv_hidden_sizes, axis=-1)
        return op.several(3, "Split", stored, axis=-1, num_outputs=3)

    biases = thirds(bias) if bias else ["", "", ""]
    q, k, v = (_split_heads(op, biased(op, op.MatMul(x, w), b), num_heads) for w, b in zip(thirds(weights), biases))
    earlier = [op.Gather(past, 0), op.Gather(past, 1)] if past else []
    y, k, v, _ = _attend(
        op, q, k, v, earlier, mask_index, attention_bias,
        causal=int(unidirectional == 1), scale=scale, hidden=mask_filter_value,
    )  # fmt: skip
    return [y, op.Concat(op.Unsqueeze(k, [0]), op.Unsqueeze(v, [0]), axis=0)]


def _unstacked(op: Writer, packed: str, count: int) -> list[str]:
    """From (batch, length, heads, count, size) to so many of (batch, length, heads * size)."""
    checked = op.Transpose(packed, perm=[0, 1, 2, 3, 4])  # it refuses another rank
    return [op.Reshape(x, [0, 0, -1]) for x in op.several(count, "Split", checked, [1] * count, axis=3)]


def _of_rank_3(op: Writer, name: str, x: str) -> str:
    rank = op.rank(x)
    if rank not in (3, None):
        raise error(f"its {name} has rank {rank}, but must be (batch, length, width) in this form")
    return x if rank else op.Transpose(x, perm=[0, 1, 2])  # it refuses another rank


def _with_biases(op: Writer, qkv: Sequence[str], bias: str) -> Sequence[str]:
    if not bias:
        return qkv
    widths = op.Concat(*(op.size(x, 2) for x in qkv), axis=0)
    return [op.Add(x, part) for x, part in zip(qkv, op.several(3, "Split", bias, widths))]


def _heads_of_either_rank(op: Writer, x: str, bias: str, heads: int) -> str:
    """Where only a run tells whether keys are (batch, length, heads * size), or come from a cache and need nothing.

    Both are seen as (batch, outer, length, inner, size), where one of outer and inner is the heads and the other 1.
    """
    batch = op.size(x, 0)
    length = op.size(x, -2)
    outer = op.ReduceProd(op.Shape(x, start=1, end=-2))
    inner = op.Div([heads], outer)
    size = op.Div(op.size(x, -1), inner)
    parts = op.Transpose(op.Reshape(x, op.Concat(batch, outer, length, inner, size, axis=0)), perm=[0, 1, 3, 2, 4])
    y = op.Reshape(parts, op.Concat(batch, [heads], length, size, axis=0))
    if not bias:
        return y
    is_new = op.Equal(op.Size(op.Shape(x)), 3)
    return op.Add(y, op.Where(is_new, op.Reshape(bias, [heads, 1, -1]), op.CastLike(0, x)))


@expansion(MICROSOFT)
def MultiHeadAttention(
    op: Writer, query: str, key: str = "", value: str = "", bias: str = "", key_padding_mask: str = "",
    attention_bias: str = "", past_key: str = "", past_value: str = "", past_sequence_length: Lacking = "",
    cache_indirection: Lacking = "",
    *, num_heads: Positive, unidirectional: int = 0, scale: float = 0.0, mask_filter_value: float = -10000.0,
) -> list[str]:  # fmt: skip
    _check_together(past_key=past_key, past_value=past_value)
    if value and not key:
        raise error("it has a value, but no key")
    if not key:
        q, k, v = (_split_heads(op, x, num_heads) for x in _with_biases(op, _unstacked(op, query, 3), bias))
    elif not value or 3 in (op.rank(key), op.rank(value)):
        others = [_of_rank_3(op, "key", key), _of_rank_3(op, "value", value)] if value else _unstacked(op, key, 2)
        plain = _with_biases(op, [_of_rank_3(op, "query", query), *others], bias)
        q, k, v = (_split_heads(op, x, num_heads) for x in plain)
    else:
        query = _of_rank_3(op, "query", query)
        width = op.size(query, 2)
        q = _split_heads(op, biased(op, query, bias and op.Slice(bias, [0], width)), num_heads)
        k, v = key, value  # cross-attention's, from a cache: they have their bias and their heads already
        if 4 not in (op.rank(key), op.rank(value)):
            value_starts = op.Add(width, width)
            k = _heads_of_either_rank(op, key, bias and op.Slice(bias, width, value_starts), num_heads)
            v = _heads_of_either_rank(op, value, bias and op.Slice(bias, value_starts, [END]), num_heads)
    return _attend(
        op, q, k, v, [past_key, past_value], key_padding_mask, attention_bias,
        causal=int(unidirectional == 1), scale=scale, hidden=mask_filter_value,
    )  # fmt: skip


def _rotated(op: Writer, x: str, cos: str, sin: str, interleaved: int, whole: bool) -> str:
    """Turns pairs along the last axis, one for each angle. What lies beyond those pairs passes unchanged.

    With 3 angles the pairs are (0, 3), (1, 4), (2, 5), or if interleaved (0, 1), (2, 3), (4, 5).
    `whole` promises that nothing lies beyond them.
    """
    half = op.size(cos, -1)
    width = op.Add(half, half)
    if interleaved:
        a, b = (op.Slice(x, [first], width, [-1], [2]) for first in (0, 1))
    else:
        a = op.Slice(x, [0], half, [-1])
        b = op.Slice(x, half, width, [-1])
    turned = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(b, cos), op.Mul(a, sin))]
    if interleaved:
        pairs = op.Concat(*(op.Unsqueeze(part, [-1]) for part in turned), axis=-1)
        turned = [op.Reshape(pairs, op.Concat(op.Shape(x, end=-1), width, axis=0), allowzero=1)]
    if not whole:
        turned.append(op.Slice(x, width, [END], [-1]))
    return op.Concat(*turned, axis=-1)


@expansion(MICROSOFT)
def RotaryEmbedding(
    op: Writer, x: str, position_ids: str, cos_cache: str, sin_cache: str,
    *, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0, is_packed_batching: int = 0,
    scale: float = 1.0,
) -> str:  # fmt: skip
    """x is (batch, length, heads * size) or (batch, heads, length, size). onnxruntime's kernels ignore `scale`."""
    if rotary_embedding_dim < 0 or rotary_embedding_dim % 2 or (rotary_embedding_dim and num_heads < 1):
        raise error(f"rotary_embedding_dim is {rotary_embedding_dim}, but must be even, and needs num_heads")
    rows = op.RotaryPositions(op.Shape(x), op.Shape(cos_cache), position_ids)
    tables = [cos_cache, sin_cache]
    if rotary_embedding_dim:  # onnxruntime reads a table as rows of this length, even if its own are longer
        shape = op.Concat(op.size(cos_cache, 0), [rotary_embedding_dim // 2], axis=0)
        tables = [op.Reshape(op.Slice(op.Reshape(table, [-1]), [0], op.ReduceProd(shape)), shape) for table in tables]
    cos, sin = (op.Gather(table, rows) for table in tables)
    if num_heads > 0:
        width = op.Mul(op.ReduceProd(op.Shape(x, start=1, end=-2)), op.size(x, -1))  # of all the heads together
        size = op.Div(width, [num_heads])
    else:
        size = op.Mul(op.size(cos_cache, 1), [2])
    by_head = op.Concat(op.Shape(x, end=-1), op.Div(op.size(x, -1), size), size, axis=0)
    y = _rotated(op, op.Reshape(x, by_head, allowzero=1), cos, sin, interleaved, whole=not rotary_embedding_dim)
    return op.Reshape(y, op.Shape(x), allowzero=1)


def _given_positions(op: Writer, position_ids: str, positions: str, total: str) -> str:
    """A first prompt, which is as long as the total, counts on from the first of the ids alone."""
    first = op.Slice(op.Reshape(op.Cast(position_ids, to=INT64), [-1]), [0], [1])
    is_prompt = op.Equal(op.size(positions, 1), total)
    return op.Where(is_prompt, op.Add(positions, first), op.Cast(position_ids, to=INT64))


def _turns_whole_heads(op: Writer, past_key: str, cos_cache: str) -> bool:
    """Going by declared sizes. Should a run bring others, its keys do not fit its past, and are refused."""
    past = op.known_shape(past_key) if past_key else None
    table = op.known_shape(cos_cache)
    if not past or not table or table[-1] is None:
        return False
    return past[-1] == 2 * table[-1]


def _softmax_with_sink(op: Writer, scores: str, sink: Value) -> str:
    """One more score in each row takes its share, and is then dropped."""
    column = op.Expand(op.CastLike(sink, scores), op.Concat(op.Shape(scores, end=-1), [1], axis=0))
    return op.Slice(op.Softmax(op.Concat(scores, column, axis=-1)), [0], [-1], [-1])


@expansion(MICROSOFT)
def GroupQueryAttention(
    op: Writer, query: str, key: Omittable, value: Omittable, past_key: Omittable, past_value: Omittable,
    seqlens_k: str, total_sequence_length: str, cos_cache: str = "", sin_cache: str = "", position_ids: str = "",
    attention_bias: str = "", head_sink: str = "", k_scale: Lacking = "", v_scale: Lacking = "",
    q_norm_weight: str = "", k_norm_weight: str = "", query_seqlens: str = "",
    *, num_heads: Positive, kv_num_heads: Positive, scale: float = 0.0, softcap: float = 0.0, causal: Flag = 1,
    local_window_size: int = -1, do_rotary: int = 0, rotary_interleaved: int = 0, smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6, q_norm_epsilon: float | None = None, k_norm_epsilon: float | None = None,
    qk_output: Literal[0] = 0, sliding_window_cache: Literal[0] = 0, kv_cache_bit_width: int = 0,
    k_quant_type: Literal["NONE"] = "NONE", v_quant_type: Literal["NONE"] = "NONE",
) -> list[str]:  # fmt: skip
    """The heads that share a key and a value form a group, with an axis of its own, so that neither is repeated."""
    _check_together(key=key, value=value)
    _check_together(past_key=past_key, past_value=past_value)
    _check_together(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if num_heads % kv_num_heads:
        raise error(f"num_heads is {num_heads}, but must be a multiple of kv_num_heads, {kv_num_heads}")
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise error(f"local_window_size is {local_window_size}, but must be -1, or positive in a causal node")
    if do_rotary == 1 and not (cos_cache and sin_cache):
        raise error("do_rotary is 1, but cos_cache or sin_cache is omitted")

    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key:
        q, k, v = (_split_heads(op, x, heads) for x, heads in zip((query, key, value), counts))
    else:
        q, k, v = op.several(3, "Split", _split_heads(op, query, sum(counts)), counts, axis=1)
    if q_norm_weight:
        q = op.RMSNormalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = op.RMSNormalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    total = op.Reshape(op.Cast(total_sequence_length, to=INT64), [1])
    positions = op.TokenPositions(op.Shape(q), seqlens_k, total, query_seqlens)
    if do_rotary == 1:
        ids = _given_positions(op, position_ids, positions, total) if position_ids else positions
        rows = op.Squeeze(op.RotaryPositions(op.Shape(q), op.Shape(cos_cache), ids), [-1])
        whole = _turns_whole_heads(op, past_key, cos_cache)
        q = _rotated(op, q, op.Gather(cos_cache, rows), op.Gather(sin_cache, rows), rotary_interleaved, whole)
        rows = op.Slice(rows, [0], op.size(k, 2), [2])  # none, where the layer shares another's cache
        k = _rotated(op, k, op.Gather(cos_cache, rows), op.Gather(sin_cache, rows), rotary_interleaved, whole)
    present_key = op.AppendToCache(k, positions, total, past_key)
    present_value = op.AppendToCache(v, positions, total, past_value)

    def in_use(x: str, axis: int) -> str:
        """A cache may have room for more than the total."""
        return op.Slice(x, [0], total, [axis])

    def grouped(x: str, groups: Value) -> str:
        return op.Reshape(x, op.Concat([0], groups, [-1], op.Shape(x, start=2), axis=0))

    k, v = (op.Unsqueeze(in_use(x, 2), [2]) for x in (present_key, present_value))
    scores = op.MatMul(grouped(q, [kv_num_heads]), op.Transpose(k, perm=[0, 1, 2, 4, 3]))
    scores = _scaled(op, scores, q, scale)
    if softcap > 0:
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    added = op.CastLike(op.CacheMask(positions, seqlens_k, total, causal=causal, window=local_window_size), q)
    if attention_bias:  # it has a matrix for each head, or one for all
        added = op.Add(added, grouped(in_use(attention_bias, 3), op.Min(op.size(attention_bias, 1), [kv_num_heads])))
    scores = op.Add(scores, added)
    if head_sink:
        shares = _softmax_with_sink(op, scores, op.Reshape(head_sink, [kv_num_heads, -1, 1, 1]))
    elif smooth_softmax == 1:
        shares = _softmax_with_sink(op, scores, 0)
    else:
        shares = op.Softmax(scores)
    y = op.Reshape(op.Transpose(op.MatMul(shares, v), perm=[0, 3, 1, 2, 4]), [0, 0, -1])
    if local_window_size > 0:  # padding whose window lies wholly beyond its sequence gives zeros
        beyond_end = op.Sub(positions, op.Reshape(op.Cast(seqlens_k, to=INT64), [-1, 1]))
        y = op.Where(op.Unsqueeze(op.Less(beyond_end, local_window_size), [2]), y, op.CastLike(0, y))
    return [y, present_key, present_value]
