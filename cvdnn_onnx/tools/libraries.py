"""A model as a C library: a header, a short C file, and an object file with the kernels and the weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cvdnn_layers.aot import objects, sources
from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_layers.jit.cpus import TARGETS
from cvdnn_layers.jit.elsewhere import on_target, target_names
from cvdnn_onnx.graph import check_size
from cvdnn_onnx.problems import refuse_problems
from cvdnn_onnx.runtime.blobs import convert
from cvdnn_onnx.tools.library_plans import planned
from cvdnn_onnx.tools.specializing import with_constants
from cvdnn_onnx.tools.subject import InspectedModel, spell
from cvdnn_onnx.tools.writing import refuse_overwrite, write_whole


class Library(NamedTuple):
    files: Sequence[Path]
    cpus: Sequence[str]
    inputs: sources.Tensors
    outputs: sources.Tensors


def compile_library(
    inspected: InspectedModel,
    folder: Path,
    name: str,
    cpus: Sequence[str] = (),
    constants: Mapping[str, object] | None = None,
) -> Library:
    """`constants` are the values of inputs that the library is not to take."""
    sources.check_name(name)
    cpus = target_names(cpus)
    _check_one_architecture(cpus)
    files = [folder / f"{name}.{suffix}" for suffix in "hco"]
    refuse_overwrite(files, inspected.files())
    refuse_problems(inspected.graph.nodes)
    inspected.require_runnable()
    values = {key: _constant(inspected, key, value) for key, value in (constants or {}).items()}
    graph = with_constants(inspected.graph, values)
    inputs = {key: _input(inspected, key) for key in graph.inputs}
    session = inspected.net().session
    for key, spec in inputs.items():
        session.inputs[key].check(spec.shape)
    if not session.check_sizes({key: spec.shape for key, spec in inspected.inputs.items()}):
        raise error("the model holds the batch size that it was exported for: compile it for that, and loop")
    work = partial(planned, session.with_graph(graph), inputs)
    builds = [on_target(cpu, work) for cpu in cpus]
    library = Library(files, cpus, list(inputs.items()), list(zip(graph.outputs, builds[0].outputs)))
    for key, spec in library.outputs:
        _check_numbers(f"the output {key!r}", spec)
    contents = (
        sources.header(name, library.inputs, library.outputs, cpus).encode(),
        sources.source(name, max(build.flags for build in builds)).encode(),
        objects.object_file(sources.builds_symbol(name), [build.image for build in builds]),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in zip(files, contents):
        write_whole(file, content)
    return library


def _check_one_architecture(cpus: Sequence[str]) -> None:
    first, *others = [TARGETS[cpu] for cpu in cpus]
    for other in others:
        if other.architecture != first.architecture:
            raise error(f"an object file is for one architecture, but {first.name} and {other.name} are of two")


def _input(inspected: InspectedModel, name: str) -> TensorSpec:
    if name not in inspected.inputs:
        raise error(f"the input {name!r} declares no shape: give one, as in --shape 1,3,224,224")
    spec = inspected.inputs[name]
    check_size(spec)
    _check_numbers(f"the input {name!r}", spec)
    return spec


def _constant(inspected: InspectedModel, name: str, value: object) -> Array:
    spec = _input(inspected, inspected.input_name(name))
    array = convert(f"the constant {name!r}", np.asarray(value), spec.dtype)
    if array.size != spec.size:
        raise error(f"the constant {name!r} has {array.size} values, but that input is {spell(spec.shape)}")
    return array.reshape(spec.shape)


def _check_numbers(what: str, spec: TensorSpec) -> None:
    if spec.dtype.hasobject or spec.dtype.kind in "SU":
        raise error(f"{what} holds text or a sequence, but a library takes and gives only tensors of numbers")
