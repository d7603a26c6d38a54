"""Attention, without ever holding the matrix of scores.

A task is one head and a few tiles of queries, and meets the keys a block at a time. Queries run along the vectors. So
K and V are read as scalars, from wherever they lie, a head of any size fills the lanes, and the softmax needs no sum
across them. When a block raises a query's peak from 3 to 5, what it has summed so far is scaled by exp(3 - 5).

In 16 bits, each query and key is first rounded to words, as in gemm/rounding.py, and the product with V stays float32.
With AMX, a task splits all that it multiplies, as in gemm/splitting.py.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from cvdnn_layers.attention import Attention
from cvdnn_layers.base import FLOAT32, Shape, TensorSpec
from cvdnn_layers.cpu.copy import Move, copies, transposing
from cvdnn_layers.cpu.epilogue import Ending, Finisher, Row, unstorable
from cvdnn_layers.cpu.gemm import choice, rounding
from cvdnn_layers.cpu.gemm.algorithm import SUFFIXES
from cvdnn_layers.cpu.gemm.splitting import split_input, split_weight
from cvdnn_layers.cpu.gemm.task import Element
from cvdnn_layers.cpu.launch import MAX_AXIS, Scratch, Tensors, ceil_div, launch, step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import RANK, Dims, View, merge_axes, padded, strides_of
from cvdnn_layers.fused import Epilogue, analyse
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.dots import add_dots
from cvdnn_layers.jit.ir import VECTOR, Int, Pointer, Value, Variable, dot, loop, max_, min_, select, unravel
from cvdnn_layers.jit.math import flushing_denormals, normal_exp
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import (
    first_lanes,
    gather,
    interleave,
    lanes,
    load,
    load_columns,
    splat,
    store,
    store_rows,
)
from cvdnn_layers.lowering import Declined, Lowering, Step
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.symbolic import opaque

ROWS, MAX_VECTORS = (6, 2) if TARGET.registers == 16 else (8, 3)  # of the register tile
KEYS, MAX_TILES = 12 * ROWS, 4  # in a block, whose K and V the tiles of a task then find in the cache
Count = TypeVar("Count", int, Value, "Value | int")
_LOWEST = -3e38  # a peak to start from. -inf would make NaN of a block that is all masked.


class AttentionTensors(NamedTuple):
    q: int
    k: int
    v: int
    y: int
    epilogue: Rows[int]


class Matrices(NamedTuple):
    """The strides of a stack of them."""

    outer: int
    middle: int
    inner: int
    row: int
    column: int

    def at(self, address: int, head: Sequence[Value]) -> Pointer:
        return Pointer(address) + dot(head, (self.outer, self.middle, self.inner))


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
        self.peaks = self.scores + (KEYS + index * _state_rows(p.depth, p.width)) * self.pitch
        self.totals, self.q = self.peaks + self.pitch, self.peaks + 2 * self.pitch
        self.sums = self.q + _whole(p.depth) * self.pitch


def _whole(count: Count) -> Count:
    """Up to two of AMX's registers, which is also more than a register tile's rows or a vector."""
    return (count + 2 * amx.SIDE - 1) & -(2 * amx.SIDE)


def _state_rows(depth: int, width: int) -> int:
    return 2 + _whole(depth) + _whole(width + ROWS)  # the last tile of rows overshoots


def _product(
    tile: _Tile,
    scalars: Pointer,
    rows: Int,
    row_stride: int,
    depth: Int,
    stride: int,
    source: Pointer,
    rounded: bool = False,
) -> Iterator[tuple[Value, int, Value]]:
    """A strided matrix times some of the tile's rows: each result's offset in scratch, its vector and its value."""
    for row in loop(0, rows, ROWS):
        sums = [[Variable(splat(0 if rounded else 0.0)) for _ in tile.offsets] for _ in range(ROWS)]
        starts = [scalars + min_(row + r, rows - 1) * row_stride for r in range(ROWS)]
        for i in loop(last := depth - int(rounded)):
            vectors = [load(source + (i * tile.pitch + at)) for at in tile.offsets]
            for totals, start in zip(sums, starts):
                factor = splat(start[i * stride])
                for total, vector in zip(totals, vectors):
                    total.set(add_dots(total, factor, vector) if rounded else total + factor * vector)
        for r, totals in enumerate(sums):
            for v, total in enumerate(totals):
                value = total.get()
                if rounded:
                    steps = load(source + (last * tile.pitch + v * LANES)), splat(starts[r][last * stride])
                    value = value.cast("sitofp", VECTOR) * steps[0] * steps[1]
                yield (row + r) * tile.pitch + v * LANES, v, value


def _pack(source: Pointer, rows: Int, row_stride: int, depth: Int, stride: int, turned: bool, target: Pointer) -> None:
    """A strided matrix as AMX's left one. What lies beyond it is finite, and will meet zeros."""
    for row in loop(0, _whole(rows), LANES):
        top = min_(row, rows - 1)
        for i in loop(0, depth, LANES):
            corner = source + (top * row_stride + i * stride)
            if turned:
                square = load_columns(corner, stride, depth - i, rows - top)
            else:
                square = [
                    load(corner + min_(r, rows - 1 - top) * row_stride, first_lanes(depth - i)) for r in range(LANES)
                ]
            for r, vector in enumerate(square):
                store(target + (i * _whole(rows) + (row + r) * LANES), split_weight(vector))


