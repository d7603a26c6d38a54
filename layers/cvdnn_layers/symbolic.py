"""Numbers that note what is done with them, so that planning can be replayed for other sizes.

Arithmetic on a Symbol is noted as a step, and a comparison as a condition that a replay must meet too. Any other
use raises, and that code is then run on real numbers each time. Only asking for a size's type, or keeping one in a
closure, escapes notice.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar

import numpy as np

ALL = CONDITION = 0  # to read, this register is the list of them all; to write, it marks a step that must give True
DATA = int, float, str, bytes, array, np.ndarray  # what a Symbol can stand for
_TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)
Function = TypeVar("Function", bound=Callable[..., Any])


class Unrecordable(Exception):
    """A Symbol's value was needed."""


def _arithmetic(operation: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    def method(self: Symbol, other: Any) -> Any:
        return self if type(other) is int and other == neutral else self.tape.apply(operation, self, _number(other))

    def reflected(self: Symbol, other: Any) -> Any:
        return self.tape.apply(operation, _number(other), self)

    return method, method if operation in (operator.add, operator.mul) else reflected


def _comparison(operation: Callable[[Any, Any], Any], opposite: Callable[[Any, Any], Any]) -> Any:
    def method(self: Symbol, other: Any) -> bool:
        if type(holds := operation(self.value, _value(other))) is not bool:  # it is an array, or NumPy's own
            raise Unrecordable
        if other is not self:
            self.tape.require(operation if holds else opposite, self, other)
        return holds

    return method


def _number(x: Any) -> Any:
    if not isinstance(_value(x), int | float):
        raise Unrecordable
    return x


class Symbol:
    """A value that differs from call to call. `value` is the one that it has now."""

    __slots__ = ("register", "tape", "value")

    def __init__(self, tape: Tape, register: int, value: Any) -> None:
        self.tape, self.register, self.value = tape, register, value

    __add__, __radd__ = _arithmetic(operator.add, 0)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0)
    __mul__, __rmul__ = _arithmetic(operator.mul, 1)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __eq__, __ne__ = _comparison(operator.eq, operator.ne), _comparison(operator.ne, operator.eq)
    __lt__, __ge__ = _comparison(operator.lt, operator.ge), _comparison(operator.ge, operator.lt)
    __gt__, __le__ = _comparison(operator.gt, operator.le), _comparison(operator.le, operator.gt)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return _number(self) != 0

    def __index__(self) -> NoReturn:
        raise Unrecordable

    __hash__ = __index__  # or a cache would keep it


