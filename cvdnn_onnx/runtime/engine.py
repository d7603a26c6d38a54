"""A graph and its settings, ready to run. Net is the face on it, and makes a new one when either changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from cvdnn_layers import threads
from cvdnn_layers.base import Array
from cvdnn_layers.lowering import Backend, NumpyStep, PlanOptions
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.optimize import optimize
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.packing import PackedWeights
from cvdnn_onnx.runtime.plans import PLANNING, Trace
from cvdnn_onnx.runtime.program import Program

MAX_PROGRAMS = 8
MAX_FEEDINGS = 4
_options = lru_cache(16)(PlanOptions)  # quicker than making one, which a tiny layer would feel


@dataclass(frozen=True)
class Settings:
    fusion: bool = True
    winograd: bool = True


class Engine:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self._folded: dict[str, Array] = {}
        self._packed = PackedWeights()
        self._programs: dict[tuple[str, ...], Program] = {}
        self._feeding: dict[frozenset[str], Engine] = {}

    @cached_property
    def backend(self) -> Backend:
        from cvdnn_layers.cpu.backend import CpuBackend  # it may have to compile, and only a run needs it

        return CpuBackend()

    def feeding(self, names: frozenset[str]) -> Engine:
        """The engine for calls that give these constants other values. This one goes on folding and packing them."""
        if (engine := self._feeding.get(names)) is None:
            engine = Engine(self.graph.fed({name: self.graph.feedable[name] for name in sorted(names)}), self.settings)
            self._feeding = dict([*self._feeding.items(), (names, engine)][-MAX_FEEDINGS:])
        return engine

    def program(self, outputs: tuple[str, ...]) -> Program:
        """The program that computes these tensors, inner ones too. It needs the inputs of its own `graph` only."""
        if (program := self._programs.get(outputs)) is None:
            with PLANNING:
                if len(self._programs) >= MAX_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
                compiler = _Compiler(self.settings.fusion, Decider(self.backend), self._packed)
                program = self._programs[outputs] = compiler.compile(self.graph, outputs, self._folded)
        return program

    def run(self, program: Program, feeds: Mapping[str, Array], trace: Trace) -> list[Array]:
        return program.run(feeds, _options(threads.count, self.settings.winograd, LIMITS.tensor_bytes), trace)


class _Compiler(NamedTuple):
    """Apart from the engine, so that no program refers back to it and a dropped Net is freed at once."""

    fusion: bool
    decider: Decider
    packed: PackedWeights

    def compile(self, graph: Graph, outputs: tuple[str, ...], folded: dict[str, Array]) -> Program:
        optimized = optimize(graph, outputs, self.fusion, folded)
        return Program(optimized, self.decider, self.packed, lambda branch: self.compile(branch, branch.outputs, {}))


class Timing(NamedTuple):
    node: Node  # `members()` names the imported nodes that it stands for
    algorithm: str
    reason: str  # why it runs in NumPy; empty if it does not
    seconds: float


def timings(trace: Trace) -> Iterator[Timing]:
    """What a run did, call by call. A node may take several calls, or none if it is folded or only a view."""
    for schedule, seconds in trace:
        for call, elapsed in zip(schedule.calls, seconds()):
            algorithm, kernel, _ = schedule.steps[call.step]
            assert isinstance(call.node, Node)
            yield Timing(call.node, algorithm, kernel.reason if isinstance(kernel, NumpyStep) else "", float(elapsed))
