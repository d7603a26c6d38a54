"""Which pixels of an operand a layer's output reads, along one axis. A layer without a rule reads them all."""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Layer, Shape, TensorSpec
from cvdnn_layers.geometry import Axis
from cvdnn_layers.ops import normalization as norms
from cvdnn_layers.ops.casting import BitCast, CastLike, Quantizing
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.ops.convolution import Col2Im, Convolution
from cvdnn_layers.ops.cumulative import CumSum, LogCumSumExp
from cvdnn_layers.ops.elementwise import Broadcasting
from cvdnn_layers.ops.indexing import Gather, GatherElements, Scattering, ScatterND
from cvdnn_layers.ops.matrix import Einsum, Gemm, MatMul
from cvdnn_layers.ops.movement import Blocks, Concat, Repeating, Slice, Split, Transpose
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.pooling import MaxPool, Pooling
from cvdnn_layers.ops.quantized import IntegerProduct, Requantizing
from cvdnn_layers.ops.random import Dropout
from cvdnn_layers.ops.reduction import ArgExtreme, Reduce, TopK
from cvdnn_layers.ops.resize import Resize
from cvdnn_layers.ops.selection import OneHot
from cvdnn_layers.ops.shape import Reshaping
from cvdnn_layers.ops.signal import DFT, STFT

MAX_TABLE = 1 << 24  # pixels along one axis of a Resize whose taps are listed


