"""RNN, GRU and LSTM: one GEMM for all the inputs, and then one kernel that loops over time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, OperandFacts, TensorSpec
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.launch import Scratch, ceil_div, launch
from cvdnn_layers.cpu.products import gemm
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Packed, TensorField, Way, step, temporary
from cvdnn_layers.cpu.tile import RegisterTile, Side
from cvdnn_layers.jit.ir import Pointer, Value, loop, min_, select, unravel
from cvdnn_layers.jit.loader import kernel_for
from cvdnn_layers.jit.math import flushing_denormals, sigmoid, tanh
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import LINE, first_lanes, load, prefetch, splat, store
from cvdnn_layers.lowering import Declined, Packer
from cvdnn_layers.ops.matrix import Gemm
from cvdnn_layers.ops.recurrent import GRU, LSTM, RNN


class RecurrentTensors(NamedTuple):
    driven: TensorField  # the inputs' part of each gate: (steps, batch, directions, gates, hidden)
    weights: TensorField  # (directions, vectors of units, hidden, gates, lanes)
    bias: TensorField
    initial_h: TensorField
    initial_c: TensorField
    y: TensorField
    final_h: TensorField
    final_c: TensorField


class RecurrentArgs(NamedTuple):
    steps: int
    batch: int
    directions: int
    hidden: int
    pitch: int  # hidden, in whole vectors
    reverse: int


class RecurrentVariant(NamedTuple):
    gates: int  # 1, 3 or 4, which tells the cell
    reset_first: bool  # a GRU's reset gate scales the state, and not its product
    rows: int  # items of the batch that share their loads of the weights
    given: tuple[str, ...]  # the tensors that are not absent


_WEIGHTS_AHEAD = 512  # floats
_UPDATE, _RESET, _CANDIDATE = range(3)  # a GRU's gates
States = Sequence[Pointer]  # a row for each item


class _Gates(NamedTuple):
    """Of one item, for a vector of units."""

    item: int
    unit: Value
    mask: Value
    fed: Sequence[Value]  # each gate's part from the input
    recalled: Sequence[Value]  # and from the state


def _recall(p: RecurrentArgs, weights: Pointer, gates: int, readers: dict[Sequence[int], States]) -> list[list[Value]]:
    """For each item and gate, a vector of units: the weights times the states that this gate reads, if any."""
    tiles = {wanted: RegisterTile(FLOATS, len(states), len(wanted), Side.IMAGE) for wanted, states in readers.items()}
    for i in loop(p.hidden):
        for at in range(0, gates * LANES, LINE):
            prefetch(weights + (i * gates * LANES + at + _WEIGHTS_AHEAD))
        for wanted, states in readers.items():
            vectors = [load(weights + (i * gates + gate) * LANES) for gate in wanted]
            tiles[wanted].add((state[i] for state in states), vectors)
    sums = [[splat(0.0)] * gates for _ in next(iter(readers.values()))]
    for wanted, tile in tiles.items():
        for item, index, total in tile:
            sums[item][wanted[index]] = total
    return sums


@flushing_denormals()
def recur(
    p: RecurrentArgs, tensors: RecurrentTensors, task: Value, scratch: Scratch, variant: RecurrentVariant
) -> None:
    """Scratch holds four rows for each item: h at even steps and at odd ones, c, and a GRU's h after its reset gate."""
    gates = variant.gates
    band, side = unravel(task, [p.directions])
    items = [min_(band * variant.rows + r, p.batch - 1) for r in range(variant.rows)]
    states = [scratch.floats + 4 * r * p.pitch for r in range(variant.rows)]
    cells = [state + 2 * p.pitch for state in states]
    resets = [state + 3 * p.pitch for state in states]

    def optional(name: str, offset: Value, mask: Value) -> Value:
        return load(Pointer(getattr(tensors, name)) + offset, mask) if name in variant.given else splat(0.0)

    def sweep(count: Value, t: Value, readers: dict[Sequence[int], States]) -> Iterator[_Gates]:
        """Over all units, to and fro by turns, to meet the weights that are still cached."""
        for turn in loop(0, p.hidden, LANES):
            unit = select(count % 2 == 0, turn, p.pitch - LANES - turn)
            mask = first_lanes(p.hidden - unit)
            weights = Pointer(tensors.weights) + (side * p.pitch + unit) * p.hidden * gates
            biases = [optional("bias", (2 * side * gates + i) * p.hidden + unit, mask) for i in range(2 * gates)]
            for r, sums in enumerate(_recall(p, weights, gates, readers)):
                row = (t * p.batch + items[r]) * p.directions + side
                driven = Pointer(tensors.driven) + (row * gates * p.hidden + unit)
                fed = [load(driven + i * p.hidden, mask) + biases[i] for i in range(gates)]
                yield _Gates(r, unit, mask, fed, [total + bias for total, bias in zip(sums, biases[gates:])])

    for unit in loop(0, p.hidden, LANES):
        for item, h, c in zip(items, states, cells):
            for name, state in ("initial_h", h), ("initial_c", c):
                offset = (side * p.batch + item) * p.hidden + unit
                store(state + unit, optional(name, offset, first_lanes(p.hidden - unit)))
    for count in loop(p.steps):
        t = select(side + p.reverse > 0, p.steps - 1 - count, count)
        old = [state + count % 2 * p.pitch for state in states]
        new = [state + (count + 1) % 2 * p.pitch for state in states]
        readers: dict[Sequence[int], States] = {range(gates): old}
        if variant.reset_first:  # the candidate reads all units after their reset, so that takes a sweep of its own
            for r, unit, _, fed, recalled in sweep(count, t, {(_RESET,): old}):
                store(resets[r] + unit, sigmoid(fed[_RESET] + recalled[_RESET]) * load(old[r] + unit))
            readers = {(_UPDATE,): old, (_CANDIDATE,): resets}
        for r, unit, mask, fed, recalled in sweep(count, t, readers):
            value = _cell(variant, fed, recalled, load(old[r] + unit), cells[r] + unit)
            store(new[r] + unit, value)
            row = (t * p.directions + side) * p.batch + items[r]
            store(Pointer(tensors.y) + (row * p.hidden + unit), value, mask)
    for unit in loop(0, p.hidden, LANES):
        for item, h, c in zip(items, states, cells):
            for name, state in ("final_h", h + p.steps % 2 * p.pitch), ("final_c", c):
                if name in variant.given:
                    target = Pointer(getattr(tensors, name)) + ((side * p.batch + item) * p.hidden + unit)
                    store(target, load(state + unit), first_lanes(p.hidden - unit))


