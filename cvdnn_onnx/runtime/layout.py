"""What a segment's plans for different sizes share: the calls, their buffers, and which layers are decided alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from cvdnn_layers.base import error
from cvdnn_layers.lowering import ARENA, FIRST_INPUT, STORED, Bound, Buffer, Call, Runner, Schedule
from cvdnn_layers.symbolic import is_recording
from cvdnn_onnx.graph import Node
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.runtime.decide import FOLD, JOIN, PARTS, VIEW, Form, Task
from cvdnn_onnx.runtime.facts import Fact, spec_of
from cvdnn_onnx.runtime.memory import Block, Stacking, is_movable
from cvdnn_onnx.runtime.outline import Outline
from cvdnn_onnx.runtime.replay import Replayer


class _Site(NamedTuple):
    """One decision, which may serve many nodes. A plan lists all sites' facts, sizes and steps end to end."""

    task: Task
    operands: Callable[[Sequence[Fact]], tuple[Fact, ...]]
    form: Form
    repeats: Sequence[tuple[int, int]]  # its outputs that equal earlier facts, which later sites read instead


class _Found(NamedTuple):
    """Where a site's results lie in those lists."""

    form: Form
    outputs: Sequence[int]
    size: int
    step: int


class Layout:
    """Made for one set of inputs, and good for any that lead to decisions of the same forms."""

    def __init__(self, outline: Outline, inputs: Sequence[Fact]) -> None:
        draft = _Draft(outline, inputs)
        self._facts, self._decider = list(outline.facts), outline.decider
        self._sites, self._calls = draft.sites, draft.calls
        self._outputs = [draft.places[name] for name in outline.segment.outputs]
        self._blocks, self._slices = draft.blocks, draft.slices
        self._folded = [(block.index, place) for place, block in draft.folded.items() if block.last >= 0]
        self._stacking, self._stacked_for = Stacking(self._blocks, self._slices, draft.sizes), sum(draft.sizes)
        # Segments that repeat a block share their recordings.
        decided = [(key, site.form, site.repeats) for key, site in zip(draft.found, self._sites)]
        alike = tuple(self._facts), tuple(decided), tuple(self._folded), tuple(self._outputs)
        self._replayer = self._decider.replayers.setdefault(alike, Replayer())
        self._link: Callable[[Schedule], Runner] | None = None

    def _decided(self, rows: Sequence[Fact]) -> tuple[Any, ...]:
        """The sizes, steps, folded values and outputs for these inputs, or nothing if they need another layout."""
        facts, sizes, steps = [*self._facts, *rows[:-1]], [0], list[Bound]()
        decide = self._decider.record if is_recording() else self._decider.decide
        for task, operands, form, repeats in self._sites:
            decision = decide(task, operands(facts))
            facts += decision.outputs
            if decision.form != form or any([facts[place] != facts[earlier] for place, earlier in repeats]):
                return ()
            sizes += decision.sizes
            steps += decision.steps
        folded = [(index, spec_of(facts[place]).value) for index, place in self._folded]
        return sizes, steps, folded, [spec_of(facts[place]) for place in self._outputs]

    def plan(self, inputs: Sequence[Fact]) -> tuple[Schedule, Runner] | None:
        # A recording holds for one limit only. Within a tuple of its own, that never becomes a Symbol.
        if not (decided := self._replayer(self._decided, (*inputs, ((LIMITS.tensor_bytes,),)))):
            return None
        sizes, steps, folded, outputs = decided
        offsets, results = self._stacking.offsets(sizes), sum([spec.nbytes for spec in outputs])
        # An order found for other proportions may waste room.
        if sum(sizes) > 2 * self._stacked_for or offsets[-1] + results > LIMITS.plan_bytes:
            self._stacking, self._stacked_for = Stacking(self._blocks, self._slices, sizes), sum(sizes)
            offsets = self._stacking.offsets(sizes)
        if (total := offsets[-1] + results) > LIMITS.plan_bytes:
            largest = max(self._calls, key=lambda call: max(sizes[self._blocks[b.index].size] for b in call.buffers))
            raise error(
                f"{largest.node.label}: the tensors of this forward pass need {total:,} bytes, "
                f"but the limit is {LIMITS.plan_bytes:,} (see setLimits)"
            )
        schedule = Schedule(self._calls, steps, offsets, dict(folded), offsets[-1], outputs)
        self._link = self._link or self._decider.backend.linker(schedule)
        return schedule, self._link(schedule)


