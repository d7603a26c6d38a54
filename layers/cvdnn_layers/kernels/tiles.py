"""The register tile: the one micro-kernel under Convolution, Deconvolution and MatMul."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from cvdnn_layers.kernels.boxes import Box, Job, Problem, Tap
from cvdnn_layers.kernels.ir import FLOAT, Pointer, Value, Variable, dot, least, loop, read, select, stack, when
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import load, prefetch, splat, store

_WEIGHTS_AHEAD = 512  # floats
_RUN = 1024  # terms


def _jobs(p: Any, weights: Value) -> Iterator[tuple[Job, Pointer]]:
    """Each job, and where its packed weights start."""
    following = Variable(weights)
    for index in loop(p.job_count):
        job, first = read(Job, p.jobs + index * (8 * len(Job._fields))), Pointer(Value(following.raw))
        following.set((first + job.rows * job.tap_count * p.run).address)
        yield job, first


def _steps(p: Any, b: Any, job: Job, pixel: Any, first: Pointer, stride: Any) -> Iterator[tuple[Pointer, Pointer]]:
    """The staged input and the weights, for each of a job's taps and each channel."""
    for t in loop(job.tap_count):
        weights = Variable((first + t * p.run * stride).address)
        tap = read(Tap, p.taps + (job.first_tap + t) * (8 * len(Tap._fields)))
        source = Pointer(b.staged) + (pixel + dot(tap, (p.plane_pitch, p.pitch_d, p.pitch_h, 1)))
        for channel in loop(p.channels):
            yield source + channel * b.channel_pitch, Pointer(weights)
            weights.set(weights + 4 * stride)


def _in_runs(steps: Iterator[Any], sums: Sequence[Sequence[Variable]]) -> Iterator[Any]:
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


def _widths(count: Any, widest: int, narrower: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """Where tiles start, and how wide they are. Each width emits the body once."""
    whole = count // widest * widest
    for start in loop(0, whole + select(count - whole > max(narrower, default=0), 1, 0), widest):
        yield start, widest
    for below, width in pairwise([0, *narrower]):
        with when((count - whole > below) & (count - whole <= width)):
            yield whole, width


def _accumulate(sums: Sequence[Sequence[Variable]], scalars: Iterable[Any], vectors: Sequence[Any]) -> None:
    for totals, scalar in zip(sums, scalars):
        factor = splat(scalar)
        for total, vector in zip(totals, vectors):
            total.set(total + factor * vector)


def multiply(
    problem: Value, box: Value, weights: Value, _: Value, rows: int, vectors: int, packed: bool, long: bool
) -> None:
    """sums[row, pixel] = the sum over taps and channels of weight[row, tap, channel] * staged[tap, channel, pixel].

    Packed weights come in the order in which they are used. Others are a strided matrix, and have one tap.
    """
    p, b = read(Problem, problem), read(Box, box)
    # In place, the next tile is what is far away. Staged, it is only the next few channels.
    ahead = select(p.in_place != 0, vectors * LANES, 8 * b.channel_pitch)
    for job, first in _jobs(p, weights):
        for start, width in _widths((b.pixels + LANES - 1) // LANES, vectors, range(1, vectors)):
            for row in loop(0, job.rows if packed else b.outputs, rows):
                sums = [[Variable(0.0) for _ in range(width)] for _ in range(rows)]
                # Rows beyond an unpacked matrix repeat its last one.
                offsets = [r if packed else least(row + r, b.outputs - 1) * p.w_row for r in range(rows)]
                own, stride = (first + row * job.tap_count * p.run, rows) if packed else (first, p.w_column)
                steps = _steps(p, b, job, start * LANES, own, stride)
                for source, factors in _in_runs(steps, sums) if long else steps:
                    if packed:
                        prefetch(factors + _WEIGHTS_AHEAD)
                    for v in range(0, width * LANES, 16):
                        prefetch(source + (ahead + v))
                    _accumulate(sums, (factors[i] for i in offsets), [load(source + v * LANES) for v in range(width)])
                for r, totals in enumerate(sums):
                    for v, total in enumerate(totals):
                        store(Pointer(b.sums) + ((job.first_row + row + r) * p.sums_pitch + (start + v) * LANES), total)


def multiply_upright(problem: Value, box: Value, weights: Value, _: Value, rows: int, pixels: int, long: bool) -> None:
    """The same with rows along the vectors, for a map that has too few pixels to fill them."""
    p, b, starts = read(Problem, problem), read(Box, box), range(0, rows, LANES)
    for job, first in _jobs(p, weights):
        for row in loop(0, job.rows, rows):
            for start, width in _widths(b.pixels, pixels, [w for w in (1, 2, 4, 6, 9) if w < pixels]):
                sums = [[Variable(0.0) for _ in starts] for _ in range(width)]
                steps = _steps(p, b, job, start, first + row * job.tap_count * p.run, rows)
                for source, factors in _in_runs(steps, sums) if long else steps:
                    for r in range(0, rows, 16):
                        prefetch(factors + (2 * _WEIGHTS_AHEAD + r))
                    _accumulate(sums, (source[i] for i in range(width)), [load(factors + r) for r in starts])
                turned = stack(width * rows, FLOAT)
                for i, totals in enumerate(sums):
                    for r, total in zip(starts, totals):
                        store(turned + (i * rows + r), total)
                for r in loop(rows):
                    target = Pointer(b.sums) + ((job.first_row + row + r) * p.sums_pitch + start)
                    for i in range(width):
                        target[i] = turned[i * rows + r]
