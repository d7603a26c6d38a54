"""ReverseSequence and TensorScatter, which move each sample's steps by a number of its own."""

import math
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.copy import copying_all
from cvdnn_layers.cpu.launch import RowTasks, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.scalar_tasks import bits_of, bounds
from cvdnn_layers.cpu.status import Rule, refuse
from cvdnn_layers.cpu.tensors import TensorField, Way, step
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.ops.operands import INT64
from cvdnn_layers.ops.selection import ReverseSequence, TensorScatter


class StepsTensors(NamedTuple):
    x: TensorField
    y: TensorField
    numbers: TensorField  # one for each sample


class StepsVariant(NamedTuple):
    bits: np.dtype
    number_type: np.dtype
    has_numbers: bool = True
    is_circular: bool = False


@scalar
def _copy(source: Array, target: Array, left: int, width: int) -> None:
    source = source[left:]
    target = target[left:]
    for i in range(width):
        target[i] = source[i]


class ReversalArgs(NamedTuple):
    tasks: RowTasks  # a row is one step of one sample
    samples: int
    steps: int
    sample_pitch: int  # in rows
    step_pitch: int


@scalar
def reverse_steps(p: ReversalArgs, tensors: StepsTensors, task: int, scratch: int, variant: StepsVariant) -> None:
    shape = p.tasks.rows, p.tasks.width
    x = view(tensors.x, variant.bits, shape)
    y = view(tensors.y, variant.bits, shape)
    lengths = view(tensors.numbers, variant.number_type, p.samples)
    first, stop, left, width = bounds(p.tasks, task)
    for row in range(first, stop):
        length = lengths[row // p.sample_pitch % p.samples]
        time = row // p.step_pitch % p.steps
        if not 0 <= length <= p.steps:
            refuse(scratch, Rule.LENGTH, length, p.steps)
            return
        source = row + (length - 1 - 2 * time) * p.step_pitch if time < length else row
        _copy(x[source], y[row], left, width)


@lowers(ReverseSequence, dtypes=None)
def reversing(work: Work[ReverseSequence]) -> Way:
    layer = work.layer
    x, lengths = work.given
    pitches = x.shape[1], 1
    tasks = cut_rows(x.shape[0] * x.shape[1], math.prod(x.shape[2:]), 4)
    samples = x.shape[layer.batch_axis]
    steps = x.shape[layer.time_axis]
    arguments = ReversalArgs(tasks, samples, steps, pitches[layer.batch_axis], pitches[layer.time_axis])
    kernel = launch(reverse_steps, StepsVariant(bits_of(x.dtype), lengths.dtype), arguments, tasks.total, tasks.cycles)
    return Way("gather", [step(kernel, StepsTensors(x, work.output, lengths))])


class CacheArgs(NamedTuple):
    tasks: RowTasks  # over the update, as (samples * heads * steps, inner)
    samples: int
    heads: int
    steps: int
    capacity: int  # the cache's steps


@scalar
def write_steps(p: CacheArgs, tensors: StepsTensors, task: int, scratch: int, variant: StepsVariant) -> None:
    update = view(tensors.x, variant.bits, (p.tasks.rows, p.tasks.width))
    cache = view(tensors.y, variant.bits, (p.samples * p.heads, p.capacity, p.tasks.width))
    starts = view(tensors.numbers, variant.number_type, p.samples)
    first, stop, left, width = bounds(p.tasks, task)
    for row in range(first, stop):
        head, time = divmod(row, p.steps)
        start = starts[head // p.heads] if variant.has_numbers else 0
        if not variant.is_circular and not 0 <= start <= p.capacity - p.steps:
            refuse(scratch, Rule.START, start, p.capacity - p.steps)
            return
        _copy(update[row], cache[head, (start % p.capacity + time) % p.capacity], left, width)


@lowers(TensorScatter, dtypes=None)
def caching(work: Work[TensorScatter]) -> Way:
    cache, update = work.given[:2]
    starts = work.optional(2)
    axis = work.layer.axis % cache.rank
    tasks = cut_rows(math.prod(update.shape[: axis + 1]), math.prod(update.shape[axis + 1 :]), 4)
    arguments = CacheArgs(tasks, cache.shape[0], math.prod(cache.shape[1:axis]), update.shape[axis], cache.shape[axis])
    is_circular = work.layer.mode == "circular"
    variant = StepsVariant(bits_of(cache.dtype), starts.dtype if starts else INT64, starts is not None, is_circular)
    kernel = launch(write_steps, variant, arguments, tasks.total, tasks.cycles)
    return Way("scatter", [copying_all(cache, work.output), step(kernel, StepsTensors(update, work.output, starts))])
