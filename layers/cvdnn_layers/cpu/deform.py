"""DeformConv: every tap of every channel is sampled into a row of a matrix, which the GEMM multiplies."""

import math
import operator
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from cvdnn_layers.cpu import blending
from cvdnn_layers.cpu.blending import Blends, SampledImage, Taps
from cvdnn_layers.cpu.gemm.matmul import of_floats
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, cut_rows, launch
from cvdnn_layers.cpu.registry import NO_EPILOGUE, Work, lowers
from cvdnn_layers.cpu.tensors import TensorField, Way, step, temporary
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import TOO_LONG, check_range
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit.ir import INDICES, VECTOR, Pointer, Value, loop, min_, select, unravel
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, lanes, load, splat
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.matrix import MatMul
from cvdnn_layers.ops.sampling import DeformConv
from cvdnn_layers.symbolic import max_of

_MAX_POINTS = 1 << 22  # float32 divides their positions exactly


class DeformArgs(NamedTuple):
    """Each offset group is an image of its own."""

    tasks: RowTasks  # over (images * taps, points)
    axes: Annotated[Sequence[Axis], 3]
    channels: int  # of an image
    plane: int
    taps: int


class DeformTensors(NamedTuple):
    x: TensorField
    offsets: TensorField
    mask: TensorField
    samples: TensorField  # (images, channels, taps, points)


class DeformVariant(NamedTuple):
    rank: int
    has_mask: bool
    is_turned: bool


def _coordinates(points: Value, axes: Sequence[Axis]) -> list[Value]:
    """`unravel` for a vector, which has no division of integers."""
    coordinates = []
    for axis in reversed(axes[1:]):
        outer = (points.cast("sitofp", VECTOR) / splat(axis.out).cast("sitofp", VECTOR)).cast("fptosi", INDICES)
        coordinates.append(points - outer * splat(axis.out))
        points = outer
    return [points, *reversed(coordinates)]


def _moved_taps(axis: Axis, outputs: Value, tap: Value, offsets: Value) -> Taps:
    offsets = min_(select(offsets > -MAX_AXIS, offsets, -MAX_AXIS), MAX_AXIS)
    whole = builtin("floor", offsets)
    below = outputs * splat(axis.stride) + splat(tap * axis.dilation - axis.begin) + whole.cast("fptosi", INDICES)
    return blending.zero_padded([(below, 1 - (offsets - whole)), (below + 1, offsets - whole)], axis.size)


def sample_taps(p: DeformArgs, tensors: DeformTensors, task: Value, scratch: Scratch, variant: DeformVariant) -> None:
    axes = p.axes[-variant.rank :]
    points = p.tasks.width
    first, stop, left, width = p.tasks.bounds(task)
    for row in loop(first, stop):
        n, tap = unravel(row, [p.taps])
        taps = unravel(tap, [axis.kernel for axis in axes[1:]])
        image = SampledImage(Pointer(tensors.x) + n * p.channels * p.plane, p.channels, p.plane, variant.is_turned)
        samples = Pointer(tensors.samples) + (n * p.channels * p.taps + tap) * points
        for point in loop(left, left + width, LANES):
            count = left + width - point
            moved = []
            for i, outputs in enumerate(_coordinates(lanes(point), axes)):
                offsets = load(Pointer(tensors.offsets) + ((row * len(axes) + i) * points + point), first_lanes(count))
                moved.append(_moved_taps(axes[i], outputs, taps[i], offsets))
            if variant.has_mask:
                factors = load(Pointer(tensors.mask) + (row * points + point), first_lanes(count))
                moved[0] = [(at, weight * factors) for at, weight in moved[0]]
            corners = blending.corners_of(moved, [axis.size for axis in axes])
            image.sample(corners, scratch, samples + point, p.taps * points, count)


@lowers(DeformConv)
def deformable_convolution(work: Work[DeformConv]) -> Way:
    layer = work.layer
    x, weights, offsets = work.given[:3]
    bias = work.optional(3)
    mask = work.optional(4)
    axes = layer.plain.axes(x.shape, weights.shape)
    batch, outputs = work.output.shape[:2]
    groups = layer.plain.group
    images = batch * layer.offset_groups
    channels = x.shape[1] // layer.offset_groups
    plane = math.prod(x.shape[2:])
    points = math.prod(work.output.shape[2:])
    taps = math.prod(weights.shape[2:])
    samples = temporary((batch, groups, weights.shape[1] * taps, points))
    check_range(axes)
    if max_of(plane, channels * LANES) >= MAX_AXIS or points > _MAX_POINTS:
        raise Declined(TOO_LONG)
    if 0 < work.options.tensor_bytes < samples.spec.nbytes:
        raise Declined("its samples would be beyond the limit for a tensor")

    is_turned = blending.is_worth_turning(channels, plane, taps * points)
    tasks = cut_rows(images * taps, points, blending.sampling_cycles(channels, len(axes), is_turned))
    arguments = DeformArgs(tasks, padded(axes, 3, UNIT_AXIS), channels, plane, taps)
    variant = DeformVariant(len(axes), mask is not None, is_turned)
    kernel = launch(sample_taps, variant, arguments, tasks.total, tasks.cycles, Blends.scratch_floats(channels))
    x, turning = blending.turned(x.reshaped((images, channels, plane))) if is_turned else (x, [])

    matrices = weights.reshaped((groups, outputs // groups, weights.shape[1] * taps))
    y = work.output.reshaped((batch, groups, outputs // groups, points))
    product = Work(MatMul({}), [matrices, samples], [y], NO_EPILOGUE, work.options)
    if bias:
        product = product.after(operator.add, bias.reshaped((1, groups, outputs // groups, 1)))
    sampling = step(kernel, DeformTensors(x, offsets, mask, samples))
    return Way("sample, then gemm", [*turning, sampling, *of_floats(product, matrices, samples).steps])
