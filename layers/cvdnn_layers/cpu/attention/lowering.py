"""Attention: which of its forms the kernel takes, and in how many bits."""

import math
from collections.abc import Sequence

from cvdnn_layers.attention import Attention
from cvdnn_layers.base import FLOAT32, Shape, TensorSpec
from cvdnn_layers.cpu.attention import kernel
from cvdnn_layers.cpu.attention.kernel import KEYS, AttentionArgs, AttentionTensors, AttentionVariant, Matrices, whole
from cvdnn_layers.cpu.copy import Move, copies, transposing
from cvdnn_layers.cpu.epilogue import Ending, check_storable
from cvdnn_layers.cpu.gemm import choice, rounding
from cvdnn_layers.cpu.gemm.algorithm import SUFFIXES
from cvdnn_layers.cpu.gemm.task import Element
from cvdnn_layers.cpu.launch import MAX_AXIS, Tensors, ceil_div, launch, step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import RANK, View, merge_axes, padded, strides_of
from cvdnn_layers.fused import Epilogue, analyse
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.lowering import Declined, Lowering, Step
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.symbolic import max_of, min_of, opaque

MAX_TILES, MAX_AMX_TILES = 4, 8  # in a task


def _chain(layer: Attention, inputs: Sequence[TensorSpec]) -> tuple[Shape, Epilogue]:
    """The scores' shape, and their epilogue. Swin splits the first axis in two, to add a mask for each window."""
    scores = layer.scores(inputs)
    plain, shape = scores[0].shape, max([own.shape for own in scores], key=len)
    is_split = len(shape) == len(plain) + 1 > 3 and shape[2:] == plain[1:]
    members, numbers = [], list(range(len(inputs) + 1))
    for (member, operands), result in zip(layer.chain, scores[1:]):
        if result.shape != plain and not (is_split and result.shape == shape):
            raise Declined("its scores change their shape")
        if isinstance(member, Elementwise):
            others = [inputs[i] for i in operands if i is not None and i < len(inputs)]
            if result.rank < len(shape) and any([x.rank == result.rank and x.shape[0] > 1 for x in others]):
                raise Declined("its scores change their shape")
            members.append((member, tuple([i and numbers[i] for i in operands])))
        numbers.append(len(inputs) + len(members))
    if scores[-1].shape != plain or layer.form.softmax.axis % len(plain) != len(plain) - 1:
        raise Declined("its softmax is not over the keys")
    epilogue = analyse(tuple(members), inputs, [scores[0]._replace(shape=shape)])[1] if members else Epilogue()
    if isinstance(epilogue, str):
        raise Declined(epilogue)
    check_storable(epilogue, inputs)
    return shape, epilogue


@opaque
def _tile_vectors(queries: int) -> int:
    """A wider tile is a little faster, unless more of it stays empty."""
    return min(range(1, kernel.MAX_VECTORS + 1), key=lambda n: ceil_div(queries, n * LANES) * (n + 0.4))


@opaque
def _is_worth_rounding(queries: int, keys: int, depth: int) -> bool:
    """With so many scores, the faster products repay the passes that round."""
    costs = TARGET.costs
    saved = depth * (1 / costs.fmas_per_cycle - 0.5 / costs.dots_per_cycle) - costs.rescaling
    spent = (queries + keys) * (2 * depth * costs.rounding + 50 * LANES)
    return Element.ROUNDED in choice.roundings(depth) and queries * keys * saved > 2 * spent


@opaque
def _is_worth_splitting(queries: int, keys: int, depth: int, width: int) -> bool:
    """With so many scores, AMX repays its padding, and packing K and V in each task."""
    plain = ceil_div(queries, LANES) * keys * (depth + width) / TARGET.costs.fmas_per_cycle
    words, tasks = whole(depth) + whole(width), ceil_div(queries, 2 * LANES * MAX_AMX_TILES)
    for_each_key = whole(queries) / LANES * (words * TARGET.costs.amx_product / amx.SIDE**2 + 6) + tasks * words / 2
    return plain > 1.5 * (whole(keys) * for_each_key + 800 * tasks) and amx.available()


