"""The record of what a pass ran, which must not grow with a loop's trips."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.lowering import Call, NumpyStep, Schedule, SizedStep
from cvdnn_onnx.graph import Node

# Schedules, each with a way to get its calls' seconds.
Trace = list[tuple[Schedule, Callable[[], Sequence[float]]]]


def lone_schedule(node: Node, reason: str) -> Schedule:
    """What stands in a trace for a node that runs in NumPy, outside any plan."""
    step = SizedStep("numpy", NumpyStep(node.layer.evaluate, len(node.inputs), reason))
    return Schedule([Call(node, 0, ())], [step], (), {}, 0, 0, ())


@dataclass(slots=True)
class _Total:
    """The seconds of many runs."""

    seconds: Array

    def __call__(self) -> Sequence[float]:
        return self.seconds.tolist()


def summed(trace: Trace) -> Trace:
    """One entry for each list of calls.

    Working out a run's seconds can take longer than the run, so one run of each schedule stands for its others.
    """
    runs = Counter([id(schedule) for schedule, seconds in trace if type(seconds) is not _Total])
    totals: dict[Hashable, Array] = {}
    schedules: dict[Hashable, Schedule] = {}
    for schedule, seconds in reversed(trace):
        count = 1 if type(seconds) is _Total else runs.pop(id(schedule), 0)
        if count:
            nodes = tuple([call.node for call in schedule.calls])
            totals[nodes] = totals.get(nodes, 0) + count * np.array(seconds())
            schedules.setdefault(nodes, schedule)
    return [(schedules[nodes], _Total(total)) for nodes, total in reversed(totals.items())]
