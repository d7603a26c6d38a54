"""Products of 8-bit integers. The weights are held as bytes, and each pass puts both sides into words."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer, Shape, TensorSpec
from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.elementwise import apply_epilogue
from cvdnn_layers.cpu.gemm.arguments import launch_convolution
from cvdnn_layers.cpu.gemm.convolution import check_axes, cycles_of, grid_shape
from cvdnn_layers.cpu.gemm.matmul import matrices
from cvdnn_layers.cpu.gemm.task import Element, InputStrides, WeightStrides
from cvdnn_layers.cpu.gemm.words import Bytes, WordTensors, by_columns, by_rows
from cvdnn_layers.cpu.launch import Tensors, step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.expression import Term
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.dots import FIRST_IS_SIGNED
from cvdnn_layers.jit.target import TARGET
from cvdnn_layers.lowering import Declined, Lowering, Step
from cvdnn_layers.ops import quantized
from cvdnn_layers.ops.convolution import Convolution

_BY_ROW = "its input has a scale or a zero point for each row"


def _elements() -> list[Element]:
    """Those that this CPU has for bytes."""
    quads = bool(TARGET.costs.quads_per_cycle)
    return [Element.PAIRS, *[Element.QUADS] * quads, *[Element.AMX_QUADS] * amx.available()]


class Factor(NamedTuple):
    """The numbers of a tensor of bytes, and of its zero point."""

    data: int
    zeros: int

    def side(self, work: Work[Layer], temporary: int, element: Element, is_image: bool) -> tuple[WordTensors, Bytes]:
        zeros = work.optional(self.zeros)
        has_pairs = element.in_quads and (FIRST_IS_SIGNED or not work.layer.rectified)
        source = Bytes(work.input(self.data).dtype, min(zeros.size, 2) if zeros else 0, element, is_image, has_pairs)
        return WordTensors(self.data, work.temporary(temporary), self.zeros if zeros else 0), source


_to_bits, _from_bits = partial(Term, "to_bits"), partial(Term, "from_bits")


def _depthwise(work: Work[Layer], axes: Sequence[Axis], *factors: Factor) -> Lowering:
    """It has no channels to pair, and so few terms that floats sum them exactly."""
    floats, steps = [TensorSpec(work.input(own.data).shape, FLOAT32) for own in factors], list[Step]()
    for i, (factor, spec) in enumerate(zip(factors, floats)):
        operands, value = [(factor.data, spec.shape)], Term("input", 1)
        if zeros := work.optional(factor.zeros):
            operands.append((factor.zeros, (zeros.size, *[1] * (spec.rank - 1))))
            value -= Term("input", 2)
        before = *work.operands, *work.outputs, *floats[:i]  # so that its result has the temporary's number
        widening = work._replace(operands=before, outputs=[spec], epilogue=Epilogue(value.flatten(), tuple(operands)))
        steps.append(apply_epilogue(widening, spec.shape))
    work = work._replace(inputs=floats, epilogue=work.epilogue.after(_to_bits))
    window = sliding_window(work, "weigh", axes, numbers=(work.temporary(0), work.temporary(1)))
    return Lowering("depthwise, 8 bits", [*steps, *window.steps], floats)


def _convolution(work: Work[Layer], layer: Convolution, x: Factor, weights: Factor) -> Lowering:
    image = work.input(x.data)
    axes = layer.axes(image.shape, work.input(weights.data).shape)
    check_axes(axes, layer.transposed)
    if math.prod([axis.kernel for axis in axes]) > quantized.MAX_INTEGER_TAPS:
        raise Declined(f"its kernel of bytes has more than {quantized.MAX_INTEGER_TAPS} taps")
    if layer.group == image.shape[1] > 1 and not layer.transposed:
        return _depthwise(work, axes, x, weights)
    plain = Work(layer, [image], work.outputs, work.epilogue, work.operands, work.options)
    shape, candidates = grid_shape(plain, padded(axes, 3, UNIT_AXIS))
    pixels, groups, outputs, channels = shape.x.channel, shape.groups, shape.outputs, shape.channels
    taps, tensors = math.prod([axis.kernel for axis in axes]), (work.temporary(), work.result(), work.temporary(1))

    def in_words(element: Element) -> Lowering:
        first, staged = by_columns(*x.side(work, 0, element, True), (shape.batch, groups, channels, pixels))
        side, words = weights.side(work, 1, element, False), staged.shape[1]
        if shape.weights.column == 1:
            second, kernels = by_rows(*side, groups * outputs, channels)
        else:
            second, kernels = by_columns(*side, (groups, outputs, channels, taps), shape.weights)
        own = shape._replace(
            channels=words,
            x=InputStrides(n=groups * words * pixels, group=words * pixels, channel=pixels),
            weights=WeightStrides(n=0, group=outputs * words * taps, row=words * taps, column=taps),
            element=element,
            pairs=side[1].pairs(channels),
        )
        name, found, _ = launch_convolution(own, candidates, work.options)
        last = step(found, Tensors(*tensors, work.epilogue.indices))
        return Lowering(name, [first, second, last], [staged, kernels])

    return min(map(in_words, _elements()), key=cycles_of)  # only pairs bear Winograd


def _matmul(work: Work[Layer], left: Factor, right: Factor, is_transposed: bool) -> Lowering:
    a, b, element = work.input(left.data).shape, work.input(right.data).shape, _elements()[-1]
    if len(a) < 2 or len(b) < 2:
        raise Declined("an operand is a vector")
    if (zeros := work.optional(right.zeros)) and math.prod(zeros.shape[:-1]) > 1:
        raise Declined("each of its matrices has zero points of its own")
    tensors, source = left.side(work, 0, element, False)
    first, rows = by_rows(tensors, source, math.prod(a[:-1]), a[-1])
    words, count = rows.shape[1], work.output.shape[-1]
    if is_transposed:
        second, turned = by_rows(*right.side(work, 2, element, True), *b)
        steps = [first, second, *transposing(work.temporary(2), work.temporary(1), turned.shape)]
        temporaries = [rows, TensorSpec((words, count), FLOAT32), turned]
    else:
        second, columns = by_columns(*right.side(work, 1, element, True), (1, math.prod(b[:-2]), a[-1], count))
        steps, temporaries = [first, second], [rows, columns]
    found = matrices(work, (*a[:-1], words), (*b[:-2], words, count), (words, 1), None, element, source.pairs(a[-1]))
    return Lowering(found.algorithm, [*steps, *found.steps], temporaries)


def _product(work: Work[Layer], layer: Layer, x: Factor, weights: Factor, *bias: tuple[int, Shape]) -> Lowering:
    """`layer` is the same product on floats. The epilogue is given its sums as floats, after any bias of int32."""
    if (zeros := work.optional(x.zeros)) and zeros.size > 1:
        raise Declined(_BY_ROW)
    if work.epilogue == Epilogue() and work.output.dtype == np.int32:  # the bits are the output
        work = work._replace(outputs=[TensorSpec(work.output.shape, FLOAT32)])
    else:
        as_bits = {number: TensorSpec(shape, FLOAT32) for number, shape in bias}
        if as_bits.keys() & set(work.epilogue.indices):
            raise Declined("its bias is an operand of its epilogue too")
        operands = [as_bits.get(number, spec) for number, spec in enumerate(work.operands)]
        work = work._replace(operands=operands, epilogue=work.epilogue.after(_from_bits, *bias))
    if isinstance(layer, Convolution):
        return _convolution(work, layer, x, weights)
    return _matmul(work, x, weights, bool(layer.params.get("transB")))


@lowers(quantized.ConvInteger, quantized.MatMulInteger, dtypes=None)
def integer_product(work: Work[quantized.IntegerProduct]) -> Lowering:
    return _product(work, work.layer.product, Factor(0, zeros=2), Factor(1, zeros=3))


@lowers(quantized.BiasedProduct, dtypes=None)
def biased_product(work: Work[quantized.BiasedProduct]) -> Lowering:
    bias = 0, tuple(padded(work.input().shape, work.output.rank, 1))
    return _product(work, work.layer.integer.product, Factor(1, zeros=3), Factor(2, zeros=4), bias)


def _by_output(work: Work[Layer], layer: Layer, *numbers: int) -> list[tuple[int, Shape]]:
    """As an epilogue's operands: those that are given of some that have one value, or one for each output."""
    rank, found = work.output.rank, []
    for number in numbers:
        if spec := work.optional(number):
            shape = (1, spec.size, *[1] * (rank - 2)) if isinstance(layer, Convolution) else padded(spec.shape, rank, 1)
            found.append((number, (1,) * rank if spec.size == 1 else tuple(shape)))
    return found


