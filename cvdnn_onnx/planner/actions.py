"""What to do with one layer at one set of specs: fold it, view it, lower it or run its parts.

Models repeat their blocks, so decisions are remembered.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, blaming, error
from cvdnn_layers.lowering import (
    Backend,
    Declined,
    Launch,
    Lowering,
    NumpyStep,
    PackedOperand,
    Packer,
    PlanOptions,
    SizedStep,
    Step,
)
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.ops.movement import Concat
from cvdnn_layers.recent import Recent
from cvdnn_layers.symbolic import Unrecordable, is_symbolic, opaque, pinned
from cvdnn_onnx.graph import SMALL, Node
from cvdnn_onnx.planner.arena import end_to_end, piece_offsets
from cvdnn_onnx.planner.keys import SpecKey, is_listed, key_of, spec_of, value_bytes
from cvdnn_onnx.planner.packing import PackedWeights
from cvdnn_onnx.planner.replay import Replayer, fell_back

MAX_DECISION_BYTES = 2 << 20
BYTES_FOR_A_DECISION = 3000  # an estimate, without its values
_reshaped = opaque(np.reshape)
Specs = Sequence[TensorSpec]


class Action(Enum):
    FOLD = auto()  # compute it while planning
    SKIP = auto()  # nothing reads more than its shape
    VIEW = auto()  # its output is its input's memory
    JOIN = auto()  # its inputs are made within its output's memory
    CUT = auto()  # its outputs lie within its input's memory
    LOWER = auto()  # it takes steps
    PARTS = auto()  # plan the nodes that it stands for


@dataclass(eq=False, slots=True)
class PlanNode:
    """A node in its segment. Without a layer, it copies its input."""

    node: Node
    kind: int  # equal for nodes that are decided alike, given equal specs
    reads: Sequence[Hashable] = ()  # the names of its operands' specs
    stored: Sequence[bool] = ()  # for each operand
    must_fold: bool = False
    parts: Sequence[PlanNode] = ()
    unread: bool = False  # but for its outputs' shapes


class StepWiring(NamedTuple):
    in_numpy: bool
    operands: Sequence[int]
    packings: Sequence[tuple[int, Sequence[int]]]  # the position and the sources of each operand that is packed once


class Wiring(NamedTuple):
    """The part of a decision that shapes a template. It seldom changes with the sizes."""

    action: Action
    temporaries: int = 0
    steps: Sequence[StepWiring] = ()


class Decision(NamedTuple):
    wiring: Wiring
    outputs: Sequence[SpecKey] = ()
    sizes: Sequence[int] = ()  # bytes: of the outputs and temporaries; or of a JOIN's or CUT's whole, and its offsets
    steps: Sequence[SizedStep] = ()

    @property
    def outline(self) -> Hashable:
        """All that a template relies on. It finds every number by its position, so the counts are part of that."""
        return self.wiring, len(self.outputs), len(self.sizes), len(self.steps)


_RUN_THE_PARTS = Decision(Wiring(Action.PARTS))


class Decider:
    """What the segments of one program share, those of its branches too."""

    def __init__(self, backend: Backend, packed: PackedWeights) -> None:
        self.backend = backend
        self.packed = packed
        self.decisions = Recent[Decision](MAX_DECISION_BYTES)  # trimmed between plans
        self._kinds: dict[Hashable, int] = {}
        self.replayers: WeakValueDictionary[Hashable, Replayer] = WeakValueDictionary()

    def kind(self, key: Hashable) -> int:
        return self._kinds.setdefault(key, len(self._kinds))

    def record(self, planned: PlanNode, keys: tuple[SpecKey, ...], options: PlanOptions) -> Decision:
        """`decide`, for keys that hold Symbols. What cannot be recorded is decided anew in each replay."""
        if not is_symbolic(keys) or (planned.node.layer and not planned.node.layer.recordable):
            return opaque(self.decide)(planned, keys, options)
        try:
            return self._work_out(planned, keys, options)
        except Exception as fault:
            decision = opaque(self.decide)(planned, keys, options)  # a true refusal leaves here
            if decision.wiring.action is not Action.PARTS:
                is_native = not all([step.in_numpy for step in decision.wiring.steps])
                fell_back(planned.node.label, fault, is_native)
            return decision

    def decide(self, planned: PlanNode, keys: tuple[SpecKey, ...], options: PlanOptions) -> Decision:
        key = planned.kind, keys, options
        decision = self.decisions.get(key)
        if decision is None:
            try:
                decision = self._work_out(planned, keys, options)
            except error:
                if not planned.parts:
                    raise
                decision = _RUN_THE_PARTS  # one of them will refuse, under its own name
            self.decisions.put(key, decision, BYTES_FOR_A_DECISION + sum(map(value_bytes, (*keys, *decision.outputs))))
        return decision

    def _work_out(self, planned: PlanNode, keys: Sequence[SpecKey], options: PlanOptions) -> Decision:
        node = planned.node
        layer = node.layer
        inputs = [spec_of(key) for key in keys]
        if not layer:
            return self._lower(planned, Identity({}), inputs, inputs, options)
        known = layer.deterministic and all([spec.value is not None for spec in inputs if spec])
        if node.parts and known:
            return _RUN_THE_PARTS
        outputs = node.infer(inputs)
        with blaming(node):
            if layer.shape_only:
                return Decision(Wiring(Action.FOLD), tuple(map(key_of, outputs)))
            is_view = len(outputs) == 1 and layer.is_view(inputs, outputs)
            if known and (planned.must_fold or all([spec.size <= SMALL for spec in outputs])):
                return Decision(Wiring(Action.FOLD), _folded(layer, inputs, outputs, is_view))
            made = _without_values(outputs)
            if planned.unread:
                return Decision(Wiring(Action.SKIP), made)
            if is_view:
                return Decision(Wiring(Action.VIEW), made)
            if isinstance(layer, Concat) and (offsets := end_to_end(outputs[0], layer.axis, inputs)):
                return Decision(Wiring(Action.JOIN), made, (outputs[0].nbytes, *offsets))
            if offsets := piece_offsets(layer, inputs, outputs):
                return Decision(Wiring(Action.CUT), made, (inputs[0].nbytes, *offsets))
            return self._lower(planned, layer, inputs, outputs, options)

    def _lower(self, planned: PlanNode, layer: Layer, inputs: Specs, outputs: Specs, options: PlanOptions) -> Decision:
        try:
            lowering = self.backend.lower(layer, inputs, outputs, options)
        except Declined as reason:
            if planned.parts:
                return _RUN_THE_PARTS
            in_numpy = NumpyStep(layer.evaluate, len(inputs), str(reason))
            lowering = Lowering("numpy", [Step(in_numpy, range(len(inputs) + len(outputs)))])
        return _wired(planned, lowering, inputs, outputs)


def _folded(layer: Layer, inputs: Specs, outputs: Specs, is_view: bool) -> Sequence[SpecKey]:
    values = [spec and spec.value for spec in inputs]
    if not is_symbolic(inputs):
        return tuple([key_of(TensorSpec.of(y)) for y in layer.evaluate(*values)[: len(outputs)]])
    if (is_view or layer.symbolic) and all([spec and is_listed(spec) for spec in (*inputs, *outputs)]):
        results = [values[0].reshape(outputs[0].shape)] if is_view else layer.evaluate(*values)
    elif len(outputs) == 1 and not is_listed(outputs[0]):
        shape, dtype, _ = outputs[0]
        results = [_reshaped(values[0], shape)] if is_view else _only_result(layer, values, dtype)
    else:
        raise Unrecordable
    return tuple([key_of(TensorSpec(shape, dtype, y)) for y, (shape, dtype, _) in zip(results, outputs)])


@opaque
def _only_result(layer: Layer, values: Sequence[Array], dtype: np.dtype) -> list[Array]:
    """In a list, whose length a replay checks: so it runs, and may refuse, even if nothing reads the value."""
    return [layer.evaluate(*values)[0].astype(dtype, copy=False)]


def _without_values(specs: Specs) -> Sequence[SpecKey]:
    return tuple([key_of(TensorSpec(shape, dtype)) for shape, dtype, _ in specs])


def _wired(planned: PlanNode, lowering: Lowering, inputs: Specs, outputs: Specs) -> Decision:
    """The decision to take these steps. An operand that cannot be packed once gets a step that packs it."""
    specs = [spec and TensorSpec(spec.shape, spec.dtype) for spec in (*inputs, *outputs, *lowering.temporaries)]
    steps: list[SizedStep] = []
    wiring: list[StepWiring] = []

    def add(
        algorithm: str, kernel: Launch | NumpyStep, operands: Sequence[int], packings: Sequence[PackedOperand] = ()
    ) -> None:
        in_numpy = isinstance(kernel, NumpyStep)
        operand_specs = tuple([specs[i] for i in operands]) if in_numpy else ()
        steps.append(SizedStep(algorithm, kernel, operand_specs, tuple([packing.packer for packing in packings])))
        places = tuple([(packing.position, tuple(packing.sources)) for packing in packings])
        wiring.append(StepWiring(in_numpy, tuple(operands), places))

    for step in lowering.steps:
        operands = list(step.operands)
        packed_once = []
        for packing in step.packings:
            if all([planned.stored[source] for source in packing.sources]):
                packed_once.append(packing)
                continue
            packer = pinned(packing.packer)
            if packer.spec:
                temporary = operands[packing.position] = len(specs)
                specs.append(packer.spec)
                add("pack weights", _packing_step(packer, len(packing.sources)), [*packing.sources, temporary])
        add(lowering.algorithm, step.kernel, operands, packed_once)
    sizes = tuple([spec.nbytes for spec in specs[len(inputs) :]])
    temporaries = len(sizes) - len(outputs)
    return Decision(Wiring(Action.LOWER, temporaries, tuple(wiring)), _without_values(outputs), sizes, tuple(steps))


def _packing_step(packer: Packer, sources: int) -> NumpyStep:
    reason = "its weights are not stored, so each pass packs them"
    return NumpyStep(lambda *arrays: [packer.pack(*arrays)], sources, reason)
