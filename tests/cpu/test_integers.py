"""The micro-kernel in fewer bits: floats rounded to 16, and bytes in pairs or quads."""

from contextlib import contextmanager
from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cvdnn_layers.ops  # noqa: F401
from cvdnn_layers.base import OperandFacts, create
from cvdnn_layers.cpu.formats import INT16, SPLIT_BFLOAT16, byte_formats
from cvdnn_layers.cpu.formats.int8 import AMX_QUADS
from cvdnn_layers.cpu.gemm import arguments, choice, convolution, quantized
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.ops.quantized import MAX_INTEGER_TAPS
from cvdnn_layers.substitutes import Dequantized
from emulated_amx import some_amx
from geometries import Case, cases
from guarded import run_guarded
from models import assert_close, randn

PADDED = Case("Conv", (1, 33, 19, 21), (14, 33, 3, 3), {"pads": [1] * 4})


@pytest.fixture(params=[INT16, SPLIT_BFLOAT16] if amx.available() else [INT16], ids=str)
def each_rounding(request, monkeypatch):
    """Pairs of int16, and of bfloat16 on a CPU with AMX, whatever they cost. Gives the largest error of a few terms."""
    monkeypatch.setattr(convolution, "roundings", lambda channels: [request.param] * (channels > 1))
    monkeypatch.setattr("cvdnn_layers.cpu.products._cheapest", lambda offers: offers[0]())  # the planar GEMM
    return 2**-10 if request.param == SPLIT_BFLOAT16 else 2e-4


@contextmanager
def forced(pick, box=lambda size: size):
    """Have the planner take the algorithm that `pick` names, whatever it costs on this CPU."""

    def choose(request, sizes):
        if request.in_words or not request.packable:
            prepacked = [False]
        else:
            prepacked = [True, False] if request.format.packs_in_a_task else [True]
        offered = [a for each in prepacked for a in choice.algorithms(request, each)]
        return pick(offered), tuple(map(box, sizes)), 1e-9

    with mock.patch.object(arguments, "choose", choose):
        yield


def every_algorithm_and_box(run):
    """What `run` gives with each algorithm on offer, and each box that fits its output."""
    offered, sizes = [], []
    with forced(lambda algorithms: offered.extend(algorithms) or algorithms[0], lambda size: sizes.append(size) or 1):
        run()
    for algorithm, box in product(offered, product(*[range(1, size + 1) for size in sizes])):
        with mock.patch.object(arguments, "choose", return_value=(algorithm, box, 1e-9)):
            yield run()


def drawn(data):
    return forced(
        lambda offered: data.draw(st.sampled_from(offered[::-1])), lambda size: data.draw(st.integers(1, size))
    )


def named(start, box=lambda size: size):
    return forced(lambda offered: next(a for a in offered if a.name.startswith(start)), box)


def rounded(layer, *inputs, **options):
    layer = layer.knowing(OperandFacts(stored=frozenset([1]), trained_weights=True))
    algorithm, (y,) = run_guarded(layer, *inputs, rounding=True, **options)
    return algorithm, y


def in_doubles(layer, *inputs):
    return layer.evaluate(*[x if x is None else x.astype(np.float64) for x in inputs])[0]


@settings(max_examples=12)
@given(cases("ConvTranspose") | cases("Conv"), st.data())
def test_random_layers_are_close_in_16_bits(each_rounding, case, data):
    with drawn(data):
        algorithm, y = rounded(case.layer(), *case.arrays())
    assume("16 bits" in algorithm)
    assert_close(y, in_doubles(case.layer(), *case.arrays()), 5e-3 if "winograd" in algorithm else each_rounding)


