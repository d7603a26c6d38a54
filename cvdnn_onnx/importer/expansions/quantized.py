"""What onnxruntime's quantizers write, as floating-point ops between DequantizeLinear and QuantizeLinear."""

from collections.abc import Sequence
from typing import Literal

from cvdnn_layers.base import error
from cvdnn_layers.ops.operands import Positive
from cvdnn_onnx.importer.expansions.attention import Attention
from cvdnn_onnx.importer.expansions.diffusion import to_channels_first, to_channels_last
from cvdnn_onnx.importer.expansions.forms import Omittable
from cvdnn_onnx.importer.expansions.fused import FLOAT, EmbedLayerNormalization, biased
from cvdnn_onnx.importer.expansions.writer import MICROSOFT, Value, Writer, expansion


def _quantized(op: Writer, y: str, like: str, scale: str, zero: str) -> str:
    return op.QuantizeLinear(y, scale, zero or op.CastLike(0, like))


def centred(op: Writer, x: str, zero: Value) -> str:
    """Whole numbers as floats, less their zero point."""
    x = op.Cast(x, to=FLOAT)
    return op.Sub(x, op.Cast(zero, to=FLOAT)) if zero != "" else x


@expansion(MICROSOFT, "QLinearSigmoid", "QLinearLeakyRelu")
def activation(
    op: Writer, x: str, x_scale: str, x_zero_point: Omittable, y_scale: str, y_zero_point: str = "",
    **attributes: Value,
) -> str:  # fmt: skip
    y = op.one(op.node.type.removeprefix("QLinear"), op.DequantizeLinear(x, x_scale, x_zero_point), **attributes)
    return _quantized(op, y, x, y_scale, y_zero_point)


@expansion(MICROSOFT)
def QLinearGlobalAveragePool(
    op: Writer, x: str, x_scale: str, x_zero_point: Omittable, y_scale: str, y_zero_point: str = "",
    *, channels_last: int = 0,
) -> str:  # fmt: skip
    y = op.DequantizeLinear(x, x_scale, x_zero_point)
    if channels_last:
        spatial_axes = op.Range(1, op.Sub(op.Size(op.Shape(x)), 1), 1)
        y = op.ReduceMean(y, spatial_axes, noop_with_empty_axes=1)
    else:
        y = op.GlobalAveragePool(y)
    return _quantized(op, y, x, y_scale, y_zero_point)


@expansion(MICROSOFT)
def QLinearAveragePool(
    op: Writer, x: str, x_scale: str, x_zero_point: Omittable, y_scale: str, y_zero_point: str = "",
    *, kernel_shape: Sequence[int], strides: Sequence[int] = (), pads: Sequence[int] = (), auto_pad: str = "NOTSET",
    ceil_mode: int = 0, count_include_pad: int = 0, channels_last: int = 0,
) -> str:  # fmt: skip
    axes = len(kernel_shape)
    if ceil_mode and count_include_pad and not auto_pad.startswith("SAME"):
        # Unlike AveragePool, it also counts the taps that ceil_mode adds. So those become pads: up to stride - 1 more
        # at the end, but too few for a window to start in them.
        pads = pads if pads and auto_pad != "VALID" else [0] * (2 * axes)
        per_axis = zip(pads[axes:], strides or [1] * axes, kernel_shape)
        pads = [*pads[:axes], *(max(end, min(end + stride - 1, kernel - 1)) for end, stride, kernel in per_axis)]
        auto_pad = "NOTSET"
        ceil_mode = 0
    y = op.DequantizeLinear(to_channels_first(op, x, axes + 2) if channels_last else x, x_scale, x_zero_point)
    y = op.AveragePool(
        y, kernel_shape=kernel_shape, strides=strides, pads=pads, auto_pad=auto_pad,
        ceil_mode=ceil_mode, count_include_pad=count_include_pad,
    )  # fmt: skip
    y = _quantized(op, y, x, y_scale, y_zero_point)
    return to_channels_last(op, y, axes + 2) if channels_last else y


@expansion(MICROSOFT, "QLinearAdd", "QLinearMul")
def binary(
    op: Writer, a: str, a_scale: str, a_zero_point: Omittable, b: str, b_scale: str, b_zero_point: Omittable,
    c_scale: str, c_zero_point: str = "",
) -> str:  # fmt: skip
    operands = op.DequantizeLinear(a, a_scale, a_zero_point), op.DequantizeLinear(b, b_scale, b_zero_point)
    return _quantized(op, op.one(op.node.type.removeprefix("QLinear"), *operands), a, c_scale, c_zero_point)


@expansion(MICROSOFT)
def QLinearSoftmax(
    op: Writer, x: str, x_scale: str, x_zero_point: Omittable, y_scale: str, y_zero_point: str = "",
    *, opset: int, axis: int = -1,
) -> str:  # fmt: skip
    y = op.DequantizeLinear(x, x_scale, x_zero_point)
    y = op.Softmax(y, axis=axis) if opset >= 13 else op.Reshape(op.Softmax(op.Flatten(y, axis=axis)), op.Shape(x))
    return _quantized(op, y, x, y_scale, y_zero_point)


