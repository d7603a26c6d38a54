"""Attention: which of its forms the kernel takes, and in how many bits."""

import math
from collections.abc import Sequence

from cvdnn_layers.base import FLOAT32, Shape, TensorSpec
from cvdnn_layers.cpu.attention import kernel
from cvdnn_layers.cpu.attention.kernel import KEYS, AttentionArgs, AttentionTensors, AttentionVariant, Matrices, whole
from cvdnn_layers.cpu.copy import copying, transposing
from cvdnn_layers.cpu.epilogue import Ending, check_storable
from cvdnn_layers.cpu.formats import roundings
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.int16 import INT16, rounded_rows
from cvdnn_layers.cpu.formats.split_bfloat16 import SPLIT_BFLOAT16
from cvdnn_layers.cpu.launch import MAX_AXIS, ceil_div, launch
from cvdnn_layers.cpu.registry import BoundEpilogue, Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way, step, temporary
from cvdnn_layers.cpu.views import RANK, View, merge_axes, padded, strides_of
from cvdnn_layers.fused import Epilogue, analyse
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.lowering import Declined, Launch
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.substitutes import Attention
from cvdnn_layers.symbolic import max_of, min_of, opaque

MAX_TILES = 4  # in a task
MAX_AMX_TILES = 8
TASKS_EACH = 4  # for each thread, at least

# Cycles, for one vector of queries and one key.
TILE_OVERHEAD = 0.4  # as a share of one vector's products, whatever the tile's width
EXPONENTIAL = 16
AMX_SPLITTING = 6
AMX_WORDS_PER_CYCLE = 12
# Cycles of what precedes the products.
ROUNDING_ROW = 50
AMX_TASK_START = 800
# The gains for which a format replaces float32, since these are only estimates.
WORTH_ROUNDING = 2
WORTH_SPLITTING = 1.5


def _chain(layer: Attention, inputs: Sequence[TensorSpec]) -> tuple[Shape, Epilogue]:
    """The scores' shape, and their epilogue. Swin splits the first axis in two, to add a mask for each window."""
    scores = layer.scores(inputs)
    plain = scores[0].shape
    shape = max([spec.shape for spec in scores], key=len)
    is_split = len(shape) == len(plain) + 1 > 3 and shape[2:] == plain[1:]
    members = []
    renumbered = list(range(len(inputs) + 1))  # the chain's operands, once its Reshapes are left out
    for (member, operands), result in zip(layer.chain, scores[1:]):
        if result.shape != plain and not (is_split and result.shape == shape):
            raise Declined("its scores change their shape")
        if isinstance(member, Elementwise):
            others = [inputs[i] for i in operands if i is not None and i < len(inputs)]
            if result.rank < len(shape) and any([x.rank == result.rank and x.shape[0] > 1 for x in others]):
                raise Declined("its scores change their shape")
            members.append((member, tuple([None if i is None else renumbered[i] for i in operands])))
        renumbered.append(len(inputs) + len(members))
    if scores[-1].shape != plain or layer.form.softmax.axis % len(plain) != len(plain) - 1:
        raise Declined("its softmax is not over the keys")
    epilogue = analyse(tuple(members), inputs, [scores[0]._replace(shape=shape)])[1] if members else Epilogue()
    if isinstance(epilogue, str):
        raise Declined(epilogue)
    return shape, epilogue


@opaque
def _tile_vectors(queries: int) -> int:
    """A wider tile is a little faster, unless more of it stays empty."""
    return min(range(1, kernel.MAX_VECTORS + 1), key=lambda n: ceil_div(queries, n * LANES) * (n + TILE_OVERHEAD))


@opaque
def _is_worth_rounding(queries: int, keys: int, depth: int) -> bool:
    """With so many scores, the faster products repay the passes that round. Both are cycles for each lane."""
    costs = TARGET.costs
    saved = depth * (1 / FLOATS.rate - 0.5 / INT16.rate) - costs.rescaling
    spent = (queries + keys) * (2 * depth * costs.rounding + ROUNDING_ROW * LANES)
    return INT16 in roundings(depth) and queries * keys * saved > WORTH_ROUNDING * spent


@opaque
def _is_worth_splitting(queries: int, keys: int, depth: int, width: int) -> bool:
    """With so many scores, AMX repays its padding, and packing K and V in each task."""
    plain = ceil_div(queries, LANES) * keys * (depth + width) / FLOATS.rate
    words = whole(depth) + whole(width)
    tasks = ceil_div(queries, 2 * LANES * MAX_AMX_TILES)
    for_each_key = whole(queries) / LANES * (words / SPLIT_BFLOAT16.rate + AMX_SPLITTING) + tasks * words / 2
    split = whole(keys) * for_each_key + AMX_TASK_START * tasks
    return plain > WORTH_SPLITTING * split and SPLIT_BFLOAT16.available()


def _swapped(view: View) -> View:
    return view.transposed([*range(len(view.shape) - 2), -1, -2])


def _rounded_rows(x: Tensor, view: View) -> tuple[list[NamedStep], Tensor, View]:
    """The steps that put the rows of this view into words, and the words with their view."""
    plain = temporary(tuple(view.shape))
    rounding_them, words = rounded_rows(plain)
    return [copying(x, view, plain), rounding_them], words, View.of(words.shape)


