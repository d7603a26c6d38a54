"""All use of Numba. It is slow to import and large, so nothing imports this module until the cache falls short.

A kernel is LLVM IR already, so it goes straight to Numba's code generator, with no wrapper around it.
"""

from functools import cache

from llvmlite import binding as llvm
from numba import config
from numba.core.codegen import JITCPUCodegen, get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]


def _host_features() -> str:
    """LLVM does not ask an Arm CPU whether it has sdot."""
    return ",".join(filter(None, [get_host_cpu_features(), "+dotprod" * __cpu_features__.get("ASIMDDP", False)]))


def optimized(text: str, machine: llvm.TargetMachine, scalar: bool = False) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(
        speed_level=2 if scalar else 1
    )  # more compiles longer, and runs no faster
    tuning.loop_vectorization = scalar
    tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    for symbol in module.functions:
        if symbol.is_declaration and symbol.name.startswith(("NRT_", "Py", "numba_")):
            raise TypeError(f"a kernel may not allocate or raise, but this one calls {symbol.name}")
    return module


class _Codegen(JITCPUCodegen):
    """Numba's settings choose the CPU. Those of its optimiser do not apply, so they cannot reach the cache."""

    def _customize_tm_features(self) -> str:
        return _host_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

    def _customize_tm_options(self, options: dict[str, object]) -> None:
        super()._customize_tm_options(options)
        options["opt"] = 3

    def object_code(self, text: str, scalar: bool) -> bytes:
        return self._tm.emit_object(optimized(text, self._tm, scalar))

    def load(self, name: str, code: bytes) -> int:
        engine = self._engine._ee
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address(name)


@cache
def _codegen() -> _Codegen:
    return _Codegen("cvdnn")


@global_compiler_lock
def cpu() -> tuple[str, str, str]:
    """The triple, the model and the features."""
    return _codegen().magic_tuple()


def obeys(name: str | None, features: str | None, avx: str | None) -> bool:
    """Whether the CPU is the one that these settings of the environment ask for."""
    if features is None:
        features = "" if str(name).lower() == "generic" else _host_features()
    return cpu()[1:] == (name or llvm.get_host_cpu_name(), features) and (config.ENABLE_AVX or avx is not None)


@global_compiler_lock
def object_code(text: str, scalar: bool = False) -> bytes:
    """Of a module of LLVM IR."""
    return _codegen().object_code(text, scalar)


@global_compiler_lock
def load(name: str, code: bytes) -> int:
    """The address of a function in this object code."""
    return _codegen().load(name, code)
