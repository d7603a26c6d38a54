"""Pooling with a plane in each lane, for maps whose rows would not fill a vector, and for windows that overlap much.

A task turns a vector's worth of planes in scratch, pools along W and then along H, and turns the result back. A window
of 13x13 so costs 26 taps and not 169, and no tap needs a mask or a shuffle.
"""

import math
from typing import NamedTuple

from cvdnn_layers.cpu.launch import Scratch, Tensors, ceil_div, launch
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, step
from cvdnn_layers.geometry import Axis
from cvdnn_layers.jit.ir import VECTOR, Int, Pointer, Value, Variable, loop, max_, min_
from cvdnn_layers.jit.math import maximum
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import interleave, load, load_columns, splat, store, store_rows
from cvdnn_layers.symbolic import max_of, min_of

MAX_PIXELS = 1 << 13  # of a plane, so that a task's scratch stays in the L2 cache
_ABREAST = 4  # lines that are pooled together, to hide the latency of each tap


class PlanesArgs(NamedTuple):
    h: Axis
    w: Axis
    planes: int
    pads_count: int  # 1 if an average counts them
    halfway: int  # where in scratch the result along W lies


class _Pitches(NamedTuple):
    """In vectors."""

    position: Int  # along the pooled axis
    line: Int


def _pool_lines(
    p: PlanesArgs, averages: bool, axis: Axis, lines: Int, x: Pointer, x_by: _Pitches, y: Pointer, y_by: _Pitches
) -> None:
    for output in loop(axis.out):
        start = output * axis.stride - axis.begin
        first, stop = max_(start, 0), min_(start + axis.kernel, axis.size)
        taps = min_(start + axis.kernel, axis.size + axis.end * p.pads_count) - first + (first - start) * p.pads_count
        share = 1.0 / splat(taps).cast("sitofp", VECTOR)
        for top in loop(0, lines, _ABREAST):
            abreast = [min_(top + i, lines - 1) for i in range(_ABREAST)]
            totals = [Variable(0.0 if averages else -math.inf) for _ in abreast]
            for position in loop(first, stop):
                for line, total in zip(abreast, totals):
                    value = load(x + (position * x_by.position + line * x_by.line) * LANES)
                    total.set(total + value if averages else maximum(total, value))
            for line, total in zip(abreast, totals):
                store(y + (output * y_by.position + line * y_by.line) * LANES, total * share if averages else total)


def pool_planes(p: PlanesArgs, tensors: Tensors, task: Value, scratch: Scratch, variant: bool) -> None:
    """The variant is whether it averages."""
    h, w = p.h, p.w
    pixels = h.size * w.size
    outputs = h.out * w.out
    planes = min_(p.planes - task * LANES, LANES)
    x = Pointer(tensors.x) + task * LANES * pixels
    y = Pointer(tensors.y) + task * LANES * outputs
    turned = scratch.floats
    halfway = scratch.floats + p.halfway
    for pixel in loop(0, pixels, LANES):
        for i, vector in enumerate(load_columns(x + pixel, pixels, planes, pixels - pixel)):
            store(turned + (pixel + i) * LANES, vector)
    _pool_lines(p, variant, w, h.size, turned, _Pitches(1, w.size), halfway, _Pitches(1, w.out))
    _pool_lines(p, variant, h, w.out, halfway, _Pitches(w.out, 1), turned, _Pitches(w.out, 1))
    for pixel in loop(0, outputs, LANES):
        square = interleave([load(turned + (pixel + i) * LANES) for i in range(LANES)])
        store_rows(y + pixel, outputs, square, planes, outputs - pixel)


def pooling_planes(x: Tensor, y: Tensor, h: Axis, w: Axis, averages: bool, pads_count: int) -> NamedStep:
    """For float32, without dilation."""
    pixels = h.size * w.size
    outputs = h.out * w.out
    planes = x.size // pixels
    halfway = (max_of(pixels, outputs) + LANES) * LANES
    taps = w.out * (h.size * (min_of(w.kernel, w.size) + 2) + h.out * (min_of(h.kernel, h.size) + 2))
    tasks = ceil_div(planes, LANES)
    cycles = tasks * (4 * (pixels + outputs) + taps + 20 * (h.out + w.out))
    arguments = PlanesArgs(h, w, planes, pads_count, halfway)
    kernel = launch(pool_planes, averages, arguments, tasks, cycles, halfway + h.size * w.out * LANES)
    return step(kernel, Tensors(x, y))
