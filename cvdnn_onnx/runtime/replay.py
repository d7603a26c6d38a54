"""Recording a function on Symbols, and replaying it with other values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from cvdnn_layers.symbolic import DATA, Symbol, Tape

MOST_RECORDINGS = 8  # paths through one function


Recording = Callable[[Sequence[Any]], Any]


def _recorded(function: Callable[[Any], Any], rows: Sequence[tuple[Any, ...]], free: set[int]) -> Recording:
    tape = Tape(inputs := list(sum(rows, ())))
    first: dict[int, Symbol] = {}
    for i in sorted(free):
        inputs[i] = symbol = tape.inputs[i]
        if type(symbol.value) is int and first.setdefault(symbol.value, symbol) == symbol:
            inputs[i] = first[symbol.value]  # equal sizes mostly stay so, and then share their lines
    cells = iter(inputs)
    return tape.record(function, [tuple(islice(cells, len(row))) for row in rows])


def _replayed(recording: Recording, inputs: Sequence[Any]) -> Any:
    try:
        return recording(inputs)
    except Exception:  # another path, or a refusal, which the function itself words best
        return None


class Replayer:
    """One pure function of some rows of values. Those that have ever changed become Symbols."""

    def __init__(self) -> None:
        self._example: tuple[Any, ...] = ()
        self._latest: tuple[Any, Any] = None, None

    def __call__(self, function: Callable[[Any], Any], rows: Sequence[tuple[Any, ...]]) -> Any:
        if rows != self._latest[0]:
            self._latest = rows, self._result(function, rows)
        return self._latest[1]

    def _result(self, function: Callable[[Any], Any], rows: Sequence[tuple[Any, ...]]) -> Any:
        inputs = sum(rows, ())
        if len(inputs) != len(self._example):
            self._start(inputs, set())
        elif self._fixed(inputs) != self._expected:
            changed = {i for i, (new, old) in enumerate(zip(inputs, self._example)) if new != old}
            alike = all(type(inputs[i]) is type(self._example[i]) in DATA for i in changed)
            self._start(inputs, self._free | changed if alike else set())
        for index, recording in enumerate(self._recordings):
            if (result := _replayed(recording, inputs)) is not None:
                self._recordings.insert(0, self._recordings.pop(index))
                return result
        if self._tries:
            with suppress(Exception):
                self._recordings.insert(0, _recorded(function, rows, self._free))
                self._tries -= 1
                if (result := _replayed(self._recordings[0], inputs)) is not None:
                    return result
        result = function(rows)  # a refusal leaves here, and costs no try
        self._tries //= 2  # what could not be recorded now will hardly be next time
        return result

    def _start(self, inputs: tuple[Any, ...], free: set[int]) -> None:
        self._example, self._free, self._recordings = inputs, free, list[Recording]()
        fixed: list[Any] = [i for i in range(len(inputs)) if i not in free]
        self._fixed = operator.itemgetter(slice(0), *fixed)
        self._expected, self._tries = self._fixed(inputs), MOST_RECORDINGS if free else 0
