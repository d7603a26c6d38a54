"""Range. Like its reference, it counts in 64 bits and rounds each result once."""

import numpy as np

from cvdnn_layers.cpu.epilogue import Operand
from cvdnn_layers.cpu.exact import from_bits, to_bits
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.cpu.views import element_of
from cvdnn_layers.jit.ir import Value
from cvdnn_layers.jit.typed import INTEGERS, KINDS, Typed, converted
from cvdnn_layers.jit.vectors import broadcast, lanes, load_splat, span, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.generators import Range
from cvdnn_layers.ops.operands import INT64


def count_up(p: RowTasks, tensors: Tensors, task: Value, _: Scratch, variant: np.dtype) -> None:
    """The start is `x`, and the step `weights`."""
    element = Operand(element_of(variant))
    wide = np.dtype(np.float64) if variant.kind == "f" else INT64

    def widened(address: Value) -> Value:
        return converted(Typed(from_bits(load_splat(element.at(address)), variant), variant), wide)

    start, delta = map(widened, (tensors.x, tensors.weights))
    left, width = p.bounds(task)[2:]
    for at, mask in span(width):
        steps = Typed(lanes().cast("sext", INTEGERS[64]) + broadcast(left + at), INT64)
        values = converted(Typed(start + converted(steps, wide) * delta, wide), variant)
        store(element.at(tensors.y) + (left + at), to_bits(Typed(values, variant)), mask)


@lowers(Range, dtypes=None)
def lower_range(work: Work[Range]) -> Way:
    y = work.output
    if y.dtype.name not in KINDS:
        raise Declined(f"its kernel takes no {y.dtype}")
    tasks = cut_rows(1, y.size, 6)
    kernel = launch(count_up, y.dtype, tasks, tasks.total, tasks.cycles)
    return Way("range", [step(kernel, Tensors(x=work.input(0), y=y, weights=work.input(2)))])
