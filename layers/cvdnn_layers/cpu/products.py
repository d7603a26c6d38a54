"""Convolutions and matrix products: which kernel runs one.

There are two GEMMs. That of channels_last/ has the weights along its vectors, and needs them stored. That of gemm/ has
pixels there, and needs planar maps. Where both can serve, the one with the fewer estimated cycles does.
"""

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer
from cvdnn_layers.cpu.channels_last import depthwise, product
from cvdnn_layers.cpu.channels_last.packing import WeightOrder
from cvdnn_layers.cpu.factors import Factors
from cvdnn_layers.cpu.gemm import convolution as planar
from cvdnn_layers.cpu.gemm import matmul as planar_matmul
from cvdnn_layers.cpu.gemm import quantized as planar_integers
from cvdnn_layers.cpu.gemm.overlap_add import add_up
from cvdnn_layers.cpu.registry import NO_EPILOGUE, Work, lowers
from cvdnn_layers.cpu.tensors import Tensor, Way, temporary
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import check_range
from cvdnn_layers.expression import Term
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.layout import Layout, to_first, to_last
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.convolution import Convolution, Deconvolution
from cvdnn_layers.ops.matrix import Gemm, MatMul
from cvdnn_layers.ops.quantized import (
    ConvInteger,
    IntegerProduct,
    MatMulInteger,
    QLinearConv,
    QLinearMatMul,
    Requantizing,
    saturating,
)
from cvdnn_layers.substitutes import BiasedProduct, Dequantized
from cvdnn_layers.symbolic import opaque

_BY_ROW = "its input has a scale or a zero point for each row"
_FROM_BITS = partial(Term, "from_bits")
MAX_PRODUCTS = 1 << 24  # floats between the two steps of an overlap-add


def cycles_of(way: Way) -> float:
    return way.cycles


def _cheapest(offers: Iterable[Callable[[], Way]]) -> Way:
    """If all are declined, the first one says why."""
    ways = []
    reasons = []
    for offer in offers:
        try:
            ways.append(offer())
        except Declined as declined:
            reasons.append(str(declined))
    if not ways:
        raise Declined(reasons[0] if reasons else "nothing is on offer")
    return min(ways, key=cycles_of)


def _along_channels(work: Work[Layer], layer: Convolution, factors: Factors) -> Way:
    if layer.transposed or not factors.are_stored:
        raise Declined("its maps must be planar")
    shape = to_first(factors.x.shape) if work.layout.reads_last else factors.x.shape
    axes = layer.axes(shape, factors.weights.shape)
    check_range(axes)
    if not depthwise.is_narrow(factors, layer.group):
        return product.convolution(work, factors, axes, layer.group, work.layout)
    if not all(work.layout):
        raise Declined("a depthwise layer cannot change the layout")
    return depthwise.depthwise(work, factors, axes)


def _convolution(work: Work[Layer], layer: Convolution, factors: Factors, *planar_ways: Callable[[], Way]) -> Way:
    along_channels = partial(_along_channels, work, layer, factors)
    return along_channels() if any(work.layout) else _cheapest([*planar_ways, along_channels])


def _overlap_add(work: Work[Convolution], factors: Factors) -> Way:
    """Multiply every pixel by every tap in one pointwise GEMM, and then add the products up.

    Nothing is staged and no padding is multiplied, which wins with many channels in, few out, or a tiny map.
    """
    axes = padded(work.layer.axes(factors.x.shape, factors.weights.shape), 3, UNIT_AXIS)
    planar.check_axes(axes, transposed=True)
    batch, outputs = work.output.shape[:2]
    taps = math.prod([axis.kernel for axis in axes])
    products = temporary((batch, outputs * taps, *[axis.size for axis in axes]))
    if products.size > MAX_PRODUCTS:
        raise Declined("its products are too many")
    pixels = [Axis(axis.size, axis.size, 1, 1, 1, 0, 0) for axis in axes]
    pointwise = work._replace(outputs=[products], epilogue=NO_EPILOGUE)
    overlaps = any([axis.kernel > axis.stride for axis in axes])  # or else the planar GEMM needs no second step
    offers = [partial(planar.on_the_grid, pointwise, pixels)] if overlaps else []
    if factors.are_stored:
        on_rows = partial(
            product.convolution, pointwise, factors, pixels, work.layer.group, Layout(), WeightOrder.OUTPUTS_LAST
        )
        offers.append(on_rows)
    multiply = _cheapest(offers)
    name = opaque(operator.add)(multiply.algorithm, ", then overlap-add")
    return Way(name, [*multiply.steps, add_up(work, axes, products)])


def _matrices(work: Work[Layer], factors: Factors, is_transposed: bool, with_any_matrices: Callable[[], Way]) -> Way:
    if any(work.layout):
        raise Declined("it reads no maps")
    if factors.are_stored and factors.weights.rank == 2:
        with suppress(Declined):
            return product.matrix_product(
                work, factors, WeightOrder.OUTPUTS_FIRST if is_transposed else WeightOrder.OUTPUTS_LAST
            )
    return with_any_matrices()


