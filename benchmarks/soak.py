"""Resident memory over 2,000 input sizes, beside that of the largest alone, for each native layer type. Linux only.

python benchmarks/soak.py [TYPE...] exits with 1 if any ratio is above 1.2, or if a native type has no case here.
"""

import sys

import numpy as np
from engines import Worker
from footprint import status_mib
from onnx import numpy_helper, parser

import cvdnn_onnx as dnn

SIZES, MAX_RATIO, CHANNELS, LARGEST = 2000, 1.2, 32, (256, 512)
random = np.random.default_rng(0)
STORED = {
    "w": random.normal(size=(CHANNELS, CHANNELS, 3, 3)),
    "c": np.ones(CHANNELS),
    "m": random.normal(size=(CHANNELS, CHANNELS)),
    **{f"gates{n}": random.normal(0, 0.1, (1, n * CHANNELS, CHANNELS)) for n in (1, 3, 4)},
    "bytes4": random.integers(0, 256, (CHANNELS, CHANNELS, 3, 3), np.uint8),
    "bytes2": random.integers(0, 256, (CHANNELS, CHANNELS), np.uint8),
    "offsets": np.ones((1, CHANNELS, 1, 1), np.int32),
    "box": np.array([[0.0, 0, 50, 40]]),
    "step": np.array(0.5),
    "u0": np.array(0, np.uint8),
    "twice": np.array([1.0, 1, 2, 1.5]),
    "pads": np.array([0, 0, 1, 1] * 2),
    "repeats": np.array([1, 1, 1, 2]),
    "zero": np.array([0]),
    "one": np.array([1]),
    "three": np.array([3]),
    "end": np.array([-1]),
    "picks": np.array([5, 1, 7]),
    "axis": np.array(3),
    "two": np.array(2),
    "off_on": np.array([0.0, 1]),
    "place": np.array([[0, 1]]),
    "boxes": np.array([1, -1, 4]),
    "rows": np.array([-1, CHANNELS]),
    "steps": np.array([-1, 1, CHANNELS]),
}
# From x, which is (1, CHANNELS, height, width), to y.
CASES = {
    "Convolution": "y = Conv<pads=[1,1,1,1]>(x, w)",
    "Deconvolution": "y = ConvTranspose<strides=[2,2]>(x, w)",
    "MatMul": "r = Reshape(x, rows) y = MatMul(r, m)",
    "Gemm": "r = Reshape(x, rows) y = Gemm<transB=1>(r, m, c)",
    "Einsum": 'y = Einsum<equation="kc,nchw->nkwh">(m, x)',
    "FusedAttention": "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(k, x) p = Softmax(s) y = MatMul(p, k)",
    "ConvInteger": "q = QuantizeLinear(x, step) y = ConvInteger(q, bytes4)",
    "BiasedProduct": "q = QuantizeLinear(x, step) s = ConvInteger(q, bytes4) t = Add(s, offsets) y = Cast<to=1>(t)",
    "MatMulInteger": "r = Reshape(x, rows) q = QuantizeLinear(r, step) y = MatMulInteger(q, bytes2)",
    "QLinearConv": "q = QuantizeLinear(x, step) y = QLinearConv(q, step, u0, bytes4, step, u0, step, u0)",
    "QLinearMatMul": "r = Reshape(x, rows) q = QuantizeLinear(r, step) "
    "y = QLinearMatMul(q, step, u0, bytes2, step, u0, step, u0)",
    "Dequantized": "q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) v = DequantizeLinear(bytes4, step) "
    "y = Conv<pads=[1,1,1,1]>(d, v)",
    "Elementwise": "s = Sin(x) y = Add(x, s)",
    "ConstantOfShape": "s = Shape(x) y = ConstantOfShape(s)",
    "Resize": 'y = Resize<mode="linear">(x, , twice)',
    "Pad": 'y = Pad<mode="reflect">(x, pads)',
    "Identity": "y = Identity(x)",
    "Transpose": "y = Transpose(x)",
    "Slice": "y = Slice(x, one, end, three)",
    "Expand": "r = ReduceMax(x, one) s = Shape(x) y = Expand(r, s)",
    "Tile": "y = Tile(x, repeats)",
    "Concat": "y = Concat<axis=3>(x, x)",
    "Split": "y, z = Split<axis=3, num_outputs=2>(x)",
    "GatherElements": "i = Cast<to=7>(x) z = Sub(i, i) y = GatherElements(x, z)",
    "ScatterElements": "i = Cast<to=7>(x) z = Sub(i, i) y = ScatterElements(x, z, x)",
    "GatherND": "y = GatherND(x, place)",
    "ScatterND": "u = GatherND(x, place) y = ScatterND(x, place, u)",
    "OneHot": "i = ArgMax<axis=1>(x) y = OneHot(i, two, off_on)",
    "TopK": "y, i = TopK<axis=1>(x, three)",
    "Trilu": "y = Trilu(x)",
    "MaxUnpool": "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) "
    "s = Shape(x) y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)",
    "NonMaxSuppression": "b = Reshape(x, boxes) m1 = ReduceMax(b, end) s = Transpose<perm=[0,2,1]>(m1) "
    "y = NonMaxSuppression(b, s, one)",
    "CumSum": "y = CumSum(x, axis)",
    "CumProd": "y = CumProd(x, axis)",
    "BitShift": 'q = QuantizeLinear(x, step) y = BitShift<direction="LEFT">(q, q)',
    "BitwiseNot": "i = Cast<to=6>(x) y = BitwiseNot(i)",
    **{op: f"i = Cast<to=6>(x) y = {op}(i, i)" for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod")},
    "RoiAlign": "y = RoiAlign<output_height=7, output_width=7>(x, box, zero)",
    "DynamicQuantizeLinear": "y, s, z = DynamicQuantizeLinear(x)",
    "Gather": "y = Gather<axis=1>(x, picks)",
    "GridSample": "r = Slice(x, zero, three, one) t = Slice(r, one, three, one) g = Transpose<perm=[0,2,3,1]>(t) "
    "y = GridSample(x, g)",
    "DepthToSpace": "y = DepthToSpace<blocksize=2>(x)",
    "SpaceToDepth": "t = DepthToSpace<blocksize=2>(x) y = SpaceToDepth<blocksize=2>(t)",
    "InstanceNormalization": "y = InstanceNormalization(x, c, c)",
    "GroupNormalization": "y = GroupNormalization<num_groups=4>(x, c, c)",
    "LayerNormalization": "r = Reshape(x, rows) y = LayerNormalization(r, c)",
    "Standardize": "a = ReduceMean(x, three) d = Sub(x, a) q = Mul(d, d) v = ReduceMean(q, three) "
    "e = Constant<value_float=1e-5>() u = Add(v, e) r = Sqrt(u) y = Div(d, r)",
    **{op: f"r = Reshape(x, steps) y = {op}(r, gates{n}, gates{n})" for op, n in (("RNN", 1), ("GRU", 3), ("LSTM", 4))},
    **{op: f"y = {op}<kernel_shape=[3,3], pads=[1,1,1,1]>(x)" for op in ("MaxPool", "AveragePool")},
    **{op: f"y = {op}(x)" for op in ("Softmax", "LogSoftmax", "GlobalMaxPool", "GlobalAveragePool")},
    **{op: f"y = {op}<axis=1>(x)" for op in ("ArgMax", "ArgMin")},
    **{
        f"Reduce{op}": f"y = Reduce{op}(x, one)"
        for op in "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()
    },
}


def peak_mib(kind: str, count: int) -> float:
    """Beyond the imports, for the largest input and then `count` others, most of them small."""
    opset = 26 if kind == "CumProd" else 21
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g (float[] x) => (float[] y) {{{CASES[kind]}}}'
    )
    stored = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in STORED.items()}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
    dnn.setNumThreads(1)
    before = status_mib("VmRSS")
    net = dnn.readNetFromONNX(model)
    values = np.ones(CHANNELS * np.prod(LARGEST), np.float32)
    sizes = {LARGEST: None}
    while len(sizes) <= count:
        sizes[tuple(round(3 * (side / 3) ** random.random() ** 1.5) for side in LARGEST)] = None
    for height, width in [*sizes, LARGEST]:
        net.forward(values[: CHANNELS * height * width].reshape(1, CHANNELS, height, width))
    return status_mib("VmHWM") - before


def main() -> int:
    from cvdnn_layers.cpu.backend import LOWERINGS

    missing = sorted({layer.type for layer in LOWERINGS} - CASES.keys() - {"FindNoData"})  # Conv's case runs that
    worst = 0.0
    for kind in sys.argv[1:] or CASES:
        Worker()(peak_mib, kind, SIZES)  # fills the JIT cache
        alone, soaked = (Worker()(peak_mib, kind, count) for count in (0, SIZES))
        print(f"{kind:22} {alone:6.1f} MiB alone, {soaked:6.1f} after {SIZES} sizes: {soaked / alone:.2f}x", flush=True)
        worst = max(worst, soaked / alone)
    print(f"worst {worst:.2f}x" + (f"; no case for {', '.join(missing)}" if missing else ""))
    return int(worst > MAX_RATIO or bool(missing))


if __name__ == "__main__":
    sys.exit(main())
