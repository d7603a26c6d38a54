"""A scalar kernel (see scalar.py) as LLVM IR, by Numba's front end.

Numba is slow to import and large, so nothing imports this module until the cache lacks such a kernel.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import extending, types
from numba.core.compiler_lock import global_compiler_lock

from cvdnn_layers.jit import records, scalar
from cvdnn_layers.jit.ir import INT
from cvdnn_layers.jit.vectors import LINE

# Numba's function returns a status, and first takes the places for its result and its exception.
# An array that `view` makes owns no memory, so there are no references to count.
_KERNEL = """
declare i32 @"{entry}"(ptr, ptr, i64, i64, i64, i64)
define void @"{name}"(i64 %arguments, i64 %tensors, i64 %task, i64 %scratch) nounwind {{
  %result = alloca ptr
  %exception = alloca ptr
  %free = add i64 %scratch, {header_bytes}
  call i32 @"{entry}"(ptr %result, ptr %exception, i64 %arguments, i64 %tensors, i64 %task, i64 %free) alwaysinline
  ret void
}}
define void @NRT_incref(ptr %owner) alwaysinline {{ ret void }}
define void @NRT_decref(ptr %owner) alwaysinline {{ ret void }}
"""


@extending.intrinsic
def _pointer(_: object, address: types.Type) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@extending.overload(scalar.view)
def _view(address, dtype, shape):  # type: ignore[no-untyped-def]  # Numba wants the two signatures equal
    return lambda address, dtype, shape: numba.carray(_pointer(address), shape, dtype)


def _numba_type(kind: type) -> types.Type:
    if get_origin(kind) is records.Rows:
        return types.CPointer(_numba_type(get_args(kind)[0]))
    parts = [_numba_type(hint) for hint in records.fields(kind).values()]
    if not parts:
        return types.float64 if kind is float else types.int64
    return types.BaseTuple.from_types(parts, None if get_origin(kind) is Annotated else kind)


def _load(context: Any, builder: ir.IRBuilder, kind: type, address: ir.Value) -> ir.Value:
    """A record, from the words that records.py lays out."""
    value_type = context.get_value_type(_numba_type(kind))
    if get_origin(kind) is records.Rows:
        return builder.inttoptr(address, value_type)
    if not records.fields(kind):
        return builder.load(builder.inttoptr(address, value_type.as_pointer()))
    parts = []
    for hint in records.fields(kind).values():
        parts.append(_load(context, builder, hint, address))
        address = builder.add(address, INT(8 * records.size_of(hint)))
    return context.make_tuple(builder, _numba_type(kind), parts)


@cache
def _reader(kind: type) -> Callable[[int], object]:
    @extending.intrinsic
    def read(_: object, address: types.Type) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
            return _load(context, builder, kind, arguments[0])

        return _numba_type(kind)(types.int64), generate

    return read


@cache
def _register(function: Callable[..., object]) -> None:
    extending.register_jitable(error_model="numpy")(function)


@contextmanager
def _configured(**settings: object) -> Iterator[None]:
    before = {name: getattr(numba.config, name) for name in settings}
    vars(numba.config).update(settings)
    try:
        yield
    finally:
        vars(numba.config).update(before)


def _unoptimized(function: Callable[..., None], variant: Hashable) -> str:
    """Numba would optimise for this host, and by the user's settings. Neither may reach the cache."""
    arguments_kind, tensors_kind, *_ = get_type_hints(function).values()
    read_arguments = _reader(arguments_kind)
    read_tensors = _reader(tensors_kind)

    def kernel_entry(arguments: int, tensors: int, task: int, scratch: int) -> None:
        function(read_arguments(arguments), read_tensors(tensors), task, scratch, variant)

    for marked in list(scalar.FUNCTIONS):
        _register(marked)
    with global_compiler_lock, _configured(DISABLE_JIT=0, BOUNDSCHECK=0, DEBUGINFO_DEFAULT=0):
        # This makes the process's code generator, which must keep the user's level.
        dispatcher = numba.njit(kernel_entry, no_cpython_wrapper=True, no_cfunc_wrapper=True)
        with _configured(OPT=type(numba.config.OPT)(0)):
            dispatcher.compile((types.int64,) * 4)
        return dispatcher.inspect_llvm(dispatcher.signatures[0])


def llvm_ir(function: Callable[..., None], variant: Hashable, name: str) -> str:
    """A module whose only visible symbol is the kernel."""
    context = llvm.create_context()
    module = llvm.parse_assembly(_unoptimized(function, variant), context)
    entry = next(symbol.name for symbol in module.functions if "kernel_entry" in symbol.name)
    kernel = llvm.parse_assembly(_KERNEL.format(entry=entry, name=name, header_bytes=4 * LINE), context)
    kernel.triple = module.triple
    kernel.data_layout = module.data_layout
    module.link_in(kernel)
    for symbol in *module.functions, *module.global_variables:
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    return str(module)
