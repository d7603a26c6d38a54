"""The register tile: the one micro-kernel under Convolution, Deconvolution and MatMul."""

from __future__ import annotations

from typing import Any

from cvdnn_layers.kernels.boxes import Box, Job, Problem, Tap
from cvdnn_layers.kernels.ir import Pointer, Value, Variable, dot, least, loop, read, when
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import load, prefetch, splat, store

_WEIGHTS_AHEAD = 512  # floats


def multiply(problem: Value, box: Value, weights: Value, _: Value, rows: int, vectors: int, packed: bool) -> None:
    """sums[row, pixel] = the sum over taps and channels of weight[row, tap, channel] * staged[tap, channel, pixel].

    Packed weights come in the order in which they are used. Others are a strided matrix, and have one tap.
    """
    p, b = read(Problem, problem), read(Box, box)
    next_weights = Variable(weights)
    for index in loop(p.job_count):
        job = read(Job, p.jobs + index * (8 * len(Job._fields)))
        first, depth = Pointer(Value(next_weights.raw)), job.tap_count * p.channels
        next_weights.set((first + job.rows * depth).address)

        def tiles(pixel: Any, width: int, job: Job = job, first: Pointer = first, depth: Any = depth) -> None:
            for row in loop(0, job.rows if packed else b.outputs, rows):
                sums = [[Variable(0.0) for _ in range(width)] for _ in range(rows)]
                # Rows beyond the matrix repeat its last one.
                offsets = [r if packed else least(row + r, b.outputs - 1) * p.w_row for r in range(rows)]
                weight = Variable((first + row * depth if packed else first).address)
                for t in loop(job.tap_count):
                    tap = read(Tap, p.taps + (job.first_tap + t) * (8 * len(Tap._fields)))
                    source = Pointer(b.staged) + (pixel + dot(tap, (p.plane_pitch, p.pitch_d, p.pitch_h, 1)))
                    for channel in loop(p.channels):
                        pixels = [load(source + (channel * b.channel_pitch + v * LANES)) for v in range(width)]
                        if packed:
                            prefetch(Pointer(weight) + _WEIGHTS_AHEAD)
                        for offset, totals in zip(offsets, sums):
                            factor = splat(Pointer(weight)[offset])
                            for total, values in zip(totals, pixels):
                                total.set(total + factor * values)
                        weight.set(weight + 4 * (rows if packed else p.w_column))
                for r, totals in enumerate(sums):
                    for v, total in enumerate(totals):
                        store(Pointer(b.sums) + ((job.first_row + row + r) * p.sums_pitch + pixel + v * LANES), total)

        count = (b.pixels + LANES - 1) // LANES
        whole = count // vectors * vectors
        for start in loop(0, whole, vectors):
            tiles(start * LANES, vectors)
        for width in range(1, vectors):
            with when(count - whole == width):
                tiles(whole * LANES, width)
