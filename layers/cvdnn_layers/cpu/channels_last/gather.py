"""Copying a band's rows to scratch, from an input of either layout. Padding is 0, or the zero point of bytes.

Stores are whole vectors. What spills over the end of a tap or a row is overwritten by the next one, or never read.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cvdnn_layers.cpu.channels_last.task import Band, RowArgs, RowTensors
from cvdnn_layers.jit.bytes import BYTES, joined, zero_point
from cvdnn_layers.jit.ir import VECTOR, Int, Number, Pointer, Value, Variable, loop, min_, repeat, select, unravel
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import LINE, interleave, lanes_within, load, prefetch, row_reader, store

_VECTORS_AHEAD = 4


class RowGathering(NamedTuple):
    has_zero: bool
    in_words: bool  # it moves floats, or bytes four at a time
    stride: int = 0  # along W in a planar input; 0 if it is too long to shuffle

    def at(self, address: Int) -> Pointer:
        return Pointer(address) if self.in_words else tensor(address, "void8")

    def padding(self, tensors: RowTensors) -> Number:
        if not self.has_zero:
            return 0
        zero = zero_point(tensors.zero) & 0xFF
        return (zero * 0x01010101).cast("bitcast", VECTOR) if self.in_words else zero.cast("trunc", BYTES)


def _lines(p: RowArgs, image: Pointer, depth: Value, line: Value) -> Iterator[tuple[Pointer, Value]]:
    """The input lines under one line of the output: where each starts, and its width, which is 0 in the padding."""
    d, h, w = p.source.d, p.source.h, p.source.w
    for tap_d in loop(d.kernel):
        z = depth * d.stride + tap_d * d.dilation - d.begin
        for tap_h in loop(h.kernel):
            y = line * h.stride + tap_h * h.dilation - h.begin
            is_inside = z.within(d.size) & y.within(h.size)
            yield image + (z * h.size + y) * w.size * p.source.pixel_stride, select(is_inside, w.size, 0)


def _runs(p: RowArgs, band: Band, longest: Int) -> Iterator[tuple[Value, list[Value], Value]]:
    """The band as runs within one line of the output: the first row's index in it, its coordinates, and the count."""
    source = p.source
    done = Variable(0)
    with repeat(lambda: done < band.rows):
        place = unravel(band.first_row + done, [source.d.out, source.h.out, source.w.out])
        count = min_(min_(source.w.out - place[-1], band.rows - done), longest)
        yield done.get(), place, count
        done.set(done + count)


def gather_last(p: RowArgs, band: Band, tensors: RowTensors, variant: RowGathering) -> None:
    source, w = p.source, p.source.w
    padding = variant.padding(tensors)
    # The taps of one line mostly lie end to end.
    is_one_run = (w.dilation == 1) & (source.channels == source.pixel_stride)
    runs = select(is_one_run, 1, w.kernel)
    length = select(is_one_run, w.kernel, 1) * source.channels
    for first, (item, depth, line, left), count in _runs(p, band, band.rows):
        offset = Variable(0)
        for start, width in _lines(p, variant.at(tensors.x) + item * source.item_stride, depth, line):
            for run in loop(runs):
                for pixel in loop(count):
                    column = (left + pixel) * w.stride + run * w.dilation - w.begin
                    begin = column * source.pixel_stride + band.group * source.channels
                    target = variant.at(band.source + (first + pixel) * band.source_pitch * 4) + offset
                    for i in loop(0, length, LANES):
                        inside = lanes_within(begin + i, width * source.pixel_stride)
                        store(target + i, load(start + (begin + i), inside, padding))
                offset.set(offset + length)


def gather_planar(p: RowArgs, band: Band, tensors: RowTensors, variant: RowGathering) -> None:
    """A vector of pixels for each term, and then those are transposed."""
    source, w = p.source, p.source.w
    padding = variant.padding(tensors)
    terms = variant.at(band.spare)
    for first, (item, depth, line, left), _ in _runs(p, band, LANES):
        image = variant.at(tensors.x) + (
            item * source.item_stride + band.group * source.channels * source.channel_stride
        )
        offset = Variable(0)
        for start, width in _lines(p, image, depth, line):
            for tap in loop(w.kernel):
                column = left * w.stride + tap * w.dilation - w.begin
                reader = row_reader(column, variant.stride or w.stride, width, padding)
                for channel in loop(source.channels):
                    plane = start + channel * source.channel_stride
                    for i in range(0, LANES * max(variant.stride, 1), LINE):
                        prefetch(plane + (column + (_VECTORS_AHEAD * LANES * variant.stride + i)))
                    store(terms + offset, reader(plane))
                    offset.set(offset + LANES)
        _transpose(terms, p.terms, Pointer(band.source) + first * band.source_pitch, band.source_pitch, variant)


def _transpose(terms: Pointer, count: Int, rows: Pointer, pitch: Value, variant: RowGathering) -> None:
    in_a_word = 1 if variant.in_words else 4

    def word(first: Value) -> Value:
        parts = [load(terms + (first + i) * LANES) for i in range(in_a_word)]
        return parts[0] if variant.in_words else joined(parts).cast("bitcast", VECTOR)

    for start in loop(0, count, in_a_word * LANES):
        square = interleave([word(start + i * in_a_word) for i in range(LANES)])
        for row, vector in enumerate(square):
            store(rows + (row * pitch + start // in_a_word), vector)
