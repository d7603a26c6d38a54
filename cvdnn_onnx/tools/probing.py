"""Getting inner tensors out of another engine, which may refuse some and fuse others away."""

import tempfile
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from cvdnn_layers.base import Array, error
from cvdnn_onnx.importer.wiring import drop_unread, remove_inputs
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.tools import peers
from cvdnn_onnx.tools.editing import declaration, redeclare, serialized
from cvdnn_onnx.tools.inspected import InspectedModel

OURS = "float32"  # this package, on its default target


class Probe:
    """Every tensor that is asked for needs a spec in the inspected model."""

    def __init__(self, inspected: InspectedModel, engine: str, feeds: Mapping[str, Array]) -> None:
        self.inspected, self.engine, self.feeds, self.proto = inspected, engine, feeds, inspected.model.inlined()
        if redeclare(self.proto.graph.input, inspected.inputs, sized=True):
            redeclare([*self.proto.graph.output, *self.proto.graph.value_info], inspected.specs)

    def run(self, names: Sequence[str] | None = None) -> peers.Answer:
        """The part of the model that computes these tensors, or else the model as it is."""
        if self.engine == OURS:
            names = list(self.inspected.graph.outputs if names is None else names)
            return peers.Answer(dict(zip(names, Net(self.inspected.graph).forward(self.feeds, names))), engine=OURS)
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
    del part.graph.output[:], part.graph.value_info[:]
    part.graph.output.extend(declaration(name, inspected.specs[name]) for name in names)
    remove_inputs(part.graph, {value.name for value in proto.graph.input} - drop_unread(part.graph))
    return part
