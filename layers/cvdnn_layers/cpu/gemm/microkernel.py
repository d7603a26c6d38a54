"""The micro-kernel: a tile of sums that stays in registers, under Convolution, Deconvolution and MatMul.

sums[row, pixel] = the sum over taps and channels of weight[row, tap, channel] * staged[tap, channel, pixel]
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from cvdnn_layers.cpu.gemm.task import Box, GemmArgs, RowGroup, Tap
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.jit.ir import FLOAT, Int, Pointer, Value, Variable, dot, loop, min_, select, stack, when
from cvdnn_layers.jit.records import read
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE, load, prefetch, splat, store

_WEIGHTS_AHEAD = 512  # floats
_RUN = 1024  # terms


class VectorAxis(IntEnum):
    PIXELS = 0
    CHANNELS = 1  # the outputs', for a map that has too few pixels to fill the vectors


class MicroKernel(NamedTuple):
    rows: int
    pixels: int
    vector_axis: VectorAxis = VectorAxis.PIXELS

    def cycles(self, pixels: int) -> float:
        """For one tap of one channel, over this many pixels."""
        (whole, rest), costs, total = divmod(pixels, self.pixels), TARGET.costs, 0.0
        for count, width in ((whole, self.pixels), (rest > 0, rest)):
            scalars, floats = (width, self.rows) if self.vector_axis else (self.rows, width)
            vectors = ceil_div(floats, LANES)
            loads = scalars * costs.scalar_load + vectors * costs.vector_load
            total += count * (max(scalars * vectors / costs.fmas_per_cycle, loads, costs.fma_latency) + 0.3)
        return total


def _widest(scalars: int, limit: int) -> int:
    """The floats for which the sums, a row of vectors and a scalar fit in registers. SSE needs one for products too."""
    return min((TARGET.registers - 1 - (LANES == 4)) // (scalars + 1), limit) * LANES


MICROKERNELS = {
    VectorAxis.PIXELS: [
        MicroKernel(rows, _widest(rows, 4 if rows > 2 else 6))
        for rows in (8, 6, 4, 9, 3, 2, 1)
        if _widest(rows, 2) > LANES
    ],
    VectorAxis.CHANNELS: [MicroKernel(2 * LANES, TARGET.registers * 3 // 8, VectorAxis.CHANNELS)],
}


class MultiplyVariant(NamedTuple):
    tile: MicroKernel
    packed: bool  # the weights come in the order in which they are used. Others are a strided matrix, with one tap.
    long: bool  # the sums are put aside now and then


Sums = Sequence[Sequence[Variable]]
Steps = Iterator[tuple[Pointer, Pointer]]


def _row_groups(p: GemmArgs, weights: Pointer) -> Iterator[tuple[RowGroup, Pointer]]:
    """Each group, and where its packed weights start."""
    following = Variable(weights.address)
    for index in loop(p.tables.row_group_count):
        group, first = read(RowGroup, p.tables.row_groups, index), Pointer(following.get())
        following.set((first + group.rows * group.tap_count * p.run).address)
        yield group, first


def _steps(p: GemmArgs, box: Box, group: RowGroup, pixel: Int, first: Pointer, stride: int) -> Steps:
    """The staged input and the weights, for each of a group's taps and each channel."""
    for t in loop(group.tap_count):
        weights, tap = Variable((first + t * p.run * stride).address), read(Tap, p.tables.taps, group.first_tap + t)
        source = Pointer(box.staged) + (pixel + dot(tap, (p.scratch.plane_pitch, p.d.pitch, p.h.pitch, 1)))
        for channel in loop(p.channels):
            yield source + channel * box.channel_pitch, Pointer(weights)
            weights.set(weights + 4 * stride)


def _in_runs(steps: Steps, sums: Sums) -> Steps:
    """The same steps, with the sums put aside now and then, which keeps the rounding error of a long sum small."""
    pairs, count = [(total, Variable(0.0)) for totals in sums for total in totals], Variable(0)
    for step in steps:
        yield step
        count.set(count + 1)
        with when(count % _RUN == 0):
            for total, aside in pairs:
                aside.set(aside + total)
                total.set(0.0)
    for total, aside in pairs:
        total.set(aside + total)


