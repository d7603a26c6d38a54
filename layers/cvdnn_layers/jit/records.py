"""A kernel's arguments are a NamedTuple: Python writes it by keyword, and the kernel reads it by name.

In memory every field is one 64-bit word or several, in the order of their declaration. A field may be

    int, Kernel                   a word
    float                         the bits of a double; in the kernel, `splat` makes floats of it
    Table                         an array's address. Whoever holds the words must keep the array too.
    another record                its words
    Annotated[Sequence[T], n]     n of T
    Rows[T]                       any number of T, as the last field only

So `Args(size=7, scale=0.5, steps=Table(...))` is [7, 0x3FE0000000000000, 0x7F...], and `read(Args, address).size`
is a Value that holds 7.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Annotated, Any, NewType, Protocol, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from cvdnn_layers.jit.ir import DOUBLE, KERNEL, Address, Int, Pointer, Value, emit, ints, raw, stack
from cvdnn_layers.symbolic import opaque

Kernel = NewType("Kernel", int)  # where a kernel's address will be once it is loaded: see loader.py
Table = np.ndarray
Record = TypeVar("Record", bound=tuple[object, ...])
Item = TypeVar("Item", covariant=True)


class Rows(Protocol[Item]):
    """A list in Python. In a kernel it has no length, and its index may be a Value."""

    def __getitem__(self, index: Any, /) -> Item: ...


# NumPy's C interface has an array's address right after the object's header. Item i is that word of an object at 8i.
_DATA_WORDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def address(array: np.ndarray) -> int:
    """As PyArray_DATA reads it. That is many times as fast as `array.ctypes`, which a tiny layer would feel."""
    assert isinstance(array, np.ndarray)
    return _DATA_WORDS[id(array) >> 3]


@opaque
def _bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


@cache
def fields(kind: type) -> dict[str, type]:
    """The parts of a record or of a sequence of fixed length, by how Python spells them. Empty for anything else."""
    if get_origin(kind) is Annotated:
        sequence, length = get_args(kind)
        return {f"[{i}]": get_args(sequence)[0] for i in range(length)}
    hints = get_type_hints(kind, include_extras=True) if hasattr(kind, "_fields") else {}
    return {f".{name}": hint for name, hint in hints.items()}


def _leaves(kind: type, path: str = "record", whole: bool = False) -> Iterator[tuple[str, type]]:
    """`whole` leaves a record of nothing but integers in one piece."""
    is_plain = hasattr(kind, "_fields") and set(fields(kind).values()) == {int}
    if not fields(kind) or (whole and is_plain):
        yield path, kind
        return
    for part, hint in fields(kind).items():
        yield from _leaves(hint, path + part, whole)


@cache
def word_types(kind: type) -> tuple[type, ...]:
    """What each of a record's words is, up to any Rows. Those hold only integers."""
    return tuple([hint for _, hint in _leaves(kind) if get_origin(hint) is not Rows])


def size_of(kind: type) -> int:
    """In words, without any Rows."""
    return len(word_types(kind))


@cache
def _flattener(kind: type) -> Callable[[object], tuple[tuple[int, ...], tuple[Kernel, ...], tuple[Table, ...]]]:
    """Compiled to one expression, since every new size flattens a record for each layer."""
    leaves = list(_leaves(kind, whole=True))
    words = "".join([f"{_words_of(path, hint)}," for path, hint in leaves])
    kernels = "".join([f"{path}," for path, hint in leaves if hint is Kernel])
    tables = "".join([f"{path}," for path, hint in leaves if hint is Table])
    names = {"bits": _bits, "address": opaque(address), "chain": chain}
    return eval(f"lambda record: (({words}), ({kernels}), ({tables}))", names)


def _words_of(path: str, hint: type) -> str:
    """Python's text for a field's words."""
    if get_origin(hint) is Rows:
        return f"*chain(*{path})" if fields(get_args(hint)[0]) else f"*{path}"
    if fields(hint):
        return f"*{path}"
    if hint is float:
        return f"bits({path})"
    return f"address({path})" if hint is Table else path


def flatten(record: tuple[object, ...]) -> tuple[tuple[int, ...], tuple[Kernel, ...], tuple[Table, ...]]:
    """The record's words, and the kernels and tables that they point to."""
    return _flattener(type(record))(record)


class _RowsAt:
    def __init__(self, kind: type, first: Pointer) -> None:
        self._kind = kind
        self._first = first

    def __getitem__(self, index: Int) -> object:
        return _read(self._kind, self._first + index * size_of(self._kind))


def _read(kind: type, words: Pointer) -> Any:
    if get_origin(kind) is Rows:
        return _RowsAt(get_args(kind)[0], words)
    if not fields(kind):
        return words[0].cast("bitcast", DOUBLE) if kind is float else words[0]
    parts = []
    for hint in fields(kind).values():
        parts.append(_read(hint, words))
        words += size_of(hint)
    return parts if get_origin(kind) is Annotated else kind(*parts)


def read(kind: type[Record], start: Address, index: Int = 0) -> Record:
    """In a kernel: the record at this address, or a later one of a table of them."""
    words = ints(start) + index * size_of(kind)
    record = _read(kind, words)
    emit().records[id(record)] = record, words.address
    return record


def address_of(record: tuple[object, ...]) -> Value:
    """In a kernel: where a record was read from."""
    return emit().records[id(record)][1]


def stored(record: Record) -> Record:
    """In a kernel: a copy of a record of integers on the stack, where other kernels can read it."""
    words = stack(size_of(type(record)))
    for i, value in enumerate(flatten(record)[0]):
        words[i] = value
    return read(type(record), words.address)


def call(kernel: Int, *arguments: Int | Pointer | tuple[object, ...]) -> None:
    """In a kernel: call another Kernel. A record is passed by its address."""
    words = [_passed(argument) for argument in arguments]
    words += [0] * (len(KERNEL.args) - len(words))
    function = emit().inttoptr(ints(kernel)[0].raw, KERNEL.as_pointer())
    emit().call(function, list(map(raw, words)))


def _passed(argument: Int | Pointer | tuple[object, ...]) -> Int:
    if isinstance(argument, tuple):
        return address_of(argument)
    return argument.address if isinstance(argument, Pointer) else argument


def received(kernel: Callable[..., None], words: Sequence[Value]) -> list[object]:
    """A kernel's arguments, as its annotations ask: a record is read, and any other class is made from the word."""

    def made(kind: type, word: Value) -> object:
        if fields(kind):
            return read(kind, word)
        return word if kind is Value else kind(word)

    kinds = [hint for name, hint in get_type_hints(kernel).items() if name not in ("variant", "return")]
    return list(map(made, kinds, words))