class Tape:
    """Steps are (function, two registers to read, one to write). The inputs are the registers from 1 on."""

    def __init__(self, inputs: int) -> None:
        self.registers: list[Any] = [None] * (1 + inputs)
        self.steps: list[tuple[Any, int, int, int]] = []
        self._picked: dict[int, Sequence[int]] = {}  # the registers that each tuple is made of
        self._known: dict[Any, Any] = {}
        self._wholes: dict[Any, Symbol] = {}
        self._parts: dict[int, list[Symbol]] = {}

    def record(self, function: Callable[..., Any], *arguments: Any) -> int:
        """The register of the function's result."""
        before = _TAPE.set(self)
        try:
            return self.register(self.packed(function(*arguments)))
        finally:
            _TAPE.reset(before)
            self._known, self._wholes, self._parts = {}, {}, {}  # their Symbols refer back to the tape

    def register(self, x: Any) -> int:
        if type(x) is Symbol:
            return x.register
        if (key := (type(x), x) if type(x) is int else id(x)) not in self._known:
            self._known[key] = len(self.registers)
            self.registers.append(x)
        return self._known[key]

    def step(self, function: Any, a: int, b: int, value: Any) -> Symbol:
        if (key := (function, a, b)) not in self._known:
            self._known[key] = Symbol(self, len(self.registers), value)
            self.steps.append((function, a, b, len(self.registers)))
            self.registers.append(None)
        return self._known[key]

    def apply(self, function: Any, a: Any, b: Any) -> Symbol:
        return self.step(function, self.register(a), self.register(b), function(_value(a), _value(b)))

    def require(self, condition: Any, a: Any, b: Any) -> None:
        if (key := (condition, self.register(a), self.register(b), CONDITION)) not in self._known:
            self._known[key] = None
            self.steps.append(key)

    def packed(self, x: Any) -> Any:
        """Nested tuples, lists and arrays as one Symbol, if they hold any."""
        if _holds_objects(x) and type(numbers := self.packed(x.ravel().tolist())) is Symbol:
            return self.apply(_integers, numbers, x.shape)
        if not isinstance(x, tuple | list):
            return x
        if Symbol not in map(type, items := list(map(self.packed, x))):
            return items if type(x) is list else x  # the caller may yet change its list
        if (key := (type(x), *map(self.register, items))) not in self._wholes:
            self._wholes[key] = self._joined(type(x), items)
        return self._wholes[key]

    def _joined(self, kind: type, items: Sequence[Any]) -> Symbol:
        if len(items) == 1:  # itemgetter makes no tuple of one
            whole = self.apply(_single, items[0], None)
        else:
            pick = operator.itemgetter(*(registers := list(map(self.register, items))))
            whole = self.step(operator.call, self.register(pick), ALL, tuple(map(_value, items)))
            self._picked[whole.register] = registers
        if kind is list:
            return self.apply(operator.call, list, whole)
        return whole if kind is tuple else self.apply(tuple.__new__, kind, whole)

    def unpacked(self, x: Symbol) -> Any:
        """A result with a Symbol for each piece of data in it. A replay must meet the rest unchanged."""
        if isinstance(x.value, tuple | list):
            if x.register not in self._parts:
                first = len(self.registers)
                self.registers += [None] * len(x.value)
                self.steps.append((partial(_fill, first, len(self.registers)), ALL, x.register, CONDITION))
                self._parts[x.register] = [Symbol(self, at, item) for at, item in enumerate(x.value, first)]
            items = list(map(self.unpacked, self._parts[x.register]))
            self._wholes[type(x.value), *[self.register(self.packed(item)) for item in items]] = x
            return getattr(x.value, "_make", type(x.value))(items)
        if type(x.value) in DATA:
            return x
        self.require(operator.eq, x, x.value)
        return x.value

    def needed(self, result: int) -> list[tuple[Any, int, int, int]]:
        """The conditions, and the steps that they or the result depend on."""
        wanted, steps = {CONDITION, result}, []
        for step in reversed(self.steps):
            _, a, b, target = step
            if target in wanted:
                steps.append(step)
                wanted.update((a, b), self._picked.get(target, ()))
        return steps[::-1]


def _value(x: Any) -> Any:
    return x.value if type(x) is Symbol else x


def _holds_objects(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype.hasobject


def _integers(numbers: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    return np.array(numbers, np.int64).reshape(shape)


def _fill(first: int, stop: int, registers: list[Any], values: Sequence[Any]) -> bool:
    registers[first:stop] = values
    return len(values) == stop - first


def _single(x: Any, _: None) -> tuple[Any]:
    return (x,)


def _spread(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return function(*arguments)


def is_recording() -> bool:
    return _TAPE.get() is not None


def is_symbolic(x: Any) -> bool:
    """Whether it is a Symbol, or holds one."""
    return (tape := _TAPE.get()) is not None and type(tape.packed(x)) is Symbol


def opaque(function: Function) -> Function:
    """Have a replay call the function, where it branches too much to be recorded, or needs real values."""

    @wraps(function, updated=())
    def call(*arguments: Any) -> Any:
        if not (tape := _TAPE.get()) or not is_symbolic(arguments):
            return function(*arguments)
        if len(arguments) == 2:
            return tape.unpacked(tape.apply(function, *map(tape.packed, arguments)))
        return tape.unpacked(tape.apply(_spread, function, tape.packed(arguments)))

    return call  # type: ignore[return-value]


def array_of(numbers: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    return np.array(numbers, object if Symbol in map(type, numbers) else dtype)
