"""A scheme for each of D, H and W, fitted to a layer's channels: the GEMM's rows, tables and packed weights."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property, lru_cache
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.launch import address, ceil_div, flat, odd_lines
from cvdnn_layers.cpu.schemes import Scheme
from cvdnn_layers.kernels.boxes import Job, Tap
from cvdnn_layers.kernels.target import LANES, REGISTERS

CACHE_BYTES = 512 << 10  # what a task may keep in the L2 cache
LARGEST_BLOCK = 36  # outputs; a block is a task, and threads need many
VECTOR_LOAD = 1.7  # cycles: most vectors come from the L2 cache, and have a prefetch
_PACKED_AT_ONCE = 1 << 18  # weights


class Tile(NamedTuple):
    """The sums that stay in registers. Pixels run along the vectors; if it is `upright`, rows do."""

    rows: int
    pixels: int
    upright: bool = False

    def cycles(self, pixels: int) -> float:
        """One step over this many pixels: two FMAs or two scalar loads a cycle, and four cycles of latency."""
        whole, rest = divmod(pixels, self.pixels)
        total = 0.0
        for count, width in ((whole, self.pixels), (rest > 0, rest)):
            scalars, floats = (width, self.rows) if self.upright else (self.rows, width)
            vectors = ceil_div(floats, LANES)
            total += count * (max(scalars * vectors / 2, scalars / 2 + vectors * VECTOR_LOAD, 4) + 0.3)
        return total


def _widest(scalars: int, most: int) -> int:
    """The floats for which the sums, a row of vectors and a scalar fit in registers. SSE needs one for products too."""
    return min((REGISTERS - 1 - (LANES == 4)) // (scalars + 1), most) * LANES


TILES = [Tile(rows, _widest(rows, 4 if rows > 2 else 6)) for rows in (8, 6, 4, 9, 3, 2, 1) if _widest(rows, 2) > LANES]
UPRIGHT = Tile(2 * LANES, REGISTERS * 3 // 8, upright=True)


class _Tables(NamedTuple):
    jobs: Array
    taps: Array
    planes: Array
    product_rows: Array
    weight_places: Array  # for each transformed weight, where a task packs its run
    reads: list[Array]  # for each job, [product, tap]: the index of its weight among the transformed ones


class Algorithm:
    """`channels` and `outputs` are those of one group. Outputs are computed `block` at a time, in tiles of `rows`.

    A `lean` one keeps no packed weights. Each task packs its own, unless the tile can read them `as_stored`.
    """

    def __init__(self, schemes: tuple[Scheme, ...], channels: int, outputs: int, upright: bool, lean: bool) -> None:
        self.schemes, self.channels, self.outputs, self.lean = schemes, channels, outputs, lean
        self.taps, self.transposed = math.prod(scheme.kernel for scheme in schemes), schemes[-1].transposed
        self.as_stored = lean and self.taps == 1 and not self.transposed and not upright
        self.packs_in_task = lean and not self.as_stored
        self.planes = math.prod(len(scheme.offsets) * scheme.form.points for scheme in schemes)
        self.products = math.prod(len(scheme.products) for scheme in schemes)
        self.winograd = any(scheme.form.points > 1 for scheme in schemes)
        self.combined = self.winograd or schemes[-1].phases > 1
        jobs = Counter({(1, 1): 1})  # how many there are with so many products and taps
        for scheme in schemes:
            before, jobs = jobs, Counter()
            for ((products, taps), count), (reads, alike) in product(before.items(), scheme.classes.items()):
                jobs[(products * alike, taps * len(reads)) if reads and taps else (1, 0)] += count
        if (1, 0) in jobs:
            jobs[1, 0] = 1  # all products without taps share one block of zeros
        self.jobs = jobs
        self.tile, self.block = _blocking(
            tuple(jobs.items()), channels, outputs, self.planes, upright, self.packs_in_task
        )
        self.rows, self.blocks = self.tile.rows, ceil_div(outputs, self.block)
        tiles = {job: ceil_div(job[0] * self.block, self.rows) * count for job, count in jobs.items()}
        self.tiles = sum(tiles.values())  # in a block
        self.steps = sum(count * taps for (_, taps), count in tiles.items()) * channels  # of those tiles together
        self.run = channels  # the room, in channels, that one tap of one tile has among the packed weights
        if self.packs_in_task:  # all runs are written at once, so they must fall into different sets of the cache
            self.run = odd_lines(channels * min(self.rows, 16)) // min(self.rows, 16)
        self.weights = self.blocks * self.steps * self.rows  # once packed
        self.key = (*[(scheme.key, scheme.kernel) for scheme in schemes], channels, outputs, upright, self.transposed)

    @cached_property
    def name(self) -> str:
        forms = [scheme.form for scheme in self.schemes if scheme.form.points > 1]
        phases = math.prod(scheme.phases for scheme in self.schemes)
        tiles, taps = ("x".join(str(form[i]) for form in forms) for i in (0, 1))
        plain = "gemm" if self.steps <= self.tiles * self.channels else "direct"
        return (f"winograd F({tiles}, {taps})" if forms else plain) + (f", {phases} phases" if phases > 1 else "")

    @cached_property
    def tables(self) -> _Tables:
        _, along_h, along_w = self.schemes
        starts = [[0, *accumulate(map(len, scheme.products))] for scheme in self.schemes]
        counts, points = [own[-1] for own in starts], along_h.form.points * along_w.form.points
        alike: dict[Any, list[tuple[int, ...]]] = {}
        for index in np.ndindex(*[len(scheme.products) for scheme in self.schemes]):
            reads = tuple(scheme.products[i] for scheme, i in zip(self.schemes, index))
            alike.setdefault(reads if all(reads) else ((), (), ()), []).append(index)
        jobs, taps, weights, row = [], list[Tap](), [], 0
        product_rows = np.zeros([len(scheme.products) for scheme in self.schemes], np.int64)
        # Jobs that read the same planes come one after another, and find them in the cache.
        for reads, members in sorted(alike.items()):
            first_tap, apart = len(taps), self.block * all(reads)
            for d, h, w in product(*reads):
                plane = (d[0] * len(along_h.offsets) + h[0]) * len(along_w.offsets) + w[0]
                taps.append(Tap(plane * points + h[1] * along_w.form.points + w[1], d[2], h[2], w[2]))
            product_rows[tuple(zip(*members))] = row + np.arange(len(members)) * apart
            rows = ceil_div(len(members) * apart or self.block, self.rows) * self.rows
            jobs.append(Job(row, rows, first_tap, len(taps) - first_tap))
            row += rows
            if apart:
                firsts = np.ravel_multi_index(
                    [[own[i] for i in axis] for own, axis in zip(starts, zip(*members))], counts
                )
                within = np.ravel_multi_index(np.indices([len(own) for own in reads]).reshape(3, -1), counts)
                weights.append(firsts[:, None] + within)
        planes = list(product(*[scheme.offsets for scheme in self.schemes]))
        places = np.argsort(flat(own.ravel() for own in weights)) * self.run * self.rows
        tables = jobs, taps, planes, product_rows, places
        return _Tables._make([*[np.array(table, np.int64) for table in tables], weights])

    @cached_property
    def fields(self) -> tuple[int, ...]:
        """Those of boxes.Problem that hold for any size, after the kernels."""
        t, schemes = self.tables, self.schemes
        return (
            *(address(t.jobs), len(t.jobs), address(t.taps), address(t.planes), len(t.planes), address(t.product_rows)),
            *(address(t.weight_places), self.block, self.run),
            *[value for own in zip(*[(s.step, s.phases, s.halo, s.form.tile) for s in schemes]) for value in own],
        )

    def pack(self, weights: Array) -> Array:
        """From the layer's own order to (group, the order in which the tile reads them)."""
        sides = (self.channels, self.outputs) if self.transposed else (self.outputs, self.channels)
        weights = weights.reshape(-1, *sides, *[scheme.kernel for scheme in self.schemes])
        weights, groups = weights.swapaxes(1, 1 + self.transposed), len(weights)
        packed = np.zeros((groups, self.blocks, self.steps * self.rows), np.float32)
        at_once = max(_PACKED_AT_ONCE // (groups * self.steps * self.rows or 1), 1)
        for first in range(0, self.blocks, at_once):
            target, start = packed[:, first : first + at_once], 0
            count = target.shape[1]
            part = _zero_padded(weights[:, first * self.block : (first + count) * self.block], 1, count * self.block)
            part = part.transpose(3, 4, 5, 0, 1, 2)
            with np.errstate(all="ignore"):
                for axis, scheme in enumerate(self.schemes):
                    part = scheme.transform(part, axis)
            part = part.reshape(-1, groups, count, self.block, self.channels)
            for reads in self.tables.reads:
                rows = part[reads].transpose(2, 3, 0, 4, 1, 5).reshape(groups, count, len(reads) * self.block, -1)
                tiles = ceil_div(rows.shape[2], self.rows)
                rows = _zero_padded(rows, 2, tiles * self.rows).reshape(groups, count, tiles, self.rows, -1)
                stop = start + rows[0, 0].size
                target[:, :, start:stop] = rows.swapaxes(3, 4).reshape(groups, count, -1)
                start = stop
        return packed.reshape(groups, -1)


def _zero_padded(array: Array, axis: int, size: int) -> Array:
    """The rows that this adds give sums that are never stored, so a NaN cannot spread through them."""
    missing = size - array.shape[axis]
    return np.pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)]) if missing else array


