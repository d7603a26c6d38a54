"""The kernels whose vectors lie along the channels, against the reference and against guard pages."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cvdnn_layers.base import OperandFacts, create
from cvdnn_layers.cpu.channels_last import cost, product
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.int8 import AMX_QUADS, PAIRS, QUADS, PairRows, QuadRows
from cvdnn_layers.cpu.formats.int16 import INT16, Int16Rows
from cvdnn_layers.cpu.formats.pairing import PairedFloat32, PairedInt16
from cvdnn_layers.cpu.formats.rows import RowCoding
from cvdnn_layers.cpu.formats.split_bfloat16 import SPLIT_BFLOAT16, SplitRows
from cvdnn_layers.fused import Fused
from cvdnn_layers.geometry import per_axis, per_side
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.layout import Layout, Relaid
from emulated_amx import some_amx
from guarded import run_guarded
from models import assert_close

PLAIN = RowCoding(FLOATS)
PAIRED = PairedFloat32(FLOATS)
LAST = Layout(True, True)
layouts = st.sampled_from([LAST, Layout(False, True), Layout(True, False)])
seeds = st.integers(0, 2**16)
needs_wide_vectors = pytest.mark.skipif(LANES != 16, reason="AMX comes with AVX-512")


@contextmanager
def forcing(coding, tile=1):
    """The GEMM on rows in this coding, and with Winograd's tile of this width."""

    def best_way(request, outs):
        offers = cost.candidates(request._replace(codings=(coding,)))
        panels = [offer for offer in offers if max(transform.tile for transform in offer.transforms) == tile]
        return cost.estimated(request, panels[-1], cost.rows_of(panels[-1].transforms, outs))._replace(
            row_cycles=1e4, weight_cycles=0
        )

    with mock.patch.object(product, "best_way", best_way), some_amx():
        yield


def stored(layer, *positions, **facts):
    return layer.knowing(OperandFacts(frozenset(positions), **facts))


def laid(x, is_last):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if is_last else x


def run_relaid(layer, layout, x, *others, **options):
    """The algorithm, and the result with its channels first."""
    algorithm, [y] = run_guarded(Relaid(layer, layout), laid(x, layout.reads_last), *others, **options)
    return algorithm, np.moveaxis(y, -1, 1) if layout.writes_last else y


