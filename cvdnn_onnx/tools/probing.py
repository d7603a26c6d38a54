"""Getting inner tensors out of another engine, which may refuse some and fuse others away."""

import tempfile
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from cvdnn_layers.base import Array, error
from cvdnn_onnx.importer.wiring import reads
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.editing import declaration, redeclare, remove_inputs, serialized
from cvdnn_onnx.tools.inspected import InspectedModel


class Probe:
    """Every tensor that is asked for needs a spec in the inspected."""

    def __init__(self, inspected: InspectedModel, engine: str, feeds: Mapping[str, Array]) -> None:
        self.inspected, self.engine, self.feeds, self.proto = inspected, engine, feeds, inspected.model.inlined()
        if redeclare(self.proto.graph.input, inspected.inputs, sized=True):
            redeclare([*self.proto.graph.output, *self.proto.graph.value_info], inspected.specs)

    def run(self, names: Sequence[str] | None = None) -> peers.Answer:
        """The part of the model that computes these tensors, or else the model as it is."""
        model = self.proto if names is None else _exposing(self.proto, self.inspected, names)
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


def _exposing(proto: onnx.ModelProto, inspected: InspectedModel, names: Sequence[str]) -> onnx.ModelProto:
    """The part of the model that computes these tensors, with them as its outputs."""
    part = onnx.ModelProto()
    part.CopyFrom(proto)
    graph, needed, pending = part.graph, set(), list(names)
    makers = {name: node for node in proto.graph.node for name in node.output}
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += reads(makers[name]) if name in makers else []
    del graph.node[:]
    graph.node.extend(node for node in proto.graph.node if not needed.isdisjoint(node.output))
    remove_inputs(graph, {value.name for value in [*graph.input, *graph.initializer]} - needed)
    del graph.output[:], graph.value_info[:]
    graph.output.extend(declaration(name, inspected.specs[name]) for name in names)
    return part
