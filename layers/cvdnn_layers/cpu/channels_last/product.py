"""The GEMM on rows, as a way to run a convolution or a matrix product whose weights are stored."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer
from cvdnn_layers.cpu.channels_last import gather, multiply, winograd
from cvdnn_layers.cpu.channels_last.cost import RowProduct, RowWay, best_way, rows_of
from cvdnn_layers.cpu.channels_last.finishing import MatrixEnding, OutputMatrices
from cvdnn_layers.cpu.channels_last.packing import Panels, WeightOrder, packer_for
from cvdnn_layers.cpu.channels_last.task import RowArgs, RowKernels, RowScratch, RowSource, RowTensors, multiply_rows
from cvdnn_layers.cpu.factors import Factors
from cvdnn_layers.cpu.formats import byte_codings, float_codings
from cvdnn_layers.cpu.formats.pairing import Paired
from cvdnn_layers.cpu.formats.rows import RowCoding
from cvdnn_layers.cpu.gemm.choice import rounded
from cvdnn_layers.cpu.launch import TASK_CYCLES, ceil_div, launch, odd_lines
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit.loader import kernel_for
from cvdnn_layers.jit.records import Kernel
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import MAX_SHUFFLED_STEP
from cvdnn_layers.layout import Layout, to_first
from cvdnn_layers.lowering import Declined, Launch, Packer
from cvdnn_layers.symbolic import opaque

SHORT_SUM = 64  # words: up to here, it pays to apply a short epilogue on the tile's registers
SHORT_EPILOGUE = 40  # terms
_QUICK_PRIMITIVES = "input", "constant", "add", "sub", "mul", "truediv", "maximum", "minimum", "rint", "from_bits"
MAX_TERMS = 1 << 20  # in a row: a band of them must fit in scratch
TASKS_EACH = 4  # for each thread, where the work allows
MAX_TASKS_EACH = 16  # up to here, a band's panels are shared out too
MIN_SHARED_ROWS = 48  # for each thread: multiplying so many hides the fetching of the weights


class _Shape(NamedTuple):
    request: RowProduct
    order: WeightOrder
    batch: int
    axes: tuple[Axis, ...]  # d, h, w
    dtype: np.dtype
    has_zero: bool
    matrices: OutputMatrices


def _codings(work: Work[Layer], dtype: np.dtype) -> tuple[RowCoding, ...]:
    facts = work.layer.facts
    if dtype != FLOAT32:
        return byte_codings(dtype, facts.centred_weights)
    pairs = work.options.winograd and TARGET.costs.spare_adders > 0
    return float_codings(rounds=facts.trained_weights and work.options.rounding, pairs=facts.trained_weights and pairs)


def matrix_product(work: Work[Layer], factors: Factors, order: WeightOrder) -> Way:
    """The input's last axis meets a stored matrix."""
    channels = factors.x.shape[-1]
    rows = factors.x.size // channels
    if work.output.rank == 1:
        as_a_row = work.output.reshaped((1, work.output.size))
        work = work._replace(outputs=[as_a_row], epilogue=work.epilogue.viewed(lambda shape: (1, *shape)))
    axes = [Axis(rows, rows, 1, 1, 1, 0, 0)]
    return _product(work, factors, order, 1, channels, axes, groups=1, layout=Layout(True, True))


def convolution(
    work: Work[Layer],
    factors: Factors,
    axes: Sequence[Axis],
    groups: int,
    layout: Layout,
    order: WeightOrder = WeightOrder.OUTPUTS_FIRST,
) -> Way:
    """The maps' shapes are as they lie."""
    batch, channels, *_ = to_first(factors.x.shape) if layout.reads_last else factors.x.shape
    return _product(work, factors, order, batch, channels, axes, groups, layout)


