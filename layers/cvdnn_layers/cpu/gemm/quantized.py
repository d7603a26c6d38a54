"""Products of 8-bit integers. Stored weights are put into words once, and any other side in each pass."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer
from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.elementwise import apply_epilogue
from cvdnn_layers.cpu.formats import byte_formats
from cvdnn_layers.cpu.formats.byte_passes import by_columns, by_rows
from cvdnn_layers.cpu.formats.int8 import ByteFormat, Bytes
from cvdnn_layers.cpu.gemm.arguments import launch_convolution
from cvdnn_layers.cpu.gemm.convolution import check_axes, cycles_of, grid_shape
from cvdnn_layers.cpu.gemm.matmul import Factor, matrices
from cvdnn_layers.cpu.gemm.packing import byte_image
from cvdnn_layers.cpu.gemm.task import InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.cpu.registry import NO_EPILOGUE, BoundEpilogue, Work, lowers
from cvdnn_layers.cpu.tensors import WORD, NamedStep, Packed, Tensor, Way, step, temporary
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.expression import Term
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.lowering import Declined, Packer
from cvdnn_layers.ops import quantized
from cvdnn_layers.ops.convolution import Convolution

_BY_ROW = "its input has a scale or a zero point for each row"


class Quantized(NamedTuple):
    """A tensor of bytes, and its zero points."""

    data: Tensor
    zeros: Tensor | None
    is_stored: bool  # both are

    @classmethod
    def at(cls, work: Work[Layer], data: int, zeros: int) -> "Quantized":
        stored = work.layer.facts.stored
        return cls(
            work.input(data), work.optional(zeros), data in stored and (zeros in stored or not work.optional(zeros))
        )

    def as_side(self, work: Work[Layer], format: ByteFormat, is_image: bool) -> Bytes:
        return format.side(self.data, self.zeros, is_image, work.layer.facts.neutral_zero_points)

    def packed(self, packer: Packer) -> Packed:
        return Packed(packer, self.data, self.zeros) if self.zeros else Packed(packer, self.data)


_TO_BITS = partial(Term, "to_bits")
_FROM_BITS = partial(Term, "from_bits")


def _depthwise(work: Work[Layer], axes: Sequence[Axis], *factors: Quantized) -> Way:
    """It has no channels to pair, and so few terms that floats sum them exactly."""
    floats = [temporary(factor.data.shape) for factor in factors]
    steps = []
    for (data, zeros, _), widened in zip(factors, floats):
        value = Term("input", 1)
        operands = [data]
        if zeros:
            value -= Term("input", 2)
            operands.append(zeros.reshaped((zeros.size, *[1] * (data.rank - 1))))
        steps.append(apply_epilogue(BoundEpilogue(value.flatten(), tuple(operands)), widened))
    window = sliding_window(work._replace(inputs=floats).after(_TO_BITS), "weigh", axes)
    return Way("depthwise, 8 bits", [*steps, *window.steps])


def _convolution(work: Work[Layer], layer: Convolution, x: Quantized, weights: Quantized) -> Way:
    axes = layer.axes(x.data.shape, weights.data.shape)
    check_axes(axes, layer.transposed)
    taps = math.prod([axis.kernel for axis in axes])
    if taps > quantized.MAX_INTEGER_TAPS:
        raise Declined(f"its kernel of bytes has more than {quantized.MAX_INTEGER_TAPS} taps")
    if layer.group == x.data.shape[1] > 1 and not layer.transposed:
        return _depthwise(work, axes, x, weights)
    plain = Work(layer, [x.data], work.outputs, work.epilogue, work.options)
    shape, candidates = grid_shape(plain, padded(axes, 3, UNIT_AXIS))
    batch, groups, channels, outputs = shape[:4]
    pixels = shape.x.channel

    def weights_in_words(side: Bytes) -> tuple[NamedStep, Tensor]:
        if shape.weights.column == 1:
            return by_rows(weights.data.reshaped((groups * outputs, channels)), weights.zeros, side)
        sides = (channels, outputs) if layer.transposed else (outputs, channels)
        return by_columns(weights.data.reshaped((groups, *sides, taps)), weights.zeros, side, layer.transposed)

    def in_words(format: ByteFormat) -> Way:
        x_side = x.as_side(work, format, is_image=True)
        weights_side = weights.as_side(work, format, is_image=False)
        words = x_side.words(channels)
        of_words = shape._replace(
            channels=words,
            x=InputStrides(n=groups * words * pixels, group=words * pixels, channel=pixels),
            weights=WeightStrides(n=0, group=outputs * words * taps, row=words * taps, column=taps),
            format=format,
            corrections=x_side.corrections(channels),
            stored_bytes=weights_side if weights.is_stored else None,
        )
        name, kernel, packer = launch_convolution(of_words, candidates, work.options)
        packing_x, image = by_columns(x.data.reshaped((batch, groups, channels, pixels)), x.zeros, x_side)
        tensors = Tensors(image, work.output, epilogue=work.epilogue.operands)
        if weights.is_stored:
            return Way(name, [packing_x, step(kernel, tensors._replace(weights=weights.packed(packer)))])
        packing_weights, kernels = weights_in_words(weights_side)
        return Way(name, [packing_x, packing_weights, step(kernel, tensors._replace(weights=kernels))])

    return min(map(in_words, byte_formats()), key=cycles_of)  # only pairs bear Winograd


def _image(right: Quantized, side: Bytes, is_transposed: bool) -> tuple[list[NamedStep], Factor]:
    """A MatMul's second factor in words, and the steps that put it there."""
    b = right.data
    *stack, channels, columns = b.shape[::-1] if is_transposed else b.shape
    shape = *stack, side.words(channels), columns
    if right.is_stored and not stack:
        return [], Factor(right.packed(byte_image(side, channels, columns, is_transposed)), shape)
    if is_transposed:
        packing, turned = by_rows(b, right.zeros, side)
        image = temporary(shape, WORD)
        return [packing, transposing(turned, image)], Factor.of(image)
    packing, image = by_columns(b.reshaped((1, math.prod(stack), channels, columns)), right.zeros, side)
    return [packing], Factor.of(image.reshaped(shape))