def _amx_product(tile: _Tile, packed: Pointer, rows: Int, depth: Int, source: Pointer, target: Pointer) -> None:
    for row in loop(0, rows, 2 * amx.SIDE):
        steps = ((source + i * tile.pitch, packed + (i * _whole(rows) + row * LANES)) for i in loop(0, depth, amx.SIDE))
        amx.product(steps, tile.pitch, 2, len(tile.offsets), target + row * tile.pitch, tile.pitch)


def _exponentiate(
    p: AttentionArgs,
    tile: _Tile,
    at: int,
    first_key: Value,
    count: Value,
    rows_of: Callable[[Int, Int, Int], Row],
    split: bool,
) -> Value:
    """One vector of a block's scores. Gives the factor for what was summed before."""
    before, mask = load(tile.peaks + at), first_lanes(p.queries - tile.first - at)
    peak, total, scores = Variable(before), Variable(0.0), tile.scores + at
    for key in loop(count):
        finish = rows_of(0, first_key + key, tile.first)
        store(scores + key * tile.pitch, score := finish(load(scores + key * tile.pitch), at, mask))
        peak.set(max_(peak, score))
    for key in loop(count):
        share = normal_exp(load(scores + key * tile.pitch) - peak)
        store(scores + key * tile.pitch, split_input(share) if split else share)
        total.set(total + share)
    for key in loop(count, _whole(count)) if split else ():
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
            vectors = load_columns(q + i, p.q.row, queries, p.depth - i)
        else:
            vectors = [gather(q + i * p.q.column, min_(lanes(), splat(queries - 1)) * splat(p.q.row))]
        for j, vector in enumerate(vectors):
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

    def _meet(key: Value, count: Value, keys: Pointer, values: Pointer) -> None:
        for tile in tiles():
            rounded = variant.element == Element.ROUNDED
            for at, _, score in _product(tile, keys, count, p.k.column, p.depth, p.k.row, tile.q, rounded):
                store(tile.scores + at, score)
            fading = [_exponentiate(p, tile, at, key, count, rows_of, split=False) for at in tile.offsets]
            for at, vector, part in _product(tile, values, p.width, p.v.column, count, p.v.row, tile.scores):
                store(tile.sums + at, load(tile.sums + at) * fading[vector] + part)

    def _meet_on_amx(key: Value, count: Value, keys: Pointer, values: Pointer) -> None:
        _pack(keys, count, p.k.column, p.depth, p.k.row, variant.turned[0], keys := scratch.floats + p.packed_at)
        _pack(values, p.width, p.v.column, count, p.v.row, variant.turned[1], values := keys + KEYS * _whole(p.depth))
        parts = values + KEYS * _whole(p.width)
        for tile in tiles():
            _amx_product(tile, keys, count, p.depth, tile.q, tile.scores)
            fading = [_exponentiate(p, tile, at, key, count, rows_of, split=True) for at in tile.offsets]
            _amx_product(tile, values, p.width, count, tile.scores, parts)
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
    with amx.configured() if variant.element.on_amx else nullcontext():
        for key in loop(0, p.keys, KEYS):
            meet = _meet_on_amx if variant.element.on_amx else _meet
            count = min_(KEYS, p.keys - key)
            meet(key, count, k + key * p.k.column, v + key * p.v.row)
    for tile in tiles():
        for at in loop(0, min_(pitch, p.queries - tile.first), LANES):
            total = load(tile.totals + at)
            for column in loop(0, p.width, LANES):
                square = [load(tile.sums + ((column + i) * pitch + at)) * (1.0 / total) for i in range(LANES)]
                square = [select(total > 0, own, 0) for own in square] if variant.zeroes_nan else square
                corner = y + ((tile.first + at) * p.y.row + column)
                store_rows(corner, p.y.row, interleave(square), p.queries - tile.first - at, p.width - column)


