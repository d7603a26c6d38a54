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
from cvdnn_onnx.runtime.blobs import convert
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.editing import declaration, redeclare, serialized
from cvdnn_onnx.tools.subject import InspectedModel

MAX_BATCH_BYTES = 96 << 20  # of one engine's tensors
OURS = "float32"  # this package, on its default target


class Pieces:
    """Our side, in batches that fit in memory. `names` are the tensors to compare, in running order."""

    def __init__(self, inspected: InspectedModel, feeds: Mapping[str, Array], names: Sequence[str]) -> None:
        self.inspected = inspected
        self.graph = inspected.graph
        self.feeds = feeds
        self.names = names

    def run(self, names: Sequence[str]) -> dict[str, Array]:
        """On a new Net, which takes its workspace with it when it goes."""
        results = dict(zip(names, self.inspected.net().forward(self.feeds, names)))
        self.inspected.specs.update((name, TensorSpec(y.shape, y.dtype)) for name, y in results.items())
        return results

    def batches(self) -> Iterator[tuple[list[str], list[str]]]:
        """Runs of `names`, each with the earlier tensors that its layers read. Each costs a pass of both engines."""
        sizes = self._sizes()
        compared = set(self.names)
        batch: list[str] = []
        total = 0
        held: dict[str, None] = {}
        for name in self.names:
            needed = [*self.sources(name, compared), name]
            if batch and total + sum(sizes[other] for other in needed if other not in held) > MAX_BATCH_BYTES:
                yield batch, list(held)
                batch = []
                held = {}
                total = 0
            total += sum(sizes[other] for other in needed if other not in held)
            held.update(dict.fromkeys(needed))
            batch.append(name)
        yield batch, list(held)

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
        nearest: dict[str, None] = {}
        seen = set()
        pending = [name]
        while pending:
            node = self.graph.makers.get(pending.pop())
            if node and node not in seen:
                seen.add(node)
                nearest.update((other, None) for other in node.inputs if other in known)
                pending += [other for other in node.inputs if other not in known]
        return list(nearest)

    def operands(self, name: str, theirs: Mapping[str, Array]) -> dict[str, Array]:
        """Their tensors from which this one is made, with our types and ranks."""
        operands = {}
        for source in self.sources(name, theirs):
            x = theirs[source]
            spec = self.inspected.specs[source]
            if spec.rank < 2 and x.ndim != spec.rank:  # OpenCV 4 has no rank below 2
                x = x.reshape(spec.shape if x.size == spec.size else -1)
            operands[source] = convert(f"their tensor {source!r}", x, spec.dtype)
        return operands

    def alone(self, name: str, theirs: Mapping[str, Array]) -> Array:
        """What our layer makes of their inputs."""
        given = self.operands(name, theirs)
        graph = between(self.graph, {source: x.dtype for source, x in given.items()}, [name])
        given |= self.feeds
        return self.inspected.net(graph).forward({other: given[other] for other in graph.inputs})


class Probe:
    """The other engine, which may refuse some tensors and fuse others away. Each needs a spec in `inspected`."""

    def __init__(self, inspected: InspectedModel, engine: str, feeds: Mapping[str, Array]) -> None:
        self.inspected = inspected
        self.engine = engine
        self.feeds = feeds
        self.proto = inspected.model.inlined()
        if redeclare(self.proto.graph.input, inspected.inputs, sized=True):
            redeclare([*self.proto.graph.output, *self.proto.graph.value_info], inspected.specs)

    def run(self, names: Sequence[str] | None = None) -> peers.Answer:
        """The part of the model that computes these tensors, or else the model as it is."""
        if self.engine == OURS:
            names = list(self.inspected.graph.outputs if names is None else names)
            return peers.Answer(dict(zip(names, Net(self.inspected.graph).forward(self.feeds, names))), engine=OURS)
        return self._ask(self.proto if names is None else self._exposing(names, {}), self.feeds)

    def alone(self, name: str, operands: Mapping[str, Array]) -> Array | None:
        """What their layer makes of these tensors, with no neighbour to be fused with. None if they refuse that."""
        if self.engine == OURS:
            return None
        return self._ask(self._exposing([name], operands), {**self.feeds, **operands}).tensors.get(name)

    def _ask(self, model: onnx.ModelProto, tensors: Mapping[str, Array]) -> peers.Answer:
        feeds = {value.name: tensors[value.name] for value in model.graph.input if value.name in tensors}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(serialized(model))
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

        if not refuses(len(names)):
            return tensors, ""
        return tensors, names[bisect_left(range(1, len(names)), True, key=refuses)]

    def _exposing(self, names: Sequence[str], given: Mapping[str, Array]) -> onnx.ModelProto:
        """The part of the model that computes these tensors, with them as its outputs and `given` among its inputs."""
        part = onnx.ModelProto()
        part.CopyFrom(self.proto)
        del part.graph.output[:], part.graph.value_info[:]
        part.graph.output.extend(declaration(name, self.inspected.specs[name]) for name in names)
        unused = self.inspected.graph.names()
        for node in part.graph.node:
            node.output[:] = [unused.fresh(name) if name in given else name for name in node.output]
        # An engine may read a layer in another way while sizes are dynamic.
        sized = all(self.inspected.open_axes(name) == [] for name in self.inspected.graph.inputs)
        part.graph.input.extend(declaration(name, TensorSpec.of(x), sized) for name, x in given.items())
        remove_inputs(part.graph, {value.name for value in part.graph.input} - drop_unread(part.graph))
        return part
