"""RNN, GRU and LSTM: one GEMM for all the inputs, and then one kernel that loops over time."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, TensorSpec
from cvdnn_layers.cpu.gemm.matmul import gemm
from cvdnn_layers.cpu.launch import Scratch, ceil_div, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Packed, TensorField, Way, step, temporary
from cvdnn_layers.jit.ir import Pointer, Value, Variable, loop, min_, select, unravel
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
    given: tuple[str, ...]  # the tensors that are not omitted


def _gates(
    p: RecurrentArgs, weights: Pointer, gates: int, sources: Sequence[Sequence[Pointer | None]]
) -> list[list[Variable]]:
    """For each item and gate, a vector of units: the weights times the state that this gate reads, if any."""
    sums = [[Variable(0.0) for _ in range(gates)] for _ in sources]
    for i in loop(p.hidden):
        for at in range(0, gates * LANES, LINE):
            prefetch(weights + (i * gates * LANES + at + 512))
        for totals, own in zip(sums, sources):
            for gate, (total, source) in enumerate(zip(totals, own)):
                if source:
                    total.set(total + splat(source[i]) * load(weights + (i * gates + gate) * LANES))
    return sums


@flushing_denormals()
def recur(
    p: RecurrentArgs, tensors: RecurrentTensors, task: Value, scratch: Scratch, variant: RecurrentVariant
) -> None:
    """Scratch holds four rows for each item: h at even steps and at odd ones, c, and a GRU's h after its reset gate."""
    gates, (band, side) = variant.gates, unravel(task, [p.directions])
    items = [min_(band * variant.rows + r, p.batch - 1) for r in range(variant.rows)]
    states = [scratch.floats + 4 * r * p.pitch for r in range(variant.rows)]
    cells, resets = ([own + i * p.pitch for own in states] for i in (2, 3))

    def optional(name: str, offset: Value, mask: Value) -> Value:
        return load(Pointer(getattr(tensors, name)) + offset, mask) if name in variant.given else splat(0.0)

    for unit in loop(0, p.hidden, LANES):
        for item, h, c in zip(items, states, cells):
            for name, state in ("initial_h", h), ("initial_c", c):
                target, offset = state + unit, (side * p.batch + item) * p.hidden + unit
                store(target, optional(name, offset, first_lanes(p.hidden - unit)))
    for count in loop(p.steps):
        t = select(side + p.reverse > 0, p.steps - 1 - count, count)
        old, new = ([own + (count + i) % 2 * p.pitch for own in states] for i in (0, 1))
        for resetting in [True, False][not variant.reset_first :]:
            for turn in loop(0, p.hidden, LANES):
                unit = select(count % 2 == 0, turn, p.pitch - LANES - turn)  # to and fro, to meet what is still cached
                mask = first_lanes(p.hidden - unit)
                weights = Pointer(tensors.weights) + (side * p.pitch + unit) * p.hidden * gates
                sources: list[Sequence[Pointer | None]] = [[h] * gates for h in old]
                if variant.reset_first:
                    sources = [(None, h, None) if resetting else (h, None, reset) for h, reset in zip(old, resets)]
                biases = [optional("bias", (2 * side * gates + i) * p.hidden + unit, mask) for i in range(2 * gates)]
                for r, sums in enumerate(_gates(p, weights, gates, sources)):
                    row = (t * p.batch + items[r]) * p.directions + side
                    driven = Pointer(tensors.driven) + (row * gates * p.hidden + unit)
                    fed = [load(driven + i * p.hidden, mask) + biases[i] for i in range(gates)]
                    recalled = [total + bias for total, bias in zip(sums, biases[gates:])]
                    if resetting:
                        store(resets[r] + unit, sigmoid(fed[1] + recalled[1]) * load(old[r] + unit))
                        continue
                    store(new[r] + unit, value := _cell(variant, fed, recalled, load(old[r] + unit), cells[r] + unit))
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
        store(c, cell := forget * load(c) + admit * tanh(gates[3]))
        return output * tanh(cell)
    if variant.gates == GRU.gates:
        update = sigmoid(gates[0])
        candidate = gates[2] if variant.reset_first else fed[2] + sigmoid(gates[1]) * recalled[2]
        return (1 - update) * tanh(candidate) + update * h
    return tanh(gates[0])


def _pack(gates: int, weights: Array) -> Array:
    directions, _, hidden = weights.shape
    whole = np.pad(weights.reshape(directions, gates, hidden, hidden), [(0, 0), (0, 0), (0, -hidden % LANES), (0, 0)])
    by_vector = whole.reshape(directions, gates, -1, LANES, hidden).transpose(0, 2, 4, 1, 3)
    return np.ascontiguousarray(by_vector).reshape(directions, -1, gates * hidden)


def _rows(batch: int, threads: int) -> int:
    """The items that share a task, where `threads` serve each direction."""
    if batch <= threads:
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
    driving = work.nested(gemm, Gemm({"transB": 1}), matrices, driven)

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
    return Way("gemm, then recurrence", [*driving, step(kernel, tensors)])
