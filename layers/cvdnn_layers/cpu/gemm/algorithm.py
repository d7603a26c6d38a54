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
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.gemm.axis import AxisAlgorithm, Read
from cvdnn_layers.cpu.gemm.microkernel import MicroKernel, microkernels
from cvdnn_layers.cpu.gemm.task import GemmTables, PlaneOffset, RowGroup, Tap
from cvdnn_layers.cpu.launch import ceil_div, odd_lines
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE

MAX_BLOCK = 36  # outputs; a block is a task, and threads need many
# Cycles by which a block is chosen, for one vector of pixels.
NEAR_REREAD = 0.02  # every block reads each staged word again: from the L2 cache,
FAR_REREAD = 2.0  # or from beyond it
CROWDING_ROWS = 20  # a large block's sums leave the cache, at the square of its rows over these
Axes = tuple[AxisAlgorithm, ...]


class GroupKind(NamedTuple):
    """Of a row group."""

    products: int
    taps: int


Groups = tuple[tuple[GroupKind, int], ...]  # how many there are of each kind
_ZEROS = GroupKind(products=1, taps=0)  # all products without taps share one block of zeros


class Packing(Enum):
    PREPACKED = auto()  # once, and kept
    PER_TASK = auto()  # a block at a time, in scratch
    AS_STORED = auto()  # not at all: the micro-kernel reads a plain matrix


class Algorithm:
    """`channels` and `outputs` are those of one group. Outputs are computed `block` at a time, in tiles of `rows`.

    An input that arrives in words counts those as its channels. Only prepacked weights meet one that a task `rounds`.
    """

    def __init__(self, axes: Axes, channels: int, outputs: int, prepacked: bool, format: Format) -> None:
        self.axes = axes
        self.channels = channels
        self.outputs = outputs
        self.format = format
        self.transposed = axes[-1].transposed
        self.taps = math.prod(axis.kernel for axis in axes)
        self.planes = math.prod(len(axis.offsets) * axis.transform.points for axis in axes)
        self.products = math.prod(len(axis.products) for axis in axes)
        self.winograd = any(axis.transform.points > 1 for axis in axes)
        self.combined = self.winograd or axes[-1].phases > 1
        self.key = *[(axis.key, axis.kernel) for axis in axes], channels, outputs, self.transposed, format

        self.rounds = prepacked and format.step_words > 0
        words = format.words(channels) if self.rounds else channels
        self.words = ceil_div(words, format.abreast) * format.abreast  # of one tap, among the packed weights
        is_plain = self.taps == 1 and not self.transposed and format.abreast == 1
        self.packing = Packing.PREPACKED if prepacked else Packing.AS_STORED if is_plain else Packing.PER_TASK
        per_task = self.packing is Packing.PER_TASK

        groups = _row_groups(axes)
        self.terms = channels * max(kind.taps for kind, _ in groups)  # of the longest sum
        self.tile, self.block = _blocking(groups, self.words, outputs, self.planes, format, per_task)
        self.rows = self.tile.rows
        self.blocks = ceil_div(outputs, self.block)
        tiles = {kind: ceil_div(kind.products * self.block, self.rows) * count for kind, count in groups}
        self.tiles = sum(tiles.values())  # in a block
        self.steps = sum(count * kind.taps for kind, count in tiles.items()) * self.words  # of those tiles together
        self.weights = self.blocks * self.steps * self.rows  # once packed
        self.run = self.words  # the room, in words, that one tap of one tile has among the packed weights
        if per_task:  # all runs are written at once, so they must fall into different sets of the cache
            self.run = odd_lines(self.words * min(self.rows, LINE)) // min(self.rows, LINE)

    def row_pitch(self, width: int) -> int:
        """Of a box, with its halo, or aligned as the format likes it where that wastes little.

        The pitch must stay a multiple of the dilation, since the tiles of a whole flat row interlock in such runs.
        """
        w = self.axes[-1]
        gap = -width % self.format.row_alignment
        if self.planes > 1 and not w.halo and 3 * gap <= width and gap % w.transform.dilation == 0:
            return width + gap
        return width + w.halo

    @cached_property
    def fraction_bits(self) -> list[int]:
        """For each axis, those that keep the transformed weights of an exact format whole."""
        if not self.format.is_exact:
            return [0] * len(self.axes)
        return [axis.transform.fraction_bits or 0 for axis in self.axes]

    @cached_property
    def name(self) -> str:
        if transforms := [axis.transform for axis in self.axes if axis.transform.points > 1]:
            tiles = "x".join(str(transform.tile) for transform in transforms)
            taps = "x".join(str(transform.taps) for transform in transforms)
            name = f"winograd F({tiles}, {taps})"
        else:
            name = "gemm" if self.steps <= self.tiles * self.words else "direct"
        phases = math.prod(axis.phases for axis in self.axes)
        return name + (f", {phases} phases" if phases > 1 else "") + self.format.suffix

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
        counts = [along[-1] for along in starts]
        indices = []
        for reads, members in self._alike:
            if all(reads):
                firsts = [[along[i] for i in products] for along, products in zip(starts, zip(*members))]
                within = np.ravel_multi_index(np.indices(list(map(len, reads))).reshape(3, -1), counts)
                indices.append(np.ravel_multi_index(firsts, counts)[:, None] + within)
        return indices

    @cached_property
    def tables(self) -> GemmTables:
        _, along_h, along_w = self.axes
        groups: list[RowGroup] = []
        taps: list[Tap] = []
        row = 0
        product_rows = np.zeros([len(axis.products) for axis in self.axes], np.int64)
        for reads, members in self._alike:
            first_tap = len(taps)
            for d, h, w in product(*reads):
                offset = (d.offset * len(along_h.offsets) + h.offset) * len(along_w.offsets) + w.offset
                plane = (offset * along_h.transform.points + h.point) * along_w.transform.points + w.point
                taps.append(Tap(plane, shift_d=d.shift, shift_h=h.shift, shift_w=w.shift))
            apart = self.block if all(reads) else 0  # products without taps share their rows
            product_rows[tuple(zip(*members))] = row + np.arange(len(members)) * apart
            rows = ceil_div(max(len(members) * apart, self.block), self.rows) * self.rows
            groups.append(RowGroup(first_row=row, rows=rows, first_tap=first_tap, tap_count=len(taps) - first_tap))
            row += rows
        planes = [PlaneOffset(*offset) for offset in product(*[axis.offsets for axis in self.axes])]
        order = np.argsort([index for indices in self.reads for index in indices.flat])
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
    groups = Counter({GroupKind(products=1, taps=1): 1})
    for axis in axes:
        before = groups
        groups = Counter()
        for (kind, count), (reads, alike) in product(before.items(), axis.classes.items()):
            taps = kind.taps * len(reads)
            groups[GroupKind(kind.products * alike, taps) if taps else _ZEROS] += count
    if _ZEROS in groups:
        groups[_ZEROS] = 1
    return tuple(groups.items())


