"""A window that slides over each channel alone, straight from the input: pooling, and depthwise convolution."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Literal, NamedTuple

from cvdnn_layers.base import Layer
from cvdnn_layers.cpu.epilogue import Ending, Finisher, Operand, map_strides
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, Tensors, ceil_div, cut_rows, launch
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.cpu.views import Dims, padded
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit import vectors
from cvdnn_layers.jit.ir import FLOAT, VECTOR, Pointer, Value, Variable, loop, min_, select, stack, unravel, when
from cvdnn_layers.jit.math import flushing_denormals, maximum
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import first_lanes, lane, lanes, load, prefetch, row_reader, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.symbolic import max_of, min_of

MAX_HEIGHT = 32  # of a window: its rows are unrolled
TOO_LONG = "an axis is too long for 32-bit positions"
Operation = Literal["weigh", "max", "average", "pad"]


class WindowArgs(NamedTuple):
    tasks: RowTasks  # a row is a band of `variant.rows` lines
    d: Axis
    h: Axis
    w: Axis
    channels: int
    multiplier: int  # output channels for each input channel
    bands: int
    fill: float  # what lies outside the input
    pads_count: int  # 1 if an average counts them
    strides: Rows[Dims]


class WindowVariant(NamedTuple):
    operation: Operation
    x: Operand
    rows: int  # a band of so many output rows shares its loads
    kernel_h: int
    stride_h: int
    dilation_h: int
    stride_w: int  # 0 if it is too long to shuffle
    ending: Ending


def slide(p: WindowArgs, tensors: Tensors, task: Value, _: Scratch, variant: WindowVariant) -> None:
    with flushing_denormals() if variant.operation == "weigh" else nullcontext():
        _slide(p, tensors, task, variant)


def _slide(p: WindowArgs, tensors: Tensors, task: Value, variant: WindowVariant) -> None:
    d, h, w = p.d, p.h, p.w
    rows = variant.rows
    y = variant.ending.output.at(tensors.y)
    finisher = Finisher(variant.ending, tensors.epilogue, p.strides)
    first, stop, left, width = p.tasks.bounds(task)
    for index in loop(first, stop):
        plane, depth, band = unravel(index, [d.out, p.bands])
        n, channel = unravel(plane, [p.channels])
        rows_of = finisher.plane(n, 0, channel)
        x = variant.x.at(tensors.x) + plane // p.multiplier * d.size * h.size * w.size
        weights = Pointer(tensors.weights) + channel * d.kernel * h.kernel * w.kernel
        line_shares = []  # a line's is in a lane
        for i in range(0, rows, LANES) if variant.operation == "average" else ():
            line_shares.append(_share(d, splat(depth), p.pads_count) * _share(h, lanes(band * rows + i), p.pads_count))
        for column in loop(left, left + width, LANES):
            totals: Sequence[Value] = _band(p, variant, x, weights, depth, band, column)
            if line_shares:
                along = _share(w, lanes(column), p.pads_count)
                by_line = [splat(lane(line_shares[i // LANES], i % LANES)) for i in range(rows)]
                totals = [total * share * along for total, share in zip(totals, by_line)]
            # Through the stack, so that the epilogue is compiled once rather than once for each row.
            results = stack(rows * LANES, FLOAT)
            for i, total in enumerate(totals):
                store(results + i * LANES, total)
            mask = first_lanes(left + width - column)
            for row in loop(min_(rows, h.out - band * rows)):
                line = band * rows + row
                target = y + (((plane * d.out + depth) * h.out + line) * w.out + column)
                prefetch(target + rows * w.out, write=True)
                store(target, rows_of(depth, line, column)(load(results + row * LANES), 0, mask), mask)


def _band(
    p: WindowArgs, variant: WindowVariant, x: Pointer, weights: Pointer, depth: Value, band: Value, column: Value
) -> list[Variable]:
    """One vector of each of a band's rows."""
    d, h, w = p.d, p.h, p.w
    operation, _, rows, kernel_h, stride_h, dilation_h, stride_w, _ = variant
    uses: dict[int, list[tuple[int, int]]] = {}  # for each input row, its output rows and taps
    for row in range(rows):
        for tap in range(kernel_h):
            uses.setdefault(row * stride_h + tap * dilation_h, []).append((row, tap))
    fill = splat({"max": -math.inf, "pad": p.fill}.get(operation, 0.0))

    def gathered(total: Value, values: Value, factor: Value) -> Value:
        if operation == "pad":
            return values
        return maximum(total, values) if operation == "max" else total + values * factor

    totals = [Variable(fill) for _ in range(rows)]
    top = band * (rows * stride_h) - h.begin
    for tap_d in loop(d.kernel):
        z = depth * d.stride + tap_d * d.dilation - d.begin
        corner = x + (z * h.size + top) * w.size
        taps = weights + tap_d * kernel_h * w.kernel
        with when(z.within(d.size)):
            for line in sorted({line + rows * stride_h for line in uses} - uses.keys()):  # the next band's
                for i in range(0, LANES * stride_w, vectors.LINE):
                    prefetch(corner + (line * w.size + column * stride_w + i))
            for tap_w in loop(w.kernel):
                start = column * w.stride + tap_w * w.dilation - w.begin
                reader = row_reader(start, stride_w or w.stride, w.size, fill)
                factors = [splat(taps[i * w.kernel + tap_w] if operation == "weigh" else 1.0) for i in range(kernel_h)]
                for line, users in sorted(uses.items()):
                    with when((top + line).within(h.size)):
                        values = reader(corner + line * w.size)
                        for row, tap in users:
                            totals[row].set(gathered(totals[row], values, factors[tap]))
    return totals


