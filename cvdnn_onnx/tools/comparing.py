"""Running a model here and in another engine, layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, error
from cvdnn_onnx.graph import Node
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.importer import Source
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.describing import LayerRecord, describe_layer
from cvdnn_onnx.tools.dialects import spell_shift
from cvdnn_onnx.tools.difference import find_shift, is_rounding, relative_error
from cvdnn_onnx.tools.isolating import OURS, Pieces, Probe
from cvdnn_onnx.tools.subject import InspectedModel, Shapes, spell

Tensors = dict[str, Array]
Makers = dict[str, Node]  # by tensor
ROUNDED_TYPES = "Convolution", "Deconvolution", "MatMul", "Gemm"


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
    layer: LayerRecord  # as `dump --json` gives it
    outcome: Outcome
    cause: str  # "size", "shift", "values" or "refusal"
    explanation: str
    shift: tuple[int, ...] | None = None  # of their picture against ours, if that makes the common part agree
    # "here" if our layer makes something else of their inputs, "earlier" if it then agrees, "fusion" if a model's
    # output differs only when the model runs whole, and "unknown" if the layer could not be run alone.
    origin: str = "unknown"
    error_alone: float | None = None  # on their inputs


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
    culprit: Difference | None = None  # the first layer whose origin is "here": `first`, a later one or none
    worst: Outcome | None = None  # against "float32": the layer that loses most, on exact inputs


@guarded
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
    or 1e-2 in 16 bits. Our side runs on `target`: "cpu", "cpu16" or "cuda". Against "float32", this package on
    its default target, the result tells what "cpu16" costs.
    """
    if against not in (*peers.PACKAGES, OURS):
        raise error(f"the engine is {against!r}, but must be one of {', '.join(peers.PACKAGES)}, {OURS}")
    inspected = InspectedModel(model, shapes, target)
    keyed: Mapping[Any, Array] = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {0: inputs}
    feeds = inspected.feeds({inspected.input_name(key, keyed): x for key, x in keyed.items()}, seed)
    notes = inspected.warnings + inspected.notes
    makers, random = _comparable(inspected)
    if random:
        notes.append(f"{random} layers depend on random numbers, and are not compared")
    if not makers:
        raise error("no layer can be compared: each is constant or depends on random numbers")

    search = _Search(inspected, against, feeds, makers, 1e-2 if tolerance is None and target == "cpu16" else tolerance)
    search.run()
    layers, whole, first, tolerance = search.layers, search.whole, search.first, search.tolerance
    if not whole.refusal and len(layers) < len(makers):
        notes.append(f"{against} does not give {len(makers) - len(layers)} of the inner tensors")
    if tiny := [layer.name for layer in layers if not layer.differs and (layer.error or 0) > tolerance]:
        notes.append(f"{len(tiny)} above the tolerance, such as {tiny[0]!r}, differ by less than 1e-6 and pass")
    ok, engine = not (first or whole.refusal), whole.engine or against
    worst = max([loss for loss in search.losses if loss.error], key=_distance, default=None)
    return Comparison(ok, engine, tolerance, first, whole.refusal, layers, notes, search.arrays, search.culprit, worst)


