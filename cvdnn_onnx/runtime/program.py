"""Running an optimized graph: its segments, each planned per input shape, and the nodes between them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from cvdnn_layers.base import error
from cvdnn_layers.lowering import Bound, Call, Schedule
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.runtime.decide import Decider
from cvdnn_onnx.runtime.packing import PackedWeights
from cvdnn_onnx.runtime.plan import PLANNING, Plans, Trace
from cvdnn_onnx.runtime.segments import Segment, cut


class Program:
    """Safe from many threads. `compile_branch` makes the program for one arm of an If."""

    def __init__(
        self, graph: Graph, decider: Decider, packed: PackedWeights, compile_branch: Callable[[Graph], Program]
    ) -> None:
        self.graph = graph
        self._compile_branch = lru_cache(None)(compile_branch)
        self._stages = [
            (work, Plans(work, graph, decider, packed) if isinstance(work, Segment) else None, spent)
            for work, spent in cut(graph)
        ]
        # The usual case, and a tiny layer would feel the bookkeeping between stages.
        whole = len(self._stages) == 1 and self._stages[0][0].outputs == graph.outputs
        self._only = self._stages[0][1] if whole else None

    def run(self, feeds: Mapping[str, Any], trace: Trace) -> list[Any]:
        """The graph's outputs, fresh, from C-contiguous feeds of the declared types."""
        if self._only:
            return self._only.run([feeds[name] for name in self._stages[0][0].inputs], trace)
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
        trace.append((Schedule([Call(node, 0, ())], [Bound("numpy", None, ())], (), {}, 0, ()), lambda: seconds))
        return results
