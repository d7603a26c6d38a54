"""Linking and running a schedule. Consecutive native calls become one table for loop.py, entered without the GIL."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FAULTS, Array, blame, error
from cvdnn_layers.cpu.executor.loop import MAX_STEPS, Place, TableRow, run_table
from cvdnn_layers.cpu.executor.pool import POOL
from cvdnn_layers.cpu.executor.workspace import Needs, Workspaces, make_room
from cvdnn_layers.cpu.launch import LINE_BYTES
from cvdnn_layers.cpu.status import Breach
from cvdnn_layers.jit import loader
from cvdnn_layers.jit.records import Kernel, address, flatten
from cvdnn_layers.lowering import FIRST_INPUT, Call, Launch, NumpyStep, PlanOptions, Schedule

SHARED_CYCLES = 6_000  # a smaller step costs more to share than to do
WAKING_CYCLES = 30_000  # a smaller schedule is over before a helper is up
UNINTERRUPTED_CYCLES = 5e8  # Python hears Ctrl-C only between tables
_SIZED = "kernel", "arguments", "stop", "shared"  # the fields of a row that its launch decides
_BLANK = TableRow(Kernel(0), 0, 0, 0, 0, 0, ())
_FIRST, _STOP = TableRow._fields.index("first"), TableRow._fields.index("stop")
_run_table = loader.entry_point(run_table)


class StepTable(NamedTuple):
    rows: Array  # see loop.py
    address: int
    calls: Sequence[int]  # for each row, the index of its call
    pieces: range | None = None  # of a single row that is too long to run in one go: where each starts


class Linker:
    """Each word of the rows is a fixed part, plus one of a schedule's offsets or of its launches' numbers."""

    def __init__(self, example: Schedule, workspaces: Workspaces) -> None:
        self._workspaces, self._folded, self._starts = workspaces, set[int](), [0]
        native = [i for i, step in enumerate(example.steps) if isinstance(step.kernel, Launch)]
        launches = {step: launch for launch, step in enumerate(native)}
        fixed, picks = list[int](), list[int]()
        for _, step, buffers in example.calls:
            if step in launches:
                places = [Place(own.slot, 0 if own.array is None else address(own.array)) for own in buffers]
                fixed += flatten(_BLANK._replace(operands=len(buffers), places=places))[0]
                at = len(example.offsets) + len(_SIZED) * launches[step]
                picks += [at + _SIZED.index(name) if name in _SIZED else 0 for name in TableRow._fields[:-1]]
                picks += [word for own in buffers for word in Place(slot=0, offset=own.index)]
                self._folded.update(buffer.index for buffer in buffers if buffer.index in example.folded)
            self._starts.append(len(fixed))
        self._fixed, self._picks = np.array(fixed, np.int64), np.array(picks, np.intp)
        self._uses = [launches.get(call.step, -1) for call in example.calls]
        self._runs: list[range | int] = []
        for is_native, group in groupby(range(len(example.calls)), lambda i: self._uses[i] >= 0):
            run = range((calls := list(group))[0], calls[-1] + 1)
            self._runs += [run[i : i + MAX_STEPS] for i in range(0, len(run), MAX_STEPS)] if is_native else run

    def __call__(self, schedule: Schedule, options: PlanOptions) -> CpuRunner:
        numbers, launches = list(schedule.offsets), [own for _, own, _, _ in schedule.steps if type(own) is Launch]
        for index in self._folded:
            numbers[index] = address(schedule.folded[index])
        for kernels, arguments, tasks, cycles, _, _ in launches:
            numbers += kernels[0], arguments.buffer_info()[0], tasks, tasks > 1 and cycles > SHARED_CYCLES  # _SIZED
        loader.load({kernel for launch in launches for kernel in launch.kernels})
        rows = self._fixed + np.array(numbers, np.int64)[self._picks]
        total, work = sum([launches[i].cycles for i in self._uses if i >= 0]), list[StepTable | int]()
        first = address(rows)
        for run in self._runs:
            if isinstance(run, int):
                work.append(run)
            elif total <= UNINTERRUPTED_CYCLES:
                work.append(StepTable(rows, first + rows.itemsize * self._starts[run[0]], run))
            else:
                for i in run:
                    work.append(_in_pieces(rows[self._starts[i] : self._starts[i + 1]], launches[self._uses[i]], i))
        make_room(sum(output_bytes := [spec.nbytes for spec in schedule.outputs]))
        scratch = max([launch.scratch_bytes for launch in launches], default=0)
        needs = Needs(schedule.arena_bytes, (scratch // LINE_BYTES + 1) * LINE_BYTES, schedule.slots, options.threads)
        helpers = options.threads - 1 if total > WAKING_CYCLES else 0
        return CpuRunner(schedule, work, needs, helpers, max(output_bytes, default=0), self._workspaces)


def _in_pieces(row: Array, launch: Launch, call: int) -> StepTable:
    each = max(int(launch.tasks * UNINTERRUPTED_CYCLES / launch.cycles), 1)
    return StepTable(row, address(row), [call], range(0, launch.tasks, each) if each < launch.tasks else None)


@dataclass(eq=False, slots=True)
class CpuRunner:
    schedule: Schedule
    work: Sequence[StepTable | int]  # tables, and between them the indices of the calls that run in NumPy
    needs: Needs
    helpers: int
    largest_output: int  # bytes
    workspaces: Workspaces

    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], Callable[[], Sequence[float]]]:
        schedule = self.schedule
        make_room(self.largest_output)
        outputs = [np.empty(shape, dtype) for shape, dtype, _ in schedule.outputs]
        tensors = [*inputs, *outputs]
        workspace = self.workspaces.borrow(self.needs)
        slots, clock, ticks = workspace.slots, [perf_counter()], []
        for slot, tensor in enumerate(tensors, FIRST_INPUT):
            slots[slot] = address(tensor)
        try:
            for work in self.work:
                if isinstance(work, int):
                    _run_in_numpy(schedule, schedule.calls[work], [None, workspace.arena, *tensors])
                else:
                    for rows in _pieces(work.rows.copy(), work.pieces) if work.pieces else (work.address,):
                        _run_table(workspace.address, rows, len(work.calls), self.helpers and POOL.wake(self.helpers))
                        if workspace.status[0]:
                            raise self._refusal(work, workspace.status)
                    ticks.append(workspace.ticks[: len(work.calls) + 1])
                clock.append(perf_counter())
        finally:
            self.workspaces.idle.append(workspace)
        return outputs, partial(_seconds, len(schedule.calls), self.work, clock, ticks)

    def _refusal(self, table: StepTable, status: Sequence[int]) -> error:
        step_after, *breach = status
        call = self.schedule.calls[table.calls[step_after - 1]]
        return error(f"{call.node.label}: {Breach(*breach)}")


def _pieces(row: Array, starts: range) -> Iterator[int]:
    for first in starts:
        row[_FIRST], row[_STOP] = first, min(first + starts.step, starts.stop)
        yield address(row)


def _run_in_numpy(schedule: Schedule, call: Call, slots: Sequence[Array | None]) -> None:
    _, kernel, specs, _ = schedule.steps[call.step]
    assert isinstance(kernel, NumpyStep)
    views = list[Array | None]()
    for buffer, spec in zip(call.buffers, specs):
        memory = slots[buffer.slot] if buffer.slot else schedule.folded.get(buffer.index, buffer.array)
        views.append(spec and np.ndarray(spec.shape, spec.dtype, memory, schedule.offsets[buffer.index]))
    try:  # `blaming` would add a microsecond to each step of each pass
        for view, result in zip(views[kernel.inputs :], kernel.function(*views[: kernel.inputs])):
            assert view is not None
            if result.shape != view.shape:
                raise ValueError(f"it gave the shape {result.shape}, but had announced {view.shape}")
            view[...] = result
    except FAULTS as fault:
        raise blame(call.node.label, fault) from fault


def _seconds(
    calls: int, work: Sequence[StepTable | int], clock: Sequence[float], ticks: Sequence[array[int]]
) -> Sequence[float]:
    """A table's time is divided among its steps by the cycle counter."""
    seconds, counters = np.zeros(calls), iter(ticks)
    for item, elapsed in zip(work, np.diff(clock)):
        if isinstance(item, int):
            seconds[item] = elapsed
        else:
            cycles = np.maximum(np.diff(next(counters)), 1)
            np.add.at(seconds, item.calls, elapsed * cycles / cycles.sum())
    return seconds.tolist()
