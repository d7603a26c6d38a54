"""Each form of the other ops from outside ONNX, against the engine that defines it, and how a form is refused."""

import inspect
import math
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from foreign import assert_agrees, assert_refused, assert_same, foreign_model, run, run_theirs
from onnx import TensorProto, helper, parser

import cvdnn_onnx as dnn
from cvdnn_onnx.importer.expansions import EXPANSIONS, Writer, find_expansion
from cvdnn_onnx.importer.expansions.forms import Lacking
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.importer.scope import Scope
from models import graph_model, randn, run_onnxruntime

X, GAMMA, BETA = randn(2, 3, 8), *randn(2, 8)
SCALE = np.float32(0.05)


def integers(dtype, *shape, bits=8):
    low = -(2 ** (bits - 1)) if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng(shape).integers(low, low + 2**bits, shape).astype(dtype)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-5), (np.float16, 2e-3)])
def test_skip_norms(skip, dtype, tolerance):
    x, skip, gamma, beta = (operand.astype(dtype) for operand in (X, randn(*skip, seed=1), GAMMA, BETA))
    assert_agrees("SkipLayerNormalization", x, skip, gamma, None, beta, outputs="y__s", tolerance=tolerance)
    assert_agrees("SkipSimplifiedLayerNormalization", x, skip, gamma, beta, outputs="y__s", tolerance=tolerance)


def test_the_statistics_of_a_norm():
    total = X + X
    _, mean, inverse = run("SkipLayerNormalization", X, X, GAMMA, outputs="ymi")
    assert_same([mean, inverse], [total.mean(2, keepdims=True), 1 / total.std(2, keepdims=True)])
    _, mean, inverse = run("SkipSimplifiedLayerNormalization", X, X, GAMMA, outputs="ymi")
    assert_same([mean, inverse], [np.zeros((2, 3, 1), "f4"), (total**2).mean(2, keepdims=True) ** -0.5])
    _, inverse = run("SimplifiedLayerNormalization", X, randn(3, 8), domain="", axis=1, outputs="yi")
    assert_same([inverse], [((X**2).mean((1, 2), keepdims=True) + 1e-5) ** -0.5])


@pytest.mark.parametrize("x_type, scale_type", [("f4", "f4"), ("f4", "f2"), ("f2", "f4")])
def test_a_simplified_norm_has_its_scales_type(x_type, scale_type):
    assert_agrees("SimplifiedLayerNormalization", X.astype(x_type), GAMMA.astype(scale_type), domain="", tolerance=2e-3)


@pytest.mark.parametrize("mask", [None, np.int32([[1, 1, 0], [0, 2, 1]])])
@pytest.mark.parametrize("positions", [None, np.int32([[3, 0, 1]]), np.int32([[3, 0, 1], [2, 2, 0]])])
@pytest.mark.parametrize("segments", [(None, None), (np.int32([[0, 1, 1], [1, 0, 0]]), randn(2, 8))])
def test_embeddings(mask, positions, segments):
    ids = np.int32([[4, 0, 2], [1, 1, 3]])
    operands = ids, segments[0], randn(5, 8), randn(4, 8), segments[1], GAMMA, BETA, mask, positions
    assert_agrees("EmbedLayerNormalization", *operands, outputs="yms")


@pytest.mark.parametrize(
    "activation, parameters", [("Relu", None), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.1, 0.4]), ("Clip", [-1.0, 0.5])]
)
def test_a_fused_convolution_adds_before_its_activation(activation, parameters):
    operands = randn(1, 2, 4, 4), randn(3, 2, 1, 1), None, randn(1, 3, 4, 4)
    assert_agrees("FusedConv", *operands, activation=activation, activation_params=parameters)


@pytest.mark.parametrize("activation", ["HardSigmoid", "ScaledTanh", "ParametricSoftplus"])
def test_a_fused_gemm_hands_on_its_activations_attributes(activation):
    options = {"activation": activation, "activation_alpha": 0.3, "activation_beta": 0.6}
    assert_agrees("FusedGemm", randn(3, 4), randn(5, 4), randn(5), transB=1, beta=2.0, **options)