def _cell(variant: RecurrentVariant, fed: Sequence[Value], recalled: Sequence[Value], h: Value, c: Pointer) -> Value:
    """The next h, from the input's and the state's part of each gate."""
    gates = [a + b for a, b in zip(fed, recalled)]
    if variant.gates == LSTM.gates:
        admit, output, forget = map(sigmoid, gates[:3])
        cell = forget * load(c) + admit * tanh(gates[3])
        store(c, cell)
        return output * tanh(cell)
    if variant.gates == GRU.gates:
        update = sigmoid(gates[_UPDATE])
        if variant.reset_first:
            candidate = gates[_CANDIDATE]
        else:
            candidate = fed[_CANDIDATE] + sigmoid(gates[_RESET]) * recalled[_CANDIDATE]
        return (1 - update) * tanh(candidate) + update * h
    return tanh(gates[0])


def _pack(gates: int, weights: Array) -> Array:
    directions, _, hidden = weights.shape
    whole = np.pad(weights.reshape(directions, gates, hidden, hidden), [(0, 0), (0, 0), (0, -hidden % LANES), (0, 0)])
    by_vector = whole.reshape(directions, gates, -1, LANES, hidden).transpose(0, 2, 4, 1, 3)
    return np.ascontiguousarray(by_vector).reshape(directions, -1, gates * hidden)


def _rows(batch: int, threads: int) -> int:
    """The items that share a task, where `threads` serve each direction."""
    if batch <= max(threads, 1):
        return 1
    return 2 if batch < 6 else TARGET.registers // 5


@lowers(RNN, GRU, LSTM, dtypes=None)
def recurrent(work: Work[RNN]) -> Way:
    layer = work.layer
    has_other_types = any([x.dtype != FLOAT32 for x in work.given])
    if has_other_types or work.optional(7) or layer.params.get("input_forget"):
        raise Declined("its kernel takes only float32, and no sequence_lens, peepholes or input_forget")
    usual = [name.lower() for name in layer.usual_activations] * 2
    if layer.layout or layer.clip or any([a.lower() != b for a, b in zip(layer.activations, usual)]):
        raise Declined("its kernel has only the usual activations and layout, and no clip")
    x, input_weights, state_weights = work.given[:3]
    steps, batch, inputs = x.shape
    directions, units, hidden = state_weights.shape

    driven = temporary((steps * batch, directions * units))
    matrices = x.reshaped((steps * batch, inputs)), input_weights.reshaped((directions * units, inputs))
    product = Gemm({"transB": 1}).knowing(OperandFacts(stored=frozenset([1])))  # if they are not, each pass packs them
    driving = work.nested(gemm, product, matrices, driven)

    pitch = ceil_div(hidden, LANES) * LANES
    packed = TensorSpec((directions, pitch, units), FLOAT32)
    tensors = RecurrentTensors(
        driven,
        weights=Packed(Packer(("recurrent", layer.gates), partial(_pack, layer.gates), packed), state_weights),
        bias=work.optional(3),
        initial_h=work.optional(5),
        initial_c=work.optional(6),
        y=work.output,
        final_h=work.optional_output(1),
        final_c=work.optional_output(2),
    )
    variant = RecurrentVariant(
        layer.gates,
        reset_first=isinstance(layer, GRU) and not layer.linear_before_reset,
        rows=_rows(batch, work.options.threads // directions),
        given=tuple([name for name, tensor in tensors._asdict().items() if tensor]),
    )
    tasks = directions * ceil_div(batch, variant.rows)
    arguments = RecurrentArgs(steps, batch, directions, hidden, pitch, reverse=layer.direction == "reverse")
    kernel = launch(recur, variant, arguments, tasks, tasks * steps * units * pitch / LANES, 4 * variant.rows * pitch)
    # A cache must serve machines with more or fewer cores too, so their variants are loaded with this one.
    others = [kernel_for(recur, variant._replace(rows=rows)) for rows in (1, _rows(batch, 1)) if rows != variant.rows]
    kernel = kernel._replace(kernels=(*kernel.kernels, *others))
    return Way("gemm, then recurrence", [*driving, step(kernel, tensors)])
