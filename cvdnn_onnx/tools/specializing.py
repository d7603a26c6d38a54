"""A graph for one set of sizes. Exporters write Ifs that only look at a shape, and those then have one answer."""

from collections.abc import Mapping
from dataclasses import replace

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.ops.control import Identity, If
from cvdnn_onnx.graph import Graph, Node, UniqueNames, prune
from cvdnn_onnx.specs import infer_specs


def with_constants(graph: Graph, values: Mapping[str, Array]) -> Graph:
    """These inputs always have these values."""
    inputs = {name: declared for name, declared in graph.inputs.items() if name not in values}
    return replace(graph, inputs=inputs, constants={**graph.constants, **values})


def specialized(graph: Graph, inputs: Mapping[str, TensorSpec]) -> Graph:
    """Shapes become constants, and an If whose condition follows from those becomes its branch."""
    while True:
        specs, _ = infer_specs(graph, inputs)
        values = {name: spec.value for name, spec in specs.items() if spec.value is not None}
        conditions = {node: values.get(node.inputs[0]) for node in graph.nodes if isinstance(node.layer, If)}
        decided = {node: value.item() for node, value in conditions.items() if value is not None and value.size == 1}
        if not decided:
            break
        for node, condition in decided.items():
            graph = _inlined(graph, node, node.branches[0 if condition else 1])
    measuring = {node for node in graph.nodes if node.layer and node.layer.shape_only and node.outputs[0] in values}
    shapes = {node.outputs[0]: values[node.outputs[0]] for node in measuring}
    nodes = tuple([node for node in graph.nodes if node not in measuring])
    return prune(replace(graph, nodes=nodes, constants={**graph.constants, **shapes}), graph.outputs)


def _inlined(graph: Graph, node: Node, branch: Graph) -> Graph:
    names = graph.names()
    node_names = UniqueNames(other.name for other in graph.nodes)
    renamed = {"": "", **dict(zip(branch.inputs, node.inputs[1:]))}
    for name in *branch.constants, *branch.makers:
        renamed[name] = names.fresh(name)
    inner = [
        replace(
            other,
            name=node_names.fresh(other.name),
            inputs=tuple([renamed[name] for name in other.inputs]),
            outputs=tuple([renamed[name] for name in other.outputs]),
        )
        for other in branch.nodes
    ]
    for result, output in zip(branch.outputs, node.outputs):
        inner.append(Node.of(node_names.fresh(node.name), Identity({}), [renamed[result]], [output]))
    at = graph.positions[node]
    return replace(
        graph,
        nodes=(*graph.nodes[:at], *inner, *graph.nodes[at + 1 :]),
        constants=dict(graph.constants) | {renamed[name]: array for name, array in branch.constants.items()},
        dtypes=graph.dtypes | {renamed[name]: dtype for name, dtype in branch.dtypes.items() if name in renamed},
    )


def with_distinct_outputs(graph: Graph) -> Graph:
    """An output that is listed again becomes a copy with a name of its own."""
    names = graph.names()
    nodes = list(graph.nodes)
    outputs: list[str] = []
    for name in graph.outputs:
        outputs.append(names.fresh(name) if name in outputs else name)
        if outputs[-1] != name:
            nodes.append(Node.of(outputs[-1], Identity({}), [name], outputs[-1:]))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
