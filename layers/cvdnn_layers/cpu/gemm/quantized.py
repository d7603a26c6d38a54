"""Products of bytes, on planar maps. Stored weights are put into words once, and any other side in each pass."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from cvdnn_layers.base import Layer
from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.elementwise import apply_epilogue
from cvdnn_layers.cpu.factors import Factors
from cvdnn_layers.cpu.formats import byte_formats
from cvdnn_layers.cpu.formats.byte_passes import by_columns, by_rows
from cvdnn_layers.cpu.formats.int8 import ByteFormat, Bytes
from cvdnn_layers.cpu.gemm.arguments import launch_convolution
from cvdnn_layers.cpu.gemm.convolution import check_axes, grid_shape
from cvdnn_layers.cpu.gemm.matmul import Factor, matrices
from cvdnn_layers.cpu.gemm.task import InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.cpu.registry import BoundEpilogue, Work
from cvdnn_layers.cpu.tensors import WORD, NamedStep, Tensor, Way, step, temporary
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.expression import Term
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops import quantized
from cvdnn_layers.ops.convolution import Convolution

_TO_BITS = partial(Term, "to_bits")


class Quantized(NamedTuple):
    """A tensor of bytes, and its zero points."""

    data: Tensor
    zeros: Tensor | None

    @classmethod
    def both(cls, factors: Factors) -> "tuple[Quantized, Quantized]":
        return cls(factors.x, factors.x_zero), cls(factors.weights, factors.weight_zeros)

    def as_side(self, work: Work[Layer], format: ByteFormat, is_image: bool) -> Bytes:
        return format.side(self.data, self.zeros, is_image, work.layer.facts.neutral_zero_points)


def _depthwise(work: Work[Layer], axes: Sequence[Axis], *factors: Quantized) -> Way:
    """It has no channels to pair, and so few terms that floats sum them exactly."""
    floats = [temporary(factor.data.shape) for factor in factors]
    steps = []
    for (data, zeros), widened in zip(factors, floats):
        value = Term("input", 1)
        operands = [data]
        if zeros:
            value -= Term("input", 2)
            operands.append(zeros.reshaped((zeros.size, *[1] * (data.rank - 1))))
        steps.append(apply_epilogue(BoundEpilogue(value.flatten(), tuple(operands)), widened))
    window = sliding_window(work._replace(inputs=floats).after(_TO_BITS), "weigh", axes)
    return Way("depthwise, 8 bits", [*steps, *window.steps])


def convolution(work: Work[Layer], layer: Convolution, factors: Factors) -> Way:
    x, weights = Quantized.both(factors)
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
            stored_bytes=weights_side if factors.are_stored else None,
        )
        name, kernel, packer = launch_convolution(of_words, candidates, work.options)
        packing_x, image = by_columns(x.data.reshaped((batch, groups, channels, pixels)), x.zeros, x_side)
        tensors = Tensors(image, work.output, epilogue=work.epilogue.operands)
        if factors.are_stored:
            return Way(name, [packing_x, step(kernel, tensors._replace(weights=factors.packed(packer)))])
        packing_weights, kernels = weights_in_words(weights_side)
        return Way(name, [packing_x, packing_weights, step(kernel, tensors._replace(weights=kernels))])

    return min(map(in_words, byte_formats()), key=lambda way: way.cycles)  # only pairs bear Winograd


def _image(right: Quantized, side: Bytes, is_transposed: bool) -> tuple[list[NamedStep], Factor]:
    """A MatMul's second factor in words, and the steps that put it there."""
    b = right.data
    *stack, channels, columns = b.shape[::-1] if is_transposed else b.shape
    shape = *stack, side.words(channels), columns
    if is_transposed:
        packing, turned = by_rows(b, right.zeros, side)
        image = temporary(shape, WORD)
        return [packing, transposing(turned, image)], Factor.of(image)
    packing, image = by_columns(b.reshaped((1, math.prod(stack), channels, columns)), right.zeros, side)
    return [packing], Factor.of(image.reshaped(shape))


def matmul(work: Work[Layer], factors: Factors, is_transposed: bool) -> Way:
    left, right = Quantized.both(factors)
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
