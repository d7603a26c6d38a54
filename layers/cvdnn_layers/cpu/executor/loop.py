"""The native loop that runs a table of steps, alone or with helper threads. pool.py owns the threads.

A step is a kernel and a range of tasks. Each thread starts on its own share of the range, which keeps its data in
its own cache from layer to layer, and then takes what the others have left. The caller can always finish alone.
Threads meet after each step that they share. The small steps between those are the caller's, and cost no meeting.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from cvdnn_layers.cpu.launch import Scratch
from cvdnn_layers.cpu.status import Breach, breach_in
from cvdnn_layers.jit import ir
from cvdnn_layers.jit.ir import Int, Pointer, Value, Variable, emit, ints, loop, raw, repeat, stack, when
from cvdnn_layers.jit.records import Kernel, Rows, Table, address_of, call, read, size_of, stored
from cvdnn_layers.jit.target import TARGET

MAX_STEPS = 256  # of one table
MAX_OPERANDS = 40  # of one step


class Mailbox(IntEnum):
    """The words through which a caller posts its table. Those that threads fight over have a cache line each."""

    YIELD = 0  # the address of the system's function
    PATIENCE = 1  # the spins after which an idle helper sleeps
    POSTED = 8
    GENERATION = 9
    BUSY = 16
    WORDS = 24


class Place(NamedTuple):
    slot: int
    offset: int  # bytes


class TableRow(NamedTuple):
    kernel: Kernel
    arguments: int
    first: int
    stop: int
    shared: int  # whether it is worth more than one thread
    operands: int
    places: Rows[Place]


class WorkspaceArgs(NamedTuple):
    """What one call owns."""

    threads: int
    scratch: Table
    scratch_bytes: int  # for each thread
    counters: Table  # MAX_STEPS words for finished tasks, and as many for each thread's claimed ones
    ticks: int  # the address of the cycle counter at the start of each step, and at the end
    slots: int  # the address of the slots' addresses
    status: int  # the address of 1 + the step that refused a value, or of 0, and then of its Breach


class _Dispatch(NamedTuple):
    workspace: Int
    table: Int
    steps: Int
    threads: Int


def _peek(word: Pointer) -> Value:
    return Value(emit().load_atomic(word.raw, "seq_cst", 8))


def _update(operation: str, word: Pointer, value: Int) -> Value:
    return Value(emit().atomic_rmw(operation, word.raw, raw(value), "seq_cst"))


def _relax(mailbox: Pointer, spins: Variable) -> None:
    spins.set(spins + 1)
    if TARGET.is_x86:
        ir.intrinsic("llvm.x86.sse2.pause", ir.VOID)
    elif TARGET.is_arm:  # its own `yield` takes no time on most cores
        ir.intrinsic("llvm.aarch64.isb", ir.VOID, ir.INT32(15))
    with when(spins % 256 == 0):  # the thread that we wait for may need our core
        call((mailbox + Mailbox.YIELD).address)


def _wait(mailbox: Pointer, word: Pointer, waiting: Callable[[Value, Int], Value], value: Int) -> None:
    spins = Variable(0)
    with repeat(lambda: waiting(_peek(word), value)):
        _relax(mailbox, spins)


def _claimed(counter: Pointer, first: Value, stop: Value, run: Callable[[Value], None]) -> None:
    """Run tasks of one thread's share, until none is left."""
    task = Variable(0)

    def claim() -> Value:
        task.set(first + _update("add", counter, 1))
        return task < stop

    with when(first + _peek(counter) < stop), repeat(claim):
        run(task.get())


def _replace_zero(word: Pointer, value: Value) -> Value:
    """Tells whether the word was 0."""
    outcome = emit().cmpxchg(word.raw, ir.INT(0), value.raw, "seq_cst")
    return Value(emit().extract_value(outcome, 1))


def _task_runner(row: TableRow, step: Value, space: WorkspaceArgs, me: Int) -> Callable[[Value], None]:
    """Once a value has been refused, all tasks are skipped. The threads still meet, so none waits in vain."""
    operands = stack(MAX_OPERANDS)
    for i in loop(row.operands):
        operands[i] = ints(space.slots)[row.places[i].slot] + row.places[i].offset
    scratch = Scratch(ints(space.scratch).address + me * space.scratch_bytes)
    scratch.forget()
    status = ints(space.status)
    breach = breach_in(scratch)
    breach[0] = 0

    def run(task: Value) -> None:
        with when(_peek(status) == 0, likely=True):
            call(row.kernel, row.arguments, operands, task, scratch.address)
            with when(breach[0] != 0, likely=False), when(_replace_zero(status, step + 1)):
                for i in range(size_of(Breach)):
                    status[1 + i] = breach[i]

    return run


