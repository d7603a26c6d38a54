"""Products of many small matrices, such as poses or covariances, where the GEMM's set-up would take all the time."""

from typing import NamedTuple

from cvdnn_layers.base import Layer
from cvdnn_layers.cpu.elementwise import before_epilogue
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import Tensor, Way, step
from cvdnn_layers.jit.ir import Pointer, Value, dot, loop
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, load, splat, store
from cvdnn_layers.symbolic import pinned

_MAX_DEPTH = 8  # B stays in so many registers
_MAX_ROWS = 16
_MIN_PRODUCTS = 64


class StackArgs(NamedTuple):
    tasks: RowTasks  # of whole products
    rows: int
    columns: int


def small_products(p: StackArgs, tensors: Tensors, task: Value, _: Scratch, variant: int) -> None:
    """The variant is the depth. A row of the result is one vector."""
    a = Pointer(tensors.weights)
    b = Pointer(tensors.x)
    mask = first_lanes(p.columns)
    first, stop, _left, _width = p.tasks.bounds(task)
    for product in loop(first, stop):
        vectors = [load(b + (product * variant + i) * p.columns, mask) for i in range(variant)]
        for row in loop(product * p.rows, (product + 1) * p.rows):
            factors = [splat(a[row * variant + i]) for i in range(variant)]
            store(Pointer(tensors.y) + row * p.columns, dot(factors, vectors), mask)


def are_small(a: Tensor, b: Tensor) -> bool:
    rows, depth = a.shape[-2:]
    is_stack = a.rank > 2 and a.shape[:-2] == b.shape[:-2]
    is_small = is_stack and depth <= _MAX_DEPTH and rows <= _MAX_ROWS and b.shape[-1] <= LANES
    return is_small and a.size >= _MIN_PRODUCTS * rows * depth


def multiplying_small(work: Work[Layer], a: Tensor, b: Tensor) -> Way:
    rows, depth = a.shape[-2:]
    tasks = cut_rows(a.size // (rows * depth), 1, depth + rows * (depth // 2 + 2))
    kernel = launch(small_products, pinned(depth), StackArgs(tasks, rows, b.shape[-1]), tasks.total, tasks.cycles)
    y, finishing = before_epilogue(work)
    return Way("small matrices", [step(kernel, Tensors(b, y, weights=a)), *finishing])