def _chain(layer: Attention, inputs: Sequence[TensorSpec]) -> tuple[Shape, Epilogue] | Declined:
    """The scores' shape, and their epilogue. Swin splits the first axis in two, to add a mask for each window."""
    scores = layer.scores(inputs)
    plain, shape = scores[0].shape, max([own.shape for own in scores], key=len)
    is_split = len(shape) == len(plain) + 1 > 3 and shape[2:] == plain[1:]
    members, numbers = [], list(range(len(inputs) + 1))
    for (member, operands), result in zip(layer.chain, scores[1:]):
        if result.shape != plain and not (is_split and result.shape == shape):
            return Declined("its scores change their shape")
        if isinstance(member, Elementwise):
            others = [inputs[i] for i in operands if i is not None and i < len(inputs)]
            if result.rank < len(shape) and any([x.rank == result.rank and x.shape[0] > 1 for x in others]):
                return Declined("its scores change their shape")
            members.append((member, tuple([i and numbers[i] for i in operands])))
        numbers.append(len(inputs) + len(members))
    if scores[-1].shape != plain or layer.form.softmax.axis % len(plain) != len(plain) - 1:
        return Declined("its softmax is not over the keys")
    epilogue = analyse(tuple(members), inputs, [scores[0]._replace(shape=shape)])[1] if members else Epilogue()
    return epilogue if isinstance(epilogue, Declined) else unstorable(epilogue, inputs) or (shape, epilogue)


@opaque
def _tile_vectors(queries: int) -> int:
    """A wider tile is a little faster, unless more of it stays empty."""
    return min(range(1, MAX_VECTORS + 1), key=lambda n: ceil_div(queries, n * LANES) * (n + 0.4))


@opaque
def _is_worth_rounding(queries: int, keys: int, depth: int) -> bool:
    """With so many scores, the faster products repay the passes that round."""
    costs = TARGET.costs
    saved = depth * (1 / costs.fmas_per_cycle - 0.5 / costs.dots_per_cycle) - costs.rescaling
    spent = (queries + keys) * (2 * depth * costs.rounding + 50 * LANES)
    return Element.ROUNDED in choice.roundings(depth) and queries * keys * saved > 2 * spent


@opaque
def _is_worth_splitting(queries: int, keys: int, depth: int) -> bool:
    return min(queries, keys) >= 2 * amx.SIDE and depth >= amx.SIDE // 2 and amx.available()


def _rounded(work: Work[Attention], operand: int, view: View) -> tuple[list[Step], list[TensorSpec], View]:
    """The rows of Q, or the columns of K, as words. Each takes two temporaries: a plain copy, and the words."""
    order = [*range(len(view.shape) - 2), *((-1, -2) if operand else (-2, -1))]
    view, plain = view.transposed(order), work.temporary(2 * operand)
    copy = copies(FLOAT32, [Move(operand, view, plain, View.of(view.shape))])
    assert isinstance(copy, Lowering)
    last, words = rounding.by_rows(Tensors(plain, plain + 1), math.prod(view.shape[:-1]), view.shape[-1])
    found = View.of([*view.shape[:-1], words.shape[1]]).transposed(order)
    return [*copy.steps, last], [TensorSpec(tuple(view.shape), FLOAT32), words], found


