"""LLVM IR to object code, by Numba's LLVM. That is large, so nothing imports this module until the cache falls short.

Nothing here is safe from two threads at once: callers go through background.py.
"""

import re
from collections.abc import Sequence
from functools import cache

from llvmlite import binding as llvm

from cvdnn_layers.jit.cpus import Target

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()

_CONTEXT = llvm.create_context()  # the global one is Numba's, which the program may be using


def _triple(target: Target) -> str:
    """Another architecture's system is taken to be Linux."""
    native = llvm.get_process_triple()
    is_native = native.replace("arm64", "aarch64").startswith(target.architecture) or not target.model
    return native if is_native else f"{target.architecture}-unknown-linux-gnu"


@cache
def machine_for(target: Target) -> llvm.TargetMachine:
    """Its code refers to constants and to the C library by whole addresses, so it runs wherever elf.py puts it."""
    relocation = "static" if target.is_x86 else "pic" if target.architecture.startswith("ppc") else "default"
    return llvm.Target.from_triple(_triple(target)).create_target_machine(
        target.model, target.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def optimized(text: str, machine: llvm.TargetMachine, scalar: bool = False) -> llvm.ModuleRef:
    """Only a scalar kernel's loops are left to LLVM. For the others, more compiles longer and runs no faster."""
    module = llvm.parse_assembly(text, _CONTEXT)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2 if scalar else 1)
    tuning.loop_vectorization = scalar
    tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for symbol in module.functions:
        if symbol.is_declaration and symbol.name.startswith(("NRT_", "Py", "numba_")):
            raise TypeError(f"a kernel may not allocate or raise, but this one calls {symbol.name}")
    return module


def object_code(text: str, target: Target, scalar: bool = False) -> bytes:
    machine = machine_for(target)
    return machine.emit_object(optimized(text, machine, scalar))


def portable_ir(text: str, target: Target, scalar: bool = False) -> str:
    """Optimised, and with the target noted on each function, so that one module can hold several targets' kernels."""
    module = optimized(text, machine_for(target), scalar)
    noted = f'"target-cpu"="{target.model}" "target-features"="{target.features}"'
    return re.sub(r"(?m)^define .*\)( \w*unnamed_addr)?", lambda head: f"{head[0]} {noted}", str(module))


def library_code(texts: Sequence[str], visible: str, architecture: str) -> bytes:
    """These modules as one position-independent object for Linux, which shows the linker only one symbol."""
    triple = f"{architecture}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(opt=3, reloc="pic", codemodel="small")
    modules = [llvm.parse_assembly(text, _CONTEXT) for text in texts]
    for module in modules:
        module.triple = triple
        module.data_layout = str(machine.target_data)
    library, *others = modules
    for module in others:
        library.link_in(module)
    for symbol in *library.functions, *library.global_variables:
        if not symbol.is_declaration and symbol.name != visible:
            symbol.linkage = "internal" if symbol.is_function else "private"
    library.verify()
    return machine.emit_object(library)


@cache
def _engine() -> llvm.ExecutionEngine:
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", _CONTEXT), machine)


def load(name: str, code: bytes) -> int:
    """The address of a function in this object code."""
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return _engine().get_function_address(name)
