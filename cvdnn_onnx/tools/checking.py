"""Everything that keeps a model from running, and every node on which engines disagree."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from cvdnn_layers.base import Shape, TensorSpec, error
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.importer import Source, load_model
from cvdnn_onnx.runtime.fixed_sizes import as_exported
from cvdnn_onnx.specs import stored_specs
from cvdnn_onnx.tools.dialects import Case, misreadings
from cvdnn_onnx.tools.subject import GUESSES, InspectedModel, Shapes, fitting_input


@dataclass(frozen=True)
class Finding:
    name: str
    type: str
    severity: str  # "error" if the model cannot run because of it, else "warning"
    message: str
    engines: dict[str, str] = field(default_factory=dict)  # what each engine that misreads the node does
    beyond_opencv4: bool = False  # `fix` cannot make OpenCV 4 read it


@dataclass(frozen=True)
class Check:
    ok: bool  # the model can run
    layer_count: int
    layers: list[Finding]  # the errors first
    notes: list[str]


@guarded
def check(model: Source, shapes: Shapes = None) -> Check:
    """List the nodes that cannot run, and the ConvTranspose nodes that other engines read differently.

    `shapes` is the first input's shape, or a dict of shapes by input name.
    """
    loaded = load_model(model)
    try:
        inspected = InspectedModel(loaded)
    except error as fault:  # such as a cycle, which leaves no graph to go through
        graph = loaded.proto.graph
        return Check(False, len(graph.node), [Finding(graph.name, "graph", "error", str(fault))], [])
    findings = []
    if shapes is not None and len(shapes):
        inspected.resize(shapes)
        try:
            if not inspected.takes_whole_batch():  # each item runs at the declared size of the batch
                inspected.resize({name: _one_item(inspected, name) for name in inspected.given})
        except error as refusal:
            if not inspected.refusals:
                findings.append(Finding(loaded.proto.graph.name, "graph", "error", str(refusal)))
    findings += _findings(inspected, inspected.graph, inspected.specs)
    findings.sort(key=lambda finding: finding.severity)
    ok = all(finding.severity != "error" for finding in findings)
    return Check(ok, len(list(inspected.graph.walk())), findings, inspected.notes)


def _one_item(inspected: InspectedModel, name: str) -> Shape:
    given = inspected.given[name]
    return as_exported(inspected.graph.inputs[name].shape, given)[:1] + given[1:]


def _findings(inspected: InspectedModel, graph: Graph, outer: Mapping[str, TensorSpec]) -> Iterator[Finding]:
    specs = with_constants(graph, outer)
    for node in graph.nodes:
        label = f"{node.label}: "
        for warning in inspected.node_warnings:
            if warning.node == node.name:
                yield Finding(node.name, node.type, "warning", warning.advice)
        if node.problem:
            yield Finding(node.name, node.type, "error", node.problem)
        elif refusal := inspected.refusals.get(node, "").removeprefix(label):
            if _refused_at_any_size(inspected, node):
                yield Finding(node.name, node.type, "error", refusal)
            else:
                yield Finding(node.name, node.type, "warning", f"it refuses the size that was picked: {refusal}")
        else:
            try:
                case = case_of(inspected, node, specs)
            except error as fault:
                yield Finding(node.name, node.type, "error", str(fault).removeprefix(label))
            else:
                engines = misreadings(case) if case else {}
                if case and engines:
                    message = "engines read it differently"
                    yield Finding(node.name, node.type, "warning", message, engines, case.beyond_opencv4)
        for branch in node.branches:
            yield from _findings(inspected, branch, specs)


def _refused_at_any_size(inspected: InspectedModel, node: Node) -> bool:
    """A refusal that reads the same whatever size is guessed is the model's fault, not the guess's."""
    messages = set()
    for _, specs, refusals in inspected.attempts:
        message = refusals.get(node)
        if message and isinstance(node.layer, Convolution) and node.inputs[0] in specs:
            shape = specs[node.inputs[0]].shape
            message = message.replace(str(shape), str(shape[:2]))
        if message or node.outputs[0] in specs:
            messages.add(message)
    return len(messages) == 1


def with_constants(graph: Graph, specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {**specs, **stored_specs(graph)}


def case_of(inspected: InspectedModel, node: Node, specs: Mapping[str, TensorSpec]) -> Case | None:
    """A deconvolution's geometry. Any convolution is validated on the way, on a stand-in if its input is unknown."""
    stand_in = fitting_input(node, specs, GUESSES[1])
    if not isinstance(node.layer, Convolution) or not stand_in:
        return None
    weights = specs[node.inputs[1]]
    x = specs.get(node.inputs[0]) or TensorSpec(stand_in, weights.dtype)
    if all(name in specs for name in node.inputs[2:] if name):
        node.infer([x, *[specs.get(name) for name in node.inputs[1:]]])
    if not node.layer.transposed:
        return None
    return Case(
        node.layer.geometry(x.rank - 2),
        node.layer.axes(x.shape, weights.shape),
        has_pads="pad_l" in node.params,
        grouped=node.layer.group > 1,
        fed_weights=not inspected.varying.isdisjoint(node.inputs[1:]),
        dynamic=any(inspected.open_axes(name) != [] for name in inspected.graph.inputs),
    )
