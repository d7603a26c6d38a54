"""Overlap-add: a deconvolution's output, from every input pixel's product with every tap."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Layer
from cvdnn_layers.cpu.epilogue import Ending, Finisher, map_strides
from cvdnn_layers.cpu.gemm.axis import phases_of
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, step
from cvdnn_layers.cpu.views import Dims
from cvdnn_layers.geometry import Axis
from cvdnn_layers.jit.ir import INT32, Pointer, Value, Variable, ints, loop, min_, unravel, when
from cvdnn_layers.jit.records import Rows, Table, read
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import gather, load, row_reader, span, store
from cvdnn_layers.symbolic import min_of, opaque

# Cycles, for a run of outputs that takes one vector from each phase.
RUN_START = 60
PHASE_START = 10
TAP_START = 12  # along W
LOAD = 5
GATHERED_OUTPUT = 3


class PhaseTap(NamedTuple):
    tap: int
    offset: int  # in the input


class PhasedAxis(NamedTuple):
    axis: Axis
    starts: Table  # where each phase's taps start, and the last one's stop
    taps: Table  # of PhaseTap


class OverlapArgs(NamedTuple):
    tasks: RowTasks
    channels: int
    order: Table  # int32: where each output of a run lies among the phases' vectors
    d: PhasedAxis
    h: PhasedAxis
    w: PhasedAxis
    strides: Rows[Dims]


def _taps(along: PhasedAxis, phase: Value) -> Iterator[PhaseTap]:
    for entry in loop(ints(along.starts)[phase], ints(along.starts)[phase + 1]):
        yield read(PhaseTap, along.taps, entry)


def _lines(along: PhasedAxis, position: Value) -> Iterator[tuple[int, Value]]:
    """The taps that reach this output position, and the input position that each comes from."""
    for tap, offset in _taps(along, position % along.axis.stride):
        source = position // along.axis.stride + offset
        with when(source.within(along.axis.size)):
            yield tap, source


def overlap(p: OverlapArgs, tensors: Tensors, task: Value, scratch: Scratch, variant: Ending) -> None:
    """The input is the products: (batch, channel, taps..., pixels...)."""
    d, h, w = p.d.axis, p.h.axis, p.w.axis
    x = Pointer(tensors.x)
    y = variant.output.at(tensors.y)
    finisher = Finisher(variant, tensors.epilogue, p.strides)
    first, stop, left, width = p.tasks.bounds(task)
    for index in loop(first, stop):
        plane, depth, line = unravel(index, [d.out, h.out])
        rows = finisher.plane(plane // p.channels, 0, plane % p.channels)
        # One vector for each phase makes this many outputs.
        for start in loop(left, left + width, w.stride * LANES):
            for phase in loop(w.stride):
                total = Variable(0.0)
                for tap_w, offset in _taps(p.w, phase):
                    reader = row_reader(start // w.stride + offset, 1, w.size)
                    for tap_d, z in _lines(p.d, depth):
                        for tap_h, row in _lines(p.h, line):
                            tap = ((plane * d.kernel + tap_d) * h.kernel + tap_h) * w.kernel + tap_w
                            total.set(total + reader(x + ((tap * d.size + z) * h.size + row) * w.size))
                store(scratch.floats + phase * LANES, total)
            finish = rows(depth, line, start)
            for i, mask in span(min_(left + width - start, w.stride * LANES)):
                value = gather(scratch.floats, load(Pointer(p.order, INT32) + i))
                store(y + (index * w.out + start + i), finish(value, i, mask), mask)


@opaque
@lru_cache(64)
def _tap_tables(kernel: int, stride: int, dilation: int, begin: int) -> tuple[Array, Array]:
    phases = phases_of(range(kernel), stride, dilation, begin, True)
    return np.array([*accumulate(map(len, phases), initial=0)], np.int64), np.array([*chain(*phases)], np.int64)


def add_up(work: Work[Layer], axes: Sequence[Axis], products: Tensor) -> NamedStep:
    d, h, w = axes
    batch, channels = work.output.shape[:2]
    strides = map_strides(work.epilogue)
    order = np.arange(w.stride * LANES, dtype=np.int32).reshape(w.stride, LANES).T.copy()
    loads = d.kernel * h.kernel * w.kernel / (d.stride * h.stride)
    outputs = min_of(w.out, w.stride * LANES)
    per_run = RUN_START + loads * LOAD + w.kernel * TAP_START + w.stride * PHASE_START + outputs * GATHERED_OUTPUT
    tasks = cut_rows(batch * channels * d.out * h.out, w.out, per_run, w.stride * LANES)
    along_d, along_h, along_w = (PhasedAxis(a, *_tap_tables(a.kernel, a.stride, a.dilation, a.begin)) for a in axes)
    arguments = OverlapArgs(tasks, channels=channels, order=order, d=along_d, h=along_h, w=along_w, strides=strides)
    cycles = tasks.cycles + products.spec.nbytes / TARGET.costs.far_bytes_per_cycle / 2
    kernel = launch(overlap, Ending.of(work, strides), arguments, tasks.total, cycles, order.size)
    return step(kernel, Tensors(products, work.output, epilogue=work.epilogue.operands))