@lru_cache(1024)
def _blocking(jobs: Any, channels: int, outputs: int, planes: int, upright: bool, one_tile: bool) -> tuple[Tile, int]:
    """The tile and the outputs per block that waste the least. With few outputs, phases fill the rows."""

    def cycles(choice: tuple[Tile, int]) -> float:
        tile, block = choice
        tiles = [(ceil_div(products * block, tile.rows) * count, taps) for (products, taps), count in jobs]
        step = tile.cycles(tile.pixels) * LANES / tile.pixels
        work = sum(count * (taps * channels * step + tile.rows) for count, taps in tiles)
        # Every block reads all of the staged input again, and a large block's sums leave the cache.
        reread = planes * channels * (2.0 if planes * channels * tile.pixels * 4 > CACHE_BYTES else 0.02)
        sums = sum(count for count, _ in tiles) * tile.rows
        return ceil_div(outputs, block) * (work + reread + sums * sums / 400)

    tiles = [UPRIGHT] if upright else TILES
    if one_tile:  # kernels/weights.py fills its vectors with the outputs of one product
        blocks = [(tile, tile.rows) for tile in tiles if tile.rows >= 4 and tile.rows.bit_count() == 1]
    else:
        sizes = {tile: (tile.rows, 2 * tile.rows, 4 * tile.rows, 1, 2, 4, 8, outputs) for tile in tiles}
        blocks = [(tile, min(size, outputs)) for tile in tiles for size in sizes[tile] if size <= LARGEST_BLOCK]
    return min(blocks, key=cycles)


algorithm_for = lru_cache(2048)(Algorithm)
