"""Softmax and LogSoftmax."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from cvdnn_layers.cpu.launch import Scratch, Tensors, launch, step
from cvdnn_layers.cpu.reduce import Fold, Loaded, ReduceArgs, folds, largest, over_axes, total
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.jit.ir import Pointer, Value, select
from cvdnn_layers.jit.math import flushing_denormals, log, normal_exp
from cvdnn_layers.jit.vectors import load, store
from cvdnn_layers.lowering import Lowering
from cvdnn_layers.ops.normalization import LogSoftmax, Softmax


class SoftmaxVariant(NamedTuple):
    contiguous: bool
    logarithm: bool


def _normalize(fold: Fold, y: Pointer, logarithm: bool) -> None:
    def written(x: Loaded, value: Value) -> Value:
        store(y + x.offset, value, x.mask)
        return value

    def write(result: Callable[[Loaded], Value]) -> None:
        fold(lambda nothing, _: nothing, 0.0, lambda x: written(x, result(x)))

    peak = largest(fold)
    if logarithm:  # the largest terms are 1, and stay out of the sum, where they would round small ones away
        rest = total(fold, lambda x: select(x == peak, 0, normal_exp(x - peak))) + (
            total(fold, lambda x: select(x == peak, 1.0, 0)) - 1
        )
        shift = select(rest + 1 == 1, rest, log(rest + 1) * rest / (rest + 1 - 1))
        write(lambda x: x.value - peak - shift)
    else:  # the exponentials wait in the output for their sum, so each is computed once
        inverse = 1.0 / fold(operator.add, 0.0, lambda x: written(x, normal_exp(x.value - peak)))
        write(lambda x: load(y + x.offset, x.mask) * inverse)


@flushing_denormals()
def softmax(p: ReduceArgs, tensors: Tensors, task: Value, _: Scratch, variant: SoftmaxVariant) -> None:
    for fold, _offset, _mask in folds(p, Pointer(tensors.x), task, variant.contiguous):
        _normalize(fold, Pointer(tensors.y), variant.logarithm)


@lowers(Softmax, LogSoftmax)
def lower(work: Work[Softmax]) -> Lowering:
    p = over_axes(work.layer.extents(work.output.shape), 1, 2, 16)
    found = launch(softmax, SoftmaxVariant(p.tasks.width == 1, work.layer.logarithm), p, p.tasks.total, p.tasks.cycles)
    return Lowering("softmax", [step(found, Tensors(x=0, y=work.result()))])
