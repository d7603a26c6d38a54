"""Sound models to start from, grown node by node from a table of recipes."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from cvdnn_onnx import error
from cvdnn_onnx.importer import import_graph, load_model
from fuzz.oracle import reference
from models import graph_model


class Seed:
    """A model that grows. A recipe adds to the tensor named `x`, and is dropped if it does not fit that tensor."""

    def __init__(self, random):
        self.random, self.pick, self.numbers = random, random.choice, np.random.default_rng(random.getrandbits(32))
        self.opset = self.pick([9, 11, 13, 13, 17, 18, 18, 21, 23])
        self.nodes, self.stored, self.x = [], {}, "x"
        space = [self.pick([1, 2, 3, 4, 5, 8, 13, 18]) for _ in range(self.pick([0, 1, 1, 2, 2, 2, 2, 2, 3]))]
        if len(space) < 3 and random.random() < 0.2:  # enough for whole tiles, Winograd and several threads
            space = self.ints(20, 70 if len(space) == 2 else 700, len(space))
        self.feeds = {"x": self.floats(self.pick([1, 1, 2]), self.channels(), *space)}
        self.values = dict(self.feeds)

    def grow(self):
        ends = []
        for _ in range(self.pick([1, 1, 2, 3, 4, 6])):
            family = self.pick([CONVOLUTIONS, CONVOLUTIONS, KERNELS, ELEMENTWISE, OTHERS, OTHERS])
            if self.random.random() < 0.15:
                ends.append(self.x)
                self.x = self.pick(list(self.values))
            self.attempt(self.pick(family))
        outputs = dict.fromkeys([self.x, *ends, *self.random.sample(list(self.values), self.pick([0, 0, 1]))])
        model = graph_model(self.nodes, self.feeds, self.stored, outputs, self.opset)
        if self.random.random() < 0.7:
            for value in model.graph.input:
                value.type.tensor_type.ClearField("shape")
        return model, self.feeds

    def attempt(self, recipe):
        count = len(self.nodes)
        try:
            y = recipe(self)
            model = graph_model(self.nodes, self.feeds, self.stored, [y], self.opset)
            self.values[y], self.x = reference(import_graph(load_model(model)), self.feeds)[y], y
        except error:
            del self.nodes[count:]

    def add(self, op, *operands, outputs=1, **attributes):
        """Operands are tensors' names or values to store. None omits an operand or an attribute."""
        inputs = [x if isinstance(x, str) else "" if x is None else self.store(np.asarray(x)) for x in operands]
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **{k: v for k, v in attributes.items() if v != []}))
        while inputs and not self.nodes[-1].input[-1]:
            inputs = inputs[:-1]
            del self.nodes[-1].input[-1]
        return self.pick(names)

    def on(self, op, *operands, **attributes):
        return self.add(op, self.x, *operands, **attributes)

    def moved(self, op, since, *operands, attributes=None, **moved):
        """An op whose attributes `moved` became operands in opset `since`."""
        if self.opset < since:
            return self.on(op, *operands, **moved, **attributes or {})
        return self.on(op, *operands, *[np.int64(value) for value in moved.values()], **attributes or {})

    def store(self, array):
        name = f"c{len(self.stored) + len(self.feeds)}"
        (self.feeds if self.random.random() < 0.1 else self.stored)[name] = array
        return name

    def floats(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape), np.float32)

    def ints(self, low, high, count):
        return [self.random.randint(low, high) for _ in range(count)]

    def channels(self):
        return self.pick([1, 2, 3, 4, 8, 16, 17, 32, 32, 64, 75])

    def axis(self):
        return self.random.randrange(-self.rank, self.rank) if self.rank else 0

    def indices(self, axis, shape):
        return self.numbers.integers(-self.size(axis), max(self.size(axis), 1), shape)

    def size(self, axis):
        return self.shape[axis] if -self.rank <= axis < self.rank else 1

    def other(self):
        """Something that broadcasts with x: an earlier tensor, or a new one."""
        if self.random.random() < 0.4:
            return self.pick([name for name, value in self.values.items() if value.shape == self.shape])
        return self.floats(*[self.pick([1, size]) for size in self.shape[self.pick([0, 0, 1, 9]) :]])

    def cast(self, x, to=TensorProto.FLOAT):
        return self.add("Cast", x, to=to)

    def mask(self):
        return self.on("Greater", self.other())

    shape = property(lambda self: self.values[self.x].shape)
    rank = property(lambda self: len(self.shape))
    space = property(lambda self: max(self.rank - 2, 1))