@pytest.mark.parametrize("flags", ["transA", "transB", "transA transB transBatchA", "transBatchA transBatchB"])
def test_transposes_of_a_fused_product(flags):
    assert_agrees("FusedMatMul", *randn(2, 3, 3, 3, 3), alpha=0.5, **dict.fromkeys(flags.split(), 1))


def test_ops_that_became_standard():
    assert_agrees("GridSample", randn(1, 2, 4, 4), randn(1, 3, 3, 2), mode="bilinear", padding_mode="border")
    assert_agrees("Trilu", X, np.int64(1), upper=0)
    assert_agrees("GatherND", X, np.int32([[1, 2], [0, 0]]))
    assert_agrees("Range", np.int32(2), np.int32(6))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [2, 3], "strides": [3, 4], "pads": [0, 2, 1, 0], "ceil_mode": 1},
        {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1},
        {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    ],
)
def test_quantized_average_pooling(window, count_include_pad, channels_last, dtype):
    operands = integers(dtype, 1, 8, 8, 9), SCALE, dtype(3), SCALE, dtype(7)
    options = {"count_include_pad": count_include_pad, "channels_last": channels_last}
    assert_agrees("QLinearAveragePool", *operands, **window, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_ops_without_their_optional_zero_points(dtype):
    x = integers(dtype, 2, 3, 4, 5)
    assert_agrees("QLinearSigmoid", x, SCALE, None, SCALE / 9, None)
    assert_agrees("QLinearLeakyRelu", x, SCALE, None, SCALE, None, alpha=0.3)
    for op in "QLinearAdd", "QLinearMul":  # onnxruntime's schema has them as optional, but it loads no such node
        expected = run_theirs(op, x, SCALE, dtype(0), x[0, 0], SCALE, dtype(5), SCALE * 4, dtype(0))
        assert_same(run(op, x, SCALE, None, x[0, 0], SCALE, dtype(5), SCALE * 4), expected)
    assert_agrees("QLinearGlobalAveragePool", x, SCALE, dtype(1), SCALE, dtype(2), channels_last=1)
    for opset in 11, 13:
        lowest = dtype(np.iinfo(dtype).min)
        operands = x, SCALE, None, np.float32(1 / 256), lowest
        assert_agrees("QLinearSoftmax", *operands, opset=opset, axis=1, stored=[1, 3, 4])


# Weights have 7 bits, since onnxruntime's sums of 8-bit products saturate on CPUs without VNNI.
A, B = integers(np.uint8, 4, 8), integers(np.int8, 8, 6, bits=7)
PER_COLUMN = abs(randn(6)) / 50, integers(np.int8, 6, bits=3)


@pytest.mark.parametrize("result", [(), (np.float32(2), np.uint8(128)), (np.float32(2),)])
@pytest.mark.parametrize("weights", [(SCALE, np.int8(0)), PER_COLUMN])
def test_a_quantized_gemm(weights, result):
    operands = A, SCALE, np.uint8(120), B.T, *weights, integers(np.int32, 4, 6), *result
    assert_agrees("QGemm", *operands, alpha=0.5, transB=1)


@pytest.mark.parametrize("weights", [(SCALE, None), PER_COLUMN])
def test_integer_products_with_float_results(weights):
    scale, zero = weights
    assert_agrees("MatMulIntegerToFloat", A, B, SCALE, scale, np.uint8(9), zero, randn(6))
    assert_agrees("DynamicQuantizeMatMul", X, B, scale, zero, randn(6))


@pytest.mark.parametrize("scale, zero", [(SCALE / 9, None), (SCALE / 9, PER_COLUMN[1]), (PER_COLUMN[0], np.int8(1))])
def test_quantized_attention(scale, zero):
    operands = A[None], B, randn(6), SCALE / 9, scale, np.int32([[0] + [1] * 6]), np.uint8(120), zero
    assert_agrees("QAttention", *operands, randn(2, 1, 2, 3, 1), num_heads=2, unidirectional=1, outputs="yp")


@pytest.mark.parametrize("groups", [None, np.int32(np.arange(48) * 7 % 3)])
def test_weights_of_4_bits(groups):
    def operands(zeros):
        return randn(2, 48), integers(np.uint8, 5, 3, 8), randn(5, 3), zeros, groups, randn(5)

    options = {"K": 48, "N": 5, "block_size": 16, "stored": range(1, 6)}
    packed = integers(np.uint8, 5, 2)
    plain = np.stack([packed & 15, packed >> 4], 2).reshape(5, 4)[:, :3].astype(np.float32)
    assert_agrees("MatMulNBits", *operands(None), **options)
    assert_agrees("MatMulNBits", *operands(plain), **options)
    # Beside g_idx, onnxruntime 1.32 overlooks packed zero points, so it is given the same ones as floats.
    assert_same(
        run("MatMulNBits", *operands(packed), **options), run_theirs("MatMulNBits", *operands(plain), **options)
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_quantized_table_gives_zeros_for_an_index_out_of_range(bits, has_zeros):
    zeros = integers(np.uint8, 5, math.ceil(3 * bits / 8)) if has_zeros else None
    operands = integers(np.uint8, 5, 6 * bits), np.int32([[1, 7, -1], [-5, -6, 5]]), randn(5, 3), zeros
    assert_agrees("GatherBlockQuantized", *operands, bits=bits, block_size=16, stored=[0, 2, 3])


@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (-1, -1)])
def test_a_table_of_int4_on_any_axes(axes):
    scales = randn(2, 20) if axes[1] == 0 else randn(20, 2)
    operands = integers(np.int8, 20, 20, bits=4).astype(ml_dtypes.int4), np.int64([3, 20, -2]), scales.astype("f2")
    options = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16, "stored": [0, 2]}
    assert_agrees("GatherBlockQuantized", *operands, **options, tolerance=1e-3)


