"""Writing to the terminal: results to stdout, the rest to stderr, and a model's text only ever as text."""

import dataclasses
import errno
import json
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import numpy as np

from cvdnn_layers import compiling
from cvdnn_onnx.cli.tables import Table, laid_out

JSON_VERSION = 1
STYLES = {"bold": 1, "dim": 2, "error": 31, "good": 32, "warning": 33, "note": 36}
UNLIMITED = 1 << 16  # columns
Styled = tuple[str, str]  # a text and its style. One in the style "command" is never wrapped, so that it can be copied.
Line = str | Styled | Table


def escaped(text: str) -> str:
    """Control characters are spelled out, so that a name cannot steer the terminal or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def width() -> int:
    """The terminal's, or what COLUMNS says. A pipe or a file gets whole lines, for grep."""
    if os.environ.get("COLUMNS") or sys.stdout and sys.stdout.isatty():
        return shutil.get_terminal_size().columns
    return UNLIMITED


def say(lines: Iterable[Line]) -> None:
    columns = width()
    _write(sys.stdout, [fitted for line in lines for fitted in _fitted(line, columns)])


def tell(kind: str, *messages: str) -> None:
    """`kind` is "note", "warning" or "error". Each message is one line, whatever names it quotes."""
    _write(sys.stderr, [(f"{kind}: {message}", kind) for message in messages])


def _fitted(line: Line, columns: int) -> list[Styled]:
    if isinstance(line, Table):
        safe = line._replace(rows=[[escaped(cell) for cell in row] for row in line.rows])
        header, *rows = laid_out(safe, columns)
        return [(header, "bold"), *[(row, "") for row in rows]]
    text, style = (line, "") if isinstance(line, str) else line
    text = escaped(text)
    if len(text) <= columns or style == "command":
        return [(text, style)]
    label = re.match(r" +\S{1,7}  +", text)  # as in "  cause   ...", which goes on below its own start
    indent = " " * (label.end() if label else len(text) - len(text.lstrip()) + 2)
    glued = re.sub(r"(?<= )([0-9,]*[0-9]) ", "\\1\0", text)  # "10 Div" stays on one line; escaped text holds no NUL
    parts = textwrap.wrap(glued, columns, subsequent_indent=indent, break_on_hyphens=False)
    return [(part.replace("\0", " "), style) for part in parts]


def _write(stream: TextIO | None, lines: Iterable[Styled]) -> None:
    if stream is None:  # the shell closed it
        return
    coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    texts = [
        f"\x1b[{STYLES[style]}m{escaped(text)}\x1b[0m" if coloured and style in STYLES else escaped(text)
        for text, style in lines
    ]
    try:
        stream.write("".join(f"{text}\n" for text in texts))
        stream.flush()
    except OSError as fault:  # the reader has seen enough; the exit status still tells the verdict
        if fault.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows's word for it
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_json(report: object) -> None:
    text = json.dumps({"version": JSON_VERSION} | _plain(report), indent=2, allow_nan=False)
    _write(sys.stdout, [(line, "") for line in text.split("\n")])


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
