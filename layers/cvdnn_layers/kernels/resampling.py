"""Outputs picked or blended from the input by tables: Resize and Pad."""

from __future__ import annotations

from typing import Any, NamedTuple

from cvdnn_layers.kernels.formulas import Operands, evaluate
from cvdnn_layers.kernels.ir import INT32, Pointer, Value, dot, ints, loop, read, unravel
from cvdnn_layers.kernels.strided import Tasks
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import gather, lanes, load, permute, splat, store


class Tables(NamedTuple):
    """The output is (batch, channels, lines, width)."""

    channels: Any
    out_d: Any
    out_h: Any
    out_w: Any
    plane_size: Any  # of the input
    size_w: Any
    line_sources: Any  # int64 [line, tap]: where in its plane an input row starts
    line_weights: Any
    sources: Any  # int32 [vector, tap, lane]
    weights: Any
    windows: Any  # int64 [vector]: the least of its sources


def resample(
    arguments: Value, operands: Value, task: Value, _: Value,
    taps: tuple[int, int], windowed: bool, expression: Any, kinds: Any,
) -> None:  # fmt: skip
    """Operands: the input, the output, and then the epilogue's.

    `windowed` says that each vector's sources lie within one vector's length, so a shuffle can replace a gather.
    """
    tasks, start = read(Tasks, arguments), arguments + 8 * len(Tasks._fields)
    p, (x, y) = read(Tables, start), (Pointer(ints(operands)[i]) for i in range(2))
    others = Operands(ints(operands) + 2, start + 8 * len(Tables._fields), kinds)
    (down, across), (first, stop, left, width) = taps, tasks.bounds(task, p.out_w)
    for index in loop(first, stop):
        plane, line = unravel(index, [p.out_d * p.out_h])
        n, channel = unravel(plane, [p.channels])
        offsets = [ints(p.line_sources)[line * down + i] for i in range(down)]
        rows = [x + (plane * p.plane_size + offset) for offset in offsets]
        size = splat(p.size_w)
        factors = [splat(Pointer(p.line_weights)[line * down + i]) for i in range(down)] if down > 1 else [1.0]
        inputs = others.plane(n, 0, channel)(*unravel(line, [p.out_h]), 0)
        for column in loop(left, left + width, LANES):
            entries = [column * across + i * LANES for i in range(across)]
            sources = [load(Pointer(p.sources, INT32) + entry) for entry in entries]
            if windowed:
                window = ints(p.windows)[column // LANES]
                blend = dot([load(row + window, lanes(window) < size) for row in rows], factors)
                picked = [permute(blend, (source - splat(window)) & (LANES - 1)) for source in sources]
            else:
                picked = [dot([gather(row, source) for row in rows], factors) for source in sources]
            weights = [load(Pointer(p.weights) + entry) for entry in entries] if across > 1 else [1.0]
            value = dot(picked, weights)
            mask = lanes() < splat(left + width - column)
            store(y + (index * p.out_w + column), evaluate(expression, [value, *inputs(column, mask)]), mask)
