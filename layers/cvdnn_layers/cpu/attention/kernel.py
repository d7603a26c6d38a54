"""Attention, without ever holding the matrix of scores.

A task is one head and a few tiles of queries, and meets the keys a block at a time. Queries run along the vectors. So
K and V are read as scalars, from wherever they lie, a head of any size fills the lanes, and the softmax needs no sum
across them. When a block raises a query's peak from 3 to 5, what it has summed so far is scaled by exp(3 - 5).

In 16 bits, each query and key is first rounded to words, as in gemm/rounding.py, and the product with V stays float32.
With AMX, a task splits all that it multiplies, as in gemm/splitting.py.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from cvdnn_layers.cpu.epilogue import Ending, Finisher, Plane
from cvdnn_layers.cpu.gemm.splitting import split_input, split_weight
from cvdnn_layers.cpu.gemm.task import Element
from cvdnn_layers.cpu.launch import Scratch
from cvdnn_layers.cpu.tensors import TensorField
from cvdnn_layers.cpu.views import Dims
from cvdnn_layers.jit import amx, vectors
from cvdnn_layers.jit.dots import add_dots
from cvdnn_layers.jit.ir import VECTOR, Int, Pointer, Value, Variable, dot, loop, max_, min_, select, unravel
from cvdnn_layers.jit.math import flushing_denormals, normal_exp
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import first_lanes, gather, interleave, lanes, load, load_columns, splat, store

ROWS, MAX_VECTORS = (6, 2) if TARGET.registers == 16 else (8, 3)  # of the register tile
KEYS = 12 * ROWS  # in a block, whose K and V the tiles of a task then find in the cache
Count = TypeVar("Count", int, Value, "Value | int")
_LOWEST = -3e38  # a peak to start from. -inf would make NaN of a block that is all masked.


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
    element: Element  # if ROUNDED, Q and K arrive as words
    turned: tuple[bool, bool]  # for AMX, whether K's and V's elements lie side by side across the sum
    ending: Ending  # of the scores


class _Tile:
    """A tile's state in scratch: rows of `vectors` vectors, with a query in each lane."""

    def __init__(self, p: AttentionArgs, scratch: Scratch, vectors: int, first: Value, index: Value) -> None:
        self.pitch, self.offsets = vectors * LANES, range(0, vectors * LANES, LANES)
        self.first, self.scores = first + index * self.pitch, scratch.floats
        self.peaks = self.scores + (KEYS + index * state_rows(p.depth, p.width)) * self.pitch
        self.totals, self.q = self.peaks + self.pitch, self.peaks + 2 * self.pitch
        self.sums = self.q + whole(p.depth) * self.pitch


def whole(count: Count) -> Count:
    """Up to two of AMX's registers, which is also more than a register tile's rows or a vector."""
    return (count + 2 * amx.SIDE - 1) & -(2 * amx.SIDE)


def state_rows(depth: int, width: int) -> int:
    return 2 + whole(depth) + whole(width + ROWS)  # the last tile of rows overshoots


def _product(tile: _Tile, block: Matrix, source: Pointer, rounded: bool = False) -> Iterator[tuple[Value, int, Value]]:
    """A block times some of the tile's rows: each result's offset in scratch, its vector and its value."""
    scalars, rows, row_stride, depth, stride = block
    for row in loop(0, rows, ROWS):
        sums = [[Variable(splat(0 if rounded else 0.0)) for _ in tile.offsets] for _ in range(ROWS)]
        starts = [scalars + min_(row + r, rows - 1) * row_stride for r in range(ROWS)]
        for i in loop(last := depth - int(rounded)):
            queries = [load(source + (i * tile.pitch + at)) for at in tile.offsets]
            for totals, start in zip(sums, starts):
                factor = splat(start[i * stride])
                for total, vector in zip(totals, queries):
                    total.set(add_dots(total, factor, vector) if rounded else total + factor * vector)
        for r, totals in enumerate(sums):
            for v, total in enumerate(totals):
                value = total.get()
                if rounded:
                    steps = load(source + (last * tile.pitch + v * LANES)), splat(starts[r][last * stride])
                    value = value.cast("sitofp", VECTOR) * steps[0] * steps[1]
                yield (row + r) * tile.pitch + v * LANES, v, value


def _pack(block: Matrix, turned: bool, target: Pointer) -> None:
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
                store(target + (i * whole(rows) + (row + r) * LANES), split_weight(vector))


def _amx_product(tile: _Tile, packed: Pointer, rows: Int, depth: Int, source: Pointer, target: Pointer) -> None:
    for row in loop(0, rows, 2 * amx.SIDE):
        steps = ((source + i * tile.pitch, packed + (i * whole(rows) + row * LANES)) for i in loop(0, depth, amx.SIDE))
        amx.product(steps, tile.pitch, 2, len(tile.offsets), target + row * tile.pitch, tile.pitch)


