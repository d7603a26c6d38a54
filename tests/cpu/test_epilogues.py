"""Every head with elementwise layers fused after it, whose operands broadcast in every way."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cvdnn_layers.ops  # noqa: F401
from cvdnn_layers.base import create
from cvdnn_layers.cpu import products
from cvdnn_layers.fused import Fused
from geometries import Case
from guarded import run_guarded
from models import assert_close, randn


def sliding(op, x, weights, **attributes):
    case = Case(op, x, weights, attributes)
    return case.layer(), *case.arrays()


# The algorithm that each is here for, the head and its operands.
HEADS = [
    ("direct", *sliding("Conv", (2, 4, 3, 5, 21), (6, 2, 2, 3, 3), group=2, strides=[1, 2, 2])),
    ("direct", *sliding("Conv", (2, 3, 37, 1), (5, 3, 3, 1), strides=[2, 1])),
    ("gemm", *sliding("Conv", (2, 5, 3, 4, 16), (7, 5, 1, 1, 1))),
    ("winograd", *sliding("Conv", (2, 128, 21, 35), (48, 128, 3, 3))),
    ("depthwise", *sliding("Conv", (2, 3, 11, 21), (6, 1, 3, 3), group=3)),
    ("over the batch", *sliding("Conv", (3, 5, 2, 3), (19, 5, 2, 3))),
    ("over the batch", *sliding("ConvTranspose", (3, 5, 1, 1), (5, 7, 4, 3))),
    ("phases", *sliding("ConvTranspose", (2, 4, 5, 19), (4, 3, 2, 3), group=2, strides=[2, 3], pads=[1, 1, 0, 0])),
    ("overlap-add", *sliding("ConvTranspose", (2, 4, 2, 3, 19), (4, 3, 2, 3, 3), group=2, strides=[1, 2, 2])),
    ("gemm", create("MatMul", {}), randn(2, 3, 5, 7), randn(7, 19)),
    ("gemm", create("MatMul", {}), randn(2, 1, 1, 7), randn(3, 7, 19)),
    ("gemm", create("Gemm", {"transB": 1, "alpha": 0.5}), randn(11, 7), randn(19, 7), randn(19)),
    # A norm takes one step or two, by how the operand varies.
    ("", create("InstanceNormalization", {}), randn(2, 3, 5, 19), randn(3), randn(3, seed=1)),
    ("moments", create("GroupNormalization", {"num_groups": 2}), randn(2, 6, 19), randn(6), randn(6, seed=1)),
    ("", create("LayerNormalization", {}), randn(2, 3, 19), randn(19), randn(19, seed=1)),
    ("sliding", create("MaxPool", {"kernel_size": 3, "stride": 2}), randn(2, 2, 11, 39)),
    ("sliding", create("AveragePool", {"kernel_size": 3, "pad": 1}), randn(2, 2, 5, 19)),
    ("resample", create("Resize", {"mode": "linear"}), randn(2, 3, 4, 9), None, np.float32([1, 1, 2, 2])),
]


@pytest.mark.parametrize("way", HEADS, ids=lambda way: f"{way[1].type}, {way[0]}")
@settings(max_examples=6)
@given(data=st.data())
def test_a_head_with_an_epilogue(way, data):
    algorithm, head, *inputs = way
    (result,) = head.evaluate(*inputs)
    shape = [data.draw(st.sampled_from([size, 1])) for size in result.shape]
    other = np.asarray(randn(*shape[data.draw(st.integers(0, result.ndim)) :], seed=2))
    count = len(inputs)
    own = tuple(None if x is None else i for i, x in enumerate(inputs))
    layer = Fused([(head, own), (create("Sub", {}), (count, count + 1)), (create("Abs", {}), (count + 2,))])
    with mock.patch.object(products, "cycles_of", lambda way: algorithm not in way.algorithm):
        used, (y,) = run_guarded(layer, *inputs, other, winograd=algorithm == "winograd")
    assert algorithm in used
    assert_close(y, abs(other - result), 1e-4 if algorithm == "winograd" else 1e-5)