@pytest.mark.parametrize("shape, block", [((1, 1), 0), ((5, 1), 0), ((1, 2), 16)])
def test_a_table_of_float8(shape, block):
    table, scales = randn(5, 32).astype(ml_dtypes.float8_e4m3fn), randn(*shape)
    expected = (table.astype("f4") * np.repeat(scales, 32 // shape[1], 1))[[4, 1]]
    assert_same(
        run("GatherBlockQuantized", table, np.int64([4, 1]), scales, block_size=block, stored=[0, 2]), [expected]
    )


def group_norm(x, gamma, beta):
    """In 2 groups, with channels last. onnxruntime has the diffusion ops only on a GPU."""
    groups = x.reshape(len(x), -1, 2, 4)
    centred = groups - groups.mean((1, 3), keepdims=True)
    return (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(x.shape) * gamma + beta


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("skip", [(2, 3, 5, 8), (2, 1, 1, 8), (2, 8)])
def test_group_norms(skip, channels_last):
    def arranged(x):
        return x if channels_last or x.ndim == 2 else np.moveaxis(x, 3, 1)

    x, skip = randn(2, 3, 5, 8), randn(*skip, seed=1)
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + BETA
    y = group_norm(total, GAMMA, BETA)
    options = {"groups": 2, "channels_last": channels_last}
    results = run(
        "SkipGroupNorm", arranged(x), GAMMA, BETA, arranged(skip), BETA, activation=1, outputs="ys", **options
    )
    assert_same(results, [arranged(y / (1 + np.exp(-y))), arranged(total)])
    results = run("GroupNorm", arranged(total).astype("f2"), GAMMA, BETA, activation=0, **options)
    assert_same(results, [arranged(y).astype("f2")], 2e-3)


def test_the_other_diffusion_ops():
    x, weights = randn(1, 2, 5, 4), randn(3, 2, 3, 2)
    [y] = run_theirs("Conv", x, weights, randn(3), domain="", strides=[2, 1])
    assert_same(
        run("NhwcConv", *[np.moveaxis(a, 1, 3) for a in (x, weights)], randn(3), strides=[2, 1]), [np.moveaxis(y, 1, 3)]
    )
    assert_same(run("BiasAdd", X, BETA, X[::-1]), [X + BETA + X[::-1]])
    left, right = np.split(X + BETA, 2, 2)
    assert_same(run("BiasSplitGelu", X, BETA), [left * run_theirs("Gelu", right)[0]])
    assert_same(run("GemmFastGelu", X, randn(8, 8), BETA), run_theirs("FastGelu", X @ randn(8, 8), BETA))


def test_fake_quantize_by_channel():
    """The first range is ordinary, the second upside down, and the third a point."""
    x = np.float32([[-9, 0.4, 1.6, 2.5, 9]] * 3)
    low, high = np.float32([[0], [4], [1]]), np.float32([[4], [0], [1]])
    [y] = run("FakeQuantize", x, low, high, np.float32(10), np.float32(50), domain="org.openvinotoolkit", levels=5)
    assert y.tolist() == [[10, 10, 30, 30, 50], [10, 50, 30, 30, 50], [10, 10, 50, 50, 50]]


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-14)])
def test_erfc_keeps_its_tail(dtype, tolerance):
    x = np.array([*np.linspace(-6, 9, 301), np.inf, -np.inf, np.nan], dtype)
    np.testing.assert_allclose(run("Erfc", x, domain="")[0], list(map(math.erfc, x)), rtol=tolerance)


