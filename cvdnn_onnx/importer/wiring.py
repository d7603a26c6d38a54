"""How a graph's nodes hang together: what each reads, and the order they can run in."""

from collections.abc import Container, Iterable, Iterator, Sequence

from cvdnn_layers.base import error
from cvdnn_onnx.importer.protos import pb


def subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def every_node(nodes: Iterable[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from every_node(graph.node)


def given(graph: pb.GraphProto) -> list[str]:
    """The tensors that exist before the first node runs."""
    named = [*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return [entry.name for entry in named]


def reads(node: pb.NodeProto) -> list[str]:
    """A node's operands, and what its subgraphs take from around them."""
    return [*node.input, *(name for graph in subgraphs(node) for name in captured(graph))]


def captured(graph: pb.GraphProto) -> list[str]:
    inside = {"", *given(graph), *(name for node in graph.node for name in node.output)}
    read = [*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in inside]


def drop_unread(graph: pb.GraphProto) -> set[str]:
    """Remove the nodes and initializers that no output needs, in subgraphs too. Gives the names that are needed."""
    makers = {name: node for node in graph.node for name in node.output}
    needed = set()
    pending = [value.name for value in graph.output]
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            if name in makers:
                pending += [*makers[name].input, *set().union(*map(drop_unread, subgraphs(makers[name])))]
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    remove_inputs(graph, {tensor.name for tensor in graph.initializer} - needed)
    return needed


def remove_inputs(graph: pb.GraphProto, names: Container[str]) -> None:
    """Both the fed and the stored ones."""
    for values in graph.input, graph.initializer:
        for index in reversed([index for index, value in enumerate(values) if value.name in names]):
            del values[index]


def in_order(
    nodes: Sequence[pb.NodeProto], labels: Sequence[str], start: set[str], outputs: Iterable[str]
) -> list[int]:
    """The nodes' indices, each after those that it reads from. An order that already works is kept."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in start:
                other = labels[makers[name]] if name in makers else "an input or initializer"
                raise error(f"{labels[index]}: the tensor {name!r} is made twice, here and by {other}")
            makers[name] = index
    for name in outputs:
        if name not in makers and name not in start:
            raise error(f"nothing makes the output {name!r}: it is no node's result, input or initializer")

    placed: dict[int, None] = {}
    for root in range(len(nodes)):
        path = {} if root in placed else {root: iter(reads(nodes[root]))}
        while path:
            index, unread = next(reversed(path.items()))
            for name in unread:
                if not name or name in start or (maker := makers.get(name)) in placed:
                    continue
                if maker is None:
                    raise error(f"{labels[index]}: nothing makes its input {name!r}")
                if maker in path:
                    raise error(f"{labels[index]}: the graph has a cycle: its input {name!r} depends on its own result")
                path[maker] = iter(reads(nodes[maker]))
                break
            else:
                placed[path.popitem()[0]] = None
    return list(placed)
