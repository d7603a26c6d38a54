"""The micro-kernel: register tiles over a box, under Convolution, Deconvolution and MatMul.

sums[row, pixel] = the sum over taps and channels of weight[row, tap, channel] * staged[tap, channel, pixel]
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.gemm.task import Box, GemmArgs, RowGroup, Tap
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.cpu.tile import RegisterTile, most_vectors, step_cycles, tile_widths
from cvdnn_layers.jit import amx, ir
from cvdnn_layers.jit.ir import Int, Pointer, Value, Variable, dot, either, loop, max_, min_, select, when
from cvdnn_layers.jit.records import read
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE, load, prefetch, scalars_at, splat, store

_WEIGHTS_AHEAD = 512  # floats
AMX_LOAD = 0.9  # of a register, as a share of a product's cycles


class MicroKernel(NamedTuple):
    rows: int
    pixels: int
    format: Format = FLOATS

    def cycles(self, pixels: int) -> float:
        """For one tap of one word, over this many pixels."""
        if self.format.on_amx:
            down = self.rows // amx.SIDE
            vectors = ceil_div(pixels, LANES)
            loads = vectors + down * ceil_div(pixels, self.pixels)
            return max(down * vectors, loads * AMX_LOAD) * TARGET.costs.amx_product / amx.SIDE
        whole, rest = divmod(pixels, self.pixels)
        return whole * self._step_cycles(self.pixels) + (self._step_cycles(rest) if rest else 0)

    def _step_cycles(self, width: int) -> float:
        return step_cycles(self.format, self.rows, ceil_div(width, LANES))


def microkernels(format: Format) -> list[MicroKernel]:
    if format.on_amx:  # four registers of sums: two by two, or in a row
        return [MicroKernel(down * amx.SIDE, 4 // down * amx.SIDE, format) for down in (2, 1)]
    return [
        MicroKernel(rows, min(most_vectors(format, rows), 4 if rows > 2 else 6) * LANES, format)
        for rows in (8, 6, 4, 9, 3, 2, 1)
        if most_vectors(format, rows) > 1
    ]


class MultiplyVariant(NamedTuple):
    tile: MicroKernel
    packed: bool  # the weights come in the order in which they are used. Others are a strided matrix, with one tap.
    long: bool  # the sums are put aside now and then
    one_tap: bool = False  # so AMX reads each staged word once for a tile


Steps = Iterator[tuple[Pointer, Pointer]]
Operands = Callable[[Pointer, Pointer], tuple[Iterable[Value], Sequence[Value]]]  # a step's scalars and vectors
Places = Callable[[int, int], Pointer]  # where the sum of a scalar and a vector goes


def _row_groups(p: GemmArgs, weights: Pointer) -> Iterator[tuple[RowGroup, Pointer]]:
    """Each group, and where its packed weights start."""
    following = Variable(weights.address)
    for index in loop(p.tables.row_group_count):
        group = read(RowGroup, p.tables.row_groups, index)
        first = Pointer(following.get())
        following.set((first + group.rows * group.tap_count * p.run).address)
        yield group, first


class TileWalk(NamedTuple):
    """The way of one tile through the staged input and the weights."""

    p: GemmArgs
    box: Box
    group: RowGroup
    pixel: Int
    weights: Pointer
    stride: int
    words: tuple[Int, Int]  # the first and the stop, of each tap

    def word(self, t: Value, index: Int) -> tuple[Pointer, Pointer]:
        """Of one of the group's taps: in the staged input, and in the weights."""
        p = self.p
        tap = read(Tap, p.tables.taps, self.group.first_tap + t)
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

    def parts(self, format: Format) -> list[tuple["TileWalk", Format]]:
        """The words in the format itself, and then any corrections."""
        if not format.corrections:
            return [(self, format)]
        first, stop = self.words
        border = self.p.depth - self.p.corrections
        return [
            (self._replace(words=(first, min_(stop, border))), format),
            (self._replace(words=(max_(first, border), stop)), format.corrections),
        ]


def _sum_up(
    walk: TileWalk, operands: Operands, across: int, down: int, target: Places, variant: MultiplyVariant
) -> None:
    """A tile of `down` words by `across` vectors."""
    format = variant.tile.format

    def summed(tap: Value | None = None) -> RegisterTile:
        """Over one of the group's taps, or all."""
        tile = RegisterTile(format, down, across)
        for part, part_format in walk.parts(format):
            steps = part.steps(loop(walk.group.tap_count) if tap is None else [tap])
            for step in tile.in_runs(steps) if variant.long else steps:
                tile.add(*operands(*step), part_format)
        return tile

    if not format.step_words:
        tile = summed()
        with when(walk.words[0] > 0):  # an earlier slab has left its sums
            for i, j, total in tile:
                total.set(total + load(target(i, j)).cast("bitcast", total.kind))
        for i, j, total in tile:
            store(target(i, j), total.cast("bitcast", ir.VECTOR))
        return
    with when(walk.group.tap_count == 0):
        for i, j in product(range(down), range(across)):
            store(target(i, j), splat(0.0))
    for t in loop(walk.group.tap_count):  # each has its own steps, so its sums are scaled, and add up as floats
        tile = summed(t)
        for later in either(t > 0):
            word_steps, vector_steps = operands(*walk.word(t, walk.p.depth))
            for i, word_step in enumerate(word_steps):
                for j, vector_step in enumerate(vector_steps):
                    value = tile.rescaled(i, j, word_step, vector_step)
                    store(target(i, j), value + load(target(i, j)) if later else value)