def _rounded(work: Work[Attention], operand: int, view: View) -> tuple[list[Step], list[TensorSpec], View]:
    """The rows of Q, or the columns of K, as words. Each takes two temporaries: a plain copy, and the words."""
    order = [*range(len(view.shape) - 2), *((-1, -2) if operand else (-2, -1))]
    view, plain = view.transposed(order), work.temporary(2 * operand)
    copy = copies(FLOAT32, [Move(operand, view, plain, View.of(view.shape))])
    last, words = rounding.by_rows(Tensors(plain, plain + 1), math.prod(view.shape[:-1]), view.shape[-1])
    found = View.of([*view.shape[:-1], words.shape[1]]).transposed(order)
    return [*copy.steps, last], [TensorSpec(tuple(view.shape), FLOAT32), words], found


@lowers(Attention, dtypes=None)
def attention(work: Work[Attention]) -> Lowering:
    layer, inputs = work.layer, [work.input(i) for i in range(len(work.inputs))]
    if work.output.dtype != FLOAT32 or any([x.dtype != FLOAT32 or x.rank < 2 for x in inputs[:3]]):
        raise Declined("it takes only matrices of float32")
    (*stack, queries, keys), epilogue = _chain(layer, inputs)
    views = [View.of(x.shape) for x in (*inputs[:3], work.output)]
    views[:3] = [x.transposed(own.order(len(x.shape))) if own else x for own, x in zip(layer.form.transposes, views)]
    if queries < LANES // 2 or math.prod(stack) != math.prod(work.output.shape[:-2]):
        raise Declined("it has too few queries to fill a vector, or V broadcasts its scores")
    if max_of([x.size for x in inputs]) >= MAX_AXIS:
        raise Declined("its elements lie too far apart for 32-bit offsets")
    steps, temporaries = list[Step](), list[TensorSpec]()
    copyable = work.output.rank <= RANK and max_of(inputs[0].size, inputs[1].size) * LANES < MAX_AXIS
    dense = views[0].strides[-1] == 1 and all([1 in own.strides[-2:] for own in views[1:3]])
    element = Element.FLOAT32
    if work.options.rounding and dense and _is_worth_splitting(queries, keys, views[0].shape[-1], views[2].shape[-1]):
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
        if min_of(shape[-2:]) > 1:  # a mask or a bias, which would take gathers along the queries, unless transposed
            numbers[i], strides[-1][-2:] = work.temporary(len(temporaries)), (1, queries)
            steps += transposing(number, numbers[i], shape, inputs[number].dtype)
            temporaries.append(TensorSpec(shape, inputs[number].dtype))
    sizes, merged = merge_axes(stack, [own[:-2] for own in strides])
    if len(sizes) > 3:
        raise Declined("its leading axes broadcast in more than three ways")
    q, k, v, y, *others = [Matrices(*padded(own, 3, 0), *full[-2:]) for own, full in zip(merged, strides)]
    operands = [[own.outer, own.middle, own.inner, 0, own.column, own.row] for own in others]
    vectors, most = (2, MAX_AMX_TILES) if element.on_amx else (_tile_vectors(queries), MAX_TILES)
    heads, depth, width = math.prod(sizes), views[0].shape[-1], work.output.shape[-1]
    count = ceil_div(queries, vectors * LANES)
    tiles = max_of(min_of(most, count, heads * count // (4 * work.options.threads)), 1)
    _, middle, inner = padded(sizes, 3, 1)
    scratch = (KEYS + tiles * kernel.state_rows(depth, width)) * vectors * LANES
    arguments = AttentionArgs(
        middle, inner, queries, depth, keys, width, tiles, scratch, q=q, k=k, v=v, y=y, strides=operands
    )
    ending = Ending.of(work._replace(epilogue=epilogue), operands)
    turned = (element.on_amx and k.row != 1, element.on_amx and v.row != 1)
    variant = AttentionVariant(vectors, q.column == 1, layer.form.zeroes_nan, element, turned, ending)
    cycles = heads * count * vectors * keys * ((depth + width) / (12 if element.on_amx else 2) + 16)
    scratch += element.on_amx * (KEYS * whole(depth) + (KEYS + vectors * LANES) * whole(width))
    found = launch(kernel.attend, variant, arguments, heads * ceil_div(count, tiles), cycles, scratch)
    factors = (work.temporary(1), work.temporary(3)) if rounded else (0, 1)
    tensors = AttentionTensors(*factors, v=2, y=work.result(), epilogue=numbers)
    return Lowering("attention" + SUFFIXES[element], [*steps, step(found, tensors)], temporaries)
