"""Launching kernels/boxes.py, which Convolution, Deconvolution, MatMul and Gemm all come down to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Shape, TensorSpec
from cvdnn_layers.cpu.algorithm import Algorithm
from cvdnn_layers.cpu.choice import Chooser, Options, rounded
from cvdnn_layers.cpu.cost import grid_of, shared
from cvdnn_layers.cpu.launch import Launch, ceil_div, flat, kinds_of, odd_lines
from cvdnn_layers.cpu.schemes import POINTWISE
from cvdnn_layers.expression import Expression
from cvdnn_layers.kernels import boxes, staging, tiles, weights
from cvdnn_layers.kernels.jit import compiled
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import MOST_SHUFFLED_STEP
from cvdnn_layers.lowering import Packed
from cvdnn_layers.symbolic import opaque

MOST_INTERLEAVED = 16  # phases along W
LONG_SUM = 1 << 14  # terms; beyond this, the error of one running sum nears 1e-5
IN_PLACE_READS = 12  # an input that is read more often is worth staging in aligned, nearby rows


class Product(NamedTuple):
    """A convolution as the kernels see it. Strides are in floats."""

    batch: int
    groups: int
    channels: int  # per group, and so are the outputs
    outputs: int
    sizes: Sequence[int]  # d, h, w
    outs: Sequence[int]
    x_strides: Sequence[int]  # of a batch item, a group, a channel
    w_strides: Sequence[int]  # of a batch item, a group, a row, a column
    expression: Expression
    operand_strides: Sequence[Sequence[int]]


@lru_cache(1024)
def _kernels(a: Algorithm, expression: Expression, kinds: Shape) -> tuple[int, ...]:
    _, along_h, along_w = a.schemes
    forms = along_h.form, along_w.form
    phases = along_w.phases * (along_w.phases <= MOST_INTERLEAVED or a.winograd)
    rows, pixels, upright = a.tile
    multiply = (
        (tiles.multiply_upright, rows, pixels) if upright else (tiles.multiply, rows, pixels // LANES, not a.as_stored)
    )
    filters = tuple(scheme.factors for scheme in a.schemes) if a.packs_in_task else None
    return (
        compiled(staging.stage, *forms, along_w.step * (along_w.step <= MOST_SHUFFLED_STEP)).address,
        compiled(weights.pack, rows, filters, a.transposed).address if filters else 0,
        compiled(*multiply, a.channels * max(taps for _, taps in a.jobs) > LONG_SUM).address,
        compiled(staging.combine, *forms, phases).address if a.combined else 0,
        compiled(staging.finish, along_h.form.dilation, expression, kinds).address,
        *a.fields,
    )


def _launch(p: Product, a: Algorithm, target: Sequence[int], pixel_cycles: float) -> Launch:
    along_d, along_h, along_w = schemes = a.schemes
    grid = grid_of(a, (p.batch, *p.outs))
    n, d, h, w = box = shared(grid, target, a, p.groups)
    counts, blocks = list(map(ceil_div, grid, box)), ceil_div(p.outputs, a.block)
    pitch_h = w + along_w.halo
    pitch_d = pitch_h * (h + along_h.halo)
    pitch_n = pitch_d * (d + along_d.halo)
    channel_pitch = odd_lines(n * pitch_n)
    plane_pitch = odd_lines(p.channels * channel_pitch + LANES)
    pixels = (n - 1) * pitch_n + (d - 1) * pitch_d + (h - 1) * pitch_h + w
    sums_pitch = odd_lines(pixels + (LANES if along_w.form.dilation > 1 else 2 * a.tile.upright))  # these overshoot
    sums_at = boxes.HEADER + a.planes * plane_pitch
    combined_at = sums_at + (a.tiles * a.rows + 1) * sums_pitch
    packed_at = combined_at + (along_h.form.tile * along_w.form.tile * along_w.phases + 1) * sums_pitch
    end = packed_at + (a.steps // a.channels * a.run * a.rows if a.packs_in_task else 0)

    contiguous = n == 1 and (d == 1 or h == grid[2]) and (d == h == 1 or w == grid[3])
    plain = (
        a.planes == 1 and all([s.step == 1 and s.halo == s.origin == 0 for s in schemes]) and grid[1:] == list(p.sizes)
    )
    in_place = contiguous and plain and not a.tile.upright and blocks * a.tiles <= IN_PLACE_READS
    if a.lean:
        w_strides = *p.w_strides[:2], a.block * p.w_strides[2], *p.w_strides[2:]
    else:
        w_strides = 0, a.weights, a.steps * a.rows, 0, 0
    arguments = (
        *_kernels(a, p.expression, kinds_of(p.operand_strides)),
        *(p.groups, p.channels, p.outputs, blocks, in_place, *p.x_strides, *w_strides, *p.sizes, *p.outs),
        *(along_d.origin, along_h.origin, along_w.origin, along_d.lead, along_h.lead, along_w.lead),
        *(*grid, *box, *counts),
        *(pitch_n, pitch_d, pitch_h, channel_pitch, plane_pitch, sums_pitch, sums_at, combined_at, packed_at),
        *flat(p.operand_strides),
    )
    tasks, cycles = math.prod(counts) * p.groups * blocks, pixel_cycles * math.prod(grid) * p.groups
    return Launch.of(boxes.convolve, (), arguments, tasks, cycles, 4 * end, a.tables[:-1])


@opaque
def launch_convolution(chooser: Chooser, p: Product, options: Options) -> tuple[str, Launch, Packed | None]:
    """The algorithm's name, the launch, and how the weights are packed beforehand, if they are."""
    a, box, cycles = chooser.choose(options, p.channels, p.outputs, (p.batch, *p.outs))
    packed = None if a.lean else Packed(1, (a.key, p.groups), a.pack, TensorSpec((p.groups, a.weights), FLOAT32))
    return a.name, _launch(p, a, box, cycles), packed


@opaque
def launch_matrices(chooser: Chooser, p: Product) -> Launch:
    """With nothing packed, the algorithm for similar channels will do. In attention they follow the input."""
    channels, outputs = rounded((p.channels, p.outputs), 3)
    return _launch(p, *chooser.choose(((POINTWISE,),) * 3, channels, outputs, (1, *p.outs), False))


def transposition(index: int, spec: TensorSpec) -> Packed:
    shape = spec.size // spec.shape[0], spec.shape[0]
    return Packed(
        index, "transposed", lambda x: np.ascontiguousarray(x.reshape(len(x), -1).T), TensorSpec(shape, FLOAT32)
    )
