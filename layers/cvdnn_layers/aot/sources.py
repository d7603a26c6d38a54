"""A library's header and C file, from the templates beside this module."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from inspect import get_annotations
from string import Template

from cvdnn_layers import __version__
from cvdnn_layers.aot.layout import BuildRecord, FeatureRecord, PlanRecord, TableRecord
from cvdnn_layers.base import TensorSpec, error
from cvdnn_layers.cpu.executor import pool
from cvdnn_layers.cpu.executor.loop import MAX_STEPS, Mailbox, WorkspaceArgs
from cvdnn_layers.cpu.launch import LINE_BYTES
from cvdnn_layers.cpu.status import WORDING, Breach, Rule
from cvdnn_layers.lowering import ARENA, FIRST_INPUT

Tensors = Sequence[tuple[str, TensorSpec]]
_STRUCTS = {
    "table": TableRecord,
    "plan": PlanRecord,
    "feature": FeatureRecord,
    "build": BuildRecord,
    "workspace": WorkspaceArgs,
    "breach": Breach,
}
# The C library has a NAME_create for each of these.
_TAKEN = "epoll", "memfd", "pthread", "pthread_key", "thrd", "timer", "timerfd", "tss"


def check_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise error(f"the name is {name!r}, but must be a C identifier: a letter, and then letters, digits or _")
    if name in _TAKEN:
        raise error(f"the name is {name!r}, but the C library has a {name}_create already")


def builds_symbol(name: str) -> str:
    return f"{name}_cvdnn_builds"


def header(name: str, inputs: Tensors, outputs: Tensors, targets: Sequence[str]) -> str:
    return _filled(
        "library.h",
        NAME=name,
        TARGETS=", ".join(targets),
        INPUTS=len(inputs),
        OUTPUTS=len(outputs),
        MAX_RANK=max([1, *[spec.rank for _, spec in (*inputs, *outputs)]]),
        INPUT_LIST=_tensor_list(inputs),
        OUTPUT_LIST=_tensor_list(outputs),
    )


def source(name: str, flags: int) -> str:
    constants: Mapping[str, int] = {
        "MAX_STEPS": MAX_STEPS,
        "LINE_BYTES": LINE_BYTES,
        "ARENA": ARENA,
        "FIRST_INPUT": FIRST_INPUT,
        "FLAGS": flags,
        "WITHIN_A_PASS": pool.WITHIN_A_PASS,
        "BETWEEN_PASSES": pool.BETWEEN_PASSES,
        **{f"MAILBOX_{word.name}": word.value for word in (Mailbox.YIELD, Mailbox.PATIENCE, Mailbox.WORDS)},
    }
    structs = [f"struct {tag} {{ int64_t {', '.join(get_annotations(record))}; }};" for tag, record in _STRUCTS.items()]
    rules = [
        f"    {{{_literal(WORDING[rule].format(value='I', limit='N'))},\n     {_literal(WORDING[rule])}}},"
        for rule in Rule
    ]
    return _filled(
        "library.c",
        NAME=name,
        BUILDS=builds_symbol(name),
        CONSTANTS=",\n".join(f"    {constant} = {value}" for constant, value in constants.items()),
        STRUCTS="\n".join(structs),
        RULES="\n".join(rules),
    )


def _filled(template: str, **values: object) -> str:
    text = files(__package__).joinpath(f"{template}.in").read_text()
    return Template(text).substitute(values, VERSION=__version__)


def _tensor_list(tensors: Tensors) -> str:
    rows = []
    for name, spec in tensors:
        shape = ", ".join(map(str, spec.shape or [0]))
        rows.append(f'    {{{_literal(name)}, "{spec.dtype.name}", {spec.rank}, {{{shape}}}, {spec.nbytes}}},')
    return "\n".join(rows or ["    {NULL, NULL, 0, {0}, 0} /* C has no empty arrays */"])


def _literal(text: str) -> str:
    """A C string. Only characters that can end or start nothing are left as they are: ??/ is a backslash."""

    def spelled(byte: int) -> str:
        return chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?*' else f"\\{byte:03o}"

    return '"' + "".join(map(spelled, text.encode(errors="backslashreplace"))) + '"'
