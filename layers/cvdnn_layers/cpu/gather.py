"""The layers that read where their data says: Gather and GridSample."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.copy import BYTES, Move, copies
from cvdnn_layers.cpu.epilogue import Operand
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, Tensors, cut_rows, launch, step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.resample import Filter, tap_weight
from cvdnn_layers.cpu.views import RANK, Dims, View, padded
from cvdnn_layers.cpu.window import TOO_LONG
from cvdnn_layers.jit.ir import INDICES, INT, INT32, VECTOR, Pointer, Value, Variable, loop, max_, min_, select
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, gather, lanes, load, span, splat, store
from cvdnn_layers.lowering import Declined, Lowering, NumpyStep, Step
from cvdnn_layers.ops.indexing import Gather
from cvdnn_layers.ops.resize import FILTERS
from cvdnn_layers.ops.sampling import GridSample

MIN_GATHERED = 2048  # elements; NumPy gathers fewer in the time that it takes to check the indices


class GatherArgs(NamedTuple):
    tasks: RowTasks  # over (outer * indices, inner)
    size: int
    indices: int


class GatherVariant(NamedTuple):
    element: Operand
    index_bytes: int


def take(p: GatherArgs, tensors: Tensors, task: Value, _: Scratch, variant: GatherVariant) -> None:
    """The `weights` are the indices, which the step before has checked."""
    x, y, inner = variant.element.at(tensors.x), variant.element.at(tensors.y), p.tasks.width
    first, stop, left, width = p.tasks.bounds(task)
    for row in loop(first, stop):
        index = Pointer(tensors.weights, INT if variant.index_bytes == 8 else INT32)[row % p.indices].cast("sext", INT)
        source = x + ((row // p.indices * p.size + select(index < 0, index + p.size, index)) * inner + left)
        for at, mask in span(width):
            store(y + (row * inner + left + at), load(source + at, mask), mask)


def _check(layer: Gather, x: Array, indices: Array) -> list[Array]:
    if not -x.shape[layer.axis] <= indices.min() <= indices.max() < x.shape[layer.axis]:
        layer.evaluate(x, indices)  # which words the refusal
    return []


@lowers(Gather, dtypes=None)
def gathering(work: Work[Gather]) -> Lowering | Declined:
    x, indices, axis = work.input(0), work.input(1), work.layer.axis % work.input(0).rank
    size, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if indices.size == 1 and indices.value is not None and -size <= (index := indices.value.item()) < size:
        source = View.of(x.shape).sliced(axis, index % size, 1)
        return copies(x.dtype, [Move(0, source, work.result(), View.of(source.shape))])
    if (
        work.output.size < MIN_GATHERED
        or x.dtype.hasobject
        or x.dtype.itemsize not in BYTES
        or indices.dtype.itemsize < 4
    ):
        return Declined("it is small, or of a rare type")
    tasks = cut_rows(work.output.size // inner, inner, 2)
    variant = GatherVariant(Operand(BYTES[x.dtype.itemsize]), indices.dtype.itemsize)
    kernel = launch(take, variant, GatherArgs(tasks, size=size, indices=indices.size), tasks.total, tasks.cycles)
    check = Step(NumpyStep(partial(_check, work.layer), 2, "its indices are checked first"), (0, 1))
    return Lowering("gather", [check, step(kernel, Tensors(x=0, y=work.result(), weights=1))])


class GridArgs(NamedTuple):
    tasks: RowTasks  # over (batch, points)
    channels: int
    plane: int
    sizes: Dims


class GridVariant(NamedTuple):
    rank: int
    mode: str
    padding: str
    align_corners: int


def _inside(variant: GridVariant, at: Value, size: Value) -> Value:
    """The position in the input that stands for this one, unless the padding is zeros."""
    if variant.padding == "reflection":
        margin, period = (0, max_(2 * size - 2, 1)) if variant.align_corners else (0.5, 2 * size)
        folded = builtin("fabs", at + margin)
        folded = folded - builtin("floor", folded / period) * period
        at = min_(folded, period - folded) - margin
    return at if variant.padding == "zeros" else min_(max_(at, 0), size - 1)


def _grid_taps(variant: GridVariant, coordinates: Value, pixels: int) -> list[tuple[Value, Value]]:
    """As GridSample's reference has them."""
    size = splat(pixels).cast("sitofp", VECTOR)
    centres = (coordinates + 1) / 2 * (size - 1) if variant.align_corners else (coordinates + 1) * size * 0.5 - 0.5
    centres = min_(select(centres > -(2**30), centres, -(2**30)), 2**30)
    taps = [(builtin("rint", _inside(variant, centres, size)), splat(1.0))]
    if variant.mode in FILTERS:
        floor, reach, filter = builtin("floor", centres), FILTERS[variant.mode][0], Filter(variant.mode, cubic_a=-0.75)
        distances = {i: builtin("fabs", centres - floor - i) for i in range(1 - reach, reach + 1)}
        taps = [(_inside(variant, floor + i, size), tap_weight(filter, far)) for i, far in distances.items()]
    places = [(at.cast("fptosi", INDICES), weight) for at, weight in taps]
    return [(min_(max_(at, 0), splat(pixels - 1)), select(at.within(splat(pixels)), w, 0)) for at, w in places]


def sample(p: GridArgs, tensors: Tensors, task: Value, _: Scratch, variant: GridVariant) -> None:
    """The `weights` are the grid. A vector of points works out its corners once, for all channels."""
    (first, stop, left, width), points, rank = p.tasks.bounds(task), p.tasks.width, variant.rank
    for n in loop(first, stop):
        for point in loop(left, left + width, LANES):
            mask, grid = first_lanes(left + width - point), Pointer(tensors.weights) + (n * points + point) * rank
            sizes: Sequence[int] = p.sizes[-rank:]
            axes = [
                _grid_taps(variant, gather(grid + (rank - 1 - i), lanes() * rank, mask), sizes[i]) for i in range(rank)
            ]
            corners = []
            for (index, weight), *others in product(*axes):
                for size, (at, factor) in zip(sizes[1:], others):
                    index, weight = index * splat(size) + at, weight * factor
                corners.append((index, weight))
            for plane in loop(n * p.channels, (n + 1) * p.channels):
                total = Variable(0.0)
                for index, weight in corners:  # not even an Inf at the border may show through zero padding
                    total.set(
                        total + select(weight != 0, gather(Pointer(tensors.x) + plane * p.plane, index), 0) * weight
                    )
                store(Pointer(tensors.y) + (plane * points + point), total, mask)


@lowers(GridSample)
def grid_sample(work: Work[GridSample]) -> Lowering | Declined:
    layer, (batch, channels, *sizes) = work.layer, work.input().shape
    if math.prod(sizes) >= MAX_AXIS:
        return TOO_LONG
    tasks = cut_rows(batch, math.prod(work.output.shape[2:]), 60 + channels * 2 ** len(sizes) * LANES)
    arguments = GridArgs(tasks, channels=channels, plane=math.prod(sizes), sizes=padded(sizes, RANK, 1))
    variant = GridVariant(len(sizes), layer.mode, layer.padding_mode, layer.align_corners)
    kernel = launch(sample, variant, arguments, tasks.total, tasks.cycles)
    return Lowering("sample", [step(kernel, Tensors(x=0, y=work.result(), weights=1))])
