"""onnxruntime's attention ops and rotary embedding, in each of their forms, against onnxruntime."""

import numpy as np
import pytest
from foreign import assert_agrees, assert_refused, assert_same, foreign_model, run, run_theirs

import cvdnn_onnx as dnn
from models import randn, run_onnxruntime

LOWEST = float(np.finfo(np.float32).min)
X, WEIGHTS, BIAS = randn(2, 4, 16), randn(16, 48) / 4, randn(48)
Q, K, V = randn(3, 2, 4, 16)
MASKS = {
    "none": None,
    "lengths": np.int32([4, 2]),
    "no key at all": np.int32([0, 9]),
    "ends and starts": np.int32([4, 3, 2, 0]),
    "lengths and offsets": np.int32([2, 3, 0, 4, 8, 0, 4, 8]),
    "padded on the left": np.int32([[0, 0, 1, 1], [1, 2, -1, 1]]),
    "for each query": (randn(2, 4, 4) > 0).astype(np.int32) | np.eye(4, dtype=np.int32),
}
# A row whose keys are all masked adds -10000 to each score, and so keeps only three of its decimals.
MASKED_ROW = 1e-3


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_every_form_of_mask(mask, causal):
    options = {"num_heads": 2, "unidirectional": causal, "tolerance": MASKED_ROW}
    assert_agrees("Attention", X, WEIGHTS, BIAS, MASKS[mask], **options)
    if mask != "ends and starts":
        assert_agrees("MultiHeadAttention", Q, K, V, BIAS, MASKS[mask], **options)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("hidden", [-2.0, LOWEST])
def test_the_value_of_a_masked_key(hidden, causal):
    mask = MASKS["padded on the left"]
    assert_agrees(
        "MultiHeadAttention", Q, K, V, None, mask, num_heads=2, mask_filter_value=hidden, unidirectional=causal
    )


@pytest.mark.parametrize("mask", [np.int32([[0], [1]]), np.int32([[0]])])
def test_one_value_for_all_keys_hides_none(mask):
    assert_agrees("Attention", X, WEIGHTS, BIAS, mask, num_heads=2)


@pytest.mark.parametrize("queries, keys, past", [(4, 6, 0), (4, 2, 0), (1, 6, 0), (1, 1, 3), (2, 2, 3), (2, 4, 3)])
def test_causal_queries_count_from_the_end_of_the_past(queries, keys, past):
    cache = randn(2, 2, 2, past, 8) if past else [None, None]
    operands = randn(2, queries, 16), *randn(2, 2, keys, 16), None, None, None, *cache
    assert_agrees("MultiHeadAttention", *operands, num_heads=2, unidirectional=1, outputs="ykv" if past else "y")


@pytest.mark.parametrize("shape", [(1, 1, 4, 7), (2, 1, 4, 7), (1, 2, 4, 7)])
def test_a_past_with_a_mask_and_a_bias_on_the_scores(shape):
    past, mask = randn(2, 2, 2, 3, 8), np.int32([[1] * 7, [0] + [1] * 6])
    assert_agrees("MultiHeadAttention", Q, K, V, BIAS, mask, randn(*shape), *past, num_heads=2, outputs="ykv")
    assert_agrees("Attention", X, WEIGHTS, BIAS, mask, past, num_heads=2, scale=0.2, outputs="yp")


