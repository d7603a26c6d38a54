"""Convolution, Deconvolution, MatMul and Gemm, all lowered to kernels/boxes.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Shape, TensorSpec
from cvdnn_layers.cpu.algorithm import Algorithm
from cvdnn_layers.cpu.cost import choose, shared
from cvdnn_layers.cpu.launch import (
    Launch,
    Work,
    ceil_div,
    flat,
    indices_of,
    kinds_of,
    map_strides,
    merge_axes,
    padded,
    strides_of,
)
from cvdnn_layers.cpu.schemes import POINTWISE, schemes_for
from cvdnn_layers.expression import Expression
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.kernels import boxes, staging, tiles
from cvdnn_layers.kernels.jit import compiled
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import MOST_SHUFFLED_STEP
from cvdnn_layers.lowering import Lowering, Packed, Step

MOST_INTERLEAVED = 16  # phases along W
MOST_TABLE_ENTRIES = 1 << 17  # taps or phases; the reference takes anything larger
IN_PLACE_READS = 12


class _Product(NamedTuple):
    """A convolution as the kernels see it. Strides are in floats."""

    batch: int
    groups: int
    sizes: Sequence[int]  # d, h, w
    outs: Sequence[int]
    x_strides: Sequence[int]  # of a batch item, a group, a channel
    w_strides: Sequence[int] | None  # of a batch item, a group, a row, a column. None if the weights are packed.
    expression: Expression
    operand_strides: Sequence[Sequence[int]]


@lru_cache(1024)
def _kernels(a: Algorithm, packed: bool, expression: Expression, kinds: Shape) -> tuple[int, ...]:
    _, along_h, along_w = a.schemes
    forms = along_h.form, along_w.form
    phases = along_w.phases * (along_w.phases <= MOST_INTERLEAVED or a.winograd)
    rows, pixels, upright = a.tile
    multiply = (tiles.multiply_upright, rows, pixels) if upright else (tiles.multiply, rows, pixels // LANES, packed)
    return (
        compiled(staging.stage, *forms, along_w.step * (along_w.step <= MOST_SHUFFLED_STEP)).address,
        compiled(*multiply).address,
        compiled(staging.combine, *forms, phases).address if a.combined else 0,
        compiled(staging.finish, along_h.form.dilation, expression, kinds).address,
        *a.fields,
    )


def _odd_lines(floats: int) -> int:
    """A pitch of an odd number of cache lines spreads its rows over all of the cache's sets."""
    return ((floats + 15) // 16 | 1) * 16


def _launch(p: _Product, a: Algorithm, target: Sequence[int], pixel_cycles: float) -> Launch:
    along_d, along_h, along_w = schemes = a.schemes
    grid = [p.batch, *[scheme.grid(out) for scheme, out in zip(schemes, p.outs)]]
    n, d, h, w = box = shared(grid, target, a, p.groups)
    counts = list(map(ceil_div, grid, box))
    pitch_h = w + along_w.halo
    pitch_d = pitch_h * (h + along_h.halo)
    pitch_n = pitch_d * (d + along_d.halo)
    channel_pitch = _odd_lines(n * pitch_n)
    plane_pitch = _odd_lines(a.channels * channel_pitch + LANES)
    pixels = (n - 1) * pitch_n + (d - 1) * pitch_d + (h - 1) * pitch_h + w
    sums_pitch = _odd_lines(pixels + (LANES if along_w.form.dilation > 1 else 2 * a.tile.upright))  # these overshoot
    sums_at = boxes.HEADER + a.planes * plane_pitch
    combined_at = sums_at + (a.tiles * a.rows + 1) * sums_pitch
    end = combined_at + (along_h.form.tile * along_w.form.tile * along_w.phases + 1) * sums_pitch

    contiguous = n == 1 and (d == 1 or h == grid[2]) and (d == h == 1 or w == grid[3])
    plain = (
        a.planes == 1 and all([s.step == 1 and s.halo == s.origin == 0 for s in schemes]) and grid[1:] == list(p.sizes)
    )
    # Staging pays when the box is read so often that aligned, nearby rows matter.
    in_place = contiguous and plain and not a.tile.upright and a.blocks * a.tiles <= IN_PLACE_READS
    block = a.steps * a.rows
    w_strides = (
        (*p.w_strides[:2], a.block * p.w_strides[2], *p.w_strides[2:])
        if p.w_strides
        else (0, a.blocks * block, block, 0, 0)
    )
    arguments = (
        *_kernels(a, not p.w_strides, p.expression, kinds_of(p.operand_strides)),
        *(p.groups, in_place, *p.x_strides, *w_strides, *p.sizes, *p.outs),
        *(along_d.origin, along_h.origin, along_w.origin, along_d.lead, along_h.lead, along_w.lead),
        *(*grid, *box, *counts),
        *(pitch_n, pitch_d, pitch_h, channel_pitch, plane_pitch, sums_pitch, sums_at, combined_at),
        *flat(p.operand_strides),
    )
    tasks = math.prod(counts) * p.groups * a.blocks
    return Launch.of(boxes.convolve, (), arguments, tasks, pixel_cycles * math.prod(grid) * p.groups, 4 * end, a)


def _pointwise(p: _Product, channels: int, outputs: int) -> Launch:
    return _launch(p, *choose(((POINTWISE,),) * 3, channels, outputs, (1, *p.outs), False, False))


def _pack(algorithm: Algorithm, groups: int, kernel: Sequence[int], transposed: bool, weights: Array) -> Array:
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], *kernel)
    return algorithm.pack(grouped.swapaxes(1, 2) if transposed else grouped)


