"""Running a linked schedule: its tables in native code, and its other calls in NumPy."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter

import numpy as np

from cvdnn_layers.base import FAULTS, Array, blame, error
from cvdnn_layers.cpu.executor.loop import TableRow, run_table
from cvdnn_layers.cpu.executor.pool import POOL
from cvdnn_layers.cpu.executor.workspace import LARGE_BYTES, Needs, Workspace, Workspaces, make_room
from cvdnn_layers.cpu.status import Breach
from cvdnn_layers.jit.loader import Word, quick_entry_point, word
from cvdnn_layers.jit.records import address
from cvdnn_layers.lowering import FIRST_INPUT, Call, NumpyStep, Schedule

_FIRST, _STOP = TableRow._fields.index("first"), TableRow._fields.index("stop")


class StepTable:
    def __init__(self, rows: Array, calls: Sequence[int], pieces: range | None = None) -> None:
        self.rows = rows  # see loop.py
        self.calls = calls  # for each row, the index of its call
        self.pieces = pieces  # of a single row that is too long to run in one go: where each starts
        self.address = word(address(rows))
        self.steps = word(len(calls))
        self.used_ticks = slice(len(calls) + 1)

    def piece_addresses(self) -> Iterator[Word]:
        if self.pieces is None:
            yield self.address
            return
        row = self.rows.copy()
        for first in self.pieces:
            row[_FIRST] = first
            row[_STOP] = min(first + self.pieces.step, self.pieces.stop)
            yield word(address(row))


class CpuRunner:
    def __init__(
        self, schedule: Schedule, work: Sequence[StepTable | int], needs: Needs, helpers: int, workspaces: Workspaces
    ) -> None:
        self.schedule = schedule
        self.work = work  # tables, and between them the indices of the calls that run in NumPy
        self.needs = needs
        self.helpers = helpers
        self.workspaces = workspaces
        self._largest_output = max([spec.nbytes for spec in schedule.outputs], default=0)  # bytes
        self._outputs = [(spec.shape, spec.dtype) for spec in schedule.outputs]
        self._only = work[0] if len(work) == 1 and isinstance(work[0], StepTable) and not work[0].pieces else None
        self._run_table = quick_entry_point(run_table)

    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], Callable[[], Sequence[float]]]:
        """A tiny layer feels each line up to the end of the first branch: a comprehension costs it a tenth."""
        if self._largest_output >= LARGE_BYTES:
            make_room(self._largest_output)
        outputs = []
        for shape, dtype in self._outputs:
            outputs.append(np.empty(shape, dtype))
        tensors = (*inputs, *outputs)
        workspace = self.workspaces.borrow(self.needs)
        try:
            slots = workspace.slots
            slot = FIRST_INPUT
            for tensor in tensors:
                slots[slot] = address(tensor)
                slot += 1  # noqa: SIM113
            if table := self._only:
                mailbox = POOL.wake(self.helpers) if self.helpers else None
                start = perf_counter()
                self._run_table(workspace.address, table.address, table.steps, mailbox)
                if workspace.status[0]:
                    raise self._refusal(table, workspace.status)
                return outputs, partial(self._seconds, (start, perf_counter()), workspace.ticks[table.used_ticks])
            return outputs, self._run_all(workspace, tensors)
        finally:
            self.workspaces.idle.append(workspace)

    def _run_all(self, workspace: Workspace, tensors: Sequence[Array]) -> Callable[[], Sequence[float]]:
        clock = [perf_counter()]
        ticks = []
        for work in self.work:
            if isinstance(work, int):
                _run_in_numpy(self.schedule, self.schedule.calls[work], [None, workspace.arena, *tensors])
            else:
                for rows in work.piece_addresses():
                    mailbox = POOL.wake(self.helpers) if self.helpers else None
                    self._run_table(workspace.address, rows, work.steps, mailbox)
                    if workspace.status[0]:
                        raise self._refusal(work, workspace.status)
                ticks.append(workspace.ticks[work.used_ticks])
            clock.append(perf_counter())
        return partial(self._seconds, clock, *ticks)

    def _refusal(self, table: StepTable, status: Sequence[int]) -> error:
        step_after, *breach = status
        call = self.schedule.calls[table.calls[step_after - 1]]
        return error(f"{call.node.label}: {Breach(*breach)}")

    def _seconds(self, clock: Sequence[float], *ticks: array[int]) -> Sequence[float]:
        """For each call. A table's time is divided among its steps by the cycle counter."""
        seconds = np.zeros(len(self.schedule.calls))
        counters = iter(ticks)
        for work, elapsed in zip(self.work, np.diff(clock)):
            if isinstance(work, int):
                seconds[work] = elapsed
            else:
                cycles = np.maximum(np.diff(next(counters)), 1)
                np.add.at(seconds, work.calls, elapsed * cycles / cycles.sum())
        return seconds.tolist()


def _run_in_numpy(schedule: Schedule, call: Call, slots: Sequence[Array | None]) -> None:
    step = schedule.steps[call.step]
    kernel = step.kernel
    assert isinstance(kernel, NumpyStep)
    views = list[Array | None]()
    for buffer, spec in zip(call.buffers, step.specs):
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