class _Search:
    """Goes through the tensors a batch at a time, and keeps only what the report needs."""

    def __init__(
        self, inspected: InspectedModel, engine: str, feeds: Tensors, makers: Makers, tolerance: float | None
    ) -> None:
        self.inspected, self.makers, self.pieces = inspected, makers, Pieces(inspected, feeds, list(makers))
        # Asking for inner tensors keeps an engine from fusing, so the outputs come from a run of the model as it is.
        outputs = [name for name in inspected.graph.outputs if name in makers]
        self.outputs = self.pieces.run(outputs) if outputs else {}
        halves = any(inspected.specs[name].dtype.name.endswith("float16") for name in makers if name in inspected.specs)
        self.tolerance = (1e-2 if halves else 1e-3) if tolerance is None else tolerance
        self.probe = Probe(inspected, engine, feeds)
        self.whole = self.probe.run()
        self.layers: list[Outcome] = []
        self.losses: list[Outcome] = []
        self.arrays: tuple[Array, Array | None] = next(iter(self.outputs.values()), np.zeros(0)), None
        self.first: Difference | None = None
        self.culprit: Difference | None = None

    def run(self) -> None:
        refused = ""  # the tensor that the engine would not show. It may still run the model, so the outputs count.
        for names, needed in self.pieces.batches():
            ours, theirs = Tensors(), Tensors()  # this frees the batch before
            if not refused:
                ours = self.pieces.run(needed)
                theirs, refused = self.probe.as_far_as_possible(needed)
            for index, name in enumerate(names):
                inner = name in theirs and name not in self.outputs
                if inner and not self.first and self.differs(name, ours[name], theirs):
                    self.ask_again(name, [] if refused else names[:index], ours, theirs)
                self.visit(name, ours, theirs, refused=name == refused and bool(self.whole.refusal))

    def ask_again(self, name: str, earlier: list[str], ours: Tensors, theirs: Tensors) -> None:
        """An engine may fuse a tensor away even when asked for it, but not a model's only output.

        Asked that way it may fuse other layers, so the closer of its two answers counts. If that still differs, the
        tensors just before it, which the engine did not give, are visited first.
        """
        answers = self.probe.run([name]).tensors.get(name, theirs[name]), theirs[name]
        theirs[name] = min(answers, key=lambda y: _distance(self.outcome(name, ours[name], y)))
        if self.differs(name, ours[name], theirs):
            for hidden in reversed([*takewhile(lambda other: other not in theirs, reversed(earlier))]):
                theirs.update(self.probe.run([hidden]).tensors)
                self.visit(hidden, ours, theirs)

    def visit(self, name: str, ours: Tensors, theirs: Tensors, refused: bool = False) -> None:
        whole = name in self.whole.tensors
        y, other = (self.outputs[name], self.whole.tensors[name]) if whole else (ours.get(name), theirs.get(name))
        if y is None or other is None and not refused:
            return
        self.layers.append(outcome := self.outcome(name, y, other))
        if self.probe.engine == OURS and outcome.type in ROUNDED_TYPES and name in theirs:
            self.losses.append(self.outcome(name, self.pieces.alone(name, theirs), theirs[name]))
        if not self.first:
            self.arrays = y, other
        if not outcome.differs or self.culprit:
            return
        origin, alone = ("here", None) if other is None else self.origin(name, ours, theirs)
        if not self.first or origin == "here":
            if self.first and alone is not None:  # leave out what it inherits
                y, other = alone, theirs[name]
            diagnosis = _diagnose(y, None if other is None else _with_rank(other, y), self.tolerance)
            error_alone = None if alone is None else self.outcome(name, alone, theirs[name]).error
            layer = describe_layer(self.inspected, self.makers[name])
            found = Difference(layer, outcome, *diagnosis, origin, error_alone)
            self.first, self.culprit = self.first or found, found if origin == "here" else None

    def origin(self, name: str, ours: Tensors, theirs: Tensors) -> tuple[str, Array | None]:
        """Also what our layer makes of their inputs."""
        if name not in theirs:
            return "unknown", None
        if not self.differs(name, ours[name], theirs):
            return "fusion", None
        try:
            alone = self.pieces.alone(name, theirs)
        except error:
            return "unknown", None
        if not self.differs(name, alone, theirs):
            return "earlier", alone
        if self.first:  # past that layer, nothing has shown that these tensors were not fused away
            asked = [*self.pieces.sources(name, theirs), name]
            again = theirs | {key: y for tensor in asked for key, y in self.probe.run([tensor]).tensors.items()}
            if not self.differs(name, self.pieces.alone(name, again), again):
                return "earlier", None
        return "here", alone

    def differs(self, name: str, y: Array, theirs: Tensors) -> bool:
        return self.outcome(name, y, theirs[name]).differs

    def outcome(self, name: str, ours: Array, theirs: Array | None) -> Outcome:
        node, theirs = self.makers[name], None if theirs is None else _with_rank(theirs, ours)
        if theirs is None or theirs.shape != ours.shape:
            return Outcome(node.name, node.type, name, ours.shape, getattr(theirs, "shape", None), None, True)
        apart = relative_error(ours, theirs)
        differs = apart > self.tolerance and not is_rounding(ours, theirs, self.tolerance)
        return Outcome(node.name, node.type, name, ours.shape, theirs.shape, apart, differs)


def _comparable(inspected: InspectedModel) -> tuple[Makers, int]:
    """The tensors that depend on the inputs' values and on no random number, and how many layers do depend on one."""
    graph, random, makers, skipped = inspected.graph, set[str](), dict[str, Node](), 0
    in_file = {name for node in inspected.model.proto.graph.node for name in node.output}  # and not inside a function
    wanted = in_file & {*inspected.varying, *graph.outputs}
    for node in graph.nodes:
        inside = [node, *[inner for branch in node.branches for inner in branch.walk()]]
        if not all(inner.layer and inner.layer.deterministic for inner in inside) or not random.isdisjoint(node.inputs):
            random.update(filter(None, node.outputs))
            skipped += 1
            continue
        tensors = [name for name in node.outputs if name in graph.dtypes or not node.layer.data_dependent]
        makers.update((name, node) for name in tensors if name in wanted)  # a sequence has no type, so it is left out
    return makers, skipped


def _distance(outcome: Outcome) -> float:
    return np.inf if outcome.error is None else outcome.error


def _with_rank(theirs: Array, ours: Array) -> Array:
    """OpenCV 4 has no rank below 2."""
    return theirs.reshape(ours.shape) if ours.ndim < 2 and theirs.size == ours.size else theirs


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
