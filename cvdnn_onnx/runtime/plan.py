"""One segment's plans: a schedule of calls for each set of input shapes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from cvdnn_layers.base import TensorSpec
from cvdnn_layers.lowering import Runner, Schedule
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.runtime.decide import Decider
from cvdnn_onnx.runtime.facts import fact_of
from cvdnn_onnx.runtime.layout import Layout
from cvdnn_onnx.runtime.outline import Outline
from cvdnn_onnx.runtime.packing import PackedWeights
from cvdnn_onnx.runtime.segments import Segment

MOST_PLANS, MOST_LAYOUTS = 16, 8  # per segment

# What ran: schedules, each with a way to get its calls' seconds.
Trace = list[tuple[Schedule, Callable[[], Sequence[float]]]]

# Planning holds the GIL anyway. A fork waits for it, so that no child inherits half a plan or half a compile.
PLANNING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=PLANNING.release)


class Plans:
    """The most recent ones. Safe from many threads."""

    def __init__(self, segment: Segment, graph: Graph, decider: Decider, packed: PackedWeights) -> None:
        self._outline = Outline(segment, graph, decider, packed)
        self._by_value = [name in segment.by_value for name in segment.inputs]
        self._plans: dict[Hashable, tuple[Schedule, Runner]] = {}
        self._layouts: list[Layout] = []

    def run(self, inputs: Sequence[Any], trace: Trace) -> list[Any]:
        key: tuple[Any, ...] = ()
        for index, x in enumerate(inputs):
            key += ((x.shape, x.dtype, x.tobytes() if self._by_value[index] else None),)
        schedule, runner = self._plans.get(key) or self._plan(key)
        results, seconds = runner(inputs)
        trace.append((schedule, seconds))
        return results

    def _plan(self, key: tuple[Any, ...]) -> tuple[Schedule, Runner]:
        inputs = [
            fact_of(TensorSpec(shape, dtype, data if data is None else np.frombuffer(data, dtype).reshape(shape)))
            for shape, dtype, data in key
        ]
        with PLANNING:
            self._outline.decider.trim()
            for layout in self._layouts:
                if plan := layout.plan(inputs):
                    break
            else:
                plan = (layout := Layout(self._outline, inputs)).plan(inputs)
                assert plan
            if len(self._plans) >= MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            self._layouts = [layout, *[other for other in self._layouts if other is not layout]][:MOST_LAYOUTS]
            self._plans[key] = plan
        return plan