def _matmul(work: Work[Layer], left: Quantized, right: Quantized, is_transposed: bool) -> Way:
    if left.data.rank < 2 or right.data.rank < 2:
        raise Declined("an operand is a vector")
    if right.zeros and math.prod(right.zeros.shape[:-1]) > 1:
        raise Declined("each of its matrices has zero points of its own")
    format = byte_formats()[-1]
    side = left.as_side(work, format, is_image=False)
    packing_left, rows = by_rows(left.data, left.zeros, side)
    packing_right, image = _image(right, right.as_side(work, format, is_image=True), is_transposed)
    product = matrices(work, Factor.of(rows), image, format, side.corrections(left.data.shape[-1]))
    return Way(product.algorithm, [packing_left, *packing_right, *product.steps])


def _product(work: Work[Layer], layer: Layer, x: Quantized, weights: Quantized, *bias: Tensor) -> Way:
    """`layer` is the same product on floats. The epilogue is given its sums as floats, after any bias of int32.

    Until then, an int32 travels in the bits of a float.
    """
    if x.zeros and x.zeros.size > 1:
        raise Declined(_BY_ROW)
    if work.epilogue == NO_EPILOGUE and work.output.dtype == np.int32:
        work = work._replace(outputs=[work.output.bitcast(FLOAT32)])
    else:
        work = work.after(_FROM_BITS, *[addend.bitcast(FLOAT32) for addend in bias])
    if isinstance(layer, Convolution):
        return _convolution(work, layer, x, weights)
    return _matmul(work, x, weights, bool(layer.params.get("transB")))


@lowers(quantized.ConvInteger, quantized.MatMulInteger, dtypes=None)
def integer_product(work: Work[quantized.IntegerProduct]) -> Way:
    return _product(work, work.layer.product, Quantized.at(work, 0, zeros=2), Quantized.at(work, 1, zeros=3))


@lowers(quantized.BiasedProduct, dtypes=None)
def biased_product(work: Work[quantized.BiasedProduct]) -> Way:
    bias = work.input().reshaped(padded(work.input().shape, work.output.rank, 1))
    x, weights = Quantized.at(work, 1, zeros=3), Quantized.at(work, 2, zeros=4)
    return _product(work, work.layer.integer.product, x, weights, bias)


def _by_output(work: Work[Layer], layer: Layer, *positions: int) -> list[Tensor]:
    """Those of these inputs that are given, as an epilogue's operands. Each has one value, or one for each output."""
    rank = work.output.rank

    def viewed(x: Tensor) -> Tensor:
        if x.size == 1:
            return x.reshaped((1,) * rank)
        return x.reshaped(
            (1, x.size, *[1] * (rank - 2)) if isinstance(layer, Convolution) else padded(x.shape, rank, 1)
        )

    return [viewed(x) for x in map(work.optional, positions) if x]


def _dequantized(sums: Term, x_scale: Term, weight_scale: Term, *bias: Term) -> Term:
    return sum(bias, sums * (x_scale * weight_scale))


@lowers(quantized.Dequantized, dtypes=None)
def dequantized(work: Work[quantized.Dequantized]) -> Way:
    layer = work.layer.product
    work = work.after(_dequantized, *_by_output(work, layer, 1, 4, 6))
    return _product(work, layer, Quantized.at(work, 0, zeros=2), Quantized.at(work, 3, zeros=5))


def _requantized(
    sums: Term, low: float, high: float, x_scale: Term, weight_scale: Term, scale: Term, zero: Term
) -> Term:
    steps = sums * (x_scale * weight_scale / scale)
    return Term("minimum", Term("maximum", zero + Term("rint", steps), low), high)


@lowers(quantized.QLinearConv, quantized.QLinearMatMul, dtypes=None)
def requantized(work: Work[quantized.Requantizing]) -> Way:
    layer = work.layer.integer.product
    if work.input(1).size > 1:
        raise Declined(_BY_ROW)
    for scale in map(work.input, (1, 4, 6)):
        if scale.dtype != FLOAT32:
            raise Declined(f"its kernel takes no {scale.dtype}")
    limits = np.iinfo(work.input(7).dtype)
    work = work.after(_requantized, *_by_output(work, layer, 1, 4, 6, 7), constants=(limits.min, limits.max))
    x, weights = Quantized.at(work, 0, zeros=2), Quantized.at(work, 3, zeros=5)
    return _product(work, layer, x, weights, *_by_output(work, layer, 8))
