"""Carrying specs forward through a graph, without running it and without Numba.

`measure` and `infer` take one step, for callers that walk the nodes themselves. `infer_specs` takes them all.
"""

from collections.abc import Mapping, MutableMapping, Sequence

from cvdnn_layers.base import TensorSpec, blaming, error
from cvdnn_onnx.graph import SMALL, Graph, Node

Specs = dict[str, TensorSpec]


def stored_specs(graph: Graph) -> Specs:
    """Those of its constants, with their values."""
    return {name: TensorSpec.of(array) for name, array in graph.constants.items()}


def can_infer(node: Node, specs: Mapping[str, TensorSpec]) -> bool:
    """Whether its outputs' shapes follow from what is known."""
    if not node.layer or node.layer.data_dependent or any(name and name not in specs for name in node.inputs):
        return False
    return all(specs[name].value is not None for name in node.value_inputs())


def measure(node: Node, specs: MutableMapping[str, TensorSpec], limited: bool = False) -> None:
    """Add the node's outputs to `specs`, and compute nothing. If `limited`, a tensor beyond the limits is refused."""
    specs.update(node.named(_outputs(node, specs, limited)))


def infer(node: Node, specs: MutableMapping[str, TensorSpec], limited: bool = False) -> None:
    """`measure`, and add the outputs' values too if they are small and follow from known ones."""
    outputs = _outputs(node, specs, limited)
    layer = node.layer
    operands = node.operands(specs)
    is_known = layer.deterministic and not layer.shape_only and all(x.value is not None for x in operands if x)
    if is_known and all(y.size <= SMALL for y in outputs):
        with blaming(node):
            values = layer.evaluate(*[x.value if x else None for x in operands])
        outputs = [TensorSpec.of(y) for y in values]
    specs.update(node.named(outputs))


def _outputs(node: Node, specs: Mapping[str, TensorSpec], limited: bool) -> Sequence[TensorSpec]:
    if any(specs[name].value is None for name in node.value_inputs()):
        raise error(f"{node.label}: its output's shape depends on data")
    return node.infer(node.operands(specs), limited)


def infer_specs(graph: Graph, inputs: Mapping[str, TensorSpec]) -> tuple[Specs, dict[Node, str]]:
    """The specs that follow from these inputs, and the refusals met on the way.

    A tensor is left out if its shape depends on data, on a missing input or on a refused node.
    """
    specs = stored_specs(graph) | dict(inputs)
    refusals = {}
    for node in graph.nodes:
        try:
            if can_infer(node, specs):
                infer(node, specs, limited=True)
        except error as refusal:
            refusals[node] = str(refusal)
    return specs, refusals
