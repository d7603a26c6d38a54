"""A graph at given input sizes. No limit on memory applies here, since the whole input is never run."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_layers.ops.control import Identity, If
from cvdnn_onnx.graph import SMALL, Graph, Node
from cvdnn_onnx.planner.segments import values_needed
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.specs import Specs, can_infer, infer, stored_specs

Spawn = Callable[[Graph], Session]  # gives a part of the graph the settings of the whole


def check_inputs(graph: Graph, blobs: Mapping[str, Array]) -> None:
    if unset := [name for name in graph.inputs if name not in blobs]:
        raise error(f"input {unset[0]!r} is not set: give a dict with a blob for each of {list(graph.inputs)}")


def input_specs(graph: Graph, blobs: Mapping[str, Array]) -> Specs:
    """With the values of those that decide a shape, such as a Resize's scales."""
    check_inputs(graph, blobs)
    needed = values_needed(graph.nodes)
    specs = {}
    for name, declared in graph.inputs.items():
        blob = blobs[name]
        value = blob.astype(declared.dtype) if name in needed and blob.size <= SMALL else None
        specs[name] = TensorSpec(blob.shape, declared.dtype, value)
    return specs


def shapes_of(tensors: Mapping[str, Array] | Specs) -> dict[str, Shape]:
    return {name: x.shape for name, x in tensors.items()}


def for_crops(whole: Session, graph: Graph) -> Session:
    """A Session that takes any size. It is the whole input that must suit the file: a crop only repeats its work."""
    return Session(graph, whole.settings, exported={})


def key_of(specs: Specs) -> Hashable:
    return tuple((name, x.shape, x.dtype, None if x.value is None else x.value.tobytes()) for name, x in specs.items())


def resolve(graph: Graph, inputs: Specs) -> tuple[Graph, Specs]:
    """The graph with each If that these inputs decide replaced by its branch, and every spec that follows from them."""
    constants = dict(graph.constants)
    specs = stored_specs(graph) | inputs
    nodes = []
    waiting = list(reversed(graph.nodes))
    while waiting:
        node = waiting.pop()
        ready = all(name in specs for name in node.inputs if name)
        condition = specs[node.inputs[0]].value if ready and isinstance(node.layer, If) else None
        if condition is not None:
            inner, stored = _inlined(node, bool(condition.all()))
            waiting += reversed(inner)
            constants |= stored
            specs |= {name: TensorSpec.of(array) for name, array in stored.items()}
            continue
        nodes.append(node)
        if can_infer(node, specs):
            infer(node, specs)
    return replace(graph, nodes=tuple(nodes), constants=constants), specs


def _inlined(node: Node, condition: bool) -> tuple[list[Node], dict[str, Array]]:
    """The nodes and the constants of the branch that an If takes, under names of their own."""
    branch = node.branches[0 if condition else 1]
    prefix = f"{node.name}/{'then' if condition else 'else'}/"
    outer = {"": "", **dict(zip(branch.inputs, node.inputs[1:]))}

    def renamed(*names: str) -> tuple[str, ...]:
        return tuple(outer.get(name, prefix + name) for name in names)

    nodes = [
        replace(n, name=prefix + n.name, inputs=renamed(*n.inputs), outputs=renamed(*n.outputs)) for n in branch.nodes
    ]
    nodes += [Node.of(prefix + y, Identity({}), renamed(x), [y]) for x, y in zip(branch.outputs, node.outputs)]
    return nodes, {prefix + name: array for name, array in branch.constants.items()}
