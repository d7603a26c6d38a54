"""Convolution, Deconvolution and MatMul on the register tile. .ci/run repeats this folder at every vector width."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cvdnn_layers.ops  # noqa: F401
import cvdnn_onnx as dnn
from cvdnn_layers.base import OperandFacts, TensorSpec, create
from cvdnn_layers.cpu import products
from cvdnn_layers.cpu.backend import CpuBackend
from cvdnn_layers.cpu.gemm import arguments, choice
from cvdnn_layers.jit.target import TARGET
from cvdnn_layers.lowering import PlanOptions
from cvdnn_onnx.net.explaining import explain
from geometries import Case, cases
from guarded import check, run_guarded
from models import assert_close, node_model, randn


@settings(max_examples=150)
@given(cases("ConvTranspose") | cases("Conv"))
def test_direct_algorithms_match_the_reference(case):
    assert "winograd" not in check(case.layer(), *case.arrays(), winograd=False)


def forcing(data):
    """Have the planner take any algorithm and any box, whatever they cost."""

    def choose(request, sizes):
        prepacked = request.packable and data.draw(st.booleans(), label="prepacked")
        found = choice.algorithms(request._replace(winograd=True), prepacked)
        box = tuple(data.draw(st.integers(1, size), label="box") for size in sizes)
        return data.draw(st.sampled_from(found[::-1]), label="algorithm"), box, 1e-9

    return mock.patch.object(arguments, "choose", choose)


@settings(max_examples=70)
@given(cases("ConvTranspose") | cases("Conv"), st.data())
def test_every_algorithm_and_box_matches_the_reference(case, data):
    with forcing(data):
        check(case.layer(), *case.arrays())


@settings(max_examples=60)
@given(cases("ConvTranspose"))
def test_overlap_add_matches_the_reference(case):
    assume(any(k > s for k, s in zip(case.weights[2:], case.attributes["strides"])) and max(case.x[2:]) > 1)
    with mock.patch.object(products, "cycles_of", lambda way: "overlap" not in way.algorithm):
        assert "overlap" in check(case.layer(), *case.arrays())


def upsampling(x, outputs, kernel=4, stride=2, pad=1, **more):
    rank = len(x) - 2
    attributes = {"strides": [stride] * rank, "pads": [pad] * 2 * rank, **more}
    return Case("ConvTranspose", x, (x[1], outputs, *[kernel] * rank), attributes)


@pytest.mark.parametrize(
    ("case", "kept"),
    [
        (upsampling((4, 255, 8, 8), 130), False),
        (Case("Conv", (1, 193, 70), (385, 193, 5), {"pads": [2, 2]}), False),
        (Case("Conv", (1, 768, 63), (190, 768, 1), {}), False),
        (upsampling((1, 64, 64, 64), 64), True),  # its input and output are larger
        (upsampling((1, 512, 1, 1), 128), True),  # packing would take longer than multiplying
    ],
    ids=str,
)
def test_packed_weights_are_kept_only_where_they_pay(case, kept):
    specs = [None if x is None else TensorSpec.of(x) for x in case.arrays()]
    lowering = CpuBackend().lower(case.layer(), specs, case.layer().infer(*specs), PlanOptions())
    assert any(packing.packer.spec for step in lowering.steps for packing in step.packings) == kept
    check(case.layer(), *case.arrays())


def same_size(x, outputs, kernel=3, dilation=1):
    rank = len(x) - 2
    attributes = {"dilations": [dilation] * rank, "pads": [kernel // 2 * dilation] * 2 * rank}
    return Case("Conv", x, (outputs, x[1], *[kernel] * rank), attributes)


@pytest.mark.parametrize(
    "case",
    [
        upsampling((1, 96, 301), 40, kernel=16, stride=8, pad=4),
        upsampling((2, 128, 17, 23), 37),
        upsampling((1, 96, 31, 30), 64, kernel=3, output_padding=[1, 1]),
        upsampling((1, 64, 5, 12, 13), 32),
        same_size((1, 64, 1000), 64, kernel=11),
        same_size((1, 64, 1000), 64, kernel=7, dilation=3),
        same_size((1, 256, 33, 45), 48),
        same_size((1, 64, 40, 50), 64, dilation=2),
        same_size((1, 32, 6, 21, 35), 32),
    ],
    ids=str,
)
def test_large_layers_get_winograd_unless_it_is_off(case):
    assert "winograd" in check(case.layer(), *case.arrays())
    assert "winograd" not in check(case.layer(), *case.arrays(), winograd=False)


@pytest.mark.parametrize(
    "case",
    [
        upsampling((5, 33, 1, 1), 21, stride=1, pad=0),
        upsampling((1, 24, 37, 64), 1, kernel=2, pad=0),
        upsampling((1, 7, 5, 6, 16), 5, kernel=2, pad=0),
        upsampling((1, 6, 9, 21), 3, kernel=1, stride=3, pad=0),
        upsampling((1, 18, 11), 1, kernel=256, stride=64, pad=0),
        upsampling((1, 34, 13), 1, kernel=1024, stride=256, pad=0),  # an inverse STFT
        upsampling((1, 5, 4, 6), 5, kernel=64, stride=32, pad=16),  # FCN-32s
        upsampling((1, 3, 5, 6), 1, kernel=32, stride=16, pad=8, group=3),
        upsampling((1, 3, 40), 2, kernel=42, stride=21, pad=3),
        Case("Conv", (1, 1, 9000), (34, 1, 2048), {"strides": [512]}),  # an STFT
        upsampling((2, 12, 19, 19), 1, group=12),
        upsampling((1, 300, 2, 3), 70),
        same_size((1, 200, 3, 3), 100),
        Case("ConvTranspose", (1, 9, 70, 1), (9, 5, 8, 1), {"strides": [4, 1]}),
        same_size((3, 40, 1, 1), 50, kernel=1),
        same_size((1, 9, 50, 67), 17, kernel=1),
        Case("Conv", (2, 5, 3, 4), (19, 5, 3, 4), {}),
        Case("Conv", (1, 3, 40, 200), (8, 3, 16, 16), {"strides": [16, 16]}),
    ],
    ids=str,
)
def test_special_shapes(case):
    check(case.layer(), *case.arrays())


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@settings(max_examples=40)
@given(case=cases("ConvTranspose") | cases("Conv"), where=st.integers(0, 10**6))
def test_a_nan_reaches_only_the_outputs_that_depend_on_it(poison, case, where):
    x, weights, bias = case.arrays()
    x.flat[where % x.size] = poison
    _, (y,) = run_guarded(case.layer(), x, weights, bias, winograd=False)
    np.testing.assert_array_equal(np.isfinite(y), np.isfinite(case.layer().evaluate(x, weights, bias)[0]))


def test_with_winograd_a_nan_stays_in_the_tiles_that_read_it():
    case = same_size((1, 256, 33, 45), 48)
    x, weights, bias = case.arrays()
    x[0, 3, 17, 21] = np.nan
    algorithm, (y,) = run_guarded(case.layer(), x, weights, bias)
    rows, columns = np.nonzero(np.isnan(y).any((0, 1)))
    assert "winograd" in algorithm and np.isnan(y[0, :, 16:19, 20:23]).all()
    assert abs(rows - 17).max() <= 4 and abs(columns - 21).max() <= 4


@settings(max_examples=60)
@given(st.data())
def test_matmul_broadcasts_its_leading_axes(data):
    rows, depth, columns = (data.draw(st.sampled_from([1, 2, 8, 13, 48, 101])) for _ in range(3))
    leading = data.draw(st.lists(st.integers(1, 3), max_size=2))
    a, b = ([data.draw(st.sampled_from([size, 1])) for size in leading[data.draw(st.integers(0, 2)) :]] for _ in "ab")
    check(create("MatMul", {}), randn(*a, rows, depth), randn(*b, depth, columns, seed=1))


def test_long_sums_keep_their_precision():
    check(create("MatMul", {}), abs(randn(3, 500_000)), abs(randn(500_000, 5)))
    case = Case("Conv", (1, 100_000, 3), (32, 100_000, 2), {})
    check(case.layer(), *map(abs, case.arrays()), winograd=False)


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("c", [None, (), (35,), (11, 1), (11, 35)])
def test_gemm(trans_a, trans_b, c):
    layer = create("Gemm", {"transA": trans_a, "transB": trans_b, "alpha": 0.5, "beta": 2.0})
    a, b = randn(*(11, 20)[:: 1 - 2 * trans_a]), randn(*(20, 35)[:: 1 - 2 * trans_b])
    check(layer, a, b, *([] if c is None else [np.asarray(randn(*c))]))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 700, 201), (41, 17_000, 67), (70, 17_000, 67)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_large_stored_matrix_with_few_rows(rows, depth, columns, transposed):
    layer = create("Gemm", {"transB": transposed}).knowing(OperandFacts(stored=frozenset([1])))
    b = randn(depth, columns)
    check(layer, randn(rows, depth), b.T.copy() if transposed else b)


@pytest.mark.skipif(not TARGET.is_x86, reason="other cores multiply denormals at full speed")
def test_denormal_weights_count_as_zero_but_only_within_the_kernel():
    tiny = np.full((4, 4), 1e-40, np.float32)
    assert not run_guarded(create("MatMul", {}), np.ones((4, 4), np.float32), tiny)[1][0].any()
    assert (tiny * 2 > tiny).all()


@pytest.mark.parametrize("kind", ["pruned", "ternary"])
def test_a_stored_matrix_is_packed_for_few_rows_whatever_its_values(kind):
    a, b = randn(3, 400), randn(400, 400)
    b = b * (b > 1.7) if kind == "pruned" else np.sign(np.rint(b))
    net = dnn.readNetFromONNX(node_model("MatMul", a, b))
    assert_close(net.forward(a), a @ b)
    assert sum(packing.nbytes for packing in explain(net).schedules[0].packings) >= b.nbytes