def truth_of(layer, *inputs):
    return layer.evaluate(*[x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs])[0]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def noise_bytes(rng, dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


@st.composite
def windows(draw, ranks=(1, 2, 3), kernels=(1, 2, 3), steps=(1, 1, 2)):
    """A layer's parameters, its kernel, and the sizes of an input."""
    rank = draw(st.sampled_from(ranks))
    kernel, strides, dilations = (
        [draw(st.sampled_from(among)) for _ in range(rank)] for among in (kernels, steps, steps)
    )
    pads = [draw(st.integers(0, taps - 1)) for taps in kernel * 2]
    sizes = [(taps - 1) * gap + draw(st.integers(1, 24 // rank)) for taps, gap in zip(kernel, dilations)]
    params = per_axis("stride", strides) | per_axis("dilation", dilations) | per_side(pads)
    return params, tuple(kernel), tuple(sizes)


@settings(max_examples=60)
@given(
    windows(),
    layouts,
    st.integers(1, 2),
    st.sampled_from([1, 3]),
    st.sampled_from([3, 20]),
    st.sampled_from([5, 69]),
    seeds,
)
def test_a_convolution_in_any_layout(window, layout, batch, groups, channels, outputs, seed):
    params, kernel, sizes = window
    rng = np.random.default_rng(seed)
    layer = stored(create("Convolution", params | {"group": groups}), 1, 2)
    inputs = normal(rng, batch, groups * channels, *sizes), normal(rng, groups * outputs, channels, *kernel)
    inputs += (normal(rng, groups * outputs),)
    with forcing(PLAIN):
        algorithm, y = run_relaid(layer, layout, *inputs)
    assert algorithm == "gemm on rows"
    assert_close(y, truth_of(layer, *inputs), 1e-5)


@settings(max_examples=24)
@given(windows((1, 2), (3,), (1,)), st.sampled_from([2, 4]), st.booleans(), st.sampled_from([1, 2]), seeds)
def test_winograd(window, tile, writes_last, groups, seed):
    params, kernel, sizes = window
    rng = np.random.default_rng(seed)
    layer = stored(create("Convolution", params | {"group": groups}), 1)
    inputs = normal(rng, 2, groups * 19, *sizes), normal(rng, groups * 69, 19, *kernel)
    with forcing(PLAIN, tile):
        algorithm, y = run_relaid(layer, Layout(True, writes_last), *inputs)
    assert algorithm.startswith("winograd")
    assert_close(y, truth_of(layer, *inputs), 1e-4)


@pytest.mark.parametrize("tile", [1, 4])
@pytest.mark.parametrize(
    ("coding", "tolerance"),
    [
        (PAIRED, 1e-4),
        (Int16Rows(INT16), 2e-3),
        (PairedInt16(INT16), 2e-3),
        pytest.param(SplitRows(SPLIT_BFLOAT16), 4e-3, marks=needs_wide_vectors),
    ],
)
def test_each_coding_of_floats(coding, tolerance, tile):
    rng = np.random.default_rng(0)
    layer = stored(create("Convolution", {"pad": 1}), 1, trained_weights=True)
    inputs = normal(rng, 1, 123, 9, 11), normal(rng, 53, 123, 3, 3)
    with forcing(coding, tile):
        algorithm, y = run_relaid(layer, LAST, *inputs)
    assert algorithm.endswith(coding.suffix)
    assert_close(y, truth_of(layer, *inputs), tolerance)


def matrix_product(coding, x, weights, threads=2):
    layer = stored(create("MatMul", {}), 1, trained_weights=True)
    with forcing(coding):
        algorithm, [y] = run_guarded(layer, x, weights, threads=threads)
    assert algorithm == "gemm on rows" + coding.suffix
    return y


@pytest.mark.parametrize("rows", [1, 2, 7, 23, 300])
@pytest.mark.parametrize("terms", [1, 50, 2100])
def test_a_stored_matrix_serves_any_number_of_rows(rows, terms):
    rng = np.random.default_rng(0)
    x, weights = normal(rng, rows, terms), normal(rng, terms, 69)
    assert_close(matrix_product(PLAIN, x, weights), x.astype(np.float64) @ weights, 1e-5)


@pytest.mark.parametrize("a", [(2,), (1, 2), (13, 101), (2, 3, 1, 47)], ids=str)
def test_matmul_and_gemm_in_16_bits(a):
    rng = np.random.default_rng(0)
    matmul = create("MatMul", {}), normal(rng, *a), normal(rng, a[-1], 35)
    gemm = create("Gemm", {"transB": 1, "alpha": 0.5}), normal(rng, *a), normal(rng, 35, a[-1]), normal(rng, 35)
    for layer, *inputs in matmul, gemm:
        with forcing(Int16Rows(INT16)):
            algorithm, [y] = run_guarded(stored(layer, 1), *inputs)
        assert "16 bits" in algorithm
        assert_close(y, truth_of(layer, *inputs), 3e-4)


@pytest.mark.parametrize("layout", [LAST, Layout(True, False)])
@pytest.mark.parametrize("varies", [(0, 0, 0), (0, 1, 0), (1, 1, 0), (0, 0, 1), (0, 1, 1), (1, 1, 1)])
def test_an_epilogues_operand_may_vary_by_item_by_channel_or_by_pixel(layout, varies):
    rng = np.random.default_rng(0)
    by_item, by_channel, by_pixel = varies
    x, weights = normal(rng, 3, 6, 5, 7), normal(rng, 21, 6, 1, 1)
    addend = normal(rng, 3 if by_item else 1, 21 if by_channel else 1, *((5, 7) if by_pixel else (1, 1)))
    head = stored(create("Convolution", {}), 1)
    fused = Fused([(Relaid(head, layout), (0, 1)), (create("Add", {}), (3, 2))])
    _, [y] = run_guarded(fused, laid(x, True), weights, laid(addend, layout.writes_last))
    assert_close(y, laid(truth_of(head, x, weights) + addend, layout.writes_last), 1e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_in_16_bits_a_nan_reaches_just_its_own_row(poison):
    rng = np.random.default_rng(0)
    x, weights = normal(rng, 9, 37), normal(rng, 37, 20)
    x[2, 36] = x[7, 0] = poison
    y = matrix_product(Int16Rows(INT16), x, weights)
    np.testing.assert_array_equal(np.isfinite(y), np.isfinite(x @ weights))


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("terms", [96, 4097])
@pytest.mark.parametrize("coding", [Int16Rows(INT16), PairedInt16(INT16)], ids=["plain", "paired"])
def test_no_sum_of_16_bits_overflows_when_rows_and_weights_are_parallel(coding, terms, size):
    x, weights = np.full((3, terms), size, np.float32), np.ones((terms, 5), np.float32)
    np.testing.assert_allclose(matrix_product(coding, x, weights), size * terms, rtol=2e-3)


def byte_coding(format, dtype, is_centred):
    if format is PAIRS:
        return PairRows(format, dtype)
    assume(LANES == 16 if format is AMX_QUADS else format.available())
    return QuadRows(format, dtype, is_centred)


def weight_zeros(rng, dtype, outputs, is_centred):
    middle = np.array(128 if dtype == np.uint8 else 0, dtype)
    return middle if is_centred else noise_bytes(rng, dtype, outputs)


dtypes = st.sampled_from([np.dtype(np.uint8), np.dtype(np.int8)])


@settings(max_examples=50)
@given(
    windows(),
    layouts,
    st.sampled_from([PAIRS, QUADS, AMX_QUADS]),
    dtypes,
    dtypes,
    st.booleans(),
    st.sampled_from([3, 40]),
    seeds,
)
def test_sums_of_bytes_are_exact(window, layout, format, x_type, weight_type, is_centred, channels, seed):
    params, kernel, sizes = window
    rng = np.random.default_rng(seed)
    layer = stored(create("ConvInteger", params | {"group": 2}), 1, 3, centred_weights=is_centred)
    inputs = noise_bytes(rng, x_type, 2, 2 * channels, *sizes), noise_bytes(rng, weight_type, 10, channels, *kernel)
    inputs += noise_bytes(rng, x_type), weight_zeros(rng, weight_type, 10, is_centred)
    with forcing(byte_coding(format, x_type, is_centred)):
        _, y = run_relaid(layer, layout, *inputs)
    np.testing.assert_array_equal(y, truth_of(layer, *inputs))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("groups", [1, 20])
def test_requantizing_rounds_halves_to_even_and_saturates(dtype, groups):
    rng = np.random.default_rng(0)
    layer = stored(create("QLinearConv", {"group": groups}), 3, 5, centred_weights=True)
    weights = rng.integers(-3, 4, (20, 20 // groups, 1, 1)).astype(np.int8)
    one, half = np.float32(1), np.array(0.5, np.float32)
    inputs = (
        noise_bytes(rng, dtype, 1, 20, 6, 6),
        half,
        np.array(9, dtype),
        weights,
        np.array(one),
        np.array(0, np.int8),
    )
    inputs += np.array(one), np.array(7, dtype)
    _, y = run_relaid(layer, LAST, *inputs)
    np.testing.assert_array_equal(y, layer.evaluate(*inputs)[0])
    assert y.min() == np.iinfo(dtype).min and y.max() == np.iinfo(dtype).max


@settings(max_examples=25)
@given(windows((1, 2), (1, 3, 5)), st.sampled_from([1, 1, 2]), st.sampled_from([16, 22, 300]), seeds)
def test_depthwise_and_narrow_groups(window, width, channels, seed):
    params, kernel, sizes = window
    rng = np.random.default_rng(seed)
    layer = stored(create("Convolution", params | {"group": channels // width}), 1, 2)
    inputs = normal(rng, 2, channels, *sizes), normal(rng, channels, width, *kernel), normal(rng, channels)
    algorithm, y = run_relaid(layer, LAST, *inputs)
    assert algorithm.startswith("depthwise" if width == 1 else "narrow groups")
    assert_close(y, truth_of(layer, *inputs), 1e-5)


@pytest.mark.parametrize("taps", [23, 32])
def test_a_long_depthwise_kernel(taps):
    rng = np.random.default_rng(0)
    layer = stored(create("Convolution", {"group": 16, "pad": 11}), 1)
    inputs = normal(rng, 1, 16, 700), normal(rng, 16, 1, taps)
    assert_close(run_relaid(layer, LAST, *inputs)[1], truth_of(layer, *inputs), 1e-5)


@settings(max_examples=20)
@given(windows((2,), (3, 5)), dtypes, st.booleans(), seeds)
def test_depthwise_sums_of_bytes_are_exact(window, dtype, is_centred, seed):
    params, kernel, sizes = window
    rng = np.random.default_rng(seed)
    layer = stored(create("ConvInteger", params | {"group": 22}), 1, 3, centred_weights=is_centred)
    inputs = noise_bytes(rng, dtype, 2, 22, *sizes), noise_bytes(rng, dtype, 22, 1, *kernel)
    inputs += noise_bytes(rng, dtype), weight_zeros(rng, dtype, 22, is_centred)
    algorithm, y = run_relaid(layer, LAST, *inputs)
    assert "8 bits" in algorithm
    np.testing.assert_array_equal(y, truth_of(layer, *inputs))


@settings(max_examples=20)
@given(windows((1, 2), (2, 3)), st.sampled_from(["floats", "bytes", "average", "padded average"]), st.booleans(), seeds)
def test_pooling(window, kind, ceil_mode, seed):
    params, kernel, sizes = window
    rng = np.random.default_rng(seed)
    params |= per_axis("kernel", kernel) | {"ceil_mode": int(ceil_mode)}
    averaging = {"count_include_pad": int(kind == "padded average")}
    layer = create("AveragePool", params | averaging) if "average" in kind else create("MaxPool", params)
    x = noise_bytes(rng, np.int8, 2, 22, *sizes) if kind == "bytes" else normal(rng, 2, 22, *sizes)
    assert_close(run_relaid(layer, LAST, x)[1], truth_of(layer, x), 1e-6)


class TestPairing:
    """It must be as safe as a plain sum."""

    @staticmethod
    def rms_error(coding, x, weights):
        truth = x.astype(np.float64) @ weights.astype(np.float64)
        return np.sqrt(np.mean((matrix_product(coding, x, weights) - truth) ** 2))

    @settings(max_examples=80)
    @given(
        st.sampled_from([48, 100, 384, 1100]),
        st.sets(
            st.sampled_from(["unequal", "outliers", "paired outliers", "relu", "offset", "sparse", "pruned", "alike"])
        ),
        st.sampled_from(
            [(0, 0), (110, 0), (-105, 0), (0, 110), (0, -105), (100, -100), (-100, 100), (52, -110), (-55, -55)]
        ),
        seeds,
    )
    def test_its_error_is_at_most_four_times_a_plain_sums(self, terms, traits, exponents, seed):
        rng = np.random.default_rng(seed)
        x, weights = normal(rng, 24, terms), normal(rng, terms, 40)
        if "relu" in traits:
            x = np.maximum(x, 0)
        if "sparse" in traits:
            x *= rng.random(x.shape) < rng.choice([0.02, 0.15])
        if "offset" in traits:
            x += 20
        if "outliers" in traits:
            x[:, rng.integers(0, terms, 4)] *= 100
            x[:, -1] *= rng.choice([1, 30, 1000])  # a plain sum then rounds hardly anything that counts
        if "paired outliers" in traits:
            x[:, [3, 4]] *= 100
        if "pruned" in traits:
            weights *= rng.random(weights.shape) < rng.choice([0.05, 0.7])
        if "alike" in traits:  # the weights' own terms add up
            weights[1:48:3] = weights[0:48:3] * np.resize([5, -5], (16, 1))
        if "unequal" in traits and not any(exponents):
            sizes = (10 ** rng.uniform(-4, 4, terms)).astype(np.float32)
            x *= sizes
            weights /= sizes[:, None]
        x, weights = np.ldexp(x, exponents[0] - 5), np.ldexp(weights, exponents[1])
        assert self.rms_error(PAIRED, x, weights) <= 4 * self.rms_error(PLAIN, x, weights)

    def test_ordinary_rows_are_really_paired(self):
        rng = np.random.default_rng(0)
        x, weights = np.maximum(normal(rng, 24, 384), 0), normal(rng, 384, 40)
        differs = matrix_product(PAIRED, x, weights) != matrix_product(PLAIN, x, weights)
        assert differs.any(axis=1).all()

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    @pytest.mark.parametrize("side", [0, 1])
    def test_a_nan_or_an_infinity_gives_what_a_plain_sum_gives(self, value, side):
        rng = np.random.default_rng(0)
        factors = normal(rng, 24, 100), normal(rng, 100, 40)
        factors[side][5, 17] = value
        np.testing.assert_allclose(matrix_product(PAIRED, *factors), matrix_product(PLAIN, *factors), atol=1e-4)

    def test_a_row_or_an_output_of_zeros_gives_zeros(self):
        rng = np.random.default_rng(0)
        x, weights = normal(rng, 24, 100), normal(rng, 100, 40)
        x[3] = weights[:, 7] = 0
        y = matrix_product(PAIRED, x, weights)
        assert not y[3].any() and not y[:, 7].any()

    def test_the_bits_do_not_depend_on_the_threads(self):
        rng = np.random.default_rng(0)
        x, weights = normal(rng, 700, 100), normal(rng, 100, 69)
        x[::37, [3, 4]] *= 100  # so that some tiles are summed plainly
        for threads in 2, 7:
            np.testing.assert_array_equal(
                matrix_product(PAIRED, x, weights, threads), matrix_product(PAIRED, x, weights, 1)
            )

    def test_in_16_bits_it_gives_the_bits_of_a_plain_sum(self):
        rng = np.random.default_rng(0)
        x, weights = rng.uniform(-1, 1, (24, 400)).astype(np.float32), rng.uniform(-1, 1, (400, 40)).astype(np.float32)
        plain = matrix_product(Int16Rows(INT16), x, weights)  # the norms set the steps, so both round alike
        np.testing.assert_array_equal(matrix_product(PairedInt16(INT16), x, weights), plain)
