"""Kernels as machine code: from the cache if it is there, and else compiled and put there.

Naming a kernel costs nothing. Only those that a plan ends up using are loaded.
"""

from collections.abc import Callable, Hashable, Iterable
from ctypes import CFUNCTYPE, addressof, c_int64
from functools import cache, partial
from typing import NamedTuple

from llvmlite.ir import Module

from cvdnn_layers import cache as disk
from cvdnn_layers import compiling
from cvdnn_layers.jit import elf, ir, records, scalar
from cvdnn_layers.jit.background import Background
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
    pending = []
    for function, variant, cell in [_ENTRIES[kernel] for kernel in kernels if kernel]:
        if cell.value:
            continue
        name = disk.entry_name(function.__name__, SOURCES, TARGET, function.__module__, variant)
        if (code := disk.read(name)) and (address := elf.load(name, code)):
            cell.value = address
            continue
        for observer in () if code else compiling.observers:
            observer(function.__name__)
        source = code or llvm_ir(function, variant, name)
        pending.append(Background(partial(_through_numba, name, source, function in scalar.FUNCTIONS, cell)))
    for work in pending:
        work.result()


def entry_point(function: Function) -> Callable[[int, int, int, int], None]:
    """A kernel that Python can call, and that runs without the GIL."""
    load([kernel := kernel_for(function)])
    return CFUNCTYPE(None, *[c_int64] * 4)(_ENTRIES[kernel].cell.value)


def llvm_ir(function: Function, variant: Hashable, name: str) -> str:
    if function in scalar.FUNCTIONS:
        return Background(partial(_scalar_ir, function, variant, name)).result()
    with ir.function(module := Module(name), name) as words:
        function(*records.received(function, words), **{} if variant is None else {"variant": variant})
    return str(module)


def _scalar_ir(function: Function, variant: Hashable, name: str) -> str:
    from cvdnn_layers.jit import frontend

    return frontend.llvm_ir(function, variant, name)


def _through_numba(name: str, source: bytes | str, is_scalar: bool, cell: c_int64) -> None:
    """From IR, or from object code that elf.py declines."""
    from cvdnn_layers.jit import compiler

    if cell.value:  # an interrupted call had asked for it too
        return
    if isinstance(source, bytes):
        code = source
    else:
        code = compiler.object_code(source, True) if is_scalar else compiler.object_code(source)
    # If the program has changed Numba's settings, the name would lie.
    if code is not source and compiler.cpu() == (TARGET.triple, TARGET.model, TARGET.features):
        disk.write(name, code)
    cell.value = elf.load(name, code) or compiler.load(name, code)
