"""Running an optimized graph: its segments, each planned per input shape, and the nodes between them."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cvdnn_layers.base import TensorSpec, error
from cvdnn_layers.lowering import Call, Runner, Schedule
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.runtime.decide import Decider
from cvdnn_onnx.runtime.packing import PackedWeights
from cvdnn_onnx.runtime.plan import Planner
from cvdnn_onnx.runtime.segments import Segment, cut

MOST_PLANS = 16  # per segment

# What ran: schedules, each with a way to get its calls' seconds.
Trace = list[tuple[Schedule, Callable[[], Sequence[float]]]]

# Planning holds the GIL anyway. A fork waits for it, so that no child inherits half a plan or half a compile.
PLANNING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=PLANNING.release)


class Program:
    """Safe from many threads. `compile_branch` makes the program for one arm of an If."""

    def __init__(
        self, graph: Graph, decider: Decider, packed: PackedWeights, compile_branch: Callable[[Graph], Program]
    ) -> None:
        self.graph = graph
        self._compile_branch = lru_cache(None)(compile_branch)
        self._stages = [
            (work, _Plans(Planner(work, graph, decider, packed)) if isinstance(work, Segment) else None, spent)
            for work, spent in cut(graph)
        ]

    def run(self, feeds: Mapping[str, Any], trace: Trace) -> list[Any]:
        """The graph's outputs, fresh, from C-contiguous feeds of the declared types."""
        if len(self._stages) == 1:  # the usual case, and a tiny layer feels the bookkeeping below
            work, plans, _ = self._stages[0]
            if plans and work.outputs == self.graph.outputs:
                return plans.run([feeds[name] for name in work.inputs], trace)
        tensors = dict(feeds)
        for work, plans, spent in self._stages:
            if plans is None:
                assert isinstance(work, Node)
                results = self._run_alone(work, tensors, trace)
            else:
                results = plans.run([tensors[name] for name in work.inputs], trace)
            tensors.update(zip(work.outputs, results))
            for name in spent:
                tensors.pop(name, None)
        return [tensors[name] for name in self.graph.outputs]

    def _run_alone(self, node: Node, tensors: Mapping[str, Any], trace: Trace) -> list[Any]:
        inputs: list[Any] = [
            self.graph.constants.get(name, tensors.get(name)) if name else None for name in node.inputs
        ]
        if node.branches:
            condition = inputs[0]
            if condition.size != 1:
                raise error(f"{node.label}: the condition has shape {condition.shape}, but must be a single value")
            branch = node.branches[0 if condition.item() else 1]
            with PLANNING:
                program = self._compile_branch(branch)
            results = program.run(dict(zip(branch.inputs, inputs[1:])), trace)
            return [
                y.copy() if name in branch.outputs[:i] else y
                for i, (name, y) in enumerate(zip(branch.outputs, results))
            ]
        start = time.perf_counter()
        results = [np.array(y, order="C") for y in node.evaluate(inputs)]
        seconds = [time.perf_counter() - start]
        trace.append((Schedule([Call(node, "numpy", None, (), ())], 0, ()), lambda: seconds))
        return results


class _Plans:
    """One segment's most recent plans."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._backend = planner, planner.decider.backend
        self._by_value = [name in planner.segment.by_value for name in planner.segment.inputs]
        self._plans: dict[Hashable, tuple[Schedule, Runner]] = {}

    def run(self, inputs: Sequence[Any], trace: Trace) -> list[Any]:
        key: tuple[Any, ...] = ()
        for index, x in enumerate(inputs):
            key += ((x.shape, x.dtype, x.tobytes() if self._by_value[index] else None),)
        schedule, runner = self._plans.get(key) or self._plan(key)
        results, seconds = runner(inputs)
        trace.append((schedule, seconds))
        return results

    def _plan(self, key: tuple[Any, ...]) -> tuple[Schedule, Runner]:
        specs = [
            TensorSpec(shape, dtype, data if data is None else np.frombuffer(data, dtype).reshape(shape))
            for shape, dtype, data in key
        ]
        with PLANNING:
            schedule = self._planner.schedule(specs)
            if self._planner.packed.trim():
                self._plans.clear()  # they would keep what was dropped alive
            elif len(self._plans) >= MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[key] = schedule, self._backend.link(schedule)
        return plan
