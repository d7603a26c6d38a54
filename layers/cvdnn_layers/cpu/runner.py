"""Running a schedule: consecutive native steps as one table, entered once and without the GIL."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers import threads
from cvdnn_layers.base import FAULTS, Array, blame
from cvdnn_layers.cpu.launch import address
from cvdnn_layers.cpu.team import TEAM, lead
from cvdnn_layers.kernels import team
from cvdnn_layers.lowering import ARENA, FIRST_INPUT, Call, Schedule

_LINE = 64
_SLOTS = len(team.Workspace._fields)


def _address(tensor: Array) -> int:
    """Thrice as fast as `address`, which a tiny layer feels."""
    try:
        return addressof(c_char.from_buffer(tensor))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # read-only, empty, or of a type that has no buffer format
        return address(tensor)


def _aligned(nbytes: int) -> Array:
    memory = np.empty(nbytes + _LINE, np.uint8)
    start = -_address(memory) % _LINE
    return memory[start : start + nbytes]


class _Workspace:
    """The memory that one call borrows. Its pages are touched only as they are used."""

    def __init__(self, needs: tuple[int, int, int, int]) -> None:
        self.needs = arena_bytes, scratch_bytes, slots, count = needs
        self.arena, self._scratch = _aligned(arena_bytes), _aligned(scratch_bytes * count)
        self._counters = np.empty((count + 1) * team.MOST_STEPS, np.int64)
        self.ticks = array("q", [0] * (team.MOST_STEPS + 1))
        fields = team.Workspace(
            count, address(self._scratch), scratch_bytes, address(self._counters), self.ticks.buffer_info()[0]
        )
        self.words = array("q", [*fields, *[0] * slots])
        self.words[_SLOTS + ARENA], self.address = address(self.arena), self.words.buffer_info()[0]


class Workspaces:
    """A Net's idle workspaces: as many as calls ever ran at once, each as large as the largest plan that it ran."""

    def __init__(self) -> None:
        self.idle: list[_Workspace] = []

    def borrow(self, needs: tuple[int, int, int, int]) -> _Workspace:
        try:
            workspace = self.idle.pop()
        except IndexError:
            return _Workspace(needs)
        has = workspace.needs
        if has[0] >= needs[0] and has[1] >= needs[1] and has[2] >= needs[2] and has[3] == needs[3]:
            return workspace
        del workspace
        # Room to spare, lest every slightly larger input pay for a whole arena's page faults.
        arena = has[0] if has[0] >= needs[0] else max(needs[0], has[0] * 3 // 2)
        return _Workspace((arena, max(has[1], needs[1]), max(has[2], needs[2]), needs[3]))


class Table(NamedTuple):
    rows: Array  # see kernels/team.py
    address: int
    calls: Sequence[int]  # for each row, the index of its call


class CpuRunner:
    """`work` holds tables, and between them the indices of the calls that run on the host."""

    def __init__(
        self, schedule: Schedule, work: Sequence[Table | int], scratch_bytes: int, shared: bool, workspaces: Workspaces
    ) -> None:
        self._schedule, self._work, self._shared, self._workspaces = schedule, work, shared, workspaces
        self._scratch_bytes = (scratch_bytes // _LINE + 1) * _LINE

    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], Callable[[], Sequence[float]]]:
        schedule, count = self._schedule, threads.count
        outputs = [np.empty(shape, dtype) for shape, dtype, _ in schedule.outputs]
        tensors = [*inputs, *outputs]
        workspace = self._workspaces.borrow(
            (schedule.arena_bytes, self._scratch_bytes, FIRST_INPUT + len(tensors), count)
        )
        words, clock, ticks = workspace.words, [perf_counter()], []
        for slot, tensor in enumerate(tensors, _SLOTS + FIRST_INPUT):
            words[slot] = _address(tensor)
        try:
            for work in self._work:
                if isinstance(work, int):
                    _run_on_host(schedule, schedule.calls[work], [None, workspace.arena, *tensors])
                else:
                    board = TEAM.wake(count - 1) if self._shared and count > 1 else 0
                    lead(workspace.address, work.address, len(work.calls), board)
                    ticks.append(workspace.ticks[: len(work.calls) + 1])
                clock.append(perf_counter())
        finally:
            self._workspaces.idle.append(workspace)
        return outputs, partial(_seconds, len(schedule.calls), self._work, clock, ticks)


def _run_on_host(schedule: Schedule, call: Call, slots: Sequence[Any]) -> None:
    _, (function, inputs), specs = schedule.steps[call.step]
    views = []
    for buffer, spec in zip(call.buffers, specs):
        memory = slots[buffer.slot] if buffer.slot else schedule.folded.get(buffer.index, buffer.array)
        views.append(spec and np.ndarray(spec.shape, spec.dtype, memory, schedule.offsets[buffer.index]))
    try:
        for view, result in zip(views[inputs:], function(*views[:inputs])):
            if result.shape != view.shape:
                raise ValueError(f"it gave the shape {result.shape}, but had announced {view.shape}")
            view[...] = result
    except FAULTS as fault:
        raise blame(call.node.label, fault) from fault


def _seconds(
    calls: int, work: Sequence[Table | int], clock: Sequence[float], ticks: Sequence[array[int]]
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
