"""What ONNX's node tests leave out of the spectral, selecting, counting and p-norm ops."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto

import cvdnn_onnx as dnn
from models import assert_close, node_model, randn, run_onnxruntime
from one_node import assert_like_onnxruntime, assert_refused, floats, ints, run, run_all

X = randn(2, 3, 7, 6)
REPEATS = np.float32([[2, 1, 2], [0, 5, 0], [2, 1, 2]])


@pytest.mark.parametrize(
    "op, operands, attributes",
    [
        ("OneHot", [ints(0, -1, 7, -9, 2, 1).reshape(2, 3), ints(3), floats(-1, 4)], {"axis": 1}),
        ("OneHot", [floats(0.0, 2.0), np.float32(3), floats(0, 1)], {"axis": 0}),
        ("Hardmax", [X], {"axis": 1, "opset": 11}),
        ("Hardmax", [X.round()], {"axis": 1}),
        ("EyeLike", [X[0, 0]], {"k": -2, "dtype": TensorProto.INT64}),
        ("EyeLike", [X[0, 0]], {"k": 99}),
        ("Compress", [X, np.array([True, False, True])], {"axis": -1}),
        ("Compress", [X, np.array([True, False, True])], {"axis": 0}),
        ("Unique", [REPEATS], {"sorted": 0, "outputs": 4}),
        ("Unique", [REPEATS], {"axis": -1, "outputs": 4}),
        ("Unique", [REPEATS], {"axis": 0, "sorted": 0, "outputs": 4}),
        ("ReverseSequence", [X, ints(3, 2)], {"batch_axis": 0, "time_axis": 1}),
        ("ReverseSequence", [X, ints(1, 2, 2)], {}),
        ("LpPool", [X], {"kernel_shape": [3, 2], "pads": [1, 1, 0, 1], "strides": [2, 1], "p": 3}),
        ("LpPool", [X], {"kernel_shape": [2, 2], "strides": [2, 2], "dilations": [1, 2], "ceil_mode": 1, "opset": 18}),
        ("GlobalLpPool", [X], {"p": 1}),
        ("Det", [X[:, :, :6]], {}),
        ("BitShift", [np.uint8([[1], [200]]), np.uint8([0, 3, 7])], {"direction": "LEFT"}),
        ("MelWeightMatrix", [np.array(40), np.array(512), np.array(16000), np.float32(20), np.float32(8000)], {}),
        ("MelWeightMatrix", [np.array(80), np.array(63), np.array(22050), np.float32(0), np.float32(7600)], {}),
    ],
)
def test_like_onnxruntime(op, operands, attributes):
    assert_like_onnxruntime(op, *operands, **attributes)


@pytest.mark.parametrize("length", [None, 4, 9])
@pytest.mark.parametrize("axis", [0, 1, -2])
@pytest.mark.parametrize(
    "transform, inverse, onesided", [(np.fft.fft, 0, 0), (np.fft.ifft, 1, 0), (np.fft.rfft, 0, 1), (np.fft.irfft, 1, 1)]
)
def test_dft_pads_and_cuts_along_any_axis(transform, inverse, onesided, axis, length):
    x = randn(3, 5, 6, 1 if transform is np.fft.rfft else 2)
    expected = transform(x @ [1, 1j] if x.shape[-1] == 2 else x[..., 0], length, axis % 4)
    y = run("DFT", x, length and np.int64(length), np.int64(axis), inverse=inverse, onesided=onesided, opset=20)
    assert_close(y, np.stack([expected.real, expected.imag][: 1 if transform is np.fft.irfft else 2], -1))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_with_skips_and_weights(mode):
    x = np.random.default_rng(0).integers(-1, 2, (3, 30))
    pool = {"pool_int64s": [1, 0, 0, 0, 1, -1, -1, 0, 1], "ngram_counts": [0, 2, 6], "ngram_indexes": [0, 1, 2, 3, 4]}
    settings = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 40, "weights": [1.0, 2.0, 3.0, 4.0, 5.0]}
    assert_like_onnxruntime("TfIdfVectorizer", x, mode=mode, **pool, **settings)


def test_multinomial_draws_by_the_odds():
    x = np.log(np.float32([[1, 3, 1e-30], [1, 1, 2]])) + 500
    net = dnn.readNetFromONNX(node_model("Multinomial", x, sample_size=4000, seed=1.0))
    y = net.forward(x)
    assert y.dtype == np.int32 and np.array_equal(y, net.forward(x))
    shares = [np.bincount(row, minlength=3) / 4000 for row in y]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0.25, 0.25, 0.5]], atol=0.03)


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization_leaves_zeros_alone(p):
    x = X * (np.arange(6) > 0).astype("f")
    model = node_model("LpNormalization", x, axis=1, p=p)
    assert_close(dnn.readNetFromONNX(model).forward(x), *run_onnxruntime(model, {"x": x}))


def test_a_norm_whose_square_overflows():
    x = floats(3e30, 4e30)
    np.testing.assert_allclose(dnn.readNetFromONNX(node_model("LpNormalization", x)).forward(x), [0.6, 0.8], rtol=1e-6)
    np.testing.assert_allclose(run("GlobalLpPool", np.float16([[[300, 400]]])), 500)


def test_empty_tensors():
    assert [y.shape for y in run_all("Unique", floats(), outputs=4)] == [(0,)] * 4
    assert run("OneHot", ints(), ints(3), floats(0, 1)).shape == (0, 3)
    assert run("Hardmax", randn(2, 0)).shape == (2, 0)
    assert run("DFT", randn(0, 4, 2)).shape == (0, 4, 2)
    assert run("LpPool", randn(0, 1, 4), kernel_shape=[2]).shape == (0, 1, 3)


@pytest.mark.parametrize(
    "message, op, operands, attributes",
    [
        ("the limit is", "OneHot", [ints(1), ints(2**40), floats(0, 1)], {}),
        ("depth is 0", "OneHot", [ints(1), ints(0), floats(0, 1)], {}),
        ("the limit is", "DFT", [randn(1, 4, 2), np.int64(2**40)], {}),
        ("needs a last axis of 1", "DFT", [randn(1, 4, 2)], {"onesided": 1}),
        ("holds the real and imaginary", "DFT", [randn(1, 4, 2)], {"axis": -1}),
        ("sequence_lens holds 3", "ReverseSequence", [X, ints(1, 3, 1)], {}),
        ("square matrices", "Det", [X], {}),
        ("p is 3", "LpNormalization", [X], {"p": 3}),
        ("is int64, but LpNormalization takes", "LpNormalization", [ints(3, 4)], {}),
        ("p is 0", "GlobalLpPool", [X], {"p": 0}),
        ("must be finite", "Multinomial", [np.float32([[np.nan, 0]])], {}),
        ("half the rate", "MelWeightMatrix", [*map(np.array, (8, 16, 8000)), np.float32(0), np.float32(5000)], {}),
    ],
)
def test_refusals(message, op, operands, attributes):
    assert_refused(message, op, *operands, **attributes)


def bytes_of(*shape):
    return (abs(randn(*shape)) * 50).astype(np.uint8)


@pytest.mark.parametrize(
    "op, make, stored, attributes",
    [
        ("OneHot", lambda n: np.arange(n), [ints(5), floats(0, 1)], {}),
        ("DFT", lambda n: randn(2, n, 1), [], {"onesided": 1}),
        ("EyeLike", lambda n: randn(n, 5), [], {}),
        ("Hardmax", lambda n: randn(n, 5), [], {}),
        ("LpPool", lambda n: randn(1, 2, n), [], {"kernel_shape": [2]}),
        ("RoiAlign", lambda n: randn(1, 2, n, n), [floats(0, 0, 3, 3)[None], ints(0)], {}),
        ("MatMulInteger", lambda n: bytes_of(n, 4), [bytes_of(4, 3), np.uint8(1), bytes_of(3)], {}),
        ("ConvInteger", lambda n: bytes_of(1, 2, n), [bytes_of(3, 2, 2), np.uint8(1), bytes_of(3)], {}),
        ("DynamicQuantizeLinear", lambda n: randn(n), [], {}),
    ],
)
def test_one_net_takes_many_sizes(op, make, stored, attributes):
    net = dnn.readNetFromONNX(node_model(op, make(3), *stored, **attributes))
    for n in range(3, 9):
        np.testing.assert_array_equal(net.forward(make(n)), run(op, make(n), *stored, **attributes), strict=True)


@pytest.mark.parametrize(
    "op, operands, size",
    [
        ("NonZero", [np.ones(1000, np.uint8)], "8,000"),
        ("Unique", [np.ones(1000, np.uint8)], "8,000"),
        ("NonMaxSuppression", [randn(1, 2, 4), randn(1, 200, 2), ints(2**63 - 1), None, floats(-9)], "4,800"),
    ],
)
def test_a_result_whose_size_depends_on_data_is_held_to_the_limit(op, operands, size):
    limits = dnn.getLimits()
    dnn.setLimits(tensor_bytes=4000)
    try:
        assert_refused(f"needs {size} bytes, but the limit is 4,000", op, *operands)
    finally:
        dnn.setLimits(**limits)


def test_mean_variance_normalization_over_an_empty_list_of_axes_takes_them_all():
    model = node_model("MeanVarianceNormalization", X)
    model.graph.node[0].attribute.add(name="axes", type=AttributeProto.INTS)
    assert_close(dnn.readNetFromONNX(model).forward(X), (X - X.mean()) / X.std())
