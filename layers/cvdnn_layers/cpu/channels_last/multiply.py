"""The GEMM on rows, from a band's words to its sums: see task.py.

A tile is some rows by some vectors of outputs. Each step broadcasts one word of each row, from where it lies, and
multiplies the panel's vectors for that word.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cvdnn_layers.cpu.channels_last.finishing import MatrixEnding, MatrixFinisher
from cvdnn_layers.cpu.channels_last.task import Band, RowArgs, RowTensors, Strip
from cvdnn_layers.cpu.formats.pairing import TRIPLE, Paired
from cvdnn_layers.cpu.formats.rows import RowBlock, RowCoding
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.cpu.tile import RegisterTile, Side
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.ir import (
    BOOL,
    FLOAT,
    VECTOR,
    Int,
    Pointer,
    Value,
    Variable,
    loop,
    min_,
    raw,
    select,
    stack,
    unravel,
    when,
)
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE, first_lanes, interleave, load, prefetch, store

SLAB = 342 * TRIPLE  # words that are summed apart: their weights stay in the L2 cache, and the rounding error small
MAX_HEIGHT = 8  # each row takes a general register
LEFTOVER_HEIGHTS = 4, 2, 1
_WORDS_AHEAD = 16
_FINISHED_TOGETHER = 16  # rows


def tile_height(vectors: int, coding: RowCoding) -> int:
    """The most rows whose sums fit in the registers."""
    format = coding.format
    if format.on_amx:
        return 2 * amx.SIDE
    operands = 3 * vectors + 5 if isinstance(coding, Paired) else vectors + 1
    free = TARGET.registers - operands * format.operand_registers - format.product_registers * (format.rate < 2)
    return min(max(free // vectors, 1), MAX_HEIGHT)


class TileVariant(NamedTuple):
    coding: RowCoding
    vectors: int
    has_zero: bool
    ending: MatrixEnding | None  # to apply on the registers


def convert(p: RowArgs, band: Band, tensors: RowTensors, variant: RowCoding) -> None:
    for plane in loop(p.planes):
        for top in loop(0, band.rows, LANES):
            first = plane * p.scratch.plane_rows + top
            block = RowBlock(
                rows=min_(band.rows - top, LANES),
                source=Pointer(band.source) + first * band.source_pitch,
                source_pitch=band.source_pitch,
                target=Pointer(band.words) + first * band.pitch,
                target_pitch=band.pitch,
                terms=p.terms,
                words=p.words,
                header=Pointer(band.weights),
            )
            variant.convert(block)


class _Tile:
    """These rows of a strip."""

    def __init__(
        self, p: RowArgs, strip: Strip, tensors: RowTensors, variant: TileVariant, rows: Sequence[Int]
    ) -> None:
        self.registers = RegisterTile(variant.coding.format, len(rows), variant.vectors, broadcast=Side.IMAGE)
        self._coding = variant.coding
        self._width = variant.vectors * LANES
        self._leads = Pointer(strip.weights)
        self._weights = self._leads + variant.coding.leads * self._width
        self._rows = [Pointer(strip.words) + row * strip.pitch for row in rows]
        self._extras = [row + p.words for row in self._rows]
        self._zero = variant.coding.zero(tensors.zero if variant.has_zero else None)
        self._sums = [Pointer(strip.sums) + row * p.panel_width for row in rows]

    def _vectors(self, word: Int) -> list[Value]:
        return [load(self._weights + (word * self._width + i)) for i in range(0, self._width, LANES)]

    def _leads_of(self, vector: int) -> list[Value]:
        return [load(self._leads + (lead * self._width + vector * LANES)) for lead in range(self._coding.leads)]

    def open(self) -> None:
        for i, j, total in self.registers:
            total.set(self._coding.opening(self._extras[i], self._leads_of(j), self._zero))

    def add(self, index: Value, first: Int, stop: Int) -> None:
        """The words from `first` up to `stop`."""
        is_safe = self._is_safe()
        with when(is_safe & (Value(raw(first)) == 0)):
            self.open()
        paired = first
        if isinstance(self._coding, Paired):
            paired = first + select(is_safe, (stop - first) // TRIPLE * TRIPLE, 0)
            for word in self._steps(index, first, paired, TRIPLE):
                words = ([row[word + i] for i in range(TRIPLE)] for row in self._rows)
                self.registers.add_paired(words, [self._vectors(word + i) for i in range(TRIPLE)], self._coding.plus)
        for word in self._steps(index, paired, stop, 1):
            self.registers.add((row[word] for row in self._rows), self._vectors(word))

    def _steps(self, index: Value, first: Int, stop: Int, words: int) -> Iterator[Value]:
        """The first tiles of a strip also fetch the weights that come next, a cache line with each step."""
        lines = ceil_div(words * self._width, LINE)
        pace = select(index < lines, LINE, 0)
        later = Variable((self._weights + (stop * self._width + index * ((stop - first) // words) * pace)).address)
        for word in loop(first, stop, words):
            prefetch(Pointer(later), level=2)
            later.set((Pointer(later) + pace).address)
            for i in range(0, words * self._width, LINE):
                prefetch(self._weights + ((word + _WORDS_AHEAD) * self._width + i))
            yield word

    def _is_safe(self) -> Value:
        """If not, a paired tile is summed plainly, and opens with 0."""
        is_safe = Value(raw(1, BOOL))
        if isinstance(self._coding, Paired):
            for extras in self._extras:
                is_safe &= self._coding.is_safe(extras)
        return is_safe

    def add_stored(self) -> None:
        for i, j, total in self.registers:
            total.set(total + load(self._sums[i] + j * LANES).cast("bitcast", total.kind))

    def close(self) -> None:
        for i, j, total in self.registers:
            total.set(self._coding.closing(total, self._extras[i], self._leads_of(j)).cast("bitcast", total.kind))

    def store(self) -> None:
        for i, j, total in self.registers:
            store(self._sums[i] + j * LANES, total.cast("bitcast", VECTOR))


def multiply(p: RowArgs, strip: Strip, tensors: RowTensors, variant: TileVariant) -> None:
    """Into the strip's sums."""
    height = tile_height(variant.vectors, variant.coding)
    for first in loop(0, p.words, SLAB):
        stop = min_(first + SLAB, p.words)
        done = Variable(0)
        for rows in height, *[rows for rows in LEFTOVER_HEIGHTS if rows < height]:
            for top in loop(done.get(), strip.rows - rows + 1, rows):
                tile = _Tile(p, strip, tensors, variant, [top + i for i in range(rows)])
                tile.add(top // height, first, stop)
                with when(first > 0, likely=False):
                    tile.add_stored()
                with when(stop == p.words, likely=True):
                    tile.close()
                tile.store()
                done.set(top + rows)


def multiply_on_amx(p: RowArgs, strip: Strip, tensors: RowTensors, variant: TileVariant) -> None:
    """Into the strip's sums, and past its last row. What they open with is added afterwards."""
    coding = variant.coding
    width = variant.vectors * LANES
    weights = Pointer(strip.weights) + coding.leads * width
    with amx.configured():
        for top in loop(0, strip.rows, 2 * amx.SIDE):
            rows = Pointer(strip.words) + top * strip.pitch
            sums = Pointer(strip.sums) + top * p.panel_width
            steps = ((weights + word * width, rows + word) for word in loop(0, p.words, amx.SIDE))
            of_bytes = coding.format.is_exact
            amx.product(steps, width, 2, variant.vectors, sums, p.panel_width, of_bytes, image_pitch=strip.pitch)
    if coding.leads:
        for row in loop(strip.rows):
            tile = _Tile(p, strip, tensors, variant, [row])
            tile.open()
            tile.add_stored()
            tile.store()


def multiply_and_finish(p: RowArgs, strip: Strip, tensors: RowTensors, variant: TileVariant) -> None:
    """For sums of one slab at most. A tile that reaches past the last row repeats it."""
    assert variant.ending
    height = tile_height(variant.vectors, variant.coding)
    image, first_pixel = unravel(strip.first_row, [p.pixels])
    finisher = MatrixFinisher(variant.ending, tensors.y, tensors.epilogue, p.strides, image)
    for top in loop(0, strip.rows, height):
        rows = [top, *[min_(top + i, strip.rows - 1) for i in range(1, height)]]
        tile = _Tile(p, strip, tensors, variant, rows)
        for later in range(height, 2 * height):  # the next tile's
            for left in range(0, variant.vectors * LANES, LINE * 4 // variant.ending.dtype.itemsize):
                finisher.prefetch(first_pixel + top + later, strip.first_output + left)
        tile.add(top // height, 0, p.words)
        tile.close()
        for vector, column in enumerate(zip(*tile.registers.sums)):
            left = vector * LANES
            mask = first_lanes(strip.outputs - left) if vector == variant.vectors - 1 else None
            finish = finisher.column(first_pixel, strip.first_output + left, mask)
            for row, total in zip(rows, column):
                finish(row, total.cast("bitcast", VECTOR))


def finish(p: RowArgs, strip: Strip, tensors: RowTensors, variant: MatrixEnding) -> None:
    """From the strip's sums."""
    image, first_pixel = unravel(strip.first_row, [p.pixels])
    finisher = MatrixFinisher(variant, tensors.y, tensors.epilogue, p.strides, image)
    (_finish_planar if variant.is_planar else _finish_last)(p, strip, finisher, first_pixel)


def _finish_last(p: RowArgs, strip: Strip, finisher: MatrixFinisher, first_pixel: Value) -> None:
    for top in loop(0, strip.rows, _FINISHED_TOGETHER):
        for left in loop(0, strip.outputs, LANES):
            column = finisher.column(first_pixel, strip.first_output + left, first_lanes(strip.outputs - left))
            for row in loop(top, min_(top + _FINISHED_TOGETHER, strip.rows)):
                column(row, load(Pointer(strip.sums) + (row * p.panel_width + left)))


def _finish_planar(p: RowArgs, strip: Strip, finisher: MatrixFinisher, first_pixel: Value) -> None:
    square = stack(LANES * LANES, FLOAT)
    for left in loop(0, strip.outputs, LANES):
        for top in loop(0, strip.rows, LANES):
            rows = [load(Pointer(strip.sums) + ((top + i) * p.panel_width + left)) for i in range(LANES)]
            for i, vector in enumerate(interleave(rows)):
                store(square + i * LANES, vector)
            column = finisher.column(strip.first_output + left, first_pixel + top, first_lanes(strip.rows - top))
            for output in loop(min_(LANES, strip.outputs - left)):
                column(output, load(square + output * LANES))
