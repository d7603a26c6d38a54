"""An AxisAlgorithm for each of D, H and W, fitted to a layer's channels: the GEMM's rows and its tables.

Take a deconvolution with a 4x4 kernel, stride 2 and pads 1, from 64 channels to 3, run directly. Each axis has
2 phases of 2 taps, so there are 4 products, each a sum over 2 x 2 taps and 64 channels. With a lead of 1, all four
read the same inputs, so they are one *row group*: 4 products x 3 outputs = 12 rows of sums, which fill two register
tiles of 6 rows. Three rows alone would have wasted half of one. The packed weights are then
2 tiles x 4 taps x 64 channels x 6 rows, in the order in which the micro-kernel reads them.
"""

import math
from collections import Counter
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import accumulate, product

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.gemm.axis import AxisAlgorithm, Read
from cvdnn_layers.cpu.gemm.microkernel import MicroKernel, VectorAxis, microkernels
from cvdnn_layers.cpu.gemm.rounding import words_for
from cvdnn_layers.cpu.gemm.task import Element, GemmTables, PlaneOffset, RowGroup, Tap
from cvdnn_layers.cpu.launch import ceil_div, odd_lines
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE

MAX_BLOCK = 36  # outputs; a block is a task, and threads need many
_SUFFIXES = "", ", 16 bits", ", 16 bits on AMX", ", 8 bits in pairs", ", 8 bits in quads", ", 8 bits on AMX"
SUFFIXES = dict(zip(Element, _SUFFIXES))
Axes = tuple[AxisAlgorithm, ...]
Groups = tuple[tuple[tuple[int, int], int], ...]  # how many row groups there are with so many products and taps


class Packing(Enum):
    PREPACKED = auto()  # once, and kept
    PER_TASK = auto()  # a block at a time, in scratch
    AS_STORED = auto()  # not at all: the micro-kernel reads a plain matrix


class Algorithm:
    """`channels` and `outputs` are those of one group. Outputs are computed `block` at a time, in tiles of `rows`.

    An input that arrives in words counts those as its channels. Only prepacked weights meet one that a task `rounds`.
    """

    def __init__(
        self, axes: Axes, channels: int, outputs: int, vector_axis: VectorAxis, prepacked: bool, element: Element
    ) -> None:
        self.axes, self.channels, self.outputs = axes, channels, outputs
        self.element, self.rounds = element, element == Element.ROUNDED and prepacked
        words = ceil_div(channels, amx.SIDE) * amx.SIDE if element.on_amx else channels
        self.words = words = words_for(channels) if self.rounds else words  # of one tap
        self.taps, self.transposed = math.prod(axis.kernel for axis in axes), axes[-1].transposed
        plain = self.taps == 1 and not self.transposed and vector_axis == VectorAxis.PIXELS and not element.on_amx
        self.packing = Packing.PREPACKED if prepacked else Packing.AS_STORED if plain else Packing.PER_TASK
        self.planes = math.prod(len(axis.offsets) * axis.transform.points for axis in axes)
        self.products = math.prod(len(axis.products) for axis in axes)
        self.winograd = any(axis.transform.points > 1 for axis in axes)
        self.combined = self.winograd or axes[-1].phases > 1
        groups = _row_groups(axes)
        self.terms = channels * max(taps for (_, taps), _ in groups)  # of the longest sum
        per_task = self.packing is Packing.PER_TASK
        self.tile, self.block = _blocking(groups, words, outputs, self.planes, vector_axis, element, per_task)
        self.rows, self.blocks = self.tile.rows, ceil_div(outputs, self.block)
        tiles = {group: ceil_div(group[0] * self.block, self.rows) * count for group, count in groups}
        self.tiles = sum(tiles.values())  # in a block
        self.steps = sum(count * taps for (_, taps), count in tiles.items()) * words  # of those tiles together
        self.run = words  # the room, in words, that one tap of one tile has among the packed weights
        if per_task:  # all runs are written at once, so they must fall into different sets of the cache
            self.run = odd_lines(words * min(self.rows, LINE)) // min(self.rows, LINE)
        self.weights = self.blocks * self.steps * self.rows  # once packed
        self.key = *[(axis.key, axis.kernel) for axis in axes], channels, outputs, vector_axis, self.transposed, element

    def row_pitch(self, width: int) -> int:
        """Of a box, with its halo. AMX takes twice as long to load a row that lies in two cache lines.

        The pitch must stay a multiple of the dilation, since the tiles of a whole flat row interlock in such runs.
        """
        w, gap = self.axes[-1], -width % LINE
        if self.element.on_amx and self.planes > 1 and not w.halo and 3 * gap <= width:
            return width + gap * (gap % w.transform.dilation == 0)
        return width + w.halo

    @cached_property
    def name(self) -> str:
        transforms = [axis.transform for axis in self.axes if axis.transform.points > 1]
        phases = math.prod(axis.phases for axis in self.axes)
        tiles, taps = ("x".join(str(transform[i]) for transform in transforms) for i in (0, 1))
        plain = "gemm" if self.steps <= self.tiles * self.words else "direct"
        name = (f"winograd F({tiles}, {taps})" if transforms else plain) + (f", {phases} phases" if phases > 1 else "")
        return name + SUFFIXES[self.element]

    @cached_property
    def _alike(self) -> list[tuple[tuple[tuple[Read, ...], ...], list[tuple[int, ...]]]]:
        """Each row group's reads along each axis, and its products.

        Groups that read the same planes come one after another, and find them in the cache.
        """
        alike: dict[tuple[tuple[Read, ...], ...], list[tuple[int, ...]]] = {}
        for index in np.ndindex(*[len(axis.products) for axis in self.axes]):
            reads = tuple(axis.products[i] for axis, i in zip(self.axes, index))
            alike.setdefault(reads if all(reads) else ((), (), ()), []).append(index)
        return sorted(alike.items())

    @cached_property
    def reads(self) -> list[Array]:
        """For each row group that has taps, [product, tap]: the index of its weight among the transformed ones."""
        starts = [[0, *accumulate(map(len, axis.products))] for axis in self.axes]
        counts, found = [own[-1] for own in starts], []
        for reads, members in self._alike:
            if all(reads):
                firsts = [[own[i] for i in axis] for own, axis in zip(starts, zip(*members))]
                within = np.ravel_multi_index(np.indices([len(own) for own in reads]).reshape(3, -1), counts)
                found.append(np.ravel_multi_index(firsts, counts)[:, None] + within)
        return found

    @cached_property
    def tables(self) -> GemmTables:
        _, along_h, along_w = self.axes
        groups, taps, row = list[RowGroup](), list[Tap](), 0
        product_rows = np.zeros([len(axis.products) for axis in self.axes], np.int64)
        for reads, members in self._alike:
            first_tap, apart = len(taps), self.block * all(reads)
            for d, h, w in product(*reads):
                offset = (d.offset * len(along_h.offsets) + h.offset) * len(along_w.offsets) + w.offset
                plane = (offset * along_h.transform.points + h.point) * along_w.transform.points + w.point
                taps.append(Tap(plane, shift_d=d.shift, shift_h=h.shift, shift_w=w.shift))
            product_rows[tuple(zip(*members))] = row + np.arange(len(members)) * apart
            rows = ceil_div(len(members) * apart or self.block, self.rows) * self.rows
            groups.append(RowGroup(first_row=row, rows=rows, first_tap=first_tap, tap_count=len(taps) - first_tap))
            row += rows
        planes = [PlaneOffset(*offset) for offset in product(*[axis.offsets for axis in self.axes])]
        order = np.argsort([index for own in self.reads for index in own.flat])
        return GemmTables(
            row_groups=np.array(groups, np.int64),
            row_group_count=len(groups),
            taps=np.array(taps, np.int64),
            planes=np.array(planes, np.int64),
            plane_count=len(planes),
            product_rows=product_rows,
            weight_places=order.astype(np.int64) * self.run * self.rows,
        )


