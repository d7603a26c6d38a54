"""Running out of memory or stack, as our error."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from cvdnn_layers.base import error

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., object])
Class = TypeVar("Class", bound=type)


def guarded(function: Callable[Arguments, Result], name: str = "") -> Callable[Arguments, Result]:
    """Every public entry wears this, so that no code below needs to expect either fault."""
    name = name or function.__name__

    @functools.wraps(function)
    def entry(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        try:
            return function(*args, **named)
        except Exception as fault:
            refuse_exhaustion(name, fault)
            raise

    return guards_itself(entry)


def refuse_exhaustion(name: str, fault: Exception) -> None:
    if isinstance(fault, RecursionError):
        raise error(f"{name} ran out of stack: Python's recursion limit is {sys.getrecursionlimit()}") from None
    if is_out_of_memory(fault):
        raise error(f"{name} ran out of memory: {str(fault).strip() or 'an allocation failed'}") from fault


def guards_itself(function: Function) -> Function:
    """For an entry that calls `refuse_exhaustion` on its own, since a tiny layer would feel a wrapper."""
    function.is_guarded = True  # type: ignore[attr-defined]
    return function


def guarded_methods(cls: Class) -> Class:
    """Guards a class's constructor, its pickling, and its public methods and properties, inherited ones too."""
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") and name not in ("__init__", "__getstate__", "__setstate__"):
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, property(guarded(member.fget), member.fset and guarded(member.fset)))
        elif inspect.isfunction(member) and not hasattr(member, "is_guarded"):
            setattr(cls, name, guarded(member, cls.__name__ if name.startswith("_") else name))
    return cls


def is_out_of_memory(fault: BaseException) -> bool:
    cv2 = sys.modules.get("cv2")
    if cv2 and type(fault) is cv2.error:  # OpenCV gives a failed `new` no code
        return "Insufficient memory" in str(fault) or "bad_alloc" in str(fault)
    return isinstance(fault, MemoryError)
