"""DynamicQuantizeLinear: one pass finds the range of each piece, and another quantizes."""

from typing import NamedTuple

from cvdnn_layers.cpu.launch import TASK_CYCLES, Scratch, ceil_div, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import TensorField, Way, step, temporary
from cvdnn_layers.jit.ir import Pointer, Value, Variable, loop, max_, min_, select, when
from cvdnn_layers.jit.math import builtin, maximum
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import across, load, span, store, store_first
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.quantized import DynamicQuantizeLinear
from cvdnn_layers.symbolic import max_of

MAX_PIECES = 128  # each task reads the ranges of all


class QuantizeArgs(NamedTuple):
    size: int
    piece: int
    pieces: int


class QuantizeTensors(NamedTuple):
    x: TensorField
    y: TensorField
    scale: TensorField
    zero: TensorField
    ranges: TensorField  # for each piece, a vector of minima and one of maxima


def find_range(p: QuantizeArgs, tensors: QuantizeTensors, task: Value, scratch: Scratch, variant: None = None) -> None:
    low = Variable(0.0)
    high = Variable(0.0)
    nans = Variable(0.0)  # kept apart, so that the next vector waits for one instruction only
    for i, mask in span(min_(p.piece, p.size - task * p.piece)):
        x = load(Pointer(tensors.x) + (task * p.piece + i), mask)
        low.set(min_(low, x))
        high.set(max_(high, x))
        nans.set(select(x != x, x, nans))
    for i, bound in enumerate((low, maximum(high, nans))):
        store(Pointer(tensors.ranges) + (2 * task + i) * LANES, bound)


def quantize(p: QuantizeArgs, tensors: QuantizeTensors, task: Value, scratch: Scratch, variant: None = None) -> None:
    def saturated(steps: Value) -> Value:
        return select(steps > 0, min_(steps, 255), 0)

    lows, highs = Variable(0.0), Variable(0.0)
    for piece in loop(p.pieces):
        lows.set(min_(lows, load(Pointer(tensors.ranges) + 2 * piece * LANES)))
        highs.set(maximum(highs, load(Pointer(tensors.ranges) + (2 * piece + 1) * LANES)))
    low = across(lows, min_)
    spacing = (across(highs, maximum) - low) / 255
    scale = select(spacing == 0, 1, spacing)
    zero = saturated(builtin("rint", -low / scale))
    with when(task == 0):
        store_first(Pointer(tensors.scale), scale)
        store_first(tensor(tensors.zero, "uint8"), zero)
    for i, mask in span(min_(p.piece, p.size - task * p.piece)):
        steps = builtin("rint", load(Pointer(tensors.x) + (task * p.piece + i), mask) / scale)
        store(tensor(tensors.y, "uint8") + (task * p.piece + i), saturated(steps + zero), mask)


@lowers(DynamicQuantizeLinear)
def dynamic_quantize(work: Work[DynamicQuantizeLinear]) -> Way:
    if len(work.outputs) < 3:
        raise Declined("it lists too few outputs")
    x = work.input()
    piece = max_of(ceil_div(x.size, MAX_PIECES * LANES), TASK_CYCLES // 4) * LANES
    arguments = QuantizeArgs(x.size, piece, pieces=ceil_div(x.size, piece))
    y, scale, zero = work.outputs
    tensors = QuantizeTensors(x, y, scale, zero, ranges=temporary((MAX_PIECES, 2, LANES)))
    kernels = [launch(each, None, arguments, arguments.pieces, 4 * x.size / LANES) for each in (find_range, quantize)]
    return Way("range, then quantize", [step(kernel, tensors) for kernel in kernels])