def test_the_scores_as_an_output():
    operands = Q, K, V, None, MASKS["lengths"], randn(1, 2, 4, 4), *randn(2, 2, 2, 0, 8)
    model, feeds = foreign_model("MultiHeadAttention", operands, "ykvs", num_heads=2, mask_filter_value=-3.0)
    model.graph.output[3].type.tensor_type.elem_type = 1  # onnxruntime does not infer it
    assert_same(dnn.readNetFromONNX(model).forward(feeds, list("ykvs")), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("bias", [None, BIAS])
def test_cross_attention_from_a_cache(bias):
    assert_agrees("MultiHeadAttention", Q, *randn(2, 2, 2, 5, 8), bias, np.int32([5, 3]), num_heads=2)


@pytest.mark.parametrize("shape", [(2, 5, 16), (2, 2, 5, 8)])
@pytest.mark.parametrize("bias", [None, BIAS])
def test_keys_whose_rank_only_a_run_tells(shape, bias):
    model, feeds = foreign_model("MultiHeadAttention", [Q, *randn(2, *shape), bias], num_heads=2)
    expected = run_onnxruntime(model, feeds)
    for x in model.graph.input:
        x.type.tensor_type.ClearField("shape")
    assert_same([dnn.readNetFromONNX(model).forward(feeds)], expected)


def test_values_of_another_width():
    assert_agrees("MultiHeadAttention", Q, K, randn(2, 4, 6), randn(38), num_heads=2)


def test_packed_operands_equal_separate_ones():
    """onnxruntime has these forms only on a GPU."""
    expected = run_theirs("MultiHeadAttention", Q, K, V, BIAS, num_heads=2)
    packed = np.stack([x.reshape(2, 4, 2, 8) for x in (Q, K, V)], 3)
    assert_same(run("MultiHeadAttention", packed, None, None, BIAS, num_heads=2), expected)
    assert_same(run("MultiHeadAttention", Q, packed[:, :, :, 1:], None, BIAS, num_heads=2), expected)


def test_half_precision_keeps_its_type_and_hides_masked_keys():
    half = [x.astype(np.float16) for x in (Q, K, V)]
    options = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -1e9}
    [expected] = run_theirs("MultiHeadAttention", *np.float32(half), None, MASKS["padded on the left"], **options)
    results = run("MultiHeadAttention", *half, None, MASKS["padded on the left"], **options)
    assert_same(results, [expected.astype(np.float16)], 1e-3)


PART = {"num_heads": 2, "rotary_embedding_dim": 4}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 32), (2, 2, 3, 16)])
@pytest.mark.parametrize("ids", [[4], [[5, 0, 2], [1, 1, 7]]])
@pytest.mark.parametrize("width, options", [(8, {}), (2, PART | {"scale": 2.0}), (8, PART | {"is_packed_batching": 1})])
def test_rotary_embedding(shape, ids, interleaved, width, options):
    assert_agrees(
        "RotaryEmbedding", randn(*shape), np.int64(ids), *randn(2, 8, width), interleaved=interleaved, **options
    )


HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": "ykv"}
ANGLES = randn(2, 12, 8)


def step(new, lengths, room, packed=False):
    """GroupQueryAttention's first seven operands, for sequences of these lengths with the new tokens."""
    batch = len(lengths)
    qkv = [randn(batch, new, 64), *randn(2, batch, new, 32)]
    past = [None, None] if room is None else randn(2, batch, 2, room, 16)
    qkv = [np.concatenate(qkv, 2), None, None] if packed else qkv
    return *qkv, *past, np.int32(lengths) - 1, np.int32(max(lengths))


