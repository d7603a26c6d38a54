"""Linking a schedule. Consecutive native calls become one table for loop.py, which runner.py enters without the GIL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.executor.loop import MAX_STEPS, Place, TableRow, run_table, worker_loop
from cvdnn_layers.cpu.executor.runner import CpuRunner, StepTable
from cvdnn_layers.cpu.executor.workspace import Needs, Workspaces, make_room
from cvdnn_layers.cpu.launch import LINE_BYTES
from cvdnn_layers.jit import loader
from cvdnn_layers.jit.records import Kernel, address, flatten
from cvdnn_layers.lowering import Launch, PlanOptions, Schedule

SHARED_CYCLES = 6_000  # a smaller step costs more to share than to do
WAKING_CYCLES = 30_000  # a smaller schedule is over before a helper is up
UNINTERRUPTED_CYCLES = 5e8  # Python hears Ctrl-C only between tables
_SIZED = "kernel", "arguments", "stop", "shared"  # the fields of a row that its launch decides
_BLANK = TableRow(Kernel(0), 0, 0, 0, 0, 0, ())
_IN_NUMPY = -1
_EXECUTOR_KERNELS = loader.kernel_for(run_table), loader.kernel_for(worker_loop)


def load_kernels(launches: Iterable[Launch]) -> None:
    """With the executor's own, so that a cache that was filled by planning alone, or on one core, has those too."""
    kernels = {kernel for launch in launches for kernel in launch.kernels}
    loader.load([*kernels, *_EXECUTOR_KERNELS])


def is_shared(launch: Launch) -> bool:
    return launch.tasks > 1 and launch.cycles > SHARED_CYCLES


def scratch_bytes(launches: Sequence[Launch]) -> int:
    """For each thread. No two of them share a cache line."""
    most = max([launch.scratch_bytes for launch in launches], default=0)
    return (most // LINE_BYTES + 1) * LINE_BYTES


class Linker:
    """Each word of the rows is a fixed part, plus one of a schedule's offsets or of its launches' numbers."""

    def __init__(self, example: Schedule, workspaces: Workspaces) -> None:
        self._workspaces = workspaces
        self._folded = set[int]()
        self._starts = [0]  # of each call's row, in words
        native_steps = [i for i, step in enumerate(example.steps) if isinstance(step.kernel, Launch)]
        launch_of = {step: launch for launch, step in enumerate(native_steps)}
        fixed: list[int] = []
        picks: list[int] = []
        for call in example.calls:
            if call.step in launch_of:
                buffers = call.buffers
                places = [Place(x.slot, 0 if x.array is None else address(x.array)) for x in buffers]
                fixed += flatten(_BLANK._replace(operands=len(buffers), places=places))[0]
                at = len(example.offsets) + len(_SIZED) * launch_of[call.step]
                picks += [at + _SIZED.index(name) if name in _SIZED else 0 for name in TableRow._fields[:-1]]
                picks += [word for buffer in buffers for word in Place(slot=0, offset=buffer.index)]
                self._folded.update(buffer.index for buffer in buffers if buffer.index in example.folded)
            self._starts.append(len(fixed))
        self._fixed = np.array(fixed, np.int64)
        self._picks = np.array(picks, np.intp)
        self._uses = [launch_of.get(call.step, _IN_NUMPY) for call in example.calls]
        self._runs = _runs(self._uses)

    def __call__(self, schedule: Schedule, options: PlanOptions) -> CpuRunner:
        launches = [step.kernel for step in schedule.steps if type(step.kernel) is Launch]
        load_kernels(launches)
        rows = self._rows(schedule, launches)
        cycles = sum([launches[i].cycles for i in self._uses if i != _IN_NUMPY])
        work: list[StepTable | int] = []
        for run in self._runs:
            if isinstance(run, int):
                work.append(run)
            elif cycles <= UNINTERRUPTED_CYCLES:
                work.append(StepTable(rows[self._starts[run[0]] :], run))
            else:
                for i in run:
                    work.append(_in_pieces(rows[self._starts[i] : self._starts[i + 1]], launches[self._uses[i]], i))
        make_room(sum([spec.nbytes for spec in schedule.outputs]))
        needs = Needs(schedule.arena_bytes, scratch_bytes(launches), schedule.slots, options.threads)
        helpers = options.threads - 1 if cycles > WAKING_CYCLES else 0
        return CpuRunner(schedule, work, needs, helpers, self._workspaces)

    def _rows(self, schedule: Schedule, launches: Sequence[Launch]) -> Array:
        numbers = list(schedule.offsets)
        for index in self._folded:
            numbers[index] = address(schedule.folded[index])
        for launch in launches:
            numbers += launch.kernels[0], launch.arguments.buffer_info()[0], launch.tasks, is_shared(launch)  # _SIZED
        return self._fixed + np.array(numbers, np.int64)[self._picks]


def _runs(uses: Sequence[int]) -> list[range | int]:
    """The calls of each table, and between those the calls that run in NumPy."""
    runs: list[range | int] = []
    for is_native, group in groupby(range(len(uses)), lambda i: uses[i] != _IN_NUMPY):
        calls = list(group)
        run = range(calls[0], calls[-1] + 1)
        runs += [run[i : i + MAX_STEPS] for i in range(0, len(run), MAX_STEPS)] if is_native else run
    return runs


def _in_pieces(row: Array, launch: Launch, call: int) -> StepTable:
    each = max(int(launch.tasks * UNINTERRUPTED_CYCLES / launch.cycles), 1)
    return StepTable(row, [call], range(0, launch.tasks, each) if each < launch.tasks else None)
