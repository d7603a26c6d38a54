"""What scalar kernels share: their tasks, and their types."""

import numpy as np

from cvdnn_layers.cpu.launch import RowTasks
from cvdnn_layers.cpu.views import element_of
from cvdnn_layers.jit.scalar import scalar

NUMBERS = [np.dtype(name) for name in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")]  # that Numba has


def bits_of(dtype: np.dtype) -> np.dtype:
    """What stands for this type where it is only moved."""
    return np.dtype(f"i{element_of(dtype).itemsize}")


@scalar
def bounds(tasks: RowTasks, task: int) -> tuple[int, int, int, int]:
    """The first row, the row to stop at, the first column, and the number of columns."""
    first = task // tasks.pieces * tasks.rows_each
    left = task % tasks.pieces * tasks.piece
    return first, min(first + tasks.rows_each, tasks.rows), left, min(tasks.piece, tasks.width - left)