def test_every_algorithm_on_offer_has_under_half_of_bfloat16s_error_on_many_unequal_channels(each_rounding):
    case = Case("Conv", (1, 1024, 12, 12), (8, 1024, 3, 3), {"pads": [1] * 4})
    x, *stored = case.arrays()
    x = x * np.exp(randn(1024, 1, 1))
    truth, offered = in_doubles(case.layer(), x, *stored), []
    with forced(lambda found: offered.extend(found) or found[0]):
        rounded(case.layer(), x, *stored)
    assert any("winograd" in algorithm.name for algorithm in offered)
    for name in {algorithm.name for algorithm in offered}:
        with named(name):
            _, y = rounded(case.layer(), x, *stored)
        assert np.linalg.norm(y - truth) / np.linalg.norm(truth) < 2.4e-3 / 2, name


@pytest.mark.parametrize("dilation", [d for d in (2, 3, 5, 12) if d <= LANES])
@pytest.mark.parametrize("algorithm", ["winograd F(4, 3)", "winograd F(4x4"])
def test_dilated_tiles_interlock_in_every_row(each_rounding, algorithm, dilation):
    """Each row of the box is some lanes short of a vector."""
    case = Case("Conv", (2, 20, 30, 47), (5, 20, 3, 3), {"dilations": [dilation] * 2, "pads": [dilation] * 4})
    with named(algorithm):
        _, y = rounded(case.layer(), *case.arrays())
    assert_close(y, in_doubles(case.layer(), *case.arrays()), 5e-3)