def _widths(count: Value, widest: int, narrower: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Where tiles start, and how wide they are. Each width emits the body once."""
    whole = count // widest * widest
    for start in loop(0, whole + select(count - whole > max(narrower, default=0), 1, 0), widest):
        yield start, widest
    for below, width in pairwise([0, *narrower]):
        with when((count - whole > below) & (count - whole <= width)):
            yield whole, width


def _accumulate(sums: Sums, scalars: Iterable[Value], vectors: Sequence[Value]) -> None:
    for totals, scalar in zip(sums, scalars):
        factor = splat(scalar)
        for total, vector in zip(totals, vectors):
            total.set(total + factor * vector)


def multiply(p: GemmArgs, box: Box, weights: Pointer, variant: MultiplyVariant) -> None:
    for group, first in _row_groups(p, weights):
        (_along_channels if variant.tile.vector_axis else _along_pixels)(p, box, group, first, variant)


def _along_pixels(p: GemmArgs, box: Box, group: RowGroup, first: Pointer, variant: MultiplyVariant) -> None:
    rows, vectors, packed = variant.tile.rows, variant.tile.pixels // LANES, variant.packed
    # In place, the next tile is what is far away. Staged, it is only the next few channels.
    ahead = select(p.in_place != 0, vectors * LANES, 8 * box.channel_pitch)
    for start, width in _widths((box.pixels + LANES - 1) // LANES, vectors, range(1, vectors)):
        for row in loop(0, group.rows if packed else box.outputs, rows):
            sums = [[Variable(0.0) for _ in range(width)] for _ in range(rows)]
            # Rows beyond an unpacked matrix repeat its last one.
            offsets = [r if packed else min_(row + r, box.outputs - 1) * p.weights.row for r in range(rows)]
            own, stride = (first + row * group.tap_count * p.run, rows) if packed else (first, p.weights.column)
            steps = _steps(p, box, group, start * LANES, own, stride)
            for source, factors in _in_runs(steps, sums) if variant.long else steps:
                if packed:
                    prefetch(factors + _WEIGHTS_AHEAD)
                for v in range(0, width * LANES, LINE):
                    prefetch(source + (ahead + v))
                _accumulate(sums, (factors[i] for i in offsets), [load(source + v * LANES) for v in range(width)])
            for r, totals in enumerate(sums):
                target = Pointer(box.sums) + (group.first_row + row + r) * p.scratch.sums_pitch
                for v, total in enumerate(totals):
                    store(target + (start + v) * LANES, total)


def _along_channels(p: GemmArgs, box: Box, group: RowGroup, first: Pointer, variant: MultiplyVariant) -> None:
    rows, pixels, _ = variant.tile
    starts = range(0, rows, LANES)
    for row in loop(0, group.rows, rows):
        for start, width in _widths(box.pixels, pixels, [w for w in (1, 2, 4, 6, 9) if w < pixels]):
            sums = [[Variable(0.0) for _ in starts] for _ in range(width)]
            steps = _steps(p, box, group, start, first + row * group.tap_count * p.run, rows)
            for source, factors in _in_runs(steps, sums) if variant.long else steps:
                for r in range(0, rows, LINE):
                    prefetch(factors + (2 * _WEIGHTS_AHEAD + r))
                _accumulate(sums, (source[i] for i in range(width)), [load(factors + r) for r in starts])
            transposed = stack(width * rows, FLOAT)
            for i, totals in enumerate(sums):
                for r, total in zip(starts, totals):
                    store(transposed + (i * rows + r), total)
            for output in loop(rows):
                target = Pointer(box.sums) + ((group.first_row + row + output) * p.scratch.sums_pitch + start)
                for i in range(width):
                    target[i] = transposed[i * rows + output]
