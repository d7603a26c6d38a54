"""The micro-kernel: a tile of sums that stays in registers, under Convolution, Deconvolution and MatMul.

sums[row, pixel] = the sum over taps and channels of weight[row, tap, channel] * staged[tap, channel, pixel]
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, pairwise
from typing import NamedTuple

from cvdnn_layers.cpu.gemm.task import Box, Element, GemmArgs, RowGroup, Tap
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.jit import amx, ir
from cvdnn_layers.jit.dots import add_dots, add_quads
from cvdnn_layers.jit.ir import Int, Pointer, Value, Variable, dot, either, loop, max_, min_, select, stack, when
from cvdnn_layers.jit.records import read
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE, load, prefetch, scalars_at, splat, store

_WEIGHTS_AHEAD = 512  # floats
_RUN = 1024  # terms


class VectorAxis(IntEnum):
    PIXELS = 0
    CHANNELS = 1  # the outputs', for a map that has too few pixels to fill the vectors


class MicroKernel(NamedTuple):
    rows: int
    pixels: int
    vector_axis: VectorAxis = VectorAxis.PIXELS
    element: Element = Element.FLOAT32

    def cycles(self, pixels: int) -> float:
        """For one tap of one word, over this many pixels."""
        (whole, rest), costs, total = divmod(pixels, self.pixels), TARGET.costs, 0.0
        if self.element.on_amx:
            down, vectors = self.rows // amx.SIDE, ceil_div(pixels, LANES)
            return max(down * vectors, (vectors + down * (whole + (rest > 0))) * 0.9) * costs.amx_product / amx.SIDE
        rate = costs.dots_per_cycle if self.element else costs.fmas_per_cycle
        rate = costs.quads_per_cycle if self.element.in_quads else rate
        for count, width in ((whole, self.pixels), (rest > 0, rest)):
            scalars, floats = (width, self.rows) if self.vector_axis else (self.rows, width)
            vectors = ceil_div(floats, LANES)
            loads = scalars * costs.scalar_load + vectors * costs.vector_load
            total += count * (max(scalars * vectors / rate, loads, costs.fma_latency) + 0.3)
        return total


def _widest(scalars: int, limit: int, element: Element) -> int:
    """The floats for which the sums, a row of vectors and a scalar fit in registers, and a product if unfused."""
    unfused = LANES == 4 or element != Element.FLOAT32
    parts = 2 if element and not TARGET.is_x86 else 1  # NEON holds the halves of a pair apart
    return min((TARGET.registers - parts - unfused) // (scalars + parts), limit) * LANES


def microkernels(vector_axis: VectorAxis, element: Element) -> list[MicroKernel]:
    if element.on_amx:
        return [MicroKernel(down * amx.SIDE, 4 // down * amx.SIDE, vector_axis, element) for down in (2, 1)]
    if vector_axis == VectorAxis.CHANNELS:
        return [MicroKernel(2 * LANES, TARGET.registers * 3 // 8, vector_axis, element)]
    return [
        MicroKernel(rows, _widest(rows, 4 if rows > 2 else 6, element), vector_axis, element)
        for rows in (8, 6, 4, 9, 3, 2, 1)
        if _widest(rows, 2, element) > LANES
    ]


PANEL = _widest(6, 4, Element.FLOAT32)  # columns of a matrix that is packed for few rows


class MultiplyVariant(NamedTuple):
    tile: MicroKernel
    packed: bool  # the weights come in the order in which they are used. Others are a strided matrix, with one tap.
    long: bool  # the sums are put aside now and then
    one_tap: bool = False  # so AMX reads each staged word once for a tile


Sums = Sequence[Sequence[Variable]]
Adder = Callable[[Value, Value, Value], Value]
Steps = Iterator[tuple[Pointer, Pointer]]
Operands = Callable[[Pointer, Pointer], tuple[Iterable[Value], Sequence[Value]]]  # a step's scalars and vectors
Places = Callable[[int, int], Pointer]  # where the sum of a scalar and a vector goes


def _row_groups(p: GemmArgs, weights: Pointer) -> Iterator[tuple[RowGroup, Pointer]]:
    """Each group, and where its packed weights start."""
    following = Variable(weights.address)
    for index in loop(p.tables.row_group_count):
        group, first = read(RowGroup, p.tables.row_groups, index), Pointer(following.get())
        following.set((first + group.rows * group.tap_count * p.run).address)
        yield group, first


class Walk(NamedTuple):
    """The way of one tile through the staged input and the weights."""

    p: GemmArgs
    box: Box
    group: RowGroup
    pixel: Int
    weights: Pointer
    stride: int
    words: tuple[Int, Int]  # the first and the stop, of each tap

    def word(self, t: Value, index: Int) -> tuple[Pointer, Pointer]:
        """Of one of the group's taps."""
        p, tap = self.p, read(Tap, self.p.tables.taps, self.group.first_tap + t)
        offset = self.pixel + dot(tap, (p.scratch.plane_pitch, p.d.pitch, p.h.pitch, 1))
        source = Pointer(self.box.staged) + (offset + index * self.box.channel_pitch)
        return source, self.weights + (t * p.run + index) * self.stride

    def steps(self, taps: Iterable[Value], words: int = 1) -> Steps:
        for t in taps:
            source, first = self.word(t, self.words[0])
            weights = Variable(first.address)
            for index in loop(0, self.words[1] - self.words[0], words):
                yield source + index * self.box.channel_pitch, Pointer(weights)
                weights.set(weights + 4 * words * self.stride)


