"""A product whose factors both run along its depth, and of which one has few rows: each result is one dot product.

That is a matrix times a vector, or a query against a gallery. The large factor is read once, as it lies.
"""

import operator
from typing import NamedTuple

from cvdnn_layers.base import Layer
from cvdnn_layers.cpu.elementwise import before_epilogue
from cvdnn_layers.cpu.folds import Loaded, along_row
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import Tensor, Way, step
from cvdnn_layers.jit.ir import Pointer, Value, loop
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import lane, load

MAX_QUERIES = 8  # with more, it pays to transpose the gallery for the GEMM


class DotsArgs(NamedTuple):
    tasks: RowTasks  # of the gallery's whole rows
    queries: int
    depth: int


def _dot(a: Pointer, b: Pointer, depth: int) -> Value:
    def product(x: Loaded) -> Value:
        return x.value * load(b + x.offset, x.mask)

    return lane(along_row(a, 0, depth)(operator.add, 0.0, product))


def dots(p: DotsArgs, tensors: Tensors, task: Value, _: Scratch, variant: None = None) -> None:
    queries = Pointer(tensors.x)
    gallery = Pointer(tensors.weights)
    first, stop, _left, _width = p.tasks.bounds(task)
    for row in loop(first, stop):
        for query in loop(p.queries):
            result = _dot(gallery + row * p.depth, queries + query * p.depth, p.depth)
            Pointer(tensors.y)[query * p.tasks.rows + row] = result


def dot_products(work: Work[Layer], queries: Tensor, gallery: Tensor) -> Way:
    """The gallery's last axis is the depth. The output is (queries, the gallery's rows)."""
    depth = gallery.shape[-1]
    count = queries.size // depth
    tasks = cut_rows(gallery.size // depth, 1, (count + 2) * (depth // LANES + 4))
    kernel = launch(dots, None, DotsArgs(tasks, count, depth), tasks.total, tasks.cycles)
    y, finishing = before_epilogue(work)
    return Way("dot products", [step(kernel, Tensors(queries, y, gallery)), *finishing])
