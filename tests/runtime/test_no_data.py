"""No-data values spoil only the outputs whose taps reach them, and ordinary data keeps Winograd."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper, parser

import cvdnn_onnx as dnn
from cvdnn_layers.no_data import FindNoData
from cvdnn_onnx.net.explaining import explain
from guarded import run_guarded
from models import randn

WEIGHTS = randn(32, 32, 3, 3) / 17
SHAPE = 1, 32, 42, 42
FEW, MOST, ONE_CHANNEL = np.s_[..., 13, 17], np.s_[..., 9:], np.s_[:, 1, 10:21, 10:21]


def convolution(kind="float", body="cast = Cast <to = 1> (x) y = Conv(cast, w)", declared="1, 32, h, w"):
    model = parser.parse_model(f'<opset_import: ["": 18]> g ({kind}[{declared}] x) => (y) {{ {body} }}')
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return dnn.readNetFromONNX(model)


def filled(x, where, fill):
    x = x.copy()
    x[where] = fill
    return x


def assert_clean_outputs_are_right(y, data, where, tolerance=1e-5):
    reached = sliding_window_view(filled(np.zeros(SHAPE, bool), where, True)[0], (3, 3), (1, 2)).any((0, 3, 4))
    expected = np.einsum("chwij,ocij->ohw", sliding_window_view(data[0], (3, 3), (1, 2)), WEIGHTS, dtype=float)
    assert np.abs(y[0] - expected)[:, ~reached].max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("where", [FEW, MOST, ONE_CHANNEL])
def test_clean_outputs_are_those_of_a_direct_sum(where):
    net = convolution()
    data = randn(*SHAPE)
    for fill in np.nan, -np.inf, -999, -9999, 65535, 1e20, -3.4e38:
        assert_clean_outputs_are_right(net.forward(filled(data, where, fill)), data, where)
        assert explain(net).without_winograd == "the input 'x' holds no-data values"
    net.forward(data)
    assert not explain(net).without_winograd
    assert any("winograd" in call.algorithm for call in explain(net).calls)


@pytest.mark.parametrize(("kind", "dtype", "fill"), [("int16", np.int16, -32768), ("double", float, -1e300)])
def test_so_they_are_for_other_types(kind, dtype, fill):
    data = (3 * randn(*SHAPE)).astype(dtype)
    assert_clean_outputs_are_right(convolution(kind).forward(filled(data, MOST, fill)), data, MOST)


def test_so_they_are_in_sixteen_bits_and_in_tiles():
    net = convolution()
    data = randn(*SHAPE)
    assert_clean_outputs_are_right(net.forwardTiled(filled(data, MOST, -9999), 24), data, MOST)
    net.setPreferableTarget(dnn.DNN_TARGET_CPU_16BIT)
    assert_clean_outputs_are_right(net.forward(filled(data, MOST, -9999)), data, MOST, 2e-3)


def test_so_they_are_where_the_model_makes_the_values_itself():
    net = convolution(body="logarithm = Log(x) y = Conv(logarithm, w)")
    data = randn(*SHAPE)
    assert_clean_outputs_are_right(net.forward(filled(np.exp(data), FEW, 0)), data, FEW)
    assert explain(net).without_winograd == "the tensor 'logarithm' holds no-data values"


def test_a_plan_without_winograd_does_not_look():
    net = convolution()
    net.forward(filled(randn(1, 32, 3, 3), np.s_[..., 0], np.nan))
    assert not explain(net).without_winograd


def samples():
    """Each with whether it holds no-data values."""
    rng = np.random.default_rng(0)
    shape = 2, 3, 37, 41
    picture = rng.integers(0, 256, shape).astype(np.float32)
    mask = (rng.random(shape) < 0.1).astype(np.float32)
    heights = rng.uniform(20, 500, shape).astype(np.float32)
    bands = randn(*shape) * np.float32([[[1e4]], [[1]], [[1e-3]]])
    depths = (rng.uniform(600, 4000, shape) * (1 - mask)).astype(np.float32)
    tone = np.sin(np.arange(5000, dtype=np.float32) / 9)[None, None] * np.linspace(0, 1, 5000, dtype=np.float32) ** 4
    ordinary = [picture, picture / 255 - 0.45, mask, 255 * mask, 0 * mask, mask + 7, heights, bands, depths, tone]
    ordinary += [32767 * tone, randn(*shape), randn(3, 100, 1, 1), np.float32([16000, 0, 1])]
    ordinary += [np.concatenate([picture, mask], 1), picture.astype(np.uint8), (32767 * tone).astype(np.int16)]
    last = np.s_[-1, -1, -1, -1]
    spoiled = [filled(heights, last, -9999), filled(picture, last, np.nan), filled(0 * mask, FEW, -9999)]
    spoiled += [filled(bands, ONE_CHANNEL, -9999), filled(randn(*shape) * 1e-5, MOST, -1), mask * 3e38]
    spoiled += [filled(filled(heights, FEW, -9999), last, -32768), filled(picture.astype(np.uint16), MOST, 65535)]
    large = randn(1, 2, 400, 500)  # each channel is several tasks
    ordinary.append(large)
    spoiled += [filled(large, FEW, -9999), filled(large, last, -9999)]
    return [(x, False) for x in ordinary] + [(x, True) for x in spoiled]


def test_which_data_counts():
    layer = FindNoData({})
    for number, (x, expected) in enumerate(samples()):
        _, (flag,) = run_guarded(layer, x)
        assert (number, flag, layer.reference(x)) == (number, expected, expected)
