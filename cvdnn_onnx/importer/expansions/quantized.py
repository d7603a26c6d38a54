"""What onnxruntime's quantizers write, as floating-point ops between DequantizeLinear and QuantizeLinear."""

import numpy as np

from cvdnn_layers.base import check_choice, error
from cvdnn_layers.ops.operands import POSITIVE
from cvdnn_onnx.importer.expansions.fused import biased
from cvdnn_onnx.importer.expansions.transformers import Attention, EmbedLayerNormalization
from cvdnn_onnx.importer.expansions.writer import END, MICROSOFT, Value, Writer, expansion
from cvdnn_onnx.importer.protos import pb

FLOAT = pb.TensorProto.FLOAT
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    "-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.09105004 0 "
    "0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"
)
_BNB_CODES = np.array([[*_FP4, *-_FP4], [*map(float, _NF4.split())]])  # by quant_type, what each 4 bits stand for


def _quantized(op: Writer, y: str, like: str, scale: str, zero: str = "") -> str:
    return op.QuantizeLinear(y, scale, zero or op.CastLike(0, like))


def _centred(op: Writer, x: str, zero: Value) -> str:
    """Whole numbers as floats, less their zero point."""
    x = op.Cast(x, to=FLOAT)
    return op.Sub(x, op.Cast(zero, to=FLOAT)) if zero != "" else x


@expansion(MICROSOFT, "QuantizeLinear", "DequantizeLinear")
def as_standard(op: Writer, *operands: str, **attributes: Value) -> str:
    """They took 4 and 16 bits before the standard ops did."""
    return op.one(op.node.type, *operands, **attributes)


@expansion(MICROSOFT, "QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool")
def unary(op: Writer, x: str, scale: str, zero: str, y_scale: str, y_zero: str = "", **attributes: Value) -> str:
    y = op.one(op.node.type.removeprefix("QLinear"), op.DequantizeLinear(x, scale, zero), **attributes)
    return _quantized(op, y, x, y_scale, y_zero)


@expansion(MICROSOFT, "QLinearAdd", "QLinearMul")
def binary(op: Writer, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, *result: str) -> str:
    operands = op.DequantizeLinear(a, a_scale, a_zero), op.DequantizeLinear(b, b_scale, b_zero)
    return _quantized(op, op.one(op.node.type.removeprefix("QLinear"), *operands), a, *result)


@expansion(MICROSOFT)
def QLinearSoftmax(op: Writer, x: str, scale: str, zero: str, *result: str, opset: int, axis: int = -1) -> str:
    y = op.DequantizeLinear(x, scale, zero)
    y = op.Softmax(y, axis=axis) if opset >= 13 else op.Reshape(op.Softmax(op.Flatten(y, axis=axis)), op.Shape(x))
    return _quantized(op, y, x, *result)


