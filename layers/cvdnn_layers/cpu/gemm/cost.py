"""The cycles that a convolution's algorithm takes, by estimate, and the box with which it takes the fewest."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from cvdnn_layers.base import Shape
from cvdnn_layers.cpu.gemm.algorithm import Algorithm, Packing
from cvdnn_layers.cpu.gemm.task import Element
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.jit.target import LANES, TARGET

MAX_PIXELS = 768  # in a box
TASKS_EACH = 4  # for each thread, at least
COSTS, L2_BYTES = TARGET.costs, TARGET.l2_bytes


def even(grid: Sequence[int], box: Sequence[int], algorithm: Algorithm) -> list[int]:
    """The smallest box that covers the grid in as few steps. Along W it is whole vectors, if it is not the whole."""
    sizes = [ceil_div(total, ceil_div(total, size)) for total, size in zip(grid, box)]
    unit = _width_unit(algorithm)
    sizes[-1] = min(ceil_div(sizes[-1], unit) * unit, grid[-1])
    return sizes


def shared(grid: Sequence[int], box: Sequence[int], a: Algorithm, groups: int, threads: int) -> list[int]:
    """The box, halved until the threads have enough to do. This changes no result: every sum keeps its order."""
    box = even(grid, box, a)
    while threads > 1 and (pixels := math.prod(box)) >= 2 * max(a.tile.pixels, 2 * LANES):
        boxes = groups * math.prod(map(ceil_div, grid, box))
        # Threads that share a box each read all of its input. With a box each, they each read all the weights.
        input_is_larger = pixels * a.planes * a.channels > a.weights
        if boxes * a.blocks >= TASKS_EACH * threads and not (boxes < threads and input_is_larger):
            break
        axis = next(i for i, size in enumerate(box) if size > 1)
        halved = even(grid, [*box[:axis], ceil_div(box[axis], 2), *box[axis + 1 :]], a)
        if halved == box:
            break
        box = halved
    return box


def _width_unit(algorithm: Algorithm) -> int:
    dilation = algorithm.axes[-1].transform.dilation
    return LANES // dilation * dilation * ceil_div(algorithm.tile.pixels, LANES)


def _packing_cycles(a: Algorithm) -> float:
    """For each box."""
    if a.packing is not Packing.PER_TASK:
        return 0
    transposing = ceil_div(a.taps, LANES) * LANES * 1.2 + a.taps * 1.5
    storing = COSTS.near_store if a.steps * a.rows * 4 <= 1.75 * L2_BYTES else COSTS.far_store
    if a.element.on_amx and a.taps == 1 and not a.transposed:
        transposing = 0
    return a.weights * storing / 16 + a.channels * a.outputs * transposing / LANES


def _waiting_cycles(a: Algorithm, weights: int, staged: int, sums: int, boxes: int) -> float:
    """AMX hides no fetch behind its arithmetic. From a box's bytes, as fitted on a Sapphire Rapids."""

    def missed(held: float) -> float:
        return min(max(held / (2.5 * L2_BYTES) - 1, 0), 1)

    lines = 4 * staged + 5 * weights * (boxes > 1) * missed(weights + staged + sums)
    return (lines + 7 * staged * a.blocks * missed(a.steps * a.rows * 4 + staged + sums)) / 64