def _dequantized(sums: Term, x_scale: Term, weight_scale: Term, *bias: Term) -> Term:
    return sum(bias, sums * (x_scale * weight_scale))


@lowers(quantized.Dequantized, dtypes=None)
def dequantized(work: Work[quantized.Dequantized]) -> Lowering:
    layer = work.layer.product
    work = work._replace(epilogue=work.epilogue.after(_dequantized, *_by_output(work, layer, 1, 4, 6)))
    return _product(work, layer, Factor(0, zeros=2), Factor(3, zeros=5))


def _requantized(
    sums: Term, low: float, high: float, x_scale: Term, weight_scale: Term, scale: Term, zero: Term
) -> Term:
    steps = sums * (x_scale * weight_scale / scale)
    return Term("minimum", Term("maximum", zero + Term("rint", steps), low), high)


@lowers(quantized.QLinearConv, quantized.QLinearMatMul, dtypes=None)
def requantized(work: Work[quantized.Requantizing]) -> Lowering:
    layer, limits = work.layer.integer.product, np.iinfo(work.input(7).dtype)
    if work.input(1).size > 1:
        raise Declined(_BY_ROW)
    if other := [work.input(i).dtype for i in (1, 4, 6) if work.input(i).dtype != np.float32]:
        raise Declined(f"its kernel takes no {other[0]}")
    operands = _by_output(work, layer, 1, 4, 6, 7)
    work = work._replace(epilogue=work.epilogue.after(_requantized, *operands, constants=(limits.min, limits.max)))
    return _product(work, layer, Factor(0, zeros=2), Factor(3, zeros=5), *_by_output(work, layer, 8))
