"""A window that slides over each channel alone: depthwise convolution, pooling and padding, straight from the input."""

from __future__ import annotations

from collections import namedtuple
from typing import Any

from cvdnn_layers.kernels.formulas import Operands, evaluate, maximum
from cvdnn_layers.kernels.ir import (
    FLOAT,
    VECTOR,
    Pointer,
    Value,
    Variable,
    ints,
    least,
    loop,
    read,
    stack,
    unravel,
    when,
)
from cvdnn_layers.kernels.strided import Tasks
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import lanes, load, prefetch, row_reader, splat, store

# Each axis has geometry.Axis's fields. `shares` holds, per axis, the address of 1 / count for each output.
# `fill` is the bits of the float that "pad" puts outside the input.
Window: Any = namedtuple(  # type: ignore[misc]
    "Window",
    [f"{name}_{axis}" for axis in "dhw" for name in ("size", "out", "kernel", "stride", "dilation", "begin", "end")]
    + ["channels", "multiplier", "bands", "fill", "shares_d", "shares_h", "shares_w"],
)


def slide(
    arguments: Value, operands: Value, task: Value, _: Value,
    operation: str, rows: int, along_h: tuple[int, int, int], stride_w: int, expression: Any, kinds: Any,
) -> None:  # fmt: skip
    """Operands: the input, the weights (the input again for a pooling), the output, and then the epilogue's.

    A band of `rows` output rows shares its loads. `stride_w` is 0 if it is too long to shuffle.
    """
    tasks, start = read(Tasks, arguments), arguments + 8 * len(Tasks._fields)
    p, (x, weights, y) = read(Window, start), (Pointer(ints(operands)[i]) for i in range(3))
    others = Operands(ints(operands) + 3, start + 8 * len(Window._fields), kinds)
    kernel_h, stride_h, dilation_h = along_h
    identity = {"max": -float("inf"), "pad": splat(p.fill).bits_as(VECTOR)}.get(operation, 0.0)
    uses: dict[int, list[tuple[int, int]]] = {}  # for each input row, its output rows and taps
    for row in range(rows):
        for tap in range(kernel_h):
            uses.setdefault(row * stride_h + tap * dilation_h, []).append((row, tap))
    next_band = sorted({line + rows * stride_h for line in uses} - uses.keys())

    def gathered(total: Any, values: Any, factor: Any) -> Any:
        if operation == "pad":
            return values
        return maximum(total, values) if operation == "max" else total + values * factor

    first, stop, left, width = tasks.bounds(task, p.out_w)
    for index in loop(first, stop):
        plane, depth, band = unravel(index, [p.out_d, p.bands])
        n, channel = unravel(plane, [p.channels])
        rows_of = others.plane(n, 0, channel)
        top = band * (rows * stride_h) - p.begin_h
        for column in loop(left, left + width, LANES):
            totals = [Variable(identity) for _ in range(rows)]
            for tap_d in loop(p.kernel_d):
                z = depth * p.stride_d + tap_d * p.dilation_d - p.begin_d
                corner = x + ((plane // p.multiplier * p.size_d + z) * p.size_h + top) * p.size_w
                taps = weights + (channel * p.kernel_d + tap_d) * kernel_h * p.kernel_w
                with when(z.within(p.size_d)):
                    for line in next_band:
                        for i in range(0, LANES * stride_w, 16):
                            prefetch(corner + (line * p.size_w + column * stride_w + i))
                    for tap_w in loop(p.kernel_w):
                        position = column * p.stride_w + tap_w * p.dilation_w - p.begin_w
                        reader = row_reader(position, stride_w or p.stride_w, p.size_w, identity)
                        factors = [
                            splat(taps[i * p.kernel_w + tap_w]) if operation == "weigh" else 1.0
                            for i in range(kernel_h)
                        ]
                        for line, users in sorted(uses.items()):
                            with when((top + line).within(p.size_h)):
                                values = reader(corner + line * p.size_w)
                                for row, tap in users:
                                    totals[row].set(gathered(totals[row], values, factors[tap]))

            # Through the stack, so that the epilogue is compiled once rather than once for each row.
            results = stack(rows * LANES, FLOAT)
            for row, total in enumerate(totals):
                store(results + row * LANES, total)
            mask = lanes() < splat(left + width - column)
            for row in loop(least(rows, p.out_h - band * rows)):
                line, value = band * rows + row, load(results + row * LANES)
                if operation == "average":
                    share = Pointer(p.shares_d)[depth] * Pointer(p.shares_h)[line]
                    value = value * splat(share) * load(Pointer(p.shares_w) + column, mask)
                inputs = rows_of(depth, line, column)(0, mask)
                target = y + (((plane * p.out_d + depth) * p.out_h + line) * p.out_w + column)
                prefetch(target + rows * p.out_w, write=True)
                store(target, evaluate(expression, [value, *inputs]), mask)