@pytest.mark.parametrize("labels", ['string[3] names = {"ant", "bee", "cat"}', "int64[3] names = {7, 8, 9}"])
def test_a_classifier_that_ends_in_zip_map_gives_its_scores(labels):
    model = parser.parse_model(f"""<ir_version: 7, opset_import: ["": 13, "ai.onnx.ml": 1]>
        g (float[n,3] x) => (label, seq(map(int64, float)) probabilities) <{labels}> {{
            scores = Softmax(x)  best = ArgMax <axis = 1> (scores)
            label = ai.onnx.ml.ArrayFeatureExtractor(names, best)
            probabilities = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 8, 9]> (scores) }}""")
    x = np.log(np.float32([[0.2, 0.1, 0.7], [0.3, 0.6, 0.1]]))
    net = dnn.readNetFromONNX(model)
    assert_same([net.forward(x, "probabilities")], [np.exp(x)])
    assert net.forward(x, "label").tolist() == ([["cat", "bee"]] if "ant" in labels else [[9, 8]])


@pytest.mark.parametrize("op, reduce", [("MaxPool", np.max), ("AveragePool", np.mean)])
@pytest.mark.parametrize("kernel", [(1, 2, 2, 1), (2, 1, 2, 2), (1, 2, 2, 2, 1), (2, 2, 1, 2, 2, 1, 2)])
def test_pooling_in_more_than_three_axes(op, reduce, kernel):
    x = randn(2, 1, *[4 if size == 2 else 3 for size in kernel])
    windows = x.reshape(2, 1, *[part for size, whole in zip(kernel, x.shape[2:]) for part in (whole // size, size)])
    expected = reduce(windows, tuple(range(3, windows.ndim, 2)))
    assert_same(run(op, x, domain="", kernel_shape=kernel, strides=kernel), [expected])


def test_pooling_in_four_axes_keeps_its_pads():
    x, options = randn(2, 3, 5, 6, 4), {"domain": "", "count_include_pad": 1}
    [y] = run_theirs("AveragePool", x, kernel_shape=[3, 2, 1], pads=[1, 0, 0, 2, 1, 0], **options)
    results = run("AveragePool", x[..., None], kernel_shape=[3, 2, 1, 1], pads=[1, 0, 0, 0, 2, 1, 0, 0], **options)
    assert_same(results, [y[..., None]])
    assert_refused(r"output 1 \('i'\)", "MaxPool", x[None], domain="", kernel_shape=[1] * 4, outputs="yi")


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"])
def test_float8_rounds_and_saturates(kind, saturate):
    code = TensorProto.DataType.Value(kind)
    x = np.float32([[*randn(40) * 9, 0, 1e-4, 1.0625, 1.1875, 230, 1e6, -1e6, np.nan]] * 2)
    nodes = [
        helper.make_node("QuantizeLinear", "xsz", "q", saturate=saturate, axis=0),
        helper.make_node("DequantizeLinear", "qsz", "y", axis=0),
        helper.make_node("Cast", "x", "c", to=code, saturate=saturate),
        helper.make_node("Cast", "c", "w", to=TensorProto.FLOAT),
    ]
    model = graph_model(nodes, {"x": x}, {"s": np.float32([0.5, 3])}, "yw", opset=19)
    model.graph.initializer.append(helper.make_tensor("z", code, [2], [0, 0]))
    np.testing.assert_array_equal(dnn.readNetFromONNX(model).forward(x, ["y", "w"]), run_onnxruntime(model, {"x": x}))


def test_a_convolution_between_float8_tensors():
    x, weights = randn(1, 4, 6, 6), randn(3, 4, 3, 3).astype(ml_dtypes.float8_e4m3fn)
    nodes = [
        helper.make_node("QuantizeLinear", "xsz", "q"),
        helper.make_node("DequantizeLinear", "qsz", "d"),
        helper.make_node("DequantizeLinear", "wsz", "f"),
        helper.make_node("Conv", "df", "c"),
        helper.make_node("QuantizeLinear", "csz", "r"),
        helper.make_node("DequantizeLinear", "rsz", "y"),
    ]
    model = graph_model(
        nodes, {"x": x}, {"s": np.float32(0.5), "z": np.zeros((), weights.dtype), "w": weights}, opset=19
    )
    [sums] = run_theirs("Conv", (x * 2).astype(weights.dtype).astype("f4"), weights.astype("f4"), domain="")
    assert_same([dnn.readNetFromONNX(model).forward(x)], [(sums / 2).astype(weights.dtype).astype("f4") / 2])


def test_a_form_is_refused_by_its_name():
    assert_refused("the attribute 'beta' is not supported: it takes alpha", "QuickGelu", X, beta=1.0)
    assert_refused("the attribute 'alpha' must be a single number", "QuickGelu", X, alpha="large")
    assert_refused("the required attribute 'num_heads' is missing", "MultiHeadAttention", X, X, X)
    assert_refused(r"its input 1 \(bias\) is omitted", "BiasGelu", X)
    assert_refused(r"its input 1 is not supported: it takes 1 \(x\)", "Gelu", X, X)
    assert_refused(r"its output 1 \('z'\) is not supported", "Gelu", X, outputs="yz")
    assert_refused("activation = 'Exp' is not supported", "FusedGemm", X[0], X[0].T, activation="Exp")


def test_a_file_cannot_name_the_layers_that_expansions_use():
    assert_refused("unsupported op", "Erfc", X, domain="cvdnn_onnx")
    with pytest.raises(dnn.error, match="unsupported op"):
        dnn.readNetFromONNX(foreign_model("CacheMask", [X], domain="")[0])


@pytest.mark.parametrize("domain, op", EXPANSIONS)
def test_no_form_fails_in_pythons_words(domain, op):
    """Whatever inputs and attributes a node has, its expansion is written or raises our error."""
    expand = EXPANSIONS[domain, op].expand
    formals = inspect.signature(expand).parameters.values()
    inputs = ["" if x.annotation == Lacking else x.name for x in formals if x.kind is x.POSITIONAL_OR_KEYWORD][1:]
    required = [x for x in formals if x.kind is x.KEYWORD_ONLY and x.default is x.empty]
    usual = {x.name: (1,) * 4 if "Sequence" in str(x.annotation) else 2 if x.name == "levels" else 1 for x in required}
    forms = [([*inputs, "a", "b", "c"][:count], usual) for count in range(len(inputs) + 4)]
    forms += [(["" if name == omitted else name for name in inputs], usual) for omitted in inputs]
    odd_values = 0, -1, 1.5, "text", (), (1, 2), ("text",), X, (X,)
    forms += [(inputs, usual | {x.name: value}) for x in formals for value in odd_values]
    written = 0
    for names, attributes in forms:
        node = OnnxNode("node", op, 1, attributes, names, ["y"], domain, Scope(None))
        with suppress(dnn.error):
            written += bool(find_expansion(node) and Writer(node).function(expand))
    assert written
