"""Running a model in pieces: batches of tensors that fit in memory, and one layer on another engine's inputs."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from cvdnn_layers.base import Array, TensorSpec, create
from cvdnn_onnx.graph import Node
from cvdnn_onnx.tiling.graphs import between
from cvdnn_onnx.tools.inspected import InspectedModel

MAX_BATCH_BYTES = 96 << 20  # of one engine's tensors


class Pieces:
    """`names` are the tensors to compare, in running order."""

    def __init__(self, inspected: InspectedModel, feeds: Mapping[str, Array], names: Sequence[str]) -> None:
        self.inspected, self.graph, self.feeds, self.names = inspected, inspected.graph, feeds, names
        self.makers = {name: node for node in self.graph.nodes for name in node.outputs if name}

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
            needed = [*self.sources(name, compared), name]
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

    def sources(self, name: str, known: Container[str]) -> list[str]:
        """The nearest `known` tensors from which this one is made."""
        found, seen, pending = dict[str, None](), set(), [name]
        while pending:
            if (node := self.makers.get(pending.pop())) and node not in seen:
                seen.add(node)
                found.update((other, None) for other in node.inputs if other in known)
                pending += [other for other in node.inputs if other not in known]
        return list(found)

    def alone(self, name: str, theirs: Mapping[str, Array]) -> Array:
        """What our layer makes of their inputs."""
        specs, given = self.inspected.specs, {other: theirs[other] for other in self.sources(name, theirs)}
        graph = between(self.graph, {other: specs[other].dtype for other in given}, [name])
        for other, x in given.items():
            if specs[other].rank < 2 and x.ndim != specs[other].rank:  # OpenCV 4 has no rank below 2
                given[other] = x.reshape(specs[other].shape if x.size == specs[other].size else -1)
        given |= self.feeds
        return self.inspected.net(graph).forward({other: given[other] for other in graph.inputs})
