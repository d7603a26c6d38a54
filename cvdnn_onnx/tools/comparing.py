"""Running a model here and in another engine, layer by layer."""

import os
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, error
from cvdnn_onnx.graph import Node
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.importer import Source
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.describing import describe_layer
from cvdnn_onnx.tools.dialects import spell_shift
from cvdnn_onnx.tools.difference import find_shift, is_rounding, relative_error
from cvdnn_onnx.tools.isolating import OURS, Pieces, Probe
from cvdnn_onnx.tools.losses import measure_losses
from cvdnn_onnx.tools.outcomes import Comparison, Difference, Outcome
from cvdnn_onnx.tools.subject import InspectedModel, Shapes, spell

Tensors = dict[str, Array]
Makers = dict[str, Node]  # by tensor
ENGINES = (*peers.PACKAGES, OURS)
ROUNDED_TYPES = "Convolution", "Deconvolution", "MatMul", "Gemm"


@guarded
def compare(
    model: Source,
    against: Source = "opencv",
    inputs: Array | Mapping[str, Array] | None = None,
    shapes: Shapes = None,
    seed: int = 0,
    tolerance: float | None = None,
    target: str = "cpu",
) -> Comparison:
    """Find the first layer on which "opencv", "onnxruntime" or "openvino" differs from this package.

    Inputs that are not given are random. `tolerance` is a share of a tensor's largest value: by default 1e-3,
    or 1e-2 in 16 bits. Our side runs on `target`: "cpu", "cpu16" or "cuda". Against "float32", this package on
    its default target, the result tells what "cpu16" costs. Against another model, the float one that this was
    quantized from, it tells what that cost in `outputs`, and where in `layers`.
    """
    engine = against if isinstance(against, str) and against in ENGINES else None
    if not engine and isinstance(against, str) and not os.path.exists(os.path.expanduser(against)):
        raise error(f"against is {against!r}, but must be one of {', '.join(ENGINES)}, or a model's file")
    inspected = InspectedModel(model, shapes, target)
    feeds = inspected.feeds(inspected.by_input(inputs), seed)
    if engine:
        return _against_engine(inspected, engine, feeds, 1e-2 if tolerance is None and target == "cpu16" else tolerance)
    report = measure_losses(inspected, InspectedModel(against), feeds, tolerance)
    if inputs is None or not len(inputs):
        report.notes.append("the input is noise, which the scales were not chosen for: give real data with --input")
    return report


def _against_engine(inspected: InspectedModel, engine: str, feeds: Tensors, tolerance: float | None) -> Comparison:
    notes = inspected.warnings + inspected.notes
    makers, random = _comparable(inspected)
    if random:
        notes.append(f"{random} layers depend on random numbers, and are not compared")
    if not makers:
        raise error("no layer can be compared: each is constant or depends on random numbers")

    search = _Search(inspected, engine, feeds, makers, tolerance)
    search.run()
    layers = search.layers
    refusal = search.whole.refusal
    if not refusal and len(layers) < len(makers):
        notes.append(f"{engine} does not give {len(makers) - len(layers)} of the inner tensors")
    tiny = [layer.name for layer in layers if not layer.differs and (layer.error or 0) > search.tolerance]
    if tiny:
        notes.append(f"{len(tiny)} above the tolerance, such as {tiny[0]!r}, differ by less than 1e-6 and pass")
    return Comparison(
        ok=not (search.first or refusal),
        engine=search.whole.engine or engine,
        tolerance=search.tolerance,
        first=search.first,
        refusal=refusal,
        layers=layers,
        notes=notes,
        arrays=search.arrays,
        culprit=search.culprit,
        worst=max([loss for loss in search.losses if loss.error], key=_distance, default=None),
    )


class _Trial(NamedTuple):
    """What both engines make of the same inputs to one layer, and what follows from that."""

    origin: str
    ours: Array | None = None
    theirs: Array | None = None


class _Search:
    """Goes through the tensors a batch at a time, and keeps only what the report needs."""

    def __init__(
        self, inspected: InspectedModel, engine: str, feeds: Tensors, makers: Makers, tolerance: float | None
    ) -> None:
        self.inspected = inspected
        self.makers = makers
        self.pieces = Pieces(inspected, feeds, list(makers))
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
        outcome = self.outcome(name, y, other)
        self.layers.append(outcome)
        if self.probe.engine == OURS and outcome.type in ROUNDED_TYPES and name in theirs:
            self.losses.append(self.outcome(name, self.pieces.alone(name, theirs), theirs[name]))
        if not self.first:
            self.arrays = y, other
        if not outcome.differs or self.culprit:
            return
        trial = _Trial("here") if other is None else self.try_alone(name, ours, theirs)
        if self.first and trial.origin != "here":
            return
        if self.first and trial.ours is not None:  # leave out what it inherits
            y, other = trial.ours, trial.theirs
        diagnosis = _diagnose(y, None if other is None else _with_rank(other, y), self.tolerance)
        error_alone = None if trial.ours is None else self.outcome(name, trial.ours, trial.theirs).error
        layer = describe_layer(self.inspected, self.makers[name])
        difference = Difference(layer, outcome, *diagnosis, trial.origin, error_alone)
        self.first = self.first or difference
        if trial.origin == "here":
            self.culprit = difference

    def try_alone(self, name: str, ours: Tensors, theirs: Tensors) -> _Trial:
        """Run a layer that differs on their inputs."""
        if name not in theirs:
            return _Trial("unknown")
        if not self.differs(name, ours[name], theirs):
            return _Trial("fusion")
        try:
            alone = self.pieces.alone(name, theirs)
        except error:
            return _Trial("unknown")
        if not self.differs(name, alone, theirs):
            return _Trial("earlier", alone, theirs[name])
        # They may not have made it of the inputs that they showed: a Conv and its QuantizeLinear run as one step.
        their_alone = self.probe.alone(name, self.pieces.operands(name, theirs))
        if their_alone is not None and not self.outcome(name, alone, their_alone).differs:
            return _Trial("fusion", alone, their_alone)
        return _Trial("here", alone, theirs[name])

    def differs(self, name: str, y: Array, theirs: Tensors) -> bool:
        return self.outcome(name, y, theirs[name]).differs

    def outcome(self, name: str, ours: Array, theirs: Array | None) -> Outcome:
        node = self.makers[name]
        theirs = None if theirs is None else _with_rank(theirs, ours)
        if theirs is None or theirs.shape != ours.shape:
            return Outcome(node.name, node.type, name, ours.shape, getattr(theirs, "shape", None), None, True)
        apart = relative_error(ours, theirs)
        differs = apart > self.tolerance and not is_rounding(ours, theirs, self.tolerance)
        return Outcome(node.name, node.type, name, ours.shape, theirs.shape, apart, differs)


def _comparable(inspected: InspectedModel) -> tuple[Makers, int]:
    """The tensors that depend on the inputs' values and on no random number, and how many layers do depend on one."""
    graph = inspected.graph
    random: set[str] = set()
    makers: Makers = {}
    skipped = 0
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