def _picker(places: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    return itemgetter(*places) if len(places) > 1 else lambda found: (found[places[0]],) if places else ()


class _Draft:
    """The walk over a segment's nodes."""

    def __init__(self, outline: Outline, inputs: Sequence[Fact]) -> None:
        self.outline, self.facts, self.sizes, self.steps = outline, list(outline.facts), [0], 0
        self.places, self.buffers = dict(outline.places), dict[str, Any](outline.stored)
        self.sites, self.calls, self.slices = list[_Site](), list[Call](), list[Block]()
        self.blocks = [Block(STORED)]  # the first stands for the inputs and all that is stored
        self.folded: dict[int, Block] = {}
        self._first_places: dict[Fact, int] = {}
        self.found: dict[Hashable, _Found] = {}
        for slot, (name, fact) in enumerate(zip(outline.segment.inputs, inputs), FIRST_INPUT):
            self.places[name], self.buffers[name] = len(self.facts), Buffer(slot)
            self.facts.append(fact)
        self.add(outline.tasks)
        for slot, name in enumerate(outline.segment.outputs, FIRST_INPUT + len(inputs)):
            if is_movable(self.buffers[name]):
                self.buffers[name].slot = slot
            else:
                self.copy(Node(name, "Output", {}, (), ()), name, Buffer(slot))

    def site(self, task: Task, operands: tuple[int, ...]) -> _Found:
        if (found := self.found.get(key := (task.kind, operands))) is None:
            pick = _picker(operands)
            form, outputs, sizes, steps = self.outline.decider.decide(task, pick(self.facts))
            pairs = [(at, self._first_places.setdefault(y, at)) for at, y in enumerate(outputs, len(self.facts))]
            self.sites.append(_Site(task, pick, form, tuple([pair for pair in pairs if pair[0] != pair[1]])))
            found = self.found[key] = _Found(form, [first for _, first in pairs], len(self.sizes), self.steps)
            self.facts += outputs
            self.sizes += sizes
            self.steps += len(steps)
        return found

    def add(self, tasks: Sequence[Task]) -> None:
        places, buffers = self.places, self.buffers
        for task in tasks:
            node = task.node
            form, outputs, size, step = self.site(task, tuple([places[name] for name in task.reads]))
            if form.action == PARTS:
                self.add(task.parts)
                continue
            if form.action == FOLD:
                results = [self.value(place) for place in outputs]
            elif form.action == VIEW:
                results = [buffers[node.inputs[0]]]
            elif form.action == JOIN:
                results = [self.join(node, size)]
            else:
                results = [self.new(size + i) for i in range(len(outputs) + form.temporaries)]
                self.lower(node, [*[buffers[name] for name in node.inputs], *results], form, step)
            for name, place, buffer in zip(node.outputs, outputs, results):
                if name:
                    places[name], buffers[name] = place, buffer

    def new(self, size: int, slot: int = ARENA) -> Block:
        now = len(self.calls)
        self.blocks.append(block := Block(slot, len(self.blocks), None, size, now, now if slot == ARENA else -1))
        return block

    def value(self, place: int) -> Block:
        return self.folded.get(place) or self.folded.setdefault(place, self.new(0, STORED))

    def lower(self, node: Node, operands: Sequence[Buffer], form: Form, first_step: int) -> None:
        for step, (_, wiring) in enumerate(form.steps, first_step):
            buffers = [
                operands[i] if isinstance(i, int) else self.outline.packed.get(operands[i.operand].array, i)
                for i in wiring
            ]
            for buffer in buffers:
                self.blocks[buffer.index].last = len(self.calls)
            self.calls.append(Call(node, step, buffers))

    def copy(self, node: Node, name: str, target: Buffer) -> None:
        task = Task(Node(node.name, node.type, {}, (), ()), self.outline.decider.kind(None))
        found = self.site(task, (self.places.get((name, "spec")) or self.places[name],))
        self.lower(node, [self.buffers[name], target], found.form, found.step)

    def join(self, node: Node, size: int) -> Block:
        """Have the producers write straight into their slices, and copy what is already elsewhere."""
        whole = self.new(size)
        for start, name in enumerate(node.inputs, size + 1):
            if not is_movable(piece := self.buffers[name]):
                self.copy(node, name, piece := self.new(0))
            piece.parent, piece.start = whole, start
            self.slices.append(piece)
        return whole
