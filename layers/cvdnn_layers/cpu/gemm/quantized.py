"""Products of 8-bit integers. The input is put into pairs once, and the weights anew in each pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer, Shape, TensorSpec
from cvdnn_layers.cpu.elementwise import chain
from cvdnn_layers.cpu.gemm.convolution import grid_shape, too_large
from cvdnn_layers.cpu.gemm.launch import launch_convolution
from cvdnn_layers.cpu.gemm.matmul import matrices
from cvdnn_layers.cpu.gemm.pairing import Bytes, PairTensors, by_columns, by_rows
from cvdnn_layers.cpu.gemm.task import Element, GemmTensors, InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.expression import Term
from cvdnn_layers.fused import Epilogue, Headless
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.lowering import Declined, Lowering, Step
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.quantized import (
    MAX_INTEGER_TAPS,
    ConvInteger,
    Dequantized,
    IntegerProduct,
    MatMulInteger,
    QLinearConv,
    QLinearMatMul,
    Requantizing,
)

_BY_ROW = Declined("its input has a scale or a zero point for each row")


class Factor(NamedTuple):
    """The numbers of a tensor of bytes, and of its zero point."""

    data: int
    zeros: int

    def source(self, work: Work[Layer]) -> Bytes:
        return Bytes.of(work.input(self.data), work.optional(self.zeros))

    def to(self, work: Work[Layer], temporary: int) -> PairTensors:
        return PairTensors(self.data, work.temporary(temporary), self.zeros if work.optional(self.zeros) else 0)


def _depthwise(work: Work[Layer], axes: Sequence[Axis], *factors: Factor) -> Lowering | Declined:
    """It has no channels to pair, and so few terms that floats sum them exactly."""
    floats, steps = [TensorSpec(work.input(own.data).shape, FLOAT32) for own in factors], list[Step]()
    for i, (factor, spec) in enumerate(zip(factors, floats)):
        operands, value = [(factor.data, spec.shape)], Term("input", 1)
        if zeros := work.optional(factor.zeros):
            operands, value = (
                [*operands, (factor.zeros, (zeros.size, *[1] * (spec.rank - 1)))],
                value - Term("input", 2),
            )
        before = *work.operands, *work.outputs, *floats[:i]  # so that its result has the temporary's number
        widening = chain(
            Work(Headless({}), (), [spec], Epilogue(value.flatten(), tuple(operands)), before, work.options)
        )
        if isinstance(widening, Declined):
            return widening
        steps += widening.steps
    window = sliding_window(work._replace(inputs=floats), "weigh", axes, numbers=(work.temporary(0), work.temporary(1)))
    return window if isinstance(window, Declined) else Lowering("depthwise, 8 bits", [*steps, *window.steps], floats)


def _convolution(work: Work[Layer], layer: Convolution, x: Factor, weights: Factor) -> Lowering | Declined:
    image = work.input(x.data)
    axes = layer.axes(image.shape, work.input(weights.data).shape)
    if declined := too_large(axes, layer.transposed):
        return declined
    if math.prod([axis.kernel for axis in axes]) > MAX_INTEGER_TAPS:
        return Declined(f"its kernel of bytes has more than {MAX_INTEGER_TAPS} taps")
    if layer.group == image.shape[1] > 1 and not layer.transposed:
        return _depthwise(work, axes, x, weights)
    plain = Work(layer, [image], work.outputs, work.epilogue, work.operands, work.options)
    shape, candidates = grid_shape(plain, padded(axes, 3, UNIT_AXIS))
    pixels, groups, outputs = shape.x.channel, shape.groups, shape.outputs
    passes = [by_columns(x.to(work, 0), shape.batch * groups, shape.channels, pixels, x.source(work))]
    pairs = passes[0][1].shape[1]
    shape = shape._replace(x=InputStrides(groups * pairs * pixels, pairs * pixels, pixels), element=Element.EXACT)
    given = weights.to(work, 1)
    tensors = GemmTensors(work.temporary(), work.result(), given.x, given.zeros, work.epilogue.indices)
    if layer.transposed or any([axis.kernel > 1 for axis in axes]):
        shape = shape._replace(weight_bytes=weights.source(work))
    else:  # in pairs, pointwise weights are a plain matrix, which no task need pack
        passes.append(by_rows(given, groups * outputs, shape.channels, weights.source(work)))
        shape = shape._replace(channels=pairs, weights=WeightStrides(n=0, group=outputs * pairs, row=pairs, column=1))
        tensors = tensors._replace(weights=given.y)
    name, found, _ = launch_convolution(shape, candidates, work.options)
    return Lowering(name, [*[own for own, _ in passes], step(found, tensors)], [spec for _, spec in passes])


def _matmul(work: Work[Layer], left: Factor, right: Factor) -> Lowering | Declined:
    a, b = work.input(left.data).shape, work.input(right.data).shape
    if len(a) < 2 or len(b) < 2:
        return Declined("an operand is a vector")
    if (zeros := work.optional(right.zeros)) and math.prod(zeros.shape[:-1]) > 1:
        return Declined("each of its matrices has zero points of its own")
    first, rows = by_rows(left.to(work, 0), math.prod(a[:-1]), a[-1], left.source(work))
    second, columns = by_columns(right.to(work, 1), math.prod(b[:-2]), a[-1], b[-1], right.source(work))
    pairs = rows.shape[1]
    found = matrices(work, (*a[:-1], pairs), (*b[:-2], pairs, b[-1]), (pairs, 1), element=Element.EXACT)
    if isinstance(found, Declined):
        return found
    return Lowering(found.algorithm, [first, second, *found.steps], [rows, columns])


def _product(work: Work[Layer], layer: Layer, x: Factor, weights: Factor) -> Lowering | Declined:
    """`layer` is the same product on floats."""
    if x.source(work).zeros > 1:
        return _BY_ROW
    return _convolution(work, layer, x, weights) if isinstance(layer, Convolution) else _matmul(work, x, weights)


@lowers(ConvInteger, MatMulInteger, dtypes=None)
def integer_product(work: Work[IntegerProduct]) -> Lowering | Declined:
    return _product(work, work.layer.product, Factor(0, zeros=2), Factor(1, zeros=3))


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


@lowers(Dequantized, dtypes=None)
def dequantized(work: Work[Dequantized]) -> Lowering | Declined:
    layer = work.layer.product
    work = work._replace(epilogue=work.epilogue.after(_dequantized, *_by_output(work, layer, 1, 4, 6)))
    return _product(work, layer, Factor(0, zeros=2), Factor(3, zeros=5))


def _requantized(
    sums: Term, low: float, high: float, x_scale: Term, weight_scale: Term, scale: Term, zero: Term, *bias: Term
) -> Term:
    steps = sum(bias, sums) * (x_scale * weight_scale / scale)
    return Term("minimum", Term("maximum", zero + Term("rint", steps), low), high)


@lowers(QLinearConv, QLinearMatMul, dtypes=None)
def requantized(work: Work[Requantizing]) -> Lowering | Declined:
    layer, limits = work.layer.integer.product, np.iinfo(work.input(7).dtype)
    if work.input(1).size > 1:
        return _BY_ROW
    if other := [work.input(i).dtype for i in (1, 4, 6) if work.input(i).dtype != np.float32]:
        return Declined(f"its kernel takes no {other[0]}")
    operands = _by_output(work, layer, 1, 4, 6, 7, 8)
    work = work._replace(epilogue=work.epilogue.after(_requantized, *operands, constants=(limits.min, limits.max)))
    return _product(work, layer, Factor(0, zeros=2), Factor(3, zeros=5))