@lru_cache(1024)
def _blocking(
    groups: Groups, words: int, outputs: int, planes: int, format: Format, one_tile: bool
) -> tuple[MicroKernel, int]:
    """The tile and the outputs per block that waste the least. With few outputs, phases fill the rows."""

    def cycles(choice: tuple[MicroKernel, int]) -> float:
        tile, block = choice
        tiles = [(ceil_div(products * block, tile.rows) * count, taps) for (products, taps), count in groups]
        step = tile.cycles(tile.pixels) * LANES / tile.pixels
        work = sum(count * (taps * words * step + tile.rows) for count, taps in tiles)
        is_far = planes * words * tile.pixels * 4 > TARGET.l2_bytes
        reread = planes * words * (FAR_REREAD if is_far else NEAR_REREAD)
        rows = sum(count for count, _ in tiles) * tile.rows
        return ceil_div(outputs, block) * (work + reread + rows * rows / CROWDING_ROWS**2)

    tiles = microkernels(format)
    if one_tile:  # a task packs vectors of the outputs of one product
        blocks = [(tile, tile.rows) for tile in tiles if tile.rows >= 4 and tile.rows.bit_count() == 1]
    else:
        sizes = {tile: (tile.rows, 2 * tile.rows, 4 * tile.rows, 1, 2, 4, 8, outputs) for tile in tiles}
        blocks = [(tile, min(size, outputs)) for tile in tiles for size in sizes[tile] if size <= MAX_BLOCK]
    return min(blocks, key=cycles)


algorithm_for = lru_cache(2048)(Algorithm)
