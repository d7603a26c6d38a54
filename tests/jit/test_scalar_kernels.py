"""Kernels that are plain Python loops, and the status by which any kernel refuses a value."""

import math
import os
import subprocess
import sys
from collections.abc import Sequence
from enum import IntEnum
from types import SimpleNamespace
from typing import Annotated, NamedTuple

import numpy as np
import pytest

import cvdnn_onnx as dnn
from cvdnn_layers.base import TensorSpec
from cvdnn_layers.cpu.backend import CpuBackend
from cvdnn_layers.cpu.launch import RowTasks, Scratch, cut_rows, launch
from cvdnn_layers.cpu.scalar_tasks import bounds
from cvdnn_layers.cpu.status import Rule, emit_refusal, refuse
from cvdnn_layers.jit.ir import Pointer, Value, either, ints
from cvdnn_layers.jit.records import Rows, Table
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.lowering import FIRST_INPUT, Buffer, Call, PlanOptions, Schedule, SizedStep


def runner(kernels, inputs, outputs, threads=2):
    """A table of these (launch, tensor numbers). The inputs' numbers come first, and then the outputs'."""
    buffers = [Buffer(FIRST_INPUT + i) for i in range(inputs + len(outputs))]
    calls = [
        Call(SimpleNamespace(label=f"node {i}"), i, [buffers[number] for number in numbers])
        for i, (_, numbers) in enumerate(kernels)
    ]
    steps = [SizedStep("test", kernel) for kernel, _ in kernels]
    schedule = Schedule(calls, steps, [0], {}, 0, FIRST_INPUT + len(buffers), outputs)
    run = CpuBackend().linker(schedule)(schedule, PlanOptions(threads))
    return lambda *arrays: run(arrays)[0]


class Order(IntEnum):
    FORWARD = 0
    BACKWARD = 1


class Term(NamedTuple):
    column: int
    times: int


class MixArgs(NamedTuple):
    tasks: RowTasks
    scale: float
    shifts: Table
    pair: Annotated[Sequence[int], 2]
    terms: Rows[Term]


class MixTensors(NamedTuple):
    x: int
    results: Rows[int]


class MixVariant(NamedTuple):
    dtype: np.dtype
    order: Order


@scalar
def mix(p: MixArgs, tensors: MixTensors, task: int, scratch: int, variant: MixVariant) -> None:
    """It reads a field of every kind."""
    width = p.pair[1]
    x = view(tensors.x, variant.dtype, (p.tasks.rows, width))
    y = view(tensors.results[0], np.float64, (p.tasks.rows, width))
    shifts = view(p.shifts, np.int32, width)
    copy = view(scratch, variant.dtype, width)
    first, stop, _, _ = bounds(p.tasks, task)
    for row in range(first, stop):
        source = x[row]
        for i in range(width):
            copy[i] = source[width - 1 - i] if variant.order == Order.BACKWARD else source[i]
        for i in range(width):
            y[row, i] = math.exp(copy[i] * p.scale) + shifts[i] + copy[p.terms[1].column] * p.terms[1].times


def check_mix(dtype, order):
    x = np.random.default_rng(0).integers(0, 9, (3000, 7)).astype(dtype)
    shifts = np.arange(7, dtype=np.int32)
    tasks = cut_rows(3000, 1, 100)
    arguments = MixArgs(tasks, scale=0.5, shifts=shifts, pair=(0, 7), terms=[Term(0, 0), Term(2, 3)])
    kernel = launch(mix, MixVariant(x.dtype, order), arguments, tasks.total, tasks.cycles, scratch_floats=14)
    [y] = runner([(kernel, [0, 1])], 1, [TensorSpec(x.shape, np.dtype(np.float64))])(x)
    ordered = np.float64(x[:, ::-1] if order == Order.BACKWARD else x)
    np.testing.assert_allclose(y, np.exp(ordered * 0.5) + shifts + ordered[:, 2:3] * 3, rtol=1e-12)


@pytest.mark.parametrize(("dtype", "order"), [(np.float32, Order.FORWARD), (np.uint8, Order.BACKWARD)])
def test_a_scalar_kernel_reads_its_records_and_its_variant(dtype, order):
    check_mix(dtype, order)


def test_a_scalar_kernel_is_cached_whatever_numbas_settings(tmp_path):
    def run(first, **variables):
        script = f"import sys; {first}; import {__name__} as tests; tests.check_mix('int64', tests.Order.FORWARD)"
        variables |= {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)

    run("pass", NUMBA_DISABLE_JIT="1", NUMBA_BOUNDSCHECK="1")
    run("sys.modules['numba.core'] = None")


@scalar
def count_ones(p: Term, tensors: MixTensors, task: int, scratch: int, variant: None) -> None:
    view(tensors.x, np.int64, 1)[0] = np.ones(p.times).sum()


def test_a_scalar_kernel_may_not_allocate():
    with pytest.raises(TypeError, match="may not allocate"):
        runner([(launch(count_ones, None, Term(0, 0), 1, 1), [0])], 1, [])


class PickArgs(NamedTuple):
    size: int
    count: int


class PickTensors(NamedTuple):
    x: int
    indices: int
    y: int


@scalar
def pick_by_loops(p: PickArgs, tensors: PickTensors, task: int, scratch: int, variant: None) -> None:
    index = view(tensors.indices, np.int64, p.count)[task]
    if -p.size <= index < p.size:
        view(tensors.y, np.float32, p.count)[task] = view(tensors.x, np.float32, p.size)[index]
    else:
        refuse(scratch, Rule.INDEX, index, p.size)


def pick_by_ir(p: PickArgs, tensors: PickTensors, task: Value, scratch: Scratch, variant: None = None) -> None:
    index = ints(tensors.indices)[task]
    for inside in either(index.within(p.size)):
        if inside:
            Pointer(tensors.y)[task] = Pointer(tensors.x)[index]
        else:
            emit_refusal(scratch, Rule.INDEX, index, p.size)


@pytest.mark.parametrize("kernel", [pick_by_loops, pick_by_ir])
@pytest.mark.parametrize("cycles", [(1e6, 1e6, 1e6), (1, 1, 1e6), (1e6, 1, 1)], ids=["shared", "first", "last"])
def test_a_bad_index_stops_the_table_and_names_its_node(kernel, cycles):
    x = np.arange(500, dtype=np.float32)
    good = np.random.default_rng(0).permutation(500)
    bad = np.where(good == 7, 1 << 40, good)
    launches = [launch(kernel, None, PickArgs(size=500, count=500), 500, estimate) for estimate in cycles]
    run = runner(list(zip(launches, [(0, 1, 4), (4, 2, 5), (5, 3, 6)])), 4, [TensorSpec(x.shape, x.dtype)] * 3)
    for _ in range(20):
        with pytest.raises(dnn.error, match=f"node 1: index {1 << 40} is out of range for an axis of size 500"):
            run(x, good, bad, bad + 1000)
        np.testing.assert_array_equal(run(x, good, good, good)[2], x[good][good][good])
