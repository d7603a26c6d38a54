"""The kernels that rank, scan, gather and scatter: against their references, and against guard pages."""

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers.base import create
from cvdnn_layers.ops.suppression import KeptBoxes
from guarded import run_guarded
from models import graph_model, randn, run_onnxruntime
from one_node import assert_refused, floats, ints

RNG = np.random.default_rng(0)


def assert_exact(op, *inputs, **params):
    layer = create(op, params)
    _, results = run_guarded(layer, *inputs)
    for y, expected in zip(results, layer.evaluate(*inputs), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)


def indices_into(size, *shape):
    return RNG.integers(-size, size, shape)


@pytest.mark.parametrize("k", [1, 5, 16, 17, 100, 600, 700])
def test_top_k_takes_the_earlier_of_equals_and_a_nan_last(k):
    x = randn(6, 700)
    x[1] = x[1].round()
    x[2] = np.sort(x[2])
    x[3, ::3] = np.nan
    x[4] = RNG.choice(floats(0.0, -0.0, np.inf, -np.inf), 700)
    x[5] = np.nan
    assert_exact("TopK", x, ints(k))


@pytest.mark.parametrize(("dtype", "largest", "k"), [("uint64", 1, 20), ("float16", 0, 3)])
def test_top_k_along_an_inner_axis_of_any_bits(dtype, largest, k):
    x = np.frombuffer(RNG.bytes(2 * 150 * 3 * np.dtype(dtype).itemsize), dtype).reshape(2, 150, 3).copy()
    x[0, :, 0] = np.iinfo(dtype).max if x.dtype.kind in "iu" else np.inf
    assert_exact("TopK", x, ints(k), axis=1, largest=largest)


def suppression(boxes, scores, *settings, **attributes):
    stored = {f"setting{i}": value for i, value in enumerate(settings)}
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", *stored], ["y"], "node", **attributes)
    feeds = {"boxes": boxes, "scores": scores}
    return graph_model([node], feeds, stored), feeds


@pytest.mark.parametrize(
    ("settings", "centred"),
    [
        ((ints(2**63 - 1), floats(0.3), floats(-1)), 0),
        ((ints(7), floats(0.5), floats(1.5)), 0),
        ((ints(100), floats(0.1)), 1),
        ((ints(100), floats(0.5), floats(99)), 0),
    ],
)
def test_suppression_keeps_what_onnxruntime_keeps(settings, centred):
    corners = RNG.uniform(0, 100, (2, 300, 2))
    sides = RNG.uniform(5, 30, (2, 300, 2))
    boxes = np.concatenate([corners, sides if centred else corners - sides], -1).astype(np.float32)
    model, feeds = suppression(boxes, randn(2, 3, 300).round(1), *settings, center_point_box=centred)
    np.testing.assert_array_equal(dnn.readNetFromONNX(model).forward(feeds), run_onnxruntime(model, feeds)[0])


def test_suppression_stays_within_its_arrays():
    boxes, scores = randn(2, 128, 4), randn(2, 3, 128)
    scores[0, 0, ::2] = np.nan
    scores[0, 1, ::2] = -np.inf
    layer = KeptBoxes({})
    _, (kept, counts) = run_guarded(layer, boxes, scores, ints(500), floats(1))
    expected, expected_counts = layer.evaluate(boxes, scores, ints(500), floats(1))
    np.testing.assert_array_equal(counts, expected_counts)
    np.testing.assert_array_equal(kept.clip(0), expected)


@pytest.mark.parametrize(("shape", "axis", "backwards"), [((3, 5000), 1, 1), ((2, 200, 3), 1, 1), ((200, 300), 0, 0)])
def test_a_running_sum_is_rounded_once(shape, axis, backwards):
    assert_exact("CumSum", randn(*shape), np.array(axis), reverse=backwards, exclusive=backwards)


