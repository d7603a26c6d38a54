"""The way into and out of the register tile: see boxes.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cvdnn_layers.kernels import winograd
from cvdnn_layers.kernels.boxes import Box, Piece, Problem
from cvdnn_layers.kernels.formulas import PLANES_AHEAD, Operands, evaluate
from cvdnn_layers.kernels.ir import Pointer, Value, Variable, ints, least, loop, most, read, select, when
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import (
    deinterleave,
    interleave,
    lanes,
    load,
    prefetch,
    row_reader,
    scatter,
    span,
    splat,
    store,
)
from cvdnn_layers.kernels.winograd import Form


def _spread(index: Any, step: Any, dilation: int) -> Any:
    """Where tile `index` starts. The tiles of a dilated axis come in runs that interlock."""
    return index // dilation * dilation * step + index % dilation


def stage(problem: Value, box: Value, x: Value, _: Value, rows: Form, columns: Form, step: int) -> None:
    """`step` is the input's step along W, or 0 if it is too long to shuffle.

    Stores are whole vectors: what spills over a row's end is overwritten by the next row.
    """
    p, b = read(Problem, problem), read(Box, box)
    for channel in loop(p.channels):
        for plane in loop(p.plane_count):
            offset_d, offset_h, offset_w = (ints(p.planes)[3 * plane + i] for i in range(3))
            first = Pointer(b.staged) + plane * (rows.points * columns.points) * p.plane_pitch
            left = b.start_w * p.step_w + p.origin_w + offset_w
            for n in loop(b.count_n):
                for d in loop(b.count_d + p.halo_d):
                    depth = (b.start_d + d) * p.step_d + p.origin_d + offset_d
                    image = Pointer(x) + (n * p.x_n + channel * p.x_channel + depth * p.size_h * p.size_w)
                    height = select(depth.within(p.size_d), p.size_h, 0)
                    for h in loop(b.count_h + p.halo_h):
                        top = _spread(b.start_h + h, p.step_h, rows.dilation) + p.origin_h + offset_h
                        target = first + (channel * p.channel_pitch + n * p.pitch_n + d * p.pitch_d + h * p.pitch_h)
                        for w in loop(0, b.count_w + p.halo_w, LANES // columns.dilation * columns.dilation):
                            start = left + w * (step or p.step_w)
                            window = _window(p, image, top, height, start, rows, columns, step)
                            for j, column in enumerate(zip(*window)):
                                for i, value in enumerate(winograd.to_points(rows, column)):
                                    store(target + ((i * columns.points + j) * p.plane_pitch + w), value)


def _window(p: Any, image: Pointer, top: Any, height: Any, left: Any, rows: Form, columns: Form, step: int) -> Any:
    """The input rows under a vector of tiles. The same rows of a later channel are prefetched."""
    lines = [top + i * rows.dilation for i in range(rows.points)]
    for y in lines:
        for j in range(0, LANES * max(step, 1), 16):
            prefetch(image + (y * p.size_w + left + PLANES_AHEAD * p.x_channel) + j)
    return [_window_row(image, y, height, left, p.size_w, columns, step or p.step_w) for y in lines]


def _window_row(image: Pointer, y: Any, height: Any, start: Any, width: Any, form: Form, step: Any) -> list[Any]:
    """One input row's part in a vector of tiles, transformed along W."""
    row = image + y * width
    if form.points == 1:
        return [row_reader(start, step, select(y.within(height), width, 0))(row)]
    results = [Variable(0.0) for _ in range(form.points)]
    with when(y.within(height)):
        reach = (LANES // form.dilation * form.tile + form.taps - 1) * form.dilation
        parts = [load(row + (start + i), (lanes(start) + i).within(splat(width))) for i in range(0, reach, LANES)]
        inputs = deinterleave(parts, form.tile, form.points, form.dilation)
        for result, value in zip(results, winograd.to_points(form, inputs)):
            result.set(value)
    return results


def _combined_pitch(p: Any) -> Any:
    return p.sums_pitch * p.tile_w * p.phases_w


def combine(problem: Value, box: Value, piece: Value, _: Value, rows: Form, columns: Form, phases: int) -> None:
    """One channel's products become `rows.tile` flat rows of outputs. `phases` is 0 if they are too many to shuffle."""
    p, b, part = read(Problem, problem), read(Box, box), read(Piece, piece)
    table = (
        ints(p.product_rows) + (part.phase_d * p.phases_h + part.phase_h) * rows.points * p.phases_w * columns.points
    )
    sums, target = Pointer(b.sums) + part.channel * p.sums_pitch, Pointer(part.source)
    if not phases:
        for phase in loop(p.phases_w):
            for pixel in loop(0, b.pixels, LANES):
                values = load(sums + (table[phase] * p.sums_pitch + pixel))
                scatter(target + (pixel * p.phases_w + phase), lanes() * splat(p.phases_w), values)
        return
    across = phases * columns.points
    for pixel in loop(0, b.pixels, LANES // columns.dilation * columns.dilation):
        outputs: list[list[Sequence[Any]]] = []  # by phase, row and column
        for phase in range(phases):
            products = [
                [
                    load(sums + (table[i * across + phase * columns.points + j] * p.sums_pitch + pixel))
                    for i in range(rows.points)
                ]
                for j in range(columns.points)
            ]
            lines = zip(*[winograd.from_points(rows, column) for column in products])
            outputs.append([winograd.from_points(columns, line) for line in lines])
        for i in range(rows.tile):
            in_order = [outputs[phase][i][j] for j in range(columns.tile) for phase in range(phases)]
            for v, value in enumerate(interleave(in_order, columns.dilation)):
                store(target + (i * _combined_pitch(p) + pixel * len(in_order) + v * LANES), value)


def finish(
    problem: Value, box: Value, piece: Value, operands: Value, dilation: int, expression: Any, kinds: Any
) -> None:
    """`dilation` is that of the Winograd tiles along H."""
    p, b, part = read(Problem, problem), read(Box, box), read(Piece, piece)
    y, others = Pointer(ints(operands)[2]), Operands(ints(operands) + 3, problem + 8 * len(p), kinds)
    widening = p.tile_w * p.phases_w
    left = b.start_w * widening - p.lead_w
    start = most(left, 0)
    width = least(left + b.count_w * widening, p.out_w) - start
    for c in loop(part.channels):
        channel = b.first_output + part.channel + c
        for n in loop(b.count_n):
            plane = ((b.start_n + n) * p.groups + b.group) * p.outputs + channel
            rows = others.plane(b.start_n + n, b.group, channel, prefetching=True)
            for d in loop(b.count_d):
                depth = (b.start_d + d) * p.phases_d + part.phase_d - p.lead_d
                for h in loop(select(depth.within(p.out_d) & (width > 0), b.count_h, 0)):
                    top = _spread(b.start_h + h, p.tile_h, dilation)
                    pixel = n * p.pitch_n + d * p.pitch_d + h * p.pitch_h
                    tiles = pixel * widening + c * p.sums_pitch + (start - left)
                    for i in loop(p.tile_h):
                        row = (top + i * dilation) * p.phases_h + part.phase_h - p.lead_h
                        with when(row.within(p.out_h)):
                            source = Pointer(part.source) + (tiles + i * _combined_pitch(p))
                            target = y + (((plane * p.out_d + depth) * p.out_h + row) * p.out_w + start)
                            inputs = rows(depth, row, start)
                            for w, mask in span(width):
                                prefetch(target + (w + PLANES_AHEAD * p.out_d * p.out_h * p.out_w), write=True)
                                store(target + w, evaluate(expression, [load(source + w), *inputs(w, mask)]), mask)