class Footprint(NamedTuple):
    """Output pixel o reads the pixels from `(o*down + first) // up` to `(o*down + last) // up`.

    A convolution with 5 taps, stride 2 and pad 2 is `Footprint(-2, 2, down=2)`: its pixel 10 reads 18 to 22.
    """

    first: int = 0
    last: int = 0
    down: int = 1
    up: int = 1
    mirrored: tuple[int, int] = (0, 0)  # how many pixels at each end are read to pad that end
    drifts: bool = False  # its taps differ from pixel to pixel without a period, as from 19 pixels to 150
    rows: int = 1  # of the output: see `Track`

    def spoiled(self, before: int, after: int, size: int, out: int) -> tuple[int, int]:
        """How many pixels at each end of a crop's output are wrong, if so many of its operand's `size` are."""
        start = -((self.first - before * self.up) // self.down) if size - before >= self.mirrored[1] else out
        stop = -((self.last - (size - after) * self.up) // self.down) if size - after >= self.mirrored[0] else 0
        return max(start, 0), max(out - stop, 0)


POINT = Footprint()


class Edge(NamedTuple):
    """One operand and one output of a node, and the dimension of each that grows with the axis."""

    inputs: Sequence[TensorSpec]
    operand: int
    dim: int
    rows: int
    output: TensorSpec
    result: int
    out_dim: int
    growth: Fraction  # of the output, for each pixel that the operand gains

    @property
    def x(self) -> TensorSpec:
        return self.inputs[self.operand]

    def point_unless(self, axis: int) -> Footprint | None:
        return None if self.dim == axis % self.x.rank else POINT


@singledispatch
def footprint(layer: Layer, edge: Edge) -> Footprint | None:
    """None if an output pixel may depend on the whole axis."""
    return None


def has_rule(layer: Layer) -> bool:
    return footprint.dispatch(type(layer)) is not footprint.dispatch(object)


Unmixed = Broadcasting | CastLike | BitCast | Identity | Dropout | OneHot | Transpose


@footprint.register
def _per_pixel(layer: Unmixed | Repeating | MatMul | Gemm | Reduce | ArgExtreme, edge: Edge) -> Footprint:
    """A sum or a repetition along the axis shows in the output's size, which `ReceptiveField` checks."""
    return POINT


@footprint.register
def _across_one_axis(layer: Split | TopK | LogCumSumExp, edge: Edge) -> Footprint | None:
    return edge.point_unless(layer.axis)


@footprint.register
def _lookup(layer: Gather | GatherElements, edge: Edge) -> Footprint | None:
    if isinstance(layer, Scattering):
        return None
    return POINT if edge.operand else edge.point_unless(layer.axis)


@footprint.register
def _assignment(layer: ScatterND, edge: Edge) -> Footprint | None:
    """As in `y[:, :1] = z`, where the indices name only axes before this one."""
    indices = edge.inputs[1]
    named = indices.shape[-1]
    first_free_dim = {0: named, 1: math.inf, 2: indices.rank - 1}  # in the data, the indices and the updates
    return POINT if edge.out_dim >= named and edge.dim >= first_free_dim[edge.operand] else None


@footprint.register
def _running_sum(layer: CumSum, edge: Edge) -> Footprint | None:
    return edge.point_unless(edge.inputs[1].value.item())


@footprint.register
def _spectrum(layer: DFT, edge: Edge) -> Footprint | None:
    return edge.point_unless(layer.extent(*edge.inputs)[0])


@footprint.register
def _quantizing(layer: Quantizing, edge: Edge) -> Footprint | None:
    return edge.point_unless(layer.axis) if layer.block_size else POINT


@footprint.register
def _softmax(layer: norms.AcrossAxis | norms.LayerNormalization, edge: Edge) -> Footprint | None:
    if not isinstance(layer, norms.LayerNormalization) and not layer.flatten:
        return edge.point_unless(layer.axis)
    return POINT if edge.out_dim < layer.axis % edge.output.rank else None


@footprint.register
def _statistics(layer: norms.BatchNormalization, edge: Edge) -> Footprint | None:
    return None if layer.training_mode else POINT


@footprint.register
def _within_a_sample(layer: norms.InstanceNormalization | norms.LRN, edge: Edge) -> Footprint | None:
    return POINT if edge.out_dim == 0 or isinstance(layer, norms.LRN) and edge.dim != 1 else None


@footprint.register
def _einsum(layer: Einsum, edge: Edge) -> Footprint | None:
    labels = layer.labels([x.rank for x in edge.inputs], edge.output.rank)
    return POINT if labels[edge.operand][edge.dim] in labels[-1] else None


def _window(axis: Axis, transposed: bool) -> Footprint:
    if transposed:
        return Footprint(axis.begin - axis.span + axis.stride, axis.begin, up=axis.stride)
    return Footprint(-axis.begin, axis.span - 1 - axis.begin, axis.stride)


@footprint.register
def _sliding(layer: Convolution | Pooling, edge: Edge) -> Footprint | None:
    if edge.operand or edge.dim == 1 or isinstance(layer, MaxPool) and edge.result:  # indices count from the corner
        return None
    if edge.dim == 0:
        return POINT
    if isinstance(layer, Pooling):
        return _window(layer.axes(edge.x.shape)[edge.dim - 2], False)
    return _window(layer.axes(edge.x.shape, edge.inputs[1].shape)[edge.dim - 2], layer.transposed)


@footprint.register
def _in_integers(layer: IntegerProduct | Requantizing, edge: Edge) -> Footprint | None:
    factors = (0, 1) if isinstance(layer, IntegerProduct) else (0, 3)
    product = layer.product if isinstance(layer, IntegerProduct) else layer.integer.product
    if edge.operand not in factors:
        return None
    return footprint(product, edge._replace(inputs=[edge.inputs[i] for i in factors], operand=min(edge.operand, 1)))


@footprint.register
def _overlap_add(layer: Col2Im, edge: Edge) -> Footprint | None:
    axes = layer.axes(edge.inputs[1].value, edge.inputs[2].value)
    along_one_axis = edge.dim == 2 and axes[edge.out_dim - 2].out == edge.x.shape[2]
    return _window(axes[edge.out_dim - 2], True) if along_one_axis else None


@footprint.register
def _frames(layer: STFT, edge: Edge) -> Footprint | None:
    step, length = layer.framing(*edge.inputs)
    return Footprint(0, length - 1, step) if (edge.operand, edge.dim) == (0, 1) else None


@footprint.register
def _pad(layer: Pad, edge: Edge) -> Footprint | None:
    begin, end = layer.widths(*edge.inputs)[edge.dim]
    if layer.mode == "wrap" and max(begin, end) > 0:
        return None

    def reads(pad: int, other: int) -> int:  # a negative pad at the other end crops first
        if pad <= 0 or layer.mode == "constant":
            return 0
        return (pad + 1 if layer.mode == "reflect" else 1) - min(other, 0)

    return Footprint(-begin, -begin, mirrored=(reads(begin, end), reads(end, begin)))


def _ranges(layer: Slice, edge: Edge) -> list[Shape]:
    return layer.ranges(edge.x.shape, *[spec and spec.value for spec in edge.inputs[1:]])


@footprint.register
def _slice(layer: Slice, edge: Edge) -> Footprint | None:
    first, count, step = _ranges(layer, edge)[edge.dim]
    return Footprint(first, first, step if count > 1 else edge.growth.denominator) if step > 0 else None


@footprint.register
def _concat(layer: Concat, edge: Edge) -> Footprint:
    offset = sum(spec.shape[edge.dim] for spec in edge.inputs[: edge.operand])
    return edge.point_unless(layer.axis) or Footprint(-offset, -offset)


@footprint.register
def _shuffle(layer: Blocks, edge: Edge) -> Footprint | None:
    up, down = edge.growth.as_integer_ratio()
    return None if edge.dim == 1 else Footprint(0, down - 1, down, up)


@footprint.register
def _reshape(layer: Reshaping, edge: Edge) -> Footprint | None:
    """In memory the axis is a number of rows, which stay as they are. Only the elements to a pixel may change."""
    x = edge.x.shape
    y = edge.output.shape
    if 0 in x:
        return None
    rows, rest = divmod(math.prod(x[: edge.dim]) * edge.rows, math.prod(y[: edge.out_dim]))
    up, down = Fraction(math.prod(x[edge.dim + 1 :]), math.prod(y[edge.out_dim + 1 :])).as_integer_ratio()
    return None if rest or y[edge.out_dim] % rows else Footprint(0, down - 1, down, up, rows=rows)


@footprint.register
def _resize(layer: Resize, edge: Edge) -> Footprint | None:
    axis = layer.stretches(*edge.inputs)[edge.dim]
    if not axis:
        return POINT
    mode = layer.coordinate_transformation_mode
    up, down = edge.growth.as_integer_ratio()
    periodic = (
        (axis.scale == edge.growth if layer.mode == "nearest" else axis.scale == up / down)  # a tie must stay a tie
        and (mode != "half_pixel_symmetric" or axis.out == axis.size * edge.growth)
        and (mode != "pytorch_half_pixel" or axis.out > 1)
    )
    if layer.extrapolates or mode == "align_corners" or not edge.output.size:
        return None
    if max(8 * up, 0 if periodic else max(axis.size, axis.out)) > MAX_TABLE:
        return None
    if not periodic and layer.mode != "nearest" and edge.x.dtype.kind != "f":
        return None
    # A few periods show it all, however long the axis.
    indices, weights = layer.taps(axis._replace(size=8 * down, out=8 * up) if periodic else axis)
    reached = (indices * up - np.arange(len(indices))[:, None] * down)[weights != 0]
    return Footprint(int(reached.min()) + up - 1, int(reached.max()), down, up, drifts=not periodic)


def side_effects(layer: Layer, edge: Edge) -> Hashable:
    """What else the layer's operands decide: its work on the other axes, and a Pad's fill. They may follow a size."""

    def on_other_axes(per_axis: Sequence[Hashable]) -> tuple[Hashable, ...]:
        return *per_axis[: edge.dim], *per_axis[edge.dim + 1 :]

    if isinstance(layer, Pad):
        return on_other_axes(layer.widths(*edge.inputs)), layer.fill(*edge.inputs).tobytes()
    if isinstance(layer, Slice):
        return on_other_axes(_ranges(layer, edge))
    if isinstance(layer, Resize):
        return on_other_axes(layer.stretches(*edge.inputs))
    return None
