"""Checking a node against the signature of its expansion, which serves as the op's schema.

    def Crop(op, x: str, limit: Omittable, mask: Lacking = "", *, border: Sequence[int], wrap: Literal[0] = 0): ...

Positional parameters are the inputs, and keyword-only ones the attributes. A node that does not fit is refused here,
by the name of what does not fit, so an expansion is only ever called with what it declares.
"""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from cvdnn_layers.base import Params, check_choice, error

Omittable = Annotated[str, "omittable"]  # an optional input that comes before a required one, and so has no default
Lacking = Annotated[str, "lacking"]  # an input that the op has, but that we do not support

_NOUNS = {int: "integer", float: "number", str: "string"}


def checked_operands(expand: Callable[..., object], operands: Sequence[str]) -> list[str]:
    """One for each positional parameter, with "" for those that are omitted."""
    _, *parameters = signature(expand).parameters.values()
    formals = [x for x in parameters if x.kind is Parameter.POSITIONAL_OR_KEYWORD]
    is_variadic = any(x.kind is Parameter.VAR_POSITIONAL for x in parameters)
    if len(operands) > len(formals) and not is_variadic:
        names = ", ".join(x.name for x in formals)
        raise error(f"its input {len(operands) - 1} is not supported: it takes {len(formals)} ({names})")
    padded = [*operands, *[""] * (len(formals) - len(operands))]
    for index, (formal, operand) in enumerate(zip(formals, padded)):
        if operand and formal.annotation == Lacking:
            raise error(f"its input {index} ({formal.name}) is not supported")
        if not operand and formal.default is Parameter.empty and formal.annotation != Omittable:
            raise error(f"its input {index} ({formal.name}) is omitted, but is required")
    return padded


def checked_attributes(expand: Callable[..., object], attributes: Mapping[str, object]) -> Params:
    """Each as the type that is declared for it. An expansion with `**attributes` hands those to a standard op."""
    parameters = signature(expand).parameters
    formals = {name: x for name, x in parameters.items() if x.kind is Parameter.KEYWORD_ONLY}
    hands_on = any(x.kind is Parameter.VAR_KEYWORD for x in parameters.values())
    checked = Params()
    for name, value in attributes.items():
        if name in formals:
            checked[name] = _as_declared(name, value, formals[name].annotation)
        elif hands_on and isinstance(name, str) and name not in parameters and _is_plain(value):
            checked[name] = value
        else:
            takes = "" if hands_on else f": it takes {', '.join(sorted(formals)) or 'none'}"
            raise error(f"the attribute {name!r} is not supported{takes}")
    for name, formal in formals.items():
        if name not in checked and formal.default is Parameter.empty:
            raise error(f"the required attribute {name!r} is missing")
    return checked


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, tuple) else [value]
    return all(type(item) in _NOUNS for item in items)


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) or (kind is float and isinstance(value, int))  # 6 is as good as 6.0


def _as_declared(name: str, value: Any, declared: Any) -> object:
    origin = get_origin(declared)
    arguments = get_args(declared)
    if origin is UnionType:  # with None, which only a default can be
        return _as_declared(name, value, arguments[0])
    if origin is Annotated:
        check_choice(name, _as_declared(name, value, arguments[0]), arguments[1])
        return value
    if origin is Literal:
        if _as_declared(name, value, type(arguments[0])) not in arguments:
            raise error(f"{name} = {value!r} is not supported, only {', '.join(map(repr, arguments))}")
        return value
    if origin is Sequence:
        [kind] = arguments
        if not isinstance(value, tuple) or not all(_is_a(kind, item) for item in value):
            raise error(f"the attribute {name!r} must be a list of {_NOUNS[kind]}s")
        return tuple(map(kind, value))
    if not _is_a(declared, value):
        raise error(f"the attribute {name!r} must be a single {_NOUNS[declared]}")
    return declared(value)
