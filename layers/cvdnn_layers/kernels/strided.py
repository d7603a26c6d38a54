"""One pass over strided views: elementwise chains, and every copy that rearranges a tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

from cvdnn_layers.kernels.formulas import DENSE, RANK, Operands, evaluate
from cvdnn_layers.kernels.ir import Pointer, Value, Variable, dot, ints, least, loop, read, repeat, unravel
from cvdnn_layers.kernels.vectors import lanes, scatter, span, splat, store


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
