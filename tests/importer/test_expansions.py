"""Ops that are expanded into others: ONNX's own functions, retired ops, and what onnxruntime writes into a file."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import cvdnn_onnx as dnn
from models import assert_close, graph_model, randn, run_onnxruntime
from one_node import assert_all_close, assert_refused, ints

X = randn(2, 3, 6, 5)
STEP = "one step of the quantized result, since a tie may round either way"


def parse(inputs, body, outputs="float[?] y", opset=17, **stored):
    text = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]> g ({inputs}) => ({outputs}) {{ {body} }}'
    model = parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    for y in model.graph.output:
        y.type.tensor_type.ClearField("shape")
    return model


def assert_agrees(model, feeds, tolerance=2e-5, holding=""):
    assert {node.op_type for node in model.graph.node}.issuperset(holding.split())
    results = dnn.readNetFromONNX(model).forward(feeds, [])
    for y, expected in zip(results, run_onnxruntime(model, feeds), strict=True):
        step = np.diff(np.unique(expected)).min() / abs(expected).max() if tolerance == STEP else 0
        assert_all_close([y], [expected], 1.01 * step or tolerance)


@pytest.mark.parametrize(
    "op, stored, attributes",
    [
        ("Affine", [], {"alpha": 2.0, "beta": -1.0}),
        ("Scale", [], {"scale": 3.0}),
        ("ImageScaler", [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ScaledTanh", [], {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", [], {"alpha": 1.7, "beta": 0.6}),
        ("Crop", [], {"border": [1, 2, 0, 1]}),
        ("Crop", [], {"border": [1, 2, 0, 0], "scale": [3, 2]}),
        ("DynamicSlice", [ints(1, 0), ints(9, -1), ints(3, 1)], {}),
        ("MeanVarianceNormalization", [], {"across_channels": 1}),
        ("MeanVarianceNormalization", [], {"across_channels": 0}),
    ],
)
def test_retired_ops(op, stored, attributes):
    model = graph_model(
        [helper.make_node(op, ["x", *"abc"[: len(stored)]], "y", **attributes)],
        {"x": X},
        dict(zip("abc", stored)),
        opset=8,
    )  # noqa: E501
    assert_agrees(model, {"x": X})


@pytest.mark.parametrize(
    "node, expected",
    [
        ("s = Shape(x) y = ConstantFill <input_as_shape = 1> (s)", np.zeros(X.shape, np.float32)),
        ("y = ConstantFill <extra_shape = [2], value = 7.0, dtype = 6> (x)", np.full((*X.shape, 2), 7, np.int32)),
        ("y = GivenTensorFill <shape = [2, 1], values = [1.0, 2.0]> ()", np.float32([[1], [2]])),
    ],
)
def test_retired_fills(node, expected):
    net = dnn.readNetFromONNX(parse("float[2,3,6,5] x", node, opset=9))
    np.testing.assert_array_equal(net.forward(X), expected, strict=True)


def test_an_unknown_form_is_refused():
    assert_refused("'gamma' is not supported", "Affine", X, gamma=1.0)


def test_a_definition_keeps_the_precision_of_float64():
    x, scale = randn(3, 8, dtype=float) * 1e30, randn(8, dtype=float)
    model = graph_model([helper.make_node("RMSNormalization", ["x", "s"], "y")], {"x": x}, {"s": scale}, opset=23)
    assert_close(dnn.readNetFromONNX(model).forward(x), x / np.sqrt((x * x).mean(1, keepdims=True)) * scale, 1e-14)
    model = parse("int64 n", "y = HannWindow <output_datatype = 11, periodic = 0> (n)")
    assert_close(dnn.readNetFromONNX(model).forward(np.array(9)), np.hanning(9), 1e-14)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_shrink_in_whole_numbers(dtype):
    x = np.array([0, 1, 2, 5, 100, -5]).astype(dtype)
    assert_agrees(graph_model([helper.make_node("Shrink", "x", "y", lambd=1.5, bias=1.5)], {"x": x}), {"x": x})


def test_bernoulli_draws_a_one_with_the_given_probability():
    model = parse("float[2,?] x", "y = Bernoulli <seed = 1.0> (x)")
    drawn = dnn.readNetFromONNX(model).forward(np.repeat([[0.1], [1]], 2000, 1))
    np.testing.assert_allclose(drawn.mean(1), [0.1, 1], atol=0.03)


def test_a_definition_that_needs_a_rank_works_in_a_branch_of_a_function():
    text = """<ir_version: 10, opset_import: ["": 23, "my": 1]>
        g (float[n,5,8] x, float[n,5,2] c, bool b) => (y) { y = my.Block(x, c, b) }
        <domain: "my", opset_import: ["": 23]> Block (x, c, b) => (y) {
            lead = Shape <end = 2> (x)  heads = Constant <value_ints = [2, 4]> ()
            shape = Concat <axis = 0> (lead, heads)
            r = Reshape(x, shape)  q = Transpose <perm = [0, 2, 1, 3]> (r)
            y = If(b) <then_branch = t () => (p) { m = Neg(q) p = RotaryEmbedding(m, c, c) },
                       else_branch = e () => (o) { o = Neg(q) }> }"""
    assert_agrees(parser.parse_model(text), {"x": randn(1, 5, 8), "c": randn(1, 5, 2), "b": np.array(True)})


def norm(x, y):
    """A layer normalization as PyTorch spells it out."""
    return f"""{y}m = ReduceMean <axes = [-1]> ({x}) {y}c = Sub({x}, {y}m) {y}p = Pow({y}c, two)
        {y}v = ReduceMean <axes = [-1]> ({y}p) {y}e = Add({y}v, tiny) {y}s = Sqrt({y}e) {y}n = Div({y}c, {y}s)
        {y}g = Mul({y}n, gamma) {y} = Add({y}g, beta) """


def heads(name, perm):
    return f"""{name}0 = MatMul(n, w{name}) {name}1 = Add({name}0, b{name}) {name}2 = Reshape({name}1, split)
        {name} = Transpose <perm = {perm}> ({name}2) """


def weights(**shapes):
    return {name: randn(*shape, seed=i) / 3 for i, (name, shape) in enumerate(shapes.items())}


NUMBERS = {name: np.float32(x) for name, x in {"one": 1, "two": 2, "half": 0.5, "tiny": 1e-5, "root": 2**0.5}.items()}
BERT = (
    parse(
        "int64[b,s] ids, int64[b,s] kinds, int64[b,s] mask",
        "p0 = Shape(ids) p1 = Gather(p0, unit) p2 = Cast <to = 7> (p1) p3 = Range(zero, p2, unit) "
        "p4 = Unsqueeze <axes = [0]> (p3) p5 = Shape(ids) p6 = Gather(p5, zero) p7 = Unsqueeze <axes = [0]> (p6) "
        "p8 = Shape(ids) p9 = Gather(p8, unit) pa = Unsqueeze <axes = [0]> (p9) pb = Concat <axis = 0> (p7, pa) "
        "positions = Expand(p4, pb) "
        "e0 = Gather(words, ids) e1 = Gather(places, positions) e2 = Gather(segments, kinds) "
        f"e3 = Add(e0, e1) e = Add(e3, e2) {norm('e', 'n')}"
        f"{heads('q', [0, 2, 1, 3])} {heads('k', [0, 2, 3, 1])} {heads('v', [0, 2, 1, 3])}"
        "m0 = Unsqueeze <axes = [1]> (mask) m1 = Unsqueeze <axes = [2]> (m0) m2 = Cast <to = 1> (m1) m3 = Sub(one, m2) "
        "m = Mul(m3, low) s0 = MatMul(q, k) s1 = Div(s0, two) s2 = Add(s1, m) s = Softmax <axis = 3> (s2) "
        "o0 = MatMul(s, v) o1 = Transpose <perm = [0, 2, 1, 3]> (o0) o2 = Reshape(o1, join) o3 = MatMul(o2, wo) "
        f"o4 = Add(o3, bo) o = Add(o4, n) {norm('o', 'r')} f0 = MatMul(r, wf) f1 = Add(f0, bf) "
        "f2 = Div(f1, root) f3 = Erf(f2) f4 = Add(f3, one) f5 = Mul(f1, f4) y = Mul(f5, half)",
        opset=12,
        **weights(words=(9, 16), places=(5, 16), segments=(2, 16), gamma=[16], beta=[16]),
        **weights(**{f"w{x}": (16, 16) for x in "qkvof"}, **{f"b{x}": [16] for x in "qkvof"}),
        **NUMBERS,
        zero=0,
        unit=1,
        split=ints(0, 0, 4, 4),
        join=ints(0, 0, 16),
        low=np.float32(-10000),
    ),
    {"ids": np.arange(10).reshape(2, 5) % 9, "kinds": np.eye(2, 5, dtype=int), "mask": np.tri(2, 5, 2, dtype=int)},
)
# onnxruntime fuses only where it knows the shapes.
BERT[0].graph.value_info.extend(helper.make_tensor_value_info(x, 1, ["b", "s", 16]) for x in ("e1", *"enor"))
CNN = (
    parse(
        "float[2,3,6,5] x, bool[6,5] pick",
        "a0 = Conv <pads = [1, 1, 1, 1]> (x, w, bias) a = Clip(a0, tiny, two) b0 = Conv(a, p) b1 = HardSigmoid(b0) "
        "c0 = Conv(b1, p) c1 = Tanh(c0) d = Conv(c1, p) l = LeakyRelu <alpha = 0.2> (d) "
        "s = Sigmoid(l) m = Mul(s, b1) t = Add(m, c1) "
        "h = Where(pick, t, l) j = Concat <axis = 1> (h, a) v = AveragePool <kernel_shape = [2, 2]> (j) "
        "g = GlobalAveragePool(v) f = Flatten(g) e = Gemm <transB = 1> (f, fc, fb) r = Elu <alpha = 0.5> (e) "
        "y = Softmax(r)",
        "float[?] y, float[?] v",
        **weights(w=(4, 3, 3, 3), bias=[4], p=(4, 4, 1, 1), fc=(5, 8), fb=[5]),
        **NUMBERS,
    ),
    {"x": X, "pick": randn(6, 5) > 0},
)
MIXER = (
    parse(
        "float[2,5,40] x",
        "p = Pow(x, two) v = ReduceMean <axes = [-1]> (p) e = Add(v, tiny) s = Sqrt(e) n = Div(x, s) r = Mul(n, gamma) "
        "a = MatMul(r, w) b = Add(a, bias) g = Sigmoid(b) h = Mul(b, g) t = Transpose <perm = [0, 2, 1]> (h) "
        "k = MatMul(t, x) y = Mul(k, half)",
        **weights(gamma=[40], w=(40, 7), bias=[7]),
        **NUMBERS,
    ),
    {"x": randn(2, 5, 40)},
)
LSTM = (
    parse(
        "float[4,2,6] x",
        'y, h = LSTM <hidden_size = 3, direction = "bidirectional"> (x, w, r, b)',
        "float[?] y, float[?] h",
        **weights(w=(2, 12, 6), r=(2, 12, 3), b=(2, 24)),
    ),
    {"x": randn(4, 2, 6)},
)


@pytest.fixture
def optimised(tmp_path):
    def optimise(model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 4
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)

    return optimise


@pytest.fixture
def quantized(tmp_path):
    def quantize(model, feeds=None, **options):
        onnx.save(model, source := tmp_path / "float.onnx")
        if feeds:
            batches = iter([feeds])
            reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
            quantization.quantize_static(source, tmp_path / "quantized.onnx", reader, **options)
        else:
            options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantization.quantize_dynamic(source, tmp_path / "quantized.onnx", **options)
        return onnx.load(tmp_path / "quantized.onnx")

    return quantize


@pytest.mark.parametrize(
    "case, ops",
    [
        (BERT, "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu"),
        (CNN, "FusedConv FusedGemm"),
        (MIXER, "SimplifiedLayerNormalization QuickGelu FusedMatMul"),
    ],
)
def test_what_onnxruntimes_optimiser_writes(case, ops, optimised):
    assert_agrees(optimised(case[0]), case[1], holding=ops)


# Weights have 7 bits, since onnxruntime's sums of 8-bit products saturate on CPUs without VNNI.
NARROW = {"reduce_range": True}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [QuantType.QUInt8, QuantType.QInt8])
def test_a_file_in_the_qoperator_format(kind, per_channel, quantized):
    options = {"quant_format": QuantFormat.QOperator, "extra_options": {"ForceQuantizeNoInputCheck": True}}
    model = quantized(*CNN, activation_type=kind, per_channel=per_channel, **options, **NARROW)
    ops = "Add Mul Sigmoid LeakyRelu Where Concat AveragePool GlobalAveragePool Softmax".split()
    assert_agrees(model, CNN[1], STEP, "QGemm QLinear" + " QLinear".join(ops))


def test_a_file_in_the_qdq_format(quantized, optimised):
    model = quantized(*CNN, activation_type=QuantType.QUInt8, **NARROW)
    assert_agrees(model, CNN[1], STEP)
    assert_agrees(optimised(model), CNN[1], STEP, "QLinearAdd QGemm")
    model = quantized(*CNN, activation_type=QuantType.QUInt16, extra_options={"UseQDQContribOps": True})
    assert "com.microsoft" in {node.domain for node in model.graph.node}
    assert_agrees(model, CNN[1], 1e-4)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_file(per_channel, quantized, optimised):
    options = {"per_channel": per_channel, **NARROW}
    assert_agrees(optimised(quantized(MIXER[0], **options)), MIXER[1], 1e-4, "DynamicQuantizeMatMul")
    assert_agrees(optimised(quantized(BERT[0], **options)), BERT[1], 1e-4, "MatMulIntegerToFloat")
    assert_agrees(quantized(optimised(BERT[0]), **options), BERT[1], 1e-4, "QAttention QEmbedLayerNormalization")
    assert_agrees(quantized(LSTM[0], **options), LSTM[1], 0.01, "DynamicQuantizeLSTM")


@pytest.mark.parametrize("bits, symmetric", [(4, True), (4, False), (8, False), (2, False)])
def test_weights_in_blocks_of_a_few_bits(bits, symmetric):
    pytest.importorskip("onnx_ir")
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    lookup = parse("int64[3] x", "y = Gather(table, x)", opset=21, table=randn(9, 40)), {"x": ints(8, 0, 3)}
    for (model, feeds), op, written in (MIXER, "MatMul", "MatMulNBits"), (lookup, "Gather", "GatherBlockQuantized"):
        if op == "MatMul" or bits == 4:
            config = DefaultWeightOnlyQuantConfig(16, symmetric, op_types_to_quantize=(op,), bits=bits)
            quantizer = MatMulNBitsQuantizer(onnx.load_from_string(model.SerializeToString()), bits, algo_config=config)
            quantizer.process()
            assert_agrees(quantizer.model.model, feeds, holding=written)


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_weights_in_bitsandbytes_formats(kind):
    quantizer = MatMulBnb4Quantizer(onnx.load_from_string(MIXER[0].SerializeToString()), kind, 16)
    quantizer.process()
    assert_agrees(quantizer.model.model, MIXER[1], holding="MatMulBnb4")


@pytest.mark.parametrize(
    "node",
    [
        "y = FusedMatMul <transA = 1, transBatchA = 1, transBatchB = 1, alpha = 0.5> (x, x)",
        "y = FastGelu(x, b)",
        "y = Gelu(x)",
        "y, , , z = SkipSimplifiedLayerNormalization(x, x, b, b)",
        "y, , , z = SkipLayerNormalization(x, x, b, b, b)",
        "y = Attention <num_heads = 2, scale = 0.3> (x, w, c, ends)",
        "y = Attention <num_heads = 2, qkv_hidden_sizes = [10, 10, 4]> (x, w, c, spans)",
        "y, z = Attention <num_heads = 2, unidirectional = 1> (x, w, c, , past)",
        "y = MultiHeadAttention <num_heads = 2> (x, x, x, c, ends)",
    ],
)
def test_forms_that_other_models_lead_to(node):
    stored = weights(b=[8], w=(8, 24), c=[24], past=(2, 2, 2, 3, 4))
    stored |= {"ends": np.int32([5, 2]), "spans": np.int32([5, 4, 2, 0])}
    outputs = "float[?] y" + ", float[?] z" * (" z = " in node)
    model = parse("float[2,5,8] x", node.replace(" = ", " = com.microsoft.", 1), outputs, **stored)
    assert_agrees(model, {"x": randn(2, 5, 8)})