@pytest.mark.parametrize("size", [1e-30, 1e-20, 1, 1e20, 1e30])
@pytest.mark.parametrize("channels", [2, 3, 64, 4097])
def test_no_sum_overflows_when_input_and_weights_are_parallel(each_rounding, channels, size):
    """That is the largest sum that vectors of their norms can have."""
    vector = np.sign(randn(channels)) * np.float32(1.5)
    x, weights = np.tile(vector * np.float32(size), (3, 1)), np.tile(vector, (5, 1))
    with named("gemm"):
        algorithm, y = rounded(create("Convolution", {}), x.T[None].copy(), weights[..., None])
    assert "16 bits" in algorithm
    np.testing.assert_allclose(y, channels * 2.25 * size, rtol=2e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_nan_reaches_just_the_outputs_that_depend_on_it(each_rounding, poison):
    x, *stored = PADDED.arrays()
    x[0, 32, 7, 20] = x[0, 4, 0, 3] = poison
    with named("direct"):
        algorithm, y = rounded(PADDED.layer(), x, *stored)
    assert "16 bits" in algorithm
    np.testing.assert_array_equal(np.isfinite(y), np.isfinite(in_doubles(PADDED.layer(), x, *stored)))


def test_a_loud_pixel_costs_a_quiet_one_nothing(each_rounding):
    x, *stored = PADDED.arrays()
    x[..., 10:] *= 1e6
    with named("direct"):
        _, y = rounded(PADDED.layer(), x, *stored)
    assert_close(y[..., :9], in_doubles(PADDED.layer(), x, *stored)[..., :9], each_rounding)


@pytest.mark.parametrize("algorithm", ["direct", "winograd F(2x2"])
def test_neither_the_box_nor_the_threads_change_a_bit(each_rounding, algorithm):
    with named(algorithm):
        _, whole = rounded(PADDED.layer(), *PADDED.arrays(), threads=1)
    with named(algorithm, box=lambda size: min(size, 3)):
        np.testing.assert_array_equal(rounded(PADDED.layer(), *PADDED.arrays(), threads=16)[1], whole)


@pytest.fixture(params=byte_formats(), ids=str)
def each_word(request, monkeypatch):
    """Pairs, and quads on a CPU that has them."""
    monkeypatch.setattr(quantized, "byte_formats", lambda: [request.param])


def random_bytes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def has_few_taps(case):
    return np.prod(case.weights[2:]) <= MAX_INTEGER_TAPS


def all_stored(layer):
    return layer.knowing(OperandFacts(stored=frozenset(range(9))))


def check_exact(layer, *inputs):
    """With weights that each pass puts into words, and with stored ones."""
    [expected] = layer.evaluate(*inputs)
    for informed in layer, all_stored(layer):
        algorithm, (y,) = run_guarded(informed, *inputs)
        assert "8 bits" in algorithm
        np.testing.assert_array_equal(y, expected, strict=True)
    return algorithm


@settings(max_examples=8)
@given(cases("Conv").filter(has_few_taps), st.sampled_from(["int8", "uint8"]), st.data())
def test_random_layers_are_exact_on_bytes(each_word, case, dtype, data):
    params = {key: value for key, value in case.layer().params.items() if key != "bias_term"}
    zeros = random_bytes("uint8"), random_bytes(dtype, case.weights[0])
    with drawn(data):
        check_exact(
            create("ConvInteger", params), random_bytes("uint8", *case.x), random_bytes(dtype, *case.weights), *zeros
        )


@settings(max_examples=8)
@given(cases("ConvTranspose").filter(has_few_taps), st.data())
def test_a_deconvolution_is_exact_on_bytes(each_word, case, data):
    x, weights, one = random_bytes("int8", *case.x), random_bytes("int8", *case.weights), np.array(1, np.float32)
    layer = create("Deconvolution", {key: value for key, value in case.layer().params.items() if key != "bias_term"})
    for informed in Dequantized(layer), all_stored(Dequantized(layer)):
        with drawn(data):
            _, (y,) = run_guarded(informed, x, one, np.array(-7, np.int8), weights, one, None)
        np.testing.assert_array_equal(y, in_doubles(layer, x + 7.0, weights).astype(np.float32))


@pytest.mark.parametrize(("channels", "winograd"), [(916, True), (918, False), (3700, False)])
def test_the_largest_products_neither_saturate_nor_round(each_word, channels, winograd):
    """With 918 channels, four times the sum no longer fits an int32. With 3700 the sum itself wraps, as ONNX allows."""
    x, weights = np.full((1, channels, 4, 6), 255, np.uint8), np.full((2, channels, 3, 3), -128, np.int8)
    with forced(lambda found: max(found, key=lambda a: a.products)):
        algorithm = check_exact(create("ConvInteger", {}), x, weights, None, np.array(127, np.int8))
    assert ("F(2x2" in algorithm) == (winograd and "pairs" in algorithm)


@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int8", "uint8")], ids=str)
@pytest.mark.parametrize("channels", [5, 128, 129, 259])
def test_zero_points_hold_in_the_padding_and_over_many_channels(each_word, channels, dtypes):
    x, weights = random_bytes(dtypes[0], 2, channels, 3, 19), random_bytes(dtypes[1], 7, channels, 2, 2)
    check_exact(create("ConvInteger", {"pad": 1}), x, weights, random_bytes(dtypes[0]), random_bytes(dtypes[1], 7))
    a, b = random_bytes(dtypes[0], 3, channels), random_bytes(dtypes[1], channels, 21)
    check_exact(create("MatMulInteger", {}), a, b, random_bytes(dtypes[0]), random_bytes(dtypes[1], 21))


@pytest.mark.parametrize(("a", "b"), [((1, 1), (1, 1)), ((2, 13, 101), (101, 35)), ((3, 8, 64), (3, 64, 17))], ids=str)
def test_matmul_of_bytes(each_word, a, b):
    x, weights = random_bytes("uint8", *a), random_bytes("int8", *b)
    x_zero, zeros, scales = random_bytes("uint8"), random_bytes("int8", b[-1]), abs(randn(b[-1])) / 99
    check_exact(create("MatMulInteger", {}), x, weights, x_zero, zeros)
    scale, zero = np.array(0.7, np.float32), np.array(-3, np.int8)
    check_exact(create("QLinearMatMul", {}), x, scale, x_zero, weights, scales, zeros, scale * 7, zero)


@pytest.mark.parametrize("kernel", [1, 3])
def test_requantization_rounds_halves_to_even_and_saturates(each_word, kernel):
    x, weights = random_bytes("uint8", 2, 6, 9, 21), random_bytes("int8", 10, 3, kernel, kernel) // 32
    one, zero, bias = np.array(1, np.float32), np.array(129, np.uint8), np.arange(10, dtype=np.int32)
    scales = np.float32([0.5, 0.25] * 5)
    check_exact(
        create("QLinearConv", {"group": 2}), x, one, zero, weights, scales, np.zeros(10, np.int8), one, zero, bias
    )


@pytest.mark.parametrize("outputs", [5, 10])
def test_a_depthwise_layer_is_exact_on_bytes(outputs):
    x, weights = random_bytes("uint8", 2, 5, 9, 21), random_bytes("int8", outputs, 1, 3, 3)
    params, x_zero, zeros = {"group": 5, "pad": 1}, np.array(200, np.uint8), random_bytes("int8", outputs)
    assert "depthwise" in check_exact(create("ConvInteger", params), x, weights, None, zeros)
    scale, bias = np.array(0.01, np.float32), np.arange(outputs, dtype=np.int32)
    check_exact(create("QLinearConv", params), x, scale, x_zero, weights, scale, zeros, scale * 3, x_zero, bias)


@pytest.mark.parametrize("x", [randn(3), abs(randn(7, 11)), np.zeros(20, np.float32), randn(100_003) - 3], ids=len)
def test_dynamic_quantization(x):
    layer = create("DynamicQuantizeLinear", {})
    for y, expected in zip(run_guarded(layer, x)[1], layer.evaluate(x), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)
    assert np.isnan(run_guarded(layer, np.append(np.float32("nan"), x))[1][1])


def test_every_algorithm_and_box_is_close_in_16_bits(each_rounding):
    case = Case("Conv", (1, 5, 5, 3), (8, 5, 3, 3), {"pads": [1] * 4})
    layer, inputs = case.layer(), case.arrays()
    truth = in_doubles(layer, *inputs)
    names = set()
    for algorithm, y in every_algorithm_and_box(lambda: rounded(layer, *inputs, threads=1)):
        assert_close(y, truth, 5e-3 if "winograd" in algorithm else each_rounding)
        names.add(algorithm.partition(", 16 bits")[0])
    assert names >= {"direct", "winograd F(2x2, 3x3)", "winograd F(4x4, 3x3)"}


@pytest.mark.parametrize("stored", [False, True])
def test_every_algorithm_and_box_is_exact_on_bytes(each_word, stored):
    layer = create("ConvInteger", {"pad": 1})
    layer = all_stored(layer) if stored else layer
    x, weights = random_bytes("uint8", 1, 5, 3, 3), random_bytes("int8", 8, 5, 3, 3)
    inputs = x, weights, random_bytes("uint8"), random_bytes("int8", 8)
    [expected] = layer.evaluate(*inputs)
    results = list(every_algorithm_and_box(lambda: run_guarded(layer, *inputs, threads=1)))
    assert len(results) >= 4 * 9
    for _, (y,) in results:
        np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.skipif(LANES != 16, reason="AMX comes with AVX-512")
def test_the_planar_gemm_on_amx_or_its_emulation(monkeypatch):
    monkeypatch.setattr(convolution, "roundings", lambda channels: [SPLIT_BFLOAT16])
    monkeypatch.setattr(quantized, "byte_formats", lambda: [AMX_QUADS])
    monkeypatch.setattr("cvdnn_layers.cpu.products._cheapest", lambda offers: offers[0]())
    rng = np.random.default_rng(0)
    shapes = PADDED.x, PADDED.weights, (), ()
    integers = create("ConvInteger", {"pad": 1}), *[rng.integers(0, 256, shape, np.uint8) for shape in shapes]
    with some_amx(), named("direct"):
        algorithm, y = rounded(PADDED.layer(), *PADDED.arrays())
        assert algorithm.endswith("16 bits on AMX")
        assert_close(y, in_doubles(PADDED.layer(), *PADDED.arrays()), 2**-10)
        algorithm, [sums] = run_guarded(*integers)
        assert algorithm.endswith("8 bits on AMX")
        np.testing.assert_array_equal(sums, integers[0].evaluate(*integers[1:])[0])
