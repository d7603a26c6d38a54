"""GridSample and RoiAlign: blends of the pixels around points that are data.

A vector of points works out its corners once, for all channels. A gather takes many cycles for each lane, so where
channels are many the input is transposed first, and a corner's channels are then plain loads.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.interpolation import Filter, tap_weight
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, ceil_div, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, TensorField, Way, numpy_step, step, temporary
from cvdnn_layers.cpu.views import RANK, Dims, padded
from cvdnn_layers.cpu.window import TOO_LONG
from cvdnn_layers.jit import ir, vectors
from cvdnn_layers.jit.ir import Int, Pointer, Value, dot, loop, max_, min_, select, stack, unravel, when
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import across, first_lanes, gather, lane, lanes, load, span, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.regions import RoiAlign
from cvdnn_layers.ops.resize import FILTERS
from cvdnn_layers.ops.sampling import GridSample
from cvdnn_layers.symbolic import max_of

Taps = Sequence[tuple[Value, Value]]  # for a vector of points: pixels, and their weights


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
    channels_last: bool


def _inside(variant: GridVariant, at: Value, size: Value) -> Value:
    """The position in the input that stands for this one, unless the padding is zeros."""
    if variant.padding == "reflection":
        margin, period = (0, max_(2 * size - 2, 1)) if variant.align_corners else (0.5, 2 * size)
        folded = builtin("fabs", at + margin)
        folded = folded - builtin("floor", folded / period) * period
        at = min_(folded, period - folded) - margin
    return at if variant.padding == "zeros" else min_(max_(at, 0), size - 1)


def _grid_taps(variant: GridVariant, coordinates: Value, pixels: int) -> Taps:
    """As GridSample's reference has them."""
    size = splat(pixels).cast("sitofp", ir.VECTOR)
    centres = (coordinates + 1) / 2 * (size - 1) if variant.align_corners else (coordinates + 1) * size * 0.5 - 0.5
    centres = min_(select(centres > -(2**30), centres, -(2**30)), 2**30)
    taps = [(builtin("rint", _inside(variant, centres, size)), splat(1.0))]
    if variant.mode in FILTERS:
        floor, reach, filter = builtin("floor", centres), FILTERS[variant.mode][0], Filter(variant.mode, cubic_a=-0.75)
        distances = {i: builtin("fabs", centres - floor - i) for i in range(1 - reach, reach + 1)}
        taps = [(_inside(variant, floor + i, size), tap_weight(filter, far)) for i, far in distances.items()]
    places = [(at.cast("fptosi", ir.INDICES), weight) for at, weight in taps]
    return [(min_(max_(at, 0), splat(pixels - 1)), select(at.within(splat(pixels)), w, 0)) for at, w in places]


def _corners(axes: Sequence[Taps], sizes: Sequence[int]) -> Taps:
    """From each axis's taps."""
    corners = []
    for (index, weight), *others in product(*axes):
        for size, (at, factor) in zip(sizes[1:], others):
            index, weight = index * splat(size) + at, weight * factor
        corners.append((index, weight))
    return corners


class _Blends:
    """In scratch: a row of channels for each of a vector of points."""

    def __init__(self, scratch: Scratch, channels: int) -> None:
        self._sums, self._channels, self._pitch = scratch.floats, channels, (channels + LANES - 1) & -LANES
        for i in loop(0, self._pitch * LANES, LANES):
            store(self._sums + i, splat(0.0))

    def add(self, image: Pointer, corners: Taps) -> None:
        """From an image that has its channels last."""
        indices, weights = stack(len(corners) * LANES, ir.INT32), stack(len(corners) * LANES, ir.FLOAT)
        for i, (index, weight) in enumerate(corners):
            store(indices + i * LANES, index)
            store(weights + i * LANES, weight)
        for point in loop(LANES):
            places = [i * LANES + point for i in range(len(corners))]
            taps = [(image + indices[i].cast("sext", ir.INT) * self._channels, splat(weights[i])) for i in places]
            for channel, mask in span(self._channels):
                sums = self._sums + (point * self._pitch + channel)
                store(sums, load(sums) + _blend([(load(pixel + channel, mask), weight) for pixel, weight in taps]))

    def store(self, target: Pointer, pitch: Int, points: Int) -> None:
        for channel in loop(0, self._channels, LANES):
            square = vectors.load_columns(self._sums + channel, self._pitch, LANES, LANES)
            vectors.store_rows(target + channel * pitch, pitch, square, self._channels - channel, points)


