"""Running a schedule: consecutive native steps as one table, entered once and without the GIL."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof, c_char
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FAULTS, Array, blame
from cvdnn_layers.cpu.executor.loop import TableRow, run_table
from cvdnn_layers.cpu.executor.pool import POOL
from cvdnn_layers.cpu.executor.workspace import LINE_BYTES, Needs, Workspaces, make_room
from cvdnn_layers.jit.loader import entry_point
from cvdnn_layers.jit.records import address
from cvdnn_layers.lowering import FIRST_INPUT, Call, NumpyStep, Schedule

_FIRST, _STOP = TableRow._fields.index("first"), TableRow._fields.index("stop")
_run_table = entry_point(run_table)


def _address(tensor: Array) -> int:
    """Thrice as fast as `address`, which a tiny layer feels."""
    try:
        return addressof(c_char.from_buffer(tensor))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # read-only, empty, or of a type that has no buffer format
        return address(tensor)


class StepTable(NamedTuple):
    rows: Array  # see loop.py
    address: int
    calls: Sequence[int]  # for each row, the index of its call
    pieces: range | None = None  # of a single row that is too long to run in one go: where each starts


class CpuRunner:
    """`work` holds tables, and between them the indices of the calls that run in NumPy."""

    def __init__(
        self,
        schedule: Schedule,
        work: Sequence[StepTable | int],
        scratch_bytes: int,
        threads: int,
        shared: bool,
        workspaces: Workspaces,
    ) -> None:
        self._schedule, self._work, self._workspaces, self._helpers = schedule, work, workspaces, shared * (threads - 1)
        self._needs = Needs(
            schedule.arena_bytes, (scratch_bytes // LINE_BYTES + 1) * LINE_BYTES, schedule.slots, threads
        )
        self._largest_output = max([spec.nbytes for spec in schedule.outputs], default=0)

    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], Callable[[], Sequence[float]]]:
        schedule = self._schedule
        make_room(self._largest_output)
        outputs = [np.empty(shape, dtype) for shape, dtype, _ in schedule.outputs]
        tensors = [*inputs, *outputs]
        workspace = self._workspaces.borrow(self._needs)
        slots, clock, ticks = workspace.slots, [perf_counter()], []
        for slot, tensor in enumerate(tensors, FIRST_INPUT):
            slots[slot] = _address(tensor)
        try:
            for work in self._work:
                if isinstance(work, int):
                    _run_in_numpy(schedule, schedule.calls[work], [None, workspace.arena, *tensors])
                else:
                    for rows in _pieces(work.rows.copy(), work.pieces) if work.pieces else (work.address,):
                        _run_table(workspace.address, rows, len(work.calls), self._helpers and POOL.wake(self._helpers))
                    ticks.append(workspace.ticks[: len(work.calls) + 1])
                clock.append(perf_counter())
        finally:
            self._workspaces.idle.append(workspace)
        return outputs, partial(_seconds, len(schedule.calls), self._work, clock, ticks)


def _pieces(row: Array, starts: range) -> Iterator[int]:
    for first in starts:
        row[_FIRST], row[_STOP] = first, min(first + starts.step, starts.stop)
        yield address(row)


def _run_in_numpy(schedule: Schedule, call: Call, slots: Sequence[Array | None]) -> None:
    _, kernel, specs = schedule.steps[call.step]
    assert isinstance(kernel, NumpyStep)
    views = list[Array | None]()
    for buffer, spec in zip(call.buffers, specs):
        memory = slots[buffer.slot] if buffer.slot else schedule.folded.get(buffer.index, buffer.array)
        views.append(spec and np.ndarray(spec.shape, spec.dtype, memory, schedule.offsets[buffer.index]))
    try:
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