def _row_groups(axes: Axes) -> Groups:
    groups = Counter({(1, 1): 1})
    for axis in axes:
        before, groups = groups, Counter()
        for ((products, taps), count), (reads, alike) in product(before.items(), axis.classes.items()):
            groups[(products * alike, taps * len(reads)) if reads and taps else (1, 0)] += count
    if (1, 0) in groups:
        groups[1, 0] = 1  # all products without taps share one block of zeros
    return tuple(groups.items())


@lru_cache(1024)
def _blocking(
    groups: Groups, channels: int, outputs: int, planes: int, vector_axis: VectorAxis, element: Element, one_tile: bool
) -> tuple[MicroKernel, int]:
    """The tile and the outputs per block that waste the least. With few outputs, phases fill the rows."""

    def cycles(choice: tuple[MicroKernel, int]) -> float:
        tile, block = choice
        tiles = [(ceil_div(products * block, tile.rows) * count, taps) for (products, taps), count in groups]
        step = tile.cycles(tile.pixels) * LANES / tile.pixels
        work = sum(count * (taps * channels * step + tile.rows) for count, taps in tiles)
        # Every block reads all of the staged input again, and a large block's sums leave the cache.
        reread = planes * channels * (2.0 if planes * channels * tile.pixels * 4 > TARGET.l2_bytes else 0.02)
        sums = sum(count for count, _ in tiles) * tile.rows
        return ceil_div(outputs, block) * (work + reread + sums * sums / 400)

    tiles = microkernels(vector_axis, element)
    if one_tile:  # a task packs vectors of the outputs of one product
        blocks = [(tile, tile.rows) for tile in tiles if tile.rows >= 4 and tile.rows.bit_count() == 1]
    else:
        sizes = {tile: (tile.rows, 2 * tile.rows, 4 * tile.rows, 1, 2, 4, 8, outputs) for tile in tiles}
        blocks = [(tile, min(size, outputs)) for tile in tiles for size in sizes[tile] if size <= MAX_BLOCK]
    return min(blocks, key=cycles)


algorithm_for = lru_cache(2048)(Algorithm)
