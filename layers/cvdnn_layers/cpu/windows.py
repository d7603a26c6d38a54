"""Lowerings that work on each channel alone: depthwise convolution, pooling, Resize and Pad."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.cpu.launch import (
    LONGEST_AXIS,
    Launch,
    Work,
    address,
    ceil_div,
    cut_rows,
    flat,
    float_bits,
    indices_of,
    kinds_of,
    map_strides,
    padded,
)
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.kernels.resampling import Tables, resample
from cvdnn_layers.kernels.sliding import slide
from cvdnn_layers.kernels.target import LANES, REGISTERS
from cvdnn_layers.kernels.vectors import MOST_SHUFFLED_STEP
from cvdnn_layers.lowering import Lowering, Step

TALLEST_WINDOW = 32  # its rows are unrolled
MOST_BLENDED = 16  # taps of a Resize along W, or along D and H together


def in_range(axes: Sequence[Axis]) -> bool:
    return all(
        [(axis.size + axis.out + LANES) * axis.stride + axis.span + abs(axis.begin) < LONGEST_AXIS for axis in axes]
    )


def pooling(work: Work) -> Lowering | None:
    axes = work.head.axes(work.inputs[0].shape)
    if not in_range(axes) or max([axis.kernel for axis in axes]) > 4 * max([axis.size for axis in axes]):
        return None
    if work.head.type == "MaxPool":
        return slide_window(work, "max", axes)
    counts = padded(work.head.divisors(axes), 3, np.ones(1))
    return slide_window(work, "average", axes, [(1 / count).astype(np.float32) for count in counts])


def slide_window(
    work: Work, operation: str, axes: Sequence[Axis], shares: Sequence[Array] = (), fill: float = 0.0
) -> Lowering | None:
    (d, h, w), epilogue = padded(axes, 3, UNIT_AXIS), work.epilogue
    if h.kernel > TALLEST_WINDOW:
        return None
    batch, channels = work.output.shape[:2]
    rows = next((rows for rows in (1, 2, 4) if rows >= h.out), REGISTERS // 4)
    bands, strides = ceil_div(h.out, rows), map_strides(epilogue)
    *tasks, count, cycles = cut_rows(
        batch * channels * d.out * bands, w.out, rows * (d.kernel * h.kernel * w.kernel / 2 + 6)
    )
    tables = [address(share) for share in shares] or (0, 0, 0)
    arguments = (
        *tasks,
        *d,
        *h,
        *w,
        channels,
        channels // work.inputs[0].shape[1],
        bands,
        float_bits(fill),
        *tables,
        *flat(strides),
    )
    stride_w = w.stride * (w.stride <= MOST_SHUFFLED_STEP)
    variant = operation, rows, (h.kernel, h.stride, h.dilation), stride_w, epilogue.expression, kinds_of(strides)
    launch = Launch.of(slide, variant, arguments, count, cycles, 0, shares)
    operands = 0, int(operation == "weigh"), work.result, *indices_of(epilogue)
    return Lowering("depthwise" if operation == "weigh" else "sliding window", [Step(launch, operands)])


def resize(work: Work) -> Lowering | None:
    return None if work.head.extrapolates else _resample(work, work.head.taps(*work.inputs))


def pad(work: Work) -> Lowering | None:
    layer, x, fill = work.head, work.inputs[0], float(work.head.fill(*work.inputs))
    if layer.mode != "constant":
        taps = [source if source is None else (source[:, None], None) for source in layer.sources(*work.inputs)]
        return _resample(work, taps)
    widths = padded(layer.widths(*work.inputs), 5, (0, 0))
    before, after = (TensorSpec(tuple(padded(spec.shape, 5, 1)), spec.dtype) for spec in (x, work.output))
    axes = [Axis(size, out, 1, 1, 1, *width) for size, out, width in zip(before.shape, after.shape, widths)]
    if x.rank > 5 or any(flat(widths[:2])) or not in_range(axes):
        return None
    return slide_window(work._replace(inputs=[before], output=after), "pad", axes[2:], (), fill)


def _resample(work: Work, taps: Sequence[Any]) -> Lowering | None:
    """`taps` holds, for each axis that changes, its sources [out, tap] and their weights."""
    x, shape, epilogue = work.inputs[0].shape, work.output.shape, work.epilogue
    if len(x) > 5 or any(taps[:-3]) or max(x[-1], shape[-1]) >= LONGEST_AXIS:
        return None
    (batch, channels, out_d, out_h, out_w), sizes = padded(shape, 5, 1), padded(x, 5, 1)[2:]
    d, h, w = (own or (np.arange(size)[:, None], None) for own, size in zip(padded(taps, 5, None)[2:], sizes))
    down, across = d[0].shape[1] * h[0].shape[1], w[0].shape[1]
    if max(down, across) > MOST_BLENDED:
        return None
    lines = ((d[0][:, None, :, None] * sizes[1] + h[0][None, :, None, :]) * sizes[2]).astype(np.int64, order="C")
    # Lanes beyond the row's end repeat its last column.
    vectors = ceil_div(out_w, LANES)
    columns = np.minimum(np.arange(vectors * LANES), out_w - 1).reshape(vectors, LANES)
    sources = w[0][columns].mT.astype(np.int32, order="C")
    windows = sources.min((1, 2)).astype(np.int64)
    windowed = bool((sources.max((1, 2)) - windows < LANES).all())
    line_weights, weights = lines, sources  # unread where there is a single tap
    if down > 1:
        by_d, by_h = (np.ones(own[0].shape) if own[1] is None else own[1] for own in (d, h))
        line_weights = (by_d[:, None, :, None] * by_h[None, :, None, :]).astype(np.float32, order="C")
    if across > 1:
        weights = taps[-1][1][columns].mT.astype(np.float32, order="C")
    arrays = lines, line_weights, sources, weights, windows
    tables = Tables(channels, out_d, out_h, out_w, math.prod(sizes), sizes[2], *map(address, arrays))
    *tasks, count, cycles = cut_rows(
        batch * channels * out_d * out_h, out_w, (down + across + 2) * (1 if windowed else LANES)
    )
    strides = map_strides(epilogue.viewed(lambda own: tuple(padded(own, 5, 1))))
    variant = (down, across), windowed, epilogue.expression, kinds_of(strides)
    launch = Launch.of(resample, variant, (*tasks, *tables, *flat(strides)), count, cycles, 0, arrays)
    return Lowering("resample", [Step(launch, (0, work.result, *indices_of(epilogue)))])
