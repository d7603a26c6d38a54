"""RoiAlign. A task is a vector of one box's bins."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from cvdnn_layers.base import FLOAT32
from cvdnn_layers.cpu.blending import Blends, Taps, corners_of, turned
from cvdnn_layers.cpu.launch import MAX_AXIS, Scratch, ceil_div, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.status import Rule, emit_refusal
from cvdnn_layers.cpu.tensors import TensorField, Way, step
from cvdnn_layers.cpu.window import TOO_LONG
from cvdnn_layers.jit.ir import INDICES, INT, VECTOR, Pointer, Value, either, loop, max_, min_, select, unravel, when
from cvdnn_layers.jit.math import builtin, maximum
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import across, lane, lanes, splat
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.regions import MAX_SIDE, RoiAlign
from cvdnn_layers.symbolic import max_of


class RoiTensors(NamedTuple):
    x: TensorField  # with its channels last
    y: TensorField
    boxes: TensorField
    images: TensorField  # the index of each box's


class RoiArgs(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int
    rows: int  # of bins
    columns: int
    samples: int  # along a bin's side, or 0 for one to each pixel
    scale: float


class RoiVariant(NamedTuple):
    aligned: bool
    index_type: str


def _as_floats(x: Value | int) -> Value:
    return splat(x).cast("sitofp", VECTOR)


def _roi_taps(at: Value, pixels: int) -> Taps:
    """As RoiAlign's reference has them."""
    size = _as_floats(pixels)
    inside = select((at >= -1) & (at <= size), 1.0, 0)
    at = min_(max_(at, 0), size - 1)
    below = at.cast("fptosi", INDICES)
    share = at - builtin("floor", at)
    return [(min_(below + i, splat(pixels - 1)), weight * inside) for i, weight in enumerate((1 - share, share))]


def _samples(
    p: RoiArgs, variant: RoiVariant, low: Value, high: Value, bins: int, places: Value, pixels: int
) -> Iterator[Taps]:
    """Along one axis of a box: each sample of the bins at these places."""
    pitch = (high - low if variant.aligned else max_(high - low, 1)) / _as_floats(bins)
    count = select(p.samples > 0, _as_floats(p.samples), max_(builtin("ceil", pitch), 0))
    start = low + places.cast("sitofp", VECTOR) * pitch
    for i in loop(lane(count).cast("fptosi", INT)):
        taps = _roi_taps(start + (_as_floats(i) + 0.5) * pitch / count, pixels)
        with when(lane(across(taps[0][1] + taps[1][1], max_)) > 0):  # a box may reach far beyond the map
            yield [(index, weight / count) for index, weight in taps]


def align(p: RoiArgs, tensors: RoiTensors, task: Value, scratch: Scratch, variant: RoiVariant) -> None:
    bins = p.rows * p.columns
    box, band = unravel(task, [(bins + LANES - 1) // LANES])
    image = tensor(tensors.images, variant.index_type)[box].cast("sext", INT)
    shift = 0.5 if variant.aligned else 0.0
    left, top, right, bottom = [splat(Pointer(tensors.boxes)[4 * box + i]) * splat(p.scale) - shift for i in range(4)]
    farthest = reduce(maximum, [builtin("fabs", edge) for edge in (left, top, right, bottom)])
    is_near = lane(farthest) <= MAX_SIDE / 2
    for is_valid in either(is_near & image.within(p.batch), likely=True):
        if not is_valid:
            emit_refusal(scratch, Rule.CORNER, box, MAX_SIDE // 2)
            with when(image.within(p.batch) ^ 1):
                emit_refusal(scratch, Rule.IMAGE, image, p.batch)
            continue
        places = min_(lanes(band * LANES), splat(bins - 1))
        rows, columns = places // splat(p.columns), places % splat(p.columns)
        x = Pointer(tensors.x) + image * p.channels * p.height * p.width
        blends = Blends(scratch, p.channels)
        blends.clear()
        for down in _samples(p, variant, top, bottom, p.rows, rows, p.height):
            for along in _samples(p, variant, left, right, p.columns, columns, p.width):
                blends.write(x, corners_of([down, along], [p.height, p.width]), adding=True)
        blends.store(Pointer(tensors.y) + (box * p.channels * bins + band * LANES), bins, bins - band * LANES)


@lowers(RoiAlign, dtypes=None)
def roi_align(work: Work[RoiAlign]) -> Way:
    layer = work.layer
    x, boxes, images = work.given
    if layer.mode != "avg" or x.dtype != FLOAT32 or boxes.dtype != FLOAT32:
        raise Declined("its kernel only averages float32")
    batch, channels, height, width = x.shape
    rows, columns = layer.output_height, layer.output_width
    if max_of(height * width, rows * columns, channels * LANES) >= MAX_AXIS:
        raise Declined(TOO_LONG)
    arguments = RoiArgs(batch, channels, height, width, rows, columns, layer.sampling_ratio, layer.spatial_scale)
    variant = RoiVariant(layer.coordinate_transformation_mode == "half_pixel", images.dtype.name)
    tasks = boxes.shape[0] * ceil_div(rows * columns, LANES)
    task_cycles = 8 * channels * (layer.sampling_ratio or 2) ** 2
    kernel = launch(align, variant, arguments, tasks, tasks * task_cycles, Blends.scratch_floats(channels))
    x, turning = turned(x)
    return Way("sample", [*turning, step(kernel, RoiTensors(x, work.output, boxes, images))])
