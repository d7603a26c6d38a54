"""Which tensors share memory, and where each lies in the arena."""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from cvdnn_layers.base import Layer, TensorSpec
from cvdnn_layers.lowering import ARENA, Buffer

ALIGNMENT = 64


def slice_offsets(layer: Layer, inputs: Sequence[Any], output: TensorSpec) -> list[int] | None:
    """Where each input starts, if the output is no more than the inputs' bytes end to end."""
    if layer.type != "Concat" or math.prod(output.shape[: layer.params.get("axis", 1)]) != 1:
        return None
    return [0, *accumulate(spec.nbytes for spec in inputs[:-1])]


def is_movable(buffer: Buffer) -> bool:
    """Whether its producer can be told to write somewhere else."""
    return buffer.slot == ARENA and buffer.parent is None


def place(buffers: Sequence[Buffer]) -> int:
    """Give every buffer its offset, so that two overlap only if their lives do not. Returns the arena's size.

    A buffer with a parent is a slice of it, and comes before it in `buffers`.
    """
    slices = [buffer for buffer in buffers if buffer.parent]
    for buffer in slices:
        assert buffer.parent
        buffer.parent.first, buffer.parent.last = (
            min(buffer.parent.first, buffer.first),
            max(buffer.parent.last, buffer.last),
        )
    live: list[tuple[int, int, int]] = []  # start, end, last use
    total = 0
    for buffer in sorted(filter(is_movable, buffers), key=lambda buffer: buffer.first):
        now, size, offset = buffer.first, -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT, 0
        live = [entry for entry in live if entry[2] >= now]
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        if size:
            buffer.offset = offset
            insort(live, (offset, offset + size, buffer.last))
            total = max(total, offset + size)
    for buffer in reversed(slices):
        assert buffer.parent
        buffer.slot, buffer.offset = buffer.parent.slot, buffer.parent.offset + buffer.offset
    return total