def _share(row: TableRow, step: Value, threads: Int, space: WorkspaceArgs, mailbox: Pointer, me: Int) -> None:
    run = _task_runner(row, step, space, me)
    counters = ints(space.counters) + step
    tasks = row.stop - row.first
    finished = Variable(0)

    def run_and_count(task: Value) -> None:
        run(task)
        finished.set(finished + 1)

    for turn in loop(threads):
        owner = (turn + me) % threads
        first, stop = (row.first + tasks * (owner + i) // threads for i in (0, 1))
        _claimed(counters + (owner + 1) * MAX_STEPS, first, stop, run_and_count)
    with when(finished > 0):
        _update("add", counters, finished)
    _wait(mailbox, counters, Value.__lt__, tasks)


def _ticks() -> Value:
    return ir.intrinsic("llvm.readcyclecounter", ir.INT)


def _run_steps(dispatch: _Dispatch, mailbox: Pointer, me: Int) -> None:
    """The caller's `me` is the constant 0."""
    is_caller = isinstance(me, int)
    space = read(WorkspaceArgs, dispatch.workspace)
    cursor = Variable(dispatch.table)
    next_shared = Variable(0)  # the step after the latest shared one
    for step in loop(dispatch.steps):
        row = read(TableRow, cursor.get())
        cursor.set((ints(cursor) + size_of(TableRow) + size_of(Place) * row.operands).address)
        if is_caller:
            ints(space.ticks)[step] = _ticks()
        for together in ir.either((dispatch.threads > 1) & (row.shared != 0)):
            if together:
                with when(next_shared != step):  # the caller tells that the step before, its own, is finished
                    previous = ints(space.counters) + (step - 1)
                    if is_caller:
                        _update("xchg", previous, 1)
                    else:
                        _wait(mailbox, previous, Value.__lt__, 1)
                _share(row, step, dispatch.threads, space, mailbox, me)
                next_shared.set(step + 1)
            elif is_caller:
                run = _task_runner(row, step, space, me)
                for task in loop(row.first, row.stop):
                    run(task)


def run_table(space: WorkspaceArgs, table: Value, steps: Value, mailbox_address: Value) -> None:
    """Helpers may join if there is a mailbox, and no other caller has it."""
    mailbox = ints(mailbox_address)
    threads = Variable(1)
    ints(space.status)[0] = 0
    posted = stored(_Dispatch(address_of(space), table, steps, space.threads))
    with when(mailbox_address != 0):
        for thread in loop(space.threads + 1):
            for step in loop(steps):
                ints(space.counters)[thread * MAX_STEPS + step] = 0
        with when(_replace_zero(mailbox + Mailbox.POSTED, address_of(posted))):
            _update("add", mailbox + Mailbox.GENERATION, 1)
            threads.set(space.threads)
    _run_steps(posted._replace(threads=threads.get()), mailbox, 0)
    ints(space.ticks)[steps] = _ticks()
    with when(threads > 1):
        # Withdraw the table, let its helpers leave, and only then free the mailbox.
        _update("xchg", mailbox + Mailbox.POSTED, -1)
        _wait(mailbox, mailbox + Mailbox.BUSY, Value.__gt__, 0)
        _update("xchg", mailbox + Mailbox.POSTED, 0)


def worker_loop(mailbox_address: Value, me: Value) -> None:
    """Help with posted tables, and return once there has been none for a while."""
    mailbox = ints(mailbox_address)
    seen = Variable(-1)
    idle = Variable(0)
    with repeat(lambda: idle < _peek(mailbox + Mailbox.PATIENCE)):
        _relax(mailbox, idle)
        generation = _peek(mailbox + Mailbox.GENERATION)
        with when(generation != seen):
            seen.set(generation)
            _update("add", mailbox + Mailbox.BUSY, 1)
            posted = _peek(mailbox + Mailbox.POSTED)
            with when(posted > 0):
                dispatch = read(_Dispatch, posted)
                with when(me < dispatch.threads):
                    _run_steps(dispatch, mailbox, me)
                    idle.set(0)
            _update("sub", mailbox + Mailbox.BUSY, 1)
