"""Attention, without ever holding the matrix of scores.

A task is one head and a few tiles of queries, and meets the keys a block at a time. Queries run along the vectors. So
K and V are read as scalars, from wherever they lie, a head of any size fills the lanes, and the softmax needs no sum
across them. When a block raises a query's peak from 3 to 5, what it has summed so far is scaled by exp(3 - 5).

In 16 bits, each query and key is first rounded to words, as in formats/int16.py, and the product with V stays
float32. With AMX, a task splits all that it multiplies. K and V are then the weights, and the rest the image.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.cpu.epilogue import Ending, Finisher, Plane
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.launch import Scratch
from cvdnn_layers.cpu.tensors import TensorField
from cvdnn_layers.cpu.tile import RegisterTile
from cvdnn_layers.cpu.views import Dims
from cvdnn_layers.jit import amx, vectors
from cvdnn_layers.jit.ir import Int, Pointer, Value, Variable, dot, loop, max_, min_, select, unravel
from cvdnn_layers.jit.math import flushing_denormals, normal_exp
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import first_lanes, gather, interleave, lanes, load, load_columns, splat, store

ROWS, MAX_VECTORS = (6, 2) if TARGET.registers == 16 else (8, 3)  # of the register tile
KEYS = 12 * ROWS  # in a block, whose K and V the tiles of a task then find in the cache
Count = TypeVar("Count", int, Value, "Value | int")
# A peak to start from. -inf would make NaN of a block that is all masked, and no finite score may lie below it.
_LOWEST = float(np.finfo(np.float32).min)


class AttentionTensors(NamedTuple):
    q: TensorField
    k: TensorField
    v: TensorField
    y: TensorField
    epilogue: Rows[TensorField]


class Matrices(NamedTuple):
    """The strides of a stack of them."""

    outer: int
    middle: int
    inner: int
    row: int
    column: int

    def at(self, address: int, head: Sequence[Value]) -> Pointer:
        return Pointer(address) + dot(head, (self.outer, self.middle, self.inner))


class Matrix(NamedTuple):
    """A block of K or of V, as the left side of a product."""

    start: Pointer
    rows: Int
    row_stride: int
    depth: Int
    stride: int


class AttentionArgs(NamedTuple):
    middle: int  # the sizes of the stack's axes
    inner: int
    queries: int
    depth: int
    keys: int
    width: int  # of V
    tiles: int  # in a task
    packed_at: int  # in scratch, for AMX: a block of K, one of V, and a tile's product with V
    q: Matrices
    k: Matrices
    v: Matrices
    y: Matrices
    strides: Rows[Dims]  # of the epilogue's operands, over (the stack's three axes, -, key, query)


class AttentionVariant(NamedTuple):
    vectors: int  # in a tile
    dense: bool  # a query's elements lie side by side
    zeroes_nan: bool
    format: Format  # if it has steps, Q and K arrive as words
    turned: tuple[bool, bool]  # for AMX, whether K's and V's elements lie side by side across the sum
    ending: Ending  # of the scores


class _Queries:
    """A tile's state in scratch: rows of `vectors` vectors, with a query in each lane."""

    def __init__(self, p: AttentionArgs, scratch: Scratch, vectors: int, first: Value, index: Value) -> None:
        self.pitch = vectors * LANES
        self.offsets = range(0, self.pitch, LANES)
        self.first = first + index * self.pitch
        self.scores = scratch.floats
        self.peaks = self.scores + (KEYS + index * state_rows(p.depth, p.width)) * self.pitch
        self.totals = self.peaks + self.pitch
        self.q = self.peaks + 2 * self.pitch
        self.sums = self.q + whole(p.depth) * self.pitch


def whole(count: Count) -> Count:
    """Up to two of AMX's registers, which is also more than a register tile's rows or a vector."""
    return (count + 2 * amx.SIDE - 1) & -(2 * amx.SIDE)


def state_rows(depth: int, width: int) -> int:
    return 2 + whole(depth) + whole(width + ROWS)  # the last tile of rows overshoots


