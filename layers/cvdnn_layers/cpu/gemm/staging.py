"""The way into and out of the micro-kernel: see task.py."""

from collections.abc import Sequence
from typing import NamedTuple

from cvdnn_layers.cpu.epilogue import PLANES_AHEAD, Ending, Finisher
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.int16 import round_columns
from cvdnn_layers.cpu.gemm import winograd
from cvdnn_layers.cpu.gemm.task import Box, GemmArgs, Piece, PlaneOffset
from cvdnn_layers.cpu.gemm.winograd import Transform
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.jit import vectors
from cvdnn_layers.jit.ir import (
    INDICES,
    VECTOR,
    Kind,
    Pointer,
    Value,
    Variable,
    dot,
    ints,
    loop,
    max_,
    min_,
    select,
    when,
)
from cvdnn_layers.jit.records import read
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import LINE, Mask, first_lanes, interleave, load, prefetch, row_reader, span, store


class StageVariant(NamedTuple):
    rows: Transform
    columns: Transform
    step: int  # the input's along W, or 0 if it is too long to shuffle
    format: Format


class CombineVariant(NamedTuple):
    rows: Transform
    columns: Transform
    phases: int  # along W, or 0 if they are too many to shuffle
    exact: bool  # the sums are int32


class FinishVariant(NamedTuple):
    dilation: int  # of the Winograd tiles along H
    ending: Ending
    fraction_bits: int  # of sums that are int32


def _spread(index: Value, step: int, dilation: int) -> Value:
    """Where tile `index` starts. The tiles of a dilated axis come in runs that interlock."""
    return index // dilation * dilation * step + index % dilation