@expansion(MICROSOFT)
def QLinearConcat(op: Writer, y_scale: str, y_zero: str, *triples: str, axis: int) -> str:
    parts = [op.DequantizeLinear(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return op.QuantizeLinear(op.Concat(*parts, axis=axis), y_scale, y_zero)


@expansion(MICROSOFT)
def QLinearWhere(op: Writer, condition: str, *operands: str) -> str:
    y = op.Where(condition, op.DequantizeLinear(*operands[:3]), op.DequantizeLinear(*operands[3:6]))
    return op.QuantizeLinear(y, *operands[6:])


@expansion(MICROSOFT)
def QGemm(op: Writer, *operands: str, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = (*operands, "", "", "")[:9]
    a, b = op.DequantizeLinear(a, a_scale, a_zero), op.DequantizeLinear(b, b_scale, b_zero, axis=int(not transB))
    c = c and op.Mul(op.Cast(c, to=FLOAT), op.Mul(a_scale, b_scale))
    y = op.Gemm(a, b, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _quantized(op, y, operands[0], y_scale, y_zero) if y_scale else y


@expansion(MICROSOFT)
def MatMulIntegerToFloat(
    op: Writer, a: str, b: str, a_scale: str, b_scale: str, a_zero: str = "", b_zero: str = "", bias: str = ""
) -> str:
    y = op.MatMul(_centred(op, a, a_zero), _centred(op, b, b_zero))
    y = op.Mul(y, op.Mul(op.Cast(a_scale, to=FLOAT), op.Cast(b_scale, to=FLOAT)))
    return biased(op, op.CastLike(y, a_scale), bias)


@expansion(MICROSOFT)
def DynamicQuantizeMatMul(op: Writer, a: str, b: str, b_scale: str, b_zero: str = "", bias: str = "") -> str:
    a, a_scale, a_zero = op.several(3, "DynamicQuantizeLinear", a)
    return MatMulIntegerToFloat(op, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@expansion(MICROSOFT)
def DynamicQuantizeLSTM(op: Writer, x: str, w: str, r: str, *others: str, **attributes: Value) -> list[str]:
    """The state stays in float32, where onnxruntime rounds it to 8 bits at each step."""

    def weights(stored: str, scale: str, zero: str) -> str:
        scale, zero = (op.Reshape(each, [0, 1, -1]) for each in (scale, zero))  # for each direction, or each column
        return op.Transpose(op.Mul(_centred(op, stored, zero), scale), perm=[0, 2, 1])

    x = op.DequantizeLinear(*op.several(3, "DynamicQuantizeLinear", x))
    return op.several(3, "LSTM", x, weights(w, *others[5:7]), weights(r, *others[7:]), *others[:5], **attributes)


@expansion(MICROSOFT)
def QAttention(op: Writer, *operands: str, **options: int) -> list[str]:
    x, weights, bias, x_scale, w_scale, mask, x_zero, w_zero, past = (*operands, "", "", "", "")[:9]
    x, weights = op.DequantizeLinear(x, x_scale, x_zero), op.DequantizeLinear(weights, w_scale, w_zero)
    return Attention(op, x, weights, bias, mask, past, "", qkv_hidden_sizes=(), **options)


@expansion(MICROSOFT)
def QEmbedLayerNormalization(op: Writer, ids: str, segment_ids: str, *others: str, epsilon: float = 1e-12) -> list[str]:
    triples = zip(others[:5], others[6:11], others[11:], strict=True)
    words, positions, segments, gamma, beta = (triple[0] and op.DequantizeLinear(*triple) for triple in triples)
    return EmbedLayerNormalization(
        op, ids, segment_ids, words, positions, segments, gamma, beta, others[5], epsilon=epsilon
    )


def _unpacked(op: Writer, packed: str, bits: int, count: Value) -> str:
    """The first `count` numbers in each row of bytes, lowest bits first: in 4 bits, 0x21 0x03 holds 1, 2, 3, 0."""
    check_choice("bits", bits, (2, 4, 8))
    if bits < 8:
        shifted = op.Div(op.Unsqueeze(packed, [-1]), np.uint8(1) << np.arange(0, 8, bits, dtype=np.uint8))
        numbers = op.BitwiseAnd(shifted, np.array(2**bits - 1, np.uint8))
        packed = op.Reshape(numbers, op.Concat(op.Shape(packed, end=-1), [-1], axis=0))
    return op.Slice(packed, [0], count, [-1])


@expansion(MICROSOFT)
def MatMulNBits(
    op: Writer, a: str, *others: str, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0
) -> str:
    b, scales, zeros, groups, bias = (*others, "", "", "")[:5]
    check_choice("block_size", block_size, POSITIVE)
    if groups:
        raise error("g_idx, which onnxruntime has deprecated, is not supported")
    blocks = -(-K // block_size)
    if op.node.dtype(3) == np.uint8:
        zeros = _unpacked(op, op.Reshape(zeros, [N, -1]), bits, [blocks])
    steps = _unpacked(op, op.Reshape(b, [N, blocks, -1]), bits, [block_size])
    steps = _centred(op, steps, op.Reshape(zeros, [N, blocks, 1]) if zeros else 2 ** (bits - 1))
    weights = op.Reshape(op.Mul(op.CastLike(steps, scales), op.Reshape(scales, [N, blocks, 1])), [N, -1])
    return biased(op, op.MatMul(a, op.Transpose(op.Slice(weights, [0], [K], [1]))), bias)


@expansion(MICROSOFT)
def MatMulBnb4(
    op: Writer, a: str, b: str, scales: str, *, K: int, N: int, block_size: int, quant_type: int, transB: int = 1
) -> str:
    check_choice("quant_type", quant_type, (0, 1))
    pairs = _unpacked(op, op.Reshape(b, [-1, 1]), 4, [2])
    codes = op.Slice(op.Reshape(op.Gather(pairs, [1, 0], axis=1), [-1]), [0], [N * K])  # highest bits first
    values = op.Gather(op.CastLike(_BNB_CODES[quant_type], scales), op.Cast(codes, to=pb.TensorProto.INT32))
    spread = op.Reshape(op.Expand(op.Reshape(scales, [-1, 1]), [1, block_size]), [-1])
    weights = op.Reshape(op.Mul(values, op.Slice(spread, [0], [N * K])), [N, K])
    return op.MatMul(a, op.Transpose(weights) if transB else weights)


@expansion(MICROSOFT)
def GatherBlockQuantized(
    op: Writer, data: str, indices: str, scales: str, zeros: str = "",
    *, bits: int = 4, block_size: int = 128, quantize_axis: int = 1, gather_axis: int = 0,
) -> str:  # fmt: skip
    if op.node.dtype(0) == np.uint8:
        data = _unpacked(op, data, bits, [END])
        middle = op.Expand(np.array(2 ** (bits - 1), np.uint8), op.Shape(scales))
        zeros = _unpacked(op, zeros, bits, op.Shape(scales, start=-1)) if zeros else middle
    table = op.DequantizeLinear(data, scales, zeros, axis=quantize_axis, block_size=block_size)
    return op.Gather(table, indices, axis=gather_axis)