def _blend(values: Taps) -> Value:
    """Not even an Inf at the border may show through zero padding."""
    return dot([select(weight != 0, value, 0) for value, weight in values], [weight for _, weight in values])


def sample(p: GridArgs, tensors: GridTensors, task: Value, scratch: Scratch, variant: GridVariant) -> None:
    (first, stop, left, width), points, rank = p.tasks.bounds(task), p.tasks.width, variant.rank
    for n in loop(first, stop):
        x, y = Pointer(tensors.x) + n * p.channels * p.plane, Pointer(tensors.y) + n * p.channels * points
        for point in loop(left, left + width, LANES):
            count, grid = left + width - point, Pointer(tensors.grid) + (n * points + point) * rank
            parts = [load(grid + i, first_lanes(count * rank - i)) for i in range(0, rank * LANES, LANES)]
            axes = zip(vectors.deinterleave(parts, rank, rank)[::-1], sizes := p.sizes[-rank:])
            corners = _corners([_grid_taps(variant, *axis) for axis in axes], sizes)
            if variant.channels_last:
                (blends := _Blends(scratch, p.channels)).add(x, corners)
                blends.store(y + point, points, count)
                continue
            for channel in loop(p.channels):
                values = [(gather(x + channel * p.plane, index), weight) for index, weight in corners]
                store(y + (channel * points + point), _blend(values), first_lanes(count))


def _channels_last(x: Tensor) -> tuple[NamedStep, Tensor]:
    batch, channels, *sizes = x.shape
    turned = temporary((batch, *sizes, channels))
    return transposing(x.reshaped((batch, channels, math.prod(sizes))), turned), turned


def _scratch_floats(channels: int) -> int:
    return LANES * (channels + LANES)