def _product(format: Format, tile: _Queries, block: Matrix, source: Pointer) -> Iterator[tuple[Value, int, Value]]:
    """A block times some of the tile's rows: each result's offset in scratch, its vector and its value."""
    scalars, rows, row_stride, depth, stride = block
    for row in loop(0, rows, ROWS):
        sums = RegisterTile(format, ROWS, len(tile.offsets))
        starts = [scalars + min_(row + r, rows - 1) * row_stride for r in range(ROWS)]
        words = depth - format.step_words
        for i in loop(words):
            queries = [load(source + (i * tile.pitch + at)) for at in tile.offsets]
            sums.add((start[i * stride] for start in starts), queries)
        for r, v, total in sums:
            if format.step_words:
                query_steps = load(source + (words * tile.pitch + v * LANES))
                value = sums.rescaled(r, v, starts[r][words * stride], query_steps)
            else:
                value = total.get()
            yield (row + r) * tile.pitch + v * LANES, v, value


def _pack(format: Format, block: Matrix, turned: bool, target: Pointer) -> None:
    """As AMX's left matrix. Along the sum, its padding meets zeros. Surplus rows are never read."""
    source, rows, row_stride, depth, stride = block
    for row in loop(0, whole(rows), LANES):
        top = min_(row, rows - 1)
        for i in loop(0, depth, LANES):
            corner = source + (top * row_stride + i * stride)
            if turned:
                square = load_columns(corner, stride, depth - i, rows - top)
            else:
                starts = (corner + min_(r, rows - 1 - top) * row_stride for r in range(LANES))
                square = [load(start, first_lanes(depth - i)) for start in starts]
            for r, vector in enumerate(square):
                store(target + (i * whole(rows) + (row + r) * LANES), format.weight_word(vector))


def _amx_product(tile: _Queries, packed: Pointer, rows: Int, depth: Int, source: Pointer, target: Pointer) -> None:
    for row in loop(0, rows, 2 * amx.SIDE):
        steps = ((source + i * tile.pitch, packed + (i * whole(rows) + row * LANES)) for i in loop(0, depth, amx.SIDE))
        amx.product(steps, tile.pitch, 2, len(tile.offsets), target + row * tile.pitch, tile.pitch)


def _exponentiate(
    p: AttentionArgs, format: Format, tile: _Queries, at: int, first: Int, count: Int, rows_of: Plane
) -> Value:
    """One vector of the scores of a block's keys. Gives the factor for what was summed before."""
    before = load(tile.peaks + at)
    mask = first_lanes(p.queries - tile.first - at)
    peak = Variable(before)
    total = Variable(0.0)
    scores = tile.scores + at
    for key in loop(count):
        finish = rows_of(0, first + key, tile.first)
        place = scores + key * tile.pitch
        score = finish(load(place), at, mask)
        store(place, score)
        peak.set(max_(peak, score))
    for key in loop(count):
        share = normal_exp(load(scores + key * tile.pitch) - peak)
        store(scores + key * tile.pitch, format.image_word(share))
        total.set(total + share)
    if format.on_amx:
        for key in loop(count, whole(count)):
            store(scores + key * tile.pitch, splat(0.0))
    fading = normal_exp(before - peak)
    store(tile.peaks + at, peak)
    store(tile.totals + at, load(tile.totals + at) * fading + total)
    return fading


def _turn(q: Pointer, p: AttentionArgs, queries: Value, target: Pointer, variant: AttentionVariant) -> None:
    """A vector of queries into a tile. If they are dense, zeros follow them up to a whole vector."""
    pitch = variant.vectors * LANES
    for i in loop(0, p.depth, LANES if variant.dense else 1):
        if variant.dense:
            square = load_columns(q + i, p.q.row, queries, p.depth - i)
        else:
            square = [gather(q + i * p.q.column, min_(lanes(), splat(queries - 1)) * splat(p.q.row))]
        for j, vector in enumerate(square):
            store(target + (i + j) * pitch, variant.format.image_word(vector))


