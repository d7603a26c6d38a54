"""All use of Numba. It is slow to import and large, so nothing imports this module until the cache falls short."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir
from llvmlite.binding import get_host_cpu_name
from numba import cfunc, config, types
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

Library = tuple[str, str, tuple[bytes, bytes]]  # as Numba saves one: a name, a form, and object code with its bitcode


def cpu() -> tuple[str, str, str]:
    """The triple, the model and the features."""
    return cpu_target.target_context.codegen().magic_tuple()


def obeys(name: str | None, features: str | None, avx: str | None) -> bool:
    """Whether the CPU is the one that these settings of the environment ask for."""
    if features is None:
        features = "" if str(name).lower() == "generic" else get_host_cpu_features()
    return cpu()[1:] == (name or get_host_cpu_name(), features) and (config.ENABLE_AVX or avx is not None)


def build(name: str, define: Callable[[ir.Module], None]) -> tuple[int, Library]:
    """Compile the function `name`, which `define` adds to an LLVM module. Give its address, and what to keep."""

    @intrinsic
    def emit(typing_context: object, a: object, b: object, c: object, d: object) -> object:
        def generate(context: object, builder: ir.IRBuilder, signature: object, arguments: object) -> None:
            define(builder.module)
            builder.call(builder.module.get_global(name), arguments)

        return types.void(a, b, c, d), generate

    def entry(a: int, b: int, c: int, d: int) -> None:
        emit(a, b, c, d)

    entry.__qualname__ = name  # libraries from different processes must not share a symbol
    with global_compiler_lock:
        library = cfunc(types.void(*[types.int64] * 4))(entry)._library
        return library.get_pointer_to_function(name), library.serialize_using_object_code()


def load(name: str, library: Library) -> int:
    with global_compiler_lock:
        return cpu_target.target_context.codegen().unserialize_library(library).get_pointer_to_function(name)
