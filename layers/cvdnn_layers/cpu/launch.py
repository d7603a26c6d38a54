"""What the CPU's lowerings share: a launch, tasks, and strided views of operands."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cvdnn_layers.base import Array, Shape, TensorSpec
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.kernels.formulas import BROADCAST, DENSE, FIXED, STRIDED
from cvdnn_layers.kernels.jit import compiled
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.symbolic import opaque

TASK_CYCLES = 8_000  # enough to hide the cost of claiming a task, and little enough to balance
LONGEST_AXIS = 2**30  # lanes hold positions as 32-bit integers


class Launch(NamedTuple):
    kernel: int
    arguments: array[int]
    tasks: int
    cycles: float  # an estimate, for all tasks together
    scratch_bytes: int = 0
    tables: Any = None  # whatever `arguments` points into

    @classmethod
    def of(cls, kernel: Callable[..., None], variant: Sequence[Any], arguments: Iterable[int], *rest: Any) -> Launch:
        return cls(compiled(kernel, *variant).address, _words("q", tuple(arguments)), *rest)


_words = opaque(array)


@opaque
def address(table: Array) -> int:
    return table.__array_interface__["data"][0]


@opaque
def float_bits(value: float) -> int:
    return struct.unpack("i", array("f", [value]))[0]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def odd_lines(floats: int) -> int:
    """A pitch of an odd number of cache lines spreads its rows over all of the cache's sets."""
    return ((floats + 15) // 16 | 1) * 16


@opaque
def cut_rows(rows: int, width: int, vector_cycles: float, unit: int = LANES) -> tuple[Any, ...]:
    """The fields of strided.Tasks, the number of tasks, and their cycles. A vector is `unit` elements."""
    vectors = ceil_div(width, unit)
    row_cycles = vectors * vector_cycles + 10
    pieces = min(int(row_cycles // TASK_CYCLES) + 1, vectors)
    piece, each = ceil_div(vectors, pieces) * unit, max(int(TASK_CYCLES // row_cycles), 1)
    pieces = ceil_div(width, piece)
    return rows, each, pieces, piece, ceil_div(rows, each) * pieces, rows * row_cycles


def strides_of(shape: Shape) -> Shape:
    """Of a contiguous tensor, in elements. An axis of size 1 gets 0, so that it broadcasts."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(0 if size == 1 else step)
        step *= size
    return tuple(strides[::-1])


def kinds_of(strides: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple(
        [(DENSE if own[-1] == 1 else STRIDED if own[-1] else BROADCAST) if any(own[-3:]) else FIXED for own in strides]
    )


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """The same views with the fewest axes: none of size 1, and none that every view could run on from the next."""
    sizes: list[int] = []
    columns: list[Any] = []
    for size, column in zip(shape, zip(*strides) if strides else [()] * len(shape)):
        if size == 1:
            continue
        if sizes and columns[-1] == tuple([stride * size for stride in column]):
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
    return sizes, [[column[i] for column in columns] for i in range(len(strides))]


def padded(values: Sequence[Any], length: int, fill: Any = 0) -> list[Any]:
    return [fill] * (length - len(values)) + list(values)


def map_strides(epilogue: Epilogue, group_size: int = 0) -> list[list[int]]:
    """Each operand's strides over (batch, group, channel, d, h, w), where the output is a batch of feature maps."""
    found = [strides_of(shape) for _, shape in epilogue.operands]
    return [[own[0], own[1] * group_size, own[1], *padded(own[2:], 3)] for own in found]


def indices_of(epilogue: Epilogue) -> list[int]:
    return [index for index, _ in epilogue.operands]


def flat(rows: Iterable[Iterable[int]]) -> list[int]:
    return [value for row in rows for value in row]


class Work(NamedTuple):
    """A layer to lower, all in float32 and with no empty tensor."""

    head: Any
    inputs: Sequence[Any]  # the head's
    output: TensorSpec
    epilogue: Epilogue
    result: int  # the index of the first output among a step's operands
    chooser: Any  # the Net's choice.Chooser

    @property
    def given(self) -> Sequence[Any]:
        """The inputs, with None for an optional last one."""
        return *self.inputs, None