def _product(
    work: Work[Layer],
    factors: Factors,
    order: WeightOrder,
    batch: int,
    channels: int,
    axes: Sequence[Axis],
    groups: int,
    layout: Layout,
) -> Way:
    x = factors.x
    is_pointwise = all([axis.kernel == axis.stride == 1 and axis.size == axis.out and not axis.begin for axis in axes])
    pixels = math.prod([axis.size for axis in axes])
    if is_pointwise:
        axes = [Axis(pixels, pixels, 1, 1, 1, 0, 0)]
    axes = tuple(padded(axes, 3, UNIT_AXIS))
    if channels // groups * math.prod([axis.kernel for axis in axes]) > MAX_TERMS:
        raise Declined(f"its sums have more than {MAX_TERMS:,} terms")
    matrices = OutputMatrices.of(work.output, work.epilogue, layout.writes_last)
    reads_planar = not layout.reads_last and bool(pixels > 1)
    is_dense = all([axis.stride == axis.dilation == 1 for axis in axes]) and x.dtype == FLOAT32
    is_trained = work.options.winograd and not work.layer.facts.designed_weights
    whole_images = matrices.pixels % math.prod([axis.out for axis in axes]) == 0
    request = RowProduct(
        _codings(work, x.dtype),
        groups,
        channels=channels // groups,
        outputs=work.output.shape[-1 if layout.writes_last else 1] // groups,
        kernel=tuple([axis.kernel for axis in axes]),
        allows_winograd=is_dense and is_trained and not reads_planar and bool(whole_images),
        is_pointwise=is_pointwise,
        reads_planar=reads_planar,
        writes_planar=matrices.ending.is_planar,
    )
    shape = _Shape(request, order, batch, axes, x.dtype, factors.x_zero is not None, matrices)
    name, kernel, packer = _launch(shape, work.options.threads)
    tensors = RowTensors(x, work.output, factors.packed(packer), factors.x_zero, work.epilogue.operands)
    return Way(name, [step(kernel, tensors)])


@opaque
def _launch(shape: _Shape, threads: int) -> tuple[str, Launch, Packer]:
    request, matrices = shape.request, shape.matrices
    outs = shape.batch, *[axis.out for axis in shape.axes]
    way = best_way(request, rounded(outs, 3))
    panels = way.panels
    planes = panels.transforms.planes
    images = matrices.images if planes == 1 else 1
    rows = rows_of(panels.transforms, outs) // images
    cycles = request.groups * (way.row_cycles * rows * images + way.weight_cycles)
    panel_count = ceil_div(request.outputs, panels.vectors * LANES)
    band, panels_each = _shared(way, rows, images * request.groups, panel_count, cycles, threads)
    source = _source(shape)
    kernels = _kernels(request, panels, shape.dtype, shape.has_zero, _stride_to_shuffle(shape), matrices.ending)
    scratch, scratch_words = _scratch(panels, kernels, band, request.reads_planar, shape.dtype.itemsize)
    arguments = RowArgs(
        kernels,
        source,
        scratch,
        groups=request.groups,
        rows=rows,
        pixels=matrices.pixels,
        band=band,
        bands=ceil_div(rows, band),
        panels=panel_count,
        panels_each=panels_each,
        blocks=ceil_div(panel_count, panels_each),
        panel_width=panels.vectors * LANES,
        outputs=request.outputs,
        planes=planes,
        terms=panels.terms,
        words=panels.words,
        lead=panels.coding.leads,
        panels_at=panels.coding.header_words(panels.terms),
        group_stride=panels.group_words,
        strides=matrices.strides,
    )
    tasks = images * request.groups * arguments.bands * arguments.blocks
    kernel = launch(multiply_rows, None, arguments, tasks, cycles, scratch_words)
    return _name(panels), kernel, packer_for(panels, shape.order)


