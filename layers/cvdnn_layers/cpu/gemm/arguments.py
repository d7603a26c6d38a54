"""From a GEMM's shape to its arguments."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cvdnn_layers.cpu.epilogue import Ending
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.int8 import Bytes
from cvdnn_layers.cpu.gemm import packing, staging, task
from cvdnn_layers.cpu.gemm.algorithm import Algorithm, Packing
from cvdnn_layers.cpu.gemm.axis import POINTWISE
from cvdnn_layers.cpu.gemm.choice import Candidates, Request, choose, rounded
from cvdnn_layers.cpu.gemm.cost import grid_of, shared
from cvdnn_layers.cpu.gemm.microkernel import MultiplyVariant, multiply
from cvdnn_layers.cpu.gemm.task import GemmArgs, GemmKernels, GridAxis, InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import ceil_div, launch, odd_lines
from cvdnn_layers.jit.loader import kernel_for
from cvdnn_layers.jit.records import Kernel
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import MAX_SHUFFLED_STEP
from cvdnn_layers.lowering import AS_IT_IS, Launch, Packer, PlanOptions
from cvdnn_layers.symbolic import opaque

MAX_INTERLEAVED = 16  # phases along W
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
    format: Format = FLOATS
    corrections: int = 0  # among the channels, if those are quads
    stored_bytes: Bytes | None = None  # the weights, if they are yet to be put into words


def _pack_kernel(a: Algorithm) -> Kernel:
    if a.packing is not Packing.PER_TASK:
        return Kernel(0)
    filters = [
        tuple(tuple(factor * 2**bits for factor in row) for row in axis.factors)
        for axis, bits in zip(a.axes, a.fraction_bits)
    ]
    transposed = a.transposed and not a.format.is_exact  # the pass that puts bytes into words turns them too
    return kernel_for(packing.pack, packing.PackVariant(a.rows, tuple(filters), transposed, a.format))


@lru_cache(1024)
def _kernels(a: Algorithm, ending: Ending) -> GemmKernels:
    _, h, w = a.axes
    step = w.step if w.step <= MAX_SHUFFLED_STEP else 0
    phases = w.phases if w.phases <= MAX_INTERLEAVED or a.winograd else 0
    multiplying = MultiplyVariant(
        a.tile,
        packed=a.packing is not Packing.AS_STORED,
        long=a.terms > a.format.long_sum,
        one_tap=a.terms == a.channels and a.format.abreast > 1,
    )
    combining = staging.CombineVariant(h.transform, w.transform, phases, a.format.is_exact)
    return GemmKernels(
        stage=kernel_for(staging.stage, staging.StageVariant(h.transform, w.transform, step, a.format.staged_as)),
        round=kernel_for(staging.round_staged) if a.rounds else Kernel(0),
        pack=_pack_kernel(a),
        multiply=kernel_for(multiply, multiplying),
        combine=kernel_for(staging.combine, combining) if a.combined else Kernel(0),
        finish=kernel_for(staging.finish, staging.FinishVariant(h.transform.dilation, ending, sum(a.fraction_bits))),
    )


def _grid_axes(p: GemmShape, a: Algorithm, grid: Sequence[int], box: Sequence[int]) -> list[GridAxis]:
    """The batch, and then D, H and W."""
    along_d, along_h, _ = a.axes
    row_pitch = a.row_pitch(box[3])
    slice_pitch = row_pitch * (box[2] + along_h.halo)
    pitches = slice_pitch * (box[1] + along_d.halo), slice_pitch, row_pitch, 1
    return [
        GridAxis(
            size,
            out,
            grid=total,
            box=part,
            boxes=ceil_div(total, part),
            pitch=pitch,
            step=along.step,
            phases=along.phases,
            halo=along.halo,
            tile=along.transform.tile,
            origin=along.origin,
            lead=along.lead,
        )
        for size, out, total, part, pitch, along in zip(
            (p.batch, *p.sizes), (p.batch, *p.outs), grid, box, pitches, (POINTWISE, *a.axes)
        )
    ]


def _scratch(a: Algorithm, channels: int, axes: Sequence[GridAxis]) -> tuple[task.ScratchPlan, int]:
    """And its size."""
    n, _, h, w = axes
    channel_pitch = odd_lines(n.box * n.pitch)
    plane_pitch = odd_lines(channels * channel_pitch + LANES)
    overshoot = 0  # sums that are written or read beyond the last pixel
    if a.axes[-1].transform.dilation > 1:
        overshoot = LANES
    sums_pitch = odd_lines(sum([(axis.box - 1) * axis.pitch for axis in axes]) + 1 + overshoot)
    sums_at = a.planes * plane_pitch
    combined_at = sums_at + (a.tiles * a.rows + 1) * sums_pitch
    packed_at = combined_at + (h.tile * w.tile * w.phases + 1) * sums_pitch
    end = packed_at + (a.steps // a.words * a.run * a.rows if a.packing is Packing.PER_TASK else 0)
    return task.ScratchPlan(channel_pitch, plane_pitch, sums_pitch, sums_at, combined_at, packed_at), end


def _needs_no_staging(a: Algorithm, axes: Sequence[GridAxis]) -> bool:
    """Whether staging would only copy one run of each channel."""
    n, d, h, w = axes
    contiguous = n.box == 1 and (d.box == 1 or h.boxes == 1) and (d.box == h.box == 1 or w.boxes == 1)
    aligned = all([axis.step == 1 and axis.halo == axis.origin == 0 and axis.grid == axis.size for axis in axes])
    converts = a.rounds or a.format.converts_words
    return contiguous and aligned and a.planes == 1 and not converts


def _launch(p: GemmShape, threads: int, a: Algorithm, best_box: Sequence[int], pixel_cycles: float) -> Launch:
    grid = grid_of(a, (p.batch, *p.outs))
    blocks = ceil_div(p.outputs, a.block)
    box = shared(grid, best_box, a, p.groups, threads)
    n, d, h, w = axes = _grid_axes(p, a, grid, box)
    channels = a.format.words(p.channels) if a.format.converts_words else p.channels  # once staged
    scratch, floats = _scratch(a, channels, axes)
    in_place = _needs_no_staging(a, axes) and blocks * a.tiles <= IN_PLACE_READS
    is_packed = a.packing is Packing.PREPACKED
    depth = (a.words if a.rounds else channels) - a.format.step_words
    in_slabs = depth * a.tile.pixels * 4 > TARGET.l2_bytes and not a.format.step_words
    arguments = GemmArgs(
        _kernels(a, p.ending),
        a.tables,
        groups=p.groups,
        channels=p.channels,
        outputs=p.outputs,
        blocks=blocks,
        depth=depth,
        corrections=p.corrections,
        slab=SLAB if in_slabs else depth,
        block=a.block,
        run=a.run,
        in_place=in_place,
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
    in_words = p.format.is_exact and not p.stored_bytes
    request = Request(candidates, p.channels, p.outputs, p.format, options.winograd, in_words=in_words)
    a, box, cycles = choose(request, (p.batch, *p.outs))
    packer = packing.prepacked(a, p.groups, p.stored_bytes) if a.packing is Packing.PREPACKED else AS_IT_IS
    return a.name, _launch(p, options.threads, a, box, cycles), packer


@opaque
def launch_matrices(p: GemmShape, options: PlanOptions) -> Launch:
    """With nothing packed, the algorithm for similar channels will do. In attention they follow the input."""
    channels, outputs = rounded((p.channels, p.outputs), 3)
    request = Request(((POINTWISE,),) * 3, channels, outputs, p.format, winograd=False, packable=False)
    return _launch(p, options.threads, *choose(request, (1, *p.outs)))