STEPS = {
    "a prompt without a past": (4, [4, 4], None),
    "a prompt with an empty past": (4, [4], 0),
    "prompts of unequal lengths": (6, [6, 2], 0),
    "a token": (1, [6, 6], 5),
    "tokens of unequal sequences": (1, [3, 6], 5),
    "a second prompt": (3, [8], 5),
    "a cache with room to spare": (1, [4, 6], 10),
}
OPTIONS = {
    "plain": {},
    "rotary": {"do_rotary": 1},
    "interleaved, in a window": {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
    "capped": {"softcap": 1.5, "scale": 0.7},
    "smooth": {"smooth_softmax": 1},
    "not causal": {"causal": 0},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", STEPS)
def test_group_query_attention(name, options):
    angles = ANGLES if "do_rotary" in OPTIONS[options] else ()
    operands = step(*STEPS[name], packed=options in ("rotary", "capped"))
    assert_agrees("GroupQueryAttention", *operands, *angles, **HEADS, **OPTIONS[options])


@pytest.mark.parametrize("name", ["a prompt without a past", "tokens of unequal sequences", "a second prompt"])
@pytest.mark.parametrize("heads", [1, 4])
def test_given_positions_a_bias_and_sinks(name, heads):
    new, lengths, _ = STEPS[name]
    ids = np.arange(len(lengths) * new).reshape(-1, new)[:, ::-1] + 2
    bias = randn(len(lengths), heads, new, max(lengths))
    operands = *step(*STEPS[name]), *ANGLES, ids, bias, randn(4)
    assert_agrees("GroupQueryAttention", *operands, **HEADS, do_rotary=1, softcap=2.0)


def test_a_part_of_each_head_is_rotated():
    operands = randn(1, 3, 128), *randn(2, 1, 3, 64), None, None, np.int32([2]), np.int32([3]), *ANGLES
    assert_agrees("GroupQueryAttention", *operands, **HEADS, do_rotary=1)


@pytest.mark.parametrize("new", [1, 3])
def test_a_layer_that_shares_another_layers_cache(new):
    q, k, v, *others = step(new, [5], 5)
    operands = q, k[:, :0], v[:, :0], *others, *ANGLES
    expected = run_theirs("GroupQueryAttention", *operands, **HEADS, do_rotary=1)
    assert_same(run("GroupQueryAttention", *operands, **HEADS, do_rotary=1), expected)


def test_chunks_that_are_padded_at_their_end():
    operands = *step(3, [7, 4], 10), *ANGLES, *[None] * 7, np.int32([3, 1])
    expected = run_theirs("GroupQueryAttention", *operands, **HEADS, do_rotary=1)
    y, keys, _ = run("GroupQueryAttention", *operands, **HEADS, do_rotary=1)
    assert_same([y[0], y[1, :1], keys[1, :, :4]], [expected[0][0], expected[0][1, :1], expected[1][1, :, :4]])


def test_queries_and_keys_are_normalized_before_they_are_rotated():
    def normalized(x, weight):
        heads = x.reshape(*x.shape[:2], -1, 16)
        return (heads / np.sqrt((heads**2).mean(3, keepdims=True) + 1e-6) * weight).reshape(x.shape)

    q, k, *others = *step(3, [8], 5), *ANGLES
    weights = randn(2, 16)
    expected = run_theirs("GroupQueryAttention", *map(normalized, (q, k), weights), *others, **HEADS, do_rotary=1)
    assert_same(run("GroupQueryAttention", q, k, *others, *[None] * 5, *weights, **HEADS, do_rotary=1), expected)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-5), (np.float16, 3e-3)])
def test_one_net_reads_a_prompt_and_then_generates(dtype, tolerance):
    def operands(*sizes):
        return [x.astype(dtype) if x.dtype.kind == "f" else x for x in (*step(*sizes), *randn(2, 40, 8) / 2)]

    model, _ = foreign_model("GroupQueryAttention", operands(1, [1], 0), **HEADS, do_rotary=1)
    for x, axis in zip(model.graph.input, [1, 1, 1, 2, 2]):
        x.type.tensor_type.shape.dim[axis].dim_param = f"length of {x.name}"
    net = dnn.readNetFromONNX(model)
    for new, total in (20, 20), (1, 21), (1, 22), (1, 23), (1, 24), (9, 33), (1, 1):
        feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(operands(new, [total], total - new))}
        assert_same(net.forward(feeds, list("ykv")), run_onnxruntime(model, feeds), tolerance)


@pytest.mark.parametrize(
    "message, operands, options",
    [
        ("seqlens_k holds 5, but must be from 0 to 3", [*step(1, [6], 5)[:6], np.int32(4)], {}),
        ("5 earlier tokens, but the past holds 2", step(1, [6], 2), {}),
        ("position_ids holds 12, but must be from 0 to 11", [*step(1, [13], 12), *ANGLES], {"do_rotary": 1}),
        ("cos_cache or sin_cache is omitted", step(1, [6], 5), {"do_rotary": 1}),
        ("k_quant_type = 'PER_TENSOR' is not supported", step(1, [6], 5), {"k_quant_type": "PER_TENSOR"}),
        (r"input 12 \(k_scale\) is not supported", [*step(1, [6], 5), *[None] * 5, randn(1)], {}),
    ],
)
def test_what_group_query_attention_refuses(message, operands, options):
    assert_refused(message, "GroupQueryAttention", *operands, **HEADS, **options)


def test_what_the_others_refuse():
    assert_refused(r"the mask has shape \(3,\)", "Attention", X, WEIGHTS, BIAS, np.int32([1, 2, 3]), num_heads=2)
    assert_refused("do_rotary = 1 is not supported", "Attention", X, WEIGHTS, BIAS, num_heads=2, do_rotary=1)
    shared = Q, K, V, None, None, None, *randn(2, 2, 2, 9, 8), np.int32(3)
    assert_refused(r"input 8 \(past_sequence_length\) is not supported", "MultiHeadAttention", *shared, num_heads=2)
    assert_refused("position_ids holds -1", "RotaryEmbedding", X, np.int64([-1]), *ANGLES)