def cycles(algorithm: Algorithm, grid: Sequence[int], box: Sequence[int]) -> float:
    """For one group."""
    a, (along_d, along_h, along_w) = algorithm, algorithm.axes
    n, d, h, w = box
    depth, height, width = d + along_d.halo, h + along_h.halo, a.row_pitch(w)
    pixels = (((n - 1) * depth + d - 1) * height + h - 1) * width + w
    boxes, vectors, step = math.prod(map(ceil_div, grid, box)), ceil_div(pixels, LANES), a.tile.cycles(pixels)
    stores = a.rows * (pixels if a.tile.vector_axis else vectors) + 20 * ceil_div(pixels, a.tile.pixels)
    weights = (a.weights if a.packing is Packing.PREPACKED else a.channels * a.outputs * a.taps) * 4
    staged = a.planes * a.channels * n * depth * height * width * 4
    sums = a.tiles * a.rows * vectors * LANES * 4
    streamed = weights if weights + staged + sums > L2_BYTES * 1.5 else 0
    if staged > L2_BYTES * 1.5:
        streamed += staged * a.blocks * a.words // a.channels
    multiply = a.blocks * (a.steps * step + a.tiles * stores + 300) + streamed / 100 + _packing_cycles(a)
    if a.element.on_amx:
        shifts = along_w.halo or along_h.halo and width % LANES or along_d.halo and height * width % LANES
        # Each row of a register is then two cache lines.
        multiply += a.blocks * a.steps * step * bool(shifts) * min(a.channels, LANES) / (2 * LANES)
        multiply += _waiting_cycles(a, weights, staged, sums, boxes) + _packing_cycles(a) * 0.7 + a.blocks * 600
    if a.element == Element.ROUNDED:
        multiply += a.weights // a.words * vectors * COSTS.rescaling + a.rounds * staged / 4 / LANES * COSTS.rounding
    row_cycles = ceil_div(width, LANES) * 5 if a.winograd else ceil_div(width, LANES) * 3 + 8
    stage = a.channels * a.planes * n * depth * height * row_cycles
    stage += (staged > 3 * L2_BYTES) * staged // COSTS.far_bytes_per_cycle
    rows_out = n * d * h * along_d.phases * along_h.phases * along_h.transform.tile
    finish = rows_out * (ceil_div(w * along_w.phases * along_w.transform.tile, LANES) * 2 + 10)
    interleaved = along_w.phases * along_w.transform.tile
    shuffles = along_d.phases * along_h.phases * along_h.transform.tile * interleaved * math.log2(interleaved) / 2
    combine = a.combined * ((a.products * 2 + shuffles) * vectors + 60 * along_d.phases * along_h.phases)
    share = (1 + math.prod(grid) / (boxes * n * d * h * w)) / 2  # the last boxes are smaller
    return boxes * share * (multiply + stage + a.outputs * (finish + combine)) + weights / COSTS.far_bytes_per_cycle


def _boxes(a: Algorithm, grid: Sequence[int]) -> Iterator[list[int]]:
    """Boxes whose staged input and sums fit in the cache, or else are about one tile."""
    tile, unit = max(a.tile.pixels, LANES), _width_unit(a)
    fitting = L2_BYTES // (4 * (a.planes * a.channels + a.tiles * a.rows))
    room = min(max(fitting, tile), MAX_PIXELS)
    halo_d, halo_h, halo_w = halos = [axis.halo for axis in a.axes]
    rooms = {min(max(fitting, LANES), room), room, room * 2}
    if a.planes == 1 and not any(halos):
        rooms = {room, room << (a.element.on_amx and a.packing is Packing.PER_TASK)}
    for pixels in rooms:
        limits = pixels + unit // 2, pixels // (1 + 2 * halo_h + 2 * halo_d)
        widths = {min(grid[3], max(limit // unit, 1) * unit) for limit in limits}
        for w, d in product(sorted(widths), sorted({1, min(grid[1], 1 + 3 * halo_d), min(grid[1], 1 + 7 * halo_d)})):
            fit = pixels // ((w + halo_w) * (d + halo_d)) - halo_h
            if fit < grid[2]:
                for h in {max(fit, 1), max(fit, 0) + 1, max(fit * 3 // 4, 1)}:
                    yield even(grid, (1, d, h, w), a)
            else:
                planes = max(pixels // ((w + halo_w) * (grid[2] + halo_h)), d + halo_d)
                yield even(grid, (max(planes // (grid[1] + halo_d), 1), planes - halo_d, grid[2], w), a)


def grid_of(algorithm: Algorithm, sizes: Shape) -> list[int]:
    return [sizes[0], *[axis.grid(size) for axis, size in zip(algorithm.axes, sizes[1:])]]


@lru_cache(1024)
def best_box(algorithm: Algorithm, sizes: Shape) -> tuple[float, Shape, float]:
    """For an output of (batch, d, h, w): the cycles, the box, and the cycles for each pixel of the grid."""
    grid = grid_of(algorithm, sizes)
    cost, box = min((cycles(algorithm, grid, box), box) for box in set(map(tuple, _boxes(algorithm, grid))))
    return cost, box, cost / math.prod(grid)
