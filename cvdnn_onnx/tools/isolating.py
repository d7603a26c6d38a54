"""Running a model in pieces, here and in another engine, to get at its inner tensors."""

import tempfile
from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from cvdnn_layers.base import Array, TensorSpec, create, error
from cvdnn_onnx.graph import Node, between
from cvdnn_onnx.importer.wiring import drop_unread, remove_inputs
from cvdnn_onnx.net import Net
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.editing import declaration, redeclare, serialized
from cvdnn_onnx.tools.subject import InspectedModel

MAX_BATCH_BYTES = 96 << 20  # of one engine's tensors
OURS = "float32"  # this package, on its default target


class Pieces:
    """Our side, in batches that fit in memory. `names` are the tensors to compare, in running order."""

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


class Probe:
    """The other engine, which may refuse some tensors and fuse others away. Each needs a spec in `inspected`."""

    def __init__(self, inspected: InspectedModel, engine: str, feeds: Mapping[str, Array]) -> None:
        self.inspected, self.engine, self.feeds, self.proto = inspected, engine, feeds, inspected.model.inlined()
        if redeclare(self.proto.graph.input, inspected.inputs, sized=True):
            redeclare([*self.proto.graph.output, *self.proto.graph.value_info], inspected.specs)

    def run(self, names: Sequence[str] | None = None) -> peers.Answer:
        """The part of the model that computes these tensors, or else the model as it is."""
        if self.engine == OURS:
            names = list(self.inspected.graph.outputs if names is None else names)
            return peers.Answer(dict(zip(names, Net(self.inspected.graph).forward(self.feeds, names))), engine=OURS)
        model = self.proto if names is None else self._exposing(names)
        feeds = {value.name: self.feeds[value.name] for value in model.graph.input if value.name in self.feeds}
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.onnx")).write_bytes(serialized(model))
            try:
                return peers.run_apart(self.engine, path, feeds, [value.name for value in model.graph.output])
            except ImportError as fault:
                remedy = f"pip install {peers.PACKAGES[self.engine]}"
                raise error(f"{self.engine} cannot be loaded ({fault}): {remedy}") from None
            except MemoryError as fault:
                raise error(f"{self.engine} ran out of memory ({fault}): try a smaller input") from None

    def as_far_as_possible(self, names: Sequence[str]) -> tuple[dict[str, Array], str]:
        """The tensors before the first one that the engine refuses, and that one's name."""
        tensors: dict[str, Array] = {}  # of the latest run that was not refused, which is the longest

        def refuses(count: int) -> bool:
            answer = self.run(names[:count])
            tensors.update(answer.tensors)
            return bool(answer.refusal)

        return tensors, names[bisect_left(range(1, len(names)), True, key=refuses)] if refuses(len(names)) else ""

    def _exposing(self, names: Sequence[str]) -> onnx.ModelProto:
        """The part of the model that computes these tensors, with them as its outputs."""
        part = onnx.ModelProto()
        part.CopyFrom(self.proto)
        del part.graph.output[:], part.graph.value_info[:]
        part.graph.output.extend(declaration(name, self.inspected.specs[name]) for name in names)
        remove_inputs(part.graph, {value.name for value in self.proto.graph.input} - drop_unread(part.graph))
        return part
