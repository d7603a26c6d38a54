"""What a segment's plans for different sizes share: the calls, their buffers, and which layers are decided alike.

Take Conv, Conv, Conv, with weights of one shape, 8 channels, and a first input of 32 x 32. The walk meets one *site*,
since all three have the same parameters and specs, and notes 3 calls of its one step. Two buffers lie in the arena,
one above the other, and the last call writes to the output. All that is the template. A plan adds the numbers:
the step's arguments, a size of 32,768 bytes, and so the offsets 0 and 32,768.

At 40 x 32 the height has changed, so the site is decided once more with a Symbol `h` in its place. That leaves a
Python function, in essence `size = 8 * h * 32 * 4; if size > limit: return None; arguments = ...`. Every later size
calls that. Only a size whose site gets other steps needs another template.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import NamedTuple

from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_layers.lowering import ARENA, FIRST_INPUT, STORED, Buffer, Call, PlanOptions, Runner, Schedule, SizedStep
from cvdnn_layers.symbolic import is_recording
from cvdnn_onnx.graph import Node
from cvdnn_onnx.limits import LIMITS, TRY_TILES, beyond_plan_limit
from cvdnn_onnx.planner.actions import Action, PlanNode, Wiring
from cvdnn_onnx.planner.arena import ArenaOrder, Block, is_movable
from cvdnn_onnx.planner.info import SegmentInfo
from cvdnn_onnx.planner.keys import SpecKey, spec_of
from cvdnn_onnx.planner.replay import Replayer


class _Site(NamedTuple):
    """One decision, which may serve many nodes. A plan lists all sites' keys, sizes and steps end to end."""

    planned: PlanNode
    operands: Callable[[Sequence[SpecKey]], tuple[SpecKey, ...]]
    wiring: Wiring
    repeats: Sequence[tuple[int, int]]  # its outputs that equal earlier keys, which later sites read instead
    outputs: Sequence[int]  # where its results lie in those lists, as do `size` and `step`
    size: int
    step: int


class _Numbers(NamedTuple):
    sizes: Sequence[int]
    steps: Sequence[SizedStep]
    folded: Sequence[tuple[int, Array]]
    outputs: Sequence[TensorSpec]


class PlanTemplate:
    """Made for one set of inputs, and good for any whose decisions have the same wiring."""

    def __init__(self, info: SegmentInfo, inputs: Sequence[SpecKey], options: PlanOptions) -> None:
        draft, self.options = _Draft(info, inputs, options), options
        self._keys, self._decider = list(info.keys), info.decider
        self._sites, self._calls, self._packed = list(draft.sites.values()), draft.calls, draft.packed
        self._outputs = [draft.places[name] for name in info.segment.outputs]
        self._blocks, self._slices = draft.blocks, draft.slices
        self._folded = [(block.index, place) for place, block in draft.folded.items() if block.last >= 0]
        self._order, self._ordered_for = ArenaOrder(self._blocks, self._slices, draft.sizes), sum(draft.sizes)
        # Segments that repeat a block share their recordings.
        decided = [(key, site.wiring, site.repeats) for key, site in draft.sites.items()]
        alike = tuple(self._keys), tuple(decided), tuple(self._folded), tuple(self._outputs), options
        self._replayer = self._decider.replayers.setdefault(alike, Replayer())
        self._link: Callable[[Schedule, PlanOptions], Runner] | None = None

    def _decided(self, rows: Sequence[SpecKey]) -> _Numbers | None:
        """None if these inputs need another template."""
        keys, sizes, steps = [*self._keys, *rows], [0], list[SizedStep]()
        decide = self._decider.record if is_recording() else self._decider.decide
        for site in self._sites:
            decision = decide(site.planned, site.operands(keys), self.options)
            keys += decision.outputs
            if decision.wiring != site.wiring or any([keys[place] != keys[earlier] for place, earlier in site.repeats]):
                return None
            sizes += decision.sizes
            steps += decision.steps
        folded = [(index, spec_of(keys[place]).value) for index, place in self._folded]
        return _Numbers(sizes, steps, folded, [spec_of(keys[place]) for place in self._outputs])

    def plan(self, inputs: Sequence[SpecKey], afresh: bool) -> tuple[Schedule, Runner] | None:
        """From a recording or, `afresh`, by deciding each site. None if that does not serve these inputs."""
        if not (decided := self._replayer.run(self._decided, inputs) if afresh else self._replayer.replay(inputs)):
            return None
        sizes, steps, folded, outputs = decided
        offsets, results = self._order.offsets(sizes), sum([spec.nbytes for spec in outputs])
        # An order found for other proportions may waste room.
        if sum(sizes) > 2 * self._ordered_for or offsets[-1] + results > LIMITS.plan_bytes:
            self._order, self._ordered_for = ArenaOrder(self._blocks, self._slices, sizes), sum(sizes)
            offsets = self._order.offsets(sizes)
        if (total := offsets[-1] + results) > LIMITS.plan_bytes:
            largest = max(self._calls, key=lambda call: max(sizes[self._blocks[b.index].size] for b in call.buffers))
            need = beyond_plan_limit(total)
            raise error(f"{largest.node.label}: the tensors of this forward pass need {need}{TRY_TILES}")
        slots = FIRST_INPUT + len(inputs) + len(outputs)
        packings = [self._decider.packed.get(weights, steps[step].packer) for _, weights, step in self._packed]
        for (index, _, _), packed in zip(self._packed, packings):
            offsets[index] = packed.address
        schedule = Schedule(self._calls, steps, offsets, dict(folded), offsets[-1], slots, outputs, frozenset(packings))
        self._link = self._link or self._decider.backend.linker(schedule)
        return schedule, self._link(schedule, self.options)


