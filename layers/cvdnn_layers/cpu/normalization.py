"""The normalizations, with one pass for the moments and one for the formula and the epilogue; and Softmax."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from cvdnn_layers.base import FLOAT32, Shape, TensorSpec
from cvdnn_layers.cpu.elementwise import apply_epilogue
from cvdnn_layers.cpu.launch import Scratch, Tensors, launch, step
from cvdnn_layers.cpu.reduce import Fold, Loaded, ReduceArgs, folds, largest, over_axes, total
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.expression import Term
from cvdnn_layers.fused import Standardize
from cvdnn_layers.jit.ir import Pointer, Value, select
from cvdnn_layers.jit.math import builtin, flushing_denormals, log, normal_exp
from cvdnn_layers.jit.vectors import load, splat, store
from cvdnn_layers.lowering import Declined, Lowering
from cvdnn_layers.ops import normalization as norms


class MomentTensors(NamedTuple):
    x: int
    mean: int
    inverse: int  # of the standard deviation


def _moments(fold: Fold, p: ReduceArgs) -> tuple[Value, Value]:
    mean = total(fold) * splat(p.scale)
    return mean, total(fold, lambda x: (x - mean) * (x - mean)) * splat(p.scale)


def moments(p: ReduceArgs, tensors: MomentTensors, task: Value, _: Scratch, variant: bool) -> None:
    """The variant is whether the axis is contiguous."""
    for fold, offset, mask in folds(p, Pointer(tensors.x), task, variant):
        mean, variance = _moments(fold, p)
        store(Pointer(tensors.mean) + offset, mean, mask)
        store(Pointer(tensors.inverse) + offset, 1.0 / builtin("sqrt", variance + splat(p.epsilon)), mask)


def _normalized(_: Term, x: Term, mean: Term, inverse: Term, scale: Term | float = 1.0, *bias: Term) -> Term:
    return sum(bias, (x - mean) * (inverse * scale))


Normalization = norms.InstanceNormalization | norms.LayerNormalization | Standardize


def _two_passes(work: Work[Normalization], shape: Shape, axes: range, *scale_and_bias: tuple[int, Shape]) -> Lowering:
    """Over these axes of the input, seen in this shape."""
    reduced = shape[: axes.start] + (1,) * len(axes) + shape[axes.stop :]
    tensors = MomentTensors(x=0, mean=work.temporary(0), inverse=work.temporary(1))
    operands = (tensors.x, shape), (tensors.mean, reduced), (tensors.inverse, reduced), *scale_and_bias
    last = apply_epilogue(work._replace(epilogue=work.epilogue.after(_normalized, *operands)), shape)
    p = over_axes(shape, axes.start, axes.stop, 3, work.layer.epsilon)
    first = step(launch(moments, p.tasks.width == 1, p, p.tasks.total, p.tasks.cycles), tensors)
    return Lowering("moments, then elementwise", [first, last], [TensorSpec(reduced, FLOAT32)] * 2)


@lowers(norms.InstanceNormalization, norms.GroupNormalization)
def group_normalization(work: Work[norms.InstanceNormalization]) -> Lowering:
    shape = work.output.shape
    groups = work.layer.groups(shape[1])

    def grouped(own: Shape) -> Shape:
        """The channels as (group, channel within it)."""
        return own[0], *((groups, own[1] // groups) if own[1] > 1 else (1, 1)), *own[2:]

    stored = [(i, grouped((1, work.input(i).size, *[1] * (len(shape) - 2)))) for i in (1, 2)]
    work = work._replace(epilogue=work.epilogue.viewed(grouped))
    return _two_passes(work, grouped(shape), range(2, len(shape) + 1), *stored)


@lowers(norms.LayerNormalization)
def layer_normalization(work: Work[norms.LayerNormalization]) -> Lowering:
    if len(work.outputs) > 1:
        raise Declined("its kernel does not give the statistics as outputs")
    shape, rank = work.output.shape, work.output.rank
    stored = [(i, tuple(padded(spec.shape, rank, 1))) for i, spec in enumerate(work.inputs) if i and spec]
    return _two_passes(work, shape, range(work.layer.axis % rank, rank), *stored)


@lowers(Standardize)
def standardization(work: Work[Standardize]) -> Lowering:
    shape = work.output.shape
    axes = sorted(axis + len(shape) * (axis < 0) for axis in work.layer.axes)
    if axes != list(run := range(len(shape))[axes[0] : axes[-1] + 1]):
        raise Declined("its axes are not one run of neighbours")
    return _two_passes(work, shape, run)


class SoftmaxVariant(NamedTuple):
    contiguous: bool
    logarithm: bool


def _softmax_along(fold: Fold, y: Pointer, logarithm: bool) -> None:
    def written(x: Loaded, value: Value) -> Value:
        store(y + x.offset, value, x.mask)
        return value

    def write(result: Callable[[Loaded], Value]) -> None:
        fold(lambda nothing, _: nothing, 0.0, lambda x: written(x, result(x)))

    peak = largest(fold)
    if logarithm:  # the largest terms are 1, and stay out of the sum, where they would round small ones away
        smaller = total(fold, lambda x: select(x == peak, 0, normal_exp(x - peak)))
        rest = smaller + (total(fold, lambda x: select(x == peak, 1.0, 0)) - 1)
        shift = select(rest + 1 == 1, rest, log(rest + 1) * rest / (rest + 1 - 1))
        write(lambda x: x.value - peak - shift)
    else:  # the exponentials wait in the output for their sum, so each is computed once
        inverse = 1.0 / fold(operator.add, 0.0, lambda x: written(x, normal_exp(x.value - peak)))
        write(lambda x: load(y + x.offset, x.mask) * inverse)


@flushing_denormals()
def softmax(p: ReduceArgs, tensors: Tensors, task: Value, _: Scratch, variant: SoftmaxVariant) -> None:
    for fold, _offset, _mask in folds(p, Pointer(tensors.x), task, variant.contiguous):
        _softmax_along(fold, Pointer(tensors.y), variant.logarithm)


@lowers(norms.Softmax, norms.LogSoftmax)
def lower_softmax(work: Work[norms.Softmax]) -> Lowering:
    p = over_axes(work.layer.extents(work.output.shape), 1, 2, 16)
    found = launch(softmax, SoftmaxVariant(p.tasks.width == 1, work.layer.logarithm), p, p.tasks.total, p.tasks.cycles)
    return Lowering("softmax", [step(found, Tensors(x=0, y=work.result()))])