def _transposed(index: int, spec: TensorSpec) -> Packed:
    shape = spec.size // spec.shape[0], spec.shape[0]
    return Packed(
        index, "transposed", lambda x: np.ascontiguousarray(x.reshape(len(x), -1).T), TensorSpec(shape, FLOAT32)
    )


def _is_one_window(axis: Axis, transposed: bool) -> bool:
    """Whether one side is a single pixel, and the other exactly the kernel."""
    single, window = (axis.size, axis.out) if transposed else (axis.out, axis.size)
    return single == 1 and window == axis.kernel == axis.span and not axis.begin


def _over_the_batch(work: Work, epilogue: Epilogue) -> Lowering:
    """With one window, the batch is the tile's rows and the weights are its image."""
    (x, weights, *_), output = work.inputs, work.output
    views = [strides_of(shape) for _, shape in epilogue.operands]
    shape, merged = merge_axes(output.shape[1:], [own[1:] for own in views])
    strides = [[0, 0, own[0], *padded(inner, 3)] for own, inner in zip(views, merged)]
    batch, shape = x.shape[0], padded(shape, 3, 1)
    x_strides, w_strides = (0, 0, output.size // batch), (0, 0, x.size // batch, 1)
    launch = _pointwise(
        _Product(1, 1, shape, shape, x_strides, w_strides, epilogue.expression, strides), x.size // batch, batch
    )
    image = 1 if work.head.transposed else _transposed(1, weights)
    return Lowering("gemm over the batch", [Step(launch, (image, 0, work.result, *indices_of(epilogue)))])


def convolution(work: Work, axes: Sequence[Axis], epilogue: Epilogue) -> Lowering | None:
    x, groups, transposed = work.inputs[0], work.head.group, work.head.transposed
    if math.prod([axis.kernel * (axis.stride if transposed else 1) for axis in axes]) > MOST_TABLE_ENTRIES:
        return None
    if (
        groups == 1
        and sum([axis.out > 1 for axis in axes]) < 3
        and all([_is_one_window(axis, transposed) for axis in axes])
    ):
        return _over_the_batch(work, epilogue)
    batch, channels, outputs = x.shape[0], x.shape[1] // groups, work.output.shape[1] // groups
    strides, axes = map_strides(epilogue, outputs), padded(axes, 3, UNIT_AXIS)
    # Rows should be long: an axis of one pixel goes first, and a pointwise layer's axes become one.
    if all([axis.kernel == axis.stride == 1 and axis.size == axis.out and not axis.begin for axis in axes]):
        sizes, inner = merge_axes([axis.out for axis in axes], [own[3:] for own in strides])
        axes = [Axis(size, size, 1, 1, 1, 0, 0) for size in padded(sizes, 3, 1)]
    else:
        order = sorted(
            range(3), key=lambda i: (axes[i].size, axes[i].out, axes[i].kernel, axes[i].begin) != (1, 1, 1, 0)
        )
        axes, inner = [axes[i] for i in order], [[own[3 + i] for i in order] for own in strides]
    strides = [own[:3] + padded(rest, 3) for own, rest in zip(strides, inner)]
    sizes, outs, kernel, *_ = map(list, zip(*axes))

    options = tuple([schemes_for(axis, transposed) for axis in axes])
    algorithm, box, cycles = choose(options, channels, outputs, (batch, *outs), work.winograd)
    pixels = math.prod(sizes)
    p = _Product(
        batch, groups, sizes, outs, (x.size // batch, channels * pixels, pixels), None, epilogue.expression, strides
    )
    spec = TensorSpec((groups, algorithm.blocks, algorithm.steps * algorithm.rows), FLOAT32)
    packed = Packed(1, (algorithm.key, groups, transposed), partial(_pack, algorithm, groups, kernel, transposed), spec)
    step = Step(_launch(p, algorithm, box, cycles), (0, packed, work.result, *indices_of(epilogue)))
    return Lowering(algorithm.name, [step])


def _matrices(
    work: Work, a: Shape, b: Shape, a_strides: Shape, image: int | Packed, epilogue: Epilogue
) -> Lowering | None:
    """A is the tile's weights and B its image. Leading axes become the batch and the groups."""
    rank = max(len(a), len(b))
    a, b = tuple(padded(a, rank, 1)), tuple(padded(b, rank, 1))
    leading, (rows, depth), columns = list(map(max, a[:-2], b[:-2])), a[-2:], b[-1]
    views = [[*strides_of(b)[:-2], 0, 1], [*strides_of(a)[:-2], a_strides[0] * (rows > 1), 0]]
    views += [strides_of(shape) for _, shape in epilogue.operands]
    sizes, found = merge_axes([*leading, rows], [own[:-1] for own in views])
    if rows == 1 and not (sizes and found[0][-1] == 0):  # the last axis is a batch of B's, and no rows
        sizes, found = [*sizes, 1], [[*own, 0] for own in found]
    if len(sizes) > 3:
        return None
    (batch, groups, rows), found = padded(sizes, 3, 1), [padded(own, 3) for own in found]
    strides = [[*own, 0, 0, whole[-1]] for own, whole in zip(found[2:], views[2:])]
    shape = 1, 1, columns
    p = _Product(
        batch, groups, shape, shape, (*found[0][:2], columns), (*found[1], a_strides[1]), epilogue.expression, strides
    )
    return Lowering("gemm", [Step(_pointwise(p, depth, rows), (image, 0, work.result, *indices_of(epilogue)))])


def matmul(work: Work) -> Lowering | None:
    a, b = (spec.shape for spec in work.inputs)
    return _matrices(work, a, b, (a[-1], 1), 1, work.epilogue) if len(a) > 1 and len(b) > 1 else None


def _scaled(m: Any, product: Any, *rest: Any) -> Any:
    *c, alpha, beta = rest
    return product * alpha + c[0] * beta if c else product * alpha


def gemm(work: Work) -> Lowering | None:
    if work.output.rank != 2:
        return None
    layer, (a, b, c, *_), (rows, columns) = work.head, work.given, work.output.shape
    addend = [(2, tuple(padded(c.shape, 2, 1)))] if c and layer.beta else []
    epilogue = work.epilogue.after(_scaled, *addend, constants=(layer.alpha, layer.beta))
    depth, image = a.size // rows, _transposed(1, b) if layer.transB else 1
    return _matrices(work, (rows, depth), (depth, columns), (1, rows) if layer.transA else (depth, 1), image, epilogue)
