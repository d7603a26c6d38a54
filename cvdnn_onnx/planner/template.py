"""What a segment's plans for different sizes share: the calls, their buffers, and which layers are decided alike.

Take Conv, Conv, Conv, with weights of one shape, 8 channels, and a first input of 32 x 32. The walk meets one *site*,
since all three have the same parameters and specs, and notes 3 calls of its one step. Two buffers lie in the arena,
one above the other, and the last call writes to the output. All that is the template. A plan adds the numbers:
the step's arguments, a size of 32,768 bytes, and so the offsets 0 and 32,768.

At 40 x 32 the height has changed, so the site is decided once more with a Symbol `h` in its place. That leaves a
Python function, in essence `size = 8 * h * 32 * 4; if size > limit: return None; arguments = ...`. Every later size
calls that. Only a size at which a decision has another outline, such as other steps, needs another template.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import NamedTuple

from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_layers.constant import Constant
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
    outline: Hashable
    repeats: Sequence[tuple[int, int]]  # its outputs that equal earlier keys, which later sites read instead
    outputs: Sequence[int]  # where its results lie in those lists, as do `size` and `step`
    size: int
    step: int


class _Packing(NamedTuple):
    """Stored operands that a plan packs, as its step's packer says."""

    block: int
    sources: Sequence[Constant | None]
    step: int
    packer: int  # which of the step's


class _Numbers(NamedTuple):
    sizes: Sequence[int]
    steps: Sequence[SizedStep]
    folded: Sequence[tuple[int, Array]]
    outputs: Sequence[TensorSpec]


class PlanTemplate:
    """Made for one set of inputs, and good for any whose decisions have the same outlines."""

    def __init__(self, info: SegmentInfo, inputs: Sequence[SpecKey], options: PlanOptions) -> None:
        draft = _Draft(info, inputs, options)
        self.options = options
        self._keys = list(info.keys)
        self._decider = info.decider
        self._sites = list(draft.sites.values())
        self._calls = draft.calls
        self._packings = draft.packings
        self._blocks = draft.blocks
        self._slices = draft.slices
        self._counts = len(draft.sizes), len(draft.steps)
        self._outputs = [draft.places[name] for name in info.segment.outputs]
        self._folded = [(block.index, place) for place, block in draft.folded.items() if block.last >= 0]
        self._arrange(draft.sizes)
        # Segments that repeat a block share their recordings.
        decided = [(key, site.outline, site.repeats) for key, site in draft.sites.items()]
        alike = tuple(self._keys), tuple(decided), tuple(self._folded), tuple(self._outputs), options
        self._replayer = self._decider.replayers.setdefault(alike, Replayer())
        self._link: Callable[[Schedule, PlanOptions], Runner] | None = None

    def plan(self, inputs: Sequence[SpecKey], afresh: bool) -> tuple[Schedule, Runner] | None:
        """From a recording or, `afresh`, by deciding each site. None if that does not serve these inputs."""
        numbers = self._replayer.run(self._decided, inputs) if afresh else self._replayer.replay(inputs)
        if not numbers or (len(numbers.sizes), len(numbers.steps)) != self._counts:
            return None
        sizes, steps, folded, outputs = numbers
        offsets = self._offsets(sizes, sum([spec.nbytes for spec in outputs]))
        packings = []
        for block, sources, step, packer in self._packings:
            packed = self._decider.packed.get(sources, steps[step].packers[packer])
            offsets[block] = packed.address
            packings.append(packed)
        slots = FIRST_INPUT + len(inputs) + len(outputs)
        schedule = Schedule(self._calls, steps, offsets, dict(folded), offsets[-1], slots, outputs, frozenset(packings))
        self._link = self._link or self._decider.backend.linker(schedule)
        return schedule, self._link(schedule, self.options)

    def _decided(self, inputs: Sequence[SpecKey]) -> _Numbers | None:
        """None if these inputs need another template."""
        keys = [*self._keys, *inputs]
        sizes = [0]
        steps: list[SizedStep] = []
        decide = self._decider.record if is_recording() else self._decider.decide
        for site in self._sites:
            decision = decide(site.planned, site.operands(keys), self.options)
            if decision.outline != site.outline:
                return None
            keys += decision.outputs
            if any([keys[place] != keys[earlier] for place, earlier in site.repeats]):
                return None
            sizes += decision.sizes
            steps += decision.steps
        folded = [(index, spec_of(keys[place]).value) for index, place in self._folded]
        return _Numbers(sizes, steps, folded, [spec_of(keys[place]) for place in self._outputs])

    def _arrange(self, sizes: Sequence[int]) -> None:
        self._order = ArenaOrder(self._blocks, self._slices, sizes)
        self._arranged_bytes = sum(sizes)

    def _offsets(self, sizes: Sequence[int], output_bytes: int) -> list[int]:
        """For each block, and last the arena's size. Refuses what is beyond the limit."""
        offsets = self._order.offsets(sizes)
        # An order found for other proportions may waste room.
        if sum(sizes) > 2 * self._arranged_bytes or offsets[-1] + output_bytes > LIMITS.plan_bytes:
            self._arrange(sizes)
            offsets = self._order.offsets(sizes)
        total = offsets[-1] + output_bytes
        if total > LIMITS.plan_bytes:
            largest = max(self._calls, key=lambda call: max(sizes[self._blocks[b.index].size] for b in call.buffers))
            need = beyond_plan_limit(total)
            raise error(f"{largest.node.label}: the tensors of this forward pass need {need}{TRY_TILES}")
        return offsets


