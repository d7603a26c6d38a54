"""The one window into a Net's insides, for the commands, the tools and the tests. It is not public."""

from collections.abc import Sequence
from typing import NamedTuple

from cvdnn_layers.lowering import Schedule
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.runtime.engine import Settings, Timing, timings


class Explanation(NamedTuple):
    settings: Settings
    schedules: Sequence[Schedule]
    calls: Sequence[Timing]


def explain(net: Net) -> Explanation:
    """How this thread's latest forward pass ran."""
    trace = net._thread.trace
    return Explanation(net.session.settings, [schedule for schedule, _ in trace], list(timings(trace)))
