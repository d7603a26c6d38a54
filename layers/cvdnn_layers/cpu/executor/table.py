"""Linking: a schedule's native calls become the tables that loop.py reads."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.executor.loop import MAX_STEPS, Place, TableRow
from cvdnn_layers.cpu.executor.runner import CpuRunner, StepTable
from cvdnn_layers.cpu.executor.workspace import Workspaces, make_room
from cvdnn_layers.jit import loader
from cvdnn_layers.jit.records import Kernel, address, flatten
from cvdnn_layers.lowering import Launch, PlanOptions, Schedule

SHARED_CYCLES = 6_000  # a smaller step costs more to share than to do
WAKING_CYCLES = 30_000  # a smaller schedule is over before a helper is up
UNINTERRUPTED_CYCLES = 5e8  # Python hears Ctrl-C only between tables
_SIZED = "kernel", "arguments", "stop", "shared"  # the fields of a row that its launch decides
_BLANK = TableRow(Kernel(0), 0, 0, 0, 0, 0, ())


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
        numbers, launches = list(schedule.offsets), [own for _, own, _ in schedule.steps if type(own) is Launch]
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
        make_room(sum([spec.nbytes for spec in schedule.outputs]))
        scratch = max([launch.scratch_bytes for launch in launches], default=0)
        return CpuRunner(schedule, work, scratch, options.threads, total > WAKING_CYCLES, self._workspaces)


def _in_pieces(row: Array, launch: Launch, call: int) -> StepTable:
    each = max(int(launch.tasks * UNINTERRUPTED_CYCLES / launch.cycles), 1)
    return StepTable(row, address(row), [call], range(0, launch.tasks, each) if each < launch.tasks else None)
