"""A segment and its input specs, turned into a schedule of calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from cvdnn_layers.base import TensorSpec, error
from cvdnn_layers.lowering import ARENA, FIRST_INPUT, STORED, Buffer, Call, Host, Lowering, Schedule
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.runtime.decide import FOLD, JOIN, OMITTED, PARTS, VIEW, Decider, Fact
from cvdnn_onnx.runtime.memory import is_movable, place
from cvdnn_onnx.runtime.packing import PackedWeights
from cvdnn_onnx.runtime.segments import Segment, value_inputs


class _Task(NamedTuple):
    node: Node
    kind: int  # equal for nodes that are decided alike, given equal facts
    facts_of: Callable[[Any], Any]  # picks its operands' facts from a dict of all
    buffers_of: Callable[[Any], Any]
    must_fold: bool
    parts: Sequence[_Task]


def _picker(keys: Sequence[Hashable]) -> Callable[[Any], tuple[Any, ...]]:
    return itemgetter(*keys) if len(keys) > 1 else lambda found: (found[keys[0]],) if keys else ()


class Planner:
    """Does once whatever does not depend on the sizes. `schedule` is for one thread at a time."""

    def __init__(self, segment: Segment, graph: Graph, decider: Decider, packed: PackedWeights) -> None:
        self.segment, self.decider, self.packed = segment, decider, packed
        self.facts: dict[Hashable, Fact] = {"": OMITTED}
        self.stored: dict[str, Buffer] = {"": Buffer(STORED)}
        for name in (graph.constants.keys() & segment.outputs).union(*[node.stored(graph) for node in segment.nodes]):
            array = graph.constants[name]
            self.stored[name] = Buffer(STORED, array=array)
            self.facts[name] = decider.fact(TensorSpec.of(array))
            self.facts[name, "spec"] = decider.fact(TensorSpec(array.shape, array.dtype))
        foldable = {*self.stored, *segment.by_value}
        self.tasks = [self._task(node, foldable) for node in segment.nodes]

    def _task(self, node: Node, foldable: set[str], within: bool = False) -> _Task:
        must_fold = within or not self.segment.by_value.isdisjoint(node.outputs)
        parts = [self._task(part, foldable, must_fold) for part in node.parts]
        folds = node.layer.shape_only or foldable.issuperset(node.inputs)
        if folds:
            foldable.update(node.outputs)
        # Hiding the weights' values lets equal layers with different weights share one decision.
        shown = node.inputs if folds else ["", *value_inputs(node)]
        reads = [(name, "spec") if name in self.stored and name not in shown else name for name in node.inputs]
        kind = self.decider.kind((node.layer.signature, len(node.outputs), must_fold, bool(parts)))
        return _Task(node, kind, _picker(reads), _picker(node.inputs), must_fold, parts)

    def schedule(self, inputs: Sequence[TensorSpec]) -> Schedule:
        self.decider.trim()
        draft = _Draft(self)
        for slot, (name, spec) in enumerate(zip(self.segment.inputs, inputs), FIRST_INPUT):
            draft.facts[name], draft.buffers[name] = self.decider.fact(spec), Buffer(slot)
        draft.add(self.tasks)
        outputs = [draft.facts[name].spec for name in self.segment.outputs]
        for slot, (name, spec) in enumerate(zip(self.segment.outputs, outputs), FIRST_INPUT + len(inputs)):
            if is_movable(buffer := draft.buffers[name]):
                buffer.slot = slot
            else:
                draft.copy(Node(name, "Output", {}, (), ()), buffer, Buffer(slot), spec)
        arena = place(draft.made)
        if (total := arena + sum(spec.nbytes for spec in outputs)) > LIMITS.plan_bytes:
            largest = max(draft.calls, key=lambda call: max(buffer.nbytes for buffer in call.buffers))
            raise error(
                f"{largest.node.label}: the tensors of this forward pass need {total:,} bytes, "
                f"but the limit is {LIMITS.plan_bytes:,} (see setLimits)"
            )
        return Schedule(draft.calls, arena, outputs)


class _Draft:
    """A schedule under construction. Time is counted in calls."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.facts, self.buffers = planner, planner.facts.copy(), planner.stored.copy()
        self.calls: list[Call] = []
        self.made: list[Buffer] = []

    def add(self, tasks: Sequence[_Task]) -> None:
        facts, buffers, decider = self.facts, self.buffers, self.planner.decider
        decisions = decider.decisions
        for node, kind, facts_of, buffers_of, must_fold, parts in tasks:
            key = kind, facts_of(facts)
            action, outputs, detail = decisions.get(key) or decisions.setdefault(
                key, decider.decide(node, key[1], must_fold)
            )
            if action == PARTS:
                self.add(parts)
                continue
            if action == FOLD:
                results = detail
            elif action == VIEW:
                results = (buffers[node.inputs[0]],)
            else:
                results = [self.new(fact.nbytes) for fact in outputs]
                if action == JOIN:
                    self.join(node, results[0], detail)
                else:
                    self.lower(node, [*buffers_of(buffers), *results], *detail)
            for index, name in enumerate(node.outputs):
                if name:
                    facts[name], buffers[name] = outputs[index], results[index]

    def new(self, nbytes: int) -> Buffer:
        self.made.append(buffer := Buffer(ARENA, nbytes, len(self.calls)))
        return buffer

    def call(self, node: Node, algorithm: str, kernel: Any, buffers: Sequence[Buffer], specs: Sequence[Any]) -> None:
        now = len(self.calls)
        for buffer in buffers:
            buffer.last = now
        self.calls.append(Call(node, algorithm, kernel, buffers, specs))

    def copy(self, node: Node, source: Buffer, target: Buffer, spec: TensorSpec) -> None:
        self.call(node, "copy", self.planner.decider.backend.copy(spec), [source, target], [spec, spec])

    def join(self, node: Node, whole: Buffer, offsets: Sequence[int]) -> None:
        """Have the producers write straight into their slices, and copy what is already elsewhere."""
        self.made.pop()
        for name, offset in zip(node.inputs, offsets):
            piece = source = self.buffers[name]
            if not is_movable(source):
                self.copy(node, source, piece := self.new(0), self.facts[name].spec)
            piece.parent, piece.offset = whole, offset
        self.made.append(whole)

    def lower(self, node: Node, buffers: list[Buffer], lowering: Lowering, placed: Sequence[Any]) -> None:
        algorithm, steps, temporaries = lowering
        for spec in temporaries:
            buffers.append(self.new(spec.nbytes))
        for (kernel, operands), specs in zip(steps, placed):
            self.call(
                node, algorithm, kernel, [buffers[i] if type(i) is int else self.pack(node, i) for i in operands], specs
            )

    def pack(self, node: Node, packed: Any) -> Buffer:
        source = self.buffers[name := node.inputs[packed.operand]]
        if name in self.planner.stored:
            return self.planner.packed.get(source.array, packed)
        target = self.new(packed.spec.nbytes)
        kernel = Host(lambda array: [packed.pack(array)], 1)
        self.call(node, "pack weights", kernel, [source, target], [self.facts[name].spec, packed.spec])
        return target
