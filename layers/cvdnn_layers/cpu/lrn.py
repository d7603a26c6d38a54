"""LRN, in one pass. Each output sums the squares of its few neighbours anew, from the cache."""

from typing import NamedTuple

from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.jit.ir import Pointer, Value, Variable, loop, min_
from cvdnn_layers.jit.math import builtin, power
from cvdnn_layers.jit.vectors import load, span, splat, store
from cvdnn_layers.ops.normalization import LRN
from cvdnn_layers.symbolic import min_of


class ResponseArgs(NamedTuple):
    tasks: RowTasks  # over (batch * channels, pixels)
    channels: int
    below: int  # channels that the window reaches down
    above: int
    bias: float
    scale: float  # of the sum


def _raised(base: Value, beta: float) -> Value:
    """Square roots serve the exponents that networks have."""
    if beta == 0.5:
        return builtin("sqrt", base)
    if beta == 0.75:
        root = builtin("sqrt", base)
        return root * builtin("sqrt", root)
    return base if beta == 1 else power(base, splat(beta))


def local_response(p: ResponseArgs, tensors: Tensors, task: Value, _: Scratch, variant: float) -> None:
    """The variant is beta."""
    pixels = p.tasks.width
    first, stop, left, width = p.tasks.bounds(task)
    x = Pointer(tensors.x) + left
    y = Pointer(tensors.y) + left
    for row in loop(first, stop):
        channel = row % p.channels
        lowest, highest = row - min_(channel, p.below), row + min_(p.channels - 1 - channel, p.above)
        for at, mask in span(width):
            squares = Variable(0.0)
            for neighbour in loop(lowest, highest + 1):
                value = load(x + (neighbour * pixels + at), mask)
                squares.set(squares + value * value)
            divisor = _raised(squares * splat(p.scale) + splat(p.bias), variant)
            store(y + (row * pixels + at), load(x + (row * pixels + at), mask) / divisor, mask)


@lowers(LRN)
def lower_local_response(work: Work[LRN]) -> Way:
    layer = work.layer
    x = work.input()
    batch, channels = x.shape[:2]
    tasks = cut_rows(batch * channels, x.size // (batch * channels), 2 * min_of(layer.size, channels) + 16)
    below, above = (layer.size - 1) // 2, layer.size // 2
    arguments = ResponseArgs(tasks, channels, below, above, layer.bias, scale=layer.alpha / layer.size)
    kernel = launch(local_response, float(layer.beta), arguments, tasks.total, tasks.cycles)
    return Way("local response", [step(kernel, Tensors(x, work.output))])
