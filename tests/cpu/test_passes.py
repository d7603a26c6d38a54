"""The kernels that need no register tile."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cvdnn_layers.base import create
from cvdnn_onnx.importer import import_graph, load_model
from geometries import Case
from guarded import check, run_guarded
from models import assert_close, node_model, randn

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 16, 37]), min_size=3, max_size=4).map(tuple)


def check_op(op, *inputs, opset=19, **attributes):
    return check(layer_of(op, *inputs, opset=opset, **attributes), *inputs)


def layer_of(op, *inputs, opset=19, **attributes):
    return import_graph(load_model(node_model(op, *inputs, opset=opset, **attributes))).nodes[0].layer


def ints(*values):
    return np.array(values, np.int64)


SIZES = np.concatenate([np.geomspace(1e-20, 200, 5000), np.linspace(0.9, 1.1, 999), np.geomspace(200, 3e38, 999)])
NUMBERS = np.concatenate([SIZES, -SIZES, [0, 1e-42, np.inf, -np.inf, np.nan]]).astype(np.float32)
FUNCTIONS = "Exp Tanh Erf Sigmoid Relu Sqrt Round Log Softplus Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"


def assert_accurate(layer, *inputs):
    with np.errstate(over="ignore"):
        expected = layer.evaluate(*[x.astype(np.float64) for x in inputs])[0].astype(np.float32)
    np.testing.assert_allclose(run_guarded(layer, *inputs)[1][0], expected, rtol=6e-7, atol=1e-38)


@pytest.mark.parametrize("op", [*FUNCTIONS.split(), "Expm1", "Log1p"])
def test_vector_functions_are_accurate_over_their_whole_range(op):
    assert_accurate(create(op, {}), NUMBERS)


@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_sines_are_accurate_next_to_their_zeros_after_many_turns(op):
    assert_accurate(create(op, {}), (np.arange(0, 3_000_000, 7) * np.pi / 2).astype(np.float32))


def test_pow_is_accurate_and_has_cs_special_cases():
    exponents = np.float32([0, 1, -1, 2, 3, -3, 0.5, -0.5, 2.4, 1e-3, 40, 1e9, np.inf, -np.inf, np.nan])
    assert_accurate(create("Pow", {}), np.append(NUMBERS, np.float32([1, -1, -0.0]))[:, None], exponents)
    base, exponent = np.arange(1, 12, dtype=np.float32)[:, None], np.arange(7, dtype=np.float32)
    assert run_guarded(create("Pow", {}), base, exponent)[1][0].tolist() == (base.astype(int) ** range(7)).tolist()


def assert_same(layer, *inputs):
    np.testing.assert_array_equal(run_guarded(layer, *inputs)[1][0], layer.evaluate(*inputs)[0], strict=True)


@pytest.mark.parametrize(
    ("source", "to"),
    [
        *[("float32", to) for to in ("bool", "int8", "int32", "int64", "bfloat16")],
        *[(source, "float32") for source in ("bool", "uint8", "int16", "int64", "bfloat16")],
        ("int16", "uint8"),
    ],
)
def test_casts(source, to):
    assert_same(
        create("Cast", {"to": to}), (randn(3, 37) * 30).astype(np.int64 if "int" in source else float).astype(source)
    )


@pytest.mark.parametrize("op", ["Equal", "Less", "GreaterOrEqual"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_comparisons_and_where(op, dtype):
    a, b = (abs(randn(*shape) * 2).round().astype(dtype) for shape in ((3, 37), (3, 1)))
    a.flat[5] = np.nan if dtype is np.float32 else 255
    assert_same(create(op, {}), a, b)
    assert_same(create("Where", {}), a > 1, a, b)
    assert_same(create("Xor", {}), a > 1, b > 1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("slices", [(), (3,)])
def test_quantization(dtype, slices):
    x, scale, zero = (randn(2, 3, 37) * 200).round() / 4, np.full(slices, 0.5, np.float32), np.full(slices, 7, dtype)
    assert_same(create("QuantizeLinear", {}), x, scale, zero)
    assert_same(create("DequantizeLinear", {}), abs(x).astype(dtype), scale, zero)


@settings(max_examples=40)
@given(shapes, st.data())
def test_broadcasting(shape, data):
    a, b = ([data.draw(st.sampled_from([size, 1])) for size in shape] for _ in "ab")
    check_op("Sub", randn(*a), randn(*b[data.draw(st.integers(0, 2)) :], seed=1))


@settings(max_examples=40)
@given(shapes, st.data())
def test_rearrangements(shape, data):
    x = randn(*shape)
    check_op("Transpose", x, perm=data.draw(st.permutations(range(x.ndim))))
    check_op("Concat", x, x + 1, axis=data.draw(st.integers(-1, 2)))
    step = data.draw(st.sampled_from([-2, -1, 2, 3]))
    check_op("Slice", x, ints(-(step < 0)), ints(99 * step), ints(data.draw(st.integers(0, 2))), ints(step))
    check_op("Tile", x, ints(*[1] * (x.ndim - 2), 2, 3))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.int32, np.int64, np.float64])
def test_any_type_is_moved_as_its_bytes(dtype):
    x = (randn(3, 19, 21) * 50).astype(np.int64).astype(dtype)
    for layer in create("Transpose", {"perm": (0, 2, 1)}), create("Transpose", {}), create("Concat", {"axis": 2}):
        np.testing.assert_array_equal(run_guarded(layer, x)[1][0], layer.evaluate(x)[0])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("block", [2, 3, 4])
def test_pixel_shuffle(mode, block):
    check_op("DepthToSpace", randn(2, 3 * block**2, 5, 21), blocksize=block, mode=mode)


@settings(max_examples=40)
@given(shapes, st.integers(0, 2))
def test_reductions_and_normalizations(shape, axis):
    x = randn(*shape) + 3
    for op in ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"):
        check_op(op, x, ints(axis))
    for op in ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"):
        check_op(op, abs(x) + 1, ints(axis))
    check_op("ReduceProd", x / 100 + 1, ints(axis))
    check_op("Softmax", x, axis=axis)
    check_op("LogSoftmax", x, axis=axis)
    check_op("GlobalAveragePool", x)
    check_op("InstanceNormalization", x, randn(shape[1]), randn(shape[1], seed=1), epsilon=0.1)
    check_op("LayerNormalization", x, randn(*shape[axis:]), axis=axis, epsilon=0.1)


@settings(max_examples=30)
@given(shapes, st.integers(-1, 2), st.sampled_from([0, np.nan, -np.inf]))
def test_argmax_takes_the_first_of_equals(shape, axis, odd):
    x = randn(*shape).round()
    x[x < -1] = odd
    check_op("ArgMax", x, axis=axis)
    check_op("ArgMin", -x, axis=axis)


def test_group_normalization():
    check_op("GroupNormalization", randn(2, 6, 5, 19), randn(6), randn(6, seed=1), num_groups=2, opset=21)


def test_a_long_sum_keeps_its_precision():
    check_op("GlobalAveragePool", randn(1, 1, 1500, 1500) + 100)


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (5, 1, 2), (6, 5, 1)])
@settings(max_examples=12)
@given(sizes=st.lists(st.sampled_from([2, 3, 9, 35]), min_size=1, max_size=3), multiplier=st.integers(1, 2))
def test_depthwise(kernel, stride, dilation, sizes, multiplier):
    rank = len(sizes)
    attributes = {
        "strides": [stride] * rank,
        "dilations": [dilation] * rank,
        "pads": [kernel // 2 * dilation] * 2 * rank,
    }
    case = Case("Conv", (2, 3, *sizes), (3 * multiplier, 1, *[kernel] * rank), attributes | {"group": 3})
    assert check(case.layer(), *case.arrays()) == "depthwise"


def test_a_huge_stride_is_not_unrolled():
    check_op("MaxPool", randn(1, 2, 9, 9), kernel_shape=[2, 2], strides=[10**6, 2])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (3, 1, 1), (7, 7, 0)])
@settings(max_examples=8)
@given(sizes=st.lists(st.sampled_from([17, 20, 67]), min_size=1, max_size=3), ceil_mode=st.integers(0, 1))
def test_pooling(op, kernel, stride, pad, sizes, ceil_mode):
    rank = len(sizes)
    attributes = {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    check_op(op, randn(1, 2, *sizes) - 5, ceil_mode=ceil_mode, **attributes)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_max_pooling_of_bytes(dtype):
    x = (randn(1, 2, 9, 37) * 99).astype(int).astype(dtype)
    check_op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@settings(max_examples=15)
@given(shape=shapes, scale=st.sampled_from([2, 3, 1.5, 0.4]))
def test_resize(mode, shape, scale):
    sizes = ints(*shape[:2], *[max(int(size * scale), 1) for size in shape[2:]])
    check_op("Resize", randn(*shape), None, None, sizes, mode=mode)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
@pytest.mark.parametrize("width", [5, 40])
def test_nearest_resize_of_bytes(dtype, width):
    check_op("Resize", (randn(1, 2, 3, 19) * 40).astype(int).astype(dtype), None, None, ints(1, 2, 7, width))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@settings(max_examples=15)
@given(shape=shapes, widths=st.lists(st.sampled_from([0, 1, 3, 20]), min_size=6, max_size=6))
def test_pad(mode, shape, widths):
    leading = [0] * (len(shape) - 3)
    check_op(
        "Pad", randn(*shape), ints(*leading, *widths[:3], *leading, *widths[3:]), np.array(7, np.float32), mode=mode
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [np.array(-2), np.int32([[3, -19, 0] * 9, [18, 1, 1] * 9])], ids=["one", "many"])
def test_gather(axis, indices):
    assert_same(create("Gather", {"axis": axis}), randn(19, 21, 37), indices)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "align_corners", "rank"), [("linear", 0, 2), ("linear", 1, 3), ("nearest", 0, 1), ("cubic", 1, 2)]
)
def test_grid_sample(mode, padding_mode, align_corners, rank):
    grid = randn(2, *(3, 5, 11)[-rank:], rank)
    grid.flat[:3] = (np.nan, np.inf, -1e30) if padding_mode != "reflection" else 0
    layer = create("GridSample", {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners})
    for channels in 3, 21:
        check(layer, randn(2, channels, *(1, 6, 9)[-rank:]), grid)


@pytest.mark.parametrize(("samples", "mode"), [(0, "half_pixel"), (2, "half_pixel"), (0, "output_half_pixel")])
@pytest.mark.parametrize(("channels", "bins"), [(1, 1), (21, 7)])
def test_roi_align(samples, mode, channels, bins):
    boxes = np.float32([[1, 2, 19.3, 14], [-30, -9, 50, 70], [9, 9, 3, 4], [4, 4, 4, 4], [90, 1, 99, 8]])
    params = {"output_height": bins, "output_width": bins + 1, "sampling_ratio": samples, "spatial_scale": 0.5}
    layer = create("RoiAlign", params | {"coordinate_transformation_mode": mode})
    inputs = randn(2, channels, 9, 13), boxes, np.array([0, 1, 1, 0, 1])
    assert_close(run_guarded(layer, *inputs)[1][0], layer.evaluate(*inputs)[0])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gathering_and_scattering_elements(axis):
    x, indices = randn(17, 17, 17), np.random.default_rng(0).integers(-17, 17, (17, 17, 17))
    assert_same(create("GatherElements", {"axis": axis}), x, indices.astype(np.int32))
    assert_same(create("ScatterElements", {"axis": axis}), x, indices, x + 1)


@pytest.mark.parametrize(("inputs", "run"), [(2, 1), (3, 2), (4, 1), (3, 4)])
def test_a_concat_of_short_runs(inputs, run):
    assert_same(create("Concat", {"axis": -2}), *[randn(3, 13, 1, run, seed=i) for i in range(inputs)])


@pytest.mark.parametrize(
    "equation", ["bqc,bchw->bqhw", "ij,kj->ki", "...id,...jd->...ij", "bhwc,hkc->bhwk", "i,j->ji", "bi,bi->b", "ij,ij"]
)
def test_einsum(equation):
    sizes = dict(zip("bqchwijkd.", [2, 5, 7, 3, 19, 4, 9, 6, 11, 2]))
    terms = equation.partition("->")[0].replace("...", "..").split(",")
    check(create("Einsum", {"equation": equation}), *[randn(*map(sizes.get, t), seed=i) for i, t in enumerate(terms)])


@pytest.mark.parametrize(("op", "more"), [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})])
@pytest.mark.parametrize(("direction", "batch", "hidden"), [("reverse", 1, 5), ("bidirectional", 7, 37)])
def test_recurrent_layers(op, more, direction, batch, hidden):
    layer, sides = create(op, {"direction": direction, **more}), 1 + (direction == "bidirectional")
    rows, states = layer.gates * hidden, [randn(sides, batch, hidden, seed=i) for i in range(layer.states)]
    optional = [randn(sides, 2 * rows), None, *states] * (batch > 1)
    check(layer, randn(4 + batch % 3, batch, 9), randn(sides, rows, 9) / 3, randn(sides, rows, hidden) / 6, *optional)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "ReduceLogSumExp"])
@pytest.mark.parametrize("axis", [0, 1])
def test_no_exponential_overflows_at_the_ends_of_float32(op, axis):
    top = np.finfo(np.float32).max
    rows = np.float32([[-top] * 3, [top] * 3, [-top, 0, -top], [top, 0, 1], [-np.inf, -top, -top]])
    x = rows if axis else rows.T.copy()
    layer = create(op, {"axes": (axis,)} if op.startswith("Reduce") else {"axis": axis})
    _, [y] = run_guarded(layer, x)
    np.testing.assert_allclose(y, layer.evaluate(x.astype(np.float64))[0], rtol=1e-6, atol=1e-30)
