"""Kernels as machine code: from the cache if it is there, and else compiled and put there.

Naming a kernel costs nothing. Only those that a plan ends up using are loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from ctypes import CFUNCTYPE, addressof, c_int64
from functools import cache, partial
from typing import NamedTuple

from llvmlite.ir import Module

from cvdnn_layers import cache as disk
from cvdnn_layers import compiling
from cvdnn_layers.jit import elf, ir, records
from cvdnn_layers.jit.records import Kernel
from cvdnn_layers.jit.target import SOURCES, TARGET
from cvdnn_layers.symbolic import opaque

Function = Callable[..., None]


class _Entry(NamedTuple):
    function: Function
    variant: Hashable
    cell: c_int64  # the code's address; 0 until it is loaded


_ENTRIES: dict[int, _Entry] = {}


@opaque
@cache
def kernel_for(function: Function, variant: Hashable = None) -> Kernel:
    cell = c_int64()
    _ENTRIES[addressof(cell)] = _Entry(function, variant, cell)
    return Kernel(addressof(cell))


def load(kernels: Iterable[int]) -> None:
    """Make these ready to be called. 0 stands for none."""
    for function, variant, cell in [_ENTRIES[kernel] for kernel in kernels if kernel]:
        if not cell.value:
            cell.value = _address(function, variant)


def entry_point(function: Function) -> Callable[[int, int, int, int], None]:
    """A kernel that Python can call, and that runs without the GIL."""
    load([kernel := kernel_for(function)])
    return CFUNCTYPE(None, *[c_int64] * 4)(_ENTRIES[kernel].cell.value)


def define(function: Function, variant: Hashable, name: str, module: Module) -> None:
    with ir.function(module, name) as words:
        function(*records.received(function, words), **{} if variant is None else {"variant": variant})


def _address(function: Function, variant: Hashable) -> int:
    name = disk.entry_name(function.__name__, SOURCES, TARGET, function.__module__, variant)
    library = disk.read(name)
    if library and (address := elf.load(name, library[2][0])):
        return address

    from cvdnn_layers.jit import compiler

    if library:
        return compiler.load(name, library)
    for observer in compiling.observers:
        observer(function.__name__)
    address, library = compiler.build(name, partial(define, function, variant, name))
    if compiler.cpu() == (TARGET.triple, TARGET.model, TARGET.features):  # or the program has changed Numba's settings
        disk.write(name, library)
    return elf.load(name, library[2][0]) or address
