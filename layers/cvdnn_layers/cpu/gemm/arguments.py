"""From a GEMM's shape to its arguments."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cvdnn_layers.cpu.epilogue import Ending
from cvdnn_layers.cpu.gemm import packing, rounding, staging, task
from cvdnn_layers.cpu.gemm.algorithm import Algorithm, Packing
from cvdnn_layers.cpu.gemm.axis import POINTWISE
from cvdnn_layers.cpu.gemm.choice import Candidates, Request, choose, rounded
from cvdnn_layers.cpu.gemm.cost import grid_of, shared
from cvdnn_layers.cpu.gemm.microkernel import PANEL, MultiplyVariant, VectorAxis, multiply, multiply_on_amx
from cvdnn_layers.cpu.gemm.task import Element, GemmArgs, GemmKernels, GridAxis, InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import ceil_div, launch, odd_lines
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.loader import kernel_for
from cvdnn_layers.jit.records import Kernel
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import MAX_SHUFFLED_STEP
from cvdnn_layers.lowering import AS_IT_IS, Launch, Packer, PlanOptions
from cvdnn_layers.symbolic import opaque

MAX_INTERLEAVED = 16  # phases along W
LONG_SUM = 1 << 14  # terms; beyond this, the error of one running sum nears 1e-5
SLAB = 96  # words, where a tile's whole input would not fit in the cache
IN_PLACE_READS = 12  # an input that is read more often is worth staging in aligned, nearby rows


class GemmShape(NamedTuple):
    """A convolution as the kernels see it. Strides are in floats."""

    batch: int
    groups: int
    channels: int  # in a group, and so are the outputs
    outputs: int
    sizes: Sequence[int]  # d, h, w
    outs: Sequence[int]
    x: InputStrides
    weights: WeightStrides
    ending: Ending
    strides: Sequence[Sequence[int]]  # of the epilogue's operands
    element: Element = Element.FLOAT32
    pairs: int = 0  # of the channels, if those are quads
    in_panels: bool = False  # the input is (panels, channels, PANEL)


@lru_cache(1024)
def _kernels(a: Algorithm, ending: Ending) -> GemmKernels:
    (_, h, w), exact = a.axes, a.element.is_exact
    bits = [(own.transform.fraction_bits or 0) * exact for own in a.axes]
    step, phases = w.step * (w.step <= MAX_SHUFFLED_STEP), w.phases * (w.phases <= MAX_INTERLEAVED or a.winograd)
    stage = staging.StageVariant(h.transform, w.transform, step, exact, a.element == Element.SPLIT)
    combine, pack = staging.CombineVariant(h.transform, w.transform, phases, exact), Kernel(0)
    if a.packing is Packing.PER_TASK:
        filters = [tuple(tuple(f * 2**up for f in row) for row in own.factors) for own, up in zip(a.axes, bits)]
        variant = packing.PackVariant(a.rows, tuple(filters), a.transposed and not exact, a.element)
        pack = kernel_for(packing.pack, variant)
    long, one_tap = a.terms > LONG_SUM and not a.element, a.terms == a.channels and a.element.on_amx
    summing = MultiplyVariant(a.tile, a.packing is not Packing.AS_STORED, long, one_tap)
    return GemmKernels(
        stage=kernel_for(staging.stage, stage),
        round=kernel_for(rounding.round_staged) if a.rounds else Kernel(0),
        pack=pack,
        multiply=kernel_for(multiply_on_amx if a.element.on_amx else multiply, summing),
        combine=kernel_for(staging.combine, combine) if a.combined else Kernel(0),
        finish=kernel_for(staging.finish, staging.FinishVariant(h.transform.dilation, ending, sum(bits))),
    )


def _grid_axes(p: GemmShape, a: Algorithm, grid: Sequence[int], box: Sequence[int]) -> list[GridAxis]:
    axes, pitch = [], 1
    sizes, outs = (p.batch, *p.sizes), (p.batch, *p.outs)
    for size, out, total, part, own in reversed([*zip(sizes, outs, grid, box, (POINTWISE, *a.axes))]):
        axes.append(
            GridAxis(
                size,
                out,
                grid=total,
                box=part,
                boxes=ceil_div(total, part),
                pitch=pitch,
                step=own.step,
                phases=own.phases,
                halo=own.halo,
                tile=own.transform.tile,
                origin=own.origin,
                lead=own.lead,
            )
        )
        pitch *= part + own.halo if len(axes) > 1 else a.row_pitch(part)
    return axes[::-1]


def _scratch(a: Algorithm, channels: int, axes: Sequence[GridAxis]) -> tuple[task.ScratchPlan, int]:
    """And its size."""
    n, _, h, w = axes
    channel_pitch = odd_lines(n.box * n.pitch)
    plane_pitch = odd_lines(channels * channel_pitch + LANES)
    overshoot = LANES if a.axes[-1].transform.dilation > 1 else 2 * (a.tile.vector_axis == VectorAxis.CHANNELS)
    sums_pitch = odd_lines(sum([(axis.box - 1) * axis.pitch for axis in axes]) + 1 + overshoot)
    sums_at = a.planes * plane_pitch
    combined_at = sums_at + (a.tiles * a.rows + 1) * sums_pitch
    packed_at = combined_at + (h.tile * w.tile * w.phases + 1) * sums_pitch
    end = packed_at + (a.steps // a.words * a.run * a.rows if a.packing is Packing.PER_TASK else 0)
    return task.ScratchPlan(channel_pitch, plane_pitch, sums_pitch, sums_at, combined_at, packed_at), end


def _launch(p: GemmShape, threads: int, a: Algorithm, best_box: Sequence[int], pixel_cycles: float) -> Launch:
    grid, blocks = grid_of(a, (p.batch, *p.outs)), ceil_div(p.outputs, a.block)
    box = (1, 1, 1, PANEL) if p.in_panels else shared(grid, best_box, a, p.groups, threads)
    n, d, h, w = axes = _grid_axes(p, a, grid, box)
    splits = a.element == Element.SPLIT
    channels = amx.padded_depth(p.channels) if splits else p.channels
    scratch, floats = _scratch(a, 0 if p.in_panels else channels, axes)
    contiguous = n.box == 1 and (d.box == 1 or h.boxes == 1) and (d.box == h.box == 1 or w.boxes == 1)
    aligned = all([own.step == 1 and own.halo == own.origin == 0 and own.grid == own.size for own in axes])
    plain = aligned and a.planes == 1 and not (a.rounds or splits)
    in_place = contiguous and plain and not a.tile.vector_axis and blocks * a.tiles <= IN_PLACE_READS
    is_packed = a.packing is Packing.PREPACKED
    depth = (a.words if a.rounds else channels) - (a.element == Element.ROUNDED)
    arguments = GemmArgs(
        _kernels(a, p.ending),
        a.tables,
        groups=p.groups,
        channels=p.channels,
        outputs=p.outputs,
        blocks=blocks,
        depth=depth,
        pairs=p.pairs,
        slab=SLAB if depth * a.tile.pixels * 4 > TARGET.l2_bytes and a.element != Element.ROUNDED else depth,
        block=a.block,
        run=a.run,
        in_place=in_place and not p.in_panels,
        in_panels=p.in_panels,
        x=p.x,
        weights=WeightStrides(n=0, group=a.weights, row=0, column=0) if is_packed else p.weights,
        block_stride=a.steps * a.rows if is_packed else a.block * p.weights.row,
        n=n,
        d=d,
        h=h,
        w=w,
        scratch=scratch,
        strides=p.strides,
    )
    tasks = n.boxes * d.boxes * h.boxes * w.boxes * p.groups * blocks
    return launch(task.gemm, None, arguments, tasks, pixel_cycles * math.prod(grid) * p.groups, floats)


@opaque
def launch_convolution(p: GemmShape, candidates: Candidates, options: PlanOptions) -> tuple[str, Launch, Packer]:
    """The algorithm's name, the launch, and how the weights are packed beforehand."""
    a, box, cycles = choose(Request(candidates, p.channels, p.outputs, p.element, options.winograd), (p.batch, *p.outs))
    packer = packing.prepacked(a, p.groups) if a.packing is Packing.PREPACKED else AS_IT_IS
    return a.name, _launch(p, options.threads, a, box, cycles), packer


@opaque
def launch_matrices(p: GemmShape, options: PlanOptions) -> Launch:
    """With nothing packed, the algorithm for similar channels will do. In attention they follow the input."""
    channels, outputs = rounded((p.channels, p.outputs), 3)
    request = Request(((POINTWISE,),) * 3, channels, outputs, p.element, winograd=False, packable=False)
    return _launch(p, options.threads, *choose(request, (1, *p.outs)))
