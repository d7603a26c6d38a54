"""Programs: some outputs of a graph, optimized and cut into segments, and the record of what they ran."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.constant import Constant
from cvdnn_layers.lowering import NumpyStep, PlanOptions
from cvdnn_layers.ops.sequences import ContainerLayer
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize import optimize
from cvdnn_onnx.optimize.layout import Estimate
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.segments import cut
from cvdnn_onnx.runtime.control import Branch, Compute, may_hand_on, run_control
from cvdnn_onnx.runtime.plans import PLANNING, Plans
from cvdnn_onnx.runtime.traces import Trace, lone_schedule


@dataclass(frozen=True)
class Settings:
    fusion: bool = True
    winograd: bool = True
    rounding: bool = False
    threads: int | None = None  # None follows setNumThreads


class Program:
    """Some outputs of a graph: the segments that compute them, each planned per input shape, and the nodes between.

    It is safe from many threads. It does not refer back to its session, so that a dropped Net is freed at once.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[str],
        fusion: bool,
        estimate: Estimate,
        decider: Decider,
        folded: MutableMapping[str, Constant],
        fresh: bool = True,
    ) -> None:
        """Unless `fresh`, an output may be a tensor that something else holds too."""
        self.graph = graph = optimize(graph, outputs, fusion, folded, estimate)
        self._fusion = fusion
        self._estimate = estimate
        self._decider = decider
        self._branches: dict[Graph, Branch] = {}
        handed_on = [name for name, node in graph.makers.items() if may_hand_on(node)]
        self._copied = set(graph.outputs).intersection(handed_on) if fresh else set()
        stages = cut(graph)
        self._stages = [
            (work if isinstance(work, Node) else Plans(work, graph, decider), spent) for work, spent in stages
        ]
        reason = "its output's shape depends on data"
        self._alone = {work: lone_schedule(work, reason) for work, _ in self._stages if isinstance(work, Node)}
        segments = [work for work, _ in stages if not isinstance(work, Node)]
        self._plans_by_value = any(segment.by_value.intersection(segment.inputs) for segment in segments)
        # The usual case, and a tiny layer would feel the bookkeeping between stages.
        only = self._stages[0][0] if len(self._stages) == 1 else None
        self._only = only if isinstance(only, Plans) and only.outputs == graph.outputs else None

    def run(self, feeds: Mapping[str, Array], options: PlanOptions, trace: Trace) -> list[Array]:
        """The graph's outputs, from C-contiguous feeds of the declared types."""
        if self._only:
            inputs = []
            for name in self._only.inputs:  # a comprehension is one more call
                inputs.append(feeds[name])
            return self._only.run(inputs, options, trace)
        tensors = dict(feeds)
        for work, spent in self._stages:
            if isinstance(work, Node):
                results = self._run_alone(work, tensors, options, trace)
            else:
                results = work.run([tensors[name] for name in work.inputs], options, trace)
            tensors.update(zip(work.outputs, results))
            for name in spent:
                tensors.pop(name, None)
        return [tensors[name].copy() if name in self._copied else tensors[name] for name in self.graph.outputs]

    def load_kernels(self, inputs: Mapping[str, TensorSpec], options: PlanOptions) -> bool:
        """Those that a run would need. False if only a run can tell, since some shape depends on data."""
        return self._only is not None and self._only.load_kernels([inputs[name] for name in self._only.inputs], options)

    def sibling(self, graph: Graph) -> Program:
        """The program for another graph's outputs, with the same settings and back end."""
        return Program(graph, graph.outputs, self._fusion, self._estimate, self._decider, {})

    def may_use_winograd(self, feeds: Mapping[str, Array], options: PlanOptions) -> bool:
        """For feeds of these shapes. True also if only a run can tell."""
        if not self._only or self._plans_by_value:
            return True
        schedule = self._only.schedule([feeds[name] for name in self._only.inputs], options)
        return any("winograd" in step.algorithm for step in schedule.steps)

    def _run_alone(self, node: Node, tensors: Mapping[str, Array], options: PlanOptions, trace: Trace) -> list[Array]:
        inputs = [self.graph.constants.get(name, tensors.get(name)) if name else None for name in node.inputs]
        if node.branches:
            return run_control(node, inputs, self._branch, options, trace)
        start = time.perf_counter()
        take = np.asarray if isinstance(node.layer, ContainerLayer) else np.array  # another may reuse its memory
        results = [take(y, order="C") for y in node.evaluate(inputs)]
        seconds = [time.perf_counter() - start]
        trace.append((self._alone[node], seconds.copy))
        return results

    def _branch(self, graph: Graph) -> Branch:
        def computing(outputs: Sequence[str]) -> Compute:
            return Program(graph, outputs, self._fusion, self._estimate, self._decider, {}, fresh=False).run

        if graph not in self._branches:
            with PLANNING:
                if graph not in self._branches:
                    self._branches[graph] = Branch(graph, computing)
        return self._branches[graph]


class Timing(NamedTuple):
    node: Node  # `members()` names the imported nodes that it stands for
    algorithm: str
    reason: str  # why it runs in NumPy; empty if it does not
    seconds: float


def timings(trace: Trace) -> Iterator[Timing]:
    """What a run did, call by call. A node may take several calls, or none if it is folded or only a view."""
    for schedule, seconds in trace:
        for call, elapsed in zip(schedule.calls, seconds()):
            algorithm, kernel, *_ = schedule.steps[call.step]
            assert isinstance(call.node, Node)
            yield Timing(call.node, algorithm, kernel.reason if isinstance(kernel, NumpyStep) else "", float(elapsed))
