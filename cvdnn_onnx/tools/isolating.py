"""Running a model in pieces: batches of tensors that fit in memory, and one layer on another engine's inputs."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from cvdnn_layers.base import Array, TensorSpec, create
from cvdnn_onnx.graph import Declared, Node
from cvdnn_onnx.tools.inspected import InspectedModel

MAX_BATCH_BYTES = 96 << 20  # of one engine's tensors


class Pieces:
    """`names` are the tensors to compare, in running order."""

    def __init__(self, inspected: InspectedModel, feeds: Mapping[str, Array], names: Sequence[str]) -> None:
        self.inspected, self.graph, self.feeds, self.names = inspected, inspected.graph, feeds, names
        self.places = {name: i for i, node in enumerate(self.graph.nodes) for name in node.outputs if name}

    def run(self, names: Sequence[str]) -> dict[str, Array]:
        """On a new Net, which takes its workspace with it when it goes."""
        results = dict(zip(names, self.inspected.net().forward(self.feeds, names)))
        self.inspected.specs.update((name, TensorSpec(y.shape, y.dtype)) for name, y in results.items())
        return results

    def batches(self) -> Iterator[tuple[list[str], list[str]]]:
        """Runs of `names`, each with the earlier tensors that its layers read. Each costs a pass of both engines."""
        sizes, compared, own, total = self._sizes(), set(self.names), list[str](), 0
        held: dict[str, None] = {}
        for name in self.names:
            needed = [*self.sources(name, compared)[1], name]
            if own and total + sum(sizes[other] for other in needed if other not in held) > MAX_BATCH_BYTES:
                yield own, list(held)
                own, held, total = [], {}, 0
            total += sum(sizes[other] for other in needed if other not in held)
            held.update(dict.fromkeys(needed))
            own.append(name)
        yield own, list(held)

    def _sizes(self) -> dict[str, int]:
        """In bytes. Where data decides a shape, a pass that asks only for counts tells it."""
        specs = self.inspected.specs
        sizes = {name: specs[name].nbytes for name in self.names if name in specs}
        if unknown := [name for name in self.names if name not in sizes]:
            counters = [Node.of(f"\0{name}", create("Size", {}), [name], [f"\0{name}"]) for name in unknown]
            net = self.inspected.net(replace(self.graph, nodes=(*self.graph.nodes, *counters)))
            counts = net.forward(self.feeds, [node.name for node in counters])
            sizes.update((name, 4 * int(count)) for name, count in zip(unknown, counts))
        return sizes

    def sources(self, name: str, known: Container[str]) -> tuple[list[Node], list[str]]:
        """The nodes that make this tensor from `known` ones, and which of those they read."""
        places, read, pending = set(), dict[str, None](), [name]
        while pending:
            if (place := self.places.get(pending.pop())) is not None and place not in places:
                places.add(place)
                read.update((other, None) for other in self.graph.nodes[place].inputs if other in known)
                pending += [other for other in self.graph.nodes[place].inputs if other not in known]
        return [self.graph.nodes[place] for place in sorted(places)], list(read)

    def alone(self, name: str, theirs: Mapping[str, Array]) -> Array:
        """What our layer makes of their inputs."""
        nodes, read = self.sources(name, theirs)
        given, inputs = dict(self.feeds), dict(self.graph.inputs)
        for other in read:
            spec, x = self.inspected.specs[other], theirs[other]
            if spec.rank < 2 and x.ndim != spec.rank:  # OpenCV 4 has no rank below 2
                x = x.reshape(spec.shape if x.size == spec.size else -1)
            given[other], inputs[other] = x, Declared(spec.dtype, None)
        nodes = [replace(node, outputs=tuple("" if y in read else y for y in node.outputs)) for node in nodes]
        graph = replace(self.graph, nodes=tuple(nodes), inputs=inputs, outputs=(name,))
        return self.inspected.net(graph).forward(given)
