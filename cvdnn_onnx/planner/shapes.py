"""Every tensor's spec in an imported graph, without running it and without Numba."""

from __future__ import annotations

from collections.abc import Mapping

from cvdnn_layers.base import TensorSpec, error
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.planner.keys import SMALL
from cvdnn_onnx.planner.segments import value_inputs


def infer_specs(graph: Graph, inputs: Mapping[str, TensorSpec]) -> tuple[dict[str, TensorSpec], dict[Node, str]]:
    """The specs that follow from these inputs, and the refusals met on the way.

    A tensor is left out if its shape depends on data, on a missing input or on a refused node.
    """
    specs = {name: TensorSpec.of(array) for name, array in graph.constants.items()} | dict(inputs)
    refusals = {}
    for node in graph.nodes:
        if node.layer is None or node.layer.data_dependent or any(name and name not in specs for name in node.inputs):
            continue
        if any(specs[name].value is None for name in value_inputs(node)):
            continue
        operands = [specs.get(name) for name in node.inputs]
        try:
            outputs = node.infer(operands)
            known = node.layer.deterministic and all(spec.value is not None for spec in operands if spec)
            if known and all(spec.size <= SMALL for spec in outputs):
                outputs = [TensorSpec.of(y) for y in node.evaluate([spec.value if spec else None for spec in operands])]
        except error as refusal:
            refusals[node] = str(refusal)
        else:
            specs.update((name, spec) for name, spec in zip(node.outputs, outputs) if name)
    return specs, refusals
