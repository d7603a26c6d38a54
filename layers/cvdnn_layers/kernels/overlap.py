"""Overlap-add: a deconvolution's output, from every input pixel's product with every tap."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from cvdnn_layers.kernels.boxes import HEADER
from cvdnn_layers.kernels.formulas import Operands, evaluate
from cvdnn_layers.kernels.ir import INT32, Pointer, Value, Variable, ints, least, loop, read, unravel, when
from cvdnn_layers.kernels.strided import Tasks
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import gather, load, row_reader, span, store


class _Axis(NamedTuple):
    size: Any
    out: Any
    kernel: Any
    stride: Any
    taps: Any  # an int64 table: where each phase's entries start, and then (tap, offset) for each entry


def _taps(axis: Any, phase: Any) -> Iterator[tuple[Any, Any]]:
    table = ints(axis.taps)
    for entry in loop(table[phase], table[phase + 1], 2):
        yield table[entry], table[entry + 1]


def _lines(axis: Any, position: Any) -> Iterator[tuple[Any, Any]]:
    """The taps that reach this output position, and the input position that each comes from."""
    for tap, offset in _taps(axis, position % axis.stride):
        source = position // axis.stride + offset
        with when(source.within(axis.size)):
            yield tap, source


def overlap(arguments: Value, operands: Value, task: Value, scratch: Value, expression: Any, kinds: Any) -> None:
    """Arguments: Tasks, the channels, a table that interleaves the phases, three axes, and the epilogue's strides.

    Operands: the products (batch, channel, taps..., pixels...), the output, and then the epilogue's.
    """
    tasks, fields = read(Tasks, arguments), ints(arguments) + len(Tasks._fields)
    channels, order = fields[0], Pointer(fields[1], INT32)
    *axes, strides = ((fields + (2 + i * len(_Axis._fields))).address for i in range(4))
    d, h, w = (read(_Axis, axis) for axis in axes)
    x, y = (Pointer(ints(operands)[i]) for i in range(2))
    others = Operands(ints(operands) + 2, strides, kinds)
    first, stop, left, width = tasks.bounds(task, w.out)
    sums, pixels = Pointer(scratch) + HEADER, d.size * h.size * w.size
    for index in loop(first, stop):
        plane, depth, line = unravel(index, [d.out, h.out])
        rows = others.plane(plane // channels, 0, plane % channels)
        # One vector for each phase makes this many outputs.
        for start in loop(left, left + width, w.stride * LANES):
            for phase in loop(w.stride):
                total = Variable(0.0)
                for tap_w, offset in _taps(w, phase):
                    reader = row_reader(start // w.stride + offset, 1, w.size)
                    for tap_d, z in _lines(d, depth):
                        for tap_h, row in _lines(h, line):
                            tap = ((plane * d.kernel + tap_d) * h.kernel + tap_h) * w.kernel + tap_w
                            total.set(total + reader(x + (tap * pixels + (z * h.size + row) * w.size)))
                store(sums + phase * LANES, total)
            inputs = rows(depth, line, start)
            for i, mask in span(least(left + width - start, w.stride * LANES)):
                value = gather(sums, load(order + i))
                store(y + (index * w.out + start + i), evaluate(expression, [value, *inputs(i, mask)]), mask)
