"""The loop that runs a table of steps, alone or with helper threads. cpu/team.py owns the threads.

A step is a kernel `(arguments, operand addresses, task, scratch)` and a range of tasks. Each thread
starts on its own share of the range, which keeps its data in its own cache from layer to layer, and
then takes what the others have left. The leader can always finish alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from cvdnn_layers.kernels.ir import (
    INT,
    Pointer,
    Value,
    Variable,
    call,
    emit,
    intrinsic,
    ints,
    loop,
    raw,
    read,
    repeat,
    select,
    stack,
    when,
    write,
)
from cvdnn_layers.kernels.target import X86

MOST_STEPS, MOST_OPERANDS = 256, 40
SPINS_BEFORE_SLEEP = 120_000  # a few milliseconds: enough to outlast a plan, for a sleeping core is slow to return
# The board, where a leader posts its job: indices of its words. Those that threads fight over have a cache line each.
YIELD, STOP, POSTED, GENERATION, BUSY, BOARD_WORDS = 0, 1, 8, 9, 16, 24


class Row(NamedTuple):
    """A step in the table. A slot and a byte offset for each operand follow it."""

    kernel: Any
    arguments: Any
    first: Any
    stop: Any
    shared: Any  # whether it is worth more than one thread
    operands: Any


class Workspace(NamedTuple):
    """What one call owns. The slots' addresses follow it."""

    threads: Any
    scratch: Any
    scratch_bytes: Any  # per thread. Its first word is -1 at the start of each step.
    counters: Any  # MOST_STEPS words for finished tasks, and as many for each thread's claimed ones
    ticks: Any  # the cycle counter at the start of each step, and at the end


class _Job(NamedTuple):
    workspace: Any
    table: Any
    steps: Any
    threads: Any


def _peek(word: Pointer) -> Any:
    return Value(emit().load_atomic(word.raw, "seq_cst", 8))


def _update(operation: str, word: Pointer, value: Any) -> Any:
    return Value(emit().atomic_rmw(operation, word.raw, raw(value), "seq_cst"))


def _relax(board: Pointer, spins: Variable) -> None:
    spins.set(spins + 1)
    if X86:
        intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    with when(spins % 256 == 0):  # the thread that we wait for may need our core
        call(board[YIELD])


def _wait(board: Pointer, waiting: Callable[[], Any]) -> None:
    spins = Variable(0)
    with repeat(waiting):
        _relax(board, spins)


def _work(job: _Job, board: Pointer, me: Any) -> None:
    space = read(Workspace, job.workspace)
    slots, counters = ints(job.workspace) + len(space), ints(space.counters)
    scratch, operands, cursor = space.scratch + me * space.scratch_bytes, stack(MOST_OPERANDS), Variable(job.table)
    for step in loop(job.steps):
        row, places = read(Row, cursor), ints(cursor) + len(Row._fields)
        cursor.set((places + 2 * row.operands).address)
        for i in loop(row.operands):
            operands[i] = slots[places[2 * i]] + places[2 * i + 1]
        ints(scratch)[0] = -1
        tasks, together = row.stop - row.first, (job.threads > 1) & (row.shared != 0)
        if isinstance(me, int):
            ints(space.ticks)[step] = intrinsic("llvm.readcyclecounter", INT)
            for task in loop(row.first, select(together, 0, row.stop)):
                call(row.kernel, row.arguments, operands.address, task, scratch)
        finished = Variable(select(together, 0, tasks) if isinstance(me, int) else 0)
        for turn in loop(select(together, job.threads, 0)):
            owner = (turn + me) % job.threads
            first, stop = (row.first + tasks * (owner + i) // job.threads for i in (0, 1))
            claimed, task = counters + ((owner + 1) * MOST_STEPS + step), Variable(0)

            def claim(task: Variable = task, claimed: Pointer = claimed, first: Any = first, stop: Any = stop) -> Any:
                task.set(first + _update("add", claimed, 1))
                return task < stop

            with when(first + _peek(claimed) < stop), repeat(claim):
                call(row.kernel, row.arguments, operands.address, task, scratch)
                finished.set(finished + 1)
        with when(job.threads > 1):
            with when(finished > 0):
                _update("add", counters + step, finished)
            _wait(board, lambda step=step, tasks=tasks: _peek(counters + step) < tasks)  # type: ignore[misc]


def lead(workspace: Value, table: Value, steps: Value, board_address: Value) -> None:
    """Run the table. Helpers may join if there is a board and no other leader has it."""
    space, board, job = read(Workspace, workspace), ints(board_address), write(_Job(workspace, table, steps, 0))
    threads = Variable(1)
    with when(board_address != 0):
        ints(job)[3] = space.threads
        for thread in loop(space.threads + 1):
            for step in loop(steps):
                ints(space.counters)[thread * MOST_STEPS + step] = 0
        outcome = emit().cmpxchg((board + POSTED).raw, INT(0), job.raw, "seq_cst")
        with when(Value(emit().extract_value(outcome, 1))):
            _update("add", board + GENERATION, 1)
            threads.set(space.threads)
    _work(_Job(workspace, table, steps, threads), board, 0)
    ints(space.ticks)[steps] = intrinsic("llvm.readcyclecounter", INT)
    with when(threads > 1):
        # Close the job, let its helpers leave, and only then free the board.
        _update("xchg", board + POSTED, -1)
        _wait(board, lambda: _peek(board + BUSY) != 0)
        _update("xchg", board + POSTED, 0)


def serve(board_address: Value, me: Value, *_: Value) -> None:
    """Help with posted jobs, and return once there has been none for a while."""
    board, seen, idle = ints(board_address), Variable(-1), Variable(0)
    with repeat(lambda: (idle < SPINS_BEFORE_SLEEP) & (_peek(board + STOP) == 0)):
        _relax(board, idle)
        generation = _peek(board + GENERATION)
        with when(generation != seen):
            seen.set(generation)
            _update("add", board + BUSY, 1)
            posted = _peek(board + POSTED)
            with when(posted > 0):
                job = read(_Job, posted)
                with when(me < job.threads):
                    _work(job, board, me)
                    idle.set(0)
            _update("sub", board + BUSY, 1)