@pytest.mark.parametrize("backwards", [0, 1])
def test_many_rows_are_summed_side_by_side_in_order_and_in_float64(backwards):
    x = randn(37, 75)
    x[3, 20:22] = 1e30, -1e30
    x[4, 40] = np.inf
    layer = create("CumSum", {"reverse": backwards, "exclusive": backwards})
    [expected] = layer.evaluate(x.astype(np.float64), np.array(1))
    np.testing.assert_array_equal(run_guarded(layer, x, np.array(1))[1][0], expected.astype(np.float32), strict=True)


def test_a_running_product_of_integers_wraps():
    assert_exact("CumProd", RNG.integers(1, 9, (4, 50), np.int32) | 1, np.array(-1))


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_gathering(dtype):
    x = (randn(4, 9, 37) * 2).astype(int).astype(dtype)
    assert_exact("Gather", x, indices_into(9, 2, 300), axis=1)
    assert_exact("Gather", x, indices_into(37, 5).astype(np.int32), axis=2)
    assert_exact("GatherND", x, indices_into(4, 6, 2))
    assert_exact("GatherND", x, indices_into(9, 4, 5, 2), batch_dims=1)
    assert_exact("GatherElements", x, indices_into(9, 3, 20, 30), axis=1)
    assert_exact("GatherElements", x, indices_into(37, 4, 9, 50), axis=-1)


@pytest.mark.parametrize(("reduction", "dtype"), [("none", "float16"), ("add", "float32"), ("max", "int32")])
def test_scattering_takes_updates_in_order(reduction, dtype):
    def data(*shape):
        return (randn(*shape) * 3).astype(dtype)

    x = data(3, 9, 70)
    assert_exact("ScatterElements", x, indices_into(9, 2, 200, 65), data(2, 200, 65), axis=1, reduction=reduction)
    assert_exact("ScatterND", x, indices_into(3, 400, 2), data(400, 70), reduction=reduction)


def test_unpooling():
    indices = np.sort(RNG.integers(0, 4 * 6400, 6400)).reshape(1, 4, 40, 40)
    assert_exact("MaxUnpool", randn(1, 4, 40, 40), indices, kernel_size=[2, 2], stride=[2, 2])


@pytest.mark.parametrize("diagonal", [-(2**63), -3, 0, 20, 2**63 - 1])
@pytest.mark.parametrize(("upper", "dtype"), [(0, "float32"), (1, "int64")])
def test_triangles(diagonal, upper, dtype):
    assert_exact("Trilu", (randn(2, 11, 37) * 9).astype(dtype), np.array(diagonal), upper=upper)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_marks_nothing_out_of_range(axis):
    assert_exact("OneHot", randn(3, 700) * 40, np.array(50), floats(2, 5), axis=axis)


@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63)])
def test_every_kernel_refuses_a_bad_index(index):
    x = randn(5, 5)
    message = f"index {index} is out of range"
    assert_refused(message, "Gather", x, ints(0, index))
    assert_refused(message, "GatherND", x, ints([0, index]))
    assert_refused(message, "GatherElements", x, ints([0, index]))
    assert_refused(message, "ScatterND", x, ints([0, index]), floats(1))
    assert_refused(message, "ScatterElements", x, ints([0, index]), floats([1, 2]))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reversing_sequences(time_axis):
    x = randn(5, 3, 40).swapaxes(0, time_axis).copy()
    assert_exact("ReverseSequence", x, ints(0, 5, 2), time_axis=time_axis, batch_axis=1 - time_axis)


@pytest.mark.parametrize(("mode", "starts"), [("linear", ints(0, 5)), ("circular", ints(-1, 13))])
def test_writing_steps_into_a_cache(mode, starts):
    assert_exact("TensorScatter", randn(2, 3, 7, 20), randn(2, 3, 2, 20, seed=1), starts, mode=mode)


def test_hardmax_marks_the_first_maximum():
    assert_exact("Hardmax", randn(3, 9, 20).round(), axis=1)


def test_few_places_of_a_large_tensor_add_up_without_drift():
    assert_exact("ScatterND", randn(9000, 1), indices_into(2, 3000, 1), np.full((3000, 1), 0.1, "f"), reduction="add")
