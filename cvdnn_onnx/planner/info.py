"""All that can be done for a segment before any size is known."""

from collections.abc import Hashable

from cvdnn_layers.base import TensorSpec
from cvdnn_layers.lowering import STORED, Buffer
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.planner.actions import Decider, PlanNode
from cvdnn_onnx.planner.keys import OMITTED, SpecKey, key_of
from cvdnn_onnx.planner.segments import Segment


class SegmentInfo:
    """`keys` numbers those of the stored tensors, and `places` gives that number for each name that a node reads."""

    def __init__(self, segment: Segment, graph: Graph, decider: Decider) -> None:
        self.segment = segment
        self.decider = decider
        self._constants = graph.cells
        results = graph.cells.keys() & segment.outputs
        names = results.union(*[node.stored(graph) for node in segment.nodes])
        self.stored = {"": Buffer(STORED)} | {name: Buffer(STORED, constant=graph.cells[name]) for name in names}
        self.keys: dict[SpecKey, int] = {OMITTED: 0}
        self.places: dict[Hashable, int] = {"": 0}
        self._read_whole = set(segment.outputs)
        for node in reversed(segment.nodes):
            if not node.layer.shape_only and not self._is_unread(node):
                self._read_whole.update(node.inputs)
        foldable = {*self.stored, *segment.by_value}
        self.nodes = [self._planned(node, foldable) for node in segment.nodes]
        for name in results:
            self._read(name, True)

    def _planned(self, node: Node, foldable: set[str], within: bool | None = None) -> PlanNode:
        """For a part, `within` is whether its whole must fold."""
        unread = within is None and self._is_unread(node)
        must_fold = within or not self.segment.by_value.isdisjoint(node.outputs)
        parts = [self._planned(part, foldable, must_fold) for part in node.parts]
        folds = node.layer.shape_only or foldable.issuperset(node.inputs)
        if folds:
            foldable.update(node.outputs)
        # Hiding the weights' values lets equal layers with different weights share one decision.
        shown = node.inputs if folds else [*node.value_inputs(), *filter(self._is_an_index, node.inputs)]
        reads = tuple([self._read(name, name in shown) for name in node.inputs])
        stored = tuple([name in self.stored for name in node.inputs])
        kind = self.decider.kind((node.layer.signature, len(node.outputs), must_fold, bool(parts), stored, unread))
        return PlanNode(node, kind, reads, stored, must_fold, parts, unread)

    def _is_unread(self, node: Node) -> bool:
        return node.layer.deterministic and self._read_whole.isdisjoint(filter(None, node.outputs))

    def _is_an_index(self, name: str) -> bool:
        constant = self._constants.get(name)
        return constant is not None and constant.spec.size == 1 and constant.spec.dtype.kind == "i"

    def _read(self, name: str, with_value: bool) -> Hashable:
        if not name or name not in self.stored:
            return name
        place = name if with_value else (name, "spec")
        if place not in self.places:
            constant = self._constants[name]
            key = key_of(TensorSpec.of(constant.array()) if with_value else constant.spec)
            self.places[place] = self.keys.setdefault(key, len(self.keys))
        return place
