"""All that can be done for a segment before any size is known."""

from __future__ import annotations

from collections.abc import Hashable

from cvdnn_layers.base import TensorSpec
from cvdnn_layers.lowering import STORED, Buffer
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.runtime.decide import Decider, Task
from cvdnn_onnx.runtime.facts import OMITTED, Fact, fact_of
from cvdnn_onnx.runtime.packing import PackedWeights
from cvdnn_onnx.runtime.segments import Segment, value_inputs


class Outline:
    """`facts` numbers those of the stored tensors, and `places` gives that number for each name that a task reads."""

    def __init__(self, segment: Segment, graph: Graph, decider: Decider, packed: PackedWeights) -> None:
        self.segment, self.decider, self.packed = segment, decider, packed
        results = graph.constants.keys() & segment.outputs
        names = results.union(*[node.stored(graph) for node in segment.nodes])
        self.stored = {"": Buffer(STORED)} | {name: Buffer(STORED, array=graph.constants[name]) for name in names}
        self.facts: dict[Fact, int] = {OMITTED: 0}
        self.places: dict[Hashable, int] = {"": 0}
        foldable = {*self.stored, *segment.by_value}
        self.tasks = [self._task(node, foldable) for node in segment.nodes]
        for name in results:
            self._read(name, True)

    def _task(self, node: Node, foldable: set[str], within: bool = False) -> Task:
        must_fold = within or not self.segment.by_value.isdisjoint(node.outputs)
        parts = [self._task(part, foldable, must_fold) for part in node.parts]
        folds = node.layer.shape_only or foldable.issuperset(node.inputs)
        if folds:
            foldable.update(node.outputs)
        # Hiding the weights' values lets equal layers with different weights share one decision.
        shown = node.inputs if folds else value_inputs(node)
        reads = tuple([self._read(name, name in shown) for name in node.inputs])
        stored = tuple([name in self.stored for name in node.inputs])
        kind = self.decider.kind((node.layer.signature, len(node.outputs), must_fold, bool(parts), stored))
        return Task(node, kind, reads, stored, must_fold, parts)

    def _read(self, name: str, with_value: bool) -> Hashable:
        if not name or name not in self.stored:
            return name
        if (key := name if with_value else (name, "spec")) not in self.places:
            array = self.stored[name].array
            fact = fact_of(TensorSpec(array.shape, array.dtype, array if with_value else None))
            self.places[key] = self.facts.setdefault(fact, len(self.facts))
        return key
