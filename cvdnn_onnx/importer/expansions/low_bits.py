"""onnxruntime's ops on weights that are packed in blocks of a few bits. The unpacking folds into float weights."""

from typing import Literal

import numpy as np

from cvdnn_layers.base import error
from cvdnn_layers.ops.operands import Flag, Positive
from cvdnn_onnx.importer.expansions.fused import biased
from cvdnn_onnx.importer.expansions.quantized import centred
from cvdnn_onnx.importer.expansions.writer import END, MICROSOFT, Value, Writer, expansion
from cvdnn_onnx.importer.protos import pb

Bits = Literal[2, 4, 8]
# What each 4 bits stand for, in bitsandbytes' two formats.
_FP4_SIZES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_FP4 = np.concatenate([_FP4_SIZES, -_FP4_SIZES])
_NF4 = np.array([
    -1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
])  # fmt: skip


def _unpacked(op: Writer, packed: str, bits: int, count: Value) -> str:
    """The first `count` numbers in each row of bytes, lowest bits first: in 4 bits, 0x21 0x03 holds 1, 2, 3, 0."""
    if bits < 8:
        shifted = op.Div(op.Unsqueeze(packed, [-1]), np.uint8(1) << np.arange(0, 8, bits, dtype=np.uint8))
        numbers = op.BitwiseAnd(shifted, np.array(2**bits - 1, np.uint8))
        packed = op.Reshape(numbers, op.Concat(op.Shape(packed, end=-1), [-1], axis=0))
    return op.Slice(packed, [0], count, [-1])


@expansion(MICROSOFT)
def MatMulNBits(
    op: Writer, a: str, b: str, scales: str, zero_points: str = "", g_idx: str = "", bias: str = "",
    *, K: Positive, N: Positive, block_size: Positive, bits: Bits = 4, accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> str:  # fmt: skip
    """Each of N rows has K weights in blocks. `g_idx` names each weight's block, where GPTQ has reordered them."""
    blocks = -(-K // block_size)
    by_block = [N, blocks, 1]
    if op.dtype(zero_points) == np.uint8:
        zero_points = _unpacked(op, op.Reshape(zero_points, [N, -1]), bits, [blocks])
    scales = op.Reshape(scales, by_block)
    zero_points = zero_points and op.Reshape(zero_points, by_block)
    steps = _unpacked(op, op.Reshape(b, [N, blocks, -1]), bits, [block_size])
    if g_idx:  # then each weight is a block of its own
        steps = op.Slice(op.Reshape(steps, [N, -1, 1]), [0], [K], [1])
        g_idx = op.Slice(g_idx, [0], [K])
        scales = op.Gather(scales, g_idx, axis=1)
        zero_points = zero_points and op.Gather(zero_points, g_idx, axis=1)
    steps = centred(op, steps, zero_points or 2 ** (bits - 1))
    weights = op.Reshape(op.Mul(op.CastLike(steps, scales), scales), [N, -1])
    return biased(op, op.MatMul(a, op.Transpose(op.Slice(weights, [0], [K], [1]))), bias)


@expansion(MICROSOFT)
def MatMulBnb4(
    op: Writer, a: str, b: str, absmax: str,
    *, K: Positive, N: Positive, block_size: Positive, quant_type: Flag, transB: int = 1, training_mode: int = 0,
) -> str:  # fmt: skip
    pairs = _unpacked(op, op.Reshape(b, [-1, 1]), 4, [2])
    codes = op.Slice(op.Reshape(op.Gather(pairs, [1, 0], axis=1), [-1]), [0], [N * K])  # highest bits first
    meanings = op.CastLike(_NF4 if quant_type else _FP4, absmax)
    values = op.Gather(meanings, op.Cast(codes, to=pb.TensorProto.INT32))
    scales = op.Reshape(op.Expand(op.Reshape(absmax, [-1, 1]), [1, block_size]), [-1])
    weights = op.Reshape(op.Mul(values, op.Slice(scales, [0], [N * K])), [N, K])
    return op.MatMul(a, op.Transpose(weights) if transB else weights)


@expansion(MICROSOFT)
def GatherBlockQuantized(
    op: Writer, data: str, indices: str, scales: str, zero_points: str = "",
    *, bits: Bits = 4, block_size: int = 128, quantize_axis: int = 1, gather_axis: int = 0,
) -> str:  # fmt: skip
    dtype = op.dtype(data)
    if dtype == np.uint8:
        if zero_points and bits < 8 and quantize_axis not in (-1, (op.rank(data) or 0) - 1):
            raise error(f"quantize_axis is {quantize_axis}, but packed zero points are supported only on the last axis")
        data = _unpacked(op, data, bits, [END])
        middle = op.Expand(np.array(2 ** (bits - 1), np.uint8), op.Shape(scales))
        zero_points = _unpacked(op, zero_points, bits, op.size(scales, -1)) if zero_points else middle
    elif dtype is not None and dtype.name.startswith("float"):  # a scale may serve a whole axis, or several
        scales = op.Expand(scales, _with_size_1(op, data, quantize_axis))
        block_size = block_size or 2**31 - 1
    table = op.DequantizeLinear(data, scales, zero_points, axis=quantize_axis, block_size=block_size)
    return _gathered_or_zeros(op, table, op.Cast(indices, to=pb.TensorProto.INT64), gather_axis)


def _with_size_1(op: Writer, x: str, axis: int) -> str:
    """Its shape, but with a 1 on that axis."""
    return op.ScatterElements(op.Shape(x), [axis], [1])


def _gathered_or_zeros(op: Writer, table: str, indices: str, axis: int) -> str:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    count = op.Squeeze(op.size(table, axis))
    in_range = op.And(op.Less(indices, count), op.GreaterOrEqual(indices, op.Neg(count)))
    picked = op.Gather(table, op.Where(in_range, indices, 0), axis=axis)
    if axis != -1:
        later_axes = op.Min(op.Shape(table, start=axis + 1), 1)
        in_range = op.Reshape(in_range, op.Concat(op.Shape(indices), later_axes, axis=0), allowzero=1)
    return op.Where(in_range, picked, op.CastLike(0, picked))
