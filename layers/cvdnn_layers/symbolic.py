"""Numbers that note what is done with them, so that planning can be replayed for other sizes.

Arithmetic on a Symbol is noted as a line of Python, and a comparison as a condition that a replay must meet too. Any
other use raises, and that code is then run on real numbers each time. Only asking for a size's type, or keeping one in
a closure, escapes notice.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn, TypeVar

import numpy as np

DATA: set[type] = {int, float, str, bytes, array, np.ndarray}  # what a Symbol can stand for
_TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)
_NEW = tuple.__new__  # one object, so that equal calls are one line
Function = TypeVar("Function", bound=Callable[..., object])
Item = TypeVar("Item")
Operator = Callable[["Symbol", object], "Symbol"]


class Unrecordable(Exception):
    """A Symbol's value was needed."""


def _arithmetic(
    sign: str, operation: Callable[[float, float], float], neutral: int | None = None
) -> tuple[Operator, Operator]:
    def apply(tape: Tape, a: object, b: object) -> Symbol:
        return tape.assign(f"{{}} {sign} {{}}", (a, b), operation(_number(a), _number(b)))

    def method(self: Symbol, other: object) -> Symbol:
        return self if type(other) is int and other == neutral else apply(self.tape, self, other)

    def reflected(self: Symbol, other: object) -> Symbol:
        return apply(self.tape, other, self)

    commutes = sign in ("+", "*")
    return method, method if commutes else reflected


def _comparison(sign: str, operation: Callable[..., object]) -> Any:
    def method(self: Symbol, other: object) -> bool:
        holds = operation(self.value, _value(other))
        if type(holds) is not bool:  # it is an array, or NumPy's own
            raise Unrecordable
        if other is not self:
            self.tape.require(sign, self, other, holds)
        return holds

    return method


def _value(x: Any) -> Any:
    return x.value if type(x) is Symbol else x


def _number(x: object) -> int | float:
    value = _value(x)
    if not isinstance(value, (int, float)):
        raise Unrecordable
    return value


class Symbol:
    """A value that differs from call to call. `value` is the one that it has now."""

    __slots__ = ("name", "tape", "value")

    def __init__(self, tape: Tape, name: str, value: Any) -> None:
        self.tape = tape
        self.name = name
        self.value = value

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Symbol:
        return 0 - self

    def __abs__(self) -> Symbol:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        _number(self)
        return self != 0

    def __index__(self, *_: object) -> NoReturn:
        raise Unrecordable

    __hash__ = __index__  # or a cache would keep it
    __pow__ = __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __and__ = __or__ = __round__ = __index__
    __divmod__ = __rdivmod__ = __index__


