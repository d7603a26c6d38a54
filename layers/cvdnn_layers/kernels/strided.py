"""One pass over strided views: elementwise chains, and every copy that rearranges a tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

from cvdnn_layers.kernels.formulas import DENSE, RANK, Operands, evaluate
from cvdnn_layers.kernels.ir import Pointer, Value, Variable, dot, ints, least, loop, read, repeat, unravel, when
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import interleave, lanes, load, scatter, span, splat, store


class Tasks(NamedTuple):
    """Rows cut into tasks: several short ones together, or a long one in pieces."""

    rows: Any
    rows_each: Any
    pieces: Any
    piece: Any

    def bounds(self, task: Value, width: Any) -> tuple[Any, Any, Any, Any]:
        """The first row, the row to stop at, the first column, and the number of columns."""
        band, piece = unravel(task, [self.pieces])
        first, left = band * self.rows_each, piece * self.piece
        return first, least(first + self.rows_each, self.rows), left, least(self.piece, width - left)


def elementwise(arguments: Value, operands: Value, task: Value, _: Value, expression: Any, kinds: Any) -> None:
    """Arguments: Tasks, RANK sizes, each operand's RANK strides, each operand's offset. The output is the last."""
    tasks, fields = read(Tasks, arguments), ints(arguments) + len(Tasks._fields)
    sizes = [fields[axis] for axis in range(RANK)]
    views = Operands(ints(operands), (fields + RANK).address, kinds)
    views.bases = [base + fields[RANK * (1 + len(kinds)) + i] for i, base in enumerate(views.bases)]
    y, y_strides = views.bases.pop(), views.strides.pop()
    first, stop, left, width = tasks.bounds(task, sizes[-1])
    row = Variable(first)
    with repeat(lambda: row < stop):
        *outer, top = unravel(row, sizes[1:-1])
        count = least(sizes[-2] - top, stop - row)
        rows = views.plane(*outer[:3])
        for line in loop(top, top + count):
            target: Pointer = y + dot((*outer, line, left), y_strides)
            inputs = rows(outer[3], line, left)
            for x, mask in span(width):
                value = evaluate(expression, [None, *inputs(x, mask)])
                if kinds[-1] == DENSE:
                    store(target + x, value, mask)
                else:
                    scatter(target + x * y_strides[-1], lanes() * splat(y_strides[-1]), value, mask)
        row.set(row + count)


def transpose(arguments: Value, operands: Value, task: Value, _: Value, woven: int) -> None:
    """A copy with `elementwise`'s arguments. The source runs along the last axis, the target along the one before.

    It turns squares of LANES by LANES. If that axis has only `woven` elements, and the target leaves no gaps,
    it interleaves that many rows.
    """
    tasks, fields = read(Tasks, arguments), ints(arguments) + len(Tasks._fields)
    sizes, x_strides, y_strides = ([fields[i * RANK + axis] for axis in range(RANK)] for i in range(3))
    x, y = (Pointer(ints(operands)[i]) + fields[3 * RANK + i] for i in range(2))
    first, stop, left, width = tasks.bounds(task, sizes[-1])
    for index in loop(first, stop):
        *outer, band = unravel(index, [*sizes[1:-2], (sizes[-2] + LANES - 1) // LANES])
        height = least(sizes[-2] - band * LANES, LANES)
        for column in loop(left, left + width, LANES):
            corner, count = (*outer, band * LANES, column), least(left + width - column, LANES)
            source, target = x + dot(corner, x_strides), y + dot(corner, y_strides)
            rows = [
                load(source + least(i, height - 1) * x_strides[-2], lanes() < splat(count))
                for i in range(woven or LANES)
            ]
            for i, turned in enumerate(interleave(rows)):
                if woven:
                    store(target + i * LANES, turned, lanes(i * LANES) < splat(count * woven))
                    continue
                with when(count > i):
                    store(target + i * y_strides[-1], turned, lanes() < splat(height))
