"""Running a model here and in another engine, layer by layer."""

from __future__ import annotations

import tempfile
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_onnx.graph import Node
from cvdnn_onnx.importer import Source
from cvdnn_onnx.importer.wiring import reads
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.describing import describe_layer
from cvdnn_onnx.tools.dialects import spell_shift
from cvdnn_onnx.tools.difference import find_shift, relative_error
from cvdnn_onnx.tools.editing import declaration, redeclare, serialized
from cvdnn_onnx.tools.subject import Shapes, Subject, make_net, spell, walk


@dataclass(frozen=True)
class Outcome:
    """One output of one layer, in both engines."""

    name: str
    type: str
    tensor: str
    shape: tuple[int, ...]
    their_shape: tuple[int, ...] | None  # None if they refused it
    error: float | None  # the largest difference over the largest value; None if the shapes differ
    differs: bool


@dataclass(frozen=True)
class Difference:
    layer: dict[str, Any]  # as `dump --json` gives it
    outcome: Outcome
    cause: str  # "size", "shift", "values" or "refusal"
    explanation: str
    shift: tuple[int, ...] | None = None  # of their picture against ours, if that makes the common part agree


@dataclass(frozen=True)
class Comparison:
    ok: bool  # the engines agree
    engine: str  # with its version
    tolerance: float
    first: Difference | None
    refusal: str  # what the other engine said, if it refused the model or crashed
    layers: list[Outcome]
    notes: list[str]
    # Ours and theirs at the first layer that differs, else at the last.
    arrays: tuple[Array, Array | None] = field(repr=False, compare=False)


def compare(
    model: Source,
    against: str = "opencv",
    inputs: Array | Mapping[str, Array] | None = None,
    shapes: Shapes = None,
    seed: int = 0,
    tolerance: float | None = None,
    target: str = "cpu",
) -> Comparison:
    """Find the first layer on which "opencv", "onnxruntime" or "openvino" differs from this package.

    Inputs that are not given are random. `tolerance` is a share of a tensor's largest value: by default 1e-3,
    or 1e-2 for a model in half precision. Our side runs on `target`, "cpu" or "cuda".
    """
    if against not in peers.PACKAGES:
        raise error(f"the engine is {against!r}, but must be one of {', '.join(peers.PACKAGES)}")
    subject = Subject(model, shapes)
    keyed: Mapping[Any, Any] = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {0: inputs}
    feeds = subject.feeds({subject.input_name(key): x for key, x in keyed.items()}, seed)
    graph, notes = subject.graph, subject.warnings + subject.notes
    makers, random = _comparable(subject)
    if random:
        notes.append(f"{random} layers depend on random numbers, and are not compared")
    if not makers:
        raise error("no layer can be compared: each is constant or depends on random numbers")

    net, names = make_net(graph, target), list(makers)
    ours = dict(zip(names, net.forward(feeds, names)))
    # Asking for inner tensors keeps an engine from fusing, so the outputs come from a run of the model as it is.
    if outputs := [name for name in graph.outputs if name in makers]:
        ours.update(zip(outputs, net.forward(feeds, outputs)))
    subject.specs.update((name, TensorSpec(y.shape, y.dtype)) for name, y in ours.items())
    whole, theirs, refused = _ask(subject, against, feeds, names)
    theirs.update((name, y) for name, y in whole.tensors.items() if name in makers)
    if refused and not whole.refusal:
        notes.append(f"{against} runs the model, but does not give the inner tensors from {refused!r} on")
    if tolerance is None:
        tolerance = 1e-2 if any(y.dtype.name.endswith("float16") for y in ours.values()) else 1e-3

    layers, first = [], None
    for name in [name for name in names if name in theirs or (whole.refusal and name == refused)]:
        node, y, other = makers[name], ours[name], theirs.get(name)
        if other is not None and y.ndim < 2 and other.size == y.size:  # OpenCV 4 has no rank below 2
            other = theirs[name] = other.reshape(y.shape)
        their_shape = None if other is None else other.shape
        apart = relative_error(y, theirs[name]) if their_shape == y.shape else None
        layers.append(
            Outcome(node.name, node.type, name, y.shape, their_shape, apart, apart is None or apart > tolerance)
        )
        if layers[-1].differs and not first:
            first = Difference(describe_layer(subject, node), layers[-1], *_diagnose(y, other, tolerance))
    shown = first.outcome.tensor if first else layers[-1].tensor if layers else names[-1]
    ok, arrays = not (first or whole.refusal), (ours[shown], theirs.get(shown))
    return Comparison(ok, whole.engine or against, tolerance, first, whole.refusal, layers, notes, arrays)


