"""An elementwise pass whose rows are at most half a vector long, as those of boxes and of RGB pixels are.

A vector holds several whole rows: five of 3 elements in 16 lanes. So the lanes meet every operand in a fixed pattern.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from cvdnn_layers.cpu.epilogue import Operand, PassArgs, computing
from cvdnn_layers.cpu.exact import ExactFormula
from cvdnn_layers.cpu.launch import Scratch, Tensors
from cvdnn_layers.expression import Expression
from cvdnn_layers.jit.ir import INDICES, Pointer, Value, dot, loop, min_, select, unravel
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import first_lanes, gather, lanes, load, pick, scatter, splat, store


class Spread(IntEnum):
    """How an operand's rows lie."""

    PACKED = auto()  # end to end
    REPEATED = auto()  # all are the same
    ONE_EACH = auto()  # each is one value, and those are neighbours
    APART = auto()  # with gaps between them. A masked access serves each.
    SCATTERED = auto()

    @classmethod
    def of(cls, strides: Sequence[int], width: int, element_bytes: int) -> "Spread":
        down, along = strides[-2:]
        if down == 0:
            return cls.REPEATED
        if along == 1 and down == width:
            return cls.PACKED
        if along == 0 and down == 1:
            return cls.ONE_EACH
        return cls.APART if along == 1 and TARGET.masks_runs(element_bytes) else cls.SCATTERED

    def cycles(self, width: int) -> int:
        """For a vector."""
        return {Spread.APART: 2 * LANES // width, Spread.SCATTERED: 2 * LANES}.get(self, 1)


class ShortRowsVariant(NamedTuple):
    formula: Expression | ExactFormula
    width: int
    operands: tuple[tuple[Operand, Spread], ...]  # the output last


class _Rows:
    """One operand's rows in one plane."""

    def __init__(self, corner: Pointer, spread: Spread, strides: Sequence[int], width: int) -> None:
        self._corner = corner
        self._spread = spread
        self._width = width
        self._down, along = strides[-2:]
        self._row_of_lane = [lane // width for lane in range(LANES)]
        self._rows = Value(INDICES(self._row_of_lane))
        self._offsets = self._rows * splat(self._down) + (lanes() - self._rows * width) * splat(along)
        self._repeated = gather(corner, self._offsets) if spread == Spread.REPEATED else None

    def _each(self, top: Value, mask: Value) -> list[tuple[Pointer, Value]]:
        """For each row, where a vector must start for its lanes to meet that row, and those lanes."""
        rows = range(LANES // self._width)
        return [(self._corner + ((top + i) * self._down - i * self._width), mask & (self._rows == i)) for i in rows]

    def load(self, top: Value, count: Value, mask: Value) -> Value:
        start = self._corner + top * self._down
        if self._repeated is not None:
            return self._repeated
        if self._spread == Spread.PACKED:
            return load(start, mask)
        if self._spread == Spread.ONE_EACH:
            return pick([load(start, first_lanes(count))], self._row_of_lane)
        if self._spread == Spread.SCATTERED:
            return gather(start, self._offsets, mask)
        first, *others = self._each(top, mask)
        value = load(*first)
        for pointer, row_lanes in others:
            value = select(row_lanes, load(pointer, row_lanes), value)
        return value

    def store(self, top: Value, value: Value, mask: Value) -> None:
        start = self._corner + top * self._down
        if self._spread == Spread.PACKED:
            store(start, value, mask)
        elif self._spread == Spread.APART:
            for pointer, row_lanes in self._each(top, mask):
                store(pointer, value, row_lanes)
        else:
            scatter(start, self._offsets, value, mask)


def short_rows(p: PassArgs, tensors: Tensors, task: Value, scratch: Scratch, variant: ShortRowsVariant) -> None:
    """Its tasks are over (planes, rows)."""
    compute = computing(variant.formula, scratch)
    together = LANES // variant.width
    places = [(tensors.epilogue[i], p.x_offset, p.strides[i]) for i in range(len(variant.operands) - 1)]
    places.append((tensors.y, p.y_offset, p.y_strides))
    first, stop, first_row, rows = p.tasks.bounds(task)
    for plane in loop(first, stop):
        outer = unravel(plane, p.sizes[1:-2])
        *operands, output = [
            _Rows(operand.at(address) + (offset + dot(outer, strides)), spread, strides, variant.width)
            for (operand, spread), (address, offset, strides) in zip(variant.operands, places)
        ]
        for top in loop(first_row, first_row + rows, together):
            count = min_(first_row + rows - top, together)
            mask = first_lanes(count * variant.width)
            inputs = [operand.load(top, count, mask) for operand in operands]
            output.store(top, compute([splat(0.0), *inputs], mask), mask)
