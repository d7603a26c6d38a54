"""One segment's plans: a schedule of calls for each set of input shapes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec
from cvdnn_layers.lowering import PlanOptions, Runner, Schedule
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.info import SegmentInfo
from cvdnn_onnx.planner.keys import key_of
from cvdnn_onnx.planner.packing import PackedWeights
from cvdnn_onnx.planner.segments import Segment
from cvdnn_onnx.planner.template import PlanTemplate

MAX_PLANS, MAX_TEMPLATES = 16, 8  # per segment

_Key = tuple[tuple[Shape, np.dtype, bytes | None], ...]
# What ran: schedules, each with a way to get its calls' seconds.
Trace = list[tuple[Schedule, Callable[[], Sequence[float]]]]

# Planning holds the GIL anyway. A fork waits for it, so that no child inherits half a plan or half a compile.
PLANNING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=PLANNING.release)


class Plans:
    """The most recent ones. Safe from many threads."""

    def __init__(self, segment: Segment, graph: Graph, decider: Decider, packed: PackedWeights) -> None:
        self._info = SegmentInfo(segment, graph, decider, packed)
        self._by_value = [name in segment.by_value for name in segment.inputs]
        self._plans: dict[Hashable, tuple[Schedule, Runner]] = {}
        self._templates: list[PlanTemplate] = []

    def run(self, inputs: Sequence[Array], options: PlanOptions, trace: Trace) -> list[Array]:
        key: _Key = ()
        for index, x in enumerate(inputs):
            key += ((x.shape, x.dtype, x.tobytes() if self._by_value[index] else None),)
        schedule, runner = self._plans.get((key, options)) or self._plan(key, options)
        results, seconds = runner(inputs)
        trace.append((schedule, seconds))
        return results

    def _plan(self, key: _Key, options: PlanOptions) -> tuple[Schedule, Runner]:
        inputs = [
            key_of(TensorSpec(shape, dtype, data if data is None else np.frombuffer(data, dtype).reshape(shape)))
            for shape, dtype, data in key
        ]
        with PLANNING:
            self._info.decider.trim()
            for template in self._templates:
                if template.options == options and (plan := template.plan(inputs)):
                    break
            else:
                plan = (template := PlanTemplate(self._info, inputs, options)).plan(inputs)
                assert plan
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._templates = [template, *[other for other in self._templates if other is not template]][:MAX_TEMPLATES]
            self._plans[key, options] = plan
        return plan
