"""Kernels as machine code: from the cache if it is there, and else compiled and put there.

Naming a kernel costs nothing. Only those that a plan ends up using are loaded.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from ctypes import CFUNCTYPE, addressof, byref, c_char, c_int64
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TypeAlias

from llvmlite.ir import Module

from cvdnn_layers import cache as disk
from cvdnn_layers import compiling, threads
from cvdnn_layers.base import error
from cvdnn_layers.garbage import uncollected
from cvdnn_layers.jit import elf, ir, machine_code, records, scalar
from cvdnn_layers.jit.background import Background
from cvdnn_layers.jit.machine_code import SOURCES
from cvdnn_layers.jit.records import Kernel
from cvdnn_layers.jit.target import RUNS_HERE, TARGET
from cvdnn_layers.symbolic import opaque

Function = Callable[..., None]
Word: TypeAlias = object
KERNELS_FOR_A_WORKER = 3  # it takes as long to start as two kernels take to compile
MAX_WORKERS = 6  # one thread writes the IR for them all
_ONLY_CACHED = -1


@dataclass
class Definition:
    function: Function
    variant: Hashable
    cell: c_int64  # the code's address; 0 until it is loaded

    @cached_property
    def name(self) -> str:
        """Of its symbol, and of its entry in the cache."""
        return disk.entry_name(self.function.__name__, SOURCES, TARGET, self.function.__module__, self.variant)

    @property
    def is_scalar(self) -> bool:
        return self.function in scalar.FUNCTIONS


DEFINITIONS: dict[int, Definition] = {}  # by Kernel


@opaque
@cache
def kernel_for(function: Function, variant: Hashable = None) -> Kernel:
    cell = c_int64()
    DEFINITIONS[addressof(cell)] = Definition(function, variant, cell)
    return Kernel(addressof(cell))


def load(kernels: Iterable[int]) -> None:
    """Make these ready to be called, or only cache them if the target is not this machine's. 0 stands for none."""
    missing = []
    for kernel in kernels:
        definition = DEFINITIONS[kernel] if kernel else None
        if definition and not definition.cell.value:
            if code := disk.read(definition.name):
                _install(definition, code)
            else:
                missing.append(definition)
    if missing:
        _compile(missing)


def entry_point(function: Function) -> Callable[[int, int, int, int], None]:
    """A kernel that Python can call, and that runs without the GIL."""
    return CFUNCTYPE(None, *[c_int64] * 4)(_address_of(function))


@cache
def quick_entry_point(function: Function) -> Callable[..., None]:
    """The same, for arguments that `word` has prepared, or None for 0. A call then costs a third."""
    return CFUNCTYPE(None)(_address_of(function)) if RUNS_HERE else _refuse_to_run


def word(value: int) -> Word:
    return byref(c_char.from_address(value))  # the one kind of argument that ctypes passes on as it is


def _address_of(function: Function) -> int:
    kernel = kernel_for(function)
    load([kernel])
    return DEFINITIONS[kernel].cell.value


def _refuse_to_run(*_: object) -> None:
    raise error(f"the environment asks for kernels for {TARGET.name}, but this CPU cannot run those")


@uncollected()
def llvm_ir(function: Function, variant: Hashable, name: str) -> str:
    if function in scalar.FUNCTIONS:
        return Background(partial(_scalar_ir, function, variant, name)).result()
    module = Module(name)
    keywords = {} if variant is None else {"variant": variant}
    with ir.function(module, name) as words:
        function(*records.received(function, words), **keywords)
    return str(module)


def _scalar_ir(function: Function, variant: Hashable, name: str) -> str:
    from cvdnn_layers.jit import frontend

    return frontend.llvm_ir(function, variant, name)


def _install(definition: Definition, code: bytes) -> None:
    name = definition.name
    if RUNS_HERE:
        definition.cell.value = elf.load(name, code) or Background(partial(machine_code.load, name, code)).result()
    else:
        definition.cell.value = _ONLY_CACHED


def _compile(definitions: Sequence[Definition]) -> None:
    from cvdnn_layers.jit import workers

    written: list[workers.Job] = []

    def write() -> Iterator[workers.Job]:
        for definition in definitions:
            for observer in compiling.observers:
                observer(definition.function.__name__)
            text = llvm_ir(definition.function, definition.variant, definition.name)
            written.append(workers.Job(definition.name, text, definition.is_scalar))
            yield written[-1]

    jobs: Iterable[workers.Job] = write()
    codes = {}
    count = min(threads.count, len(definitions) // KERNELS_FOR_A_WORKER, MAX_WORKERS)
    if count > 1 and workers.can_start():
        codes = workers.object_codes(jobs, TARGET, count)
        for name, code in codes.items():
            disk.write(name, code)
        jobs = [job for job in written if job.name not in codes]
    building = {
        job.name: Background(partial(machine_code.build, job.name, job.text, TARGET, job.scalar)) for job in jobs
    }
    for definition in definitions:
        _install(definition, codes.get(definition.name) or building[definition.name].result())
