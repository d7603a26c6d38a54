"""One segment's plans: a schedule of calls for each set of input shapes."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np

import cvdnn_layers.jit.background  # noqa: F401
from cvdnn_layers.base import Array, Shape, TensorSpec
from cvdnn_layers.lowering import Launch, PackedArray, PlanOptions, Runner, Schedule
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.info import SegmentInfo
from cvdnn_onnx.planner.keys import key_of
from cvdnn_onnx.planner.segments import Segment
from cvdnn_onnx.planner.template import PlanTemplate, steps_for

# For each segment.
MAX_PLANS, MAX_PLAN_BYTES, BYTES_FOR_A_STEP = 16, 32 << 20, 1500  # the last is an estimate
MAX_TEMPLATES, SPARE_PACKED_BYTES = 8, 8 << 20  # beyond twice what one plan needs

Plan = tuple[Schedule, Runner]
_Key = tuple[tuple[Shape, np.dtype, bytes | None], ...]
# What ran: schedules, each with a way to get its calls' seconds.
Trace = list[tuple[Schedule, Callable[[], Sequence[float]]]]

# Planning holds the GIL anyway. A fork waits for it, so that no child inherits half a plan or half a compile.
# It is registered after the compiler's lock, so a fork takes the two in the same order as a plan does.
PLANNING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=PLANNING.release)


class Plans:
    """The most recently used ones. Safe from many threads."""

    def __init__(self, segment: Segment, graph: Graph, decider: Decider) -> None:
        self.inputs, self.outputs = segment.inputs, segment.outputs
        self._info, self._decider = SegmentInfo(segment, graph, decider), decider
        self._by_value = [name in segment.by_value for name in segment.inputs]
        self._plans = Recent[Plan](MAX_PLAN_BYTES, MAX_PLANS)
        self._templates: list[PlanTemplate] = []

    def run(self, inputs: Sequence[Array], options: PlanOptions, trace: Trace) -> list[Array]:
        key: _Key = ()
        for index, x in enumerate(inputs):
            key += ((x.shape, x.dtype, x.tobytes() if self._by_value[index] else None),)
        schedule, runner = self._plans.get((key, options)) or self._plan(key, options)
        results, seconds = runner(inputs)
        trace.append((schedule, seconds))
        return results

    def load_kernels(self, inputs: Sequence[TensorSpec], options: PlanOptions) -> bool:
        """Those that a run would need, without a plan or a run. False if that takes values which are not given."""
        if any(needed and spec.value is None for spec, needed in zip(inputs, self._by_value)):
            return False
        keys = [key_of(spec if needed else spec._replace(value=None)) for spec, needed in zip(inputs, self._by_value)]
        with PLANNING:
            self._decider.decisions.trim()
            kernels = [step.kernel for step in steps_for(self._info, keys, options)]
            self._decider.backend.load([kernel for kernel in kernels if isinstance(kernel, Launch)])
        return True

    def _plan(self, key: _Key, options: PlanOptions) -> Plan:
        inputs = [
            key_of(TensorSpec(shape, dtype, data if data is None else np.frombuffer(data, dtype).reshape(shape)))
            for shape, dtype, data in key
        ]
        with PLANNING:
            self._decider.backend.expect_work(options)
            self._decider.decisions.trim()
            for afresh, template in product((False, True), self._templates):  # any recording is quicker than deciding
                if template.options == options and (found := template.plan(inputs, afresh)):
                    break
            else:
                found = (template := PlanTemplate(self._info, inputs, options)).plan(inputs, afresh=True)
                assert found
            self._templates = list(dict.fromkeys([template, *self._templates]))[:MAX_TEMPLATES]
            values = [*[len(data or b"") for _, _, data in key], *[x.nbytes for x in found[0].folded.values()]]
            self._plans.put((key, options), found, BYTES_FOR_A_STEP * len(found[0].steps) + sum(values))
            self._evict()
        return found

    def _evict(self) -> None:
        """Plans hold packed weights, which other sizes may want packed in other ways."""
        packings = [schedule.packings for schedule, _ in self._plans.latest_first()]
        if packings[0] in packings[1:]:
            return self._plans.trim()
        room, kept = 2 * max(map(_nbytes, packings)) + SPARE_PACKED_BYTES, set[PackedArray]()

        def overflows(plan: Plan) -> bool:
            if fits := _nbytes(kept | plan[0].packings) <= room:
                kept.update(plan[0].packings)
            return not fits

        return self._plans.trim(overflows)


def _nbytes(packings: Iterable[PackedArray]) -> int:
    return sum([packed.nbytes for packed in packings])
