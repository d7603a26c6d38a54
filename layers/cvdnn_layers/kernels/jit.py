"""A kernel variant as machine code: from the cache if it is there, and else compiled and put there."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int64
from functools import cache
from typing import Any, NamedTuple

from cvdnn_layers import compiling
from cvdnn_layers.kernels import elf, ir, store, target


class Compiled(NamedTuple):
    address: int

    @property
    def ctypes(self) -> Callable[[int, int, int, int], None]:
        return CFUNCTYPE(None, *[c_int64] * 4)(self.address)


@cache
def compiled(kernel: Callable[..., None], *variant: Any) -> Compiled:
    name = store.entry_name(kernel.__name__, kernel.__module__, variant, target.CPU)
    library = store.read(name)
    if library and (address := elf.load(name, library[2][0])):
        return Compiled(address)

    from cvdnn_layers.kernels import compiler

    if library:
        return Compiled(compiler.load(name, library))
    for observer in compiling.observers:
        observer(kernel.__name__)
    address, library = compiler.build(name, lambda module: ir.define(module, name, kernel, variant))
    if compiler.cpu() == target.CPU:  # or the program has changed Numba's settings, and the name would lie
        store.write(name, library)
    return Compiled(address)