def _by_output(work: Work[Layer], layer: Layer, *positions: int) -> list[Tensor]:
    """Those of these inputs that are given, as an epilogue's operands. Each has one value, or one for each output."""
    rank = work.output.rank

    def viewed(x: Tensor) -> Tensor:
        if x.size == 1:
            return x.reshaped((1,) * rank)
        if not isinstance(layer, Convolution):
            return x.reshaped(padded(x.shape, rank, 1))
        shape = 1, x.size, *[1] * (rank - 2)
        return x.reshaped(to_last(shape) if work.layout.writes_last else shape)

    return [viewed(x) for x in map(work.optional, positions) if x]


@lowers(Convolution, Deconvolution)
def convolution(work: Work[Convolution]) -> Way:
    if work.optional(2):
        work = work.after(operator.add, *_by_output(work, work.layer, 2))
    factors = Factors.of(work)
    planar_ways = [partial(planar.convolution, work)]
    if work.layer.transposed:
        planar_ways.append(partial(_overlap_add, work, factors))
    return _convolution(work, work.layer, factors, *planar_ways)


@lowers(MatMul)
def matmul(work: Work[MatMul]) -> Way:
    return _matrices(
        work, Factors.of(work), False, partial(planar_matmul.of_floats, work, work.input(0), work.input(1))
    )


def _scaled(product: Term, alpha: float, beta: float, *c: Term) -> Term:
    return product * alpha + c[0] * beta if c else product * alpha


@lowers(Gemm)
def gemm(work: Work[Gemm]) -> Way:
    layer = work.layer
    c = work.optional(2)
    addends = [c.reshaped(padded(c.shape, work.output.rank, 1))] if c and layer.beta else []
    work = work.after(_scaled, *addends, constants=(layer.alpha, layer.beta))
    with_any_matrices = partial(
        planar_matmul.of_floats, work, work.input(0), work.input(1), bool(layer.transA), bool(layer.transB)
    )
    if layer.transA:
        return with_any_matrices()
    return _matrices(work, Factors.of(work), bool(layer.transB), with_any_matrices)


def _integer_product(work: Work[Layer], layer: Layer, factors: Factors, *bias: Tensor) -> Way:
    """`layer` is the same product on floats. The epilogue is given its sums as floats, after any bias of int32.

    Until then, an int32 travels in the bits of a float.
    """
    if factors.x_zero and factors.x_zero.size > 1:
        raise Declined(_BY_ROW)
    if work.epilogue == NO_EPILOGUE and work.output.dtype == np.int32:
        work = work._replace(outputs=[work.output.bitcast(FLOAT32)])
    else:
        work = work.after(_FROM_BITS, *[addend.bitcast(FLOAT32) for addend in bias])
    if isinstance(layer, Convolution):
        return _convolution(work, layer, factors, partial(planar_integers.convolution, work, layer, factors))
    is_transposed = bool(layer.params.get("transB"))
    return _matrices(work, factors, is_transposed, partial(planar_integers.matmul, work, factors, is_transposed))


@lowers(ConvInteger, MatMulInteger, dtypes=None)
def integer_product(work: Work[IntegerProduct]) -> Way:
    return _integer_product(work, work.layer.product, Factors.of(work, x=0, weights=1, zeros=(2, 3)))


@lowers(BiasedProduct, dtypes=None)
def biased_product(work: Work[BiasedProduct]) -> Way:
    shape = padded(work.input().shape, work.output.rank, 1)
    if work.layout.writes_last:
        if shape[1] != 1 != math.prod(shape[2:]):
            raise Declined("its bias is a planar map")
        shape = list(to_last(shape))
    factors = Factors.of(work, x=1, weights=2, zeros=(3, 4))
    return _integer_product(work, work.layer.integer.product, factors, work.input().reshaped(shape))


def _dequantized(sums: Term, x_scale: Term, weight_scale: Term, *bias: Term) -> Term:
    return sum(bias, sums * (x_scale * weight_scale))


@lowers(Dequantized, dtypes=None)
def dequantized(work: Work[Dequantized]) -> Way:
    layer = work.layer.product
    work = work.after(_dequantized, *_by_output(work, layer, 1, 4, 6))
    return _integer_product(work, layer, Factors.of(work, x=0, weights=3, zeros=(2, 5)))


def _requantized(
    sums: Term, low: float, high: float, x_scale: Term, weight_scale: Term, scale: Term, zero: Term
) -> Term:
    return saturating(sums * (x_scale * weight_scale / scale), zero, low, high)


@lowers(QLinearConv, QLinearMatMul, dtypes=None)
def requantized(work: Work[Requantizing]) -> Way:
    layer = work.layer.integer.product
    if work.input(1).size > 1:
        raise Declined(_BY_ROW)
    for scale in map(work.input, (1, 4, 6)):
        if scale.dtype != FLOAT32:
            raise Declined(f"its kernel takes no {scale.dtype}")
    limits = np.iinfo(work.input(7).dtype)
    work = work.after(_requantized, *_by_output(work, layer, 1, 4, 6, 7), constants=(limits.min, limits.max))
    factors = Factors.of(work, x=0, weights=3, zeros=(2, 5))
    return _integer_product(work, layer, factors, *_by_output(work, layer, 8))
