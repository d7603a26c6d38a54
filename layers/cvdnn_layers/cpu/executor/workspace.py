"""The memory that a call borrows, and when it is given back to the system."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from array import array
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cvdnn_layers.cpu.executor.loop import MAX_STEPS, WorkspaceArgs
from cvdnn_layers.cpu.launch import aligned
from cvdnn_layers.cpu.status import Breach
from cvdnn_layers.jit.loader import word
from cvdnn_layers.jit.records import address, flatten, size_of
from cvdnn_layers.lowering import ARENA

LARGE_BYTES = 32 << 20  # a smaller workspace is kept as long as its Net
# A large one goes after so many passes that needed under a quarter of it, or after so long without a pass.
MAX_SMALL_PASSES = 3
MAX_IDLE_SECONDS = 5.0


def make_room(nbytes: int) -> None:
    """glibc maps a large block anew, however much it holds free from smaller ones. Have it give that back first."""
    if nbytes >= LARGE_BYTES and sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


class Needs(NamedTuple):
    arena_bytes: int
    scratch_bytes: int  # for each thread
    slots: int
    threads: int

    @property
    def nbytes(self) -> int:
        return self.arena_bytes + self.scratch_bytes * self.threads

    def covers(self, other: Needs) -> bool:
        has_room = self.arena_bytes >= other.arena_bytes and self.scratch_bytes >= other.scratch_bytes
        return has_room and self.slots >= other.slots and self.threads == other.threads

    def grown_to(self, other: Needs) -> Needs:
        """With room to spare, lest every slightly larger input pay for a whole arena's page faults."""
        arena_bytes = self.arena_bytes
        if arena_bytes < other.arena_bytes:
            arena_bytes = max(other.arena_bytes, arena_bytes * 3 // 2)
        return Needs(
            arena_bytes, max(self.scratch_bytes, other.scratch_bytes), max(self.slots, other.slots), other.threads
        )


class Workspace:
    """The memory that one call borrows. Its pages are touched only as they are used."""

    def __init__(self, needs: Needs) -> None:
        self.needed_in = 0  # the latest pass that used a good part of it
        self.holds = needs
        self.served = needs  # the latest that it was found to be enough for
        self.arena = aligned(needs.arena_bytes)
        self.ticks = array("q", [0] * (MAX_STEPS + 1))
        self.slots = array("q", [0] * needs.slots)
        self.status = array("q", [0] * (1 + size_of(Breach)))
        self.slots[ARENA] = address(self.arena)
        arguments = WorkspaceArgs(
            threads=needs.threads,
            scratch=aligned(needs.scratch_bytes * needs.threads),
            scratch_bytes=needs.scratch_bytes,
            counters=np.empty((needs.threads + 1) * MAX_STEPS, np.int64),
            ticks=self.ticks.buffer_info()[0],
            slots=self.slots.buffer_info()[0],
            status=self.status.buffer_info()[0],
        )
        words, _, self._tables = flatten(arguments)
        self._words = array("q", words)
        self.address = word(self._words.buffer_info()[0])


class Workspaces:
    """A Net's idle workspaces: as many as calls ran at once, each as large as the largest recent plan that it ran."""

    def __init__(self) -> None:
        self.idle: list[Workspace] = []
        self._passes = 0
        self._any_large = False
        self._timer: threading.Timer | None = None

    def borrow(self, needs: Needs) -> Workspace:
        try:
            workspace = self.idle.pop()
        except IndexError:
            return self._new(needs)
        if workspace.served is needs or workspace.holds.covers(needs):
            workspace.served = needs
            if self._any_large and 4 * needs.nbytes >= workspace.holds.nbytes:
                workspace.needed_in = self._passes
            return workspace
        grown = workspace.holds.grown_to(needs)
        del workspace
        return self._new(grown)

    def _new(self, needs: Needs) -> Workspace:
        make_room(needs.nbytes)
        workspace = Workspace(needs)
        workspace.needed_in = self._passes
        self._any_large |= needs.nbytes > LARGE_BYTES
        return workspace

    def end_pass(self) -> None:
        self._passes += 1
        if self._any_large:
            if self._timer:
                self._timer.cancel()
            if self.release(self._passes - MAX_SMALL_PASSES):
                self._timer = timer = threading.Timer(MAX_IDLE_SECONDS, _expire, [weakref.ref(self), self._passes])
                timer.daemon = True
                with suppress(RuntimeError):  # there is no thread to be had
                    timer.start()

    def release(self, before: int) -> bool:
        """Drop the large ones that no pass has needed since that one. Tells whether any is left."""
        for workspace in list(self.idle):
            if workspace.holds.nbytes > LARGE_BYTES and workspace.needed_in < before:
                with suppress(ValueError):  # another thread has just borrowed it
                    self.idle.remove(workspace)
        return any(workspace.holds.nbytes > LARGE_BYTES for workspace in list(self.idle))


def _expire(reference: weakref.ref[Workspaces], passes: int) -> None:
    if workspaces := reference():
        workspaces.release(passes)
