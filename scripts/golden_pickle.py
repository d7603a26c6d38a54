"""Write testdata/layers-v1.pickle.gz: Nets of every layer type and parameter key, each with an input and its outputs.

The file shows that later releases open what 0.1.0 stored, so only a checkout of that release, commit 3449aed, may write
it. A later format gets a file of its own.

    PYTHONPATH=RELEASE:RELEASE/layers:tests python scripts/golden_pickle.py
"""

import gzip
import pickle

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import cvdnn_onnx as dnn
from cvdnn_layers.base import LAYERS, _declared
from models import graph_model, randn
from one_node import floats, ints, model_of
from small_nets import TESTDATA, Gain

X, LINE, VOLUME, MATRIX = randn(1, 2, 4, 5), randn(1, 2, 7), randn(1, 2, 3, 4, 5), randn(3, 4)
FRACTIONS, WHOLE, BYTES = np.float32([[0.1, 0.4, 0.9]]), np.int32([[5, -6, 7]]), np.int8([[5, -6, 7, 100]] * 2)
SPECIAL, TRUTHS = floats(1, np.inf, -np.inf, np.nan), np.array([[True, False], [False, True]])
WINDOW = {"kernel_shape": [2, 3], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
CUBE = {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "dilations": [2, 1, 1], "pads": [1, 0, 1, 0, 2, 0]}
SAME = {"kernel_shape": [2], "strides": [2], "auto_pad": "SAME_LOWER"}
NETS = {}


def keep(name, net, x):
    outputs = net.forward(x, list(net.getUnconnectedOutLayersNames()))
    NETS[next(key for n in range(1, 99) if (key := f"{name}-{n}") not in NETS)] = net, x, outputs


def add(ops, x, *stored, opset=23, **attributes):
    for op in ops.split():
        keep(op, dnn.readNetFromONNX(model_of(op, x, *stored, opset=opset, **attributes)), x)


def add_graph(name, nodes, x, stored=None):
    keep(name, dnn.readNetFromONNX(graph_model(nodes, {"x": x}, stored)), x)


def elementwise():
    add("Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor HardSwish Identity Mish Neg Reciprocal Relu Round", MATRIX)
    add("Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh", MATRIX)
    add("Acos Asin Atanh Log Sqrt", FRACTIONS)
    add("Acosh", FRACTIONS + 1)
    for kind, blobs in ("Expm1", []), ("Log1p", []), ("Scale", [floats(2, 3, 4), floats(1, 0, -1)]):
        keep(kind, dnn.createLayer(kind, {}, blobs), FRACTIONS)
    add("Celu Elu LeakyRelu", MATRIX, alpha=0.5)
    add("HardSigmoid", MATRIX, alpha=0.4, beta=0.3)
    add("Selu", MATRIX, alpha=1.5, gamma=2.0)
    add("Gelu", MATRIX, approximate="tanh")
    add("Clip", MATRIX, opset=6, min=-0.5, max=0.25)
    add("Add Sub Mul Div Pow Less Greater", abs(MATRIX), floats(0.5, 1, 2), opset=6, broadcast=1, axis=0)
    add("Equal", WHOLE, np.int32([7]), opset=6, broadcast=1, axis=0)
    add("And Or Xor", TRUTHS, np.array([True, False]), opset=6, broadcast=1, axis=0)
    add("PRelu", X, floats(0.5, 2), opset=6)
    add("Max Min Mean Sum GreaterOrEqual LessOrEqual", MATRIX, randn(4))
    add("Mod", MATRIX, floats(0.3), fmod=1)
    add("BitwiseAnd BitwiseOr BitwiseXor", WHOLE, np.int32([3]))
    add("BitwiseNot", WHOLE)
    add("Not", TRUTHS)
    add("Where", TRUTHS, floats(1, 2), floats(3, 4))
    add("IsNaN", SPECIAL)
    add("IsInf", SPECIAL, detect_negative=0)
    add("IsInf", SPECIAL, detect_positive=0)
    add("Cast", MATRIX * 9, to=TensorProto.INT32)
    add("CastLike", WHOLE, floats(0))
    blocks = {"axis": 1, "block_size": 2}
    scales = abs(randn(2, 2)) + 1
    add("QuantizeLinear", randn(2, 4) * 9, scales, output_dtype=TensorProto.INT8, precision=TensorProto.FLOAT, **blocks)
    add("DequantizeLinear", BYTES, scales, output_dtype=TensorProto.FLOAT, **blocks)


def windows():
    add("Conv", X, randn(4, 1, 2, 3), randn(4), group=2, **WINDOW)
    add("Conv", VOLUME, randn(1, 2, 2, 3, 2), **CUBE)
    add("Conv ConvTranspose", LINE, randn(2, 2, 2), **SAME)
    add("ConvTranspose", X, randn(2, 2, 2, 3), randn(4), group=2, output_padding=[1, 0], **WINDOW)
    add("ConvTranspose", VOLUME, randn(2, 1, 2, 3, 2), output_padding=[1, 0, 1], **CUBE)
    add("ConvTranspose", X, randn(2, 1, 3, 3), strides=[2, 2], output_shape=[8, 10])
    add("MaxPool AveragePool", VOLUME, ceil_mode=1, **CUBE)
    add("MaxPool AveragePool", LINE, **SAME)
    add("MaxPool", X, outputs=2, storage_order=1, **WINDOW)
    add("AveragePool", X, count_include_pad=1, **WINDOW)
    unpooling = {"kernel_shape": [2, 2, 2], "strides": [1, 2, 2], "pads": [1, 0, 1, 0, 1, 0]}
    add("MaxUnpool", randn(1, 1, 2, 2, 2), ints(0, 2, 3, 5, 8, 9, 13, 17).reshape(1, 1, 2, 2, 2), **unpooling)
    add("Col2Im", randn(1, 4, 6), ints(4, 5), ints(2, 2), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 0])
    add("GlobalAveragePool GlobalMaxPool", X)
    for kind, extra in ("Convolution", {}), ("Deconvolution", {"adj": 1}):  # OpenCV's keys for every axis at once
        shared = {"kernel_size": 2, "stride": 2, "dilation": 2, "pad": 1} | extra
        keep(kind, dnn.createLayer(kind, shared, [randn(2, 2, 2, 2)]), X)
    keep("Convolution", dnn.createLayer("Convolution", {"pad_d": 1, "pad_h": 0, "pad_w": 2}, [VOLUME[..., :2]]), VOLUME)