def _share(axis: Axis, outputs: Value, pads_count: int) -> Value:
    """One over the number of taps that count for each of these outputs. What ceil_mode adds never does."""
    count = Variable(splat(0))
    low, high = axis.begin * pads_count, axis.end * pads_count
    for tap in loop(axis.kernel):
        position = outputs * splat(axis.stride) + splat(tap * axis.dilation - axis.begin + low)
        count.set(select(position.within(splat(low + axis.size + high)), count + 1, count))
    return 1.0 / count.cast("sitofp", VECTOR)


def check_range(axes: Sequence[Axis]) -> None:
    if any([(axis.size + axis.out + LANES) * axis.stride + axis.span + abs(axis.begin) >= MAX_AXIS for axis in axes]):
        raise Declined(TOO_LONG)


def sliding_window(
    work: Work[Layer], operation: Operation, axes: Sequence[Axis], fill: float = 0.0, pads_count: int = 0
) -> Way:
    """The input and the output are (batch, channels, *axes). Any weights are the second input."""
    x = work.input()
    d, h, w = padded(axes, 3, UNIT_AXIS)
    batch, channels = work.output.shape[:2]
    check_range(axes)
    if h.kernel > MAX_HEIGHT:
        raise Declined(f"its window is more than {MAX_HEIGHT} rows tall")
    rows = next((rows for rows in (1, 2, 4) if rows >= h.out), TARGET.registers // 4)
    bands = ceil_div(h.out, rows)
    strides = map_strides(work.epilogue)
    loads = d.kernel * w.kernel * ((rows - 1) * min_of(h.stride, h.kernel) + h.kernel)
    load_cycles = 1.5 * w.stride if w.stride <= vectors.MAX_SHUFFLED_STEP else 2 * LANES
    arithmetic = rows * d.kernel * h.kernel * w.kernel * (1 if operation == "max" else 0.5)
    vector_cycles = max_of(arithmetic, loads * load_cycles) + 6 * rows + (30 if operation == "average" else 0)
    tasks = cut_rows(batch * channels * d.out * bands, w.out, vector_cycles)
    multiplier = channels // x.shape[1]
    arguments = WindowArgs(tasks, d, h, w, channels, multiplier, bands, fill, pads_count, strides)
    stride_w = w.stride if w.stride <= vectors.MAX_SHUFFLED_STEP else 0
    ending = Ending.of(work, strides)
    variant = WindowVariant(operation, Operand(x.dtype), rows, h.kernel, h.stride, h.dilation, stride_w, ending)
    weights = work.input(1) if operation == "weigh" else None
    kernel = launch(slide, variant, arguments, tasks.total, tasks.cycles)
    tensors = Tensors(x, work.output, weights, work.epilogue.operands)
    return Way("depthwise" if weights else "sliding window", [step(kernel, tensors)])
