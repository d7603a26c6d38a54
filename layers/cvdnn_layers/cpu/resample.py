"""Resize, and a Pad that repeats its input: each output is picked or blended from a few inputs.

A task works out which, for one piece of a row, and then serves many rows. So no table is as long as the output.
The arithmetic is that of ops/resize.py, in the same order and precision.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer
from cvdnn_layers.cpu.epilogue import Ending, Finisher, Operand, map_strides
from cvdnn_layers.cpu.interpolation import Filter, SampledAxis, tap_weight
from cvdnn_layers.cpu.launch import MAX_AXIS, TASK_CYCLES, Scratch, Tensors, ceil_div, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.cpu.views import Dims, padded
from cvdnn_layers.cpu.window import TOO_LONG
from cvdnn_layers.jit import ir
from cvdnn_layers.jit.ir import Pointer, Value, Variable, dot, either, loop, max_, min_, select, unravel
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import (
    Mask,
    across,
    broadcast,
    first_lanes,
    gather,
    lane,
    lanes,
    load,
    permute,
    splat,
    store,
)
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.resize import HALF, Resize, Stretch
from cvdnn_layers.symbolic import max_of, min_of

MAX_TAPS = 16  # along W, or along D and H together
MOVED = tuple(map(np.dtype, ("float32", "uint8", "int8", "uint16", "int16", "bool")))  # a float32 holds each exactly
MAX_WINDOWS = LANES * 3 // 4  # vectors of a row that one vector of outputs picks from. Beyond that, it gathers.
MAX_PIECE = 1024  # columns, whose tables then stay in the L1 cache


class ResampleArgs(NamedTuple):
    """The output is (batch, channels, d, h, w). A task is one piece of W, of one band of lines, in some planes."""

    d: SampledAxis
    h: SampledAxis
    w: SampledAxis
    run: int  # elements in a position of W: the channels, if they are few and lie last
    channels: int
    planes: int
    planes_each: int
    band: int
    bands: int
    piece: int
    strides: Rows[Dims]


class ResampleVariant(NamedTuple):
    x: Operand
    d: Filter
    h: Filter
    w: Filter
    has_runs: bool
    ending: Ending


def _picked(axis: SampledAxis, mode: str, at: Value) -> Value:
    if mode in ("wrap", "reflect"):
        kept = broadcast(_value(axis.stop - axis.first).cast("sitofp", ir.DOUBLES.element))
        period = kept if mode == "wrap" else max_(2 * kept - 2, 1)
        at = at - builtin("floor", at / period) * period
        return at if mode == "wrap" else min_(at, period - at)
    shift = {"round_prefer_floor": -HALF, "round_prefer_ceil": HALF}.get(mode, 0)
    return builtin("ceil" if mode in ("ceil", "round_prefer_floor") else "floor", at + shift)


def _value(field: float) -> Value:
    assert isinstance(field, Value)
    return field


def _taps(axis: SampledAxis, filter: Filter, outputs: Value) -> list[tuple[Value, Value]]:
    """For each tap of these outputs, its input and its weight."""
    if filter.mode == "same":
        return [(outputs, splat(1.0))]
    kind = ir.VECTOR if filter.coarse else ir.DOUBLES
    shift, times, over, start, back = (splat(x) if filter.coarse else broadcast(_value(x)) for x in axis.line)
    at = ((outputs.cast("sitofp", kind) + shift) * times / over + start - back).cast("fpext", ir.DOUBLES)
    if filter.taps == 1:
        sources = [_picked(axis, filter.mode, at)]
        weights = [splat(1.0)]
    else:
        sources = [builtin("floor", at) + (i + 1 - filter.taps // 2) for i in range(filter.taps)]
        weights = [tap_weight(filter, builtin("fabs", i - at) * broadcast(_value(axis.squeeze))) for i in sources]
        if filter.exclude_outside:
            inside = (i.cast("fptosi", ir.INDICES).within(splat(axis.size)) for i in sources)
            weights = [select(is_inside, w, 0) for is_inside, w in zip(inside, weights)]
        total = reduce(operator.add, weights)
        weights = [w / select(total != 0, total, 1) for w in weights]
    last = splat(axis.stop - 1)
    inputs = [min_(max_(i.cast("fptosi", ir.INDICES), 0) + splat(axis.first), last) for i in sources]
    return list(zip(inputs, weights))


def _line_taps(p: ResampleArgs, variant: ResampleVariant, lines: Value) -> list[tuple[Value, Value]]:
    """The same for whole rows, which D and H choose together."""
    depths = lines // splat(p.h.out)
    down = _taps(p.h, variant.h, lines - depths * splat(p.h.out))
    return [
        (z * splat(p.h.size) + y, by_h if variant.d.taps == 1 else by_d if variant.h.taps == 1 else by_d * by_h)
        for z, by_d in _taps(p.d, variant.d, depths)
        for y, by_h in down
    ]


class _TapTable:
    """In scratch: for each tap, the inputs of so many outputs, and then their weights."""

    def __init__(self, start: Pointer, taps: int, length: int) -> None:
        self.sources = [Pointer((start + 2 * i * length).address, ir.INT32) for i in range(taps)]
        self.weights = [start + (2 * i + 1) * length for i in range(taps)]
        self.end = start + 2 * taps * length

    def write(self, at: Value, taps: Sequence[tuple[Value, Value]]) -> None:
        for sources, weights, (source, weight) in zip(self.sources, self.weights, taps):
            store(sources + at, source)
            store(weights + at, weight.cast("fptrunc", ir.VECTOR))


def _column_taps(p: ResampleArgs, variant: ResampleVariant, columns: Value) -> list[tuple[Value, Value]]:
    if not variant.has_runs:
        return _taps(p.w, variant.w, columns)
    run = splat(p.run)
    positions = columns // run
    return [(at * run + (columns - positions * run), weight) for at, weight in _taps(p.w, variant.w, positions)]


class _Lines(NamedTuple):
    """The input's rows that one row of the output blends."""

    starts: Sequence[Pointer]
    factors: Sequence[Value]
    width: int

    def load(self, at: Value, mask: Mask) -> Value:
        return dot([load(row + at, mask) for row in self.starts], self.factors)

    def pick(self, sources: Sequence[Value], low: Value, high: Value) -> list[Value]:
        """The blend at each vector of positions. All lie from `low` to `high`."""
        picked = [Variable(0.0) for _ in sources]

        def from_window(start: Value, is_the_only: bool) -> None:
            window = self.load(start, first_lanes(self.width - start))
            for result, source in zip(picked, sources):
                value = permute(window, (source - splat(start)) & (LANES - 1))
                result.set(value if is_the_only else select(source >= splat(start), value, result))

        for is_near in either(high - low < LANES):
            if is_near:
                from_window(low, is_the_only=True)
                continue
            for is_far in either(high - low >= MAX_WINDOWS * LANES):
                if is_far:
                    for result, source in zip(picked, sources):
                        result.set(dot([gather(row, source) for row in self.starts], self.factors))
                else:
                    for start in loop(low, high + 1, LANES):
                        from_window(start, is_the_only=False)
        return [result.get() for result in picked]


