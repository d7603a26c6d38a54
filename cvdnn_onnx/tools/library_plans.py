"""A model's schedules at fixed sizes, for a C library. The ordinary planner makes them, and nothing is run."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from cvdnn_layers.aot.image import BoundSchedule, Image, LibraryPlan, image_of
from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_layers.cpu.backend import CpuBackend
from cvdnn_layers.lowering import ARENA, FIRST_INPUT, STORED, NumpyStep, PlanOptions, Runner, Schedule
from cvdnn_layers.ops.control import If
from cvdnn_onnx.graph import Graph, prune
from cvdnn_onnx.planner.segments import Segment, cut
from cvdnn_onnx.problems import Lines
from cvdnn_onnx.runtime.engine import Program
from cvdnn_onnx.runtime.no_data import watched_tensors, watching_graph
from cvdnn_onnx.runtime.plans import PLANNING
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.runtime.traces import Trace
from cvdnn_onnx.tools.specializing import specialized, with_distinct_outputs
from cvdnn_onnx.tools.subject import count

THREAD_COUNTS = 1, 2, 4, 8, 16  # each gets a plan, since tasks are cut for the threads. They share kernels and weights.
MAX_LISTED = 20


class PlannedLibrary(NamedTuple):
    image: Image
    outputs: list[TensorSpec]
    flags: int  # one for each tensor that may hold no-data values


class _PlanningBackend(CpuBackend):
    """Its runners give zeros, which take no memory until they are read."""

    def linker(self, example: Schedule) -> Callable[[Schedule, PlanOptions], Runner]:  # type: ignore[override]
        return lambda schedule, _: lambda inputs: (_zeros(schedule.outputs), list)

    def expect_work(self, options: PlanOptions) -> None:
        pass


def planned(session: Session, inputs: Mapping[str, TensorSpec]) -> PlannedLibrary:
    """For this process's target."""
    graph = with_distinct_outputs(session.graph)
    if _data_dependent(graph):
        graph = specialized(graph, inputs)
    program = Session(graph, session.settings, backend=_PlanningBackend()).program(graph.outputs)
    if obstacles := _data_dependent(program.graph):
        _refuse(obstacles)
    watched = watched_tensors(prune(graph, graph.outputs), program)
    watching = program.sibling(watching_graph(graph, watched))
    first_output = FIRST_INPUT + len(inputs)
    first_flag = first_output + len(graph.outputs)
    plans = []
    for threads in THREAD_COUNTS:
        options = session.options()._replace(threads=threads)
        usual, outputs = _schedules(program, inputs, options, first_output)
        plan = LibraryPlan(threads, usual)
        if watched and program.may_use_winograd(_feeds(inputs), options):
            check, _ = _schedules(watching, inputs, options, first_flag)
            careful, _ = _schedules(program, inputs, options._replace(winograd=False), first_output)
            plan = LibraryPlan(threads, usual, check, careful)
        plans.append(plan)
    with PLANNING:
        return PlannedLibrary(image_of(plans), outputs, flags=len(watched))


def _zeros(specs: Iterable[TensorSpec]) -> list[Array]:
    return [np.zeros(spec.shape, spec.dtype) for spec in specs]


def _feeds(inputs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    return dict(zip(inputs, _zeros(inputs.values())))


def _schedules(
    program: Program, inputs: Mapping[str, TensorSpec], options: PlanOptions, first_output: int
) -> tuple[list[BoundSchedule], list[TensorSpec]]:
    """Its outputs take the slots from `first_output` on. One that is an input or a constant has a second schedule."""
    trace: Trace = []
    results = program.run(_feeds(inputs), options, trace)
    schedules = [schedule for schedule, _ in trace]
    in_numpy = {
        call.node.label: kernel.reason
        for schedule in schedules
        for call in schedule.calls
        if isinstance(kernel := schedule.steps[call.step].kernel, NumpyStep)
    }
    if in_numpy:
        _refuse(in_numpy)
    input_slots = {name: slot for slot, name in enumerate(inputs, FIRST_INPUT)}
    output_slots = {name: slot for slot, name in enumerate(program.graph.outputs, first_output)}
    bound = []
    for schedule, (segment, _) in zip(schedules, cut(program.graph), strict=True):
        assert isinstance(segment, Segment)
        slots = STORED, ARENA, *[input_slots[x] for x in segment.inputs], *[output_slots[y] for y in segment.outputs]
        bound.append(BoundSchedule(schedule, slots))
    return bound, [TensorSpec(y.shape, y.dtype) for y in results]


def _data_dependent(graph: Graph) -> dict[str, str]:
    """By label, why a node cannot be planned before the data is there."""
    varying = set(graph.inputs)
    obstacles = {}
    for node in graph.nodes:
        if not node.layer:
            continue
        if isinstance(node.layer, If):
            obstacles[node.label] = "which nodes it runs depends on data; --constant can fix an input's value"
        elif node.branches:
            obstacles[node.label] = "each of its trips returns to Python"
        elif node.layer.data_dependent:
            obstacles[node.label] = "its output's shape depends on data"
        elif names := [name for name in node.value_inputs() if name in varying]:
            obstacles[node.label] = f"its output's shape depends on the values of {names[0]!r}"
        if not node.layer.shape_only and not (node.layer.deterministic and varying.isdisjoint(node.inputs)):
            varying.update(filter(None, node.outputs))
    return obstacles


def _refuse(obstacles: Mapping[str, str]) -> NoReturn:
    lines = [f"the model cannot be compiled, because of {count(len(obstacles), 'node')} that only Python can run:"]
    lines += [f"{label}: {reason}" for label, reason in list(obstacles.items())[:MAX_LISTED]]
    if len(obstacles) > MAX_LISTED:
        lines.append(f"and {len(obstacles) - MAX_LISTED} more")
    raise error(Lines.joined(lines))
