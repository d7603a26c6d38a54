"""Turning a schedule's native calls into tables, as kernels/team.py reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.launch import Launch, address
from cvdnn_layers.cpu.runner import CpuRunner, Table, Workspaces
from cvdnn_layers.kernels.team import MOST_STEPS, Row
from cvdnn_layers.lowering import Host, Schedule

SHARED_CYCLES = 6_000  # a smaller step costs more to share than to do
WAKING_CYCLES = 30_000  # a smaller schedule is over before a helper is up
UNINTERRUPTED_CYCLES = 5e8  # Python hears Ctrl-C only between tables
_FIRST, _STOP = Row._fields.index("first"), Row._fields.index("stop")


class Linker:
    """Each word of the rows is a fixed part, plus one of a schedule's offsets or of its launches' numbers."""

    def __init__(self, example: Schedule, workspaces: Workspaces) -> None:
        self._workspaces, self._folded, self._starts = workspaces, set[int](), [0]
        native = [i for i, step in enumerate(example.steps) if type(step.kernel) is not Host]
        self._launches = {step: launch for launch, step in enumerate(native)}
        fixed, picks = list[int](), list[int]()
        for _, step, buffers in example.calls:
            if step in self._launches:
                at = len(example.offsets) + 4 * self._launches[step]
                fixed += Row(0, 0, 0, 0, 0, len(buffers))
                picks += Row(at, at + 1, 0, at + 2, at + 3, 0)
                for buffer in buffers:
                    fixed += buffer.slot, 0 if buffer.array is None else address(buffer.array)
                    picks += 0, buffer.index
                self._folded.update(buffer.index for buffer in buffers if buffer.index in example.folded)
            self._starts.append(len(fixed))
        self._fixed, self._picks = np.array(fixed, np.int64), np.array(picks, np.intp)
        self._uses = [self._launches[call.step] for call in example.calls if call.step in self._launches]
        self._runs: list[range | int] = []
        for is_native, group in groupby(range(len(example.calls)), lambda i: example.calls[i].step in self._launches):
            run = range((calls := list(group))[0], calls[-1] + 1)
            self._runs += [run[i : i + MOST_STEPS] for i in range(0, len(run), MOST_STEPS)] if is_native else run

    def __call__(self, schedule: Schedule) -> CpuRunner:
        numbers, costs, scratch = list(schedule.offsets), [], 0
        for index in self._folded:
            numbers[index] = address(schedule.folded[index])
        for step in self._launches:
            kernel, arguments, tasks, cycles, scratch_bytes, _ = schedule.steps[step].kernel
            numbers += kernel, arguments.buffer_info()[0], tasks, tasks > 1 and cycles > SHARED_CYCLES
            costs.append(cycles)
            if scratch_bytes > scratch:
                scratch = scratch_bytes
        rows, total = self._fixed + np.array(numbers, np.int64)[self._picks], sum(map(costs.__getitem__, self._uses))
        work, first = list[Table | int](), address(rows)
        for run in self._runs:
            if isinstance(run, int):
                work.append(run)
            elif total <= UNINTERRUPTED_CYCLES:
                work.append(Table(rows, first + 8 * self._starts[run[0]], run))
            else:
                for i in run:
                    launch = schedule.steps[schedule.calls[i].step].kernel
                    work += _in_pieces(rows[self._starts[i] : self._starts[i + 1]], launch, [i])
        return CpuRunner(schedule, work, scratch, total > WAKING_CYCLES, self._workspaces)


def _in_pieces(row: Array, launch: Launch, call: Sequence[int]) -> Iterator[Table]:
    each = max(int(launch.tasks * UNINTERRUPTED_CYCLES / launch.cycles), 1)
    for first in range(0, launch.tasks, each):
        piece = row.copy()
        piece[_FIRST], piece[_STOP] = first, min(first + each, launch.tasks)
        yield Table(piece, address(piece), call)