def _picker(places: Sequence[int]) -> Callable[[Sequence[SpecKey]], tuple[SpecKey, ...]]:
    if len(places) > 1:
        return itemgetter(*places)
    return lambda keys: tuple([keys[place] for place in places])  # itemgetter would give no tuple


class _Draft:
    """The walk over a segment's nodes."""

    def __init__(self, info: SegmentInfo, inputs: Sequence[SpecKey], options: PlanOptions) -> None:
        self.decider = info.decider
        self.options = options
        self.sites: dict[Hashable, _Site] = {}
        self.keys = list(info.keys)
        self.sizes = [0]
        self.steps: list[SizedStep] = []
        self.places = dict(info.places)  # of each tensor's key
        self._first_places: dict[SpecKey, int] = {}
        self.buffers = dict(info.stored)
        self.blocks = [Block(STORED)]  # the first stands for the inputs and all that is stored
        self.slices: list[Block] = []
        self.folded: dict[int, Block] = {}
        self.packings: list[_Packing] = []
        self.calls: list[Call] = []
        for slot, (name, key) in enumerate(zip(info.segment.inputs, inputs), FIRST_INPUT):
            self.places[name] = len(self.keys)
            self.buffers[name] = Buffer(slot)
            self.keys.append(key)
        self.add(info.nodes)
        for slot, name in enumerate(info.segment.outputs, FIRST_INPUT + len(inputs)):
            if is_movable(buffer := self.buffers[name]):
                buffer.slot = slot
            else:
                self.copy(Node(name, "Output", {}, (), ()), name, Buffer(slot))

    def site(self, planned: PlanNode, operands: tuple[int, ...]) -> _Site:
        key = planned.kind, operands
        if key in self.sites:
            return self.sites[key]
        pick = _picker(operands)
        decision = self.decider.decide(planned, pick(self.keys), self.options)
        outputs = []
        repeats = []
        for place, output in enumerate(decision.outputs, len(self.keys)):
            first = self._first_places.setdefault(output, place)
            outputs.append(first)
            if first != place:
                repeats.append((place, first))
        self.sites[key] = site = _Site(
            planned, pick, decision.wiring, decision.outline, tuple(repeats), outputs, len(self.sizes), len(self.steps)
        )
        self.keys += decision.outputs
        self.sizes += decision.sizes
        self.steps += decision.steps
        return site

    def add(self, nodes: Sequence[PlanNode]) -> None:
        for planned in nodes:
            site = self.site(planned, tuple([self.places[name] for name in planned.reads]))
            if site.wiring.action is Action.PARTS:
                self.add(planned.parts)
                continue
            for name, place, buffer in zip(planned.node.outputs, site.outputs, self.results(planned.node, site)):
                if name:
                    self.places[name] = place
                    self.buffers[name] = buffer

    def results(self, node: Node, site: _Site) -> Sequence[Buffer]:
        """Where the node's outputs lie. The calls that put them there are added."""
        count = len(site.outputs)
        match site.wiring.action:
            case Action.FOLD:
                return [self.value(place) for place in site.outputs]
            case Action.SKIP:
                return [self.buffers[""]] * count
            case Action.VIEW:
                return [self.buffers[node.inputs[0]]]
            case Action.JOIN:
                return [self.join(node, site.size)]
            case Action.CUT:
                return self.cut(node, site.size, count)
        blocks = [self.new(site.size + i) for i in range(count + site.wiring.temporaries)]
        self.lower(node, [*[self.buffers[name] for name in node.inputs], *blocks], site)
        return blocks[:count]

    def new(self, size: int, slot: int = ARENA) -> Block:
        now = len(self.calls)
        block = Block(slot, index=len(self.blocks), size=size, first=now, last=now if slot == ARENA else -1)
        self.blocks.append(block)
        return block

    def value(self, place: int) -> Block:
        return self.folded.get(place) or self.folded.setdefault(place, self.new(0, STORED))

    def lower(self, node: Node, operands: Sequence[Buffer], site: _Site) -> None:
        for step, wiring in enumerate(site.wiring.steps, site.step):
            buffers = [operands[i] for i in wiring.operands]
            for packer, (position, sources) in enumerate(wiring.packings):
                buffers[position] = block = self.new(0, STORED)
                self.packings.append(_Packing(block.index, [operands[i].constant for i in sources], step, packer))
            for buffer in buffers:
                self.blocks[buffer.index].last = len(self.calls)
                if buffer.constant and buffer.array is None:
                    buffer.array = buffer.constant.array()
            self.calls.append(Call(node, step, buffers))

    def copy(self, node: Node, name: str, target: Buffer) -> None:
        planned = PlanNode(Node(node.name, node.type, {}, (), ()), self.decider.kind(None))
        site = self.site(planned, (self.places.get((name, "spec")) or self.places[name],))
        self.lower(node, [self.buffers[name], target], site)

    def cut(self, node: Node, size: int, count: int) -> Sequence[Buffer]:
        whole = self.buffers[node.inputs[0]]
        if whole.slot == STORED:
            whole = self.new(size)
            self.copy(node, node.inputs[0], whole)
        pieces = [self.new(0) for _ in range(count)]
        for start, piece in enumerate(pieces, size + 1):
            piece.parent = whole if isinstance(whole, Block) else Block(whole.slot)
            piece.start = start
        self.slices[:0] = pieces
        return pieces

    def join(self, node: Node, size: int) -> Block:
        """Have the producers write straight into their slices, and copy what is already elsewhere."""
        whole = self.new(size)
        for start, name in enumerate(node.inputs, size + 1):
            source = self.buffers[name]
            if is_movable(source):
                piece = source
            else:
                piece = self.new(0)
                self.copy(node, name, piece)
            piece.parent = whole
            piece.start = start
            self.slices.append(piece)
        return whole


def steps_for(info: SegmentInfo, inputs: Sequence[SpecKey], options: PlanOptions) -> list[SizedStep]:
    """Those that a plan would have. It packs no weights, and loads no kernels."""
    return _Draft(info, inputs, options).steps