def _picker(places: Sequence[int]) -> Callable[[Sequence[SpecKey]], tuple[SpecKey, ...]]:
    return itemgetter(*places) if len(places) > 1 else lambda found: (found[places[0]],) if places else ()


class _Draft:
    """The walk over a segment's nodes."""

    def __init__(self, info: SegmentInfo, inputs: Sequence[SpecKey], options: PlanOptions) -> None:
        self.decider, self.options = info.decider, options
        self.packed: list[tuple[int, Array, int]] = []  # a block, the weights that a plan packs for it, and the step
        self.keys, self.sizes, self.steps = list(info.keys), [0], list[SizedStep]()
        self.places, self.buffers = dict(info.places), dict(info.stored)
        self.calls, self.slices = list[Call](), list[Block]()
        self.blocks = [Block(STORED)]  # the first stands for the inputs and all that is stored
        self.folded: dict[int, Block] = {}
        self._first_places: dict[SpecKey, int] = {}
        self.sites: dict[Hashable, _Site] = {}
        for slot, (name, key) in enumerate(zip(info.segment.inputs, inputs), FIRST_INPUT):
            self.places[name], self.buffers[name] = len(self.keys), Buffer(slot)
            self.keys.append(key)
        self.add(info.nodes)
        for slot, name in enumerate(info.segment.outputs, FIRST_INPUT + len(inputs)):
            if is_movable(buffer := self.buffers[name]):
                buffer.slot = slot
            else:
                self.copy(Node(name, "Output", {}, (), ()), name, Buffer(slot))

    def site(self, planned: PlanNode, operands: tuple[int, ...]) -> _Site:
        if (site := self.sites.get(key := (planned.kind, operands))) is None:
            pick = _picker(operands)
            wiring, outputs, sizes, steps = self.decider.decide(planned, pick(self.keys), self.options)
            pairs = [(at, self._first_places.setdefault(y, at)) for at, y in enumerate(outputs, len(self.keys))]
            repeats, places = tuple([(at, first) for at, first in pairs if at != first]), [first for _, first in pairs]
            site = self.sites[key] = _Site(planned, pick, wiring, repeats, places, len(self.sizes), len(self.steps))
            self.keys += outputs
            self.sizes += sizes
            self.steps += steps
        return site

    def add(self, nodes: Sequence[PlanNode]) -> None:
        places, buffers = self.places, self.buffers
        for planned in nodes:
            node, site = planned.node, self.site(planned, tuple([places[name] for name in planned.reads]))
            wiring, outputs, size = site.wiring, site.outputs, site.size
            if wiring.action is Action.PARTS:
                self.add(planned.parts)
                continue
            if wiring.action is Action.FOLD:
                results: list[Buffer] = [self.value(place) for place in outputs]
            elif wiring.action is Action.SKIP:
                results = [buffers[""]] * len(outputs)
            elif wiring.action is Action.VIEW:
                results = [buffers[node.inputs[0]]]
            elif wiring.action is Action.JOIN:
                results = [self.join(node, size)]
            elif wiring.action is Action.CUT:
                results = self.cut(node, size, len(outputs))
            else:
                results = [self.new(size + i) for i in range(len(outputs) + wiring.temporaries)]
                self.lower(node, [*[buffers[name] for name in node.inputs], *results], site)
            for name, place, buffer in zip(node.outputs, outputs, results):
                if name:
                    places[name], buffers[name] = place, buffer

    def new(self, size: int, slot: int = ARENA) -> Block:
        now = len(self.calls)
        self.blocks.append(block := Block(slot, len(self.blocks), None, size, now, now if slot == ARENA else -1))
        return block

    def value(self, place: int) -> Block:
        return self.folded.get(place) or self.folded.setdefault(place, self.new(0, STORED))

    def lower(self, node: Node, operands: Sequence[Buffer], site: _Site) -> None:
        for step, (_, own, packed) in enumerate(site.wiring.steps, site.step):
            buffers = [operands[i] for i in own]
            if packed is not None and (weights := buffers[packed].array) is not None:
                buffers[packed] = block = self.new(0, STORED)
                self.packed.append((block.index, weights, step))
            for buffer in buffers:
                self.blocks[buffer.index].last = len(self.calls)
            self.calls.append(Call(node, step, buffers))

    def copy(self, node: Node, name: str, target: Buffer) -> None:
        planned = PlanNode(Node(node.name, node.type, {}, (), ()), self.decider.kind(None))
        site = self.site(planned, (self.places.get((name, "spec")) or self.places[name],))
        self.lower(node, [self.buffers[name], target], site)

    def cut(self, node: Node, size: int, count: int) -> list[Buffer]:
        if (whole := self.buffers[node.inputs[0]]).slot == STORED:
            self.copy(node, node.inputs[0], whole := self.new(size))
        pieces = [self.new(0) for _ in range(count)]
        for start, piece in enumerate(pieces, size + 1):
            piece.parent, piece.start = whole if isinstance(whole, Block) else Block(whole.slot), start
        self.slices[:0] = pieces
        return [*pieces]

    def join(self, node: Node, size: int) -> Block:
        """Have the producers write straight into their slices, and copy what is already elsewhere."""
        whole = self.new(size)
        for start, name in enumerate(node.inputs, size + 1):
            piece = source if is_movable(source := self.buffers[name]) else self.new(0)
            if piece is not source:
                self.copy(node, name, piece)
            piece.parent, piece.start = whole, start
            self.slices.append(piece)
        return whole


def steps_for(info: SegmentInfo, inputs: Sequence[SpecKey], options: PlanOptions) -> list[SizedStep]:
    """Those that a plan would have. It packs no weights, and loads no kernels."""
    return _Draft(info, inputs, options).steps
