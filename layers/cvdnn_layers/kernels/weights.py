"""Packing one block of weights within a task, for a layer whose packed weights would be too large to keep."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cvdnn_layers.kernels.boxes import Box, Problem
from cvdnn_layers.kernels.ir import Pointer, Value, ints, least, loop, read
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import interleave, lanes, load, prefetch, splat, store
from cvdnn_layers.kernels.winograd import weighted

Filter = Sequence[Sequence[float]]  # for each of an axis's packed weights, a factor for every tap
_CHANNELS_AHEAD = 8


def pack(
    problem: Value, box: Value, weights: Value, target: Value, rows: int, filters: Sequence[Filter], transposed: bool
) -> None:
    """The block is one tile of `rows` outputs. A vector holds one tap of some, and of as many channels as fill it."""
    p, b, kernel = read(Problem, problem), read(Box, box), [len(own[0]) for own in filters]
    taps, width, abreast = math.prod(kernel), min(rows, LANES), max(LANES // rows, 1)
    for channel in loop(0, p.channels, abreast):
        # Lanes beyond the last channel are not stored. Those beyond the last output repeat it.
        columns = [Pointer(weights) + least(channel + i, p.channels - 1) * p.w_column for i in range(abreast)]
        inside = lanes() < splat((p.channels - channel) * width) if abreast > 1 else None
        for output in loop(0, rows, width):
            offsets = [least(output + i, b.outputs - 1) * p.w_row for i in range(width)]
            values = _turned([column + offset for column in columns for offset in offsets], taps)
            for column in columns:
                for i in range(0, width, max(16 // taps, 1) if transposed else 1):
                    for j in range(0, taps, 16):
                        prefetch(column + ((output + i) * p.w_row + _CHANNELS_AHEAD * p.w_column + j))
            first = Pointer(target) + (channel * rows + output)
            for entry, value in enumerate(_transformed(np.array(values, object).reshape(kernel), filters)):
                store(first + ints(p.weight_places)[entry], value, inside)


def _turned(kernels: Sequence[Pointer], taps: int) -> list[Any]:
    """A vector for each tap, with a kernel in each lane."""
    found = []
    for first in range(0, taps, LANES):
        mask = lanes() < splat(taps - first) if taps - first < LANES else None
        found += interleave([load(kernel + first, mask) for kernel in kernels])
    return found[:taps]


def _transformed(kernel: Any, filters: Sequence[Filter]) -> Iterator[Any]:
    """In C order, and one at a time, so that few are in registers at once."""
    if not filters:
        yield kernel
        return
    for factors in filters[0]:
        yield from _transformed(weighted(factors, kernel), filters[1:])
