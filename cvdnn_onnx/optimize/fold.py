"""Computing what needs no input, and computing nothing twice."""

from collections import Counter
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from cvdnn_layers.base import Layer, TensorSpec, error
from cvdnn_layers.constant import Constant
from cvdnn_layers.ops.casting import CastLike
from cvdnn_layers.ops.control import Control, Identity
from cvdnn_layers.ops.sequences import ContainerLayer, Wrap
from cvdnn_onnx.graph import Constants, Graph, Node, prune
from cvdnn_onnx.limits import LIMITS, beyond_plan_limit
from cvdnn_onnx.specs import can_infer, measure, stored_specs

AT_ONCE = 4096  # bytes: smaller constants may be shapes, which later nodes need in order to be measured


def fold_constants(graph: Graph, folded: MutableMapping[str, Constant], but: type[Layer] | None = None) -> Graph:
    """Run the nodes whose operands are all stored. `folded` offers earlier calls' results on this model, and gets ours.

    A step on the way is dropped as soon as its last reader has run. Layers of the class `but` stay as they are.
    """
    earlier = dict(folded)
    made = {"", *earlier}
    left = [node for node in graph.nodes if type(node.layer) is but or not made.issuperset(node.outputs)]
    graph = prune(replace(graph, nodes=tuple(left), constants=Constants(graph.cells | earlier)), graph.outputs)
    specs = stored_specs(graph)
    reads_done = Counter[str]()
    waiting: list[Node] = []  # measured but not yet run, so that a refusal comes before the allocations

    def run(node: Node) -> None:
        results = node.evaluate([specs[name].value if name else None for name in node.inputs])
        for name, y in node.named(results).items():
            specs[name] = TensorSpec.of(np.asarray(y, order="C"))
        reads_done.update(node.inputs)
        for name in filter(None, node.inputs):
            if reads_done[name] == graph.uses(name):
                specs[name] = specs[name]._replace(value=None)

    def catch_up() -> None:
        for node in waiting:
            run(node)
        waiting.clear()

    nodes = []
    total = 0
    for node in graph.nodes:
        stays = isinstance(node.layer, Control | ContainerLayer) or type(node.layer) is but
        if stays or not node.layer.deterministic or any(name and name not in specs for name in node.inputs):
            nodes.append(node)
            continue
        if not can_infer(node, specs):
            catch_up()
        if node.layer.data_dependent:
            run(node)
        else:
            measure(node, specs, limited=True)
            has_operands = all(specs[name].value is not None for name in node.inputs if name)
            if has_operands and all(specs[name].nbytes <= AT_ONCE for name in node.outputs if name):
                run(node)
            else:
                waiting.append(node)
        total += sum(specs[name].nbytes for name in node.outputs if name)
        if total > LIMITS.plan_bytes:
            raise error(f"{node.label}: constants reach {beyond_plan_limit(total)}")
    catch_up()
    constants = {name: spec.value for name, spec in specs.items() if spec.value is not None}
    result = prune(replace(graph, nodes=tuple(nodes), constants=constants), graph.outputs)
    folded.update({name: cell for name, cell in result.cells.items() if name in graph.makers})
    return result


def merge_duplicates(graph: Graph) -> Graph:
    """Drop identities and idle casts, and compute equal things once. Exporters repeat their shape arithmetic."""
    first: dict[Hashable, Sequence[str]] = {}
    same = {
        name: first.setdefault((array.dtype, array.shape, array.tobytes()), [name])[0]
        for name, array in graph.constants.items()
        if array.size <= 8
    }
    outputs = set(graph.outputs)
    nodes = []
    for node in graph.nodes:
        inputs = tuple(same.get(name, name) for name in node.inputs)
        key = node if node.branches else (node.layer.signature, inputs, tuple(map(bool, node.outputs)))
        earlier = inputs[:1] if _changes_nothing(node, graph) else first.setdefault(key, node.outputs)
        if earlier is node.outputs or not outputs.isdisjoint(node.outputs):
            nodes.append(_rewired(node, dict(zip(node.inputs, inputs))))
        else:
            same.update(zip(node.outputs, earlier))
    return replace(graph, nodes=tuple(nodes))


def _rewired(node: Node, new_names: Mapping[str, str]) -> Node:
    """It reads these tensors under their new names, and so do its parts."""
    inputs = tuple(new_names.get(name, name) for name in node.inputs)
    parts = tuple(_rewired(part, new_names) for part in node.parts)
    return node if (inputs, parts) == (node.inputs, node.parts) else replace(node, inputs=inputs, parts=parts)


def source_of(name: str, graph: Graph) -> str:
    """The first tensor that has the same value."""
    while name in graph.makers and _changes_nothing(graph.makers[name], graph):
        name = graph.makers[name].inputs[0]
    return name


def _changes_nothing(node: Node, graph: Graph) -> bool:
    """Whether its only result is its first operand."""
    if isinstance(node.layer, CastLike):
        source, result = graph.dtypes.get(node.inputs[0]), graph.dtypes.get(node.outputs[0])
        return source is not None and result is not None and source == result and source.kind in "biuf"
    return isinstance(node.layer, Identity | Wrap) and any(node.inputs)
