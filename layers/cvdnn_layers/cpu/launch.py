"""What every kernel shares: its tensors, its tasks and its scratch, and how Python launches it.

A kernel is `(arguments, tensors, task, scratch, variant)`. It owns no threads and no memory, and checks no bounds.
"""

from array import array
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.tensors import TensorField
from cvdnn_layers.jit.ir import Int, Pointer, Value, ints, min_, unravel, when
from cvdnn_layers.jit.loader import kernel_for
from cvdnn_layers.jit.records import Rows, address, flatten
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import LINE
from cvdnn_layers.lowering import Launch
from cvdnn_layers.symbolic import opaque

TASK_CYCLES = 8_000  # enough to hide the cost of claiming a task, and little enough to balance
LINE_BYTES = 4 * LINE
MAX_AXIS = 2**30  # lanes hold positions as 32-bit integers

Args = TypeVar("Args", bound=tuple[object, ...])
Operands = TypeVar("Operands", bound=tuple[object, ...])
Variant = TypeVar("Variant", bound=Hashable)


class Tensors(NamedTuple):
    """Most kernels' operands."""

    x: TensorField
    y: TensorField
    weights: TensorField = None
    epilogue: Rows[TensorField] = ()


class Scratch:
    """A thread's own memory. Within a step, it remembers what the last task left there, in its first cache line."""

    def __init__(self, address: Value) -> None:
        self.address = address
        self._holds = ints(address)
        self.floats = Pointer(address) + LINE

    def forget(self) -> None:
        self._holds[0] = -1

    @contextmanager
    def unless_it_holds(self, key: Int) -> Iterator[None]:
        with when(self._holds[0] != key):
            self._holds[0] = key
            yield


class RowTasks(NamedTuple):
    """Rows cut into tasks: several short ones together, or a long one in pieces."""

    rows: int
    width: int
    rows_each: int
    pieces: int
    piece: int
    total: int  # tasks
    cycles: float

    def bounds(self, task: Value) -> tuple[Value, Value, Value, Value]:
        """The first row, the row to stop at, the first column, and the number of columns."""
        band, piece = unravel(task, [self.pieces])
        first = band * self.rows_each
        left = piece * self.piece
        return first, min_(first + self.rows_each, self.rows), left, min_(self.piece, self.width - left)


@opaque
def cut_rows(rows: int, width: int, vector_cycles: float, unit: int = LANES) -> RowTasks:
    """A vector is `unit` elements."""
    vectors = ceil_div(width, unit)
    row_cycles = vectors * vector_cycles + 10
    pieces = min(int(row_cycles // TASK_CYCLES) + 1, vectors)
    piece = ceil_div(vectors, pieces) * unit
    each = max(int(TASK_CYCLES // row_cycles), 1)
    pieces = ceil_div(width, piece)
    return RowTasks(rows, width, each, pieces, piece, total=ceil_div(rows, each) * pieces, cycles=rows * row_cycles)


_words = opaque(array)


def launch(
    kernel: Callable[[Args, Operands, Value, Scratch, Variant], None],
    variant: Variant,
    arguments: Args,
    tasks: int,
    cycles: float,
    scratch_floats: int = 0,
) -> Launch:
    words, called, tables = flatten(arguments)
    kernels = kernel_for(kernel, variant), *called
    return Launch(kernels, _words("q", words), tasks, cycles, 4 * (LINE + scratch_floats), tables)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(nbytes: int) -> Array:
    """Memory that starts on a cache line. NumPy's need not, and then each vector is two loads."""
    memory = np.empty(nbytes + LINE_BYTES, np.uint8)
    start = -address(memory) % LINE_BYTES
    return memory[start : start + nbytes]


def odd_lines(floats: int) -> int:
    """A pitch of an odd number of cache lines spreads its rows over all of the cache's sets."""
    return ((floats + LINE - 1) // LINE | 1) * LINE
