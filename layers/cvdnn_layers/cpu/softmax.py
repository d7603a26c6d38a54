"""Softmax."""

from __future__ import annotations

import operator

from cvdnn_layers.cpu.launch import Scratch, Tensors, launch, step
from cvdnn_layers.cpu.reduce import Element, Fold, ReduceArgs, folds, largest, over_axes
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.jit.ir import Pointer, Value
from cvdnn_layers.jit.math import exp
from cvdnn_layers.jit.vectors import load, store
from cvdnn_layers.lowering import Lowering
from cvdnn_layers.ops.normalization import Softmax


def _normalize(fold: Fold, y: Pointer) -> None:
    """The exponentials wait in the output for their sum, so each is computed once."""

    def written(x: Element, value: Value) -> Value:
        store(y + x.offset, value, x.mask)
        return value

    peak = largest(fold)
    inverse = 1.0 / fold(operator.add, 0.0, lambda x: written(x, exp(x.value - peak)))
    fold(lambda nothing, _: nothing, 0.0, lambda x: written(x, load(y + x.offset, x.mask) * inverse))


def softmax(p: ReduceArgs, tensors: Tensors, task: Value, _: Scratch, variant: bool) -> None:
    """The variant is whether the axis is contiguous."""
    for fold, _offset, _mask in folds(p, Pointer(tensors.x), task, variant):
        _normalize(fold, Pointer(tensors.y))


@lowers(Softmax)
def lower(work: Work[Softmax]) -> Lowering:
    p = over_axes(work.layer.extents(work.output.shape), 1, 2, 16)
    found = launch(softmax, p.tasks.width == 1, p, p.tasks.total, p.tasks.cycles)
    return Lowering("softmax", [step(found, Tensors(x=0, y=work.result()))])
