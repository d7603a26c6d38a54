"""What to do with one layer at one set of specs: fold it, view it, lower it or run its parts.

Models repeat their blocks, and sizes change on every call in OCR and speech, so decisions are remembered.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import FAULTS, TensorSpec, blame, error
from cvdnn_layers.lowering import STORED, Backend, Buffer, Host, Lowering, Step
from cvdnn_onnx.graph import Node
from cvdnn_onnx.runtime.memory import slice_offsets

SMALL = 1024  # elements: larger results are computed in the run, lest cached plans hoard them
MOST_DECISIONS = 4096


class Fact:
    """A spec that is compared by identity, which makes it a fast key. `buffer` holds its value, if it has one."""

    __slots__ = ("buffer", "nbytes", "spec")

    def __init__(self, spec: Any) -> None:
        self.spec, self.nbytes = spec, spec.nbytes if spec else 0
        self.buffer = None if spec and spec.value is None else Buffer(STORED, array=spec and spec.value)


OMITTED = Fact(None)
FOLD, VIEW, JOIN, LOWER, PARTS = range(5)


class Decision(NamedTuple):
    action: int
    outputs: Sequence[Fact] = ()
    # FOLD: the outputs' buffers. JOIN: where each input starts. LOWER: the Lowering, and each step's specs.
    detail: Any = None


class Decider:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.decisions: dict[Hashable, Decision] = {}
        self._facts: dict[Hashable, Fact] = {}
        self._kinds: dict[Hashable, int] = {}

    def kind(self, key: Hashable) -> int:
        return self._kinds.setdefault(key, len(self._kinds))

    def trim(self) -> None:
        if len(self.decisions) + len(self._facts) > MOST_DECISIONS:
            self.decisions.clear()
            self._facts.clear()

    def fact(self, spec: TensorSpec) -> Fact:
        value = spec.value
        if value is not None and value.size > SMALL:
            return Fact(spec)
        key = spec if value is None else (spec.shape, spec.dtype, value.tobytes())
        return self._facts.get(key) or self._facts.setdefault(key, Fact(spec))

    def _folded(self, specs: Sequence[TensorSpec]) -> Decision:
        facts = [self.fact(spec) for spec in specs]
        return Decision(FOLD, facts, [fact.buffer for fact in facts])

    def decide(self, node: Node, facts: Sequence[Fact], must_fold: bool) -> Decision:
        layer, inputs = node.layer, [fact.spec for fact in facts]
        known = layer.deterministic and all(fact.buffer for fact in facts)
        if node.parts and known:
            return Decision(PARTS)
        try:
            outputs = node.infer(inputs)
        except error:
            if node.parts:  # one of them will refuse, under its own name
                return Decision(PARTS)
            raise
        try:
            if layer.shape_only:
                return self._folded(outputs)
            if known and (must_fold or all(spec.size <= SMALL for spec in outputs)):
                results = layer.evaluate(*[spec and spec.value for spec in inputs])[: len(outputs)]
                return self._folded([TensorSpec.of(np.asarray(y, order="C")) for y in results])
            made = [self.fact(spec if spec.value is None else spec._replace(value=None)) for spec in outputs]
            if len(outputs) == 1 and layer.is_view(inputs, outputs):
                return Decision(VIEW, made)
            if offsets := slice_offsets(layer, inputs, outputs[0]):
                return Decision(JOIN, made, offsets)
            lowering = self.backend.lower(layer, inputs, outputs)
        except FAULTS as fault:
            raise blame(node.label, fault) from fault
        if lowering is None:
            if node.parts:
                return Decision(PARTS)
            lowering = Lowering("numpy", [Step(Host(layer.evaluate, len(inputs)), range(len(inputs) + len(outputs)))])
        specs = [*inputs, *outputs, *lowering.temporaries]
        placed = [[specs[i] if isinstance(i, int) else i.spec for i in step.operands] for step in lowering.steps]
        return Decision(LOWER, made, (lowering, placed))