@lowers(Attention, dtypes=None)
def attention(work: Work[Attention]) -> Lowering | Declined:
    layer, inputs = work.layer, [work.input(i) for i in range(len(work.inputs))]
    if work.output.dtype != FLOAT32 or any([x.dtype != FLOAT32 or x.rank < 2 for x in inputs[:3]]):
        return Declined("it takes only matrices of float32")
    if isinstance(found := _chain(layer, inputs), Declined):
        return found
    (*stack, queries, keys), epilogue = found
    views = [View.of(x.shape) for x in (*inputs[:3], work.output)]
    views[:3] = [x.transposed(own.order(len(x.shape))) if own else x for own, x in zip(layer.form.transposes, views)]
    if queries < LANES // 2 or math.prod(stack) != math.prod(work.output.shape[:-2]):
        return Declined("it has too few queries to fill a vector, or V broadcasts its scores")
    if max([x.size for x in inputs]) >= MAX_AXIS:
        return Declined("its elements lie too far apart for 32-bit offsets")
    steps, temporaries = list[Step](), list[TensorSpec]()
    copyable = work.output.rank <= RANK and max(inputs[0].size, inputs[1].size) * LANES < MAX_AXIS
    dense = views[0].strides[-1] == 1 and all([1 in own.strides[-2:] for own in views[1:3]])
    element = Element.FLOAT32
    if work.options.rounding and dense and _is_worth_splitting(queries, keys, views[0].shape[-1]):
        element = Element.SPLIT
    elif work.options.rounding and copyable and _is_worth_rounding(queries, keys, views[0].shape[-1]):
        element = Element.ROUNDED
    rounded = element == Element.ROUNDED
    for i in range(2 * rounded):
        passes, specs, views[i] = _rounded(work, i, views[i])
        steps, temporaries = steps + passes, temporaries + specs
    strides = [padded(own.strides, work.output.rank, 0) for own in views]
    if len(stack) + 2 > work.output.rank:
        strides = [[own[0] * stack[1], *own] for own in strides]
    numbers = list(epilogue.indices)
    for i, (number, shape) in enumerate(epilogue.operands):
        strides.append(list(strides_of(shape)))
        if min(shape[-2:]) > 1:  # a mask or a bias. Along the queries it would take gathers, so it is transposed first
            numbers[i], strides[-1][-2:] = work.temporary(len(temporaries)), (1, queries)
            steps += transposing(number, numbers[i], shape, inputs[number].dtype)
            temporaries.append(TensorSpec(shape, inputs[number].dtype))
    sizes, merged = merge_axes(stack, [own[:-2] for own in strides])
    if len(sizes) > 3:
        return Declined("its leading axes broadcast in more than three ways")
    q, k, v, y, *others = [Matrices(*padded(own, 3, 0), *whole[-2:]) for own, whole in zip(merged, strides)]
    operands = [[own.outer, own.middle, own.inner, 0, own.column, own.row] for own in others]
    vectors, most = (2, 2 * MAX_TILES) if element.on_amx else (_tile_vectors(queries), MAX_TILES)
    heads, depth, width = math.prod(sizes), views[0].shape[-1], work.output.shape[-1]
    count = ceil_div(queries, vectors * LANES)
    tiles = max(min(most, count, heads * count // (4 * work.options.threads)), 1)
    _, middle, inner = padded(sizes, 3, 1)
    scratch = (KEYS + tiles * _state_rows(depth, width)) * vectors * LANES
    arguments = AttentionArgs(
        middle, inner, queries, depth, keys, width, tiles, scratch, q=q, k=k, v=v, y=y, strides=operands
    )
    ending = Ending.of(work._replace(epilogue=epilogue), operands)
    turned = (element.on_amx and k.row != 1, element.on_amx and v.row != 1)
    variant = AttentionVariant(vectors, q.column == 1, layer.form.zeroes_nan, element, turned, ending)
    cycles = heads * count * vectors * keys * ((depth + width) / (12 if element.on_amx else 2) + 16)
    scratch += element.on_amx * (KEYS * _whole(depth) + (KEYS + vectors * LANES) * _whole(width))
    kernel = launch(attend, variant, arguments, heads * ceil_div(count, tiles), cycles, scratch)
    factors = (work.temporary(1), work.temporary(3)) if rounded else (0, 1)
    tensors = AttentionTensors(*factors, v=2, y=work.result(), epilogue=numbers)
    return Lowering("attention" + SUFFIXES[element], [*steps, step(kernel, tensors)], temporaries)