def _in_runs(steps: Steps, sums: Sums) -> Steps:
    """The same steps, with the sums put aside now and then, which keeps the rounding error of a long sum small."""
    pairs, count = [(total, Variable(0.0)) for totals in sums for total in totals], Variable(0)
    for step in steps:
        yield step
        count.set(count + 1)
        with when(count % _RUN == 0):
            for total, aside in pairs:
                aside.set(aside + total)
                total.set(0.0)
    for total, aside in pairs:
        total.set(aside + total)


def _widths(count: Value, widest: int, narrower: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Where tiles start, and how wide they are. Each width emits the body once."""
    whole = count // widest * widest
    for start in loop(0, whole + select(count - whole > max(narrower, default=0), 1, 0), widest):
        yield start, widest
    for below, width in pairwise([0, *narrower]):
        with when((count - whole > below) & (count - whole <= width)):
            yield whole, width


def _adders(walk: Walk, tile: MicroKernel) -> list[tuple[Walk, Adder]]:
    """The parts of a walk, and how each adds a scalar times a vector to a sum."""
    if tile.element != Element.QUADS:
        return [(walk, add_dots if tile.element else lambda total, scalar, vector: total + scalar * vector)]
    (first, stop), quads = walk.words, walk.p.depth - walk.p.pairs
    add = add_quads if tile.vector_axis else lambda total, weights, image: add_quads(total, image, weights)
    return [
        (walk._replace(words=(first, min_(stop, quads))), add),
        (walk._replace(words=(max_(first, quads), stop)), add_dots),
    ]


def _accumulate(sums: Sums, add: Adder, scalars: Iterable[Value], vectors: Sequence[Value]) -> None:
    for totals, scalar in zip(sums, scalars):
        factor = splat(scalar)
        for total, vector in zip(totals, vectors):
            total.set(add(total, factor, vector))


def _sum_up(walk: Walk, operands: Operands, across: int, down: int, target: Places, variant: MultiplyVariant) -> None:
    """A tile of `down` scalars by `across` vectors."""
    element, places = variant.tile.element, [(i, j) for i in range(down) for j in range(across)]

    def summed(tap: Value | None = None) -> Sums:
        """Over one of the group's taps, or all."""
        sums = [[Variable(splat(0 if element else 0.0)) for _ in range(across)] for _ in range(down)]
        for part, add in _adders(walk, variant.tile):
            steps = part.steps(loop(walk.group.tap_count) if tap is None else [tap])
            for step in _in_runs(steps, sums) if variant.long else steps:
                _accumulate(sums, add, *operands(*step))
        return sums

    if element != Element.ROUNDED:
        sums = summed()
        with when(walk.words[0] > 0):
            for i, j in places:
                sums[i][j].set(sums[i][j] + load(target(i, j)).cast("bitcast", sums[i][j].kind))
        for i, j in places:
            store(target(i, j), sums[i][j].cast("bitcast", ir.VECTOR))
        return
    with when(walk.group.tap_count == 0):
        for i, j in places:
            store(target(i, j), splat(0.0))
    for t in loop(walk.group.tap_count):  # each has its own steps, so its sums are scaled, and add up as floats
        sums = summed(t)
        for later in either(t > 0):
            scalars, vectors = operands(*walk.word(t, walk.p.depth))
            for i, scalar in enumerate(scalars):
                for j, vector in enumerate(vectors):
                    value = sums[i][j].cast("sitofp", ir.VECTOR) * vector * splat(scalar)
                    store(target(i, j), value + load(target(i, j)) if later else value)


def multiply(p: GemmArgs, box: Box, weights: Pointer, variant: MultiplyVariant) -> None:
    for group, first in _row_groups(p, weights):
        (_along_channels if variant.tile.vector_axis else _along_pixels)(p, box, group, first, variant)


def multiply_on_amx(p: GemmArgs, box: Box, weights: Pointer, variant: MultiplyVariant) -> None:
    """The weights of a tap lie as (16 words, row, word among those)."""
    rows, vectors, of_bytes = variant.tile.rows, variant.tile.pixels // LANES, variant.tile.element.is_exact
    depth, pitch, down = p.depth - p.pairs, p.scratch.sums_pitch, rows // amx.SIDE
    with amx.configured(depth):
        for group, first in _row_groups(p, weights):
            for start, width in _widths((box.pixels + LANES - 1) // LANES, vectors, range(1, vectors)):
                for row in loop(0, group.rows, rows):
                    walk = Walk(p, box, group, start * LANES, first + row * group.tap_count * p.run, rows, (0, depth))
                    sums = Pointer(box.sums) + ((group.first_row + row) * pitch + start * LANES)
                    steps = walk.steps(loop(group.tap_count), amx.SIDE)
                    amx.product(steps, box.channel_pitch, down, width, sums, pitch, of_bytes, variant.one_tap)
                    if of_bytes:
                        with when(p.pairs > 0):
                            _add_pairs(walk._replace(words=(depth, p.depth)), width, sums)


def _add_pairs(walk: Walk, width: int, target: Pointer) -> None:
    """What AMX's quads leave for the zero points."""
    rows, pitch = 8 if width <= 2 else 4, walk.p.scratch.sums_pitch
    for row in loop(0, walk.stride, rows):
        places = [[target + ((row + r) * pitch + v * LANES) for v in range(width)] for r in range(rows)]
        sums = [[Variable(load(place).cast("bitcast", ir.INDICES)) for place in own] for own in places]
        for t in loop(walk.group.tap_count):
            for index in loop(*walk.words):
                source, factors = walk.word(t, index)
                # Within its 16, a word is one float from the next, and not a tile's rows.
                factors += row * amx.SIDE - index % amx.SIDE * (walk.stride - 1)
                scalars = scalars_at(factors, range(0, rows * amx.SIDE, amx.SIDE))
                _accumulate(sums, add_dots, scalars, [load(source + v * LANES) for v in range(width)])
        for place, total in zip(chain(*places), chain(*sums)):
            store(place, total.cast("bitcast", ir.VECTOR))


def _along_pixels(p: GemmArgs, box: Box, group: RowGroup, first: Pointer, variant: MultiplyVariant) -> None:
    rows, vectors, packed = variant.tile.rows, variant.tile.pixels // LANES, variant.packed
    # In place, the next tile is what is far away. Staged, it is only the next few channels.
    ahead = select(p.in_place != 0, vectors * LANES, 8 * box.channel_pitch)

    def tile(start: Value, width: int, row: Value, words: tuple[Int, Int]) -> None:
        # Rows beyond an unpacked matrix repeat its last one.
        offsets = [r if packed else min_(row + r, box.outputs - 1) * p.weights.row for r in range(rows)]
        own, stride = (first + row * group.tap_count * p.run, rows) if packed else (first, p.weights.column)

        def operands(source: Pointer, factors: Pointer) -> tuple[Iterable[Value], Sequence[Value]]:
            if packed:
                prefetch(factors + _WEIGHTS_AHEAD)
            for v in range(0, width * LANES, LINE):
                prefetch(source + (ahead + v))
            return scalars_at(factors, offsets), [load(source + v * LANES) for v in range(width)]

        def target(r: int, v: int) -> Pointer:
            return Pointer(box.sums) + (group.first_row + row + r) * p.scratch.sums_pitch + (start + v) * LANES

        _sum_up(Walk(p, box, group, start * LANES, own, stride, words), operands, width, rows, target, variant)

    for start, width in _widths((box.pixels + LANES - 1) // LANES, vectors, range(1, vectors)):
        for word in loop(0, p.depth, p.slab):
            for row in loop(0, group.rows if packed else box.outputs, rows):
                tile(start, width, row, (word, min_(word + p.slab, p.depth)))


def _along_channels(p: GemmArgs, box: Box, group: RowGroup, first: Pointer, variant: MultiplyVariant) -> None:
    rows, pixels = variant.tile[:2]

    def tile(start: Value, width: int, row: Value) -> None:
        def operands(source: Pointer, factors: Pointer) -> tuple[Iterable[Value], Sequence[Value]]:
            for r in range(0, rows, LINE):
                prefetch(factors + (2 * _WEIGHTS_AHEAD + r))
            return scalars_at(source, range(width)), [load(factors + r) for r in range(0, rows, LANES)]

        walk = Walk(p, box, group, start, first + row * group.tap_count * p.run, rows, (0, p.depth))
        transposed = stack(width * rows, ir.FLOAT)
        _sum_up(walk, operands, rows // LANES, width, lambda i, v: transposed + (i * rows + v * LANES), variant)
        for output in loop(rows):
            target = Pointer(box.sums) + ((group.first_row + row + output) * p.scratch.sums_pitch + start)
            for i in range(width):
                target[i] = transposed[i * rows + output]

    for row in loop(0, group.rows, rows):
        for start, width in _widths(box.pixels, pixels, [w for w in (1, 2, 4, 6, 9) if w < pixels]):
            tile(start, width, row)