def _format(work: Work[Attention], q: View, k: View, v: View) -> Format:
    if not work.options.rounding:
        return FLOATS
    queries, depth = q.shape[-2:]
    keys, width = v.shape[-2:]
    dense = q.strides[-1] == 1 and 1 in k.strides[-2:] and 1 in v.strides[-2:]
    if dense and _is_worth_splitting(queries, keys, depth, width):
        return SPLIT_BFLOAT16
    copyable = work.output.rank <= RANK and max_of(work.input(0).size, work.input(1).size) * LANES < MAX_AXIS
    return INT16 if copyable and _is_worth_rounding(queries, keys, depth) else FLOATS


def _along_queries(operand: Tensor) -> tuple[list[NamedStep], Tensor, Sequence[int]]:
    """An operand of the epilogue, and its strides. A mask or a bias would take gathers, unless it is transposed."""
    *stack, queries, keys = operand.shape
    if min_of(queries, keys) == 1:
        return [], operand, strides_of(operand.shape)
    turned = temporary((*stack, keys, queries), operand.dtype)
    return [transposing(operand, turned)], turned, _swapped(View.of(turned.shape)).strides


def _launch(
    work: Work[Attention], format: Format, scores: Shape, depth: int, strides: Sequence[Sequence[int]]
) -> Launch:
    """`strides` are those of Q, K, V, the output and the epilogue's operands, with the rank of the scores."""
    *stack, queries, keys = scores
    width = work.output.shape[-1]
    sizes, merged = merge_axes(stack, [steps[:-2] for steps in strides])
    if len(sizes) > 3:
        raise Declined("its leading axes broadcast in more than three ways")
    q, k, v, y, *others = [Matrices(*padded(outer, 3, 0), *steps[-2:]) for outer, steps in zip(merged, strides)]
    operands = [[x.outer, x.middle, x.inner, 0, x.column, x.row] for x in others]

    vectors = 2 if format.on_amx else _tile_vectors(queries)
    heads = math.prod(sizes)
    tiles = ceil_div(queries, vectors * LANES)  # of a head
    most = MAX_AMX_TILES if format.on_amx else MAX_TILES
    tiles_each = max_of(min_of(most, tiles, heads * tiles // (TASKS_EACH * work.options.threads)), 1)
    scratch = (KEYS + tiles_each * kernel.state_rows(depth, width)) * vectors * LANES
    _, middle, inner = padded(sizes, 3, 1)
    arguments = AttentionArgs(
        middle, inner, queries, depth, keys, width, tiles_each, scratch, q=q, k=k, v=v, y=y, strides=operands
    )
    if format.on_amx:
        scratch += KEYS * whole(depth) + (KEYS + vectors * LANES) * whole(width)
    turned = (format.on_amx and k.row != 1, format.on_amx and v.row != 1)
    ending = Ending.of(work, operands)
    variant = AttentionVariant(vectors, q.column == 1, work.layer.form.zeroes_nan, format, turned, ending)
    cycles = (
        heads
        * tiles
        * vectors
        * keys
        * ((depth + width) / (AMX_WORDS_PER_CYCLE if format.on_amx else FLOATS.rate) + EXPONENTIAL)
    )
    return launch(kernel.attend, variant, arguments, heads * ceil_div(tiles, tiles_each), cycles, scratch)


@lowers(Attention, dtypes=None)
def attention(work: Work[Attention]) -> Way:
    q, k, v = work.given[:3]
    y = work.output
    if y.dtype != FLOAT32 or any([x.dtype != FLOAT32 or x.rank < 2 for x in (q, k, v)]):
        raise Declined("it takes only matrices of float32")
    scores, epilogue = _chain(work.layer, [x.spec for x in work.given])
    work = work._replace(epilogue=BoundEpilogue.of(epilogue, work.inputs))
    check_storable(work.epilogue)
    *stack, queries, _ = scores
    if queries < LANES // 2 or math.prod(stack) != math.prod(y.shape[:-2]):
        raise Declined("it has too few queries to fill a vector, or V broadcasts its scores")
    if max_of([x.size for x in work.given]) >= MAX_AXIS:
        raise Declined("its elements lie too far apart for 32-bit offsets")
    q_view, k_view, v_view = [
        View.of(x.shape).transposed(transpose.order(x.rank)) if transpose else View.of(x.shape)
        for x, transpose in zip((q, k, v), work.layer.form.transposes)
    ]

    steps: list[NamedStep] = []
    format = _format(work, q_view, k_view, v_view)
    if format.step_words:
        q_steps, q, q_view = _rounded_rows(q, q_view)
        k_steps, k, k_rows = _rounded_rows(k, _swapped(k_view))
        k_view = _swapped(k_rows)
        steps += q_steps + k_steps
    # V and the output may have more axes than Q @ K, but those are of size 1.
    rank = max(len(q_view.shape), len(k_view.shape))
    views = q_view, k_view, v_view, View.of(y.shape)
    strides: list[Sequence[int]] = [padded(view.strides, rank, 0)[-rank:] for view in views]
    if len(scores) > rank:  # the first axis is split in two
        strides = [[plain[0] * stack[1], *plain] for plain in strides]
    operands = []
    for operand in work.epilogue.operands:
        turning, operand, operand_strides = _along_queries(operand)
        steps += turning
        operands.append(operand)
        strides.append(operand_strides)
    attending = step(_launch(work, format, scores, q_view.shape[-1], strides), AttentionTensors(q, k, v, y, operands))
    return Way("attention" + format.suffix, [*steps, attending])
