"""Maps that lie channels last change the speed, and nothing that a user can see."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cvdnn_onnx as dnn
from chains import END, Chain
from cvdnn_layers.layout import Relaid
from cvdnn_onnx.net.explaining import explain
from cvdnn_onnx.optimize.labelling import Labelling
from cvdnn_onnx.planner.estimating import estimate
from models import assert_close, graph_model, randn, run_onnxruntime

C = 32  # channels


class Maps(Chain):
    def __init__(self):
        super().__init__(dtype=np.float32)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def pointwise(self, x, channels=C, outputs=C):
        return self("Conv", x, self.normal(outputs, channels, 1, 1) / channels**0.5, self.normal(outputs))

    def depthwise(self, x):
        return self("Conv", x, self.normal(C, 1, 3, 3) / 3, group=C, pads=[1] * 4)

    def model(self, x, *outputs, open_axes=(0, 2, 3)):
        model = graph_model(self.nodes, {"x": x}, self.stored, outputs, opset=18)
        for axis in open_axes:
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
        return model


@pytest.fixture
def eager(monkeypatch):
    """Every layer that has a kernel for it goes channels last."""

    def cycles(backend, options, layer, inputs):
        if estimate(backend, options, layer, inputs) is None:
            return None
        return 1e6 * (2 - sum(layer.layout)) if isinstance(layer, Relaid) else 2e6

    monkeypatch.setattr("cvdnn_onnx.runtime.session.estimate", cycles)


def transpositions(net):
    return [call.node.name for call in explain(net).calls if call.node.is_inserted]


def excite(op, x):
    return op("Mul", x, op("Sigmoid", op.pointwise(op("ReduceMean", x, [2, 3]))))


def through_tokens(op, x):
    tokens = op("Transpose", op("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
    mixed = op("MatMul", op("LayerNormalization", tokens, op.normal(C)), op.normal(C, C))
    return op("Reshape", op("Transpose", mixed, perm=[0, 2, 1]), op("Shape", x))


def channel_norm(op, x):
    centred = op("Sub", x, op("ReduceMean", x, [1]))
    variance = op("ReduceMean", op("Mul", centred, centred), [1])
    return op("Div", centred, op("Sqrt", op("Add", variance, np.float32(1e-3))))


def requantized(op, x):
    scales = np.full(C, 2**-4, np.float32), np.arange(C, dtype=np.int8)
    return op("DequantizeLinear", op("QuantizeLinear", op("Round", x), *scales), *scales)


WITHIN_A_REGION = {
    "by channel": lambda op, x: op("Sub", op("PRelu", x, op.normal(C, 1, 1)), op.normal(1, C, 1, 1)),
    "batch norm": lambda op, x: op("BatchNormalization", x, *op.normal(3, C), op.normal(C) ** 2 + 1),
    "residual": lambda op, x: op("Add", x, op.depthwise(x)),
    "max pool": lambda op, x: op("MaxPool", x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]),
    "average pool": lambda op, x: op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    "nearest": lambda op, x: op("Resize", x, "", np.float32([1, 1, 2, 3])),
    "linear": lambda op, x: op("Resize", x, "", np.float32([2, 1.5]), mode="linear", axes=[3, 2]),
    "concat": lambda op, x: op.pointwise(op("Concat", x, op.depthwise(x), axis=-3), 2 * C),
    "side by side": lambda op, x: op("Concat", x, x, axis=3),
    "split": lambda op, x: op.pointwise(op("Mul", *op("Split", x, axis=1, num_outputs=2, results=2)), C // 2),
    "slice": lambda op, x: op.pointwise(op("Slice", x, [0, 3, 1], [END, 23, END]), 20),
    "reflect": lambda op, x: op("Pad", x, [0, 0, 1, 2, 0, 0, 2, 0], mode="reflect"),
    "excite": excite,
    "global pool": lambda op, x: op("Add", x, op("GlobalMaxPool", x)),
    "instance norm": lambda op, x: op("InstanceNormalization", x, *op.normal(2, C)),
    "channel norm": channel_norm,
    "tokens": through_tokens,
    "requantized": requantized,
}
ENDING_A_REGION = {
    "softmax": lambda op, x: op("Softmax", x, axis=1),
    "flat slope": lambda op, x: op("PRelu", op("Resize", x, "", "", [5, 7], axes=[2, 3]), op.normal(7)),
    "pixel shuffle": lambda op, x: op.pointwise(op("DepthToSpace", x, blocksize=2), C // 4),
    "deconvolution": lambda op, x: op("ConvTranspose", x, op.normal(C, C, 2, 3) / 6, strides=[2, 2]),
    "lower rank": lambda op, x: op("Add", x, op("ReduceMax", x, [0, 1, 2], keepdims=0)),
    "groups": lambda op, x: op("Reshape", op("Softmax", op("Reshape", x, [0, 4, -1])), op("Shape", x)),
    "by line": lambda op, x: op("Add", op.pointwise(x), op("ReduceMean", x, [3])),
}
BLOCKS = WITHIN_A_REGION | ENDING_A_REGION


def between_depthwise_layers(*blocks):
    op = Maps()
    x = op.depthwise(op.pointwise("x", 3))
    for block in blocks:
        x = op.depthwise(BLOCKS[block](op, x))
    return op.model(randn(1, 3, 8, 8), op.pointwise(x, outputs=5))


@pytest.mark.parametrize("block", BLOCKS)
def test_each_layer_at_several_sizes(eager, block):
    net = dnn.readNetFromONNX(model := between_depthwise_layers(block))
    for shape in (1, 3, 9, 11), (2, 3, 6, 20), (1, 3, 13, 4):
        x = randn(*shape)
        assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0], 2e-5)
        assert any("channels last" in call.algorithm for call in explain(net).calls)
        assert block in ENDING_A_REGION or not transpositions(net)


def test_a_mobile_block_goes_channels_last_by_the_cost_model_and_its_ends_take_no_pass():
    op = Maps()
    wide = op("Conv", op("Relu", op.pointwise("x", C, 192)), op.normal(192, 1, 3, 3), group=192, pads=[1] * 4)
    net = dnn.readNetFromONNX(op.model(x := randn(1, C, 7, 7), op.pointwise(wide, 192), open_axes=()))
    net.forward(x)
    assert [call.algorithm.removesuffix(", paired") for call in explain(net).calls] == [
        "gemm on rows",
        "depthwise, channels last",
        "gemm on rows",
    ]


def test_a_model_that_is_channels_last_already_loses_its_copies(eager):
    op = Maps()
    planar = op("Transpose", op("Cast", "x", to=1), perm=[0, 3, 1, 2])
    x = np.arange(2 * 9 * 11 * 3).astype(np.uint8).reshape(2, 9, 11, 3)
    model = op.model(x, op("Transpose", op.depthwise(op.pointwise(planar, 3)), perm=[0, 2, 3, 1]), open_axes=())
    net = dnn.readNetFromONNX(model)
    assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0])
    assert "Transpose" not in [call.node.type for call in explain(net).calls]


def test_inner_results_have_their_channels_first(eager):
    net, plain = (dnn.readNetFromONNX(between_depthwise_layers("residual", "max pool")) for _ in range(2))
    plain.enableFusion(False)
    names = list(net.getLayerNames())
    x = randn(2, 3, 9, 11)
    for y, expected in zip(net.forward(x, names), plain.forward(x, names), strict=True):
        assert_close(y, expected)


def test_a_refusal_quotes_the_files_shapes(eager):
    op = Maps()
    x = op.depthwise(op.pointwise("x", 3))
    again = op("Resize", op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), "", np.float32([1, 1, 2, 2]))
    net = dnn.readNetFromONNX(op.model(randn(1, 3, 8, 8), op.depthwise(op("Add", x, again))))
    with pytest.raises(dnn.error, match=r"'add4' \(Add\).*\(1, 32, 9, 6\) and \(1, 32, 8, 6\)"):
        net.forward(randn(1, 3, 9, 6))


@pytest.mark.parametrize("depth_pad", [0, 1])
def test_winograd_on_the_slices_of_a_volume(eager, depth_pad):
    op = Maps()
    wide = op("Conv", "x", op.normal(C, 3, 1, 1, 1))
    sliced = op("Conv", wide, op.normal(C, C, 1, 3, 3), pads=[depth_pad, 1, 1, depth_pad, 1, 1])
    model = op.model(x := randn(2, 3, 4, 12, 12), op("Conv", sliced, op.normal(C, C, 1, 1, 1)), open_axes=())
    assert_close(dnn.readNetFromONNX(model).forward(x), run_onnxruntime(model, {"x": x})[0], 2e-5)


def test_an_empty_batch(eager):
    net = dnn.readNetFromONNX(between_depthwise_layers("batch norm", "excite"))
    assert net.forward(randn(0, 3, 5, 6)).shape == (0, 5, 5, 6)


@pytest.mark.parametrize("zero", [np.uint8(119), np.int8(-3)], ids=str)
def test_a_qdq_block_stays_in_bytes(eager, zero):
    op = Maps()

    def rounded(x, scale):
        return op("DequantizeLinear", op("QuantizeLinear", x, np.float32(scale), zero), np.float32(scale), zero)

    def conv(x, *shape, **attributes):
        stored = op.rng.integers(-127, 128, shape, np.int8), np.full(shape[0], 0.002, np.float32)
        return op("Conv", x, op("DequantizeLinear", *stored, axis=0), op.normal(shape[0]), **attributes)

    first = rounded(op("Relu", conv(rounded("x", 0.03), C, 3, 3, 3)), 0.021)
    pooled = rounded(op("MaxPool", first, kernel_shape=[2, 2]), 0.021)
    depthwise = rounded(conv(pooled, C, 1, 3, 3, group=C, pads=[1] * 4), 0.017)
    added = rounded(op("Add", pooled, rounded(conv(depthwise, C, C, 1, 1), 0.031)), 0.043)
    model = op.model(x := randn(2, 3, 12, 13), rounded(conv(added, 5, C, 1, 1), 0.05))
    net, plain = dnn.readNetFromONNX(model), dnn.readNetFromONNX(model)
    plain.enableFusion(False)
    steps_apart = abs(net.forward(x) - plain.forward(x)) / 0.05
    assert steps_apart.max() < 1.01 and (steps_apart > 0.5).mean() < 0.01
    kinds = [call.algorithm.split(",")[0] for call in explain(net).calls]
    assert kinds == ["elementwise", "gemm on rows", "sliding window", "depthwise", "gemm on rows", "gemm on rows"]


def test_a_qdq_convolution_can_run_as_its_parts_after_a_requantization_is_dropped():
    op = Maps()
    step = np.float32(0.25), np.uint8(101)

    def rounded(x):
        return op("DequantizeLinear", op("QuantizeLinear", x, *step), *step)

    pooled = rounded(op("MaxPool", rounded("x"), kernel_shape=[2, 2]))
    weights = op("DequantizeLinear", np.ones((5, C, 3, 3), np.int8), np.float32(0.5))
    net = dnn.readNetFromONNX(op.model(randn(1, C, 8, 8), op("Conv", pooled, weights)))
    assert net.forward(randn(0, C, 8, 8)).shape == (0, 5, 5, 5)
    with pytest.raises(dnn.error, match="'conv6'"):
        net.forward(randn(1, C, 3, 3))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_clip_with_the_largest_float_for_a_bound_is_requantized_in_silence():
    op = Maps()
    step = np.float32(0.25), np.uint8(101)
    floats = op("DequantizeLinear", op("QuantizeLinear", "x", *step), *step)
    y = op("QuantizeLinear", op("Clip", floats, np.float32(0), np.finfo(np.float32).max), *step)
    x = np.float32([-1, 1])
    assert dnn.readNetFromONNX(op.model(x, y, open_axes=())).forward(x).tolist() == [101, 105]


@settings(max_examples=100)
@given(st.integers(0, 2**16))
def test_the_labelling_is_the_cheapest_of_all(seed):
    rng = np.random.default_rng(seed)
    alone = rng.integers(-9, 10, 5)
    pairs = []
    for first, second in rng.integers(0, 5, (6, 2)):
        agreeing = rng.integers(0, 9, 2)
        disagreeing = agreeing + rng.integers(0, 9, 2)
        pairs.append((first, second, dict(zip([(0, 0), (1, 1), (0, 1), (1, 0)], [*agreeing, *disagreeing]))))
    labelling = Labelling()
    for question, cost in enumerate(alone):
        labelling.charge(question, cost)
    for pair in pairs:
        labelling.charge_pair(*pair)

    def total(answers):
        return alone @ answers + sum(costs[answers[first], answers[second]] for first, second, costs in pairs)

    chosen = labelling.cheapest()
    assert total([int(i in chosen) for i in range(5)]) == min(map(total, product((0, 1), repeat=5)))


@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels last"])
@pytest.mark.parametrize(
    ("name", "operands", "attributes"),
    [
        ("GlobalAveragePool", [], {}),
        ("ReduceMean", [[2, 3]], {"keepdims": 0}),
        ("AveragePool", [], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("MaxPool", [], {"kernel_shape": [3, 2]}),
    ],
)
def test_pooling_reads_bytes(request, last, name, operands, attributes):
    if last:
        request.getfixturevalue("eager")
    op = Maps()
    step = np.float32(0.25), np.uint8(101)
    quantized = op("QuantizeLinear", op("Round", op.depthwise("x")), *step)
    model = op.model(
        x := randn(2, C, 9, 7), op(name, op("DequantizeLinear", quantized, *step), *operands, **attributes)
    )
    net = dnn.readNetFromONNX(model)
    assert_close(net.forward(x), run_onnxruntime(model, {"x": x})[0], 1e-4)
    kinds = [member.type for call in explain(net).calls for member in call.node.members()]
    assert kinds.index(name) < kinds.index("DequantizeLinear")
    assert "numpy" not in [call.algorithm for call in explain(net).calls]
