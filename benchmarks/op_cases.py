"""A case for every op, in ONNX's text format, at any size.

A case's tensors are sized by `n`, the side of a map: `c` channels of n x n, or as many elements in another shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

Tensors = dict[str, np.ndarray]
RNG = np.random.default_rng(0)


class Case(NamedTuple):
    nodes: str  # the result is y
    fed: Tensors
    stored: Tensors = {}  # noqa: RUF012
    opset: int = 22
    is_random: bool = False

    def model(self) -> onnx.ModelProto:
        model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {self.opset}]> g () => (y) {{ {self.nodes} }}')
        for name, x in self.fed.items():
            element = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, element, x.shape))
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in self.stored.items())
        return onnx.shape_inference.infer_shapes(model)


def normal(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def uniform(*shape: int) -> np.ndarray:
    return RNG.uniform(0.05, 0.95, shape).astype(np.float32)


def weights(*shape: int) -> np.ndarray:
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def below(limit: int, *shape: int, dtype: str = "int64") -> np.ndarray:
    return RNG.integers(0, limit, shape).astype(dtype)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def one(value: float, dtype: str = "float32") -> np.ndarray:
    return np.array(value, dtype)


def boxes(count: int, side: int) -> np.ndarray:
    corners = uniform(count, 2) * side * 0.8
    return np.concatenate([corners, corners + uniform(count, 2) * side * 0.2], 1)


def elementwise(c: int, n: int) -> dict[str, Case]:
    shape = 1, c, n, n
    x = normal(*shape)
    z = normal(*shape)
    fractions = uniform(*shape)
    whole = below(1 << 20, *shape)
    small = below(20, *shape) + 1
    groups: list[tuple[str, Tensors]] = [
        ("Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity", {"x": x}),
        ("IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Tanh", {"x": x}),
        ("Acos Asin Atanh Log Reciprocal Sqrt Tan Dropout", {"x": fractions}),
        ("Acosh", {"x": fractions + 1}),
        ("Add Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum", {"x": x, "z": z}),
        ("Div Pow", {"x": fractions, "z": fractions + 1}),
        ("And Or Xor", {"x": x > 0, "z": z > 0}),
        ("Not", {"x": x > 0}),
        ("BitwiseAnd BitwiseOr BitwiseXor Mod", {"x": whole, "z": small}),
        ("BitwiseNot", {"x": whole}),
        ("Where", {"mask": x > 0, "x": x, "z": z}),
    ]
    cases = {op: Case(f"y = {op}({', '.join(fed)})", fed) for ops, fed in groups for op in ops.split()}
    scale_and_zero = {"scale": one(0.05), "zero": one(128, "uint8")}
    return cases | {
        "BitCast": Case("y = BitCast<to=6>(x)", {"x": x}, opset=26),
        "BitShift": Case('y = BitShift<direction="RIGHT">(x, z)', {"x": whole.astype("u4"), "z": small.astype("u4")}),
        "Cast": Case("y = Cast<to=7>(x)", {"x": x * 100}),
        "CastLike": Case("y = CastLike(x, z)", {"x": whole}, {"z": one(0)}),
        "Clip": Case("y = Clip(x, low, high)", {"x": x}, {"low": one(0), "high": one(6)}),
        "DequantizeLinear": Case("y = DequantizeLinear(x, scale, zero)", {"x": whole.astype("u1")}, scale_and_zero),
        "DequantizePacked": Case(
            f'y = DequantizePacked<format="gguf:q8_0", shape=[{n * n}, 32]>(x)',
            {"x": below(60, 34 * n * n, dtype="uint8")},
            opset=29,
        ),
        "DynamicQuantizeLinear": Case("y, scale, zero = DynamicQuantizeLinear(x)", {"x": x}),
        "Expm1": Case("y = Expm1(x)", {"x": x}, opset=29),
        "Log1p": Case("y = Log1p(x)", {"x": fractions}, opset=29),
        "PRelu": Case("y = PRelu(x, slope)", {"x": x}, {"slope": normal(c, 1, 1)}),
        "QuantizeLinear": Case("y = QuantizeLinear(x, scale, zero)", {"x": x}, scale_and_zero),
    }


def along_axes(c: int, n: int) -> dict[str, Case]:
    maps = {"x": normal(1, c, n, n)}
    rows = {"x": normal(c * n, n)}
    near_one = {"x": uniform(1, c, n, n) / 50 + 0.99}
    by_channel = {"scale": uniform(c), "bias": normal(c)}
    reductions = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
    cases = {f"Reduce{name}": Case(f"y = Reduce{name}(x, k)", near_one, {"k": ints(1)}) for name in reductions.split()}
    cases |= {op: Case(f"y = {op}<axis=1>(x)", rows) for op in ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax")}
    return cases | {
        "BatchNormalization": Case("y = BatchNormalization(x, scale, bias, bias, scale)", maps, by_channel),
        "CumProd": Case("y = CumProd(x, k)", near_one, {"k": one(3, "int64")}, opset=26),
        "CumSum": Case("y = CumSum(x, k)", maps, {"k": one(3, "int64")}),
        "GroupNormalization": Case("y = GroupNormalization<num_groups=2>(x, scale, bias)", maps, by_channel),
        "InstanceNormalization": Case("y = InstanceNormalization(x, scale, bias)", maps, by_channel),
        "LayerNormalization": Case("y = LayerNormalization(x, scale)", rows, {"scale": normal(n)}),
        "LogCumSumExp": Case("y = LogCumSumExp<axis=1>(x)", rows, opset=29),
        "LRN": Case("y = LRN<size=5>(x)", maps),
        "TopK": Case("y, indices = TopK(x, k)", {"x": normal(c, n * n)}, {"k": ints(n)}),
    }


def windows(c: int, n: int) -> dict[str, Case]:
    maps = {"x": normal(1, c, n, n)}
    halving = "kernel_shape=[2, 2], strides=[2, 2]"
    doubling = {"k": np.float32([1, 1, 2, 2])}
    regions = boxes(n, n)
    cases = {op: Case(f"y = {op}(x)", maps) for op in ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")}
    for op in "AveragePool", "LpPool", "MaxPool":
        cases[op] = Case(f"y = {op}<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)", maps)
    return cases | {
        "AffineGrid": Case("y = AffineGrid(x, k)", {"x": normal(2, 2, 3)}, {"k": ints(2, c, 2 * n, 2 * n)}),
        "Col2Im": Case(
            "y = Col2Im<pads=[1, 1, 1, 1]>(x, image, block)",
            {"x": normal(1, 9 * c // 4, n * n)},
            {"image": ints(n, n), "block": ints(3, 3)},
        ),
        "GridSample": Case("y = GridSample(x, grid)", maps | {"grid": uniform(1, n, n, 2) * 2 - 1}),
        "MaxRoiPool": Case(
            "y = MaxRoiPool<pooled_shape=[7, 7]>(x, z)", maps | {"z": np.pad(regions, [(0, 0), (1, 0)])}, opset=21
        ),
        "MaxUnpool": Case(f"a, b = MaxPool<{halving}>(x) y = MaxUnpool<{halving}>(a, b)", maps),
        "Resize": Case('y = Resize<mode="linear">(x, , k)', maps, doubling),
        "RoiAlign": Case(
            "y = RoiAlign<output_height=7, output_width=7, sampling_ratio=2>(x, z, images)",
            maps | {"z": regions, "images": below(1, n)},
            opset=21,
        ),
        "Upsample": Case("y = Upsample(x, k)", maps, doubling, opset=9),
    }


def products(c: int, n: int) -> dict[str, Case]:
    maps = {"x": normal(1, c, n, n)}
    rows = {"x": normal(2 * n, 4 * c)}
    kernel = {"w": weights(c, c, 3, 3)}
    matrix = {"w": weights(4 * c, 4 * c)}
    byte_maps = {"x": below(256, 1, c, n, n, dtype="u1")}
    byte_rows = {"x": below(256, 2 * n, 4 * c, dtype="u1")}
    byte_kernel, byte_matrix = [{"w": (below(128, *w["w"].shape) - 64).astype("i1")} for w in (kernel, matrix)]
    scales = {"s": one(0.01), "t": one(0.5), "middle": one(128, "uint8"), "zero": one(0, "int8")}
    quantized = "(x, s, middle, w, s, zero, t, middle)"
    cases = {}
    for op, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        stored = {"w": weights(gates * 2 * c, c)[None], "r": weights(gates * 2 * c, 2 * c)[None] / 2}
        cases[op] = Case(f"y = {op}<hidden_size={2 * c}>(x, w, r)", {"x": normal(n, 1, c)}, stored)
    return cases | {
        "Conv": Case("y = Conv<pads=[1, 1, 1, 1]>(x, w)", maps, kernel),
        "ConvInteger": Case("y = ConvInteger(x, w)", byte_maps, byte_kernel),
        "ConvTranspose": Case("y = ConvTranspose<strides=[2, 2]>(x, w)", maps, kernel),
        "DeformConv": Case("y = DeformConv<pads=[1, 1, 1, 1]>(x, w, z)", maps | {"z": normal(1, 18, n, n)}, kernel),
        "Det": Case("y = Det(x)", {"x": normal(n * n, 3, 3)}),
        "DFT": Case("y = DFT<onesided=1>(x)", {"x": normal(4 * c, 4 * n, 1)}),
        "Einsum": Case('y = Einsum<equation="bqc,bchw->bqhw">(z, x)', maps | {"z": normal(1, n, c)}),
        "Gemm": Case("y = Gemm<transB=1>(x, w)", rows, matrix),
        "MatMul": Case("y = MatMul(x, w)", rows | matrix),
        "MatMulInteger": Case("y = MatMulInteger(x, w)", byte_rows, byte_matrix),
        "QLinearConv": Case(f"y = QLinearConv{quantized}", byte_maps, byte_kernel | scales),
        "QLinearMatMul": Case(f"y = QLinearMatMul{quantized}", byte_rows, byte_matrix | scales),
        "STFT": Case(
            "y = STFT(x, k, window)", {"x": normal(1, 16 * c * n, 1)}, {"k": one(n, "int64"), "window": uniform(4 * n)}
        ),
    }


def movements(c: int, n: int) -> dict[str, Case]:
    maps = {"x": normal(1, c, n, n)}
    cases = {op: Case(f"y = {op}(x)", maps) for op in ("Flatten", "Shape", "Size", "Squeeze", "Trilu")}
    return cases | {
        "Concat": Case("y = Concat<axis=3>(x, z)", maps | {"z": normal(1, c, n, n)}),
        "DepthToSpace": Case("y = DepthToSpace<blocksize=2>(x)", maps),
        "Expand": Case("y = Expand(x, k)", {"x": normal(1, c, 1, n)}, {"k": ints(1, c, n, n)}),
        "Pad": Case("y = Pad(x, k)", maps, {"k": ints(0, 0, 1, 1, 0, 0, 1, 1)}),
        "Reshape": Case("y = Reshape(x, k)", maps, {"k": ints(c, -1)}),
        "ReverseSequence": Case("y = ReverseSequence(x, k)", {"x": normal(n, c, n), "k": below(n, c) + 1}),
        "Slice": Case("y = Slice(x, a, b, k, step)", maps, {"a": ints(1), "b": ints(n), "k": ints(3), "step": ints(2)}),
        "SpaceToDepth": Case("y = SpaceToDepth<blocksize=2>(x)", maps),
        "Split": Case("y, z = Split<axis=3, num_outputs=2>(x)", maps),
        "TensorScatter": Case("y = TensorScatter(x, z, k)", maps | {"z": normal(1, c, 1, n), "k": ints(3)}, opset=24),
        "Tile": Case("y = Tile(x, k)", maps, {"k": ints(1, 1, 1, 2)}),
        "Transpose": Case("y = Transpose<perm=[0, 2, 3, 1]>(x)", maps),
        "Unsqueeze": Case("y = Unsqueeze(x, k)", maps, {"k": ints(0)}),
    }


def selections(c: int, n: int) -> dict[str, Case]:
    table = {"x": normal(n * n, c)}
    updated = table | {"k": RNG.permutation(n * n)[: 8 * n, None], "z": normal(8 * n, c)}
    by_element = updated | {"k": updated["k"].repeat(c, 1)}
    settings = {"k": ints(100), "overlap": np.float32([0.5]), "score": np.float32([0.9])}
    ngrams = "max_gram_length=1, min_gram_length=1, max_skip_count=0, ngram_counts=[0], ngram_indexes=[0, 1]"
    return {
        "Compress": Case("y = Compress<axis=0>(x, k)", table | {"k": normal(n * n) > 0}),
        "Gather": Case("y = Gather(x, k)", table | {"k": below(n * n, 8 * n)}),
        "GatherElements": Case("y = GatherElements(x, k)", table | {"k": by_element["k"]}),
        "GatherND": Case("y = GatherND(x, k)", table | {"k": updated["k"]}),
        "NonMaxSuppression": Case(
            "y = NonMaxSuppression(x, z, k, overlap, score)",
            {"x": boxes(n * n, n)[None], "z": uniform(1, c // 4, n * n)},
            settings,
        ),
        "NonZero": Case("y = NonZero(x)", {"x": normal(c, n, n) > 2}),
        "OneHot": Case("y = OneHot(x, k, z)", {"x": below(c, n, n)}, {"k": ints(c), "z": np.float32([0, 1])}),
        "Scatter": Case("y = Scatter(x, k, z)", by_element, opset=10),
        "ScatterElements": Case('y = ScatterElements<reduction="add">(x, k, z)', by_element),
        "ScatterND": Case("y = ScatterND(x, k, z)", updated),
        "TfIdfVectorizer": Case(
            f'y = TfIdfVectorizer<{ngrams}, mode="TF", pool_int64s=[2, 3]>(x)', {"x": below(9, c, n)}
        ),
        "Unique": Case("y = Unique(x)", {"x": below(n, n * n)}),
    }


def generators(c: int, n: int) -> dict[str, Case]:
    """Their sizes are fed where ONNX allows it, lest they be folded."""
    maps = {"x": normal(1, c, n, n)}
    mel = {"bins": one(c, "i8"), "length": one(4 * n, "i8"), "rate": one(16000, "i8"), "low": one(0), "high": one(7e3)}
    cases = {
        "ConstantOfShape": Case("y = ConstantOfShape(k)", {"k": ints(c, n, n)}),
        "EyeLike": Case("y = EyeLike(x)", {"x": normal(4 * n, 4 * n)}),
        "MelWeightMatrix": Case("y = MelWeightMatrix(bins, length, rate, low, high)", mel),
        "Range": Case("y = Range(a, b, k)", {"a": one(0, "i8"), "b": one(n * n, "i8"), "k": one(1, "i8")}),
        "Multinomial": Case(f"y = Multinomial<sample_size={c}>(x)", {"x": normal(c, n * n)}, {}, 21, is_random=True),
    }
    for op in "RandomNormal", "RandomUniform":
        cases[op] = Case(f"a = {op}<shape=[{c}, {n}, {n}]>() y = Add(x, a)", maps, {}, 21, is_random=True)
        cases[f"{op}Like"] = Case(f"y = {op}Like(x)", maps, {}, 21, is_random=True)
    return cases


def containers(c: int, n: int) -> dict[str, Case]:
    """Sequences and optionals are made and taken apart within the case."""
    fed = {"x": normal(c, n, n)}
    first = {"k": one(0, "int64")}
    pair = "s = SequenceConstruct(x, x)"
    branches = "then_branch = a () => (float[] p) { p = Relu(x) }, else_branch = b () => (float[] q) { q = Neg(x) }"
    trip = "(int64 i, bool go, float[] a) => (bool on, float[] b) { on = Identity(go) b = Add(a, x) }"
    step = "(float[] a, float[] row) => (float[] b) { b = Add(a, row) }"
    branches, trip, step = [text.replace("float[]", f"float[{c}, {n}, {n}]") for text in (branches, trip, step)]
    step = step.replace(f"[{c}, ", "[")
    cases = {
        "If": Case(f"y = If<{branches}>(go)", fed | {"go": one(True, "bool")}),
        "Loop": Case(f"y = Loop<body = trip {trip}>(k, yes, x)", fed, {"k": one(10, "i8"), "yes": one(True, "bool")}),
        "Scan": Case(f"y = Scan<num_scan_inputs=1, body = step {step}>(z, x)", fed | {"z": normal(n, n)}),
        "OptionalHasElement": Case("o = Optional(x) y = OptionalHasElement(o)", fed),
        "SequenceErase": Case(f"{pair} t = SequenceErase(s) y = SequenceAt(t, k)", fed, first),
        "SequenceLength": Case(f"{pair} y = SequenceLength(s)", fed),
        "SplitToSequence": Case("s = SplitToSequence(x) y = SequenceAt(s, k)", fed, first),
    }
    shared = {
        ("Optional", "OptionalGetElement"): Case("o = Optional(x) y = OptionalGetElement(o)", fed),
        ("ConcatFromSequence", "SequenceConstruct"): Case(f"{pair} y = ConcatFromSequence<axis=0>(s)", fed),
        ("SequenceAt", "SequenceEmpty", "SequenceInsert"): Case(
            "s = SequenceEmpty() t = SequenceInsert(s, x) y = SequenceAt(t, k)", fed, first
        ),
    }
    return cases | {op: case for ops, case in shared.items() for op in ops}


_FAMILIES: list[Callable[[int, int], dict[str, Case]]] = [
    elementwise,
    along_axes,
    windows,
    products,
    movements,
    selections,
    generators,
    containers,
]


def all_cases(channels: int, side: int) -> dict[str, Case]:
    return dict(sorted((op, case) for family in _FAMILIES for op, case in family(channels, side).items()))
