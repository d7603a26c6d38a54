"""Products of 8-bit integers. The weights are held as bytes, and each pass puts both sides into words."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer
from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.elementwise import apply_epilogue
from cvdnn_layers.cpu.gemm.arguments import launch_convolution
from cvdnn_layers.cpu.gemm.convolution import check_axes, cycles_of, grid_shape
from cvdnn_layers.cpu.gemm.matmul import Factor, matrices
from cvdnn_layers.cpu.gemm.task import Element, InputStrides, WeightStrides
from cvdnn_layers.cpu.gemm.words import Bytes, by_columns, by_rows
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.cpu.registry import NO_EPILOGUE, BoundEpilogue, Work, lowers
from cvdnn_layers.cpu.tensors import WORD, NamedStep, Tensor, Way, step, temporary
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.expression import Term
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.dots import FIRST_IS_SIGNED
from cvdnn_layers.jit.target import TARGET
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops import quantized
from cvdnn_layers.ops.convolution import Convolution

_BY_ROW = "its input has a scale or a zero point for each row"


def _elements() -> list[Element]:
    """Those that this CPU has for bytes."""
    quads = bool(TARGET.costs.quads_per_cycle)
    return [Element.PAIRS, *[Element.QUADS] * quads, *[Element.AMX_QUADS] * amx.available()]


class Quantized(NamedTuple):
    """A tensor of bytes, and its zero points."""

    data: Tensor
    zeros: Tensor | None

    @classmethod
    def at(cls, work: Work[Layer], data: int, zeros: int) -> "Quantized":
        return cls(work.input(data), work.optional(zeros))

    def as_side(self, work: Work[Layer], element: Element, is_image: bool) -> Bytes:
        has_pairs = element.in_quads and (FIRST_IS_SIGNED or not work.layer.facts.neutral_zero_points)
        return Bytes(self.data.dtype, min(self.zeros.size, 2) if self.zeros else 0, element, is_image, has_pairs)


_TO_BITS = partial(Term, "to_bits")
_FROM_BITS = partial(Term, "from_bits")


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

    def in_words(element: Element) -> Way:
        side = x.as_side(work, element, is_image=True)
        packing_x, image = by_columns(x.data.reshaped((batch, groups, channels, pixels)), x.zeros, side)
        packing_weights, kernels = weights_in_words(weights.as_side(work, element, is_image=False))
        words = side.words(channels)
        of_words = shape._replace(
            channels=words,
            x=InputStrides(n=groups * words * pixels, group=words * pixels, channel=pixels),
            weights=WeightStrides(n=0, group=outputs * words * taps, row=words * taps, column=taps),
            element=element,
            pairs=side.pairs(channels),
        )
        name, kernel, _ = launch_convolution(of_words, candidates, work.options)
        multiplying = step(kernel, Tensors(image, work.output, kernels, work.epilogue.operands))
        return Way(name, [packing_x, packing_weights, multiplying])

    return min(map(in_words, _elements()), key=cycles_of)  # only pairs bear Winograd


def _matmul(work: Work[Layer], left: Quantized, right: Quantized, is_transposed: bool) -> Way:
    a, b = left.data, right.data
    if a.rank < 2 or b.rank < 2:
        raise Declined("an operand is a vector")
    if right.zeros and math.prod(right.zeros.shape[:-1]) > 1:
        raise Declined("each of its matrices has zero points of its own")
    element = _elements()[-1]
    side = right.as_side(work, element, is_image=True)
    channels, columns = a.shape[-1], work.output.shape[-1]
    packing_a, rows = by_rows(a, left.zeros, left.as_side(work, element, is_image=False))
    image_shape = *b.shape[:-2], rows.shape[-1], columns
    if is_transposed:
        packing_b, turned = by_rows(b, right.zeros, side)
        image = temporary(image_shape, WORD)
        steps = [packing_a, packing_b, transposing(turned, image)]
    else:
        packing_b, image = by_columns(b.reshaped((1, math.prod(b.shape[:-2]), channels, columns)), right.zeros, side)
        steps = [packing_a, packing_b]
    product = matrices(work, Factor.of(rows), Factor(image, image_shape), element, side.pairs(channels))
    return Way(product.algorithm, [*steps, *product.steps])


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
