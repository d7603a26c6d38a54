"""Writing to the terminal: results to stdout, the rest to stderr, and a model's text only ever as text."""

import dataclasses
import errno
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import numpy as np

from cvdnn_layers import compiling

JSON_VERSION = 1
STYLES = {"bold": 1, "dim": 2, "error": 31, "good": 32, "warning": 33, "note": 36}
Line = str | tuple[str, str]  # a text, or a text and its style


def escaped(text: str) -> str:
    """Control characters are spelled out, so that a name cannot steer the terminal or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(lines: Iterable[Line]) -> None:
    _write(sys.stdout, lines)


def tell(kind: str, *messages: str) -> None:
    """`kind` is "note", "warning" or "error"."""
    _write(sys.stderr, [(f"{kind}: {line}", kind) for message in messages for line in message.split("\n")])


def _write(stream: TextIO | None, lines: Iterable[Line]) -> None:
    if stream is None:  # the shell closed it
        return
    coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    pairs = [(line, "") if isinstance(line, str) else line for line in lines]
    texts = [f"\x1b[{STYLES[s]}m{escaped(text)}\x1b[0m" if s and coloured else escaped(text) for text, s in pairs]
    try:
        stream.write("".join(f"{text}\n" for text in texts))
        stream.flush()
    except OSError as fault:  # the reader has seen enough; the exit status still tells the verdict
        if fault.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows's word for it
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_json(report: object) -> None:
    say(json.dumps({"version": JSON_VERSION} | _plain(report), indent=2, allow_nan=False).split("\n"))


def _plain(value: object) -> Any:
    """What strict JSON can hold: NaN and the infinities become strings."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if isinstance(value, str | int | float | None) else str(value)


@contextmanager
def progress(activity: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """On a terminal, a bar that also names each kernel while it compiles. Gives the call that advances it.

    That goes one step further, or to `(done, total)`. A total of 0 is one that will come that way.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from rich import progress as rich
    from rich.console import Console

    columns = [rich.SpinnerColumn(), rich.TextColumn("{task.description}", markup=False)]
    columns += [rich.BarColumn(), rich.MofNCompleteColumn()] if total is not None else []
    console = Console(file=sys.stderr)
    with rich.Progress(*columns, rich.TimeElapsedColumn(), console=console, transient=True) as display:
        task = display.add_task(activity, total=total or None)

        def announce(kernel: str) -> None:
            display.update(task, description=f"{activity}: compiling {kernel} (only this once)", refresh=True)

        def advance(done: int | None = None, total: int | None = None) -> None:
            display.update(task, advance=1, completed=done, total=total, description=activity, refresh=done == 1)

        with observing(announce):
            yield advance


@contextmanager
def observing(observer: Callable[[str], None]) -> Iterator[None]:
    compiling.observers.append(observer)
    try:
        yield
    finally:
        compiling.observers.remove(observer)
