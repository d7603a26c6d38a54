"""Winograd's transforms with channels along the vectors. Nothing is shuffled, and a small map wastes no lane.

With F(4x4, 3x3), a row is a tile of 4x4 outputs. Its 6x6 inputs become 36 points, each of which goes to a plane of its
own; after the products, 36 sums become the 16 outputs. The matrices are gemm/winograd.py's.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from cvdnn_layers.cpu.channels_last.task import Band, RowArgs, RowTensors, Strip
from cvdnn_layers.cpu.gemm.winograd import Transform, from_points, to_points
from cvdnn_layers.jit.ir import Int, Pointer, Value, Variable, loop, min_, repeat, select, stack, unravel
from cvdnn_layers.jit.records import call, stored
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, load, splat, store


class Transforms(NamedTuple):
    h: Transform = Transform()
    w: Transform = Transform()

    @property
    def planes(self) -> int:
        return self.h.points * self.w.points


def _along_both(
    function: Callable[[Transform, Sequence[Value]], list[Value]], transforms: Transforms, lines: list[list[Value]]
) -> Iterator[tuple[int, int, Value]]:
    """Each result, with its line and its column."""
    across = [function(transforms.w, line) for line in lines]
    for j, column in enumerate(zip(*across)):
        for i, value in enumerate(function(transforms.h, column)):
            yield i, j, value


def _runs(p: RowArgs, transforms: Transforms, first: Value, count: Value) -> Iterator[tuple[Value, list[Value], Value]]:
    """Tiles, as runs that lie side by side: the first one's index among these, its coordinates, and the count."""
    down = (p.source.h.out + transforms.h.tile - 1) // transforms.h.tile
    across = (p.source.w.out + transforms.w.tile - 1) // transforms.w.tile
    done = Variable(0)
    with repeat(lambda: done < count):
        item, line, column = unravel(first + done, [down, across])
        tiles = min_(across - column, count - done)
        yield done.get(), [item, line * transforms.h.tile, column * transforms.w.tile], tiles
        done.set(done + tiles)


def gather_tiles(p: RowArgs, band: Band, tensors: RowTensors, variant: Transforms) -> None:
    source, h, w = p.source, p.source.h, p.source.w
    zeros = Pointer(band.spare)
    for channel in loop(0, source.channels, LANES):
        store(zeros + channel, splat(0.0))
    pixels = stack(variant.planes)  # the address of each of a tile's inputs
    for first, (sheet, top, left), tiles in _runs(p, variant, band.first_row, band.rows):
        item, depth = unravel(sheet, [source.d.out])  # a volume's slices are convolved one by one
        z = depth - source.d.begin
        image = Pointer(tensors.x) + (item * source.item_stride + band.group * source.channels)
        for tile in loop(tiles):
            for i in loop(variant.h.points):
                y = top + i - h.begin
                for j in range(variant.w.points):
                    x = left + tile * variant.w.tile + j - w.begin
                    pixel = image + ((z * h.size + y) * w.size + x) * source.pixel_stride
                    is_inside = z.within(source.d.size) & y.within(h.size) & x.within(w.size)
                    pixels[i * variant.w.points + j] = select(is_inside, pixel.address, zeros.address)
            row = Pointer(band.source) + (first + tile) * band.source_pitch
            _transform_tile(pixels, source.channels, row, p.scratch.plane_rows * band.source_pitch, variant)


def _transform_tile(pixels: Pointer, channels: Int, row: Pointer, plane_pitch: Value, transforms: Transforms) -> None:
    width = transforms.w.points
    for channel in loop(0, channels, LANES):
        mask = first_lanes(channels - channel)
        starts = [Pointer(pixels[i]) + channel for i in range(transforms.planes)]
        lines = [[load(start, mask) for start in starts[i : i + width]] for i in range(0, len(starts), width)]
        for i, j, value in _along_both(to_points, transforms, lines):
            store(row + ((i * width + j) * plane_pitch + channel), value)


def combine_tiles(p: RowArgs, strip: Strip, tensors: RowTensors, variant: Transforms) -> None:
    """A run of tiles becomes so many lines of pixels, and each of those is finished."""
    h, w = p.source.h, p.source.w
    plane_pitch = p.scratch.plane_rows * p.panel_width
    for first, (item, top, left), tiles in _runs(p, variant, strip.first_row, strip.rows):
        line_pitch = tiles * variant.w.tile * p.panel_width
        for tile in loop(tiles):
            for output in loop(0, strip.outputs, LANES):
                sums = Pointer(strip.sums) + ((first + tile) * p.panel_width + output)
                target = Pointer(strip.spare) + (tile * variant.w.tile * p.panel_width + output)
                lines: list[list[Value]] = [[] for _ in range(variant.h.points)]
                for i, j in product(range(variant.h.points), range(variant.w.points)):
                    lines[i].append(load(sums + (i * variant.w.points + j) * plane_pitch))
                for i, j, value in _along_both(from_points, variant, lines):
                    store(target + (i * line_pitch + j * p.panel_width), value)
        for down in loop(min_(variant.h.tile, h.out - top)):
            line = strip._replace(
                first_row=(item * h.out + top + down) * w.out + left,
                rows=min_(tiles * variant.w.tile, w.out - left),
                sums=(Pointer(strip.spare) + down * line_pitch).address,
            )
            call(p.kernels.finish, p, stored(line), tensors)