@expansion(MICROSOFT)
def QLinearConcat(op: Writer, y_scale: str, y_zero_point: str, *triples: str, axis: int) -> str:
    if not triples or len(triples) % 3:
        raise error(f"it has {len(triples) + 2} inputs, but needs 2, and then 3 for each tensor that it joins")
    parts = [op.DequantizeLinear(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return op.QuantizeLinear(op.Concat(*parts, axis=axis), y_scale, y_zero_point)


@expansion(MICROSOFT)
def QLinearWhere(
    op: Writer, condition: str, x: str, x_scale: str, x_zero_point: str, y: str, y_scale: str, y_zero_point: str,
    z_scale: str, z_zero_point: str,
) -> str:  # fmt: skip
    choices = op.DequantizeLinear(x, x_scale, x_zero_point), op.DequantizeLinear(y, y_scale, y_zero_point)
    return op.QuantizeLinear(op.Where(condition, *choices), z_scale, z_zero_point)


@expansion(MICROSOFT)
def QGemm(
    op: Writer, a: str, a_scale: str, a_zero_point: Omittable, b: str, b_scale: str, b_zero_point: Omittable,
    c: str = "", y_scale: str = "", y_zero_point: str = "",
    *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> str:  # fmt: skip
    """The result has its zero point's type, and without one it is float32."""
    a = op.DequantizeLinear(a, a_scale, a_zero_point)
    b = op.DequantizeLinear(b, b_scale, b_zero_point, axis=0 if transB else 1)
    c = c and op.Mul(op.Cast(c, to=FLOAT), op.Mul(a_scale, b_scale))
    y = op.Gemm(a, b, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    if y_zero_point:
        return op.QuantizeLinear(y, y_scale or 1.0, y_zero_point)
    return op.Div(y, y_scale) if y_scale else y


@expansion(MICROSOFT)
def MatMulIntegerToFloat(
    op: Writer, a: str, b: str, a_scale: str, b_scale: str, a_zero_point: str = "", b_zero_point: str = "",
    bias: str = "",
) -> str:  # fmt: skip
    y = op.MatMul(centred(op, a, a_zero_point), centred(op, b, b_zero_point))
    y = op.Mul(y, op.Mul(op.Cast(a_scale, to=FLOAT), op.Cast(b_scale, to=FLOAT)))
    return biased(op, op.CastLike(y, a_scale), bias)


@expansion(MICROSOFT)
def DynamicQuantizeMatMul(op: Writer, a: str, b: str, b_scale: str, b_zero_point: str = "", bias: str = "") -> str:
    a, a_scale, a_zero_point = op.several(3, "DynamicQuantizeLinear", a)
    return MatMulIntegerToFloat(op, a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@expansion(MICROSOFT)
def DynamicQuantizeLSTM(
    op: Writer, x: str, w: str, r: str, bias: Omittable, sequence_lens: Omittable, initial_h: Omittable,
    initial_c: Omittable, peepholes: Omittable, w_scale: str, w_zero_point: str, r_scale: str, r_zero_point: str,
    **attributes: Value,
) -> list[str]:  # fmt: skip
    """The state stays in float32, where onnxruntime rounds it to 8 bits at each step."""

    def weights(stored: str, scale: str, zero: str) -> str:
        scale, zero = (op.Reshape(each, [0, 1, -1]) for each in (scale, zero))  # for each direction, or each column
        return op.Transpose(op.Mul(centred(op, stored, zero), scale), perm=[0, 2, 1])

    x = op.DequantizeLinear(*op.several(3, "DynamicQuantizeLinear", x))
    w = weights(w, w_scale, w_zero_point)
    r = weights(r, r_scale, r_zero_point)
    return op.several(3, "LSTM", x, w, r, bias, sequence_lens, initial_h, initial_c, peepholes, **attributes)


@expansion(MICROSOFT)
def QAttention(
    op: Writer, x: str, weights: str, bias: str, input_scale: str, weight_scale: str, mask_index: str = "",
    input_zero_point: str = "", weight_zero_point: str = "", past: str = "",
    *, num_heads: Positive, unidirectional: int = 0, scale: float = 0.0, mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0, do_rotary: Literal[0] = 0,
) -> list[str]:  # fmt: skip
    x = op.DequantizeLinear(x, input_scale, input_zero_point)
    # Either of the weights' scale and zero point may be for each column, while the other is one number.
    weights = op.Mul(op.CastLike(centred(op, weights, weight_zero_point), weight_scale), weight_scale)
    return Attention(
        op, x, weights, bias, mask_index, past,
        num_heads=num_heads, unidirectional=unidirectional, scale=scale, mask_filter_value=mask_filter_value,
    )  # fmt: skip


@expansion(MICROSOFT)
def QEmbedLayerNormalization(
    op: Writer, input_ids: str, segment_ids: Omittable,
    words: str, positions: str, segments: Omittable, gamma: str, beta: str, mask: Omittable,
    word_scale: str, position_scale: str, segment_scale: Omittable, gamma_scale: str, beta_scale: str,
    word_zero_point: str, position_zero_point: str, segment_zero_point: Omittable, gamma_zero_point: str,
    beta_zero_point: str,
    *, epsilon: float = 1e-12,
) -> list[str]:  # fmt: skip
    words = op.DequantizeLinear(words, word_scale, word_zero_point)
    positions = op.DequantizeLinear(positions, position_scale, position_zero_point)
    segments = segments and op.DequantizeLinear(segments, segment_scale, segment_zero_point)
    gamma = op.DequantizeLinear(gamma, gamma_scale, gamma_zero_point)
    beta = op.DequantizeLinear(beta, beta_scale, beta_zero_point)
    y, lengths, _ = EmbedLayerNormalization(
        op, input_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )
    return [y, lengths]
