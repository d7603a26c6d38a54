"""Which way the GEMM on rows runs a layer: the number format, Winograd's transforms and the width of a panel.

The choice decides a result's last bits, so it depends on the layer and its sizes alone. Times are cycles of one core.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from cvdnn_layers.cpu.channels_last.multiply import tile_height
from cvdnn_layers.cpu.channels_last.packing import Panels
from cvdnn_layers.cpu.channels_last.winograd import Transforms
from cvdnn_layers.cpu.formats.base import WinogradSum
from cvdnn_layers.cpu.formats.pairing import TRIPLE, Paired
from cvdnn_layers.cpu.formats.rows import RowCoding
from cvdnn_layers.cpu.gemm.choice import WORTH_ROUNDING
from cvdnn_layers.cpu.gemm.winograd import Transform, noise_gain
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.jit.target import LANES, TARGET

COSTS = TARGET.costs
MAX_BAND = 96  # rows, unless the weights are so many that they should be read less often
BAND_BYTES = TARGET.l2_bytes * 3 // 4
TILE_CYCLES = 14  # to start and end a tile, beside its sums
STEP_CYCLES = 0.2  # for each word of a tile, beside its arithmetic
AMX_SUM_CYCLES = 3  # to store a vector of sums, and to correct it
WORTH_PAIRING = 1.02  # the speed-up that it must bring
MIN_PAIRED_WORDS = 48
PAIRED_SHARE = 0.8  # of a plain tile's time
GATHER_CYCLES = 1.5  # a vector
RUN_CYCLES = 3  # to start copying a run of taps
TRANSPOSE_CYCLES = 5  # a vector, to or from a planar tensor
FINISH_CYCLES = 2.0  # a vector
TRANSFORM_CYCLES = 3.8  # a vector of one of Winograd's planes, on the way in or out
WEIGHT_BYTES_PER_CYCLE = 8  # the first time that a pass reads them
REREAD_BYTES_PER_CYCLE = 60  # for each further band, if they do not stay in the L2 cache
MAX_WINOGRAD_BYTES = 5 << 20  # of one layer's packed weights


class RowProduct(NamedTuple):
    """What a way is wanted for."""

    codings: tuple[RowCoding, ...]
    groups: int
    channels: int  # of one group, and so are the outputs
    outputs: int
    kernel: tuple[int, ...]
    allows_winograd: bool
    is_pointwise: bool
    reads_planar: bool
    writes_planar: bool


class RowWay(NamedTuple):
    panels: Panels
    band: int  # rows, at most
    row_cycles: float  # of one group
    weight_cycles: float


def rows_of(transforms: Transforms, outs: Sequence[int]) -> int:
    """Of an output of (batch, d, h, w)."""
    return outs[0] * outs[1] * ceil_div(outs[2], transforms.h.tile) * ceil_div(outs[3], transforms.w.tile)


@lru_cache(4096)
def best_way(request: RowProduct, outs: tuple[int, ...]) -> RowWay:
    ways = [estimated(request, panels, rows_of(panels.transforms, outs)) for panels in candidates(request)]

    def cycles(way: RowWay) -> float:
        coding = way.panels.coding
        margin = (WORTH_ROUNDING if coding.format.is_rounded else 1) * (
            WORTH_PAIRING if isinstance(coding, Paired) else 1
        )
        return margin * (way.row_cycles * rows_of(way.panels.transforms, outs) + way.weight_cycles)

    return min(ways, key=cycles)


@lru_cache(1024)
def candidates(request: RowProduct) -> list[Panels]:
    offers = []
    taps = math.prod(request.kernel)
    for coding in request.codings:
        widest = min(_widest(coding), ceil_div(request.outputs, LANES))
        for transforms in _transforms(request, coding):
            panels = Panels(coding, transforms, widest, request.groups, request.outputs, request.channels, taps)
            if _is_possible(panels):
                # The width goes by a typical band, so that all sizes share one packing.
                narrower = panels._replace(vectors=max(widest - 1, 1))
                offers.append(min(panels, narrower, key=lambda form: _multiplying(form, MAX_BAND)))
    return offers


def _widest(coding: RowCoding) -> int:
    """The vectors of a panel."""
    if coding.format.on_amx:
        return 2
    return 4 if TARGET.registers > 16 and not isinstance(coding, Paired) else 3


def _is_possible(panels: Panels) -> bool:
    format = panels.coding.format
    transforms = panels.transforms
    if isinstance(panels.coding, Paired) and panels.words < MIN_PAIRED_WORDS:
        return False
    if transforms.planes == 1:
        return format.bears(panels.terms)
    gain = noise_gain(transforms.h) * noise_gain(transforms.w)
    fits = 4 * panels.groups * panels.group_words <= MAX_WINOGRAD_BYTES
    return fits and format.bears_winograd(WinogradSum(panels.terms, 1, gain, fraction_bits=None))


def _transforms(request: RowProduct, coding: RowCoding) -> Iterator[Transforms]:
    yield Transforms()
    if not request.allows_winograd or request.kernel[0] > 1 or request.is_pointwise:
        return

    def along(taps: int) -> list[Transform]:
        if taps == 1:
            return [Transform()]
        tiles = [tile for tile in (2, 4) if tile + taps - 1 <= 6]
        return [Transform(tile, taps, balanced=coding.format.is_rounded and tile + taps == 7) for tile in tiles]

    for h, w in product(*map(along, request.kernel[1:])):
        if h.tile <= w.tile or w.taps == 1:
            yield Transforms(h, w)


def estimated(request: RowProduct, panels: Panels, rows: int) -> RowWay:
    coding = panels.coding
    planes = panels.transforms.planes
    vectors = ceil_div(panels.outputs, LANES)
    band = _band(panels, rows)
    pixels = panels.transforms.h.tile * panels.transforms.w.tile
    finishing = pixels * vectors * (FINISH_CYCLES + TRANSPOSE_CYCLES * request.writes_planar)
    converting = coding.row_cycles + coding.vector_cycles * panels.terms / LANES if coding.converts else 0
    preparing = planes * converting + _gathering(request, panels)
    if planes > 1:
        finishing += planes * vectors * TRANSFORM_CYCLES
    weight_bytes = 4 * panels.group_words
    rereading = weight_bytes / band / REREAD_BYTES_PER_CYCLE if weight_bytes > TARGET.l2_bytes else 0
    row_cycles = planes * _multiplying(panels, band) / band + preparing + finishing + rereading
    return RowWay(panels, band, row_cycles, weight_bytes / WEIGHT_BYTES_PER_CYCLE)


def _band(panels: Panels, rows: int) -> int:
    """As many rows as stay in the cache, in whole tiles."""
    planes = panels.transforms.planes
    height = tile_height(panels.vectors, panels.coding)
    row_bytes = 4 * planes * (panels.words + panels.vectors * LANES)
    fitting = max(BAND_BYTES // row_bytes, 2 * height if planes > 1 else 4 * height)
    if 4 * panels.group_words < TARGET.l2_bytes // 2:
        fitting = min(fitting, MAX_BAND if planes == 1 else 2 * height)
    bands = max(round(rows / fitting + 0.2), 1)
    return min(ceil_div(rows, bands * height) * height, rows)


def _multiplying(panels: Panels, rows: int) -> float:
    """So many rows of one plane."""
    whole, rest = divmod(ceil_div(panels.outputs, LANES), panels.vectors)
    return whole * _panel_cycles(panels, panels.vectors, rows) + (_panel_cycles(panels, rest, rows) if rest else 0)


def _panel_cycles(panels: Panels, vectors: int, rows: int) -> float:
    coding = panels.coding
    height = tile_height(vectors, coding)
    if coding.format.on_amx:
        return ceil_div(rows, height) * height * vectors * (panels.words / coding.format.rate + AMX_SUM_CYCLES)
    paired = panels.words // TRIPLE * TRIPLE if isinstance(coding, Paired) else 0

    def tile(rows: int) -> float:
        loads = rows * COSTS.scalar_load + vectors * COSTS.scalar_load
        arithmetic = rows * vectors / coding.format.rate
        plain = max(arithmetic, loads, COSTS.fma_latency) + STEP_CYCLES
        pairing = max(arithmetic * PAIRED_SHARE, loads, COSTS.fma_latency * 2 / 3) + STEP_CYCLES
        return (
            paired * pairing + (panels.words - paired) * plain + TILE_CYCLES + rows * vectors * (1 + coding.leads / 2)
        )

    whole, rest = divmod(rows, height)
    return whole * tile(height) + sum(tile(part) for part in (4, 2, 1) if rest & part)


def _gathering(request: RowProduct, panels: Panels) -> float:
    """For one row."""
    if panels.transforms.planes > 1:
        return panels.transforms.planes * (ceil_div(request.channels, LANES) * TRANSFORM_CYCLES + 1)
    if request.reads_planar:
        return panels.terms / LANES * GATHER_CYCLES * 2 + ceil_div(panels.words, LANES) * TRANSPOSE_CYCLES
    if request.is_pointwise:
        return 0
    runs = math.prod(request.kernel if request.groups > 1 else request.kernel[:-1])
    return runs * (RUN_CYCLES + ceil_div(panels.words // runs, LANES) * GATHER_CYCLES)