@lowers(GridSample)
def grid_sample(work: Work[GridSample]) -> Way:
    layer = work.layer
    x, grid = work.given
    batch, channels, *sizes = x.shape
    plane = math.prod(sizes)
    points = math.prod(work.output.shape[2:])
    if plane >= MAX_AXIS or channels * LANES >= MAX_AXIS:
        raise Declined(TOO_LONG)
    channels_last = bool(channels >= LANES // 2 and 8 * points >= plane)
    tasks = cut_rows(batch, points, 60 + channels * 2 ** len(sizes) * (3 if channels_last else LANES))
    arguments = GridArgs(tasks, channels=channels, plane=plane, sizes=padded(sizes, RANK, 1))
    variant = GridVariant(len(sizes), layer.mode, layer.padding_mode, layer.align_corners, channels_last)
    kernel = launch(sample, variant, arguments, tasks.total, tasks.cycles, _scratch_floats(channels))
    if not channels_last:
        return Way("sample", [step(kernel, GridTensors(x, work.output, grid))])
    turning, turned = _channels_last(x)
    return Way("sample", [turning, step(kernel, GridTensors(turned, work.output, grid))])


class RoiTensors(NamedTuple):
    x: TensorField  # with its channels last
    y: TensorField
    boxes: TensorField
    images: TensorField  # the index of each box's


class RoiArgs(NamedTuple):
    channels: int
    height: int
    width: int
    rows: int  # of bins
    columns: int
    samples: int  # along a bin's side, or 0 for one to each pixel
    scale: float


class RoiVariant(NamedTuple):
    aligned: bool
    index_bytes: int


def _roi_taps(at: Value, pixels: int) -> Taps:
    """As RoiAlign's reference has them."""
    size = splat(pixels).cast("sitofp", ir.VECTOR)
    inside, at = select((at >= -1) & (at <= size), 1.0, 0), min_(max_(at, 0), size - 1)
    below, share = at.cast("fptosi", ir.INDICES), at - builtin("floor", at)
    return [(min_(below + i, splat(pixels - 1)), weight * inside) for i, weight in enumerate((1 - share, share))]


def align(p: RoiArgs, tensors: RoiTensors, task: Value, scratch: Scratch, variant: RoiVariant) -> None:
    """A task is a vector of one box's bins."""
    bins = p.rows * p.columns
    box, band = unravel(task, [(bins + LANES - 1) // LANES])
    image = Pointer(tensors.images, ir.INT if variant.index_bytes == 8 else ir.INT32)[box].cast("sext", ir.INT)
    edges = [splat(Pointer(tensors.boxes)[4 * box + i]) * splat(p.scale) - 0.5 * variant.aligned for i in range(4)]
    places, axes = min_(lanes(band * LANES), splat(bins - 1)), []
    for i, count, place in (1, p.rows, places // splat(p.columns)), (0, p.columns, places % splat(p.columns)):
        side = edges[i + 2] - edges[i]
        pitch = (side if variant.aligned else max_(side, 1)) / splat(count).cast("sitofp", ir.VECTOR)
        samples = select(p.samples > 0, splat(p.samples).cast("sitofp", ir.VECTOR), max_(builtin("ceil", pitch), 0))
        axes.append((edges[i] + place.cast("sitofp", ir.VECTOR) * pitch, pitch, samples))

    def sampled(start: Value, pitch: Value, samples: Value, pixels: int) -> Iterator[Taps]:
        for i in loop(lane(samples).cast("fptosi", ir.INT)):
            taps = _roi_taps(start + (splat(i).cast("sitofp", ir.VECTOR) + 0.5) * pitch / samples, pixels)
            with when(lane(across(taps[0][1] + taps[1][1], max_)) > 0):  # a box may reach far beyond the map
                yield [(index, weight / samples) for index, weight in taps]

    blends, x = _Blends(scratch, p.channels), Pointer(tensors.x) + image * p.channels * p.height * p.width
    for down in sampled(*axes[0], p.height):
        for along in sampled(*axes[1], p.width):
            blends.add(x, _corners([down, along], [p.height, p.width]))
    blends.store(Pointer(tensors.y) + (box * p.channels * bins + band * LANES), bins, bins - band * LANES)


def _check(layer: RoiAlign, x: Array, boxes: Array, images: Array) -> list[Array]:
    layer.corners(boxes, images, len(x))
    return []


@lowers(RoiAlign, dtypes=None)
def roi_align(work: Work[RoiAlign]) -> Way:
    layer = work.layer
    x, boxes, images = work.given
    if layer.mode != "avg" or x.dtype != FLOAT32 or boxes.dtype != FLOAT32 or images.dtype.itemsize < 4:
        raise Declined("its kernel only averages float32")
    _, channels, height, width = x.shape
    rows, columns = layer.output_height, layer.output_width
    if max_of(height * width, rows * columns, channels * LANES) >= MAX_AXIS:
        raise Declined(TOO_LONG)
    arguments = RoiArgs(channels, height, width, rows, columns, samples=layer.sampling_ratio, scale=layer.spatial_scale)
    variant = RoiVariant(layer.coordinate_transformation_mode == "half_pixel", images.dtype.itemsize)
    tasks = boxes.shape[0] * ceil_div(rows * columns, LANES)
    task_cycles = 8 * channels * (layer.sampling_ratio or 2) ** 2
    kernel = launch(align, variant, arguments, tasks, tasks * task_cycles, _scratch_floats(channels))
    checking = numpy_step(partial(_check, layer), work.given, "its boxes are checked first")
    turning, turned = _channels_last(x)
    return Way("sample", [checking, turning, step(kernel, RoiTensors(turned, work.output, boxes, images))])