def _start(p: AttentionArgs, q: Pointer, tile: _Queries, variant: AttentionVariant) -> None:
    for at in loop(0, tile.pitch, LANES):
        top = min_(tile.first + at, p.queries - 1)
        _turn(q + top * p.q.row, p, p.queries - top, tile.q + at, variant)
        for i in loop(p.width):
            store(tile.sums + (i * tile.pitch + at), splat(0.0))
        store(tile.peaks + at, splat(_LOWEST))
        store(tile.totals + at, splat(0.0))


def _finish(p: AttentionArgs, y: Pointer, tile: _Queries, zeroes_nan: bool) -> None:
    """A query whose scores are all -inf has a total of 0, and so gives NaN, as a softmax does."""
    for at in loop(0, min_(tile.pitch, p.queries - tile.first), LANES):
        total = load(tile.totals + at)
        for column in loop(0, p.width, LANES):
            square = [load(tile.sums + ((column + i) * tile.pitch + at)) * (1.0 / total) for i in range(LANES)]
            if zeroes_nan:
                square = [select(total > 0, vector, 0) for vector in square]
            corner = y + ((tile.first + at) * p.y.row + column)
            vectors.store_rows(corner, p.y.row, interleave(square), p.queries - tile.first - at, p.width - column)


@flushing_denormals()
def attend(
    p: AttentionArgs, tensors: AttentionTensors, task: Value, scratch: Scratch, variant: AttentionVariant
) -> None:
    format = variant.format
    pitch = variant.vectors * LANES
    *head, band = unravel(task, [p.middle, p.inner, (p.queries + p.tiles * pitch - 1) // (p.tiles * pitch)])
    q = p.q.at(tensors.q, head)
    k = p.k.at(tensors.k, head)
    v = p.v.at(tensors.v, head)
    y = p.y.at(tensors.y, head)
    first = band * p.tiles * pitch
    rows_of = Finisher(variant.ending, tensors.epilogue, p.strides).plane(*head)

    def tiles() -> Iterator[_Queries]:
        for index in loop(min_(p.tiles, (p.queries - first + pitch - 1) // pitch)):
            yield _Queries(p, scratch, variant.vectors, first, index)

    def meet(key: Value, keys: Matrix, values: Matrix) -> None:
        for tile in tiles():
            for at, _, score in _product(format, tile, keys, tile.q):
                store(tile.scores + at, score)
            fading = [_exponentiate(p, FLOATS, tile, at, key, keys.rows, rows_of) for at in tile.offsets]
            for at, vector, part in _product(FLOATS, tile, values, tile.scores):
                store(tile.sums + at, load(tile.sums + at) * fading[vector] + part)

    def meet_on_amx(key: Value, keys: Matrix, values: Matrix) -> None:
        packed_keys = scratch.floats + p.packed_at
        _pack(format, keys, variant.turned[0], packed_keys)
        packed_values = packed_keys + KEYS * whole(p.depth)
        _pack(format, values, variant.turned[1], packed_values)
        parts = packed_values + KEYS * whole(p.width)
        for tile in tiles():
            _amx_product(tile, packed_keys, keys.rows, keys.depth, tile.q, tile.scores)
            fading = [_exponentiate(p, format, tile, at, key, keys.rows, rows_of) for at in tile.offsets]
            _amx_product(tile, packed_values, values.rows, values.depth, tile.scores, parts)
            for row in loop(0, p.width * pitch, pitch):
                for at, factor in zip(tile.offsets, fading):
                    store(tile.sums + (row + at), load(tile.sums + (row + at)) * factor + load(parts + (row + at)))

    for tile in tiles():
        _start(p, q, tile, variant)
    meet_block = meet_on_amx if format.on_amx else meet
    with amx.configured() if format.on_amx else nullcontext():
        for key in loop(0, p.keys, KEYS):
            count = min_(KEYS, p.keys - key)
            keys = Matrix(k + key * p.k.column, count, p.k.column, p.depth, p.k.row)
            meet_block(key, keys, Matrix(v + key * p.v.row, p.width, p.v.column, count, p.v.row))
    for tile in tiles():
        _finish(p, y, tile, variant.zeroes_nan)
