"""A convolution's task: one box of the output grid, and one block of output channels.

    stage      copy the box's input, padded and transformed, to where the tile reads it as flat rows
    pack       rearrange and transform the block's weights, unless they are kept so: weights.py
    multiply   the register tile: tiles.py
    combine    undo the Winograd transform, and interleave a deconvolution's phases along W
    finish     apply the epilogue, and write each output once

They are compiled apart and share this thread's scratch, so a new epilogue compiles no new tile.
cpu/schemes.py explains the grid, planes and products.
"""

from __future__ import annotations

from collections import namedtuple
from typing import Any, NamedTuple

from cvdnn_layers.kernels.ir import Pointer, Value, call, dot, ints, least, loop, read, select, unravel, when, write
from cvdnn_layers.kernels.target import LANES


def _each(axes: str, *names: str) -> list[str]:
    return [f"{name}_{axis}" for name in names for axis in axes]


def _along(record: Any, name: str, axes: str = "ndhw") -> list[Any]:
    return [getattr(record, f"{name}_{axis}") for axis in axes]


# Strides, pitches and offsets count floats; tables and kernels are addresses. The first part holds for any size.
_FIELDS = [
    *("stage", "pack", "multiply", "combine", "finish"),  # `pack` and `combine` are 0 if there is nothing to do
    *("jobs", "job_count", "taps", "planes", "plane_count", "product_rows", "weight_places", "block", "run"),
    *_each("dhw", "step", "phases", "halo", "tile"),
    # From here on they depend on the size.
    *("groups", "channels", "outputs", "blocks"),  # the last three per group
    *("in_place", "x_n", "x_group", "x_channel", "w_n", "w_group", "w_block", "w_row", "w_column"),
    *_each("dhw", "size", "out", "origin", "lead"),
    *_each("ndhw", "grid", "box", "boxes"),
    *("pitch_n", "pitch_d", "pitch_h", "channel_pitch", "plane_pitch", "sums_pitch"),
    *("sums_at", "combined_at", "packed_at"),
]  # The epilogue's strides follow, over (batch, group, channel, d, h, w).
Problem: Any = namedtuple("Problem", _FIELDS)  # type: ignore[misc]
Box: Any = namedtuple(  # type: ignore[misc]
    "Box",
    ["group", "first_output", "outputs", *_each("ndhw", "start", "count"), "pixels", "staged", "channel_pitch", "sums"],
)


class Job(NamedTuple):
    """Rows of sums that read the same taps."""

    first_row: Any
    rows: Any  # a whole number of tiles
    first_tap: Any
    tap_count: Any


class Tap(NamedTuple):
    plane: Any
    shift_d: Any
    shift_h: Any
    shift_w: Any


class Piece(NamedTuple):
    """Finished sums: some channels of one phase of D and H."""

    source: Any
    channel: Any
    channels: Any
    phase_d: Any
    phase_h: Any


HEADER = 16  # floats of scratch before the staged input: its first word says which box is there


def convolve(problem: Value, operands: Value, task: Value, scratch: Value) -> None:
    """Operands: the input, the weights, the output, and then the epilogue's."""
    p, addresses = read(Problem, problem), ints(operands)
    n, group, d, h, w, block = unravel(task, [p.groups, *_along(p, "boxes", "dhw"), p.blocks])
    sizes, grid = _along(p, "box"), _along(p, "grid")
    starts = [i * size for i, size in zip((n, d, h, w), sizes)]
    counts = [least(size, total - start) for size, total, start in zip(sizes, grid, starts)]
    pixels = dot([count - 1 for count in counts], (*_along(p, "pitch", "ndh"), 1)) + 1
    x = Pointer(addresses[0]) + (starts[0] * p.x_n + group * p.x_group)
    # The tile reads whole vectors, so a ragged box is staged even where the others are read in place.
    in_place = (p.in_place != 0) & (pixels % LANES == 0)
    corner = x + ((starts[1] * p.size_h + starts[2]) * p.size_w + starts[3])
    staged = select(in_place, corner.address, scratch + 4 * HEADER)
    first, sums = block * p.block, Pointer(scratch) + p.sums_at
    outputs, pitch = least(p.block, p.outputs - first), select(in_place, p.x_channel, p.channel_pitch)
    box = write(Box._make([group, first, outputs, *starts, *counts, pixels, staged, pitch, sums.address]))

    with when((in_place == 0) & (ints(scratch)[0] != task // p.blocks)):
        ints(scratch)[0] = task // p.blocks
        call(p.stage, problem, box, x.address)
    weights = Pointer(addresses[1]) + (starts[0] * p.w_n + group * p.w_group + block * p.w_block)
    with when(p.pack != 0):
        call(p.pack, problem, box, weights.address, scratch + 4 * p.packed_at)
    call(p.multiply, problem, box, select(p.pack != 0, scratch + 4 * p.packed_at, weights.address))

    together = select(p.combine == 0, outputs, 1)
    for channel in loop(0, outputs, together):
        for phase_d in loop(p.phases_d):
            for phase_h in loop(p.phases_h):
                phase = phase_d * p.phases_h + phase_h
                as_is = sums + ints(p.product_rows)[phase] * p.sums_pitch
                source = select(p.combine == 0, as_is.address, scratch + 4 * p.combined_at)
                piece = write(Piece(source, channel, together, phase_d, phase_h))
                with when(p.combine != 0):
                    call(p.combine, problem, box, piece)
                call(p.finish, problem, box, piece, operands)
