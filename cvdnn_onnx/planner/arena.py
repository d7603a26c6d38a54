"""Which tensors share memory, and where each lies in the arena."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeGuard

from cvdnn_layers.base import Layer, TensorSpec
from cvdnn_layers.lowering import ARENA, Buffer
from cvdnn_layers.ops.movement import Slice, Split
from cvdnn_layers.ops.operands import values

ALIGNMENT = 64


@dataclass(eq=False, slots=True)
class Block(Buffer):
    """A buffer that a call makes. `size` and `start` index a plan's list of sizes, and time is counted in calls."""

    size: int = 0
    first: int = 0
    last: int = 0
    parent: Block | None = None  # what it is a slice of
    start: int = 0  # within that


def piece_offsets(layer: Layer, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> list[int] | None:
    """Where each output starts, if it is a run of the input's bytes, and enough of them to keep the rest alive for."""
    if not isinstance(layer, Split | Slice):
        return None
    x = inputs[0]
    if not x.size or 4 * sum([y.size for y in outputs]) < x.size:
        return None
    if isinstance(layer, Split):
        return end_to_end(x, layer.axis, outputs)
    kept = layer.ranges(x.shape, *values(inputs[1:]))
    axis = next((i for i, size in enumerate(x.shape) if size > 1), 0)
    if any([step != 1 for *_, step in kept]) or outputs[0].shape[axis + 1 :] != x.shape[axis + 1 :]:
        return None
    first, _, _ = kept[axis]
    return [first * math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize]


def end_to_end(whole: TensorSpec, axis: int, parts: Sequence[TensorSpec]) -> list[int] | None:
    """Where each part starts, if the whole is no more than the parts' bytes end to end."""
    return [0, *accumulate(spec.nbytes for spec in parts[:-1])] if math.prod(whole.shape[:axis]) == 1 else None


def is_movable(buffer: Buffer) -> TypeGuard[Block]:
    """Whether its producer can be told to write somewhere else."""
    return isinstance(buffer, Block) and buffer.slot == ARENA and buffer.parent is None


class _Placed(NamedTuple):
    start: int
    end: int
    block: Block


class ArenaOrder:
    """Which blocks lie above which, so that two overlap only if their lives do not.

    The order is found for one set of sizes, and holds for any. `slices` lists each before its parent; they take
    its slot, and it takes their lives.
    """

    def __init__(self, blocks: Sequence[Block], slices: Sequence[Block], sizes: Sequence[int]) -> None:
        pieces = [(piece, piece.parent) for piece in slices if piece.parent]
        for piece, parent in pieces:
            parent.first = min(parent.first, piece.first)
            parent.last = max(parent.last, piece.last)
        for piece, parent in reversed(pieces):
            piece.slot = parent.slot
        self._slices = [(piece.index, parent.index, piece.start) for piece, parent in reversed(pieces)]
        self._top = len(blocks)
        live: list[_Placed] = []  # from the bottom up
        pairs = []  # the lower block's start, that block, and the index of one above it
        for block in sorted(filter(is_movable, blocks), key=lambda block: block.first):
            size = max(sizes[block.size], 1)
            live = [placed for placed in live if placed.block.last >= block.first]
            offset = 0
            below = 0  # how many live blocks lie below the first gap that is large enough
            while below < len(live) and live[below].start - offset < size:
                offset = live[below].end
                below += 1
            # Neighbours are enough: all that live together are linked through them.
            if below:
                pairs.append((live[below - 1].start, live[below - 1].block, block.index))
            pairs.append((offset, block, live[below].block.index if below < len(live) else self._top))
            live.insert(below, _Placed(offset, offset + -(-size // ALIGNMENT) * ALIGNMENT, block))
        pairs.sort(key=lambda pair: pair[0])
        self._pairs = [(lower.index, lower.size, upper) for _, lower, upper in pairs]

    def offsets(self, sizes: Sequence[int]) -> list[int]:
        """For each block, and last the arena's size."""
        offsets = [0] * (self._top + 1)
        aligned = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
        for lower, size, upper in self._pairs:
            if (end := offsets[lower] + aligned[size]) > offsets[upper]:
                offsets[upper] = end
        for piece, parent, start in self._slices:
            offsets[piece] = offsets[parent] + sizes[start]
        return offsets
