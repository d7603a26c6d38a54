"""The options for compiling ahead of time, and what `compile` prints."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from cvdnn_layers.base import error
from cvdnn_layers.jit.cpus import TARGETS
from cvdnn_onnx.cli.terminal import Line
from cvdnn_onnx.tools.subject import spell

if TYPE_CHECKING:
    from cvdnn_onnx.tools.libraries import Library

_CPU = f"The kind of CPU, if not this machine's: {', '.join(TARGETS)}, or all of this architecture. It may be repeated."
Cpus = Annotated[list[str] | None, typer.Option("--cpu", metavar="NAME", parser=str.lower, help=_CPU)]
_CONSTANT = "An input that always has this value, such as a rate that an If looks at. It may be repeated."
Constants = Annotated[list[str] | None, typer.Option(metavar="NAME=NUMBERS", help=_CONSTANT)]


def constants(texts: Sequence[str] | None) -> dict[str, object]:
    values = {}
    for text in texts or ():
        name, _, numbers = text.rpartition("=")
        try:
            values[name] = json.loads(f"[{numbers}]")
        except ValueError:
            name = ""
        if not name:
            raise error(f"--constant is {text!r}, but must be a name and numbers, as in --constant sr=16000")
    return values


def library_report(library: "Library") -> dict[str, object]:
    report: dict[str, object] = {"files": list(map(str, library.files)), "cpus": library.cpus}
    for side, tensors in ("inputs", library.inputs), ("outputs", library.outputs):
        report[side] = [{"name": name, "type": spec.dtype.name, "shape": spec.shape} for name, spec in tensors]
    return report


def library_lines(library: "Library") -> Iterator[Line]:
    for side, tensors in ("input", library.inputs), ("output", library.outputs):
        for index, (name, spec) in enumerate(tensors):
            yield f"{side} {index}: {name!r}, {spec.dtype.name} {spell(spec.shape)}"
    header, source, code = library.files
    size = f"{code.stat().st_size / 1e6:.1f} MB"
    yield f"Wrote {header}, {source} and {code} ({size}), for {', '.join(library.cpus)}", "good"
