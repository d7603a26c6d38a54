"""Recording a function on Symbols, and replaying it with other values."""

import operator
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from cvdnn_layers.base import error
from cvdnn_layers.symbolic import DATA, Symbol, Tape

EAGER_RECORDINGS = 8  # paths through one function that are recorded as soon as they are met

Result = TypeVar("Result")
Inputs = Sequence[tuple[object, ...]]


class Fallback(NamedTuple):
    """A recording failed, so that work is done anew for each size. It is still right, but slow."""

    where: str
    fault: BaseException
    native: bool  # whether a kernel waits for it


fallback_observers: list[Callable[[Fallback], None]] = []  # the tests turn some into errors


def fell_back(where: str, fault: BaseException, native: bool = True) -> None:
    while fault.__cause__:
        fault = fault.__cause__
    for observer in fallback_observers:
        observer(Fallback(where, fault, native))


class _Recordings(Generic[Result]):
    """Those for inputs that differ from `example` only at the `free` places."""

    def __init__(self, example: tuple[object, ...], free: set[int]) -> None:
        self.example = example
        self.free = free
        self.misses = 0  # the inputs that no path has served
        self.fixed = operator.itemgetter(slice(0), *[i for i in range(len(example)) if i not in free])
        self.expected = self.fixed(example)
        self.paths: list[Callable[[Sequence[object]], Result | None]] = []

    def is_worth_recording(self) -> bool:
        """After the first few misses, only the 16th, the 32nd and so on.

        Recording then costs little if no path is ever met twice, and yet a decoder whose first lengths each take
        their own path is served from its later ones on.
        """
        return bool(self.free) and (self.misses <= EAGER_RECORDINGS or self.misses.bit_count() == 1)

    def record(self, function: Callable[[Inputs], Result | None], rows: Inputs) -> None:
        inputs = list(sum(rows, ()))
        tape = Tape(inputs)
        first: dict[int, Symbol] = {}
        for i in sorted(self.free):
            inputs[i] = symbol = tape.inputs[i]
            if type(symbol.value) is int and first.setdefault(symbol.value, symbol) == symbol:
                inputs[i] = first[symbol.value]  # equal sizes mostly stay so, and then share their lines
        cells = iter(inputs)
        self.paths = [tape.record(function, [tuple(islice(cells, len(row))) for row in rows]), *self.paths]

    def replay(self, inputs: Sequence[object]) -> Result | None:
        for path in self.paths:
            try:
                result = path(inputs)
            except (error, ArithmeticError, LookupError, ValueError):
                continue  # a refusal, which the function itself words best; or a list of another length
            if result is not None:
                self.paths = [path, *[other for other in self.paths if other is not path]]
                return result
        return None


class Replayer(Generic[Result]):
    """One pure function of some rows of values. Those that have ever changed become Symbols."""

    def __init__(self) -> None:
        self._recordings = _Recordings[Result]((), set())
        self._latest: tuple[Inputs, Result] | None = None

    def replay(self, rows: Inputs) -> Result | None:
        """None unless a recording serves these rows."""
        if self._latest and rows == self._latest[0]:
            return self._latest[1]
        inputs = sum(rows, ())
        known = self._recordings
        if len(inputs) != len(known.example) or known.fixed(inputs) != known.expected:
            return None
        if (result := known.replay(inputs)) is not None:
            self._latest = rows, result
        return result

    def run(self, function: Callable[[Inputs], Result | None], rows: Inputs) -> Result | None:
        """The function itself. It is then recorded for later rows, unless it refuses these or gives None."""
        if (result := function(rows)) is None:
            return None
        self._latest = rows, result
        inputs = sum(rows, ())
        known = self._recordings
        if len(inputs) != len(known.example):
            known = self._recordings = _Recordings(inputs, set())
        elif known.fixed(inputs) != known.expected:
            changed = {i for i, (new, old) in enumerate(zip(inputs, known.example)) if new != old}
            alike = all(type(inputs[i]) in DATA and type(inputs[i]) is type(known.example[i]) for i in changed)
            known = self._recordings = _Recordings(inputs, known.free | changed if alike else set())
        known.misses += 1
        try:
            if known.is_worth_recording():
                known.record(function, rows)
                if known.paths[0](inputs) is None:
                    raise AssertionError("a recording fails its own conditions")
        except Exception as fault:
            known.misses += EAGER_RECORDINGS // 2  # what could not be recorded now will hardly be next time
            fell_back("a whole segment", fault)
        return result