def _exponentiate(p: AttentionArgs, tile: _Tile, at: int, first: Int, count: Int, rows_of: Plane, split: bool) -> Value:
    """One vector of the scores of a block's keys. Gives the factor for what was summed before."""
    before, mask = load(tile.peaks + at), first_lanes(p.queries - tile.first - at)
    peak, total, scores = Variable(before), Variable(0.0), tile.scores + at
    for key in loop(count):
        finish = rows_of(0, first + key, tile.first)
        store(scores + key * tile.pitch, score := finish(load(scores + key * tile.pitch), at, mask))
        peak.set(max_(peak, score))
    for key in loop(count):
        share = normal_exp(load(scores + key * tile.pitch) - peak)
        store(scores + key * tile.pitch, split_input(share) if split else share)
        total.set(total + share)
    for key in loop(count, whole(count)) if split else ():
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
            store(target + (i + j) * pitch, split_input(vector) if variant.element.on_amx else vector)


@flushing_denormals()
def attend(
    p: AttentionArgs, tensors: AttentionTensors, task: Value, scratch: Scratch, variant: AttentionVariant
) -> None:
    pitch = variant.vectors * LANES
    *head, band = unravel(task, [p.middle, p.inner, (p.queries + p.tiles * pitch - 1) // (p.tiles * pitch)])
    q, k, v, y = p.q.at(tensors.q, head), p.k.at(tensors.k, head), p.v.at(tensors.v, head), p.y.at(tensors.y, head)
    first, rows_of = band * p.tiles * pitch, Finisher(variant.ending, tensors.epilogue, p.strides).plane(*head)

    def tiles() -> Iterator[_Tile]:
        for index in loop(min_(p.tiles, (p.queries - first + pitch - 1) // pitch)):
            yield _Tile(p, scratch, variant.vectors, first, index)

    def meet(key: Value, keys: Matrix, values: Matrix) -> None:
        for tile in tiles():
            for at, _, score in _product(tile, keys, tile.q, rounded=variant.element == Element.ROUNDED):
                store(tile.scores + at, score)
            fading = [_exponentiate(p, tile, at, key, keys.rows, rows_of, split=False) for at in tile.offsets]
            for at, vector, part in _product(tile, values, tile.scores):
                store(tile.sums + at, load(tile.sums + at) * fading[vector] + part)

    def meet_on_amx(key: Value, keys: Matrix, values: Matrix) -> None:
        _pack(keys, variant.turned[0], packed_keys := scratch.floats + p.packed_at)
        _pack(values, variant.turned[1], packed_values := packed_keys + KEYS * whole(p.depth))
        parts = packed_values + KEYS * whole(p.width)
        for tile in tiles():
            _amx_product(tile, packed_keys, keys.rows, keys.depth, tile.q, tile.scores)
            fading = [_exponentiate(p, tile, at, key, keys.rows, rows_of, split=True) for at in tile.offsets]
            _amx_product(tile, packed_values, values.rows, values.depth, tile.scores, parts)
            for row in loop(0, p.width * pitch, pitch):
                for at, factor in zip(tile.offsets, fading):
                    store(tile.sums + (row + at), load(tile.sums + (row + at)) * factor + load(parts + (row + at)))

    for tile in tiles():
        for at in loop(0, pitch, LANES):
            top = min_(tile.first + at, p.queries - 1)
            _turn(q + top * p.q.row, p, p.queries - top, tile.q + at, variant)
            for i in loop(p.width):
                store(tile.sums + (i * pitch + at), splat(0.0))
            store(tile.peaks + at, splat(_LOWEST))
            store(tile.totals + at, splat(0.0))
    meet_block = meet_on_amx if variant.element.on_amx else meet
    with amx.configured() if variant.element.on_amx else nullcontext():
        for key in loop(0, p.keys, KEYS):
            count = min_(KEYS, p.keys - key)
            keys = Matrix(k + key * p.k.column, count, p.k.column, p.depth, p.k.row)
            meet_block(key, keys, Matrix(v + key * p.v.row, p.width, p.v.column, count, p.v.row))
    for tile in tiles():
        for at in loop(0, min_(pitch, p.queries - tile.first), LANES):
            total = load(tile.totals + at)
            for column in loop(0, p.width, LANES):
                square = [load(tile.sums + ((column + i) * pitch + at)) * (1.0 / total) for i in range(LANES)]
                square = [select(total > 0, own, 0) for own in square] if variant.zeroes_nan else square
                corner = y + ((tile.first + at) * p.y.row + column)
                vectors.store_rows(corner, p.y.row, interleave(square), p.queries - tile.first - at, p.width - column)
