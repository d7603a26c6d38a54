"""What to do with one layer at one set of specs: fold it, view it, lower it or run its parts.

Models repeat their blocks, so decisions are remembered.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from cvdnn_layers.base import FAULTS, Array, Layer, TensorSpec, blame, error
from cvdnn_layers.lowering import Backend, Bound, Host, Lowering, Packed, Step
from cvdnn_layers.symbolic import Unrecordable, is_symbolic, opaque
from cvdnn_onnx.graph import Node
from cvdnn_onnx.runtime.facts import SMALL, Fact, fact_of, is_listed, spec_of
from cvdnn_onnx.runtime.memory import slice_offsets
from cvdnn_onnx.runtime.replay import Replayer

MOST_DECISIONS = 4096
FOLD, VIEW, JOIN, LOWER, PARTS = range(5)
_reshaped = opaque(np.reshape)


@dataclass(eq=False, slots=True)
class Task:
    """A node in its segment. Without a layer, it copies its input."""

    node: Node
    kind: int  # equal for nodes that are decided alike, given equal facts
    reads: Sequence[Hashable] = ()  # the names of its operands' facts
    stored: Sequence[bool] = ()  # for each operand
    must_fold: bool = False
    parts: Sequence[Task] = ()


class Form(NamedTuple):
    """The part of a decision that shapes a layout. It seldom changes with the sizes."""

    action: int
    temporaries: int = 0
    steps: Sequence[tuple[bool, Sequence[int | Packed]]] = ()  # whether each runs on the host, and its operands


class Decision(NamedTuple):
    form: Form
    outputs: Sequence[Fact] = ()
    sizes: Sequence[int] = ()  # bytes: of the outputs and the temporaries; or of a JOIN, and where each input starts
    steps: Sequence[Bound] = ()


class Decider:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._decisions: dict[Hashable, Decision] = {}
        self._kinds: dict[Hashable, int] = {}
        self.replayers: WeakValueDictionary[Hashable, Replayer] = WeakValueDictionary()

    def kind(self, key: Hashable) -> int:
        return self._kinds.setdefault(key, len(self._kinds))

    def trim(self) -> None:
        if len(self._decisions) > MOST_DECISIONS:
            self._decisions.clear()

    def record(self, task: Task, facts: tuple[Fact, ...]) -> Decision:
        """`decide`, for facts that hold Symbols. What cannot be recorded is decided anew in each replay."""
        if is_symbolic(facts) and (task.node.layer is None or task.node.layer.recordable):
            with suppress(Exception):
                return self._work_out(task, facts)
        return opaque(self.decide)(task, facts)

    def decide(self, task: Task, facts: tuple[Fact, ...]) -> Decision:
        if (decision := self._decisions.get(key := (task.kind, facts))) is None:
            try:
                decision = self._work_out(task, facts)
            except error:
                if not task.parts:
                    raise
                decision = Decision(Form(PARTS))  # one of them will refuse, under its own name
            self._decisions[key] = decision
        return decision

    def _work_out(self, task: Task, facts: Sequence[Fact]) -> Decision:
        node, layer, inputs = task.node, task.node.layer, [spec_of(fact) for fact in facts]
        if layer is None:
            return _lowered(task, Lowering("copy", [Step(self.backend.copy(inputs[0]), (0, 1))]), inputs, inputs)
        known = layer.deterministic and all([spec.value is not None for spec in inputs if spec])
        if node.parts and known:
            return Decision(Form(PARTS))
        outputs = node.infer(inputs)
        try:
            if layer.shape_only:
                return Decision(Form(FOLD), tuple(map(fact_of, outputs)))
            is_view = len(outputs) == 1 and layer.is_view(inputs, outputs)
            if known and (task.must_fold or all([spec.size <= SMALL for spec in outputs])):
                return Decision(Form(FOLD), _folded(layer, inputs, outputs, is_view))
            made = tuple([fact_of(TensorSpec(shape, dtype)) for shape, dtype, _ in outputs])
            if is_view:
                return Decision(Form(VIEW), made)
            if offsets := slice_offsets(layer, inputs, outputs[0]):
                return Decision(Form(JOIN), made, (outputs[0].nbytes, *offsets))
            lowering = self.backend.lower(layer, inputs, outputs)
        except FAULTS as fault:
            raise blame(node.label, fault) from fault
        if lowering is None:
            if node.parts:
                return Decision(Form(PARTS))
            lowering = Lowering("numpy", [Step(Host(layer.evaluate, len(inputs)), range(len(inputs) + len(outputs)))])
        return _lowered(task, lowering, inputs, outputs)._replace(outputs=made)


def _folded(layer: Layer, inputs: Sequence[Any], outputs: Sequence[TensorSpec], is_view: bool) -> Sequence[Fact]:
    values = [spec and spec.value for spec in inputs]
    if not is_symbolic(inputs):
        return tuple([fact_of(TensorSpec.of(y)) for y in layer.evaluate(*values)[: len(outputs)]])
    if (is_view or layer.symbolic) and all([spec and is_listed(spec) for spec in (*inputs, *outputs)]):
        results = [values[0].reshape(outputs[0].shape)] if is_view else layer.evaluate(*values)
    elif len(outputs) == 1 and not is_listed(outputs[0]):
        shape, dtype, _ = outputs[0]
        results = [_reshaped(values[0], shape)] if is_view else _only_result(layer, values, dtype)
    else:
        raise Unrecordable
    return tuple([fact_of(TensorSpec(shape, dtype, y)) for y, (shape, dtype, _) in zip(results, outputs)])


@opaque
def _only_result(layer: Layer, values: Sequence[Array], dtype: Any) -> list[Array]:
    """In a list, whose length a replay checks: so it runs, and may refuse, even if nothing reads the value."""
    return [layer.evaluate(*values)[0].astype(dtype, copy=False)]


def _lowered(task: Task, lowering: Lowering, inputs: Sequence[Any], outputs: Sequence[TensorSpec]) -> Decision:
    specs = [spec and TensorSpec(spec.shape, spec.dtype) for spec in (*inputs, *outputs, *lowering.temporaries)]
    steps: list[tuple[str, Step]] = []

    def ready(operand: int | Packed) -> int | Packed:
        """An operand that is not stored is packed in the run."""
        if isinstance(operand, int) or task.stored[operand.operand]:
            return operand
        specs.append(operand.spec)
        steps.append(("pack weights", Step(Host(partial(_listed, operand.pack), 1), (operand.operand, len(specs) - 1))))
        return len(specs) - 1

    for kernel, operands in lowering.steps:
        steps.append((lowering.algorithm, Step(kernel, tuple(map(ready, operands)))))
    wiring = tuple([(type(kernel) is Host, operands) for _, (kernel, operands) in steps])
    bound = [
        Bound(name, step.kernel, tuple([specs[i] for i in operands]) if on_host else ())  # type: ignore[index]
        for (name, step), (on_host, operands) in zip(steps, wiring)
    ]
    sizes = tuple([spec.nbytes for spec in specs[len(inputs) :]])
    return Decision(Form(LOWER, len(sizes) - len(outputs), wiring), (), sizes, tuple(bound))


def _listed(pack: Callable[[Array], Array], array: Array) -> list[Array]:
    return [pack(array)]
