"""GridSample."""

import math
from typing import NamedTuple

from cvdnn_layers.cpu import blending
from cvdnn_layers.cpu.blending import Blends, SampledImage, Taps
from cvdnn_layers.cpu.interpolation import Filter, tap_weight
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import TensorField, Way, step
from cvdnn_layers.cpu.views import RANK, Dims, padded
from cvdnn_layers.cpu.window import TOO_LONG
from cvdnn_layers.jit.ir import INDICES, VECTOR, Pointer, Value, loop, max_, min_, select
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import deinterleave, first_lanes, load, splat
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.resize import FILTERS
from cvdnn_layers.ops.sampling import GridSample


class GridTensors(NamedTuple):
    x: TensorField
    y: TensorField
    grid: TensorField


class GridArgs(NamedTuple):
    tasks: RowTasks  # over (batch, points)
    channels: int
    plane: int
    sizes: Dims


class GridVariant(NamedTuple):
    rank: int
    mode: str
    padding: str
    align_corners: int
    is_turned: bool


def _inside(variant: GridVariant, at: Value, size: Value) -> Value:
    """The position in the input that stands for this one, unless the padding is zeros."""
    if variant.padding == "reflection":
        margin = 0 if variant.align_corners else 0.5
        period = max_(2 * size - 2, 1) if variant.align_corners else 2 * size
        folded = builtin("fabs", at + margin)
        folded = folded - builtin("floor", folded / period) * period
        at = min_(folded, period - folded) - margin
    return at if variant.padding == "zeros" else min_(max_(at, 0), size - 1)


def _grid_taps(variant: GridVariant, coordinates: Value, pixels: int) -> Taps:
    """As GridSample's reference has them."""
    size = splat(pixels).cast("sitofp", VECTOR)
    centres = (coordinates + 1) / 2 * (size - 1) if variant.align_corners else (coordinates + 1) * size * 0.5 - 0.5
    centres = min_(select(centres > -(2**30), centres, -(2**30)), 2**30)
    taps = [(builtin("rint", _inside(variant, centres, size)), splat(1.0))]
    if variant.mode in FILTERS:
        floor = builtin("floor", centres)
        reach = FILTERS[variant.mode][0]
        filter = Filter(variant.mode, cubic_a=-0.75)
        distances = {i: builtin("fabs", centres - floor - i) for i in range(1 - reach, reach + 1)}
        taps = [(_inside(variant, floor + i, size), tap_weight(filter, far)) for i, far in distances.items()]
    return blending.zero_padded([(at.cast("fptosi", INDICES), weight) for at, weight in taps], pixels)


def sample(p: GridArgs, tensors: GridTensors, task: Value, scratch: Scratch, variant: GridVariant) -> None:
    points = p.tasks.width
    rank = variant.rank
    sizes = p.sizes[-rank:]
    first, stop, left, width = p.tasks.bounds(task)
    for n in loop(first, stop):
        image = SampledImage(Pointer(tensors.x) + n * p.channels * p.plane, p.channels, p.plane, variant.is_turned)
        y = Pointer(tensors.y) + n * p.channels * points
        for point in loop(left, left + width, LANES):
            count = left + width - point
            grid = Pointer(tensors.grid) + (n * points + point) * rank
            parts = [load(grid + i, first_lanes(count * rank - i)) for i in range(0, rank * LANES, LANES)]
            coordinates = reversed(deinterleave(parts, rank, rank))
            axes = [_grid_taps(variant, along, size) for along, size in zip(coordinates, sizes)]
            image.sample(blending.corners_of(axes, sizes), scratch, y + point, points, count)


@lowers(GridSample)
def grid_sample(work: Work[GridSample]) -> Way:
    layer = work.layer
    x, grid = work.given
    batch, channels, *sizes = x.shape
    plane = math.prod(sizes)
    points = math.prod(work.output.shape[2:])
    if plane >= MAX_AXIS or channels * LANES >= MAX_AXIS:
        raise Declined(TOO_LONG)
    is_turned = blending.is_worth_turning(channels, plane, points)
    tasks = cut_rows(batch, points, blending.sampling_cycles(channels, len(sizes), is_turned))
    arguments = GridArgs(tasks, channels=channels, plane=plane, sizes=padded(sizes, RANK, 1))
    variant = GridVariant(len(sizes), layer.mode, layer.padding_mode, layer.align_corners, is_turned)
    kernel = launch(sample, variant, arguments, tasks.total, tasks.cycles, Blends.scratch_floats(channels))
    x, turning = blending.turned(x) if is_turned else (x, [])
    return Way("sample", [*turning, step(kernel, GridTensors(x, work.output, grid))])
