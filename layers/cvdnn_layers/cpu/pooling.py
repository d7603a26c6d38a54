"""MaxPool and AveragePool: the choice among the ways to pool, and the kernel that also gives the indices."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32
from cvdnn_layers.cpu.elementwise import before_epilogue
from cvdnn_layers.cpu.epilogue import Operand
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, cut_rows, launch
from cvdnn_layers.cpu.pool_planes import MAX_PIXELS, pooling_planes
from cvdnn_layers.cpu.registry import NO_EPILOGUE, Work, lowers
from cvdnn_layers.cpu.tensors import TensorField, Way, step, temporary
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import MAX_HEIGHT, TOO_LONG, Operation, check_range, sliding_window
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit.ir import Value, Variable, loop, select, unravel, when
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.typed import INTEGERS
from cvdnn_layers.jit.vectors import MAX_SHUFFLED_STEP, broadcast, first_lanes, lanes, row_reader, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.pooling import AveragePool, MaxPool, Pooling
from cvdnn_layers.symbolic import max_of


class PeaksArgs(NamedTuple):
    tasks: RowTasks  # over the output's rows
    d: Axis
    h: Axis
    w: Axis


class PeaksTensors(NamedTuple):
    x: TensorField
    y: TensorField
    indices: TensorField


class PeaksVariant(NamedTuple):
    element: Operand
    stride_w: int  # 0 if it is too long to shuffle
    column_major: bool


def _taps_inside(axis: Axis, output: Value) -> Iterator[Value]:
    for tap in loop(axis.kernel):
        position = output * axis.stride + tap * axis.dilation - axis.begin
        with when(position.within(axis.size)):
            yield position


def _window(p: PeaksArgs, depth: Value, line: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Each row of the input that it meets, with each tap along that."""
    for z in _taps_inside(p.d, depth):
        for y in _taps_inside(p.h, line):
            for tap in loop(p.w.kernel):
                yield z, y, tap


def peaks(p: PeaksArgs, tensors: PeaksTensors, task: Value, _: Scratch, variant: PeaksVariant) -> None:
    """Each window's first maximum, and where that lies."""
    d, h, w = p.d, p.h, p.w
    pixels = d.size * h.size * w.size
    first, stop, left, width = p.tasks.bounds(task)
    for row in loop(first, stop):
        plane, depth, line = unravel(row, [d.out, h.out])
        x = variant.element.at(tensors.x) + plane * pixels
        for column in loop(left, left + width, LANES):
            best = Variable(-math.inf)
            place = Variable(splat(-1))
            for z, y, tap in _window(p, depth, line):
                start = column * w.stride + tap * w.dilation - w.begin
                values = row_reader(start, variant.stride_w or w.stride, w.size)(x + (z * h.size + y) * w.size)
                columns = lanes() * splat(w.stride) + splat(start)
                is_better = ((values > best) | (values != values) | (place < 0)) & columns.within(splat(w.size))
                if variant.column_major:
                    places = columns * splat(h.size * d.size) + splat(y * d.size + z)
                else:
                    places = columns + splat((z * h.size + y) * w.size)
                best.set(select(is_better, values, best))
                place.set(select(is_better, places, place))
            target = row * w.out + column
            mask = first_lanes(left + width - column)
            indices = place.cast("sext", INTEGERS[64]) + broadcast(plane * pixels)
            store(variant.element.at(tensors.y) + target, best.get(), mask)
            store(tensor(tensors.indices, "void64") + target, indices, mask)


def _with_indices(work: Work[Pooling], axes: Sequence[Axis], column_major: bool) -> Way:
    x = work.input()
    d, h, w = padded(axes, 3, UNIT_AXIS)
    check_range(axes)
    if d.size * h.size * w.size >= MAX_AXIS:
        raise Declined(TOO_LONG)
    tasks = cut_rows(work.output.size // w.out, w.out, 8 * d.kernel * h.kernel * w.kernel + 8)
    variant = PeaksVariant(Operand(x.dtype), w.stride if w.stride <= MAX_SHUFFLED_STEP else 0, column_major)
    kernel = launch(peaks, variant, PeaksArgs(tasks, d, h, w), tasks.total, tasks.cycles)
    return Way("sliding window", [step(kernel, PeaksTensors(x, *work.outputs))])


def _unpooled(size: int) -> Axis:
    return Axis(size, size, 1, 1, 1, 0, 0)


def _axis_by_axis(work: Work[Pooling], operation: Operation, h: Axis, w: Axis, pads_count: int) -> Way:
    """Along H first, where no vector is shuffled. A tall window goes as a deep one, whose taps are not unrolled."""
    x = work.input()
    halfway = temporary((*x.shape[:2], h.out, w.size))
    down = [h, UNIT_AXIS, _unpooled(w.size)] if h.kernel > MAX_HEIGHT else [h, _unpooled(w.size)]
    first = sliding_window(work._replace(outputs=[halfway], epilogue=NO_EPILOGUE), operation, down, 0.0, pads_count)
    second = sliding_window(work._replace(inputs=[halfway]), operation, [_unpooled(h.out), w], 0.0, pads_count)
    return Way("sliding window, axis by axis", [*first.steps, *second.steps])


@lowers(MaxPool, AveragePool, dtypes=(FLOAT32, np.dtype(np.uint8), np.dtype(np.int8)))
def pooling(work: Work[Pooling]) -> Way:
    layer = work.layer
    x = work.input()
    axes = layer.axes(x.shape)
    if max([axis.kernel for axis in axes]) > 4 * max_of([axis.size for axis in axes]):
        raise Declined("its window is mostly padding")
    if isinstance(layer, MaxPool) and len(work.outputs) > 1:
        return _with_indices(work, axes, bool(layer.storage_order))
    operation: Operation = "average" if isinstance(layer, AveragePool) else "max"
    pads_count = layer.count_include_pad if isinstance(layer, AveragePool) else 0
    if len(axes) > 2:
        return sliding_window(work, operation, axes, pads_count=pads_count)
    h, w = padded(axes, 2, UNIT_AXIS)
    ways = []
    if h.kernel <= MAX_HEIGHT:
        ways.append(sliding_window(work, operation, axes, pads_count=pads_count))
    if h.kernel > 3:
        ways.append(_axis_by_axis(work, operation, h, w, pads_count))
    pixels = max_of(h.size, h.out) * max_of(w.size, w.out)
    fills_lanes = x.dtype == FLOAT32 and math.prod(x.shape[:2]) > max(LANES // 2, 4)
    if fills_lanes and h.dilation == w.dilation == 1 and pixels <= MAX_PIXELS:
        y, finishing = before_epilogue(work)
        ways.append(Way("planes abreast", [pooling_planes(x, y, h, w, operation == "average", pads_count), *finishing]))
    return min(ways, key=lambda way: way.cycles)