def _comparable(subject: Subject) -> tuple[dict[str, Node], int]:
    """The tensors that depend on the inputs' values and on no random number, and how many layers do depend on one."""
    graph, random, makers, skipped = subject.graph, set[str](), dict[str, Node](), 0
    in_file = {name for node in subject.model.proto.graph.node for name in node.output}  # and not inside a function
    wanted = in_file & {*subject.varying, *graph.outputs}
    for node in graph.nodes:
        inside = [node, *[inner for branch in node.branches for inner in walk(branch)]]
        if not all(inner.layer.deterministic for inner in inside) or not random.isdisjoint(node.inputs):
            random.update(filter(None, node.outputs))
            skipped += 1
            continue
        makers.update((name, node) for name in node.outputs if name in wanted)
    return makers, skipped


def _ask(
    subject: Subject, engine: str, feeds: Mapping[str, Array], names: Sequence[str]
) -> tuple[peers.Answer, dict[str, Array], str]:
    """Their answer for the whole model, as many inner tensors as they give, and the first that they refuse."""
    proto = subject.model.inlined()
    if redeclare(proto.graph.input, subject.inputs, sized=True):
        redeclare([*proto.graph.output, *proto.graph.value_info], subject.specs)
    with tempfile.TemporaryDirectory() as folder:

        def run(model: onnx.ModelProto) -> peers.Answer:
            (path := Path(folder, "model.onnx")).write_bytes(serialized(model))
            read = {value.name: feeds[value.name] for value in model.graph.input if value.name in feeds}
            try:
                return peers.run_apart(engine, path, read, [value.name for value in model.graph.output])
            except ImportError as fault:
                raise error(f"{engine} cannot be loaded ({fault}): pip install {peers.PACKAGES[engine]}") from None

        @cache
        def up_to(count: int) -> peers.Answer:
            return run(_exposing(proto, subject, names[:count])) if count else peers.Answer({})

        whole, count = run(proto), len(names)
        if up_to(count).refusal:
            count = bisect_left(range(1, count), True, key=lambda count: bool(up_to(count).refusal))
        whole = whole._replace(engine=whole.engine or up_to(count).engine)
        return whole, dict(up_to(count).tensors), "".join(names[count : count + 1])


def _exposing(proto: onnx.ModelProto, subject: Subject, names: Sequence[str]) -> onnx.ModelProto:
    """The part of the model that computes these tensors, with them as its outputs."""
    part = onnx.ModelProto()
    part.CopyFrom(proto)
    graph, needed, pending = part.graph, set(), list(names)
    makers = {name: node for node in proto.graph.node for name in node.output}
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += reads(makers[name]) if name in makers else []
    del graph.node[:]
    graph.node.extend(node for node in proto.graph.node if not needed.isdisjoint(node.output))
    for values in graph.input, graph.initializer:
        for index in reversed([index for index, value in enumerate(values) if value.name not in needed]):
            del values[index]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(declaration(name, subject.specs[name]) for name in names)
    return part


def _diagnose(ours: Array, theirs: Array | None, tolerance: float) -> tuple[str, str, tuple[int, ...] | None]:
    if theirs is None:
        return "refusal", "the other engine refuses the model from this layer on", None
    shift = find_shift(ours, theirs, tolerance)
    if ours.shape != theirs.shape:
        rest = "" if shift is None else "; where they overlap, the values agree"
        rest += f", with theirs {spell_shift(shift)}" if shift and any(shift) else ""
        return "size", f"their size is {spell(theirs.shape)}, not {spell(ours.shape)}{rest}", shift
    if shift:
        return "shift", f"theirs has the same values, {spell_shift(shift)}", shift
    return "values", f"the values differ by up to {relative_error(ours, theirs):.2g} of the largest", None
