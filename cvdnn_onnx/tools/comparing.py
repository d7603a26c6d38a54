"""Running a model here and in another engine, layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_onnx.graph import Node
from cvdnn_onnx.importer import Source
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.describing import LayerRecord, describe_layer
from cvdnn_onnx.tools.dialects import spell_shift
from cvdnn_onnx.tools.difference import find_shift, is_rounding, relative_error
from cvdnn_onnx.tools.inspected import InspectedModel, Shapes, spell, walk
from cvdnn_onnx.tools.probing import Probe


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
    inspected = InspectedModel(model, shapes, target)
    keyed: Mapping[Any, Array] = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {0: inputs}
    feeds = inspected.feeds({inspected.input_name(key, keyed): x for key, x in keyed.items()}, seed)
    graph, notes = inspected.graph, inspected.warnings + inspected.notes
    makers, random = _comparable(inspected)
    if random:
        notes.append(f"{random} layers depend on random numbers, and are not compared")
    if not makers:
        raise error("no layer can be compared: each is constant or depends on random numbers")

    net, names = inspected.net(), list(makers)
    ours = dict(zip(names, net.forward(feeds, names)))
    # Asking for inner tensors keeps an engine from fusing, so the outputs come from a run of the model as it is.
    if outputs := [name for name in graph.outputs if name in makers]:
        ours.update(zip(outputs, net.forward(feeds, outputs)))
    inspected.specs.update((name, TensorSpec(y.shape, y.dtype)) for name, y in ours.items())
    if tolerance is None:
        tolerance = 1e-2 if any(y.dtype.name.endswith("float16") for y in ours.values()) else 1e-3
    probe = Probe(inspected, against, feeds)
    whole, (theirs, refused) = probe.run(), probe.as_far_as_possible(names)
    theirs.update(whole.tensors)

    def outcome(name: str) -> Outcome:
        return _outcome(makers[name], name, ours[name], theirs.get(name), tolerance)

    # An engine may fuse a tensor away even so. None can do that to a model's only output, so ask again that way.
    for index, name in enumerate(names):
        if name in theirs and outcome(name).differs:
            theirs.update({} if name in outputs else probe.run([name]).tensors)
            if outcome(name).differs:
                for missing in takewhile(lambda earlier: earlier not in theirs, [] if refused else names[:index][::-1]):
                    theirs.update(probe.run([missing]).tensors)
                break
    layers = [outcome(name) for name in names if name in theirs or (whole.refusal and name == refused)]
    if not whole.refusal and len(layers) < len(names):
        notes.append(f"{against} does not give {len(names) - len(layers)} of the inner tensors")
    if tiny := [layer.name for layer in layers if not layer.differs and (layer.error or 0) > tolerance]:
        notes.append(f"{len(tiny)} above the tolerance, such as {tiny[0]!r}, differ by less than 1e-6 and pass")

    first = None
    if found := next((layer for layer in layers if layer.differs), None):
        other = None if found.their_shape is None else theirs[found.tensor].reshape(found.their_shape)
        layer = describe_layer(inspected, makers[found.tensor])
        first = Difference(layer, found, *_diagnose(ours[found.tensor], other, tolerance))
    shown = first.outcome.tensor if first else layers[-1].tensor if layers else names[-1]
    ok, arrays = not (first or whole.refusal), (ours[shown], theirs.get(shown))
    return Comparison(ok, whole.engine or against, tolerance, first, whole.refusal, layers, notes, arrays)


def _comparable(inspected: InspectedModel) -> tuple[dict[str, Node], int]:
    """The tensors that depend on the inputs' values and on no random number, and how many layers do depend on one."""
    graph, random, makers, skipped = inspected.graph, set[str](), dict[str, Node](), 0
    in_file = {name for node in inspected.model.proto.graph.node for name in node.output}  # and not inside a function
    wanted = in_file & {*inspected.varying, *graph.outputs}
    for node in graph.nodes:
        inside = [node, *[inner for branch in node.branches for inner in walk(branch)]]
        if not all(inner.layer.deterministic for inner in inside) or not random.isdisjoint(node.inputs):
            random.update(filter(None, node.outputs))
            skipped += 1
            continue
        makers.update((name, node) for name in node.outputs if name in wanted)
    return makers, skipped


def _outcome(node: Node, tensor: str, ours: Array, theirs: Array | None, tolerance: float) -> Outcome:
    if theirs is not None and ours.ndim < 2 and theirs.size == ours.size:  # OpenCV 4 has no rank below 2
        theirs = theirs.reshape(ours.shape)
    if theirs is None or theirs.shape != ours.shape:
        return Outcome(node.name, node.type, tensor, ours.shape, getattr(theirs, "shape", None), None, True)
    apart = relative_error(ours, theirs)
    differs = apart > tolerance and not is_rounding(ours, theirs, tolerance)
    return Outcome(node.name, node.type, tensor, ours.shape, theirs.shape, apart, differs)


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