def _shared(way: RowWay, rows: int, matrices: int, panel_count: int, cycles: float, threads: int) -> tuple[int, int]:
    """The rows and the panels of a task. Bands are whole tiles, so no result depends on this."""
    panels = way.panels
    heights = [multiply.tile_height(vectors, panels.coding) for vectors in _widths(panels)]
    unit = math.lcm(*heights) if isinstance(panels.coding, Paired) else heights[0]
    bands = ceil_div(rows, way.band)
    # Threads that share a band each prepare all of its rows. With a band each, they each read all the weights.
    has_rows_to_share = rows >= min(panels.outputs, threads * MIN_SHARED_ROWS) or panel_count < threads
    if threads > 1 and matrices == 1 and has_rows_to_share:
        wanted = threads * TASKS_EACH if panel_count < TASKS_EACH else threads
        bands = max(bands, min(wanted, int(2 * cycles // TASK_CYCLES)))
        bands = ceil_div(bands, threads) * threads if bands > 1 else 1
    band = ceil_div(rows, bands * unit) * unit
    tasks = matrices * ceil_div(rows, band)
    blocks = min(ceil_div(threads * MAX_TASKS_EACH, tasks), int(2 * cycles // (tasks * TASK_CYCLES)), panel_count)
    return band, ceil_div(panel_count, max(blocks, 1))


def _widths(panels: Panels) -> tuple[int, int]:
    """The vectors of a whole panel, and of the last one."""
    return panels.vectors, (ceil_div(panels.outputs, LANES) - 1) % panels.vectors + 1


def _moves_words(request: RowProduct, dtype: np.dtype) -> bool:
    return dtype == FLOAT32 or not request.reads_planar and request.channels % 4 == 0


def _stride_to_shuffle(shape: _Shape) -> int:
    stride = shape.axes[-1].stride
    return stride if shape.request.reads_planar and stride <= MAX_SHUFFLED_STEP else 0


def _source(shape: _Shape) -> RowSource:
    request = shape.request
    element_bytes = 4 if _moves_words(request, shape.dtype) else 1
    channels = request.channels * shape.dtype.itemsize // element_bytes
    pixels = math.prod([axis.size for axis in shape.axes])
    d, h, w = shape.axes
    return RowSource(
        d,
        h,
        w,
        channels,
        item_stride=pixels * request.groups * channels,
        channel_stride=pixels if request.reads_planar else 1,
        pixel_stride=1 if request.reads_planar else request.groups * channels,
        element_bytes=element_bytes,
    )


@lru_cache(1024)
def _kernels(
    request: RowProduct, panels: Panels, dtype: np.dtype, has_zero: bool, stride: int, ending: MatrixEnding
) -> RowKernels:
    coding = panels.coding
    has_planes = panels.transforms.planes > 1
    gathering = gather.RowGathering(has_zero, _moves_words(request, dtype), stride)
    if has_planes:
        gatherer = kernel_for(winograd.gather_tiles, panels.transforms)
    elif request.reads_planar:
        gatherer = kernel_for(gather.gather_planar, gathering)
    elif request.is_pointwise and gathering.in_words:
        gatherer = Kernel(0)
    else:
        gatherer = kernel_for(gather.gather_last, gathering)
    on_registers = not has_planes and panels.words <= SHORT_SUM and _is_quick(ending)
    tile = multiply.multiply_and_finish if on_registers else multiply.multiply
    if coding.format.on_amx:
        tile, on_registers = multiply.multiply_on_amx, False
    variants = [multiply.TileVariant(coding, v, has_zero, ending if on_registers else None) for v in _widths(panels)]
    return RowKernels(
        gather=gatherer,
        convert=kernel_for(multiply.convert, coding) if coding.converts else Kernel(0),
        multiply=kernel_for(tile, variants[0]),
        multiply_last=kernel_for(tile, variants[1]),
        combine=kernel_for(winograd.combine_tiles, panels.transforms) if has_planes else Kernel(0),
        finish=Kernel(0) if on_registers else kernel_for(multiply.finish, ending),
    )


def _is_quick(ending: MatrixEnding) -> bool:
    """Whether to compile it once for each of a tile's sums."""
    is_short = len(ending.expression) <= SHORT_EPILOGUE
    return is_short and not ending.is_planar and all(term[0] in _QUICK_PRIMITIVES for term in ending.expression)


def _scratch(
    panels: Panels, kernels: RowKernels, band: int, reads_planar: bool, itemsize: int
) -> tuple[RowScratch, int]:
    """And its size. Rows have room for a vector that spills over, and transpositions for a square."""
    planes = panels.transforms.planes
    plane_rows = band | 1 if planes > 1 else band + LANES  # an odd number spreads the planes over the cache's sets
    gathered_pitch = odd_lines(ceil_div(panels.terms * itemsize, 4) + LANES) if kernels.gather else 0
    converted_pitch = odd_lines(panels.words + LANES) if kernels.convert else 0
    converted_at = planes * plane_rows * gathered_pitch
    sums_at = converted_at + planes * plane_rows * converted_pitch
    width = panels.vectors * LANES
    spare_at = sums_at + planes * plane_rows * width
    if planes > 1:
        spare = max(gathered_pitch, (band * panels.transforms.h.tile * panels.transforms.w.tile + LANES) * width)
    else:
        spare = (panels.terms + 4 * LANES) * LANES if reads_planar else 0
    plan = RowScratch(0, gathered_pitch, converted_at, converted_pitch, plane_rows, sums_at, spare_at)
    return plan, spare_at + spare


@lru_cache(1024)
def _name(panels: Panels) -> str:
    transforms = [transform for transform in panels.transforms if transform.points > 1]
    tiles = "x".join(str(transform.tile) for transform in transforms)
    taps = "x".join(str(transform.taps) for transform in transforms)
    return (f"winograd F({tiles}, {taps}) on rows" if transforms else "gemm on rows") + panels.coding.suffix
