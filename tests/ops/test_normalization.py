"""The normalizations and Softmax."""

import numpy as np
import pytest

import cvdnn_onnx
from models import assert_close, node_model, randn
from one_node import assert_like_onnxruntime, assert_refused, floats, run, run_all

X = randn(2, 6, 3, 5)


def statistics(*shape):
    """A scale, bias, mean and variance."""
    return [abs(randn(*shape, seed=seed)) + 0.1 for seed in range(4)]


@pytest.mark.parametrize("shape", [(4, 6, 7), (2, 6, 3, 5), (1, 6, 2, 3, 4)])
def test_every_rank(shape):
    x, stored = randn(*shape) + 3, statistics(6)
    assert_like_onnxruntime("BatchNormalization", x, *stored, epsilon=0.01)
    assert_like_onnxruntime("InstanceNormalization", x, *stored[:2])
    assert_like_onnxruntime("GroupNormalization", x, *stored[:2], num_groups=3, opset=21)
    assert_like_onnxruntime("LayerNormalization", x, *statistics(*shape[1:])[:2], axis=1, outputs=3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-12)])
def test_other_types_keep_their_precision(dtype, tolerance):
    x, stored = X.astype(dtype), [v.astype(dtype) for v in statistics(6)]
    y = cvdnn_onnx.readNetFromONNX(node_model("BatchNormalization", x, *stored, epsilon=0.5)).forward(x)
    scale, bias, mean, variance = [v.astype(float)[:, None, None] for v in stored]
    assert y.dtype == dtype
    assert_close(y, (x - mean) / np.sqrt(variance + 0.5) * scale + bias, tolerance)


def test_old_batch_normalization():
    expected = run("BatchNormalization", X, *statistics(6))
    assert_close(run("BatchNormalization", X, *statistics(6), opset=1, consumed_inputs=[0], is_test=1), expected)
    assert_close(run("BatchNormalization", X, *statistics(6), opset=6), expected)
    assert_close(run("BatchNormalization", X, *statistics(6), opset=7, spatial=0), expected)  # as MXNet wrote it
    assert_like_onnxruntime("BatchNormalization", X, *statistics(6, 3, 5), opset=7, spatial=0)


def test_five_outputs_ask_for_the_statistics_of_the_batch():
    """PyTorch writes `track_running_stats=False` so, before opset 14."""
    scale, bias, _, _ = stored = statistics(6)
    y, _, _, mean, variance = run_all("BatchNormalization", X, *stored, opset=9, outputs=5)
    assert_close(mean, X.mean((0, 2, 3)))
    assert_close(variance, X.var((0, 2, 3)))
    assert_close(y, run("BatchNormalization", X, scale, bias, mean, variance))


def test_group_normalization_had_one_scale_per_group_in_opset_18():
    stored = statistics(2)[:2]
    expected = run("GroupNormalization", X, *[v.repeat(3) for v in stored], num_groups=2, opset=21)
    assert_close(run("GroupNormalization", X, *stored, num_groups=2, opset=18), expected)


def test_half_precision_squares_do_not_overflow():
    x, stored = (X * 1000).astype(np.float16), [v.astype(np.float16) for v in statistics(6)[:2]]
    expected = run("InstanceNormalization", x.astype(np.float32), *[v.astype(np.float32) for v in stored])
    assert_close(run("InstanceNormalization", x, *stored), expected, 1e-3)


def test_an_empty_batch():
    assert run("InstanceNormalization", X[:0], *statistics(6)[:2]).shape == X[:0].shape
    assert run("LayerNormalization", X[:0], randn(5)).shape == run("Softmax", X[:0], axis=0).shape == X[:0].shape


def test_lrn():
    for size in 1, 3, 99:
        assert_like_onnxruntime("LRN", X, size=size, alpha=2.0)
    even = run("LRN", floats([[1], [2], [3]]), size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_close(even, floats([[1 / 5], [2 / 13], [3 / 9]]))


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_softmax_flattened_before_opset_13(op, opset):
    assert_like_onnxruntime(op, X * 50, opset=opset)
    assert_like_onnxruntime(op, X, axis=2, opset=opset)


@pytest.mark.parametrize(
    ("message", "op", "stored", "attributes"),
    [
        ("6 channels, but the scale", "BatchNormalization", statistics(5), {}),
        ("6 channels, but the bias", "InstanceNormalization", [randn(6), randn(1)], {}),
        ("num_groups is 4", "GroupNormalization", statistics(6)[:2], {"num_groups": 4, "opset": 21}),
        ("num_groups is 0", "GroupNormalization", statistics(6)[:2], {"num_groups": 0, "opset": 21}),
        ("must broadcast", "LayerNormalization", [randn(2, 1, 1, 1, 5)], {}),
        ("size is 0", "LRN", [], {"size": 0}),
        ("axis 4 is out of range", "Softmax", [], {"axis": 4}),
    ],
)
def test_refusals(message, op, stored, attributes):
    assert_refused(message, op, X, *stored, **attributes)
