"""The GEMM's task: one box of the output grid, and one block of output channels.

Take a 3x3 convolution from 64 to 64 channels on a 56x56 map, run directly, with a box of 8 rows and blocks of 16
outputs. That is 7 boxes x 4 blocks = 28 tasks, and each does this:

    stage      copy the box's input, with its halo and padding, to scratch: 64 channels of 10 x 58 floats. Rows lie
               end to end, so the tap (1, 2) is the same flat row, 1 * 58 + 2 floats further on.
    round      in int16, put the staged floats into words
    pack       rearrange and transform the block's weights, unless they are kept so: packing.py
    multiply   16 rows of sums, each 7 * 58 + 56 = 462 pixels long, over 9 taps x 64 channels: microkernel.py.
               The 2 pixels between one row and the next are computed, and never stored.
    combine    undo a Winograd transform, and interleave a deconvolution's phases along W. Here there is neither.
    finish     apply the epilogue, and write 16 x 8 rows of 56 outputs

The next task has the same box, and finds it staged. The six are compiled apart, so a new epilogue compiles no new
micro-kernel. axis.py explains the grid, planes and products. Strides, pitches and offsets count floats.
"""

from typing import NamedTuple

from cvdnn_layers.cpu.launch import Scratch, Tensors
from cvdnn_layers.cpu.views import Dims
from cvdnn_layers.jit.ir import Int, Pointer, Value, dot, ints, loop, min_, select, unravel, when
from cvdnn_layers.jit.math import flushing_denormals
from cvdnn_layers.jit.records import Kernel, Rows, Table, call, stored
from cvdnn_layers.jit.target import LANES


class GemmKernels(NamedTuple):
    stage: Kernel
    round: Kernel  # 0 if there is nothing to do, and so are `pack` and `combine`
    pack: Kernel
    multiply: Kernel
    combine: Kernel
    finish: Kernel


class RowGroup(NamedTuple):
    """Rows of sums that read the same taps."""

    first_row: int
    rows: int  # a whole number of register tiles
    first_tap: int
    tap_count: int


class Tap(NamedTuple):
    plane: int
    shift_d: int
    shift_h: int
    shift_w: int


class PlaneOffset(NamedTuple):
    d: int
    h: int
    w: int


class GemmTables(NamedTuple):
    row_groups: Table  # of RowGroup
    row_group_count: int
    taps: Table  # of Tap
    planes: Table  # of PlaneOffset
    plane_count: int
    product_rows: Table  # for each product, its first row of sums
    weight_places: Table  # for each transformed weight, where a task packs its run


class InputStrides(NamedTuple):
    n: int
    group: int
    channel: int


class WeightStrides(NamedTuple):
    n: int
    group: int
    row: int  # an output
    column: int  # an input channel


class GridAxis(NamedTuple):
    """The batch, or a spatial axis. AxisAlgorithm explains the fields from `step` on."""

    size: int
    out: int
    grid: int
    box: int
    boxes: int
    pitch: int  # in the staged input and in the sums
    step: int = 1
    phases: int = 1
    halo: int = 0
    tile: int = 1
    origin: int = 0
    lead: int = 0


class ScratchPlan(NamedTuple):
    """The staged input comes first."""

    channel_pitch: int
    plane_pitch: int
    sums_pitch: int
    sums_at: int
    combined_at: int
    packed_at: int


class GemmArgs(NamedTuple):
    kernels: GemmKernels
    tables: GemmTables
    groups: int
    channels: int  # in a group, and so are the outputs and the blocks
    outputs: int
    blocks: int
    depth: int  # the words that one tap multiplies: channels, or pairs or quads of them
    corrections: int  # the last of those, after quads
    slab: int  # so many words meet all rows of a block while they are in the cache
    block: int
    run: int  # the room, in words, that one tap of one tile has among the packed weights
    in_place: int  # whether the input needs no staging
    x: InputStrides
    weights: WeightStrides
    block_stride: int  # of the weights
    n: GridAxis
    d: GridAxis
    h: GridAxis
    w: GridAxis
    scratch: ScratchPlan
    strides: Rows[Dims]  # of the epilogue's operands, over (batch, group, channel, d, h, w)


class Extent(NamedTuple):
    start: Value
    length: Value


class Box(NamedTuple):
    group: Value
    first_output: Value
    outputs: Value
    n: Extent
    d: Extent
    h: Extent
    w: Extent
    pixels: Value  # in a flat row
    staged: Value
    channel_pitch: Value
    sums: Value


class Piece(NamedTuple):
    """Finished sums: some channels of one phase of D and H."""

    source: Value
    channel: Value
    channels: Int
    phase_d: Value
    phase_h: Value


@flushing_denormals()
def gemm(p: GemmArgs, tensors: Tensors, task: Value, scratch: Scratch, variant: None = None) -> None:
    kernels = p.kernels
    plan = p.scratch
    axes = p.n, p.d, p.h, p.w
    item, group, *place, block = unravel(task, [p.groups, p.d.boxes, p.h.boxes, p.w.boxes, p.blocks])
    extents = [Extent(i * axis.box, min_(axis.box, axis.grid - i * axis.box)) for i, axis in zip((item, *place), axes)]
    n, d, h, w = extents
    pixels = dot([extent.length - 1 for extent in extents], [axis.pitch for axis in axes]) + 1
    x = Pointer(tensors.x) + (n.start * p.x.n + group * p.x.group)
    # The micro-kernel reads whole vectors, so a ragged box is staged even where the others are read in place.
    in_place = (p.in_place != 0) & (pixels % LANES == 0)
    corner = x + ((d.start * p.h.size + h.start) * p.w.size + w.start)
    sums, combined, packed = (scratch.floats + at for at in (plan.sums_at, plan.combined_at, plan.packed_at))
    box = stored(
        Box(
            group,
            first_output=block * p.block,
            outputs=min_(p.block, p.outputs - block * p.block),
            n=n,
            d=d,
            h=h,
            w=w,
            pixels=pixels,
            staged=select(in_place, corner.address, scratch.floats.address),
            channel_pitch=select(in_place, p.x.channel, plan.channel_pitch),
            sums=sums.address,
        )
    )

    with when(in_place == 0), scratch.unless_it_holds(task // p.blocks):
        call(kernels.stage, p, box, x)
        with when(kernels.round != 0):
            call(kernels.round, p, box)
    weights = Pointer(tensors.weights) + dot((n.start, group, block), (p.weights.n, p.weights.group, p.block_stride))
    with when(kernels.pack != 0):
        call(kernels.pack, p, box, weights, packed)
    call(kernels.multiply, p, box, select(kernels.pack != 0, packed.address, weights.address))

    together = select(kernels.combine == 0, box.outputs, 1)
    for channel in loop(0, box.outputs, together):
        for phase_d in loop(p.d.phases):
            for phase_h in loop(p.h.phases):
                as_is = sums + ints(p.tables.product_rows)[phase_d * p.h.phases + phase_h] * plan.sums_pitch
                source = select(kernels.combine == 0, as_is.address, combined.address)
                piece = stored(Piece(source, channel, together, phase_d, phase_h))
                with when(kernels.combine != 0):
                    call(kernels.combine, p, box, piece)
                call(kernels.finish, p, box, piece, tensors)