def stage(p: GemmArgs, box: Box, x: Pointer, variant: StageVariant) -> None:
    """Stores are whole vectors: what spills over a row's end is overwritten by the next row."""
    rows, columns, step, format = variant
    plan = p.scratch
    # AMX's steps may be longer than the channels, and then zeros follow those.
    for channel in loop(p.depth if format.abreast > 1 else p.channels):
        for plane in loop(p.tables.plane_count):
            offset = read(PlaneOffset, p.tables.planes, plane)
            first = Pointer(box.staged) + plane * (rows.points * columns.points) * plan.plane_pitch
            left = box.w.start * p.w.step + p.w.origin + offset.w
            for n in loop(box.n.length):
                for d in loop(box.d.length + p.d.halo):
                    depth = (box.d.start + d) * p.d.step + p.d.origin + offset.d
                    image = x + (n * p.x.n + channel * p.x.channel + depth * p.h.size * p.w.size)
                    height = select(depth.within(p.d.size) & (channel < p.channels), p.h.size, 0)
                    for h in loop(box.h.length + p.h.halo):
                        top = _spread(box.h.start + h, p.h.step, rows.dilation) + p.h.origin + offset.h
                        target = first + (channel * plan.channel_pitch + n * p.n.pitch + d * p.d.pitch + h * p.h.pitch)
                        for w in loop(0, box.w.length + p.w.halo, LANES // columns.dilation * columns.dilation):
                            window = _window(p, image, top, height, left + w * (step or p.w.step), variant)
                            for j, column in enumerate(zip(*window)):
                                points = winograd.to_points(rows, column, format.transform_kind)
                                for i, value in enumerate(map(format.image_word, points)):
                                    store(target + ((i * columns.points + j) * plan.plane_pitch + w), value)


def _window(
    p: GemmArgs, image: Pointer, top: Value, height: Value, left: Value, variant: StageVariant
) -> list[Sequence[Value]]:
    """The input rows under a vector of tiles. The same rows of a later channel are prefetched."""
    rows, columns, step, format = variant
    lines = [top + i * rows.dilation for i in range(rows.points)]
    for y in lines:
        for j in range(0, LANES * max(step, 1), LINE):
            prefetch(image + (y * p.w.size + left + PLANES_AHEAD * p.x.channel) + j)
    if columns.points == 1:
        readers = (row_reader(left, step or p.w.step, select(y.within(height), p.w.size, 0)) for y in lines)
        return [[reader(image + y * p.w.size)] for reader, y in zip(readers, lines)]
    reach = (LANES // columns.dilation * columns.tile + columns.taps - 1) * columns.dilation
    masks = [vectors.lanes_within(left + i, p.w.size) for i in range(0, reach, LANES)]
    kind = format.transform_kind
    return [_transformed(image + (y * p.w.size + left), y.within(height), masks, columns, kind) for y in lines]


def _transformed(
    row: Pointer, inside: Value, masks: Sequence[Mask], transform: Transform, kind: Kind
) -> list[Variable]:
    """One input row's part in a vector of tiles, along W."""
    results = [Variable(0.0) for _ in range(transform.points)]
    with when(inside):
        parts = [load(row + i * LANES, mask) for i, mask in enumerate(masks)]
        inputs = vectors.deinterleave(parts, transform.tile, transform.points, transform.dilation)
        for result, value in zip(results, winograd.to_points(transform, inputs, kind)):
            result.set(value)
    return results


def round_staged(p: GemmArgs, box: Box) -> None:
    """To int16, in each plane."""
    axes = p.d, p.h, p.w
    pixels = box.pixels + dot([axis.halo for axis in axes], [axis.pitch for axis in axes])
    for plane in loop(0, p.scratch.sums_at, p.scratch.plane_pitch):
        for pixel in loop(0, pixels, LANES):
            round_columns(Pointer(box.staged) + (plane + pixel), p.scratch.channel_pitch, p.channels, p.depth)


def _combined_pitch(p: GemmArgs) -> int:
    return p.scratch.sums_pitch * p.w.tile * p.w.phases


def combine(p: GemmArgs, box: Box, piece: Piece, variant: CombineVariant) -> None:
    """One channel's products become `rows.tile` flat rows of outputs."""
    rows, columns, phases, exact = variant
    pitch = p.scratch.sums_pitch
    first = (piece.phase_d * p.h.phases + piece.phase_h) * rows.points * p.w.phases * columns.points
    table = ints(p.tables.product_rows) + first
    sums = Pointer(box.sums) + piece.channel * pitch
    target = Pointer(piece.source)
    if not phases:  # a square of phases and pixels at a time
        for pixel in loop(0, box.pixels, LANES):
            for start in loop(0, p.w.phases, LANES):
                square = [load(sums + (table[min_(start + i, p.w.phases - 1)] * pitch + pixel)) for i in range(LANES)]
                for i, value in enumerate(interleave(square)):
                    store(target + ((pixel + i) * p.w.phases + start), value, first_lanes(p.w.phases - start))
        return
    across = phases * columns.points
    kind = INDICES if exact else VECTOR
    for pixel in loop(0, box.pixels, LANES // columns.dilation * columns.dilation):
        outputs: list[list[Sequence[Value]]] = []  # by phase, row and column
        for phase in range(phases):
            products = [
                [load(sums + (table[i * across + j] * pitch + pixel)) for i in range(rows.points)]
                for j in range(phase * columns.points, (phase + 1) * columns.points)
            ]
            lines = zip(*[winograd.from_points(rows, column, kind) for column in products])
            outputs.append([winograd.from_points(columns, line, kind) for line in lines])
        for i in range(rows.tile):
            in_order = [outputs[phase][i][j] for j in range(columns.tile) for phase in range(phases)]
            for v, value in enumerate(interleave(in_order, columns.dilation)):
                store(target + (i * _combined_pitch(p) + pixel * len(in_order) + v * LANES), value)


def finish(p: GemmArgs, box: Box, piece: Piece, tensors: Tensors, variant: FinishVariant) -> None:
    y = variant.ending.output.at(tensors.y)
    finisher = Finisher(variant.ending, tensors.epilogue, p.strides)
    widening = p.w.tile * p.w.phases
    left = box.w.start * widening - p.w.lead
    start = max_(left, 0)
    width = min_(left + box.w.length * widening, p.w.out) - start
    for c in loop(piece.channels):
        channel = box.first_output + piece.channel + c
        for n in loop(box.n.length):
            plane = ((box.n.start + n) * p.groups + box.group) * p.outputs + channel
            rows = finisher.plane(box.n.start + n, box.group, channel, prefetching=True)
            for d in loop(box.d.length):
                depth = (box.d.start + d) * p.d.phases + piece.phase_d - p.d.lead
                for h in loop(select(depth.within(p.d.out) & (width > 0), box.h.length, 0)):
                    top = _spread(box.h.start + h, p.h.tile, variant.dilation)
                    pixel = n * p.n.pitch + d * p.d.pitch + h * p.h.pitch
                    tiles = pixel * widening + c * p.scratch.sums_pitch + (start - left)
                    for i in loop(p.h.tile):
                        row = (top + i * variant.dilation) * p.h.phases + piece.phase_h - p.h.lead
                        with when(row.within(p.h.out)):
                            source = Pointer(piece.source) + (tiles + i * _combined_pitch(p))
                            target = y + (((plane * p.d.out + depth) * p.h.out + row) * p.w.out + start)
                            finished = rows(depth, row, start)
                            for w, mask in span(width):
                                prefetch(target + (w + PLANES_AHEAD * p.d.out * p.h.out * p.w.out), write=True)
                                sums = load(source + w).cast("bitcast", INDICES) >> variant.fraction_bits
                                store(target + w, finished(sums.cast("bitcast", VECTOR), w, mask), mask)
