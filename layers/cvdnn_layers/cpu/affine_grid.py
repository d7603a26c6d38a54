"""AffineGrid."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.cpu.window import TOO_LONG
from cvdnn_layers.jit.ir import VECTOR, Pointer, Value, dot, loop, max_, unravel
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, interleave, lanes, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.sampling import AffineGrid
from cvdnn_layers.symbolic import max_of


class AffineArgs(NamedTuple):
    tasks: RowTasks  # over the grid's rows of points
    sizes: Annotated[Sequence[int], 3]


class AffineVariant(NamedTuple):
    rank: int
    aligns_corners: bool


def _centres(positions: Value, size: int, aligns_corners: bool) -> Value:
    """From -1 to 1."""
    at = positions.cast("sitofp", VECTOR)
    count = splat(size).cast("sitofp", VECTOR)
    return 2 * at / max_(count - 1, 1) - 1 if aligns_corners else (2 * at + 1) / count - 1


def affine_grid(p: AffineArgs, tensors: Tensors, task: Value, _: Scratch, variant: AffineVariant) -> None:
    rank, aligns_corners = variant
    sizes = p.sizes[-rank:]
    first, stop, left, width = p.tasks.bounds(task)
    for row in loop(first, stop):
        sample, *outer = unravel(row, sizes[:-1])
        theta = Pointer(tensors.x) + sample * rank * (rank + 1)
        matrix = [[splat(theta[i * (rank + 1) + j]) for j in range(rank + 1)] for i in range(rank)]
        others = [_centres(splat(at), size, aligns_corners) for at, size in zip(outer, sizes)]
        for column in loop(left, left + width, LANES):
            point = [_centres(lanes(column), sizes[-1], aligns_corners), *reversed(others), splat(1.0)]
            target = Pointer(tensors.y) + (row * sizes[-1] + column) * rank
            for i, vector in enumerate(interleave([dot(factors, point) for factors in matrix])):
                store(target + i * LANES, vector, first_lanes((left + width - column) * rank - i * LANES))


@lowers(AffineGrid)
def lower_affine_grid(work: Work[AffineGrid]) -> Way:
    _, *sizes, _ = work.output.shape
    rank = len(sizes)
    if max_of(sizes) * rank >= MAX_AXIS:
        raise Declined(TOO_LONG)
    tasks = cut_rows(work.output.size // (sizes[-1] * rank), sizes[-1], 6 * rank)
    variant = AffineVariant(rank, bool(work.layer.align_corners))
    kernel = launch(affine_grid, variant, AffineArgs(tasks, padded(sizes, 3, 1)), tasks.total, tasks.cycles)
    return Way("grid", [step(kernel, Tensors(work.input(), work.output))])