def window(g, dilations=True):
    n, plain = g.space, g.random.random() < 0.4
    padding = g.pick([{"pads": g.ints(0, 2, 2 * n)}] * 3 + [{}, {"auto_pad": g.pick(["SAME_UPPER", "SAME_LOWER"])}])
    return padding | {
        "kernel_shape": [g.pick([1, 2, 3, 3, 4])] * n if plain else g.ints(1, 5, n),
        "strides": [g.pick([1, 2])] * n if plain else g.ints(1, 3, n),
        "dilations": g.ints(1, 2, n) if dilations and not plain else None,
    }


def convolution(g, op):
    attributes, channels = window(g), g.size(1)
    group = g.pick([1, 1, 1, channels, math.gcd(channels, 2)]) or 1
    filters = g.channels() if group < 3 else g.pick([1, 1, 2])
    lead = (filters * group, channels // group) if op == "Conv" else (channels, filters)
    if op == "ConvTranspose":
        wanted = [size * stride + g.pick([-1, 0, 1]) for size, stride in zip(g.shape[2:], attributes["strides"])]
        extra = [g.random.randrange(stride) for stride in attributes["strides"]]
        attributes |= g.pick([{}, {}, {"output_padding": extra}, {"output_shape": wanted}])
    weights = g.floats(*lead, *attributes["kernel_shape"]) / 4
    y = g.on(op, weights, g.pick([None, g.floats(filters * group)]), group=group, **attributes)
    return g.pick([lambda: y, lambda: y, lambda: g.add("Relu", y), lambda: batch_norm(g, y, filters * group)])()


def batch_norm(g, x, channels):
    return g.add("BatchNormalization", x, *g.floats(3, channels), 1 + g.floats(channels) ** 2)


def resize(g):
    scales = np.float32([1, 1, *[g.pick([0.5, 0.7, 1, 1.5, 2, 2, 3]) for _ in g.shape[2:]]])
    if g.opset < 11:
        return g.on("Upsample", scales, mode=g.pick(["nearest", "linear"]))
    sizes = np.int64([*g.shape[:2], *g.ints(1, 20, g.rank - 2)])
    return g.on(
        "Resize",
        *g.pick([(np.float32([]), scales), (np.float32([]), np.float32([]), sizes)]),
        mode=g.pick(["nearest", "linear", "cubic"]),
        coordinate_transformation_mode=g.pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]),
        nearest_mode=g.pick([None, "floor", "ceil"]),
    )


def recurrent(g, op, gates):
    both, hidden = g.pick([1, 2]), g.pick([1, 3, 16])
    weights = [g.floats(both, gates * hidden, size) / 4 for size in (g.size(2), hidden)]
    lengths = g.pick([None, np.int32(g.ints(1, max(g.size(0), 1), g.size(1)))])
    direction = "bidirectional" if both == 2 else g.pick(["forward", "reverse"])
    bias = g.floats(both, 2 * gates * hidden)
    return g.on(op, *weights, bias, lengths, hidden_size=hidden, direction=direction, outputs=2)


def subgraph(nodes, inputs, outputs):
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
    return helper.make_graph([helper.make_node(*node) for node in nodes], "inner", inputs, outputs)


def choose(g):
    arms = [subgraph([(op, [g.x], [op])], [], [op]) for op in ("Relu", "Neg")]
    return g.add("If", g.pick([True, False]), then_branch=arms[0], else_branch=arms[1])


def quantize(g):
    scale, zero = np.float32(0.05), g.pick([np.uint8(128), np.int8(0)])
    return g.add("DequantizeLinear", g.on("QuantizeLinear", scale, zero), scale, zero)


def each(ops, recipe):
    return [lambda g, op=op: recipe(g, op) for op in ops.split()]


