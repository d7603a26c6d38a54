"""Running an optimized graph: its segments, each planned per input shape, and the nodes between them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.lowering import Call, NumpyStep, PlanOptions, Schedule, SizedStep
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.packing import PackedWeights
from cvdnn_onnx.planner.segments import Segment, cut
from cvdnn_onnx.runtime.control import run_control
from cvdnn_onnx.runtime.plans import PLANNING, Plans, Trace


class Program:
    """Safe from many threads. `compile_branch` makes the program for a branch or a body."""

    def __init__(
        self, graph: Graph, decider: Decider, packed: PackedWeights, compile_branch: Callable[[Graph], Program]
    ) -> None:
        self.graph = graph
        self._compile_branch = compile_branch
        self._branches: dict[Graph, Program] = {}
        self._stages = [
            (work, Plans(work, graph, decider, packed) if isinstance(work, Segment) else None, spent)
            for work, spent in cut(graph)
        ]
        # The usual case, and a tiny layer would feel the bookkeeping between stages.
        whole = len(self._stages) == 1 and self._stages[0][0].outputs == graph.outputs
        self._only = self._stages[0][1] if whole else None

    def run(self, feeds: Mapping[str, Array], options: PlanOptions, trace: Trace) -> list[Array]:
        """The graph's outputs, fresh, from C-contiguous feeds of the declared types."""
        if self._only:
            return self._only.run([feeds[name] for name in self._stages[0][0].inputs], options, trace)
        tensors = dict(feeds)
        for work, plans, spent in self._stages:
            if plans is None:
                assert isinstance(work, Node)
                results = self._run_alone(work, tensors, options, trace)
            else:
                results = plans.run([tensors[name] for name in work.inputs], options, trace)
            tensors.update(zip(work.outputs, results))
            for name in spent:
                tensors.pop(name, None)
        return [tensors[name] for name in self.graph.outputs]

    def _run_branch(self, options: PlanOptions, trace: Trace, branch: Graph, inputs: Sequence[Array]) -> list[Array]:
        if (program := self._branches.get(branch)) is None:
            with PLANNING:
                program = self._branches[branch] = self._branches.get(branch) or self._compile_branch(branch)
        return program.run(dict(zip(branch.inputs, inputs)), options, trace)

    def load_kernels(self, inputs: Mapping[str, TensorSpec], options: PlanOptions) -> bool:
        """Those that a run would need. False if only a run can tell, since some shape depends on data."""
        names = self._stages[0][0].inputs
        return self._only is not None and self._only.load_kernels([inputs[name] for name in names], options)

    def _run_alone(self, node: Node, tensors: Mapping[str, Array], options: PlanOptions, trace: Trace) -> list[Array]:
        inputs: list[Any] = [
            self.graph.constants.get(name, tensors.get(name)) if name else None for name in node.inputs
        ]
        if node.branches:
            return run_control(node, inputs, partial(self._run_branch, options, trace), trace)
        start = time.perf_counter()
        results = [np.array(y, order="C") for y in node.evaluate(inputs)]
        seconds = [time.perf_counter() - start]
        step = SizedStep("numpy", NumpyStep(node.layer.evaluate, len(inputs), "its output's shape depends on data"))
        trace.append((Schedule([Call(node, 0, ())], [step], (), {}, 0, 0, ()), lambda: seconds))
        return results
