"""The cycles that a convolution's algorithm takes, by estimate, and the box with which it takes the fewest.

The numbers below are fitted, and those that differ among cores are in jit/target.py. benchmarks/mispicks.py lists the
layers for which they choose badly.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from cvdnn_layers.base import Shape
from cvdnn_layers.cpu.gemm.algorithm import Algorithm, Packing
from cvdnn_layers.cpu.launch import LINE_BYTES, ceil_div
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE

MAX_PIXELS = 768  # in a box
TASKS_EACH = 4  # for each thread, at least
COSTS = TARGET.costs
L2_BYTES = TARGET.l2_bytes

# Bytes that a task may go over before they come from beyond the L2 cache, of which L2_BYTES is a cautious share.
MULTIPLY_ROOM = 1.5 * L2_BYTES
PACKING_ROOM = 1.75 * L2_BYTES
STAGING_ROOM = 3 * L2_BYTES
AMX_ROOM = 2.5 * L2_BYTES  # with twice as many, every line misses

# Cycles of multiplying.
TASK_START = 300
TILE_START = 20
STREAMED_BYTES_PER_CYCLE = 100  # so many, since prefetches hide most of the wait
# Cycles of packing within a task, for a vector of kernels.
TRANSPOSE_VECTOR = 1.2  # each of a square
FILTER_TAP = 1.5
# Cycles of the ways in and out.
STAGE_ROW = 8
STAGE_VECTOR = 3
STAGE_WINOGRAD_VECTOR = 5
COMBINE_START = 60  # for each channel, and each phase of D and H
COMBINE_VECTOR = 2  # for each product
FINISH_ROW = 10
FINISH_VECTOR = 2
# Cycles that AMX adds, as fitted on a Sapphire Rapids. It hides no fetch behind its arithmetic.
AMX_TASK_START = 600
AMX_STAGED_LINE = 4
AMX_MISSED_WEIGHTS_LINE = 5
AMX_MISSED_INPUT_LINE = 7
AMX_PACKING_SHARE = 0.7  # of the packing's own cycles


class BoxLoad(NamedTuple):
    """What one box asks of an algorithm, for all the outputs of a group."""

    pixels: int  # in its flat row
    lines: int  # of one staged plane, with the halo
    height: int  # of a slice of those
    pitch: int
    weight_bytes: int
    staged_bytes: int
    sum_bytes: int  # of one block

    @classmethod
    def of(cls, a: Algorithm, box: Sequence[int]) -> "BoxLoad":
        n, d, h, w = box
        depth = d + a.axes[0].halo
        height = h + a.axes[1].halo
        pitch = a.row_pitch(w)
        pixels = (((n - 1) * depth + d - 1) * height + h - 1) * pitch + w
        lines = n * depth * height
        weights = a.weights if a.packing is Packing.PREPACKED else a.channels * a.outputs * a.taps
        staged = a.planes * a.channels * lines * pitch
        sums = a.tiles * a.rows * ceil_div(pixels, LANES) * LANES
        return cls(pixels, lines, height, pitch, 4 * weights, 4 * staged, 4 * sums)

    @property
    def vectors(self) -> int:
        return ceil_div(self.pixels, LANES)

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.staged_bytes + self.sum_bytes


class BestBox(NamedTuple):
    cycles: float
    box: Shape
    pixel_cycles: float  # for each pixel of the grid


def even(grid: Sequence[int], box: Sequence[int], algorithm: Algorithm) -> list[int]:
    """The smallest box that covers the grid in as few steps. Along W it is whole vectors, if it is not the whole."""
    sizes = [ceil_div(total, ceil_div(total, size)) for total, size in zip(grid, box)]
    unit = _width_unit(algorithm)
    sizes[-1] = min(ceil_div(sizes[-1], unit) * unit, grid[-1])
    return sizes


def shared(grid: Sequence[int], box: Sequence[int], a: Algorithm, groups: int, threads: int) -> list[int]:
    """The box, halved until the threads have enough to do. This changes no result: every sum keeps its order."""
    box = even(grid, box, a)
    while threads > 1 and math.prod(box) >= 2 * max(a.tile.pixels, 2 * LANES):
        boxes = groups * math.prod(map(ceil_div, grid, box))
        # Threads that share a box each read all of its input. With a box each, they each read all the weights.
        input_is_larger = math.prod(box) * a.planes * a.channels > a.weights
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
    line_cycles = COSTS.near_store if a.steps * a.rows * 4 <= PACKING_ROOM else COSTS.far_store
    storing = a.weights * line_cycles / LINE
    if a.format.on_amx and a.taps == 1 and not a.transposed:  # they lie as they are wanted
        return storing
    transposing = ceil_div(a.taps, LANES) * LANES * TRANSPOSE_VECTOR + a.taps * FILTER_TAP
    return storing + a.channels * a.outputs * transposing / LANES


def _amx_cycles(a: Algorithm, load: BoxLoad, boxes: int) -> float:
    """Those that it waits, beyond `_multiplying_cycles`."""

    def missed(held: float) -> float:
        return min(max(held / AMX_ROOM - 1, 0), 1)

    d, h, w = a.axes
    # Where a tap shifts by part of a vector, each row of a register is two cache lines.
    straddles = w.halo or (h.halo and load.pitch % LANES) or (d.halo and load.height * load.pitch % LANES)
    straddling = a.blocks * a.steps * a.tile.cycles(load.pixels) * min(a.channels, LANES) / (2 * LANES)
    fetching: float = AMX_STAGED_LINE * load.staged_bytes
    if boxes > 1:
        fetching += AMX_MISSED_WEIGHTS_LINE * load.weight_bytes * missed(load.nbytes)
    block_bytes = a.steps * a.rows * 4 + load.staged_bytes + load.sum_bytes
    fetching += AMX_MISSED_INPUT_LINE * load.staged_bytes * a.blocks * missed(block_bytes)
    waiting = fetching / LINE_BYTES + _packing_cycles(a) * AMX_PACKING_SHARE + a.blocks * AMX_TASK_START
    return waiting + straddling if straddles else waiting


def _multiplying_cycles(a: Algorithm, load: BoxLoad) -> float:
    stores = a.rows * load.vectors
    each_tile = stores + TILE_START * ceil_div(load.pixels, a.tile.pixels)
    each_block = a.steps * a.tile.cycles(load.pixels) + a.tiles * each_tile + TASK_START
    streamed = load.weight_bytes if load.nbytes > MULTIPLY_ROOM else 0
    if load.staged_bytes > MULTIPLY_ROOM:
        streamed += load.staged_bytes * a.blocks * a.words // a.channels
    rescaling = a.format.step_words * (a.weights // a.words) * load.vectors * COSTS.rescaling
    return a.blocks * each_block + streamed / STREAMED_BYTES_PER_CYCLE + rescaling


def _staging_cycles(a: Algorithm, load: BoxLoad) -> float:
    vectors = ceil_div(load.pitch, LANES)
    each_row = vectors * STAGE_WINOGRAD_VECTOR if a.winograd else vectors * STAGE_VECTOR + STAGE_ROW
    total: float = a.channels * a.planes * load.lines * each_row
    if load.staged_bytes > STAGING_ROOM:
        total += load.staged_bytes // COSTS.far_bytes_per_cycle
    if a.rounds:
        total += load.staged_bytes / (4 * LANES) * COSTS.rounding
    return total


def _finishing_cycles(a: Algorithm, box: Sequence[int], load: BoxLoad) -> float:
    """For one output channel, with the combining."""
    d, h, w = a.axes
    rows = d.phases * h.phases * h.transform.tile  # of the output, for each of the grid
    columns = w.phases * w.transform.tile
    finishing = math.prod(box[:-1]) * rows * (ceil_div(box[-1] * columns, LANES) * FINISH_VECTOR + FINISH_ROW)
    if not a.combined:
        return finishing
    shuffles = rows * columns * math.log2(columns) / 2
    return finishing + (a.products * COMBINE_VECTOR + shuffles) * load.vectors + COMBINE_START * d.phases * h.phases


def cycles(a: Algorithm, grid: Sequence[int], box: Sequence[int]) -> float:
    """For one group."""
    load = BoxLoad.of(a, box)
    boxes = math.prod(map(ceil_div, grid, box))
    each = _staging_cycles(a, load) + _packing_cycles(a) + _multiplying_cycles(a, load)
    each += a.outputs * _finishing_cycles(a, box, load)
    if a.format.on_amx:
        each += _amx_cycles(a, load, boxes)
    share = (1 + math.prod(grid) / (boxes * math.prod(box))) / 2  # the last boxes are smaller
    return boxes * share * each + load.weight_bytes / COSTS.far_bytes_per_cycle


def _boxes(a: Algorithm, grid: Sequence[int]) -> Iterator[list[int]]:
    """Boxes whose staged input and sums fit in the cache, or else are about one tile."""
    tile = max(a.tile.pixels, LANES)
    unit = _width_unit(a)
    fitting = L2_BYTES // (4 * (a.planes * a.channels + a.tiles * a.rows))
    room = min(max(fitting, tile), MAX_PIXELS)
    halo_d, halo_h, halo_w = halos = [axis.halo for axis in a.axes]
    rooms = {min(max(fitting, LANES), room), room, room * 2}
    if a.planes == 1 and not any(halos):
        repays_packing = a.format.on_amx and a.packing is Packing.PER_TASK
        rooms = {room, 2 * room} if repays_packing else {room}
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


def least_cycles(a: Algorithm, sizes: Shape) -> float:
    """The least that it can cost with any box, which spares most algorithms the search for one."""
    staging = a.planes * a.channels * STAGE_VECTOR
    each_vector = a.weights / a.format.peak_rate + staging + a.products * a.outputs * FINISH_VECTOR
    return each_vector * math.prod(grid_of(a, sizes)) / LANES


@lru_cache(1024)
def best_box(algorithm: Algorithm, sizes: Shape) -> BestBox:
    """For an output of (batch, d, h, w)."""
    grid = grid_of(algorithm, sizes)
    cost, box = min((cycles(algorithm, grid, box), box) for box in set(map(tuple, _boxes(algorithm, grid))))
    return BestBox(cost, box, cost / math.prod(grid))
