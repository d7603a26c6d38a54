"""A graph and its settings, ready to run. Net is the face on it, and makes a new one when either changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from cvdnn_layers import threads
from cvdnn_layers.base import Array
from cvdnn_layers.jit.background import Background
from cvdnn_layers.lowering import Backend, NumpyStep, PlanOptions
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.optimize import optimize
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.packing import PackedWeights
from cvdnn_onnx.runtime.plans import PLANNING, Trace
from cvdnn_onnx.runtime.program import Program

MAX_FEEDINGS = 4
MAX_PROGRAM_BYTES, BYTES_FOR_A_NODE = 128 << 20, 4000  # the second is an estimate, with its plans
_options = lru_cache(16)(PlanOptions)  # quicker than making one, which a tiny layer would feel


@dataclass(frozen=True)
class Settings:
    fusion: bool = True
    winograd: bool = True
    rounding: bool = False


def _cpu_backend() -> Backend:
    from cvdnn_layers.cpu.backend import CpuBackend  # it may have to compile, and only a run needs it

    return CpuBackend()


class Engine:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self._folded = WeakValueDictionary[str, Array]()  # as long as a program reads them
        self._packed = PackedWeights()
        self._feeding: dict[frozenset[str], Engine] = {}
        self._programs = Recent[Program](MAX_PROGRAM_BYTES)

    @cached_property
    def backend(self) -> Backend:
        return Background(_cpu_backend).result()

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
                compiler = _Compiler(self.settings.fusion, Decider(self.backend), self._packed)
                program = compiler.compile(self.graph, outputs, self._folded)
                self._programs.put(outputs, program, BYTES_FOR_A_NODE * (len(program.graph.nodes) + 25))
                self._programs.trim()
        return program

    def options(self) -> PlanOptions:
        return _options(threads.count, self.settings.winograd, LIMITS.tensor_bytes, self.settings.rounding)

    def run(self, program: Program, feeds: Mapping[str, Array], trace: Trace) -> list[Array]:
        try:
            return program.run(feeds, self.options(), trace)
        finally:
            self.backend.end_pass()


class _Compiler(NamedTuple):
    """Apart from the engine, so that no program refers back to it and a dropped Net is freed at once."""

    fusion: bool
    decider: Decider
    packed: PackedWeights

    def compile(self, graph: Graph, outputs: tuple[str, ...], folded: MutableMapping[str, Array]) -> Program:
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
