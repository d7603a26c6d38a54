"""Recording a function on Symbols, and replaying it with other values."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from cvdnn_layers.symbolic import ALL, DATA, Symbol, Tape

MOST_RECORDINGS = 8  # paths through one function


class _Recording:
    def __init__(self, function: Any, rows: Sequence[tuple[Any, ...]], inputs: Sequence[Any], free: set[int]) -> None:
        tape = Tape(len(inputs))
        symbols, first = list(inputs), dict[int, Symbol]()
        for i in sorted(free):
            symbols[i] = symbol = Symbol(tape, 1 + i, inputs[i])
            if type(symbol.value) is int and first.setdefault(symbol.value, symbol) == symbol:
                symbols[i] = first[symbol.value]  # equal sizes mostly stay so, and then share their steps
        cells = iter(symbols)
        self._result = tape.record(function, [tuple(islice(cells, len(row))) for row in rows])
        # In columns, since a replay is bound by the memory that it touches.
        functions, *columns = list(zip(*tape.needed(self._result))) or [()] * 4
        self._steps = functions, *[array("I", column) for column in columns]
        self._constants = tape.registers[1 + len(inputs) :]

    def replay(self, inputs: Sequence[Any]) -> Any:
        """None if the function would take another path."""
        registers = [None, *inputs, *self._constants]
        registers[ALL] = registers
        try:
            for function, a, b, target in zip(*self._steps):
                if target:
                    registers[target] = function(registers[a], registers[b])
                elif not function(registers[a], registers[b]):
                    return None
            return registers[self._result]
        except Exception:  # the function will meet it too, and knows what to say
            return None
        finally:
            registers[ALL] = None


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
            if (result := recording.replay(inputs)) is not None:
                self._recordings.insert(0, self._recordings.pop(index))
                return result
        if self._tries:
            with suppress(Exception):
                self._recordings.insert(0, _Recording(function, rows, inputs, self._free))
                self._tries -= 1
                if (result := self._recordings[0].replay(inputs)) is not None:
                    return result
        result = function(rows)  # a refusal leaves here, and costs no try
        self._tries //= 2  # what could not be recorded now will hardly be next time
        return result

    def _start(self, inputs: tuple[Any, ...], free: set[int]) -> None:
        self._example, self._free, self._recordings = inputs, free, list[_Recording]()
        fixed: list[Any] = [i for i in range(len(inputs)) if i not in free]
        self._fixed = operator.itemgetter(slice(0), *fixed)
        self._expected, self._tries = self._fixed(inputs), MOST_RECORDINGS if free else 0
