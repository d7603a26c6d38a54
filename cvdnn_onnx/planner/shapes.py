"""Every tensor's spec in an imported graph, without running it and without Numba."""

from collections.abc import Mapping

from cvdnn_layers.base import TensorSpec, blaming, error
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.planner.keys import SMALL

Specs = dict[str, TensorSpec]


def can_infer(node: Node, specs: Specs) -> bool:
    """Whether its outputs' shapes follow from what is known."""
    if not node.layer or node.layer.data_dependent or any(name and name not in specs for name in node.inputs):
        return False
    return all(specs[name].value is not None for name in node.value_inputs())


def infer(node: Node, specs: Specs, limited: bool = False) -> None:
    """Add the node's outputs to `specs`, with their values if those are small and follow from sizes alone."""
    if any(specs[name].value is None for name in node.value_inputs()):
        raise error(f"{node.label}: its output's shape depends on data")
    layer, given = node.layer, node.operands(specs)
    outputs = node.infer(given, limited)
    known = layer.deterministic and not layer.shape_only and all(x.value is not None for x in given if x)
    if known and all(y.size <= SMALL for y in outputs):
        with blaming(node):
            outputs = [TensorSpec.of(y) for y in layer.evaluate(*[x.value if x else None for x in given])]
    specs.update((name, spec) for name, spec in zip(node.outputs, outputs) if name)


def infer_specs(graph: Graph, inputs: Mapping[str, TensorSpec]) -> tuple[Specs, dict[Node, str]]:
    """The specs that follow from these inputs, and the refusals met on the way.

    A tensor is left out if its shape depends on data, on a missing input or on a refused node.
    """
    specs = {name: TensorSpec.of(array) for name, array in graph.constants.items()} | dict(inputs)
    refusals = {}
    for node in graph.nodes:
        try:
            if can_infer(node, specs):
                infer(node, specs, limited=True)
        except error as refusal:
            refusals[node] = str(refusal)
    return specs, refusals
