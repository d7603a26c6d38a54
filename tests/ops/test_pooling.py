"""Pooling and unpooling."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from models import assert_close, randn
from one_node import assert_like_onnxruntime, assert_refused, floats, ints, run, run_all


def random_window(rng):
    rank = rng.integers(1, 4)
    kernel = rng.integers(1, 4, rank)
    attributes = {"kernel_shape": kernel, "strides": rng.integers(1, 4, rank), "opset": 19}
    if rng.random() < 0.25:
        attributes |= {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]), "strides": (kernel + 1) // 2}
    else:
        pads = rng.integers(0, np.tile(kernel, 2))
        attributes |= {"pads": pads, "dilations": rng.integers(1, 3, rank), "ceil_mode": rng.integers(2)}
    return randn(2, 3, *rng.integers(5, 10, rank)), attributes


@pytest.mark.parametrize("seed", range(40))
def test_random_windows(seed):
    x, attributes = random_window(np.random.default_rng(seed))
    assert_like_onnxruntime("MaxPool", x, **attributes)
    assert_like_onnxruntime("MaxPool", x.round(), outputs=2, storage_order=seed % 2, **attributes)  # with ties
    assert_like_onnxruntime("AveragePool", x, count_include_pad=seed % 2, **attributes)


def test_what_ceil_mode_adds_is_not_counted_as_padding():
    y = run(
        "AveragePool",
        floats([[3, 3, 3, 3]]),
        kernel_shape=[3],
        strides=[2],
        pads=[1, 1],
        ceil_mode=1,
        count_include_pad=1,
    )
    assert_close(y, floats([[2, 3, 1.5]]))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_padding_never_wins_a_maximum(dtype):
    x = np.array([[[-128, -128, -5]]], dtype)
    y, indices = run_all("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs=2)
    assert_array_equal(y, np.array([[[-128, -128, -5, -5]]], dtype), strict=True)
    assert_array_equal(indices, [[[0, 0, 2, 2]]])


def test_a_huge_window_costs_no_more_than_its_pixels():
    y = run("MaxPool", np.array([[[1.0, 3, 2]]]), kernel_shape=[2 * 10**9 + 1], pads=[10**9] * 2)
    assert_array_equal(y, [[[3, 3, 3]]])


def test_half_precision_sums_do_not_overflow():
    x = np.full((1, 1, 40, 40), 1000, np.float16)
    assert run("GlobalAveragePool", x).item() == run("AveragePool", x, kernel_shape=[40, 40]).item() == 1000


def test_an_empty_batch():
    for op in "MaxPool", "AveragePool":
        assert run(op, randn(0, 2, 6, 6), kernel_shape=[2, 2], strides=[2, 2]).shape == (0, 2, 3, 3)


@pytest.mark.parametrize("sizes", [(7,), (5, 7), (3, 4, 5)])
def test_unpooling_puts_each_maximum_back_even_at_odd_sizes(sizes):
    x, window = abs(randn(2, 3, *sizes)), {"kernel_shape": [2] * len(sizes), "strides": [2] * len(sizes)}
    pooled, indices = run_all("MaxPool", x, outputs=2, **window)
    assert_array_equal(run("MaxUnpool", pooled, indices, ints(*x.shape), **window), np.where(np.isin(x, pooled), x, 0))


@pytest.mark.parametrize(
    ("message", "op", "stored", "attributes"),
    [
        (r"strides is \[0\]", "MaxPool", [], {"strides": [0]}),
        (r"dilations is \[-1\]", "MaxPool", [], {"dilations": [-1]}),
        (r"kernel_shape is \[2, 2\]", "AveragePool", [], {"kernel_shape": [2, 2]}),
        ("less than the kernel", "MaxPool", [], {"kernel_shape": [9]}),
        ("only padding", "AveragePool", [], {"pads": [2, 0]}),
        ("only padding", "MaxPool", [], {"pads": [0, 2]}),
        ("only padding", "MaxPool", [], {"pads": [4, 4], "dilations": [4]}),
        ("ceil_mode is 2", "MaxPool", [], {"ceil_mode": 2}),
        ("index 4 is out of range", "MaxUnpool", [ints([[0, 1, 4]])], {}),
        ("index -1 is out of range", "MaxUnpool", [ints([[0, 1, -1]])], {}),
        ("the indices are", "MaxUnpool", [ints([[0, 1]])], {}),
        ("output_shape is", "MaxUnpool", [ints([[0, 1, 2]]), ints(4)], {}),
    ],
)
def test_refusals(message, op, stored, attributes):
    assert_refused(message, op, randn(1, 1, 3), *stored, **{"kernel_shape": [2], **attributes})