def resampling():
    add("Upsample", X, floats(1, 1, 2, 1.5), opset=9, mode="linear")
    add("Resize", X, floats(1, 1, 0.6, 1.5), opset=10)
    add("Resize", X, None, floats(1, 1, 1.5, 0.7), nearest_mode="ceil")
    cubic = {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1, "antialias": 1}
    add("Resize", X, None, None, ints(3, 3), axes=[2, 3], keep_aspect_ratio_policy="not_larger", **cubic)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    add("Resize", MATRIX, floats(0.5, 0, 1.5, 1), None, ints(3, 2), mode="linear", **crop)
    add("GridSample", X, randn(1, 2, 3, 2), opset=16, mode="bicubic", padding_mode="border", align_corners=1)
    add("AffineGrid", randn(1, 2, 3), ints(1, 1, 2, 3), align_corners=1)


def statistics():
    gain, bias = floats(2, 3), floats(1, -1)
    add("BatchNormalization", X, gain, bias, bias, gain, epsilon=0.5, momentum=0.5, training_mode=1, outputs=3)
    add("BatchNormalization", X, gain, bias, bias, gain)
    add("InstanceNormalization", X, gain, bias, epsilon=0.5)
    add("GroupNormalization", X, gain, bias, epsilon=0.5, num_groups=1)
    add("LayerNormalization", X, randn(4, 5), axis=2, epsilon=0.5, outputs=3)
    add("LRN", X, size=3, alpha=0.5, beta=0.5, bias=2.0)
    add("Softmax LogSoftmax", X, opset=11, axis=2)
    reductions = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
    for op in [f"Reduce{kind}" for kind in reductions.split()]:
        add(op, abs(MATRIX), opset=11, axes=[1], keepdims=0)
        add(op, abs(MATRIX), noop_with_empty_axes=1)
    add("ArgMax ArgMin", np.float32([[1, 1, 0, 0]]), axis=1, keepdims=0, select_last_index=1)
    add("CumSum", MATRIX, np.int64(1), exclusive=1, reverse=1)
    add("TopK", MATRIX, ints(2), axis=0, largest=0, sorted=1, outputs=2)