class Tape:
    """A function's lines. They hold only integers and names that are made up here, never text from a model."""

    def __init__(self, inputs: Sequence[object]) -> None:
        self.inputs = [Symbol(self, f"x{i}", value) for i, value in enumerate(inputs)]
        self._lines: dict[str, tuple[Any, list[str]]] = {}  # by expression or statement: what it makes, and reads
        self._constants: dict[int, tuple[str, object]] = {}
        self._wholes: dict[object, Symbol] = {}  # results that were taken apart, by their parts' names

    def record(self, function: Callable[..., Any], *arguments: object) -> Callable[[Sequence[object]], Any]:
        """What gives the function's result for other inputs, or None if it would take another path."""
        before = _TAPE.set(self)
        try:
            return self._compiled(self._name(self.packed(function(*arguments))))
        finally:
            _TAPE.reset(before)
            vars(self).clear()  # its Symbols refer back to it

    def _compiled(self, result: str) -> Any:
        wanted = {result}
        lines = [f"return {result}"]  # the last one first
        for text, (made, reads) in reversed(self._lines.items()):
            if type(made) is not Symbol or made.name in wanted:
                lines.append(f"{made.name} = {text}" if type(made) is Symbol else text)
                wanted.update(reads)
        constants = {name: value for name, value in self._constants.values() if name in wanted}
        lines += f"[{', '.join(constants)}] = constants", f"[{', '.join(x.name for x in self.inputs)}] = inputs"
        namespace = {"constants": tuple(constants.values())}
        exec("\n ".join(["def replay(inputs):", *reversed(lines)]), namespace)
        return namespace.pop("replay")

    def _name(self, x: object) -> str:
        if type(x) is Symbol:
            return x.name
        if type(x) is int:
            return str(x)
        return self._constants.setdefault(id(x), (f"c{len(self._constants)}", x))[0]

    def assign(self, template: str, operands: Sequence[object], value: object) -> Symbol:
        reads = list(map(self._name, operands))
        text = template.format(*reads)
        if text not in self._lines:
            self._lines[text] = Symbol(self, f"v{len(self._lines)}", value), reads
        return self._lines[text][0]

    def require(self, sign: str, a: object, b: object, holds: bool = True) -> None:
        reads = [self._name(a), self._name(b)]
        condition = f"{reads[0]} {sign} {reads[1]}"
        failure = f"not {condition}" if holds else condition
        self._lines.setdefault(f"if {failure}: return None", (None, reads))

    def call(self, function: Callable[..., object], *arguments: object) -> Symbol:
        template = "{}(" + "{}," * len(arguments) + ")"
        return self.assign(template, (function, *arguments), function(*map(_value, arguments)))

    def packed(self, x: Any) -> Any:
        """Nested tuples, lists and arrays as one Symbol, if they hold any."""
        kind = type(x)
        if kind is np.ndarray and is_symbolic(x):
            return self.call(_integers, self.packed(x.ravel().tolist()), x.shape)
        if not isinstance(x, (tuple, list)):
            return x
        items = list(map(self.packed, x))
        if Symbol not in map(type, items):
            return items if kind is list else x  # the caller may yet change its list
        key = kind, *map(self._name, items)
        if key in self._wholes:
            return self._wholes[key]
        if kind is list:
            return self.assign("[" + "{}," * len(x) + "]", items, list(map(_value, items)))
        whole = self.assign("(" + "{}," * len(x) + ")", items, tuple(map(_value, items)))
        return whole if kind is tuple else self.call(_NEW, kind, whole)

    def unpacked(self, x: Symbol) -> Any:
        """A result with a Symbol for each piece of data in it. A replay must meet the rest unchanged."""
        if type(x.value) in DATA:
            return x
        if not isinstance(x.value, tuple | list):
            self.require("==", x, x.value)
            return x.value
        parts = [Symbol(self, f"{x.name}_{i}", item) for i, item in enumerate(x.value)]
        self._lines.setdefault(f"[{', '.join(part.name for part in parts)}] = {x.name}", (None, [x.name]))
        items = list(map(self.unpacked, parts))
        self._wholes[type(x.value), *[self._name(self.packed(item)) for item in items]] = x
        return getattr(x.value, "_make", type(x.value))(items)


def _integers(numbers: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    return np.array(numbers, np.int64).reshape(shape)


def is_recording() -> bool:
    return _TAPE.get() is not None


def is_symbolic(x: object) -> bool:
    """Whether it is a Symbol, or holds one."""
    if isinstance(x, (tuple, list)):
        return is_recording() and (Symbol in map(type, x) or any([is_symbolic(y) for y in x if type(y) is not int]))
    if type(x) is np.ndarray:
        return x.dtype.hasobject and Symbol in map(type, x.flat)
    return type(x) is Symbol


def opaque(function: Function) -> Function:
    """Have a replay call the function, where it branches too much to be recorded, or needs real values.

    A call whose result is one piece of data that nothing reads is left out.
    """

    @wraps(function, updated=())
    def call(*arguments: object) -> object:
        if (tape := _TAPE.get()) and is_symbolic(arguments):
            return tape.unpacked(tape.call(function, *map(tape.packed, arguments)))
        return function(*arguments)

    return call  # type: ignore[return-value]


# Python's own would make it a condition which size is the larger, and a size on the other side would be recorded anew.
min_of, max_of = opaque(min), opaque(max)


def pinned(x: Item) -> Item:
    """The real value, such as a size's. A replay must then meet the same."""
    value = _value(x)
    return value if x == value else x


def array_of(numbers: Sequence[object], dtype: np.dtype) -> np.ndarray:
    return np.array(numbers, object if Symbol in map(type, numbers) else dtype)