def resample(p: ResampleArgs, tensors: Tensors, task: Value, scratch: Scratch, variant: ResampleVariant) -> None:
    x = variant.x.at(tensors.x)
    y = variant.ending.output.at(tensors.y)
    finisher = Finisher(variant.ending, tensors.epilogue, p.strides)
    lines = p.d.out * p.h.out
    x_width = p.w.size * p.run
    y_width = p.w.out * p.run
    place, group = unravel(task, [(p.planes + p.planes_each - 1) // p.planes_each])
    left, top = place // p.bands * p.piece, place % p.bands * p.band
    width, height = min_(p.piece, y_width - left), min_(p.band, lines - top)
    columns = _TapTable(scratch.floats, variant.w.taps, p.piece)
    rows = _TapTable(columns.end, variant.d.taps * variant.h.taps, p.band)
    reaches = Pointer(rows.end.address, ir.INT32)  # for each vector, the first and the last of its inputs
    keeps_columns = variant.w.mode == "same"
    with scratch.unless_it_holds(place):
        for i in loop(0, height, LANES):
            rows.write(i, _line_taps(p, variant, min_(lanes(top + i), splat(lines - 1))))
        for i in () if keeps_columns else loop(0, width, LANES):
            taps = _column_taps(p, variant, min_(lanes(left + i), splat(y_width - 1)))
            columns.write(i, taps)
            reaches[i // LANES * 2] = lane(across(taps[0][0], min_))
            reaches[i // LANES * 2 + 1] = lane(across(taps[-1][0], max_))

    def blended(source: _Lines, j: Value, mask: Mask) -> Value:
        if keeps_columns:
            return source.load(left + j, mask)
        low, high = [reaches[j // LANES * 2 + i].cast("sext", ir.INT) for i in (0, 1)]
        picked = source.pick([load(table + j) for table in columns.sources], low, high)
        return dot(picked, [load(table + j) if len(picked) > 1 else 1.0 for table in columns.weights])

    for plane in loop(group * p.planes_each, min_((group + 1) * p.planes_each, p.planes)):
        rows_of = finisher.plane(plane // p.channels, 0, plane % p.channels)
        first_row = plane * p.d.size * p.h.size
        for i in loop(height):
            starts = [x + (first_row + table[i].cast("sext", ir.INT)) * x_width for table in rows.sources]
            factors = [splat(table[i] if len(starts) > 1 else 1.0) for table in rows.weights]
            depth, line = unravel(top + i, [p.h.out])
            finish = rows_of(depth, line, left)
            target = y + ((plane * lines + top + i) * y_width + left)
            for j in loop(0, width, LANES):
                mask = first_lanes(width - j)
                store(target + j, finish(blended(_Lines(starts, factors, x_width), j, mask), j, mask), mask)


Changes = Sequence[tuple[SampledAxis, Filter] | None]  # None for an axis that stays as it is


def resampled(work: Work[Layer], axes: Changes) -> Way:
    x = work.input()
    kept = next((i for i, axis in enumerate(reversed(axes)) if axis), 0)
    if not kept or work.epilogue.operands:
        return _in_rows(work, axes, 1)
    # The axes after the last that changes are one. If that is short, it is part of each position of the one before.
    run = math.prod(x.shape[-kept:])
    last = [] if run < LANES else [run]
    x, y = [tensor.reshaped((*tensor.shape[:-kept], *last)) for tensor in (x, work.output)]
    work = work._replace(inputs=[x], outputs=[y])
    return _in_rows(work, [*axes[:-kept], None], 1) if last else _in_rows(work, axes[:-kept], run)


def _in_rows(work: Work[Layer], axes: Changes, run: int) -> Way:
    if len(axes) > 5 or any(axes[:-3]):
        raise Declined("it changes more than the last three axes")
    x = work.input()
    batch, channels = padded(work.output.shape, 5, 1)[:2]
    (d, along_d), (h, along_h), (w, along_w) = (
        changed or (SampledAxis(size, size, 0, size), Filter())
        for changed, size in zip(padded(axes, 3, None)[-3:], padded(x.shape, 3, 1)[-3:])
    )
    line_taps = along_d.taps * along_h.taps
    lines = d.out * h.out
    planes = batch * channels
    if max(line_taps, along_w.taps) > MAX_TAPS:
        raise Declined(f"it blends more than {MAX_TAPS} rows or columns")
    if max_of(w.size * run, w.out * run, d.size * h.size, lines) >= MAX_AXIS:
        raise Declined(TOO_LONG)

    width = w.out * run
    piece = ceil_div(width, ceil_div(width, MAX_PIECE) * LANES) * LANES
    pieces = ceil_div(width, piece)
    windows = min_of(ceil_div(w.size, w.out), 2 * LANES)
    line_cycles = piece // LANES * (line_taps + along_w.taps + 2) * windows + 10
    # Working out the taps costs as much as several lines, so a task has at least four vectors of them.
    band = min_of(max_of(TASK_CYCLES // (line_cycles * LANES), 4), ceil_div(lines, LANES)) * LANES
    bands = ceil_div(lines, band)
    planes_each = ceil_div(TASK_CYCLES, line_cycles * min_of(band, lines))

    strides = map_strides(work.epilogue.viewed(lambda shape: padded(shape, 5, 1)))
    kernel = launch(
        resample,
        ResampleVariant(Operand(x.dtype), along_d, along_h, along_w, bool(run > 1), Ending.of(work, strides)),
        ResampleArgs(d, h, w, run, channels, planes, planes_each, band, bands, piece, strides),
        tasks=pieces * bands * ceil_div(planes, planes_each),
        cycles=pieces * planes * lines * line_cycles,
        scratch_floats=2 * (along_w.taps * piece + line_taps * band) + piece,
    )
    return Way("resample", [step(kernel, Tensors(x, work.output, epilogue=work.epilogue.operands))])


def _stretched(layer: Resize, axis: Stretch) -> tuple[SampledAxis, Filter]:
    sampled = SampledAxis(axis.size, axis.out, 0, axis.size, layer.line(axis), layer.squeeze(axis))
    if layer.mode == "nearest":
        return sampled, Filter(layer.rounding(axis), coarse=layer.is_coarse(axis))
    taps = next((taps for taps in range(2, MAX_TAPS + 1, 2) if taps >= 2 * layer.reach(axis)), MAX_TAPS + 2)
    return sampled, Filter(layer.mode, taps, cubic_a=layer.cubic_coeff_a, exclude_outside=bool(layer.exclude_outside))


@lowers(Resize, dtypes=MOVED)
def resize(work: Work[Resize]) -> Way:
    if work.layer.mode != "nearest" and work.input().dtype != FLOAT32:
        raise Declined(f"its kernel blends no {work.input().dtype}")
    if work.layer.extrapolates:
        raise Declined("its kernel does not extrapolate")
    stretches = work.layer.stretches(work.input().spec, *work.specs[1:])
    return resampled(work, [axis and _stretched(work.layer, axis) for axis in stretches])