CONVOLUTIONS = each("Conv ConvTranspose", convolution)
KERNELS = [
    *[resize] * 3,
    *each("MaxPool MaxPool AveragePool LpPool", lambda g, op: g.on(op, **window(g, g.opset > 18))),
    lambda g: g.on("MaxPool", ceil_mode=1, outputs=g.pick([1, 2]), **window(g)),
    lambda g: g.on("AveragePool", ceil_mode=g.pick([0, 1]), count_include_pad=1, **window(g, False)),
    *each("GlobalAveragePool GlobalMaxPool", Seed.on),
    lambda g: g.on("MatMul", g.floats(*g.pick([(), (1,), g.shape[:-2]]), g.size(-1), g.channels())),
    lambda g: g.add("MatMul", g.floats(*g.pick([(), (g.channels(),)]), g.size(-2)), g.x),
    lambda g: g.on("MatMul", g.on("Transpose", perm=[*range(g.rank - 2), g.rank - 1, g.rank - 2])),
    lambda g: g.add("Gemm", g.on("Flatten"), g.floats(5, math.prod(g.shape[1:])), g.floats(5), transB=1, alpha=0.5),
    lambda g: g.on("Concat", *[g.pick([g.x, g.on("Relu"), g.floats(*g.shape)]) for _ in "ab"], axis=g.axis()),
    lambda g: g.on("Transpose", perm=g.random.sample(range(g.rank), g.rank)),
    *each("Softmax LogSoftmax", lambda g, op: g.on(op, axis=g.axis())),
    lambda g: g.on("InstanceNormalization", *g.floats(2, g.size(1))),
    lambda g: g.on("LayerNormalization", *g.floats(2, g.size(-1))),
    lambda g: g.moved("Pad", 11, pads=g.ints(0, 2, 2 * g.rank), attributes={"mode": g.pick(["reflect", "edge", None])}),
    lambda g: g.moved("Pad", 11, pads=([0, 0] + g.ints(-1, 2, g.space)) * 2),
]
ELEMENTWISE = [
    *each("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu", Seed.on),
    *each("HardSigmoid HardSwish Identity Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign", Seed.on),
    *each("Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu", Seed.on),
    *each("Add Add Add Add Sub Mul Mul Mul Div Pow PRelu Min Max Sum Mean", lambda g, op: g.on(op, g.other())),
    *each("Less Equal GreaterOrEqual LessOrEqual", lambda g, op: g.cast(g.on(op, g.other()))),
    *each("And Or Xor", lambda g, op: g.cast(g.add(op, g.mask(), g.add("Not", g.mask())))),
    *each("IsNaN IsInf", lambda g, op: g.cast(g.on(op))),
    lambda g: g.on("LeakyRelu", alpha=0.2),
    lambda g: g.on("Mod", g.other(), fmod=1),
    lambda g: g.on("Clip", np.float32(-1), g.pick([None, np.float32(1)])),
    lambda g: g.add("Where", g.mask(), g.x, g.other()),
    lambda g: batch_norm(g, g.x, g.size(1)),
]
TYPES = [TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL]
REDUCTIONS = "ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare"
OTHERS = [
    *each(REDUCTIONS, lambda g, op: g.moved(op, 18, axes=[g.axis()], attributes={"keepdims": g.pick([0, 1])})),
    *each("ArgMax ArgMin", lambda g, op: g.cast(g.on(op, axis=g.axis()))),
    *each("Flatten Hardmax LpNormalization", lambda g, op: g.on(op, axis=g.axis())),
    *each("DepthToSpace SpaceToDepth", lambda g, op: g.on(op, blocksize=2)),
    *each("Shape Size NonZero", lambda g, op: g.cast(g.on(op))),
    *each("Det EyeLike Trilu GlobalLpPool MeanVarianceNormalization", Seed.on),
    *each("BitwiseAnd BitwiseOr Mod Div", lambda g, op: g.cast(g.add(op, g.cast(g.x, TensorProto.INT64), 3))),
    *each("RandomNormalLike RandomUniformLike", Seed.on),
    *[lambda g, kind=kind: recurrent(g, *kind) for kind in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]],
    choose,
    quantize,
    lambda g: g.cast(g.x, g.pick(TYPES)),
    lambda g: g.on("CastLike", np.float32(0)),
    lambda g: g.moved("ReduceSum", 13, axes=[g.axis()]),
    lambda g: g.moved("Unsqueeze", 13, axes=[g.axis()]),
    lambda g: g.moved("Squeeze", 13, axes=[g.shape.index(1) if 1 in g.shape else 0]),
    lambda g: g.moved("Split", 13, split=[1, g.size(a := g.axis()) - 1], attributes={"axis": a, "outputs": 2}),
    lambda g: g.moved("TopK", 10, k=[1], attributes={"axis": g.axis(), "outputs": 2}),
    lambda g: g.moved("Slice", 10, starts=g.ints(-3, 1, 1), ends=g.ints(2, 20, 1), axes=[g.axis()]),
    lambda g: g.on("Slice", [-1], [-(2**62)], [g.axis()], [g.pick([-1, -2])]),
    lambda g: g.on("Reshape", g.pick([[0, -1], [0, 0, -1], [1, -1, 2, 2], list(g.shape[::-1]) or [1]])),
    lambda g: g.add("Reshape", g.on("Flatten"), g.on("Shape")),
    lambda g: g.on("Expand", [2, *[1] * g.rank]),
    lambda g: g.on("Tile", np.int64(g.ints(1, 2, g.rank))),
    lambda g: g.on("Gather", g.indices(a := g.axis(), g.pick([(), (3,), (2, 2)])), axis=a),
    lambda g: g.on("GatherElements", g.indices(a := g.axis(), g.shape), axis=a),
    lambda g: g.on("GatherND", g.indices(0, (2, 1))),
    lambda g: g.on("ScatterElements", g.indices(a := g.axis(), [1] * g.rank), g.floats(*[1] * g.rank), axis=a),
    lambda g: g.on("ScatterND", g.indices(0, (1, 1)), g.floats(1, *g.shape[1:])),
    lambda g: g.on("Compress", g.floats(g.size(a := g.axis())) > 0, axis=a),
    lambda g: g.on("CumSum", g.axis(), reverse=g.pick([0, 1]), exclusive=g.pick([0, 1])),
    lambda g: g.on("Add", g.add("ConstantOfShape", g.on("Shape"))),
    lambda g: g.on("Add", g.cast(g.add("Range", 0, g.add("Gather", g.on("Shape"), -1), 1))),
    lambda g: g.on("Mul", g.add("Constant", value=onnx.numpy_helper.from_array(g.floats(g.size(-1))))),
    lambda g: g.add("OneHot", g.on("ArgMax", axis=g.axis(), keepdims=0), 4, np.float32([0, 1])),
    lambda g: g.on("Einsum", g.floats(g.size(-1), 3), equation="...i,ij->...j"),
    lambda g: g.on("LRN", size=3),
    lambda g: g.add("Col2Im", g.on("Reshape", [1, -1, g.size(-1)]), [2 * g.size(-1)], [1], strides=[2]),
    lambda g: g.on("GroupNormalization", *g.floats(2, g.size(1)), num_groups=math.gcd(g.size(1), 2)),
    lambda g: g.on("RMSNormalization", g.floats(g.size(-1))),
    lambda g: g.on("GridSample", g.floats(g.size(0), *[3] * g.space, g.space), padding_mode=g.pick(["border", None])),
    lambda g: g.on("RoiAlign", np.float32([[0, 0, 2, 3]]), [0], output_height=2, output_width=2, sampling_ratio=2),
    lambda g: g.on("ReverseSequence", np.int64(g.ints(0, g.size(0), g.size(1)))),
    lambda g: g.on("MaxUnpool", g.indices(0, g.shape) % 2, kernel_shape=[2] * g.space, strides=[2] * g.space),
    lambda g: g.add("DFT", g.on("Reshape", [1, -1, 1]), g.pick([None, 8]), onesided=g.pick([0, 1])),
    lambda g: g.add("STFT", g.on("Reshape", [1, -1, 1]), 2, g.floats(4), 4),
    lambda g: g.add("NonMaxSuppression", g.floats(1, g.size(-1), 4), g.on("Reshape", [1, -1, g.size(-1)]), [3]),
    lambda g: g.on("Unique"),
]
