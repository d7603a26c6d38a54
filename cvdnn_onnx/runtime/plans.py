"""One segment's plans: a schedule of calls for each set of input shapes."""

import os
import threading
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

import cvdnn_layers.jit.background  # noqa: F401
from cvdnn_layers.base import Array, Shape, TensorSpec
from cvdnn_layers.lowering import Launch, PackedArray, PlanOptions, Runner, Schedule
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.info import SegmentInfo
from cvdnn_onnx.planner.keys import SpecKey, key_of
from cvdnn_onnx.planner.segments import Segment
from cvdnn_onnx.planner.template import PlanTemplate, steps_for
from cvdnn_onnx.runtime.traces import Trace

# For each segment.
MAX_PLANS = 16
MAX_PLAN_BYTES = 32 << 20
MAX_TEMPLATES = 8
SPARE_PACKED_BYTES = 8 << 20  # beyond twice what one plan needs
BYTES_FOR_A_STEP = 1500  # an estimate

Plan = tuple[Schedule, Runner]
_Key = tuple[tuple[Shape, np.dtype, bytes | None], ...]

# Planning holds the GIL anyway. A fork waits for it, so that no child inherits half a plan or half a compile.
# It is registered after the compiler's lock, so a fork takes the two in the same order as a plan does.
PLANNING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=PLANNING.release)


class Plans:
    """The most recently used ones. Safe from many threads."""

    def __init__(self, segment: Segment, graph: Graph, decider: Decider) -> None:
        self.inputs = segment.inputs
        self.outputs = segment.outputs
        self._info = SegmentInfo(segment, graph, decider)
        self._decider = decider
        self._by_value = [name in segment.by_value for name in segment.inputs]
        self._plans = Recent[Plan](MAX_PLAN_BYTES, MAX_PLANS)
        self._templates = Recent[PlanTemplate](max_items=MAX_TEMPLATES)

    def run(self, inputs: Sequence[Array], options: PlanOptions, trace: Trace) -> list[Array]:
        schedule, runner = self._plan_for(inputs, options)
        results, seconds = runner(inputs)
        trace.append((schedule, seconds))
        return results

    def schedule(self, inputs: Sequence[Array], options: PlanOptions) -> Schedule:
        """The one that `run` would use. It is planned and kept, but not run."""
        schedule, _ = self._plan_for(inputs, options)
        return schedule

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

    def _plan_for(self, inputs: Sequence[Array], options: PlanOptions) -> Plan:
        key: _Key = ()
        for index, x in enumerate(inputs):
            key += ((x.shape, x.dtype, x.tobytes() if self._by_value[index] else None),)
        return self._plans.get((key, options)) or self._plan(key, options)

    def _plan(self, key: _Key, options: PlanOptions) -> Plan:
        inputs = [
            key_of(TensorSpec(shape, dtype, data if data is None else np.frombuffer(data, dtype).reshape(shape)))
            for shape, dtype, data in key
        ]
        with PLANNING:
            self._decider.backend.expect_work(options)
            self._decider.decisions.trim()
            plan = self._from_a_template(inputs, options)
            schedule, _ = plan
            given = sum([len(data) for _, _, data in key if data])
            folded = sum([x.nbytes for x in schedule.folded.values()])
            self._plans.put((key, options), plan, BYTES_FOR_A_STEP * len(schedule.steps) + given + folded)
            self._evict()
        return plan

    def _from_a_template(self, inputs: Sequence[SpecKey], options: PlanOptions) -> Plan:
        templates = [template for template in self._templates.latest_first() if template.options == options]
        for afresh, template in product((False, True), templates):  # any recording is quicker than deciding
            if plan := template.plan(inputs, afresh):
                break
        else:
            template = PlanTemplate(self._info, inputs, options)
            plan = template.plan(inputs, afresh=True)
            assert plan
        self._templates.remember(template, lambda: template)
        return plan

    def _evict(self) -> None:
        """Plans hold packed weights, which other sizes may want packed in other ways."""
        packings = [schedule.packings for schedule, _ in self._plans.latest_first()]
        if packings[0] in packings[1:]:
            return self._plans.trim()
        room = 2 * max(map(_nbytes, packings)) + SPARE_PACKED_BYTES
        kept: set[PackedArray] = set()

        def overflows(plan: Plan) -> bool:
            schedule, _ = plan
            if _nbytes(kept | schedule.packings) > room:
                return True
            kept.update(schedule.packings)
            return False

        return self._plans.trim(overflows)


def _nbytes(packings: Iterable[PackedArray]) -> int:
    return sum([packed.nbytes for packed in packings])
