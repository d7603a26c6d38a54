"""Compiling on other cores. llvmlite lets one thread into LLVM at a time, so that takes other processes.

A worker imports only LLVM, and lives for one batch. Whatever it fails to deliver is left to the caller.
"""

import _thread
import marshal
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from cvdnn_layers.jit.cpus import TARGETS, Target

_SCRIPT = "import sys; sys.path[:] = sys.argv[2:]; from cvdnn_layers.jit import workers; workers.serve(sys.argv[1])"


class Job(NamedTuple):
    name: str
    text: str  # LLVM IR
    scalar: bool


def can_start() -> bool:
    """In a frozen or an embedding program, `sys.executable` would start that program again."""
    return not hasattr(sys, "frozen") and os.path.basename(sys.executable or "").lower().startswith("python")


def object_codes(jobs: Iterable[Job], target: Target, count: int) -> dict[str, bytes]:
    """By name. The workers start at once, and take each job as soon as the iterable has made it."""
    waiting = SimpleQueue[Job | None]()
    ended = SimpleQueue[None]()
    codes: dict[str, bytes] = {}
    running = 0
    try:
        with suppress(RuntimeError):  # there is no thread to be had
            while running < count:
                _thread.start_new_thread(_drive, (target, waiting, codes, ended))  # see background.py
                running += 1
        for job in jobs:
            waiting.put(job)
    finally:
        for _ in range(count):
            waiting.put(None)
    while running:
        with suppress(Empty):
            ended.get(timeout=0.1)
            running -= 1
    return codes


def _drive(target: Target, waiting: SimpleQueue[Job | None], codes: dict[str, bytes], ended: SimpleQueue[None]) -> None:
    command = [sys.executable, "-S", "-c", _SCRIPT, target.name, *map(str, sys.path)]
    try:
        with (
            suppress(OSError, EOFError, ValueError),
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the program
            ) as worker,
        ):
            assert worker.stdin and worker.stdout
            for job in iter(waiting.get, None):
                marshal.dump((job.text, job.scalar), worker.stdin)
                worker.stdin.flush()
                codes[job.name] = marshal.load(worker.stdout)
            marshal.dump(None, worker.stdin)  # a forked child may hold the pipe open
    finally:
        ended.put(None)


def serve(target_name: str) -> None:
    from cvdnn_layers.jit import compiler

    while job := marshal.load(sys.stdin.buffer):
        text, scalar = job
        marshal.dump(compiler.object_code(text, TARGETS[target_name], scalar), sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # LLVM would take its time