def multiply(p: GemmArgs, box: Box, weights: Pointer, variant: MultiplyVariant) -> None:
    if variant.tile.format.on_amx:
        _on_amx(p, box, weights, variant)
        return
    for group, first in _row_groups(p, weights):
        _on_vectors(p, box, group, first, variant)


def _on_amx(p: GemmArgs, box: Box, weights: Pointer, variant: MultiplyVariant) -> None:
    """The weights of a tap lie as (16 words, row, word among those)."""
    rows, pixels, format = variant.tile
    vectors = pixels // LANES
    depth = p.depth - p.corrections
    pitch = p.scratch.sums_pitch
    with amx.configured(depth):
        for group, first in _row_groups(p, weights):
            for start, width in tile_widths((box.pixels + LANES - 1) // LANES, vectors, range(1, vectors)):
                for row in loop(0, group.rows, rows):
                    walk = TileWalk(
                        p, box, group, start * LANES, first + row * group.tap_count * p.run, rows, (0, depth)
                    )
                    sums = Pointer(box.sums) + ((group.first_row + row) * pitch + start * LANES)
                    steps = walk.steps(loop(group.tap_count), amx.SIDE)
                    down = rows // amx.SIDE
                    amx.product(steps, box.channel_pitch, down, width, sums, pitch, format.is_exact, variant.one_tap)
                    if format.corrections:
                        with when(p.corrections > 0):
                            _correct(walk._replace(words=(depth, p.depth)), format.corrections, width, sums)


def _correct(walk: TileWalk, format: Format, width: int, target: Pointer) -> None:
    """Add what AMX's quads leave for the zero points."""
    rows = 8 if width <= 2 else 4
    pitch = walk.p.scratch.sums_pitch
    for row in loop(0, walk.stride, rows):
        places = [[target + ((row + r) * pitch + v * LANES) for v in range(width)] for r in range(rows)]
        tile = RegisterTile(format, rows, width)
        for r, v, total in tile:
            total.set(load(places[r][v]).cast("bitcast", total.kind))
        for t in loop(walk.group.tap_count):
            for index in loop(*walk.words):
                source, factors = walk.word(t, index)
                # Within its 16, a word is one float from the next, and not a tile's rows.
                factors += row * amx.SIDE - index % amx.SIDE * (walk.stride - 1)
                words = scalars_at(factors, range(0, rows * amx.SIDE, amx.SIDE))
                tile.add(words, [load(source + v * LANES) for v in range(width)])
        for r, v, total in tile:
            store(places[r][v], total.cast("bitcast", ir.VECTOR))


def _on_vectors(p: GemmArgs, box: Box, group: RowGroup, first: Pointer, variant: MultiplyVariant) -> None:
    rows = variant.tile.rows
    vectors = variant.tile.pixels // LANES
    # In place, the next tile is what is far away. Staged, it is only the next few channels.
    ahead = select(p.in_place != 0, vectors * LANES, 8 * box.channel_pitch)

    def tile(start: Value, width: int, row: Value, words: tuple[Int, Int]) -> None:
        offsets: Sequence[Int]
        if variant.packed:
            offsets = range(rows)
            weights, stride = first + row * group.tap_count * p.run, rows
        else:  # rows beyond the matrix repeat its last one
            offsets = [min_(row + r, box.outputs - 1) * p.weights.row for r in range(rows)]
            weights, stride = first, p.weights.column

        def operands(source: Pointer, factors: Pointer) -> tuple[Iterable[Value], Sequence[Value]]:
            if variant.packed:
                prefetch(factors + _WEIGHTS_AHEAD)
            for v in range(0, width * LANES, LINE):
                prefetch(source + (ahead + v))
            return scalars_at(factors, offsets), [load(source + v * LANES) for v in range(width)]

        def target(r: int, v: int) -> Pointer:
            return Pointer(box.sums) + (group.first_row + row + r) * p.scratch.sums_pitch + (start + v) * LANES

        _sum_up(TileWalk(p, box, group, start * LANES, weights, stride, words), operands, width, rows, target, variant)

    for start, width in tile_widths((box.pixels + LANES - 1) // LANES, vectors, range(1, vectors)):
        for word in loop(0, p.depth, p.slab):
            for row in loop(0, group.rows if variant.packed else box.outputs, rows):
                tile(start, width, row, (word, min_(word + p.slab, p.depth)))
