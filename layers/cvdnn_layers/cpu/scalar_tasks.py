"""RowTasks, for scalar kernels."""

from cvdnn_layers.cpu.launch import RowTasks
from cvdnn_layers.jit.scalar import scalar


@scalar
def bounds(tasks: RowTasks, task: int) -> tuple[int, int, int, int]:
    """The first row, the row to stop at, the first column, and the number of columns."""
    first = task // tasks.pieces * tasks.rows_each
    left = task % tasks.pieces * tasks.piece
    return first, min(first + tasks.rows_each, tasks.rows), left, min(tasks.piece, tasks.width - left)