def products():
    add("MatMul", MATRIX, randn(4, 2))
    add("Gemm", MATRIX, randn(2, 3), randn(2), alpha=0.5, beta=2.0, transA=1, transB=1)
    add("Einsum", MATRIX, randn(2, 4), equation="ij,kj->ki")
    add("STFT", randn(1, 8, 1), np.int64(2), randn(4), onesided=0)
    common = {"hidden_size": 2, "direction": "reverse", "layout": 1, "clip": 0.8}
    common |= {"activation_alpha": [0.4], "activation_beta": [0.3]}
    kinds = ("RNN", 1, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {"input_forget": 1})
    for count, (op, gates, own) in enumerate(kinds):
        weights = randn(1, 2 * gates, 3), randn(1, 2 * gates, 2), randn(1, 4 * gates)
        add(op, randn(2, 4, 3), *weights, activations=["HardSigmoid", *["Tanh"] * count], **common, **own)


def movement():
    add("Concat", MATRIX, randn(1, 4), axis=0)
    add("Split", MATRIX, axis=1, num_outputs=2, outputs=2)
    add("DepthToSpace", randn(1, 8, 1, 2), blocksize=2, mode="CRD")
    add("SpaceToDepth", randn(1, 2, 2, 4), blocksize=2)
    add("Expand Tile", FRACTIONS, ints(2, 1))
    add("Flatten", X, axis=2)
    add("Reshape", MATRIX, ints(2, 6), allowzero=1)
    add("Squeeze Unsqueeze", FRACTIONS, opset=11, axes=[0])
    add("Transpose", X, perm=[0, 2, 3, 1])
    add("Slice", MATRIX, opset=9, starts=[1], ends=[3], axes=[1])
    add("Pad", MATRIX, ints(1, 0, 0, 2), mode="reflect")
    add("Trilu", MATRIX, upper=0)
    add("Gather GatherElements", MATRIX, ints(3, 0, 1).reshape(3, 1), axis=1)
    add("GatherND", MATRIX, ints(3, 0, 1).reshape(3, 1), batch_dims=1)
    add("ScatterElements", MATRIX, ints(3, 0, 1).reshape(3, 1), randn(3, 1), axis=1, reduction="add")
    add("ScatterND", MATRIX, ints(2).reshape(1, 1), randn(1, 4), reduction="mul")
    add("Shape", X, start=1, end=3)
    add("Size", X)
    add("NonZero", TRUTHS)
    boxes = np.float32([[[1, 1, 2, 2], [1.2, 1, 2, 2], [5, 5, 2, 2]]])
    add("NonMaxSuppression", boxes, FRACTIONS[None], ints(3), floats(0.5), center_point_box=1)


def generators():
    add("ConstantOfShape", ints(2, 3), value=numpy_helper.from_array(np.int32([7])))
    add("Range", np.int64(1), np.int64(8), np.int64(3))
    add("Dropout", MATRIX, np.float32(0.5), np.array(True), seed=3, outputs=2)
    add("Dropout", MATRIX, opset=7, outputs=2)
    for op, spread in ("RandomNormal", {"mean": 5.0, "scale": 2.0}), ("RandomUniform", {"low": 3.0, "high": 9.0}):
        drawn = {"dtype": TensorProto.DOUBLE, "seed": 2.0, **spread}
        add(f"{op}Like", MATRIX, **drawn)
        add_graph(op, [helper.make_node(op, [], ["y"], shape=[2, 3], **drawn)], MATRIX)


def control():
    def branch(op):
        output = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, ["t", "outer"], [op])], op, [], [output])

    nodes = [
        helper.make_node("Cast", ["x"], ["t"], to=TensorProto.FLOAT),
        helper.make_node("If", ["x"], ["y"], then_branch=branch("Add"), else_branch=branch("Sub")),
    ]
    for condition in True, False:
        add_graph("If", nodes, np.array(condition), {"outer": floats(2, 3)})
    dnn.registerLayer("Gain", Gain)
    add_graph("custom", [helper.make_node("Gain", ["x", "offset"], ["y"], gain=3.0)], MATRIX, {"offset": randn(4)})


def main():
    assert dnn.__version__ == "0.1.0" and len(LAYERS) == 141, "run this with the release on PYTHONPATH"
    for family in elementwise, windows, resampling, statistics, products, movement, generators, control:
        family()
    nodes = [node for net, _, _ in NETS.values() for node in net._graph.nodes]
    assert LAYERS.keys() <= {node.type for node in nodes}
    held = {(node.type, key) for node in nodes for key in node.params}
    declared = {(kind, key) for kind, cls in LAYERS.items() for key in _declared(cls.__mro__)}
    print(f"{len(NETS)} Nets hold {len(held)} keys. Inherited keys that no file can set: {sorted(declared - held)}")
    (TESTDATA / "layers-v1.pickle.gz").write_bytes(gzip.compress(pickle.dumps(NETS, 4), mtime=0))


if __name__ == "__main__":
    main()
